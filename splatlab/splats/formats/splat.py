"""The `.splat` format of web viewers: 32 bytes a splat, base colour only, no header."""

import logging
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from splatlab.errors import require
from splatlab.geometry import sh
from splatlab.geometry.frame import WorldFrame
from splatlab.splats.formats.common import (
    LARGEST_LOG_SCALE,
    Stored,
    creating,
    encoded_chunks,
    stored_splats,
    to_bytes,
    to_log_scales,
    to_logits,
)
from splatlab.splats.formats.placement import placement_for
from splatlab.splats.gaussians import Gaussians

_RECORD = np.dtype([("mean", "<f4", 3), ("scale", "<f4", 3), ("rgba", "u1", 4), ("quat", "u1", 4)])

log = logging.getLogger(__name__)


def write_splat(
    path: str | Path, gaussians: Gaussians, frame: WorldFrame, *, antialiased: bool = False
) -> int:
    """Returns the count written. The most visible come first, as viewers draw while they load."""
    path = Path(path)
    if antialiased:
        log.warning("%s cannot record antialiasing: turn it on in the viewer.", path)
    placement = placement_for(frame)
    parts, weights = zip(*encoded_chunks(path, gaussians, frame, placement, _encoded), strict=True)
    order = torch.cat(weights).argsort(descending=True, stable=True).numpy()
    with creating(path, placement) as file:
        file.write(np.concatenate(parts).take(order).data)
    return len(order)


def decode_splat(path: Path) -> Stored:
    require(
        path.stat().st_size % _RECORD.itemsize == 0,
        f"{path} is cut off, or is not a .splat file: its size is no multiple of 32 bytes.",
    )
    records = np.fromfile(path, _RECORD)
    rgba, log_scales = records["rgba"] / 255, to_log_scales(records["scale"])
    quats, dc = records["quat"] / 128 - 1, (rgba[:, :3] - 0.5) / sh.DC
    return Stored(stored_splats(records["mean"], log_scales, quats, to_logits(rgba[:, 3]), dc))


def _encoded(chunk: Gaussians) -> tuple[np.ndarray, Tensor]:
    """The records, and the logarithm of how visible each is."""
    rgba = torch.column_stack([0.5 + sh.DC * chunk.sh_dc[:, 0], chunk.logit_opacities.sigmoid()])
    records = np.empty(chunk.rows, _RECORD)
    records["mean"] = chunk.means.numpy()
    records["scale"] = chunk.log_scales.clamp_max(LARGEST_LOG_SCALE).exp().numpy()
    records["rgba"] = to_bytes(255 * rgba)
    records["quat"] = to_bytes(128 * chunk.quats + 128)
    return records, chunk.log_scales.sum(1) + F.logsigmoid(chunk.logit_opacities)
