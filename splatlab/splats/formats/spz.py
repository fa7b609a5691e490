"""Niantic's SPZ: quantised attributes, one after the other. We write version 3 and read 1 to 4.

Up to version 3 the whole file is one gzip stream. Version 4 has a zstd stream for each attribute.

The axes are the input's, as in the PLY. SPZ's own are nominally right-up-back, but a
reconstruction has no known up to convert from, and splat-transform reads the two formats alike.
"""

import gzip
import logging
import math
import struct
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from splatlab.data import limits
from splatlab.errors import require
from splatlab.geometry import sh
from splatlab.geometry.frame import WorldFrame
from splatlab.splats.formats.common import (
    Stored,
    creating,
    decoded_in_chunks,
    encoded_chunks,
    stored_splats,
    to_bytes,
    to_logits,
    with_largest,
    without_largest,
)
from splatlab.splats.formats.placement import Placement, placement_for
from splatlab.splats.gaussians import Gaussians

_VERSION, _NEWEST_VERSION = 3, 4
# Magic, version, count, SH degree, fractional bits, flags, and from version 4 the stream count.
_HEADER = struct.Struct("<4sIIBBBB")
_DC_SCALE = 0.15
_LARGEST_FIXED = 2**23 - 1
# In training units. Making room for a splat beyond this would blur the positions of all others.
_REACH = 1024
# SPZ holds sizes from e^-10 to e^6, which suits scenes with a camera distance in this range.
_CAMERA_DISTANCES = (0.05, 500)

log = logging.getLogger(__name__)


def write_spz(
    path: str | Path, gaussians: Gaussians, frame: WorldFrame, *, antialiased: bool = False
) -> int:
    """Returns the count written."""
    path = Path(path)
    placement = _placement(frame)
    reach = _REACH / (frame.scale * placement.scale)

    def encoded(chunk: Gaussians) -> tuple[int, Tensor, list[np.ndarray]]:
        near = chunk.means.abs().amax(1) <= reach
        columns = [column[near.numpy()] for column in _attributes(chunk)]
        return int((~near).sum()), chunk.means[near], columns

    chunks = encoded_chunks(path, gaussians, frame, placement, encoded)
    too_far, means, attributes = zip(*chunks, strict=True)
    if any(too_far):
        log.warning("%s: left out %d splats that lie too far away for SPZ.", path, sum(too_far))

    largest = max(float(np.abs(part.numpy()).max(initial=1)) for part in means)
    bits, count = math.floor(math.log2(_LARGEST_FIXED / largest)), sum(map(len, means))
    header = _HEADER.pack(b"NGSP", _VERSION, count, gaussians.sh_degree, bits, antialiased, 0)
    with (
        creating(path, placement) as file,
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as stream,
    ):
        stream.write(header)
        stream.writelines(_fixed_point(part, bits).tobytes() for part in means)
        for column in zip(*attributes, strict=True):
            stream.writelines(part.tobytes() for part in column)
    return count


def decode_spz(path: Path) -> Stored:
    with path.open("rb") as raw:
        file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        magic, version, count, degree, bits, flags, _ = _HEADER.unpack(file.read(_HEADER.size))
        require(magic == b"NGSP", f"{path} is not an SPZ file.")
        require(
            version <= _NEWEST_VERSION,
            f"{path} is SPZ version {version}, and splatlab reads up to {_NEWEST_VERSION}.",
        )
        limits.check_count(count, limits.MAX_POINTS, "splats", path)
        bases = sh.basis_count(degree) - 1
        widths = [6 if version == 1 else 9, 1, 3, 3, 3 if version < 3 else 4, 3 * bases]
        sizes = [count * width for width in widths]
        streams = _zstd_streams(file, sizes) if version == 4 else [*map(file.read, sizes)]
        file.read(1)  # gzip checks its CRC at the end
    tables = [
        np.frombuffer(stream, np.uint8).reshape(count, width)
        for stream, width in zip(streams, widths, strict=True)
    ]

    def decode(rows: slice) -> Gaussians:
        positions, alphas, colors, scales, rotations, rest = (table[rows] for table in tables)
        return stored_splats(
            positions.view("<f2") if version == 1 else _from_fixed_point(positions, bits),
            scales / 16 - 10,
            np.roll(_rotations(rotations), 1, 1),
            to_logits(alphas[:, 0] / 255),
            (colors / 255 - 0.5) / _DC_SCALE,
            rest.reshape(len(rest), bases, 3) / np.float32(128) - 1,
        )

    return Stored(decoded_in_chunks(decode, count), bool(flags & 1))


def _zstd_streams(file: IO[bytes], sizes: list[int]) -> list[bytes]:
    """`file` stands at the offset of the table that lists each stream's two sizes."""
    import zstandard

    file.seek(int.from_bytes(file.read(4), "little"))
    packed_sizes = [struct.unpack("<QQ", file.read(16))[0] if size else 0 for size in sizes]
    return [
        zstandard.ZstdDecompressor().stream_reader(file.read(packed)).read(size)
        for packed, size in zip(packed_sizes, sizes, strict=True)
    ]


def _from_fixed_point(positions: np.ndarray, bits: int) -> np.ndarray:
    words = np.zeros((len(positions), 3, 4), np.uint8)
    words[..., 1:] = positions.reshape(-1, 3, 3)
    return words.view("<i4")[..., 0] / 2.0 ** (bits + 8)


def _rotations(stored: np.ndarray) -> np.ndarray:
    """To xyzw `[N, 4]`, from x, y and z as three bytes, or from `_smallest_three`'s four."""
    if stored.shape[1] == 3:
        return with_largest(stored / 127.5 - 1, np.full(len(stored), 3))
    words = stored.view("<u4")
    fields = words >> np.array([20, 10, 0])
    others = (fields & 511) / (511 * math.sqrt(2)) * np.where(fields & 512, -1, 1)
    return with_largest(others, words[:, 0] >> 30)


def _placement(frame: WorldFrame) -> Placement:
    placement, distance = placement_for(frame), 1 / frame.scale
    if _CAMERA_DISTANCES[0] <= distance <= _CAMERA_DISTANCES[1]:
        return placement
    return placement._replace(scale=10.0 ** math.floor(math.log10(distance)))


def _fixed_point(means: Tensor, bits: int) -> np.ndarray:
    """Signed 24-bit coordinates `[N, 3, 3]` uint8, with that many fractional bits."""
    fixed = (means * 2**bits).round().numpy().astype("<i4")
    return fixed[..., None].view(np.uint8)[..., :3]


def _attributes(chunk: Gaussians) -> list[np.ndarray]:
    """What follows the positions, in the file's order."""
    # Like the reference encoder, keep 5 bits of degree 1 and 4 of the rest, which deflate well.
    steps = torch.full((chunk.sh_rest.shape[1], 1), 16)
    steps[:3] = 8
    return [
        to_bytes(255 * chunk.logit_opacities.sigmoid()),
        to_bytes(255 * (0.5 + _DC_SCALE * chunk.sh_dc)),
        to_bytes(16 * (chunk.log_scales + 10)),
        _smallest_three(chunk.quats.numpy()),
        to_bytes((chunk.sh_rest * (128 / steps)).round() * steps + 128),
    ]


def _smallest_three(quats: np.ndarray) -> np.ndarray:
    """Unit wxyz `[N, 4]` to uint32: which of xyzw is largest, then 10 bits for each other one."""
    others, largest = without_largest(np.roll(quats, -1, 1))
    fields = np.rint(np.abs(others) * (511 * math.sqrt(2))).astype(np.int64) | (others < 0) << 9
    return (np.column_stack([largest, fields]) << (30, 20, 10, 0)).sum(1).astype("<u4")
