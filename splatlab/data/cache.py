"""Decoded photos, in as much RAM as is allowed, and on disk when that is too little."""

import hashlib
import logging
import math
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate, groupby
from pathlib import Path

import numpy as np
import psutil
import torch

from splatlab.data.cuts import lookup
from splatlab.data.decode import Layers, decode, read_layers
from splatlab.data.disk_cache import DiskCache
from splatlab.data.inspections import fingerprint
from splatlab.data.options import SceneOptions
from splatlab.data.parallel import map_photos
from splatlab.data.pixels import Pixels
from splatlab.data.scene import Photo, Scene
from splatlab.files import cache_dir

log = logging.getLogger(__name__)

GIB = 2**30
_FORMAT = 2  # raise it when decoding or the layout changes


class PhotoCache:
    """`cache[i]` is `scene.photos[i]`, whole, in contiguous CPU tensors that must not be changed.

    Any number of threads may share one cache. RAM holds a fixed set of photos: each is used once
    an epoch, so evicting the longest unused would drop the very ones that are due.
    """

    def __init__(self, scene: Scene, options: SceneOptions) -> None:
        self._photos = scene.photos
        self._sizes = [_byte_size(photo) for photo in scene.photos]
        used = (*scene.train_ids, *scene.test_ids)
        budget = default_cache_bytes() if options.cache_gib is None else options.cache_gib * GIB
        totals = list(accumulate(self._sizes[i] for i in used))
        self._in_ram = {i for i, total in zip(used, totals, strict=True) if total <= budget}
        self._held: dict[int, Pixels] = {}
        self._photo_locks = [threading.Lock() for _ in scene.photos]
        self._disk: DiskCache | None = None
        self._disk_keys: dict[int, str] = {}
        others = [i for i in used if i not in self._in_ram]
        self.fits_ram = not others
        self.spare_bytes = max(budget - totals[-1], 0)
        if others:
            self._open_disk(others, int(options.disk_cache_gib * GIB))
            in_ram, on_disk = len(self._in_ram), len(self._disk_keys)
            log.info(
                "The photos take %.1f GiB and data.cache_gib allows %.1f: %d stay in RAM, %d go to "
                "the disk cache, and %d are decoded at each use.",
                totals[-1] / GIB,
                budget / GIB,
                in_ram,
                on_disk,
                len(others) - on_disk,
            )

    def __len__(self) -> int:
        return len(self._photos)

    def bytes_of(self, indices: Iterable[int]) -> int:
        return sum(self._sizes[i] for i in indices)

    def __getitem__(self, index: int) -> Pixels:
        return self._get(index)

    def _get(self, index: int, layers: Callable[[], Layers] | None = None) -> Pixels:
        if index not in self._in_ram:
            return self._fetch(index, layers)
        with self._photo_locks[index]:  # threads that want one photo decode it once
            if index not in self._held:
                self._held[index] = self._fetch(index, layers)
            return self._held[index]

    def warm(self) -> None:
        """Decode, in parallel, the photos for which RAM or the disk cache has room."""

        def prepare(views: list[int]) -> None:
            layers = cache(partial(read_layers, self._photos[views[0]].source))
            for index in views:
                if index in self._in_ram or self._disk_keys[index] not in (self._disk or ()):
                    self._get(index, layers)

        indices = sorted(self._in_ram | self._disk_keys.keys())
        shots = [list(views) for _, views in groupby(indices, lambda i: self._photos[i].shot)]
        map_photos(prepare, shots, "Decoding photos")
        lookup.cache_clear()
        if self._disk is not None:
            self._disk.trim()

    def _open_disk(self, indices: list[int], budget: int) -> None:
        if budget == 0:
            return
        keys = {i: _key(self._photos[i]) for i in indices}
        try:
            disk = DiskCache(cache_dir("photos"), budget)
            admitted = disk.reserve({key: self._sizes[i] for i, key in keys.items()})
        except OSError as error:
            log.warning("No disk cache (SPLATLAB_CACHE names its folder): %s", error)
            return
        self._disk = disk
        self._disk_keys = {i: key for i, key in keys.items() if key in admitted}

    def _fetch(self, index: int, layers: Callable[[], Layers] | None) -> Pixels:
        photo = self._photos[index]

        def decoded() -> Pixels:
            return decode(photo.source, layers()) if layers and photo.cut else decode(photo.source)

        if self._disk is None or index not in self._disk_keys:
            return decoded()
        key = self._disk_keys[index]
        if (data := self._disk.read(key, self._sizes[index])) is not None:
            return _unpack(data, photo)
        pixels = decoded()
        self._disk.write(key, [getattr(pixels, name).numpy() for name in _layout(photo)])
        return pixels


def _layout(photo: Photo) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
    """The photo's layers in their order on disk. Floats come first, to be aligned."""
    source, shape = photo.source, (photo.camera.height, photo.camera.width)
    layers = [
        ("depth", shape, "float32", source.depth is not None),
        ("rgb", (*shape, 3), "uint8", True),
        ("alpha", shape, "uint8", source.has_alpha),
        ("mask", shape, "bool", source.has_mask),
    ]
    return {name: (shape, np.dtype(kind)) for name, shape, kind, present in layers if present}


def _byte_size(photo: Photo) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in _layout(photo).values())


def _unpack(data: np.ndarray, photo: Photo) -> Pixels:
    layers, offset = {}, 0
    for name, (shape, dtype) in _layout(photo).items():
        layers[name] = torch.from_numpy(np.ndarray(shape, dtype, data.data, offset))
        offset += layers[name].nbytes
    return Pixels(**layers)


def _key(photo: Photo) -> str:
    description = (_FORMAT, photo.source, [fingerprint(path) for path in photo.source.files])
    return hashlib.sha256(ascii(description).encode()).hexdigest()[:32]


def default_cache_bytes() -> int:
    return free_ram() // 2


def free_ram() -> int:
    """What the machine has free, or less where a container or a job scheduler sets a limit."""
    free = psutil.virtual_memory().available
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip().lstrip("/"))
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # "max" means no limit
                free = min(free, int(Path("/sys/fs/cgroup", group, "memory.max").read_text()))
    return free
