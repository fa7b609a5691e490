"""The LightningDataModule of the NeRF: rays to train on, whole photos to score."""

from dataclasses import replace

from splatlab.data.cache import PhotoCache
from splatlab.data.options import SceneOptions
from splatlab.data.rays.feeder import RayFeeder
from splatlab.data.rays.pipeline import RayPipeline
from splatlab.data.scene import Scene
from splatlab.data.tiles import View, check_grid, make_view
from splatlab.schedule import Schedule
from splatlab.training.data_module import StepDataModule
from splatlab.training.prefetch import Prefetcher


class RayDataModule(StepDataModule):
    grid = 1

    def __init__(
        self, scene: Scene, options: SceneOptions, rays: RayPipeline, schedule: Schedule, seed: int
    ) -> None:
        super().__init__()
        for index in scene.test_ids:
            check_grid(self.grid, scene.photos[index].camera, scene.photos[index].name)
        self.scene, self.rays, self.schedule, self.seed = scene, rays, schedule, seed
        self.cache = PhotoCache(replace(scene, train_ids=()), options)  # `rays` holds the others

    def whole_view(self, photo_id: int) -> View:
        camera = self.scene.photos[photo_id].camera
        return make_view(photo_id, camera, self.cache[photo_id], self.grid)

    def batches(self, steps: range) -> RayFeeder:
        return self.rays.feeder(steps, self.seed)

    def val_dataloader(self) -> Prefetcher[View]:
        return Prefetcher(self.whole_view, self.scene.test_ids)
