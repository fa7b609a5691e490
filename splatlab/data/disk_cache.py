"""Byte strings on disk, within a budget that all scenes and processes share.

No lock is needed: an entry appears in one step, its name says what it holds, and one that
vanishes or fails its checksum is a miss.
"""

import logging
import os
import shutil
import time
import zlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from splatlab.files import replacing

log = logging.getLogger(__name__)

SPARE_BYTES = 5 * 2**30  # left free on the disk, for checkpoints
_CHECKSUM_BYTES = 4
_ABANDONED_SECONDS = 3600


class DiskCache:
    def __init__(self, folder: Path, budget: int) -> None:
        self._folder = folder
        self._budget = budget
        self._writable = True

    def __contains__(self, key: str) -> bool:
        return (self._folder / key).exists()

    def reserve(self, sizes: Mapping[str, int]) -> set[str]:
        """Make room for as many of these entries as fit, and return their keys.

        Admitting a fixed set beats evicting on demand when photos are visited in turn: there,
        each would be evicted just before its next use.
        """
        present = {key: size for _, size, key in self._entries()}
        free = shutil.disk_usage(self._folder).free - SPARE_BYTES
        room = min(self._budget, max(0, free + sum(present.values())))
        admitted: set[str] = set()
        taken = 0
        for key in sorted(sizes, key=lambda key: key not in present):
            if taken + sizes[key] + _CHECKSUM_BYTES <= room:
                admitted.add(key)
                taken += sizes[key] + _CHECKSUM_BYTES
        self._evict(room - taken, spare=admitted)
        return admitted

    def trim(self) -> None:
        """Get back within the budget, which processes that reserved at once may have passed."""
        self._evict(self._budget)

    def read(self, key: str, size: int) -> np.ndarray | None:
        """The entry as uint8 `[size]`, or None if it is absent or damaged."""
        path = self._folder / key
        try:
            data = np.fromfile(path, np.uint8, size + _CHECKSUM_BYTES)
        except OSError:
            return None
        if data[size:].tobytes() != _checksum([data[:size]]):
            return None
        with suppress(OSError):
            os.utime(path)  # eviction goes by last use
        return data[:size]

    def write(self, key: str, parts: Sequence[np.ndarray]) -> None:
        if not self._writable:
            return
        try:
            with replacing(self._folder / key) as scratch, scratch.open("wb") as file:
                file.writelines([*(part.data for part in parts), _checksum(parts)])
        except OSError as error:
            self._writable = False
            log.warning("Cannot write to %s, so photos are decoded anew: %s", self._folder, error)

    def _evict(self, allowed: int, spare: Collection[str] = ()) -> None:
        """Delete the entries longest unused, until those not in `spare` fit in `allowed` bytes."""
        entries = sorted(entry for entry in self._entries() if entry[2] not in spare)
        total = sum(size for _, size, _ in entries)
        for _, size, key in entries:
            if total <= allowed:
                break
            with suppress(OSError):
                (self._folder / key).unlink()
            total -= size

    def _entries(self) -> list[tuple[float, int, str]]:
        """Last use, size and key. Also clears what a killed writer left behind."""
        entries = []
        for path in self._folder.iterdir():
            with suppress(OSError):
                status = path.stat()
                if not path.name.startswith("."):
                    entries.append((status.st_mtime, status.st_size, path.name))
                elif status.st_mtime < time.time() - _ABANDONED_SECONDS:
                    path.unlink()
        return entries


def _checksum(parts: Sequence[np.ndarray]) -> bytes:
    value = 0
    for part in parts:
        value = zlib.crc32(part.data, value)
    return value.to_bytes(_CHECKSUM_BYTES, "little")
