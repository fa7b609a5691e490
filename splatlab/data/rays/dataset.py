"""Datasets of rays. They fetch a whole batch at once, and `RayCollator` finishes it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from splatlab.data.parallel import map_photos
from splatlab.data.rays.batch import RayBatch
from splatlab.data.rays.generator import PixelRays, RayGenerator
from splatlab.data.rays.photos import TrainingPhotos


class RayRecords(NamedTuple):
    """Rays as they are stored: without what follows from the photo, and with 8-bit colours."""

    image_ids: Tensor  # [R] int32
    xy: Tensor  # [R, 2]
    directions: Tensor  # [R, 3]
    rgba: Tensor  # [R] int32
    depth: Tensor | None = None  # [R] along the ray
    mask: Tensor | None = None  # [R]

    @classmethod
    def of(cls, rays: PixelRays, layers: dict[str, Tensor]) -> "RayRecords":
        if "depth" in layers:
            layers = layers | {"depth": layers["depth"] * rays.stretch}
        return cls(rays.image_ids.int(), rays.xy, rays.directions, **layers)


class RayDataset(Dataset[RayRecords], ABC):
    """Indexed by pixel id."""

    def __init__(self, photos: TrainingPhotos) -> None:
        self.photos = photos

    def __len__(self) -> int:
        return self.photos.pixel_count

    def __getitem__(self, pixel_id: int) -> RayRecords:
        return self.__getitems__([range(len(self))[pixel_id]])

    @abstractmethod
    def __getitems__(self, pixel_ids: Sequence[int] | Tensor) -> RayRecords:
        """What a DataLoader calls with each batch of indices."""


class SceneDataset(RayDataset):
    """Holds the decoded pixels on `device`, and generates the rays that are asked for.

    A CPU's copy is a few flat tensors, so a DataLoader's workers share it.
    """

    def __init__(self, photos: TrainingPhotos, device: torch.device | str = "cpu") -> None:
        super().__init__(photos)
        self._device = torch.device(device)
        self._generator = RayGenerator(photos.cameras, device)
        self._layers = {
            name: torch.empty(len(self), dtype=like.dtype, device=device)
            for name, like in photos.blank(0).items()
        }

        def store(image_id: int) -> None:
            pixels = photos.pixels_of_photo[image_id]
            for name, layer in photos.decode(image_id).items():
                self._layers[name][pixels.start : pixels.stop] = layer

        map_photos(store, range(len(photos)), "Decoding photos")

    def __getitems__(self, pixel_ids: Sequence[int] | Tensor) -> RayRecords:
        ids = torch.as_tensor(pixel_ids, device=self._device)
        layers = {name: layer.index_select(0, ids) for name, layer in self._layers.items()}
        return RayRecords.of(self._generator(ids), layers)


class RayCollator:
    """A DataLoader's `collate_fn`. No step of it loops over rays."""

    def __init__(self, photos: TrainingPhotos, device: torch.device | str = "cpu") -> None:
        centers = np.stack([camera.center for camera in photos.cameras])
        scene_ids = [scene for scene, ids in enumerate(photos.photos_of_scene) for _ in ids]
        self._centers = torch.tensor(centers, dtype=torch.float32, device=device)
        self._scene_ids = torch.tensor(scene_ids, device=device)
        self._has_alpha = photos.has_alpha

    def __call__(self, records: RayRecords) -> RayBatch:
        image_ids = records.image_ids.long()

        def channel(index: int) -> Tensor:
            return (records.rgba >> 8 * index).bitwise_and_(255).float().div_(255)

        return RayBatch(
            origins=self._centers.index_select(0, image_ids),
            directions=records.directions.contiguous(),
            colors=torch.stack([channel(0), channel(1), channel(2)], 1),
            xy=records.xy.contiguous(),
            image_ids=image_ids,
            scene_ids=self._scene_ids.index_select(0, image_ids),
            alpha=channel(3) if self._has_alpha else None,
            mask=None if records.mask is None else records.mask.contiguous(),
            depth=None if records.depth is None else records.depth.contiguous(),
        )
