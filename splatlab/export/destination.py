"""Where an export goes, and what it may replace there."""

import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from splatlab.errors import SplatlabError, require
from splatlab.export.cameras import COLMAP_FILES
from splatlab.export.options import EXPORTED
from splatlab.files import Outputs
from splatlab.run.saved_splats import SavedSplats
from splatlab.splats.formats.placement import placement_path, transform_path

_REMEDY = "Choose another --out, or add --overwrite."
_OUR_GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\x04\xff"  # no name, no date, the fastest level


def default_folder(saved: SavedSplats) -> Path:
    if saved.run is None:
        return saved.path.with_name(f"{saved.path.stem}-export")
    if saved.run.folder is None:
        raise SplatlabError(
            f"{saved.path} is not the latest checkpoint of a run folder: add --out."
        )
    return saved.run.folder.exports


@contextmanager
def claimed_folder(
    saved: SavedSplats, out: Path | None, formats: Sequence[str], overwrite: bool
) -> Iterator[Path]:
    """Refuses before anything is written.

    The default folder's last export is replaced. Any other folder may hold another run's splats or
    another scene's cameras, so nothing there is replaced without `overwrite`.
    """
    folder = out or default_folder(saved)
    paths = [path for name in formats for path in _files(folder, name)]
    is_input = any(path.exists() and path.samefile(saved.path) for path in paths)
    require(not is_input, f"This would replace its own input, {saved.path}. Choose another --out.")
    if "colmap" in formats and (saved.scene or not saved.run):  # a run's splats need no scene
        model, sparse = saved.required_scene("--format colmap").reconstruction, folder / "sparse"
        require(
            not model.resolve().is_relative_to(sparse.resolve()),
            f"{sparse} holds the scene's own model. Choose another --out.",
        )
    if out is not None:
        if not overwrite:
            require_free(out, formats)
        yield folder
        return
    root = folder.parent if saved.run else folder
    outputs = Outputs(root, partial(_is_unlisted_export, saved))
    if not overwrite:
        outputs.check(paths, _REMEDY)
    try:
        yield folder
    finally:
        outputs.record(paths)


def require_free(folder: Path, formats: Sequence[str]) -> None:
    records = [path for name in formats for path in _files(folder, name) if path.parent == folder]
    paths = dict.fromkeys([*(folder / EXPORTED[name] for name in formats), *records])
    taken = [str(path) for path in paths if os.path.lexists(path)]
    require(not taken, f"This would replace {', '.join(taken)}. {_REMEDY}")


def _files(folder: Path, name: str) -> list[Path]:
    """All that a format may write or remove."""
    path = folder / EXPORTED[name]
    if name == "colmap":
        return [*(path / file for file in COLMAP_FILES), transform_path(path.parent)]
    return [path] if name == "html" else [path, placement_path(path), transform_path(path)]


def _is_unlisted_export(saved: SavedSplats, path: Path) -> bool:
    """The first release kept no list of its files, so they are known by their content."""
    if path.name in COLMAP_FILES:  # COLMAP's own points have tracks and errors
        points = path.with_name("points3D.bin")
        head = _head(points) if points.is_file() else b""
        return head == bytes(8) or head[43:59] == struct.pack("<dQ", -1, 0)
    if path.suffix == ".splat":
        return saved.run is not None and path.stat().st_size == 32 * saved.gaussians.rows
    head = _head(path)
    marks = (b"\ncomment splatlab ", b'"formula": "input = stored')
    return head.startswith(_OUR_GZIP_HEADER) or any(mark in head for mark in marks)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(100)
