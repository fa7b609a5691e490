"""Splats and their corrections, and how one batch updates them. No Lightning here."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splatlab.corrections.bilateral_grid import GridCorrection
from splatlab.corrections.poses import PoseRefiner
from splatlab.data.scene import Scene
from splatlab.data.tiles import View
from splatlab.distributed.ranks import ALONE
from splatlab.geometry.camera import Poses
from splatlab.models.splat.config import Background, SplatConfig
from splatlab.ops.photometric import Color
from splatlab.ops.stages import stage
from splatlab.ops.variants import Kernels
from splatlab.randomness import derive_seed
from splatlab.schedule import Schedule
from splatlab.splats.backend import Update
from splatlab.splats.state import SplatState
from splatlab.splats.step import TiledStep, statistic_scales
from splatlab.splats.strategies.base import StepContext, Strategy

_BETAS = (0.9, 0.999)


@dataclass
class SplatModel:
    """Grids and refined poses exist for the training photos, in the order of `train_ids`."""

    scene: Scene
    config: SplatConfig
    kernels: Kernels
    state: SplatState
    tiled_step: TiledStep
    strategy: Strategy
    grids: GridCorrection | None
    refiner: PoseRefiner | None
    schedule: Schedule
    seed: int
    steps_done: int = field(default=0, init=False)
    pixels_seen: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        means = self.state.params.means
        self.device, self.ranks = means.device, self.state.ranks
        self.is_whole = True  # False while losing another rank would leave a step half done
        self._generator = torch.Generator(self.device)
        self._train_index = {photo: index for index, photo in enumerate(self.scene.train_ids)}
        cam_to_world = np.stack([photo.camera.cam_to_world for photo in self.scene.photos])
        self._given_poses = Poses.from_cam_to_world(cam_to_world, like=means)
        self._background = self.config.background.settled(self.scene.has_alpha)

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

    def update(self, views: Sequence[View], batch: float) -> Tensor:
        """One optimizer step. Returns the weighted terms of `loss_names`, without waiting for them.

        For a `batch` of B photos, learning rates scale by √B and Adam's betas become β^B.
        If memory runs out, nothing has changed. If the loss is not finite, no parameter changes.
        """
        context = self._context()
        indices = [self._train_index[view.photo_id] for view in views]
        poses = self.refiner.poses(indices) if self.refiner else self._poses_as_given(views)
        if self.grids:
            self.grids.begin(indices)
        with stage("render"):
            projection, losses, skip = self.tiled_step.differentiate(
                self.state.params, views, poses, self._backgrounds(views), self.sh_degree
            )
        self.is_whole = self.ranks is ALONE
        with stage("update"):
            plan = self._plan(views, batch, context, losses, skip)
            pose_grads = projection.update(self.state, plan)
        del projection

        progress, lr_scale = self.schedule.progress(context.step), math.sqrt(batch)
        if self.refiner and pose_grads:
            self.refiner.update(indices, pose_grads, progress, skip, lr_scale)
        if self.grids:
            self.grids.update(context.step, progress, skip, lr_scale, plan.regularizers)
        if self.ranks is not ALONE:
            self.ranks.broadcast([t for part in self._corrections for t in part.order_dependent()])
        return losses

    def finish_step(self, views: Sequence[View]) -> None:
        """Densify, after `update` has freed its buffers, and count the step."""
        self.strategy.after_step(self.state, self._context("densify"))
        self.steps_done += 1
        self.pixels_seen += sum(view.region.area for view in views)
        self.is_whole = True

    def tensors(self) -> list[Tensor]:
        """Of `state_dict`, but on the device."""
        corrections = (t for part in self._corrections for t in part.state_dict().values())
        return [*self.state.tensors(), *corrections]

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain types only."""
        return {
            "steps_done": self.steps_done,
            "pixels_seen": self.pixels_seen,
            "splats": self.state.state_dict(),
            "grids": self.grids.state_dict() if self.grids else None,
            "poses": self.refiner.state_dict() if self.refiner else None,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.steps_done, self.pixels_seen = saved["steps_done"], saved["pixels_seen"]
        self.state.load_state_dict(saved["splats"])
        if self.grids:
            self.grids.load_state_dict(saved["grids"])
        if self.refiner:
            self.refiner.load_state_dict(saved["poses"])

    @property
    def _corrections(self) -> list[GridCorrection | PoseRefiner]:
        return [part for part in (self.grids, self.refiner) if part]

    def _context(self, purpose: str = "noise") -> StepContext:
        self._generator.manual_seed(derive_seed(self.seed, purpose, self.steps_done))
        return StepContext(self.steps_done, self.schedule, self.scene.scale, self._generator)

    def _poses_as_given(self, views: Sequence[View]) -> Poses:
        # Slices, because indexing with a list would upload it and wait for the GPU.
        rows = [[f[v.photo_id : v.photo_id + 1] for v in views] for f in self._given_poses]
        return Poses(*(torch.cat(parts) if len(parts) > 1 else parts[0] for parts in rows))

    def _backgrounds(self, views: Sequence[View]) -> list[Color]:
        if self._background is not Background.random:
            return [self.evaluation_background] * len(views)
        draw = random.Random(derive_seed(self.seed, "background", self.steps_done)).random
        return [(draw(), draw(), draw()) for _ in views]

    def _plan(
        self,
        views: Sequence[View],
        batch: float,
        context: StepContext,
        losses: Tensor,
        skip: Tensor,
    ) -> Update:
        lr, strategy = self.config.lr, self.strategy
        decay = lr.means_final_fraction ** self.schedule.progress(context.step)
        means_lr = lr.means * self.scene.scale * decay
        rates = (means_lr, lr.log_scales, lr.quats, lr.logit_opacities, lr.sh_dc, lr.sh_rest)
        noise = None
        if spread := strategy.noise_scale(means_lr * math.sqrt(batch)):
            noise = torch.empty_like(self.state.params.means)
            noise.normal_(0, spread, generator=context.generator)
        return Update(
            number=context.step + 1,
            learning_rates=tuple(rate * math.sqrt(batch) for rate in rates),
            betas=(_BETAS[0] ** batch, _BETAS[1] ** batch),
            opacity_regularizer=strategy.opacity_regularizer,
            scale_regularizer=strategy.scale_regularizer,
            stat_scales=statistic_scales(views) if strategy.wants_statistics(context) else None,
            absgrad=strategy.uses_absgrad,
            noise=noise,
            skip=skip,
            regularizers=losses[-1:],
        )
