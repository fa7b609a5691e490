"""The folder in which a scene is made, until it is whole."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from splatlab.errors import SplatlabError, require

_PREFIX, _LOCK = "unfinished-", "splatlab.lock"


@contextmanager
def scratch_in(out: Path) -> Iterator[Path]:
    """`out` must be new, empty, or hold only what a killed process left."""
    is_new = not out.exists()
    if not is_new:
        _clear_leftovers(out)
    out.mkdir(parents=True, exist_ok=True)
    try:
        with (
            tempfile.TemporaryDirectory(prefix=_PREFIX, dir=out.absolute()) as scratch,
            FileLock(Path(scratch, _LOCK)),  # the system lifts it if the process dies
        ):
            yield Path(scratch)
    finally:
        if is_new:
            with suppress(OSError):  # it is no longer empty, if all went well
                out.rmdir()


def _clear_leftovers(out: Path) -> None:
    leftovers = {lock.parent for lock in out.glob(f"{_PREFIX}*/{_LOCK}")}
    require(
        out.is_dir() and leftovers == set(out.iterdir()),
        f"{out} exists and is not an empty folder. Name a new one for the scene.",
    )
    for folder in leftovers:
        try:
            with FileLock(folder / _LOCK, timeout=0):
                pass
        except Timeout:
            raise SplatlabError(f"Another process is making a scene in {out}.") from None
        shutil.rmtree(folder)
