"""Exposure and white balance for each photo, and vignetting for each lens."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from splatlab.corrections.base import Crop, Pullback, Recordable, StepEnd
from splatlab.data.scene import Photo, Scene
from splatlab.errors import NOT_NEGATIVE, require_within
from splatlab.ops import camera_response
from splatlab.ops.camera_response import RATES, ROWS, SUMS, WIDTH, Inputs, Rates, Row


@dataclass
class ResponseConfig:
    """A rate is the share of the estimated error that one visit removes.

    A pull is the error that is left to the splats. What they can explain, such as a sheen towards
    the sun, then ends up in the scene, where new views show it too.
    """

    exposure_rate: float = 1.0
    exposure_pull: float = 0.004
    vignetting_rate: float = 0.05
    vignetting_pull: float = 0.05
    warmup_steps: int = 100  # the first renders say little about the camera

    def __post_init__(self) -> None:
        rates = dict.fromkeys(("exposure_rate", "vignetting_rate"), (0, 2))
        others = dict.fromkeys(("exposure_pull", "vignetting_pull", "warmup_steps"), NOT_NEGATIVE)
        require_within(self, "model.response", **rates, **others)


class CameraResponse(Recordable):
    """Both average to no change, so the splats keep the capture's average look."""

    def __init__(
        self,
        scene: Scene,
        config: ResponseConfig,
        exposure: bool,
        vignetting: bool,
        like: Tensor,  # of the splats' device and dtype
        use_cuda: bool,
    ) -> None:
        self._config = config
        self._shots = scene.train_shots[-1] + 1 if exposure else 0
        lenses = scene.lens_count if vignetting else 0
        self._values = like.new_zeros(self._shots + lenses, WIDTH)
        self._sums = like.new_zeros(self._shots + lenses, WIDTH, SUMS)
        rows = [Row(*row) for row in zip(self._values, self._sums, strict=True)]
        self._lens_rows = rows[self._shots :]
        self._rows = [
            (rows[shot] if exposure else Row(), self._lens_row(scene.photos[index]))
            for index, shot in zip(scene.train_ids, scene.train_shots, strict=True)
        ]
        self._first_rows = (rows[0] if exposure else Row(), rows[self._shots] if lenses else Row())
        self._packed_rows = [
            ROWS.pack(shot, scene.photos[index].lens_id)
            for index, shot in zip(scene.train_ids, scene.train_shots, strict=True)
        ]
        self.uses_cuda = use_cuda
        self.eager_setting = None if use_cuda else "kernels.response=torch"
        self._apply = camera_response.apply_cuda if use_cuda else camera_response.apply_torch
        self._update = camera_response.update_cuda if use_cuda else camera_response.update_torch
        self._photo_ids: Sequence[int] = ()

    @property
    def exposures(self) -> Tensor:
        """`[shots, 4]`: the log gains of red, green and blue, and the tone."""
        return self._values[: self._shots]

    def lens_gain(self, photo: Photo, crop: Crop) -> Tensor | None:
        """The vignetting `[h, w, 1]` of any photo of the scene, if its lens has any."""
        weights = self._lens_row(photo).values
        if weights is None:
            return None
        basis = camera_response.radial_basis(crop.window, crop.box.width, crop.box.height, weights)
        return (basis * weights[:2]).sum(-1, keepdim=True).exp_()

    def begin(self, photo_ids: Sequence[int]) -> None:
        if self._photo_ids:  # the last step did not end
            self._sums.zero_()
        self._photo_ids = photo_ids

    def apply(self, slot: int, rgb: Tensor, crop: Crop) -> tuple[Tensor, Pullback]:
        return self._apply(rgb, self.inputs(slot, rgb, crop))

    def inputs(self, slot: int, rgb: Tensor, crop: Crop) -> Inputs:
        photo = rgb.new_zeros(rgb.shape, dtype=torch.uint8) if crop.photo is None else crop.photo
        exposure, lens = self._rows[self._photo_ids[slot]]
        if self.staged is None:
            return Inputs(photo, exposure, lens, crop.window)
        exposure, lens = self._first_rows[0], lens if lens.values is None else self._first_rows[1]
        return Inputs(photo, exposure, lens, crop.window, self.staged[4 + 2 * slot : 6 + 2 * slot])

    def tile_sums(self) -> list[Tensor]:
        return [self._sums]

    def update(self, end: StepEnd) -> None:
        state = (self._values, self._sums, self._shots, end.skip)
        if self.staged is None:
            self._update(*state, self._rates(end))
        else:
            camera_response.update_cuda(*state, self.staged[:4])
        self._photo_ids = ()

    def step_parameters(self, photo_ids: Sequence[int], end: StepEnd) -> tuple[bytes, Hashable]:
        """The rates, and for each view the rows of its exposure and its lens."""
        rows = b"".join(self._packed_rows[photo] for photo in photo_ids)
        lack_lens = tuple(self._rows[photo][1].values is None for photo in photo_ids)
        return RATES.pack(*self._rates(end)) + rows, lack_lens

    def state_dict(self) -> dict[str, Tensor]:
        return {"values": self._values}

    def _rates(self, end: StepEnd) -> Rates:
        config = self._config
        warmth = min((end.step + 1) / max(config.warmup_steps, 1), 1) ** 2
        return Rates(
            config.exposure_rate * warmth * (1 - end.progress / 2),
            config.exposure_pull,
            config.vignetting_rate * warmth * (1 - end.progress),
            config.vignetting_pull,
        )

    def _lens_row(self, photo: Photo) -> Row:
        # The centre of a view that was cut from a wider photo is not the lens's.
        return self._lens_rows[photo.lens_id] if self._lens_rows and not photo.cut else Row()
