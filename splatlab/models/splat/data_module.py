"""The LightningDataModule: whole photos in a cache, tiled views out."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from splatlab.data.cache import PhotoCache
from splatlab.data.coarse import CoarseToFine, shrunk
from splatlab.data.parallel import photo_threads
from splatlab.data.scene import Scene
from splatlab.data.tiles import View, check_grid, largest_grid, make_view
from splatlab.data.tiling import Tiling
from splatlab.ops.ssim import WINDOW
from splatlab.ops.stages import stage
from splatlab.randomness import derive_seed
from splatlab.schedule import Schedule
from splatlab.training.data_module import StepDataModule
from splatlab.training.prefetch import AHEAD, Prefetcher

_MOST_KEPT_BYTES = 2**30


@dataclass(frozen=True)
class Batch:
    """One update."""

    step: int
    views: tuple[View, ...]
    size: float  # in photos, for the optimizer's rates
    grid: int  # the run's, when the batch was prepared


class TileDataModule(StepDataModule):
    def __init__(
        self,
        scene: Scene,
        cache: PhotoCache,
        tiling: Tiling,
        grid: int,
        schedule: Schedule,
        batch_size: int = 1,
        seed: int = 0,
        coarse: CoarseToFine | None = None,
        pin_memory: bool = False,
    ) -> None:
        super().__init__()
        for photo in scene.photos:
            check_grid(grid, photo.camera, photo.name)
        self.scene, self.cache, self.tiling, self.grid = scene, cache, tiling, grid
        self.schedule, self.batch_size, self.seed = schedule, batch_size, seed
        self.coarse = coarse or CoarseToFine()
        self.pin_memory = pin_memory
        # Reading or decoding a photo takes many steps' time, so then every core has to help.
        self._ahead = AHEAD if cache.fits_ram else max(AHEAD, photo_threads())
        # Page-locked blocks are rounded up to a power of two.
        room = min(cache.spare_bytes / 2, _MOST_KEPT_BYTES)
        self._largest_kept_scale = math.sqrt(room / cache.bytes_of(scene.train_ids))
        self._most_pixels = max(
            sum(scene.photos[i].camera.frame.area for i in ids) for ids in scene.train_ids_by_shot
        )
        self._kept = _KeptViews()

    @property
    def can_regrid(self) -> bool:
        """Whether the grid may change during a run, which it may if samples do not depend on it."""
        return self.tiling.views_per_photo(self.grid + 1) == self.tiling.views_per_photo(self.grid)

    def batch(self, step: int) -> Batch:
        grid = self.grid
        return self._batch(step, grid, [self._train_view(s) for s in self._samples(step, grid)])

    def kept_batch(self, step: int) -> Batch | None:
        """The batch, if all its views are ready."""
        grid = self.grid
        samples = list(self._samples(step, grid))
        views = [view for sample in samples if (view := self._kept.get(sample))]
        return self._batch(step, grid, views) if len(views) == len(samples) else None

    def whole_view(self, photo_id: int) -> View:
        """A photo at full size in the run's grid, as evaluation takes it."""
        camera = self.scene.photos[photo_id].camera
        grid = min(self.grid, largest_grid(camera))
        return make_view(photo_id, camera, self.cache[photo_id], grid)

    def batches(self, steps: range) -> Prefetcher[Batch]:
        return Prefetcher(self.batch, steps, self._ahead, ready=self.kept_batch)

    def val_dataloader(self) -> Prefetcher[View]:
        return Prefetcher(self.whole_view, self.scene.test_ids, self._ahead)

    def _batch(self, step: int, grid: int, views: Sequence[View]) -> Batch:
        return Batch(step, tuple(views), self.batch_size * self.tiling.batch_share(grid), grid)

    def _samples(self, step: int, grid: int) -> Iterator["_Sample"]:
        scale = self.coarse.scale(self.schedule.progress(step), self._most_pixels)
        per_photo = self.tiling.views_per_photo(grid)
        shots = self.scene.train_ids_by_shot
        samples = len(shots) * per_photo
        for position in range(step * self.batch_size, (step + 1) * self.batch_size):
            epoch, nth = divmod(position, samples)
            shot, index = divmod(int(_shuffled(samples, self.seed, epoch)[nth]), per_photo)
            for photo_id in shots[shot]:  # all the views of a fisheye photo or a panorama
                yield _Sample(photo_id, index, grid, scale)

    def _train_view(self, sample: "_Sample") -> View:
        photo_id = sample.photo_id
        camera = self.scene.photos[photo_id].camera
        grid = min(sample.grid, largest_grid(camera))
        scale = max(sample.scale, grid * WINDOW / min(camera.width, camera.height))
        with stage("load"):
            camera, pixels = shrunk(camera, self.cache[photo_id], scale)
        with stage("collate"):
            view = self.tiling.view(photo_id, camera, pixels, grid, sample.part)
            view = view.pin_memory() if self.pin_memory else view
        if sample.scale <= self._largest_kept_scale:
            self._kept.add(sample, view)
        return view


class _Sample(NamedTuple):
    photo_id: int
    part: int  # among the photo's views
    grid: int
    scale: float


class _KeptViews:
    """The views of the latest grid and scale. Preparing one would take a short step's time."""

    def __init__(self) -> None:
        self._views: dict[tuple[int, float], dict[_Sample, View]] = {}

    def get(self, sample: _Sample) -> View | None:
        return self._views.get((sample.grid, sample.scale), {}).get(sample)

    def add(self, sample: _Sample, view: View) -> None:
        key = (sample.grid, sample.scale)
        views = self._views.get(key, {})
        views[sample] = view
        self._views = {key: views}


@lru_cache(maxsize=4)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(derive_seed(seed, "order", epoch)).permutation(count)
