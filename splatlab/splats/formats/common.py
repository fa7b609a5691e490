"""What the splat formats share."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from splatlab.files import replacing, writing
from splatlab.geometry.frame import WorldFrame
from splatlab.splats.formats.placement import Placement, save_placement
from splatlab.splats.gaussians import Gaussians

CHUNK_ROWS = 2**15

log = logging.getLogger(__name__)


@contextmanager
def creating(path: Path, placement: Placement) -> Iterator[BinaryIO]:
    """A file that replaces `path`, and its placement record, once it is complete."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            with scratch.open("wb") as file:
                yield file
            save_placement(path, placement)


def stored_chunks(
    path: Path, gaussians: Gaussians, frame: WorldFrame, placement: Placement
) -> Iterator[Gaussians]:
    """The finite splats in the file's coordinates, with unit quaternions.

    They come as float32 on the CPU, in one chunk or more.
    """
    dropped = 0
    for parts in zip(*(values.detach().split(CHUNK_ROWS) for values in gaussians), strict=True):
        chunk = placement.to_stored(Gaussians(*parts).map(Tensor.cpu), frame)
        kept = finite(chunk)
        dropped += chunk.rows - kept.rows
        yield kept._replace(quats=unit_quats(kept.quats))
    warn_of_dropped(path, dropped, gaussians.rows)


def finite(gaussians: Gaussians) -> Gaussians:
    """The rows, on the CPU, that have no NaN or infinity."""
    checks = [np.isfinite(v.numpy()).all(tuple(range(1, v.ndim))) for v in gaussians]
    keep = torch.from_numpy(np.all(checks, 0))
    return gaussians if keep.all() else gaussians.map(lambda values: values[keep])


def warn_of_dropped(path: Path, dropped: int, total: int) -> None:
    if dropped:
        log.warning("%s: left out %d of %d splats for non-finite values.", path, dropped, total)


def to_bytes(values: Tensor) -> np.ndarray:
    return values.round().clamp(0, 255).byte().numpy()


def unit_quats(quats: Tensor) -> Tensor:
    """A zero quaternion becomes the identity; a non-finite one stays non-finite."""
    lengths = quats.double().norm(dim=1, keepdim=True)
    return torch.where(lengths == 0, quats.new_tensor([1, 0, 0, 0]), quats / lengths).float()
