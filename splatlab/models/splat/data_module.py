"""The LightningDataModule: whole photos in a cache, tiled views out."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch

from splatlab.data.cache import PhotoCache
from splatlab.data.coarse import LARGEST_SCALE, CoarseToFine, shrunk
from splatlab.data.parallel import photo_threads
from splatlab.data.pixels import Pixels
from splatlab.data.scene import Scene
from splatlab.data.tiles import View, check_grid, largest_grid, make_view
from splatlab.data.tiling import Tiling
from splatlab.ops.ssim import WINDOW
from splatlab.ops.stages import stage
from splatlab.randomness import derive_seed
from splatlab.schedule import Schedule
from splatlab.training.data_module import StepDataModule
from splatlab.training.prefetch import AHEAD, Prefetcher

log = logging.getLogger(__name__)

_MOST_KEPT_BYTES = 2**30


@dataclass(frozen=True)
class Batch:
    """One update."""

    step: int
    views: tuple[View, ...]
    size: float  # in photos, for the optimizer's rates
    grid: int  # the run's, when the batch was prepared
    scale: float = 1.0  # of the photos' sides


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
        self.pins_whole_views = False  # and not each tile
        self.wants_photos_on_device = False
        self._on_device: dict[int, Pixels] = {}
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

    @cached_property
    def device_bytes(self) -> int:
        """What `move_photos` takes, with the copies for the largest coarse size."""
        shrinks = self.coarse.scale(0, self._most_pixels) < 1
        return round(self.cache.bytes_of(self.scene.train_ids) * (1 + shrinks * LARGEST_SCALE**2))

    @property
    def has_photos_on_device(self) -> bool:
        return bool(self._on_device)

    def move_photos(self, device: torch.device) -> None:
        """Keep the training photos on `device` from now on, and shrink them there."""
        ids = self.scene.train_ids
        photos = zip(ids, Prefetcher(self.cache.__getitem__, ids, self._ahead), strict=True)
        self._on_device = {i: pixels.map(lambda layer: layer.to(device)) for i, pixels in photos}
        self._kept = _KeptViews()

    def free_photos(self) -> None:
        """Go back to uploading each step's photos."""
        if self._on_device:
            self._on_device, self._kept = {}, _KeptViews()

    def evict_photos(self) -> bool:
        """`free_photos`, for the rest of the run. Returns whether the device held them."""
        if not self._on_device:
            return False
        log.info("The photos leave the GPU, which needs their memory.")
        self.free_photos()
        self.wants_photos_on_device = False
        return True

    def batch(self, step: int) -> Batch:
        grid = self.grid
        views = [self._kept.get(s) or self._train_view(s) for s in self._samples(step, grid)]
        return self._batch(step, grid, views)

    def kept_batch(self, step: int) -> Batch | None:
        """The batch, if it needs no thread: its views are ready, or the device makes them."""
        if self._on_device:
            try:
                return self.batch(step)
            except torch.OutOfMemoryError:  # for a shrunken copy
                self.evict_photos()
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
        size = self.batch_size * self.tiling.batch_share(grid)
        return Batch(step, tuple(views), size, grid, self._scale(step))

    def _scale(self, step: int) -> float:
        return self.coarse.scale(self.schedule.progress(step), self._most_pixels)

    def _samples(self, step: int, grid: int) -> Iterator["_Sample"]:
        scale = self._scale(step)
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
        resident = self._on_device.get(photo_id)
        with stage("load"):
            camera, pixels = shrunk(camera, resident or self.cache[photo_id], scale)
        with stage("collate"):
            view = self.tiling.view(photo_id, camera, pixels, grid, sample.part)
            if self.pin_memory and not resident:
                view = view.pin_memory(self.pins_whole_views)
        if resident or sample.scale <= self._largest_kept_scale:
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
