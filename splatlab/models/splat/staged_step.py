"""A step as a function of fixed device buffers, which is what a CUDA graph can replay."""

import struct
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from splatlab.corrections.base import Recordable
from splatlab.data.tiles import View
from splatlab.data.upload import PhotoSlot
from splatlab.distributed.ranks import ALONE
from splatlab.geometry.camera import Poses
from splatlab.losses import PhotometricLoss, Target
from splatlab.models.splat.model import SplatModel, StepPlan
from splatlab.ops import photometric
from splatlab.ops.kernel import Kernel
from splatlab.ops.screen import Rendering
from splatlab.ops.staged import Capacity, StepParameters
from splatlab.ops.streams import side_by_side
from splatlab.ops.variants import Kernels, Op, Raster, Step
from splatlab.splats.backend import Projection
from splatlab.splats.fused import FusedBackend, FusedProjection, Staging
from splatlab.splats.rasterizers import Rasterizer, bounded_rasterizer
from splatlab.splats.statistics import Statistic
from splatlab.splats.step import TiledStep, loss_weights
from splatlab.splats.strategies.base import Strategy

_MOST_TILES_AT_ONCE = 16
_SPARE_MEMORY_FACTOR = 3  # of the tiles at once
_LOSS = struct.Struct("5f")  # of a view: the background, and the weights of L1 and SSIM
_JUDGE = Kernel("staging.cu", "judge_step")


class Sizes(NamedTuple):
    """Of the buffers whose true lengths only the device knows."""

    overlaps: int  # of a tile
    rows: int  # of a view's screen splats


def obstacle(model: SplatModel) -> str | None:
    """Why the model's step cannot be staged, if it cannot."""
    kernels, step, strategy = model.kernels, model.tiled_step, model.strategy
    if model.ranks is not ALONE:
        return "it runs on several ranks"
    needed = {"step": Step.fused, "loss": Op.cuda, "raster": Raster.cuda}
    for part, variant in needed.items():
        if getattr(kernels, part) is not variant:
            return f"it has kernels.{part}={getattr(kernels, part).name}"
    for loss in (*step.losses[1:], *step.backend.parameter_losses):
        return f"the loss {getattr(loss, '__name__', type(loss).__name__)} runs in torch"
    for correction in step.corrections:
        if not isinstance(correction, Recordable):
            return f"the correction {correction} runs in torch"
        if correction.eager_setting:
            return f"it has {correction.eager_setting}"
    has_own_map = type(strategy).error_map is not Strategy.error_map
    if has_own_map and Statistic.error in strategy.statistics:
        return f"{type(strategy).__name__} has an error map of its own"
    return None


def tiles_at_once(kernels: Kernels, tile_pixels: float, has_spare_memory: bool) -> int:
    """Even beside a large tile, another's sorting and loss use what its blending leaves idle."""
    if not kernels.concurrent_megapixels:
        return 1
    fitting = max(int(1e6 * kernels.concurrent_megapixels / tile_pixels), 1)
    return min(fitting * (_SPARE_MEMORY_FACTOR if has_spare_memory else 1), _MOST_TILES_AT_ONCE)


class StepInputs(NamedTuple):
    sections: list[bytes]  # for `StepParameters`
    shape: Hashable  # two steps on the same splats have the same launches if this is equal


class Stager:
    """Turns a plan into the bytes that the device reads."""

    def __init__(self, model: SplatModel) -> None:
        self._model = model
        self._poses = [np.asarray(field.cpu()) for field in model.given_poses]

    def inputs(self, plan: StepPlan) -> StepInputs:
        step, views = self._model.tiled_step, plan.views
        loss = cast(PhotometricLoss, step.losses[0])
        losses = (
            _LOSS.pack(*background, *loss.channel_weights(*loss_weights(view, len(views))[:2]))
            for view, background in zip(views, plan.backgrounds, strict=True)
        )
        parts = [
            cast(Recordable, part).step_parameters(plan.photo_indices, plan.end)
            for part in step.corrections
        ]
        sections = [
            *(b"".join(field[view.photo_id].tobytes() for view in views) for field in self._poses),
            b"".join(losses),
            FusedBackend.step_parameters([view.camera for view in views], plan.update),
            *(packed for packed, _ in parts),
        ]
        of_parts = ((len(packed), shape) for packed, shape in parts)
        return StepInputs(sections, (*map(_shape, views), *of_parts))


class StagedStep:
    """`load` any plan of one shape, and then `launch` with the same arguments every time.

    A step that exceeds the sizes changes nothing, and nor does any after it.
    """

    def __init__(
        self,
        model: SplatModel,
        plan: StepPlan,
        inputs: StepInputs,
        sizes: Sizes,
        status: Tensor,  # [3] int32: the `Sizes` needed so far, and the number of void steps
        has_spare_memory: bool,
    ) -> None:
        self._model, self._voided = model, status[2:]
        self._parameters = StepParameters(inputs.sections, model.device)
        *numbers, of_backend = self._parameters.sections[:4]
        matrices, centers, losses = (section.view(torch.float32) for section in numbers)
        losses = losses.view(len(plan.views), -1)
        self._slots = [PhotoSlot(v.pixels._replace(depth=None), model.device) for v in plan.views]
        views = [
            replace(view, photo_id=index, pixels=slot.pixels).retiled(view.grid)
            for index, (view, slot) in enumerate(zip(plan.views, self._slots, strict=True))
        ]
        self._noise = matrices.new_empty(model.state.count, 3) if plan.noise_scale else None
        self._plan = plan._replace(
            views=views,
            backgrounds=list(losses[:, :3]),
            poses=Poses(matrices.view(-1, 4, 4), centers.view(-1, 3)),
            update=replace(plan.update, noise=self._noise),
            noise_scale=0.0,
        )
        step = model.tiled_step
        tile_pixels = max(tile.box.area for view in views for tile in view.tiles)
        at_once = tiles_at_once(model.kernels, tile_pixels, has_spare_memory)
        staging, overlaps = Staging(of_backend, sizes.rows), Capacity(sizes.overlaps, status[:1])
        self._step = _BoundedStep(
            _StagedBackend(cast(FusedBackend, step.backend), staging),  # type: ignore[arg-type]
            partial(bounded_rasterizer, overlaps, backward=model.kernels.backward),
            [_StagedLoss(losses[:, 3:])],
            step.corrections,
            sizes=sizes,
            needed=status[:2],
            is_void=status.new_empty(1),
            tiles_at_once=at_once,
        )

    def load(self, plan: StepPlan, inputs: StepInputs) -> None:
        self._parameters.store(inputs.sections)
        for slot, view in zip(self._slots, plan.views, strict=True):
            slot.load(view.pixels)
        if self._noise is not None:
            self._model.noise_source(plan)(self._noise)

    def launch(self) -> Tensor:
        """Returns the losses. It never waits for the device, and uploads nothing."""
        parts = cast(Sequence[Recordable], self._step.corrections)
        for part, section in zip(parts, self._parameters.sections[4:], strict=True):
            part.staged = section
        try:
            losses = self._model.launch(self._plan, self._step)
        finally:
            for part in parts:
                part.staged = None
        self._voided += self._step.is_void  # only now, since a step that failed is not queued
        return losses


@dataclass(frozen=True, kw_only=True)
class _BoundedStep(TiledStep):
    sizes: Sizes
    needed: Tensor  # [2] int32
    is_void: Tensor  # [1] int32
    tiles_at_once: int

    def _rasterizer_of(self, projection: Projection, slot: int) -> Rasterizer:
        length = cast(FusedProjection, projection).ends[slot, -1:]
        return partial(self.rasterizer, length=length)  # type: ignore[call-arg]

    def _skip(self, projection: Projection, losses: Tensor) -> Tensor:
        ends, skip = cast(FusedProjection, projection).ends, losses.new_empty(())
        outputs = (self.needed, self.is_void, skip)
        _JUDGE(1, 1, losses, len(losses), ends, *ends.shape, *self.sizes, *outputs)
        return skip

    def in_any_order(self, jobs: Sequence[Callable[[], None]], are_tiles: bool = True) -> None:
        side_by_side(jobs, self.tiles_at_once if are_tiles else len(jobs), self.needed.device)


class _StagedBackend:
    def __init__(self, backend: FusedBackend, staging: Staging) -> None:
        self.project = partial(backend.project, staging=staging)


class _StagedLoss(PhotometricLoss):
    def __init__(self, weights: Tensor) -> None:
        """`weights [B, 2]` are for the step's views, whose photo ids count from 0."""
        super().__init__(ssim_weight=0.0, use_cuda=True)
        self._of_views = weights

    def differentiate(self, rendering: Rendering, target: Target, totals: Tensor) -> Rendering:
        weights = self._of_views[target.photo_id]
        return photometric.differentiate(rendering, target.photo, target.own, weights, totals)


def _shape(view: View) -> Hashable:
    pixels = view.pixels
    return view.photo_size, view.region, len(view.tiles), pixels.alpha is None, pixels.mask is None
