"""The splat PLY of Inria's original trainer, which most other tools also read and write."""

import logging
import math
from pathlib import Path

import numpy as np
import torch

from splatlab import __version__
from splatlab.data.readers.ply import read_vertices
from splatlab.errors import SplatlabError
from splatlab.geometry import sh
from splatlab.geometry.frame import WorldFrame
from splatlab.splats.formats.common import (
    CHUNK_ROWS,
    creating,
    finite,
    stored_chunks,
    unit_quats,
    warn_of_dropped,
)
from splatlab.splats.formats.placement import load_placement, placement_for
from splatlab.splats.gaussians import Gaussians

_MEAN, _NORMAL = ["x", "y", "z"], ["nx", "ny", "nz"]
_DC = ["f_dc_0", "f_dc_1", "f_dc_2"]
_SCALE = ["scale_0", "scale_1", "scale_2"]
_QUAT = ["rot_0", "rot_1", "rot_2", "rot_3"]
_ANTIALIASED = "SplatRenderMode: mip"
_OPAQUE_LOGIT = 12  # stands for the infinity that tools write for an opacity of exactly 1

log = logging.getLogger(__name__)


def write_ply(
    path: Path, gaussians: Gaussians, frame: WorldFrame, *, antialiased: bool = False
) -> int:
    """Returns the count written."""
    placement, bases, count = placement_for(frame), gaussians.sh_rest.shape[1], 0
    with creating(path, placement) as file:
        file.write(_header(0, bases, antialiased))
        for chunk in stored_chunks(path, gaussians, frame, placement):
            colors = (chunk.sh_dc[:, 0], chunk.sh_rest.mT.flatten(1))
            shape = (chunk.logit_opacities, chunk.log_scales, chunk.quats)
            table = torch.column_stack([chunk.means, torch.zeros(chunk.rows, 3), *colors, *shape])
            file.write(table.numpy().astype("<f4", copy=False).tobytes())
            count += chunk.rows
        file.seek(0)
        file.write(_header(count, bases, antialiased))
    return count


def read_ply(path: Path, frame: WorldFrame, sh_degree: int) -> Gaussians:
    """Splats stored in the input's frame, as float32 on the CPU in the training frame."""
    return splats_of(path, read_vertices(path, "splats").table, frame, sh_degree)


def splats_of(
    path: Path, table: np.ndarray, frame: WorldFrame, sh_degree: int | None = None
) -> Gaussians:
    """As `read_ply`, from the file's vertices. By default, at its own degree or our highest."""
    stored_degree = _stored_degree(path, table.dtype.names or ())
    if sh_degree is None:
        sh_degree = min(stored_degree, sh.MAX_DEGREE)
    if stored_degree != sh_degree:
        action = "padded with zeros" if stored_degree < sh_degree else "cut"
        log.info("%s has SH of degree %d: %s to degree %d.", path, stored_degree, action, sh_degree)

    placement, chunks = load_placement(path), []
    for rows in np.array_split(table, len(table) // CHUNK_ROWS + 1):
        chunks.append(finite(placement.to_training(_splats(rows, stored_degree, sh_degree), frame)))
    gaussians = Gaussians(*map(torch.cat, zip(*chunks, strict=True)))
    if not gaussians.rows:
        raise SplatlabError(f"{path} has no usable splats.")
    warn_of_dropped(path, len(table) - gaussians.rows, len(table))
    return gaussians


def is_antialiased(path: Path) -> bool:
    with path.open("rb") as file:
        return _ANTIALIASED.encode() in file.read(4096)


def _rest_names(bases: int) -> list[str]:
    """All of red, then green, then blue."""
    return [f"f_rest_{index}" for index in range(3 * bases)]


def _header(count: int, bases: int, antialiased: bool) -> bytes:
    """Its length ignores `count`, which is known only once the splats are written."""
    names = [*_MEAN, *_NORMAL, *_DC, *_rest_names(bases), "opacity", *_SCALE, *_QUAT]
    lines = [
        "ply",
        "format binary_little_endian 1.0",
        f"comment splatlab {__version__}" + " " * (12 - len(str(count))),
        *([f"comment {_ANTIALIASED}"] if antialiased else []),
        f"element vertex {count}",
        *(f"property float {name}" for name in names),
        "end_header\n",
    ]
    return "\n".join(lines).encode()


def _stored_degree(path: Path, names: tuple[str, ...]) -> int:
    """The file's SH degree, if it has every property of a splat."""
    if not {*names} & {"opacity", *_SCALE, *_QUAT}:
        raise SplatlabError(f"{path} is a point cloud: it has no opacities, scales or rotations.")
    if missing := [name for name in (*_DC, "opacity", *_SCALE, *_QUAT) if name not in names]:
        raise SplatlabError(f"{path} does not hold 3D splats: it lacks {', '.join(missing)}.")
    rest = {name for name in names if name.startswith("f_rest_")}
    degree = math.isqrt(len(rest) // 3 + 1) - 1
    if rest != {*_rest_names(sh.basis_count(degree) - 1)}:
        raise SplatlabError(
            f"{path} has {len(rest)} f_rest properties. They should be 0, 9, 24, 45 or 72, "
            "numbered from 0."
        )
    return degree


def _splats(rows: np.ndarray, stored_degree: int, sh_degree: int) -> Gaussians:
    def columns(names: list[str]) -> torch.Tensor:
        with np.errstate(invalid="ignore"):  # a signalling NaN is dropped like any other
            values = np.array([rows[name] for name in names], np.float64)
        return torch.from_numpy(values.reshape(len(names), len(rows)).T.copy())

    bases = sh.basis_count(stored_degree) - 1
    rest = columns(_rest_names(bases)).unflatten(1, (3, bases))
    padded = torch.cat([rest, rest.new_zeros(len(rows), 3, sh.basis_count(sh_degree))], 2)
    logits = columns(["opacity"])[:, 0].nan_to_num(math.nan, _OPAQUE_LOGIT, -_OPAQUE_LOGIT)
    return Gaussians(
        columns(_MEAN),
        columns(_SCALE),
        unit_quats(columns(_QUAT)),
        logits,
        columns(_DC)[:, None],
        padded[..., : sh.basis_count(sh_degree) - 1].mT.contiguous(),
    )
