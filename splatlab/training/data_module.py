"""The LightningDataModule: whole photos in a cache, tiled views out."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from lightning import LightningDataModule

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

T = TypeVar("T")
_AHEAD = 3


@dataclass(frozen=True)
class Batch:
    """One update."""

    step: int
    views: tuple[View, ...]
    size: float  # in photos, for the optimizer's rates


class TileDataModule(LightningDataModule):
    """A step's batch depends on (seed, step) alone, so resuming needs only `first_step`."""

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
        self.first_step = 0
        # Reading or decoding a photo takes many steps' time, so then every core has to help.
        self._ahead = _AHEAD if cache.fits_ram else max(_AHEAD, photo_threads())

    @property
    def can_regrid(self) -> bool:
        """Whether the grid may change during a run, which it may if samples do not depend on it."""
        return self.tiling.views_per_photo(self.grid + 1) == self.tiling.views_per_photo(self.grid)

    def batch(self, step: int) -> Batch:
        per_photo = self.tiling.views_per_photo(self.grid)
        samples = len(self.scene.train_ids) * per_photo
        views = []
        for position in range(step * self.batch_size, (step + 1) * self.batch_size):
            epoch, nth = divmod(position, samples)
            photo, index = divmod(int(_shuffled(samples, self.seed, epoch)[nth]), per_photo)
            views.append(self._train_view(self.scene.train_ids[photo], index, step))
        return Batch(step, tuple(views), len(views) * self.tiling.batch_share(self.grid))

    def whole_view(self, photo_id: int) -> View:
        """A photo at full size in the run's grid, as evaluation takes it."""
        camera = self.scene.photos[photo_id].camera
        grid = min(self.grid, largest_grid(camera))
        return make_view(photo_id, camera, self.cache[photo_id], grid)

    def train_dataloader(self) -> "Prefetcher[Batch]":
        return Prefetcher(self.batch, range(self.first_step, self.schedule.max_steps), self._ahead)

    def val_dataloader(self) -> "Prefetcher[View]":
        return Prefetcher(self.whole_view, self.scene.test_ids, self._ahead)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, _: int) -> Any:
        return batch  # the step uploads a tile at a time

    def _train_view(self, photo_id: int, index: int, step: int) -> View:
        camera = self.scene.photos[photo_id].camera
        grid = min(self.grid, largest_grid(camera))
        least = grid * WINDOW / min(camera.width, camera.height)
        scale = max(self.coarse.scale(self.schedule.progress(step)), least)
        with stage("load"):
            camera, pixels = shrunk(camera, self.cache[photo_id], scale)
        with stage("collate"):
            view = self.tiling.view(photo_id, camera, pixels, grid, index)
            return view.pin_memory() if self.pin_memory else view


class Prefetcher(Generic[T]):
    """Yields `load(key)` in order, `ahead` keys early. Its threads share the one photo cache."""

    def __init__(self, load: Callable[[int], T], keys: Sequence[int], ahead: int = _AHEAD) -> None:
        self._load, self._keys, self._ahead = load, keys, ahead

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[T]:
        pool = ThreadPoolExecutor(self._ahead, thread_name_prefix="prefetch")
        pending: deque[Future[T]] = deque()
        try:
            for key in self._keys:
                pending.append(pool.submit(self._load, key))
                if len(pending) > self._ahead:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


@lru_cache(maxsize=4)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(derive_seed(seed, "order", epoch)).permutation(count)
