"""The LightningModule that trains radiance fields."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch

from splatlab.checkpoint import Checkpoint
from splatlab.config.schema import RunConfig
from splatlab.data.cache import GIB
from splatlab.data.rays.batch import RayBatch
from splatlab.data.rays.joining import join_scenes
from splatlab.data.rays.pipeline import RayPipeline
from splatlab.data.tiles import View
from splatlab.distributed.ranks import Ranks
from splatlab.errors import require
from splatlab.geometry.camera import Camera
from splatlab.geometry.frame import WorldFrame
from splatlab.metrics import EvaluatedView
from splatlab.models.nerf.build import build_model, choose_kernels, open_scenes
from splatlab.models.nerf.data_module import RayDataModule
from splatlab.models.nerf.evaluation import evaluate_field
from splatlab.models.nerf.gpu_cache import trim_cache
from splatlab.models.nerf.model import NerfModel
from splatlab.nerf.config import Marching
from splatlab.ops.variants import NerfKernels
from splatlab.splats.gaussians import Gaussians
from splatlab.training.device import claim_budget
from splatlab.training.loss_guard import StepRecord
from splatlab.training.refined_cameras import refined_cameras
from splatlab.training.run_module import RunModule

log = logging.getLogger(__name__)

_QUANTILES = {"median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}
_STEPS_BETWEEN_TRIMS = 32  # so that refilling the cache cannot take much of the time


class NerfModule(RunModule):
    model: NerfModel
    data: RayDataModule
    out_of_memory_advice = (
        "Out of GPU memory. Lower nerf.samples_per_step or nerf.render_rays, or set "
        "data.rays.source=generated."
    )

    def __init__(
        self,
        model: NerfModel,
        data: RayDataModule,
        kernels: NerfKernels,
        photos_by_scene: Mapping[str, range],
    ) -> None:
        super().__init__(model, data)
        self._kernels, self._photos_by_scene = kernels, photos_by_scene

    @classmethod
    def _build(
        cls,
        config: RunConfig,
        device: torch.device,
        checkpoint: Checkpoint | None,
        gaussians: Gaussians | None,
        ranks: Ranks,
    ) -> Self:
        require(gaussians is None, "model=nerf cannot start from splats.")
        data, on_gpu = config.data, device.type == "cuda"
        kernels = choose_kernels(config, on_gpu)
        scenes = open_scenes(data, device, checkpoint)
        joined, photos_by_scene = join_scenes(scenes)
        if checkpoint is not None:
            checkpoint.check_scene(joined)
        elif data.depths and not config.model.depth_weight:
            log.warning("No loss uses the depth maps: set model.depth_weight above 0.")

        budget = claim_budget(device, data.memory_budget_gib) if on_gpu else 0
        model = build_model(config, joined, list(scenes.values()), kernels, device)
        if checkpoint is not None:
            model.load_state_dict(checkpoint.model)
        ram = None if data.cache_gib is None else data.cache_gib * GIB
        rays = RayPipeline(model.photos, data.rays, device, ram, budget)
        views = RayDataModule(joined, data, rays, model.schedule, config.seed)
        return cls(model, views, kernels, photos_by_scene)

    def update(self, batches: list[RayBatch]) -> StepRecord:
        if self.model.steps_done % _STEPS_BETWEEN_TRIMS == 0:
            trim_cache(self.model.device)
        return StepRecord(self.model.steps_done, (), self.model.update(batches))

    def load_photos(self) -> None:
        if self.model.steps_done < self.model.schedule.max_steps:
            self.data.rays.open()
        self.data.cache.warm()

    def evaluate(self, view: View) -> EvaluatedView:
        trim_cache(self.model.device)
        scene = [view.photo_id in ids for ids in self._photos_by_scene.values()].index(True)
        return evaluate_field(
            self.model.fields[scene], view, self.model.evaluation_background(scene)
        )

    def is_worth_saving(self) -> bool:
        return all(values.isfinite().all() for values in self.model.network.parameters())

    @property
    def corrects_colors(self) -> bool:
        return self.model.grids is not None or self.model.corrections is not None

    def refined_cameras(self) -> list[Camera] | None:
        if self.model.poses is None:
            return None
        poses, photos = self.model.poses.cam_to_world().detach(), self.model.photos
        parts = zip(photos.scenes, photos.photos_of_scene, strict=True)
        return [c for s, ids in parts for c in refined_cameras(s, poses[ids.start : ids.stop])]

    def frames(self) -> list[WorldFrame]:
        return [scene.frame for scene in self.model.photos.scenes for _ in scene.photos]

    def settings(self) -> dict[str, str]:
        rays = self.data.rays
        fields = (
            f"{'bounded' if field.bounded else 'unbounded'}, {field.marching.name} marching"
            for field in self.model.fields
        )
        workers = "" if rays.workers is None else f", {rays.workers} workers"
        return {"field": "; ".join(fields), "rays": rays.source.name + workers}

    def kernels(self) -> dict[str, str]:
        occupancy = any(field.marching is Marching.occupancy for field in self.model.fields)
        return self._kernels.in_use(self.model.grids is not None, occupancy)

    def curves(self) -> dict[str, float]:
        marched = self.model.last_marched
        return {
            "rays": sum(len(scene.opacity) for scene in marched),
            "samples": sum(scene.samples for scene in marched),
            "probes": sum(scene.probes for scene in marched),
            "loss_scale": self.model.optimizer.loss_scale,
        }

    def progress(self) -> str:
        return f"{sum(len(scene.opacity) for scene in self.model.last_marched):,} rays"

    def summary(self) -> dict[str, Any]:
        return {
            "num_gaussians": None,
            "parameters": sum(values.numel() for values in self.model.network.parameters()),
            "ray_source": self.data.rays.source.name,
            "marching": ", ".join(field.marching.name for field in self.model.fields),
        }

    def photos_by_scene(self) -> Mapping[str, Sequence[int]]:
        return self._photos_by_scene if len(self._photos_by_scene) > 1 else {}

    def workload(self) -> dict[str, float]:
        counts = torch.cat([scene.samples_by_ray() for scene in self.model.last_marched]).float()
        spread = {name: counts.quantile(share) for name, share in _QUANTILES.items()}
        spread |= {"mean": counts.mean(), "none_share": (counts == 0).float().mean()}
        return {f"samples_per_ray/{name}": float(value) for name, value in spread.items()}
