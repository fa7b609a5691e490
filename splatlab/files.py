"""Where splatlab keeps its files, and how it writes them."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs

from splatlab.errors import SplatlabError


def resource_dir(name: str) -> Path:
    """`conf`, `csrc` or `sweeps`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parent
    return package / name if (package / name).is_dir() else package.parent / name


def cache_dir(name: str) -> Path:
    """A folder for what can be rebuilt, under `$SPLATLAB_CACHE` or the user's cache."""
    folder = Path(os.environ.get("SPLATLAB_CACHE") or platformdirs.user_cache_dir("splatlab"), name)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` in one step, if the block succeeds.

    With `durable`, the data reach the disk first, so that they also survive a power cut.
    """
    scratch = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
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
