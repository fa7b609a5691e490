"""The LightningModule that trains radiance fields."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from splatlab.data.rays.batch import RayBatch
from splatlab.data.tiles import View
from splatlab.geometry.camera import Camera
from splatlab.models.nerf.data_module import RayDataModule
from splatlab.models.nerf.evaluation import evaluate_field
from splatlab.models.nerf.model import NerfModel
from splatlab.ops.variants import NerfKernels
from splatlab.training.refined_cameras import refined_cameras
from splatlab.training.run_module import EvaluatedView, RunModule, StepRecord

_QUANTILES = {"median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}


class NerfModule(RunModule):
    model: NerfModel
    data: RayDataModule

    def __init__(
        self,
        model: NerfModel,
        data: RayDataModule,
        kernels: NerfKernels,
        photos_by_scene: Mapping[str, range],
    ) -> None:
        super().__init__()
        self.model, self.data = model, data
        self._kernels, self._photos_by_scene = kernels, photos_by_scene

    def training_step(self, batches: list[RayBatch], batch_index: int) -> None:
        step = self.model.steps_done
        self.last_step = StepRecord(step, (), self.model.update(batches))

    def load_photos(self) -> None:
        if self.model.steps_done < self.model.schedule.max_steps:
            self.data.rays.open()
        self.data.cache.warm()

    def evaluate(self, view: View) -> EvaluatedView:
        scene = [view.photo_id in ids for ids in self._photos_by_scene.values()].index(True)
        return evaluate_field(
            self.model.fields[scene], view, self.model.evaluation_background(scene)
        )

    def is_worth_saving(self) -> bool:
        return all(values.isfinite().all() for values in self.model.network.parameters())

    @property
    def corrects_colors(self) -> bool:
        return self.model.grids is not None

    def refined_cameras(self) -> list[Camera] | None:
        if self.model.poses is None:
            return None
        poses, photos = self.model.poses.cam_to_world().detach(), self.model.photos
        parts = zip(photos.scenes, photos.photos_of_scene, strict=True)
        return [c for s, ids in parts for c in refined_cameras(s, poses[ids.start : ids.stop])]

    def settings(self) -> dict[str, str]:
        rays = self.data.rays
        fields = (
            f"{'bounded' if field.bounded else 'unbounded'}, {field.marching.name} marching"
            for field in self.model.fields
        )
        workers = "" if rays.workers is None else f", {rays.workers} workers"
        return {"field": "; ".join(fields), "rays": rays.source.name + workers}

    def kernels(self) -> dict[str, str]:
        return self._kernels.in_use(self.corrects_colors)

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
