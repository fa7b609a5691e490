"""Reading a splat file of any format."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F

from splatlab.errors import SplatlabError, require
from splatlab.geometry import sh
from splatlab.geometry.frame import WorldFrame
from splatlab.geometry.sampling import thinned
from splatlab.splats.formats.common import Stored, finite, unit_quats, warn_of_dropped
from splatlab.splats.formats.glb import decode_glb
from splatlab.splats.formats.placement import Placement, Transform, load_placement, load_transform
from splatlab.splats.formats.ply import decode_ply
from splatlab.splats.formats.sog import decode_sog
from splatlab.splats.formats.splat import decode_splat
from splatlab.splats.formats.spz import decode_spz
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.rotation import rotated

log = logging.getLogger(__name__)

_DECODERS: dict[str, Callable[[Path], Stored]] = {
    ".ply": decode_ply,
    ".spz": decode_spz,
    ".sog": decode_sog,
    ".splat": decode_splat,
    ".glb": decode_glb,
}
_UNBUNDLED_SOG = "meta.json"


class SplatFile(NamedTuple):
    gaussians: Gaussians  # finite, float32, on the CPU, in the training coordinates of `frame`
    frame: WorldFrame
    antialiased: bool
    transform: Transform | None  # that an export applied, and that the splats still have


def is_splat_file(path: str | Path) -> bool:
    """By its name alone, so that a missing file gets a reader's message."""
    path = Path(path)
    return not path.is_dir() and (path.suffix.lower() in _DECODERS or path.name == _UNBUNDLED_SOG)


def read_splats(
    path: str | Path,
    frame: WorldFrame | None = None,
    sh_degree: int | None = None,
    *,
    quiet: bool = False,
) -> SplatFile:
    """A PLY (compressed too), SPZ, SOG, .splat or GLB file. Other names are read as PLY.

    By default the frame is one around the splats, and the degree is the file's or our highest.
    Given the frame of the scene that the file was levelled or scaled from, that is undone.
    """
    path = Path(path).expanduser()
    (stored, antialiased), placement = _decode(path), load_placement(path)
    usable = finite(stored)
    require(usable.rows > 0, f"{path} has no usable splats.")
    transform, rotation = load_transform(path), np.eye(3)
    own_frame = transform and transform.similarity.move_frame(transform.source)
    undone = transform if transform and frame and frame.matches(transform.source) else None
    frame = read_frame = frame or own_frame or _frame_around(usable, placement)
    if undone:
        if not quiet:
            log.info(
                "%s was levelled or scaled on export: moved back to the scene's cameras.", path
            )
        read_frame = undone.similarity.move_frame(frame)
        transform, rotation = None, undone.similarity.rotation.T
    usable = _at_degree(path, usable._replace(quats=unit_quats(usable.quats)), sh_degree)
    gaussians = finite(rotated(placement.to_training(usable, read_frame), rotation))
    warn_of_dropped(path, stored.rows - gaussians.rows, stored.rows)
    return SplatFile(gaussians, frame, antialiased, transform)


def read_ply(path: Path, frame: WorldFrame, sh_degree: int) -> Gaussians:
    """The splats of `read_splats`."""
    return read_splats(path, frame, sh_degree).gaussians


def _decode(path: Path) -> Stored:
    suffix = ".sog" if path.name == _UNBUNDLED_SOG else path.suffix.lower()
    try:
        path.open("rb").close()
    except OSError as error:
        raise SplatlabError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        with np.errstate(all="ignore"):  # what is not finite is dropped and counted later
            stored = _DECODERS.get(suffix, decode_ply)(path)
        splats = stored.gaussians
        shapes = [(3,), (3,), (4,), (), (1, 3), (sh.basis_count(splats.sh_degree) - 1, 3)]
        if [values.shape for values in splats] != [(splats.rows, *shape) for shape in shapes]:
            raise ValueError("its attributes differ in size")
    except (SplatlabError, ImportError):
        raise
    except Exception as error:  # gzip, zstd, zip, WebP and JSON each have their own kinds
        raise SplatlabError(
            f"{path} is damaged or cut off, or is not a {suffix} file ({error!r:.100}). "
            "Copy or export it again."
        ) from error
    return stored


def _frame_around(stored: Gaussians, placement: Placement) -> WorldFrame:
    """A frame in which float32 resolves the file's splats."""
    sample = thinned(stored.means, 100_000).numpy()
    points = sample * placement.scale + placement.offset
    center = np.median(points, axis=0)
    radius = float(np.median(np.linalg.norm(points - center, axis=1))) or 1.0
    return WorldFrame(center, 1 / radius)


def _at_degree(path: Path, gaussians: Gaussians, degree: int | None) -> Gaussians:
    stored = gaussians.sh_degree
    degree = min(stored, sh.MAX_DEGREE) if degree is None else degree
    if degree == stored:
        return gaussians
    action = "padded with zeros" if stored < degree else "cut"
    log.info("%s has SH of degree %d: %s to degree %d.", path, stored, action, degree)
    more = sh.basis_count(degree) - sh.basis_count(stored)
    return gaussians._replace(sh_rest=F.pad(gaussians.sh_rest, (0, 0, 0, more)).contiguous())
