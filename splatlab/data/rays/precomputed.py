"""Rays computed once into a file, which all workers and later runs map into memory."""

import hashlib
import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from splatlab.data.disk_cache import SPARE_BYTES
from splatlab.data.inspections import fingerprint
from splatlab.data.parallel import map_photos
from splatlab.data.rays.dataset import RayDataset, RayRecords
from splatlab.data.rays.generator import RayGenerator
from splatlab.data.rays.photos import TrainingPhotos
from splatlab.errors import SplatlabError, require
from splatlab.files import cache_dir, replacing

log = logging.getLogger(__name__)

_FORMAT = 1  # raise it when decoding or the layout changes
_RAYS_A_WRITE = 2**16
_OTHER_SOURCE = "SPLATLAB_CACHE names another folder, and data.rays.source=generated needs none."


class PrecomputedDataset(RayDataset):
    """A scene keeps one file in the cache. A change to any photo or camera replaces it."""

    def __init__(self, photos: TrainingPhotos) -> None:
        super().__init__(photos)
        self._record = _record_type(photos)
        self._names = self._record.names or ()
        scenes = _digest([scene.reconstruction.resolve() for scene in photos.scenes])
        try:
            folder = cache_dir("rays")
            self.path = folder / f"{scenes}-{_digest(_description(photos))}.rays"
            with FileLock(folder / f"{scenes}.lock"):
                size = len(self) * self._record.itemsize
                if not self.path.exists() or self.path.stat().st_size != size:
                    for outdated in folder.glob(f"*{scenes}-*.rays"):  # a killed writer's too
                        outdated.unlink()
                    self._write(size)
                self._rows = self._mapped()
        except OSError as error:
            raise SplatlabError(f"Cannot store the rays: {error}. {_OTHER_SOURCE}") from error

    def __getitems__(self, pixel_ids: Sequence[int] | Tensor) -> RayRecords:
        rows = self._rows.take(np.asarray(pixel_ids), axis=0).view(self._record)[:, 0]
        return RayRecords(**{name: torch.from_numpy(rows[name]) for name in self._names})

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker maps the file again. Pickling would hand it a copy."""
        return vars(self) | {"_rows": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._rows = self._mapped()

    def _mapped(self) -> np.ndarray:
        """Plain words, of which numpy gathers rows faster than it does records."""
        return np.asarray(np.memmap(self.path, np.int32, "r")).reshape(len(self), -1)

    def _write(self, size: int) -> None:
        folder, gib = self.path.parent, size / 2**30
        require(
            size + min(size, SPARE_BYTES) <= shutil.disk_usage(folder).free,
            f"The rays take {gib:.1f} GiB, too much for {folder}. {_OTHER_SOURCE}",
        )
        log.info("Precomputing %.1f GiB of rays in %s.", gib, folder)
        generator = RayGenerator(self.photos.cameras)
        with replacing(self.path, durable=True) as scratch:
            scratch.touch()
            os.truncate(scratch, size)
            photo_ids = range(len(self.photos))
            map_photos(
                lambda i: self._write_photo(i, generator, scratch), photo_ids, "Writing rays"
            )

    def _write_photo(self, image_id: int, generator: RayGenerator, path: Path) -> None:
        pixels, layers = self.photos.pixels_of_photo[image_id], self.photos.decode(image_id)
        with path.open("rb+") as file:
            file.seek(pixels.start * self._record.itemsize)
            for start in range(0, len(pixels), _RAYS_A_WRITE):
                part = slice(start, start + _RAYS_A_WRITE)
                rays = generator(torch.arange(pixels[part].start, pixels[part].stop))
                records = RayRecords.of(rays, {name: layer[part] for name, layer in layers.items()})
                rows = np.zeros(len(records.xy), self._record)
                for name in self._names:
                    rows[name] = getattr(records, name).numpy()
                file.write(rows.view(np.uint8).data)


def _record_type(photos: TrainingPhotos) -> np.dtype:
    """A ray's fields lie together, so fetching it touches one page."""
    fields: list[Any] = [("image_ids", "i4"), ("xy", "f4", 2), ("directions", "f4", 3)]
    fields += [(name, layer.numpy().dtype) for name, layer in photos.blank(0).items()]
    return np.dtype(fields, align=True)


def _description(photos: TrainingPhotos) -> list[object]:
    return [
        (photo.source, photo.camera.cam_to_world.tolist(), *map(fingerprint, photo.source.files))
        for photo in photos.photos
    ]


def _digest(value: object) -> str:
    return hashlib.sha256(ascii((_FORMAT, value)).encode()).hexdigest()[:16]
