"""A batch of rays."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from splatlab.errors import require

# The shape of one ray's entry in each field, and its type.
_FORMS: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
    **dict.fromkeys(("origins", "directions", "colors"), ((3,), torch.float32)),
    **dict.fromkeys(("image_ids", "scene_ids"), ((), torch.int64)),
    **dict.fromkeys(("alpha", "depth"), ((), torch.float32)),
    "xy": ((2,), torch.float32),
    "mask": ((), torch.bool),
}


@dataclass(frozen=True)
class RayBatch:
    """R rays, each in the training frame of its scene. Every field is contiguous."""

    origins: Tensor  # [R, 3]
    directions: Tensor  # [R, 3] of length 1
    colors: Tensor  # [R, 3] in 0..1, not premultiplied
    xy: Tensor  # [R, 2]: 0 at a photo's first pixel and 1 at its last, as bilateral grids take it
    image_ids: Tensor  # [R] int64, among the training photos of all scenes
    scene_ids: Tensor  # [R] int64
    alpha: Tensor | None = None  # [R] in 0..1; 0 is empty space
    mask: Tensor | None = None  # [R] bool; False is ignored
    depth: Tensor | None = None  # [R] along the ray; 0 is unknown

    def __len__(self) -> int:
        return self.origins.shape[0]

    def __getitem__(self, rays: slice | Tensor) -> "RayBatch":
        return self.map(lambda field: field[rays])

    @property
    def fields(self) -> dict[str, Tensor]:
        """Those that are present."""
        return {name: field for name, field in vars(self).items() if field is not None}

    def map(self, function: Callable[[Tensor], Tensor]) -> "RayBatch":
        return RayBatch(**{name: function(field) for name, field in self.fields.items()})

    def split(self, size: int) -> list["RayBatch"]:
        """Views of `size` rays each."""
        names, columns = self.fields, (field.split(size) for field in self.fields.values())
        rows = zip(*columns, strict=True)
        return [RayBatch(**dict(zip(names, row, strict=True))) for row in rows]

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "RayBatch":
        return self.map(lambda field: field.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "RayBatch":
        return self.map(Tensor.pin_memory)

    def validate(self) -> None:
        """Raise unless every field is as stated above. It reads the values, and so waits."""

        def check(name: str, holds: bool | Tensor, rule: str) -> None:
            require(bool(holds), f"A ray batch's {name} must be {rule}.")

        for name, field in self.fields.items():
            entry, dtype = _FORMS[name]
            shape = (len(self), *entry)
            found = f"{field.dtype} {list(field.shape)}"
            fits = (field.shape, field.dtype) == (shape, dtype)
            check(name, fits, f"{dtype} {list(shape)}, not {found}")
            check(name, field.is_contiguous(), "contiguous")
            check(name, field.device == self.origins.device, "on the device of its origins")
            check(name, field.isfinite().all(), "finite")
            if name in ("colors", "xy", "alpha"):
                check(name, ((field >= 0) & (field <= 1)).all(), "in 0..1")
            elif name in ("image_ids", "scene_ids", "depth"):
                check(name, (field >= 0).all(), "0 or more")
        check("directions", ((self.directions.norm(dim=1) - 1).abs() < 1e-4).all(), "of length 1")
