"""Where splatlab keeps its files, and how it writes them."""

import hashlib
import itertools
import json
import os
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

from splatlab.errors import SplatlabError, require

_ANY_CONTENT = "*"  # in place of a checksum


def resource_dir(name: str) -> Path:
    """`conf`, `csrc` or `sweeps`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parent
    return package / name if (package / name).is_dir() else package.parent / name


def cache_dir(name: str) -> Path:
    """A folder for what can be rebuilt, under `$SPLATLAB_CACHE` or the user's cache."""
    folder = Path(os.environ.get("SPLATLAB_CACHE") or platformdirs.user_cache_dir("splatlab"), name)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def numbered_paths(path: Path) -> Iterator[Path]:
    """`a.log`, then `a-2.log`, `a-3.log` and so on, among which to find a free name."""
    yield path
    for number in itertools.count(2):
        yield path.with_stem(f"{path.stem}-{number}")


@contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` in one step, if the block succeeds.

    With `durable`, the data reach the disk first, so that they also survive a power cut.
    """
    # The name's end keeps the extension. All of it could exceed the longest file name.
    scratch = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name[-32:]}")
    try:
        yield scratch
        if durable:
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SplatlabError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_file(path: Path, content: str | bytes) -> None:
    """The file appears whole or not at all."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def write_json(path: Path, values: dict[str, Any]) -> None:
    """NaN and infinity, which JSON lacks, become null."""
    finite = json.loads(json.dumps(values), parse_constant=lambda _: None)
    write_file(path, json.dumps(finite, indent=2) + "\n")


class Outputs:
    """The files that splatlab wrote under `folder`, so that it replaces or removes no others.

    A hidden file there lists them with a checksum, so one that the user has since edited is the
    user's. For a file that is not listed, such as an earlier release's, `recognize` decides.
    """

    def __init__(self, folder: Path, recognize: Callable[[Path], bool] = lambda _: False) -> None:
        self.folder, self._recognize = folder, recognize
        self.listing = folder / ".splatlab-files"
        self._checksums: dict[str, str] = {}
        with suppress(OSError, ValueError):
            self._checksums = dict(json.loads(self.listing.read_bytes()))

    def __contains__(self, path: Path) -> bool:
        if path.is_symlink() or not path.is_file():
            return False
        if not self.lists(path):
            return self._recognize(path)
        listed = self._checksums[self._key(path)]
        return listed == _ANY_CONTENT or listed == _checksum(path)

    def lists(self, path: Path) -> bool:
        return self._key(path) in self._checksums

    def check(self, paths: Iterable[Path], remedy: str) -> None:
        """Raise if writing `paths` would replace a file of the user's."""
        for path in paths:
            with writing(path):
                is_free = not os.path.lexists(path) or path in self
            require(is_free, f"{path} would be replaced, and splatlab did not write it. {remedy}")

    @contextmanager
    def writing(self, paths: Iterable[Path], remedy: str) -> Iterator[None]:
        """Check `paths`, and list those that exist after the block, however it ends."""
        paths = list(paths)
        self.check(paths, remedy)
        try:
            yield
        finally:
            self.record(paths)

    def record(self, paths: Iterable[Path]) -> None:
        self._update({path: _checksum(path) if path.is_file() else None for path in paths})

    def reserve(self, paths: Iterable[Path]) -> None:
        """Until `record`, whatever appears at `paths` is splatlab's, even if it is then killed."""
        self._update(dict.fromkeys(paths, _ANY_CONTENT))

    def remove(self, path: Path) -> None:
        """Delete splatlab's files at or under `path`, and the folders that this leaves empty."""
        if path in self:
            path.unlink()
        elif path.is_dir() and (entries := list(path.iterdir())):
            for entry in entries:
                if not entry.is_symlink():
                    self.remove(entry)
            with suppress(OSError):  # it holds the user's files, or is the user's link
                path.rmdir()

    def _update(self, changes: dict[Path, str | None]) -> None:
        before = Outputs(self.folder)._checksums  # another command may have added some
        merged = before | {self._key(path): value for path, value in changes.items()}
        self._checksums = {key: value for key, value in merged.items() if value}
        if self._checksums != before:
            write_json(self.listing, self._checksums)

    def _key(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()


def _checksum(path: Path) -> str:
    """Of the whole file, since editing a PLY's values keeps its size and may keep its start."""
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            crc = zlib.crc32(block, crc)
    return f"{path.stat().st_size}-{crc:08x}"


def fingerprint(path: Path, sampled_bytes: int = 2**20) -> str:
    """Of its size and its start: quick at any size, and the same for a copy."""
    with path.open("rb") as file:
        digest = hashlib.sha256(file.read(sampled_bytes))
    return f"{path.stat().st_size}-{digest.hexdigest()[:16]}"
