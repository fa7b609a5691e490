"""What every correction does in a step, and how a torch module becomes one."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from splatlab.errors import SplatlabError
from splatlab.geometry.camera import Box, Poses
from splatlab.ops.bilagrid.reference import Window, lattice

Pullback = Callable[[Tensor], Tensor]


class Crop(NamedTuple):
    """The part of a photo that a tile shows."""

    box: Box  # in the photo's pixels
    photo_size: tuple[int, int]  # width, height
    photo: Tensor | None = None  # [h, w, 3] uint8: the photo's own colours there

    @property
    def window(self) -> Window:
        return Window(*self.photo_size, self.box.x0, self.box.y0)


class StepEnd(NamedTuple):
    """What a correction needs to update itself."""

    step: int  # counts from 0
    progress: float  # through the run, from 0 to 1
    skip: Tensor  # one float32 on the device; nothing may change if it is nonzero
    lr_scale: float = 1.0  # for the batch's size
    penalties: Tensor | None = None  # one element, to which a regulariser adds its value
    pose_grads: Poses | None = None  # of what the last `move` returned


class Correction:
    """Something that training learns about the photos, and that is no part of the scene.

    A step is `begin`, `move`, then `apply` and its pullback for each tile, then `update`. No
    autograd graph crosses these calls. Only `update` changes the state, so a step can begin again.
    """

    def setup(self, photos: int, device: torch.device, dtype: torch.dtype) -> None:
        """Called once on a correction from the config, with the number of training photos."""

    def begin(self, photo_ids: Sequence[int]) -> None:
        """Start a step on these photos, counted among the training photos. Ids may repeat."""

    def move(self, poses: Poses) -> Poses:
        """The poses to render the step's views from."""
        return poses

    def apply(self, slot: int, rgb: Tensor, crop: Crop) -> tuple[Tensor, Pullback]:
        """Correct `rgb [h, w, 3]`, premultiplied by alpha, of the photo `photo_ids[slot]`.

        The pullback takes the result's gradient, adds to the correction's own, and returns that
        of `rgb`.
        """
        return rgb, lambda grad: grad

    def tile_sums(self) -> Sequence[Tensor]:
        """What the pullbacks have added to. A multi-GPU run sums these over its ranks."""
        return ()

    def update(self, end: StepEnd) -> None:
        """End the step."""

    def order_dependent(self) -> Sequence[Tensor]:
        """The state that may round differently on each rank. All then take the first rank's."""
        return ()

    def state_dict(self) -> dict[str, Tensor]:
        """The state itself, not a copy."""
        return {}

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        own = self.state_dict()
        for name, tensor in own.items():
            found = tuple(saved[name].shape) if name in saved else "missing"
            if found != tuple(tensor.shape):
                raise SplatlabError(
                    f"The saved state of {self} does not fit this run: '{name}' is {found}, "
                    f"and should be {tuple(tensor.shape)}."
                )
        for name, tensor in own.items():
            tensor.copy_(saved[name])

    def __str__(self) -> str:
        return type(self).__name__


class Recordable(Correction):
    """A correction whose launches a CUDA graph can replay, also for several tiles at once.

    While `staged` is set, they must read all that differs between steps from it.
    """

    staged: Tensor | None = None  # int32, on the device: the bytes of `step_parameters`
    eager_setting: str | None = None  # the override, if any, that rules out recording

    def step_parameters(self, photo_ids: Sequence[int], end: StepEnd) -> tuple[bytes, Hashable]:
        """What differs between steps, and what, beside its length, decides the launches."""
        raise NotImplementedError


class TrainedModule(Correction):
    """Steps a module's parameters by their `.grad`, with Adam at the module's `lr` or 0.001."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._lr = getattr(module, "lr", 1e-3)
        self._params = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self._exp_avg = [torch.zeros_like(p) for p in self._params.values()]
        self._exp_avg_sq = [torch.zeros_like(p) for p in self._params.values()]
        self._steps = [p.new_zeros((), dtype=torch.float32) for p in self._params.values()]

    def begin(self, photo_ids: Sequence[int]) -> None:
        for param in self._params.values():
            param.grad = torch.zeros_like(param)

    def tile_sums(self) -> list[Tensor]:
        return [param.grad for param in self._params.values() if param.grad is not None]

    @torch.no_grad()
    def update(self, end: StepEnd) -> None:
        if not self._params:
            return
        adam(
            list(self._params.values()),
            [grad.nan_to_num_(0, 0, 0) for grad in self.tile_sums()],
            self._exp_avg,
            self._exp_avg_sq,
            [],
            self._steps,
            fused=True,
            found_inf=end.skip.reshape(()),
            lr=self._lr * end.lr_scale,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )

    def state_dict(self) -> dict[str, Tensor]:
        state = {f"module.{name}": value for name, value in self.module.state_dict().items()}
        groups = {"exp_avg": self._exp_avg, "exp_avg_sq": self._exp_avg_sq, "steps": self._steps}
        for group, tensors in groups.items():
            state |= {f"{group}.{n}": t for n, t in zip(self._params, tensors, strict=True)}
        return state

    def __str__(self) -> str:
        return type(self.module).__name__


class ModuleCorrection(TrainedModule):
    """A module `(rgb [..., 3], photo [...], xy [..., 2]) -> [..., 3]` that corrects each pixel.

    `photo` is each pixel's index among the training photos, and `xy` its place there, from 0 to 1.
    """

    def begin(self, photo_ids: Sequence[int]) -> None:
        super().begin(photo_ids)
        self._photo_ids = photo_ids

    def apply(self, slot: int, rgb: Tensor, crop: Crop) -> tuple[Tensor, Pullback]:
        rgb = rgb.detach().requires_grad_()
        photo = rgb.new_full((), self._photo_ids[slot], dtype=torch.int64).expand(rgb.shape[:2])
        with torch.enable_grad():
            corrected = self.module(rgb, photo, lattice(rgb[None], crop.window)[0])
        if not isinstance(corrected, Tensor) or corrected.shape != rgb.shape:
            raise SplatlabError(f"The correction {self} must return colours of its input's shape.")

        def pullback(grad: Tensor) -> Tensor:
            corrected.backward(grad)
            return torch.zeros_like(rgb) if rgb.grad is None else rgb.grad

        return corrected.detach(), pullback


def as_correction(name: str, part: object, photos: int, like: Tensor) -> Correction:
    """The user's `model.corrections.NAME`, set up for that many training photos.

    A module may have a method `setup(photos)`. It is then moved to the device and dtype of `like`.
    """
    if isinstance(part, Correction):
        part.setup(photos, like.device, like.dtype)
        return part
    if not isinstance(part, nn.Module):
        raise SplatlabError(f"model.corrections.{name} must be an nn.Module or a Correction.")
    if callable(setup := getattr(part, "setup", None)):
        setup(photos)
    return ModuleCorrection(part.to(like))
