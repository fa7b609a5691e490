"""Remember which files of a large scene decode, so that only its first load reads them all."""

import hashlib
import json
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

from splatlab.data.images import ImageInfo, inspect_image
from splatlab.errors import SplatlabError
from splatlab.files import cache_dir, replacing

log = logging.getLogger(__name__)

Inspect = Callable[[Path], ImageInfo]

WORTH_KEEPING_PIXELS = 2 * 10**9  # smaller scenes are checked in seconds, and leave no trace


def fingerprint(path: Path) -> str:
    """Changes when the file does: `ctime` also tells of a copy that kept the old `mtime`."""
    try:
        status = path.stat()
    except OSError as error:
        raise SplatlabError(f"{path}: {error.strerror}") from error
    return f"{path}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


class Inspections:
    """`inspect_image` with a memory, which is stored on leaving the `with` block."""

    def __init__(self, scene: Path) -> None:
        self._name = hashlib.sha256(os.fsencode(scene)).hexdigest()[:32] + "-3.json"
        self._stored: dict[str, ImageInfo] = {}
        self._seen: dict[str, ImageInfo] = {}
        with suppress(OSError, ValueError, TypeError):  # absent or damaged: inspect anew
            rows = json.loads((cache_dir("inspections") / self._name).read_bytes())
            self._stored = {key: ImageInfo(*info) for key, *info in rows}

    def __call__(self, path: Path) -> ImageInfo:
        key = fingerprint(path)
        if key not in self._seen:
            self._seen[key] = self._stored.get(key) or inspect_image(path)
        return self._seen[key]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pixels = sum(info.width * info.height for info in self._seen.values())
        if pixels < WORTH_KEEPING_PIXELS or self._seen.keys() <= self._stored.keys():
            return
        try:
            with replacing(cache_dir("inspections") / self._name) as scratch:
                scratch.write_text(json.dumps([[key, *info] for key, info in self._seen.items()]))
        except OSError as error:
            log.warning("The next load will check every photo again: %s", error)
