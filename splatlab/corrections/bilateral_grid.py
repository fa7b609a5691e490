"""Exposure correction in training: a bilateral grid for each photo, with its optimizer."""

import math
import struct
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum

import torch
from torch import Tensor

from splatlab.corrections.base import Crop, Pullback, Recordable, StepEnd
from splatlab.data.limits import MAX_SIDE
from splatlab.errors import SplatlabError
from splatlab.ops.bilagrid import cuda, reference
from splatlab.ops.bilagrid.launch import Problem, plan
from splatlab.ops.bilagrid.reference import AdamRates, AdamState, Window
from splatlab.ops.bilagrid.tile import Grid, checked_gradient, slice_tile
from splatlab.ops.camera_response import Inputs
from splatlab.settings import FIXED, SPLATS, STEPS

_BETA1, _BETA2 = 0.9, 0.999
_WARMUP_START = 0.01


class GridUpdate(Enum):
    own = "own"  # the step's grids alone, at a cost that ignores the number of photos
    all = "all"  # every grid at every step, as gsplat's trainer does


@dataclass
class GridConfig:
    width: int = field(default=16, metadata=FIXED)
    height: int = field(default=16, metadata=FIXED)
    levels: int = field(default=8, metadata=FIXED)
    lr: float = 2e-3
    warmup_steps: int = field(default=1000, metadata=STEPS)
    final_lr_fraction: float = 0.01
    tv_weight: float = 10.0
    update: GridUpdate = field(default=GridUpdate.own, metadata=SPLATS)

    def __post_init__(self) -> None:
        least = {"width": 2, "height": 2, "levels": 2}
        for name in (*least, "lr", "warmup_steps", "final_lr_fraction", "tv_weight"):
            value, bound = getattr(self, name), least.get(name, 0)
            if not bound <= value < math.inf:
                raise SplatlabError(
                    f"The bilateral grid's {name} must be finite and at least {bound}, not {value}."
                )


class GridCorrection(Recordable):
    def __init__(
        self,
        num_photos: int,
        config: GridConfig,
        device: torch.device | str,
        dtype: torch.dtype,
        use_cuda: bool,
        tensor_cores: bool = False,
    ) -> None:
        self.config = config
        grids = reference.identity_grids(num_photos, config.levels, config.height, config.width)
        grids = grids.to(device, dtype)
        self._state = AdamState(
            grids,
            exp_avg=torch.zeros_like(grids),
            exp_avg_sq=torch.zeros_like(grids),
            steps=grids.new_zeros(num_photos, 12),
            drift=torch.zeros_like(grids[0]),
        )
        shape = (config.levels, config.height, config.width)
        largest = Problem(shape, 1, MAX_SIDE, MAX_SIDE, Window(MAX_SIDE, MAX_SIDE))
        # Whether the lattice kernels take every photo. Only then does `apply` take a response.
        self.is_on_lattice = use_cuda and plan(largest, grids.device) is not None
        self._slice_elsewhere = _slice_cuda if use_cuda else _slice_torch
        self._tensor_cores = tensor_cores
        self._adam_step = cuda.adam_step if use_cuda else reference.adam_step
        self._photo_ids: Sequence[int] = ()
        # The gradients `[G, 12, L, H, W]` of the runs of grids that this step updates, by first id.
        self._gradients: dict[int, Tensor] = {}
        self._stacked: Tensor | None = None  # those of a step that updates only its own grids
        if not use_cuda:
            self.eager_setting = "kernels.bilagrid=torch"
        elif config.update is GridUpdate.all:
            self.eager_setting = "model.grids.update=all"
        elif not self.is_on_lattice:  # then tiles do not add their gradients atomically
            self.eager_setting = f"grids of {config.width}×{config.height}×{config.levels}"

    @property
    def grids(self) -> Tensor:
        """`[P, 12, L, H, W]`"""
        return self._state.grids

    def begin(self, photo_ids: Sequence[int]) -> None:
        grids = self.grids
        if not photo_ids or not all(0 <= photo < grids.shape[0] for photo in photo_ids):
            raise SplatlabError(f"A step needs photo ids below {len(grids)}, not {photo_ids}.")
        self._photo_ids = tuple(photo_ids)
        if self.config.update is GridUpdate.all:
            self._gradients = {0: torch.zeros_like(grids)}
        else:
            distinct = sorted(set(photo_ids))
            self._stacked = grids.new_zeros(len(distinct), *grids.shape[1:])
            self._gradients = dict(zip(distinct, self._stacked.split(1), strict=True))

    def apply(
        self, slot: int, rgb: Tensor, crop: Crop, response: Inputs | None = None
    ) -> tuple[Tensor, Pullback]:
        box, (width, height) = crop.box, crop.photo_size
        inside = min(box.x0, box.y0) >= 0 and box.x1 <= width and box.y1 <= height
        if not inside or rgb.shape != (box.height, box.width, 3):
            raise SplatlabError(
                f"Colours {tuple(rgb.shape)} are not the crop {box} of a {width}×{height} photo."
            )
        if self.staged is not None and self._stacked is not None:
            indices = self.staged[4 * slot : 4 * slot + 4].view(torch.int64)
            grid = Grid(self.grids, self._stacked, indices)
        else:
            photo = self._photo_ids[slot]
            grid = Grid(self.grids[photo : photo + 1], self._own_gradient(photo))
        if not self.is_on_lattice:
            return self._slice_elsewhere(grid.values, grid.gradients, rgb, crop.window)
        in_place = self.staged is not None  # then no user's loss can hold the gradient
        return slice_tile(grid, rgb, crop.window, response, self._tensor_cores, in_place)

    def tile_sums(self) -> list[Tensor]:
        """`[1, 12, L, H, W]` for each of the step's photos."""
        return [self._own_gradient(photo) for photo in sorted(set(self._photo_ids))]

    def order_dependent(self) -> list[Tensor]:
        """The state that `update` sums with atomics, where one launch steps several grids."""
        return [self._state.drift] if self.config.update is GridUpdate.all else []

    def gradient(self) -> Tensor:
        """The step's gradient `[P, 12, L, H, W]` so far, with total variation."""
        total = torch.zeros_like(self.grids)
        for first, gradient in self._gradients.items():
            rows = slice(first, first + len(gradient))
            smoothing = reference.total_variation_gradient(self.grids[rows])
            total[rows] = gradient + self.config.tv_weight / len(self._gradients) * smoothing
        return total

    def update(self, end: StepEnd) -> None:
        """The penalty is the weighted mean variation of the grids that are updated."""
        rates = self._rates(end, sum(gradient.shape[0] for gradient in self._gradients.values()))
        total = self.grids.new_zeros(()) if end.penalties is None else end.penalties
        for index, (first, gradient) in enumerate(self._gradients.items()):
            if self.staged is None:
                self._adam_step(self._state, first, gradient, rates, end.skip, total)
            else:
                lr, *photos = self.staged[4 * len(self._photo_ids) :]
                cuda.adam_step(self._state, photos[index], gradient, rates, end.skip, total, lr)
        self._photo_ids, self._gradients, self._stacked = (), {}, None

    def step_parameters(self, photo_ids: Sequence[int], end: StepEnd) -> tuple[bytes, Hashable]:
        """Each view's grid and its place among the step's, the learning rate, and the step's."""
        distinct = sorted(set(photo_ids))
        indices = [index for photo in photo_ids for index in (photo, distinct.index(photo))]
        lr = self._rates(end, len(distinct)).lr
        return struct.pack(f"{len(indices)}qf{len(distinct)}i", *indices, lr, *distinct), None

    def state_dict(self) -> dict[str, Tensor]:
        return self._state._asdict()

    def __str__(self) -> str:
        return "the bilateral grids"

    def _own_gradient(self, photo: int) -> Tensor:
        if self.config.update is GridUpdate.all:
            return self._gradients[0][photo : photo + 1]
        return self._gradients[photo]

    def _rates(self, end: StepEnd, updated: int) -> AdamRates:
        config = self.config
        warmth = min(end.step / config.warmup_steps, 1.0) if config.warmup_steps else 1.0
        lr = config.lr * end.lr_scale * config.final_lr_fraction**end.progress
        lr *= _WARMUP_START + (1 - _WARMUP_START) * warmth

        # A grid is updated once in `interval` steps, so one update stands for that many of dense
        # Adam. There the moments decay in between, and the zeros that the second one averages in
        # make a visit move the grid about sqrt(interval) times as far.
        interval = self.grids.shape[0] / updated
        lr *= math.sqrt((1 - _BETA2**interval) / (1 - _BETA2))
        return AdamRates(
            lr, interval * math.log(_BETA1), interval * math.log(_BETA2), config.tv_weight / updated
        )


def _slice_cuda(
    grid: Tensor, d_grid: Tensor, rgb: Tensor, window: Window
) -> tuple[Tensor, Pullback]:
    inputs = (grid, rgb.contiguous()[None], None, None, None, window)

    def pullback(d_corrected: Tensor) -> Tensor:
        return cuda.slice_backward(*inputs, checked_gradient(d_corrected, rgb), d_grid)[0]

    return cuda.slice_forward(*inputs)[0], pullback


def _slice_torch(
    grid: Tensor, d_grid: Tensor, rgb: Tensor, window: Window
) -> tuple[Tensor, Pullback]:
    grid, rgb = grid.detach().requires_grad_(), rgb.detach().requires_grad_()
    index = torch.zeros(1, dtype=torch.long, device=rgb.device)
    with torch.enable_grad():
        corrected = reference.slice_grids(
            grid, rgb[None], index, reference.lattice(rgb[None], window)
        )[0]

    def pullback(d_corrected: Tensor) -> Tensor:
        d_own, d_rgb = torch.autograd.grad(corrected, (grid, rgb), d_corrected)
        d_grid.add_(d_own)
        return d_rgb

    return corrected.detach(), pullback
