"""Splats and their corrections, and how one batch updates them. No Lightning here."""

import copy
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import filterfalse
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from splatlab.config.model import Background, SplatConfig
from splatlab.corrections.base import Correction, Crop, StepEnd
from splatlab.corrections.bilateral_grid import GridCorrection
from splatlab.corrections.camera_response import CameraResponse
from splatlab.corrections.poses import PoseRefiner
from splatlab.data.scene import Scene
from splatlab.data.tiles import View
from splatlab.distributed.ranks import ALONE
from splatlab.distributed.shards import Shards
from splatlab.geometry.camera import Box, Camera, Poses
from splatlab.models.splat.pose_fit import fit_pose
from splatlab.ops.photometric import Color
from splatlab.ops.screen import Rendering
from splatlab.ops.stages import stage
from splatlab.ops.variants import Kernels, Op, Step
from splatlab.randomness import derive_seed
from splatlab.schedule import Schedule
from splatlab.splats import statistics
from splatlab.splats.backend import Lag, Projection, Update
from splatlab.splats.clearance import clear_balls, keep_clear
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.sharded_state import ShardedState
from splatlab.splats.state import SplatState
from splatlab.splats.statistics import Statistic
from splatlab.splats.step import Request, TiledStep, statistic_scales
from splatlab.splats.strategies.base import StepContext, Strategy, StrategyMemory
from splatlab.splats.strategies.hosted import HostedStrategy, works_on_shards

_STEPS_BETWEEN_CLEARINGS = 40


class StepPlan(NamedTuple):
    """All that the host decides about a step."""

    views: Sequence[View]
    photo_indices: Sequence[int]  # among the training photos
    backgrounds: Sequence[Color | Tensor]
    sh_degree: int
    request: Request
    update: Update
    end: StepEnd
    noise_scale: float
    poses: Poses | None = None  # by default as the scene gives them


@dataclass
class SplatModel:
    """Corrections count photos in the order of the scene's `train_ids`."""

    scene: Scene
    config: SplatConfig
    kernels: Kernels
    state: SplatState
    tiled_step: TiledStep
    strategy: Strategy
    corrections: dict[str, Correction]  # the step's, by their names in a checkpoint
    schedule: Schedule
    seed: int
    steps_done: int = field(default=0, init=False)
    pixels_seen: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        means = self.state.params.means
        self.device, self.ranks = means.device, self.state.ranks
        self._generator, self._noise_generator = (torch.Generator(self.device) for _ in range(2))
        self._unset = means.new_empty(0)  # in a plan, for the tensors that its launch makes
        self._train_index = {photo: index for index, photo in enumerate(self.scene.train_ids)}
        cam_to_world = np.stack([photo.camera.cam_to_world for photo in self.scene.photos])
        self.given_poses = Poses.from_cam_to_world(cam_to_world, like=means)
        self._background = self.config.background.settled(self.scene.has_alpha)
        self._batch = 1.0  # of the last update

        self.strategy = copy.deepcopy(self.strategy)  # the config's own stays as the user gave it
        self._strategy_memory = StrategyMemory(self.strategy)
        self._statistics = frozenset(self.strategy.statistics)
        others = [statistic.name for statistic in statistics.own_buffers(self._statistics)]
        self.state.track(Statistic.absgrad in self._statistics, others)
        self._densifier: Strategy | HostedStrategy = self.strategy
        if isinstance(self.state, ShardedState) and not works_on_shards(self.strategy):
            self._densifier = HostedStrategy(self.strategy, self._strategy_memory, self.state)
        self._densifier.setup(self.state)

    @property
    def response(self) -> CameraResponse | None:
        return cast(CameraResponse | None, self.corrections.get("response"))

    @property
    def grids(self) -> GridCorrection | None:
        return cast(GridCorrection | None, self.corrections.get("grids"))

    @property
    def refiner(self) -> PoseRefiner | None:
        return cast(PoseRefiner | None, self.corrections.get("poses"))

    @property
    def corrects_colors(self) -> bool:
        return any(type(part).apply is not Correction.apply for part in self.corrections.values())

    @property
    def loss_names(self) -> tuple[str, ...]:
        return (*self.tiled_step.loss_names, "regularizers")

    @property
    def sh_degree(self) -> int:
        every = self.schedule.stretched(self.config.sh_degree_every)
        if every == 0 or self.config.init_ply is not None:
            return self.config.sh_degree
        return min(self.steps_done // every, self.config.sh_degree)

    @property
    def evaluation_background(self) -> Color:
        return self._background.evaluation_color

    def learning_rates(self) -> dict[str, float]:
        """Of the coming step, for each field of the splats."""
        return dict(zip(Gaussians._fields, self._rates()[:-1], strict=True))

    def update(self, views: Sequence[View], batch: float) -> Tensor:
        """One optimizer step. Returns the weighted terms of `loss_names`, without waiting for them.

        For a `batch` of B photos, learning rates scale by √B and Adam's betas become β^B.
        If memory runs out, nothing has changed. If the loss is not finite, no parameter changes.
        """
        return self.launch(self.plan(views, batch))

    def plan(self, views: Sequence[View], batch: float) -> StepPlan:
        """The host's half of `update`, which needs no device."""
        self._batch = batch
        context, strategy, lr = self._context(), self.strategy, self.config.lr
        gathers = strategy.wants_statistics(context)
        wanted = self._statistics if gathers else frozenset()
        request = Request(
            context.step,
            absgrad=Statistic.absgrad in wanted,
            weights=Statistic.weight in wanted,
            error_map=strategy.error_map if Statistic.error in wanted else None,
            pose_gradient=any(map(_moves_poses, self.corrections.values())),
        )
        *rates, means_per_size = self._rates()
        share = self.state.count / max(self.state.total, 1)  # the regularisers are means
        noise_scale = strategy.noise_scale(rates[0])
        on_unseen = (strategy.opacity_regularizer, strategy.scale_regularizer, noise_scale)
        acts_on_unseen = any(on_unseen) or self.tiled_step.backend.parameter_losses
        update = Update(
            number=context.step + 1,
            learning_rates=tuple(rates),
            betas=(lr.beta1**batch, lr.beta2**batch),
            opacity_regularizer=share * strategy.opacity_regularizer,
            scale_regularizer=share * strategy.scale_regularizer,
            stat_scales=statistic_scales(views) if gathers else None,
            absgrad=request.absgrad,
            noise=None,
            skip=self._unset,
            regularizers=self._unset,
            means_per_size=means_per_size,
            waits_whole=self.state.lazy and not acts_on_unseen,
        )
        progress = self.schedule.progress(context.step)
        return StepPlan(
            views,
            [self._train_index[view.photo_id] for view in views],
            self._backgrounds(views),
            self.sh_degree,
            request,
            update,
            StepEnd(context.step, progress, self._unset, math.sqrt(batch)),
            noise_scale,
        )

    def launch(self, plan: StepPlan, tiled_step: TiledStep | None = None) -> Tensor:
        """The device's half of `update`. It may come some steps after its plan."""
        views, parts, step = plan.views, self.corrections.values(), tiled_step or self.tiled_step
        poses = plan.poses or self._poses_as_given(views)
        for part in parts:
            part.begin(plan.photo_indices)
            poses = part.move(poses)
        lag = Lag(self.state, plan.update) if plan.update.waits_whole else None
        with stage("render"):
            projection, losses, skip = step.differentiate(
                self.state.params, views, poses, plan.backgrounds, plan.sh_degree, plan.request, lag
            )
        end = plan.end._replace(skip=skip, penalties=losses[-1:])

        def update_geometry() -> None:
            nonlocal end, projection
            end = end._replace(pose_grads=self._update_splats(plan, projection, skip, losses[-1:]))
            del projection  # the corrections must not run out of memory now
            for part in filter(_moves_poses, parts):
                part.update(end)

        def update_colors() -> None:
            for part in filterfalse(_moves_poses, parts):
                part.update(end)

        step.in_any_order([update_geometry, update_colors], are_tiles=False)
        if self.ranks is not ALONE:
            self.ranks.broadcast([t for part in parts for t in part.order_dependent()])
        return losses

    def noise_source(self, plan: StepPlan) -> Callable[[Tensor], Tensor]:
        """Fills tensors with the step's noise."""
        self._noise_generator.manual_seed(derive_seed(self.seed, "noise", plan.end.step))
        return partial(Tensor.normal_, std=plan.noise_scale, generator=self._noise_generator)

    def finish_step(self, views: Sequence[View], state: SplatState | None = None) -> None:
        """Densify, after `update` has freed its buffers, and count the step.

        All that looks at the splats here must go through `state`, which may have to wait for them.
        """
        state = state or self.state
        try:
            if self.config.keeps_cameras_clear and self.steps_done % _STEPS_BETWEEN_CLEARINGS == 0:
                use_cuda = self.kernels.step is Step.fused
                keep_clear(state.params, self._clear_balls, self.config.max_angular_size, use_cuda)
            self._densifier.after_step(state, self._context("densify"))
        finally:  # the update is made, so a run that is saved after a failure must not repeat it
            self.steps_done += 1
            self.pixels_seen += sum(view.region.area for view in views)

    def lens_gain(self, view: View, box: Box) -> Tensor | None:
        """The learnt vignetting `[h, w, 1]` of `box` in a view of any photo, if there is any."""
        if self.response is None:
            return None
        crop = Crop(view.in_photo(box), view.photo_size)
        return self.response.lens_gain(self.scene.photos[view.photo_id], crop)

    def corrected(self, view: View, rendering: Rendering, box: Box) -> Rendering:
        """`box` of a training photo's view, with that photo's own corrections of colour."""
        rgb, crop = rendering.rgb, Crop(view.in_photo(box), view.photo_size)
        for part in self.corrections.values():
            part.begin([self._train_index[view.photo_id]])
            rgb, _ = part.apply(0, rgb, crop)
        return rendering._replace(rgb=rgb)

    def fitted_camera(self, view: View) -> Camera:
        """`view.camera`, moved until the splats, which stay as they are, best match its photo."""
        return fit_pose(
            self.tiled_step,
            self.state.params,
            self.sh_degree,
            view,
            self.scene.points,
            self.evaluation_background,
            self.lens_gain,
            use_cuda=self.kernels.pose_update is Op.cuda,
        )

    def tensors(self) -> list[Tensor]:
        """Of `state_dict`, but on the device."""
        corrections = (t for part in self.corrections.values() for t in part.state_dict().values())
        return [*self.state.tensors(), *corrections]

    def state_dict(self, splats: bool = True) -> dict[str, Any]:
        """A copy on the CPU, of tensors and plain types only."""
        corrections = {
            name: {key: value.to("cpu", copy=True) for key, value in part.state_dict().items()}
            for name, part in self.corrections.items()
        }
        return {
            "steps_done": self.steps_done,
            "pixels_seen": self.pixels_seen,
            "splats": self.state.state_dict() if splats else {},
            "strategy": self._strategy_memory.state_dict(),
            "grids": None,
            "poses": None,
            **corrections,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.steps_done, self.pixels_seen = saved["steps_done"], saved["pixels_seen"]
        self.state.load_state_dict(saved["splats"])
        self._strategy_memory.load_state_dict(saved.get("strategy", {}), self.device)
        for name, part in self.corrections.items():
            if name in saved:  # a resumed run may add a loss
                part.load_state_dict(saved[name])

    @cached_property
    def _clear_balls(self) -> Tensor:
        cameras = [self.scene.photos[index].camera for index in self.scene.train_ids]
        balls = clear_balls(cameras, self.scene.points, self.config.clearance)
        return self._unset.new_tensor(balls)

    def _update_splats(
        self, plan: StepPlan, projection: Projection, skip: Tensor, regularizers: Tensor
    ) -> Poses | None:
        """Returns the gradient of the poses, if they move."""
        with stage("update"):
            update = replace(plan.update, skip=skip, regularizers=regularizers)
            if plan.noise_scale:
                fill, means = self.noise_source(plan), self.state.params.means
                noise = Shards(self.ranks).draw(means, self.state.total, fill)
                update = replace(update, noise=noise)
            pose_grads = projection.update(self.state, update)
        if self.ranks is not ALONE:
            self.ranks.all_reduce([regularizers, *(pose_grads or ())])
        return pose_grads

    def _context(self, purpose: str = "noise") -> StepContext:
        self._generator.manual_seed(derive_seed(self.seed, purpose, self.steps_done))
        epoch = math.ceil(len(self.scene.train_ids_by_shot) / self._batch)
        return StepContext(self.steps_done, self.schedule, self.scene.scale, self._generator, epoch)

    def _poses_as_given(self, views: Sequence[View]) -> Poses:
        # Slices, because indexing with a list would upload it and wait for the GPU.
        rows = [[f[v.photo_id : v.photo_id + 1] for v in views] for f in self.given_poses]
        return Poses(*(torch.cat(parts) if len(parts) > 1 else parts[0] for parts in rows))

    def _backgrounds(self, views: Sequence[View]) -> list[Color]:
        noise = 1 if self._background is Background.random else self.config.background_noise
        if not noise:
            return [self.evaluation_background] * len(views)
        draw = random.Random(derive_seed(self.seed, "background", self.steps_done)).random
        base = [(1 - noise) * value for value in self.evaluation_background]
        return [cast(Color, tuple(value + noise * draw() for value in base)) for _ in views]

    def _rates(self) -> list[float]:
        """In the order of `Gaussians`, and then `means_per_size`."""
        lr, progress = self.config.lr, self.schedule.progress(self.steps_done)
        decay = lr.means_final_fraction**progress
        shared = math.sqrt(self._batch)
        if lr.cooldown:
            shared *= min((1 - progress) / lr.cooldown, 1)
        means = lr.means * self.scene.scale * decay
        others = (lr.log_scales, lr.quats, lr.logit_opacities, lr.sh_dc, lr.sh_rest)
        return [rate * shared for rate in (means, *others, lr.means * lr.means_per_size * decay)]


def _moves_poses(correction: Correction) -> bool:
    return type(correction).move is not Correction.move
