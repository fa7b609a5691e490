"""Niantic's SPZ, version 3: quantised attributes, one after the other in a gzip stream.

The axes are the input's, as in the PLY. SPZ's own are nominally right-up-back, but a
reconstruction has no known up to convert from, and splat-transform reads the two formats alike.
"""

import gzip
import logging
import math
import struct
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from splatlab.geometry.frame import WorldFrame
from splatlab.splats.formats.common import creating, stored_chunks, to_bytes
from splatlab.splats.formats.placement import Placement, placement_for
from splatlab.splats.gaussians import Gaussians

_VERSION = 3
_LARGEST_FIXED = 2**23 - 1
# In training units. Making room for a splat beyond this would blur the positions of all others.
_REACH = 1024
# SPZ holds sizes from e^-10 to e^6, which suits scenes with a camera distance in this range.
_CAMERA_DISTANCES = (0.05, 500)

log = logging.getLogger(__name__)


def write_spz(
    path: Path, gaussians: Gaussians, frame: WorldFrame, *, antialiased: bool = False
) -> int:
    """Returns the count written."""
    placement = _placement(frame)
    reach = _REACH / (frame.scale * placement.scale)
    means, attributes, too_far = [], [], 0
    for chunk in stored_chunks(path, gaussians, frame, placement):
        near = chunk.means.abs().amax(1) <= reach
        too_far += int((~near).sum())
        means.append(chunk.means[near])
        attributes.append([column[near.numpy()] for column in _attributes(chunk)])
    if too_far:
        log.warning("%s: left out %d splats that lie too far away for SPZ.", path, too_far)

    positions, bits = _fixed_point(torch.cat(means))
    count = len(positions)
    header = b"NGSP" + struct.pack(
        "<IIBB?x", _VERSION, count, gaussians.sh_degree, bits, antialiased
    )
    with (
        creating(path, placement) as file,
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as stream,
    ):
        stream.write(header + positions.tobytes())
        for column in zip(*attributes, strict=True):
            stream.writelines(part.tobytes() for part in column)
    return count


def _placement(frame: WorldFrame) -> Placement:
    placement, distance = placement_for(frame), 1 / frame.scale
    if _CAMERA_DISTANCES[0] <= distance <= _CAMERA_DISTANCES[1]:
        return placement
    return placement._replace(scale=10.0 ** math.floor(math.log10(distance)))


def _fixed_point(means: Tensor) -> tuple[np.ndarray, int]:
    """Signed 24-bit coordinates `[N, 3, 3]` uint8, with as many fractional bits as fit."""
    largest = float(np.abs(means.numpy()).max(initial=1))
    bits = math.floor(math.log2(_LARGEST_FIXED / largest))
    fixed = (means * 2**bits).round().numpy().astype("<i4")
    return fixed[..., None].view(np.uint8)[..., :3], bits


def _attributes(chunk: Gaussians) -> list[np.ndarray]:
    """What follows the positions, in the file's order."""
    # Like the reference encoder, keep 5 bits of degree 1 and 4 of the rest, which deflate well.
    steps = torch.full((chunk.sh_rest.shape[1], 1), 16)
    steps[:3] = 8
    return [
        to_bytes(255 * chunk.logit_opacities.sigmoid()),
        to_bytes(255 * (0.5 + 0.15 * chunk.sh_dc)),
        to_bytes(16 * (chunk.log_scales + 10)),
        _smallest_three(chunk.quats.numpy()),
        to_bytes((chunk.sh_rest * (128 / steps)).round() * steps + 128),
    ]


def _smallest_three(quats: np.ndarray) -> np.ndarray:
    """Unit wxyz `[N, 4]` to uint32: which of xyzw is largest, then 10 bits for each other one."""
    xyzw = np.roll(quats, -1, 1)
    largest = np.abs(xyzw).argmax(1)[:, None]
    xyzw *= np.sign(np.take_along_axis(xyzw, largest, 1))
    others = xyzw[np.arange(4) != largest].reshape(-1, 3)
    fields = np.rint(np.abs(others) * (511 * math.sqrt(2))).astype(np.int64) | (others < 0) << 9
    return (np.hstack([largest, fields]) << (30, 20, 10, 0)).sum(1).astype("<u4")
