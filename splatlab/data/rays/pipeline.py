"""Choosing and opening a ray source."""

import torch

from splatlab.data.cache import free_ram
from splatlab.data.parallel import photo_threads
from splatlab.data.rays.dataset import RayDataset, SceneDataset
from splatlab.data.rays.feeder import RayFeeder
from splatlab.data.rays.options import RayOptions, RaySource, Sampling
from splatlab.data.rays.photos import TrainingPhotos
from splatlab.data.rays.precomputed import PrecomputedDataset
from splatlab.data.rays.samplers import BalancedSampler, UniformSampler

_GPU_SHARE, _RAM_SHARE = 0.25, 0.5  # of what is free, that the pixels may take
_USUAL_WORKERS = 8


class RayPipeline:
    """From photos to batches on `device`. The source is opened at first use."""

    def __init__(
        self,
        photos: TrainingPhotos,
        options: RayOptions,
        device: torch.device,
        ram_bytes: float | None = None,  # for decoded pixels; None: half of what is free
        gpu_bytes: int = 0,  # that the run may use
    ) -> None:
        self.photos, self._options, self._device = photos, options, device
        self.source = options.source
        if self.source is RaySource.auto:
            ram = _RAM_SHARE * free_ram() if ram_bytes is None else ram_bytes
            size = photos.decoded_bytes
            if size <= (_GPU_SHARE * gpu_bytes if device.type == "cuda" else ram):
                self.source = RaySource.resident
            else:
                self.source = RaySource.generated if size <= ram else RaySource.precomputed
        self._home = device if self.source is RaySource.resident else torch.device("cpu")
        self._dataset: RayDataset | None = None

    @property
    def workers(self) -> int | None:
        """None for a resident source, which has no use for any."""
        if self.source is RaySource.resident:
            return None
        if self._options.workers is not None:
            return self._options.workers
        return min(photo_threads() // 2, _USUAL_WORKERS)

    def open(self) -> RayDataset:
        if self._dataset is None:
            on_disk = self.source is RaySource.precomputed
            photos = self.photos
            self._dataset = (
                PrecomputedDataset(photos) if on_disk else SceneDataset(photos, self._home)
            )
        return self._dataset

    def feeder(self, steps: range, seed: int) -> RayFeeder:
        options = self._options
        # The adaptive sampler is the model's: it picks from uniform batches.
        kind = BalancedSampler if options.sampler is Sampling.balanced else UniformSampler
        sampler = kind(self.photos, options.batch_size, steps, seed, self._home)
        return RayFeeder(self.open(), sampler, self._device, self.workers, options.pin_memory)
