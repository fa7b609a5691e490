"""The splat PLY of Inria's original trainer, and SuperSplat's compressed variant of it."""

import math
import re
from pathlib import Path

import numpy as np
import torch
from numpy.lib.recfunctions import structured_to_unstructured

from splatlab import __version__
from splatlab.data.readers.ply import read_vertices
from splatlab.errors import SplatlabError, require
from splatlab.geometry import sh
from splatlab.geometry.frame import WorldFrame
from splatlab.splats.formats.common import (
    Stored,
    creating,
    decoded_in_chunks,
    encoded_chunks,
    stored_splats,
    to_logits,
    with_largest,
)
from splatlab.splats.formats.placement import placement_for
from splatlab.splats.gaussians import Gaussians

_MEAN, _NORMAL = ["x", "y", "z"], ["nx", "ny", "nz"]
_DC = ["f_dc_0", "f_dc_1", "f_dc_2"]
_SCALE = ["scale_0", "scale_1", "scale_2"]
_QUAT = ["rot_0", "rot_1", "rot_2", "rot_3"]
_ANTIALIASED = "SplatRenderMode: mip"
# Brush's marker, which we also write, and Postshot's. The last one counts.
_MARKER = re.compile(
    r"^comment\s+(?:splatrendermode:|postshot\.anti_aliasing=)\s*(default|mip|2dgs|0|1)\s*$",
    re.I | re.M,
)
_LONGEST_HEADER = 2**20
_CHUNK_SPLATS = 256  # of a compressed PLY, which share their bounds
_COMPRESSED_TYPES = {"chunk": "<f4", "vertex": "<u4", "sh": "u1"}


def write_ply(
    path: str | Path, gaussians: Gaussians, frame: WorldFrame, *, antialiased: bool = False
) -> int:
    """Returns the count written."""
    path = Path(path)
    placement, bases, count = placement_for(frame), gaussians.sh_rest.shape[1], 0
    with creating(path, placement) as file:
        file.write(_header(0, bases, antialiased))
        for table in encoded_chunks(path, gaussians, frame, placement, _table):
            file.write(table.data)
            count += len(table)
        file.seek(0)
        file.write(_header(count, bases, antialiased))
    return count


def decode_ply(path: Path) -> Stored:
    with path.open("rb") as file:
        header = file.read(_LONGEST_HEADER).partition(b"end_header")[0].decode("latin-1")
    markers = _MARKER.findall(header)
    antialiased = bool(markers) and markers[-1].lower() in ("mip", "1")
    is_compressed = "packed_position" in header
    return Stored(_decompressed(path, header) if is_compressed else _plain(path), antialiased)


def _table(chunk: Gaussians) -> np.ndarray:
    """`[N, properties]`, in the header's order."""
    colors = (chunk.sh_dc[:, 0], chunk.sh_rest.mT.flatten(1))
    shape = (chunk.logit_opacities, chunk.log_scales, chunk.quats)
    table = torch.column_stack([chunk.means, torch.zeros(chunk.rows, 3), *colors, *shape])
    return table.numpy().astype("<f4", copy=False)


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


def _stored_degree(path: Path, names: tuple[str, ...], opacity: str) -> int:
    """The file's SH degree, if it has every property of a splat."""
    if not {*names} & {opacity, *_SCALE, *_QUAT}:
        raise SplatlabError(f"{path} is a point cloud: it has no opacities, scales or rotations.")
    if missing := [name for name in (*_DC, opacity, *_SCALE, *_QUAT) if name not in names]:
        raise SplatlabError(f"{path} does not hold 3D splats: it lacks {', '.join(missing)}.")
    rest = {name for name in names if name.startswith("f_rest_")}
    degree = math.isqrt(len(rest) // 3 + 1) - 1
    if rest != {*_rest_names(sh.basis_count(degree) - 1)}:
        raise SplatlabError(
            f"{path} has {len(rest)} f_rest properties. They should be 0, 9, 24, 45 or 72, "
            "numbered from 0."
        )
    return degree


def _plain(path: Path) -> Gaussians:
    table = read_vertices(path, "splats").table
    names = table.dtype.names or ()
    opacity = "opacity_linear" if "opacity_linear" in names else "opacity"
    bases = sh.basis_count(_stored_degree(path, names, opacity)) - 1

    def decode(rows: slice) -> Gaussians:
        part = table[rows]
        return stored_splats(
            _columns(part, _MEAN),
            _columns(part, _SCALE),
            _columns(part, _QUAT),
            part[opacity] if opacity == "opacity" else to_logits(part[opacity]),
            _columns(part, _DC),
            _rest(part, bases) if bases else None,
        )

    return decoded_in_chunks(decode, len(table))


def _decompressed(path: Path, header: str) -> Gaussians:
    tables = _compressed_elements(path, header)
    chunks, vertices = tables["chunk"], tables["vertex"]
    chunk_ids = np.arange(len(vertices)) // _CHUNK_SPLATS

    def within_bounds(names: str, shares: np.ndarray) -> np.ndarray:
        low = _columns(chunks, [f"min_{name}" for name in names.split()])[chunk_ids]
        high = _columns(chunks, [f"max_{name}" for name in names.split()])[chunk_ids]
        return low + shares * (high - low)

    rgba = _bit_fields(vertices["packed_color"], (8, 8, 8, 8))
    has_color_bounds = "min_r" in (chunks.dtype.names or ())  # the first version had none
    rgb = within_bounds("r g b", rgba[:, :3]) if has_color_bounds else rgba[:, :3]
    rotation, rest = vertices["packed_rotation"], None
    if "sh" in tables:
        levels = _rest(tables["sh"], len(tables["sh"].dtype.names or ()) // 3)
        rest = ((np.arange(256, dtype=np.float32) + 0.5) / 32 - 4)[levels]
    return stored_splats(
        within_bounds("x y z", _bit_fields(vertices["packed_position"], (11, 10, 11))),
        within_bounds(
            "scale_x scale_y scale_z", _bit_fields(vertices["packed_scale"], (11, 10, 11))
        ),
        with_largest((_bit_fields(rotation, (10, 10, 10)) - 0.5) * math.sqrt(2), rotation >> 30),
        to_logits(rgba[:, 3]),
        (rgb - 0.5) / sh.DC,
        rest,
    )


def _compressed_elements(path: Path, header: str) -> dict[str, np.ndarray]:
    require("binary_little_endian" in header, f"{path} is compressed, but not little-endian.")
    tables = {}
    with path.open("rb") as file:
        file.seek(len(header))
        file.readline()
        for element in header.split("\nelement ")[1:]:
            name, count = element.split()[:2]
            properties = re.findall(r"^property \w+ (\w+)", element, re.M)
            layout = np.dtype([(key, _COMPRESSED_TYPES[name]) for key in properties])
            fits = int(count) * layout.itemsize <= path.stat().st_size - file.tell()
            require(fits, f"{path} is cut off. Copy it again.")
            tables[name] = np.fromfile(file, layout, int(count))
    return tables


def _bit_fields(words: np.ndarray, widths: tuple[int, ...]) -> np.ndarray:
    """`[N, len(widths)]` in 0..1. The last field has the lowest bits."""
    shifts, masks = sum(widths) - np.cumsum(widths), 2 ** np.array(widths) - 1
    return (words[:, None] >> shifts & masks) / masks


def _columns(table: np.ndarray, names: list[str]) -> np.ndarray:
    return structured_to_unstructured(table[names])


def _rest(table: np.ndarray, bases: int) -> np.ndarray:
    return _columns(table, _rest_names(bases)).reshape(len(table), 3, bases).mT
