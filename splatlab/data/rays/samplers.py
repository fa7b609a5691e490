"""Which pixels a step trains on. That depends on (seed, step) alone, whatever the device."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils.data import Sampler

from splatlab.data.rays.photos import TrainingPhotos
from splatlab.randomness import derive_seed

REGIONS = 8  # a photo has this many a side
_REGION_STRIDE = 27  # coprime to their count, and far from a neighbour
# SplitMix64's constants, as signed integers.
_GAMMA, _MIX1, _MIX2 = (
    word - 2**64 for word in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


class RaySampler(Sampler[Tensor], ABC):
    """A DataLoader's `batch_sampler`. A batch holds `batch_size` pixel ids of each scene in turn.

    Any prefix of a scene's part is as fair a sample as the whole.
    """

    def __init__(
        self,
        photos: TrainingPhotos,
        batch_size: int,
        steps: range,
        seed: int = 0,
        device: torch.device | str = "cpu",
    ) -> None:
        self.photos, self.batch_size, self.steps, self.seed = photos, batch_size, steps, seed
        self.device = torch.device(device)
        self._places = torch.arange(batch_size, device=device)

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Tensor]:
        return (self.draw(range(step, step + 1)) for step in self.steps)

    def draw(self, steps: range) -> Tensor:
        """The batches of these steps, end to end."""
        column = torch.arange(steps.start, steps.stop, steps.step, device=self.device)[:, None]
        parts = [self._draw(scene, column) for scene in range(len(self.photos.scenes))]
        return torch.cat(parts, 1).flatten()

    @abstractmethod
    def _draw(self, scene: int, steps: Tensor) -> Tensor:
        """Pixel ids `[S, batch_size]` for `steps [S, 1]`."""

    def _random(self, purpose: str, scene: int, steps: Tensor, items: Tensor) -> Tensor:
        """float64 in [0, 1): SplitMix64 at the counter (step, item), since it needs no state."""
        bits = items * _GAMMA + ((steps << 32) * _GAMMA + derive_seed(self.seed, purpose, scene))
        for shift, factor in ((30, _MIX1), (27, _MIX2)):
            bits ^= (bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)
            bits *= factor
        return (bits >> 16).double().mul_(2.0**-48).add_(0.5)


class UniformSampler(RaySampler):
    """Each ray is any of its scene's pixels with equal chance."""

    def _draw(self, scene: int, steps: Tensor) -> Tensor:
        images, pixels = self.photos.photos_of_scene[scene], self.photos.pixels_of_photo
        first, end = pixels[images[0]].start, pixels[images[-1]].stop
        shares = self._random("pixel", scene, steps, self._places)
        return shares.mul_(end - first).long().add_(first)


class BalancedSampler(RaySampler):
    """Rays take turns among the photos, and a photo's among its regions.

    So a small photo counts as much as a large one.
    """

    def _draw(self, scene: int, steps: Tensor) -> Tensor:
        images, places = self.photos.photos_of_scene[scene], self._places
        first_photo = (self._random("photo", scene, steps, places[:1]) * len(images)).long()
        photo = (places + first_photo) % len(images)
        first_region = (self._random("region", scene, steps, photo) * REGIONS**2).long()
        region = (first_region + places // len(images) * _REGION_STRIDE) & (REGIONS**2 - 1)

        cameras, pixels = self.photos.cameras, self.photos.pixels_of_photo
        table = [(pixels[i].start, cameras[i].width, cameras[i].height) for i in images]
        first, width, height = (column[photo] for column in places.new_tensor(table).T)
        x = (self._random("x", scene, steps, places) + region % REGIONS) / REGIONS
        y = (self._random("y", scene, steps, places) + region // REGIONS) / REGIONS
        return first + (y * height).long() * width + (x * width).long()
