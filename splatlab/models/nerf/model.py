"""Each scene's field with the corrections, and how one batch updates them. No Lightning here."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from splatlab.config.model import Background
from splatlab.data.rays.batch import RayBatch
from splatlab.data.rays.error_map import ErrorMap
from splatlab.data.rays.photos import TrainingPhotos
from splatlab.data.scene import Scene
from splatlab.errors import require
from splatlab.geometry.frame import WorldFrame
from splatlab.models.nerf.corrections import RayGrids, RayModules, RayPoses
from splatlab.models.nerf.scaled_adam import ScaledAdam
from splatlab.nerf import losses
from splatlab.nerf.config import NerfConfig
from splatlab.nerf.marcher import Marched
from splatlab.nerf.scene_field import SceneField
from splatlab.ops.photometric import Color
from splatlab.ops.stages import stage
from splatlab.randomness import derive_seed
from splatlab.schedule import Schedule

_RAY_MULTIPLE = 32  # so that sizes recur
_PROBES_A_SAMPLE = 16  # at most, which bounds the memory where most samples are hidden


@dataclass
class NerfModel:
    scene: Scene  # all scenes' photos together
    photos: TrainingPhotos
    config: NerfConfig
    fields: Sequence[SceneField]  # of each scene, as are the backgrounds
    backgrounds: Sequence[Background]  # not `auto`
    depth_weight: float
    grids: RayGrids | None
    poses: RayPoses | None
    corrections: RayModules | None
    error_map: ErrorMap | None
    optimizer: ScaledAdam
    schedule: Schedule
    seed: int
    device: torch.device
    steps_done: int = field(default=0, init=False)
    pixels_seen: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        budget = self.config.samples_per_step
        self.ray_counts = [_rounded(budget / f.marcher.first_samples_per_ray) for f in self.fields]
        self.last_marched: list[Marched] = []
        parts = {"grids": self.grids, "poses": self.poses, "error_map": self.error_map}
        self.network = nn.ModuleDict({name: part for name, part in parts.items() if part})
        if self.corrections:
            self.network["corrections"] = self.corrections
        self.network["fields"] = nn.ModuleList(self.fields)

        optional = {"depth": self.depth_weight, "mask": self.config.mask_weight, "tv": self.grids}
        marchers = dict.fromkeys(name for f in self.fields for name in f.marcher.loss_names)
        self.loss_names = ("mse", *marchers, *(name for name, used in optional.items() if used))
        self._zero, self._white = (torch.tensor(value, device=self.device) for value in (0.0, 1.0))
        on_gpu = self.device.type == "cuda"
        # NerfAcc draws from the device's default generator, so the whole step does.
        self._generator = (
            torch.cuda.default_generators[self.device.index] if on_gpu else torch.default_generator
        )

    def evaluation_background(self, scene: int) -> Color:
        return self.backgrounds[scene].evaluation_color

    def learning_rates(self) -> dict[str, float]:
        return self.optimizer.learning_rates(
            self.steps_done, self.schedule.progress(self.steps_done)
        )

    def update(self, batches: Sequence[RayBatch]) -> Tensor:
        """One optimizer step on a batch for each scene. Returns the terms of `loss_names`."""
        step = self.steps_done
        self._generator.manual_seed(derive_seed(self.seed, "rays", step))
        self.last_marched = []
        terms: dict[str, Tensor] = {}
        for scene, batch in enumerate(batches):
            for name, term in self._scene_losses(scene, batch).items():
                terms[name] = terms[name] + term if name in terms else term
        if self.grids:
            terms["tv"] = len(batches) * self.grids.variation()
        stacked = torch.stack([terms.get(name, self._zero) for name in self.loss_names])

        with stage("backward"):
            self.optimizer.backward(stacked.sum())
        with stage("update"):
            self.optimizer.step(step, self.schedule.progress(step))
            if self.grids:
                self.grids.recenter(self.photos.shots_of_scene)
        self.steps_done += 1
        return stacked.detach()

    def _scene_losses(self, scene: int, batch: RayBatch) -> dict[str, Tensor]:
        count, weights = min(self.ray_counts[scene], len(batch)), None
        with stage("select"):
            if self.error_map:
                rays, weights = self.error_map.resample(batch, count)
            else:
                rays = batch[:count]
        with stage("render"):
            posed = self.poses(rays) if self.poses else (rays.origins, rays.directions)
            marched = self.fields[scene](*posed, self.steps_done, bool(self.depth_weight))
        self._count(scene, count, marched)

        with stage("loss"):
            if self.grids:
                marched = marched._replace(rgb=self.grids(marched.rgb, rays))
            if self.corrections:
                marched = marched._replace(rgb=self.corrections(marched.rgb, rays))
            errors = {"mse": losses.color_error(marched, rays, self._background(scene, rays))}
            if self.depth_weight:
                errors["depth"] = self.depth_weight * losses.depth_error(marched, rays)
            if self.config.mask_weight and self.photos.scenes[scene].has_alpha:
                errors["mask"] = self.config.mask_weight * losses.mask_error(marched, rays)
            if rays.mask is not None:
                errors = {name: error * rays.mask for name, error in errors.items()}
            if self.error_map:
                self.error_map.record(rays, errors["mse"].detach().sqrt())
            if weights is not None:
                errors = {name: error * weights for name, error in errors.items()}
            return {name: error.mean() for name, error in errors.items()} | marched.losses

    def _background(self, scene: int, rays: RayBatch) -> Tensor | None:
        if self.backgrounds[scene] is Background.random:
            return torch.rand_like(rays.colors)
        return self._white if self.backgrounds[scene] is Background.white else None

    def _count(self, scene: int, rays: int, marched: Marched) -> None:
        """Choose the next step's rays so that they give `samples_per_step`."""
        cost = max(marched.samples, marched.probes / _PROBES_A_SAMPLE, 1)
        self.ray_counts[scene] = _rounded(rays * min(self.config.samples_per_step / cost, 2))
        self.pixels_seen += rays
        self.last_marched.append(marched)

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain types only."""
        return {
            "steps_done": self.steps_done,
            "pixels_seen": self.pixels_seen,
            "ray_counts": list(self.ray_counts),
            "frames": self._frames(),
            "network": dict(self.network.state_dict()),
            "optimizer": self.optimizer.state_dict(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for scene, (*origin, scale) in zip(self.photos.scenes, saved["frames"], strict=True):
            require(
                WorldFrame(np.array(origin), scale).matches(scene.frame),
                f"{scene.reconstruction} is not the scene that the run was trained on: its cameras "
                "stand elsewhere.",
            )
        own, network = self.network.state_dict(), saved["network"]
        if not self.corrections:  # only training needs them
            network = {k: v for k, v in network.items() if not k.startswith("corrections.")}
        shapes = [{key: value.shape for key, value in s.items()} for s in (own, network)]
        require(
            shapes[0] == shapes[1],
            "The saved field or its corrections are of another kind than these settings ask for.",
        )
        self.network.load_state_dict(network)
        self.optimizer.load_state_dict(saved["optimizer"])
        self.steps_done, self.pixels_seen = saved["steps_done"], saved["pixels_seen"]
        self.ray_counts = list(saved["ray_counts"])

    def _frames(self) -> list[list[float]]:
        return [[*s.frame.origin.tolist(), float(s.frame.scale)] for s in self.photos.scenes]


def _rounded(rays: float) -> int:
    return max(round(rays / _RAY_MULTIPLE), 1) * _RAY_MULTIPLE
