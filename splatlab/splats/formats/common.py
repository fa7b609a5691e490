"""What the splat formats share."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

import numpy as np
import torch
from scipy.special import logit
from torch import Tensor

from splatlab.errors import require
from splatlab.files import replacing, writing
from splatlab.geometry.frame import WorldFrame
from splatlab.splats.formats.placement import Placement, save_placement
from splatlab.splats.gaussians import Gaussians
from splatlab.threads import map_ahead

T = TypeVar("T")

CHUNK_ROWS = 2**15
OPAQUE_LOGIT = 12  # stands for the infinity that an opacity of exactly 1 would need
LARGEST_LOG_SCALE = 88  # any larger, and the scale is infinite in float32

log = logging.getLogger(__name__)


class Stored(NamedTuple):
    """A file's content, in its own coordinates and on the CPU. Centres may be float64."""

    gaussians: Gaussians
    antialiased: bool = False


def stored_splats(
    means: np.ndarray,  # [N, 3]
    log_scales: np.ndarray,  # [N, 3]
    quats: np.ndarray,  # [N, 4] wxyz
    logit_opacities: np.ndarray,  # [N]
    sh_dc: np.ndarray,  # [N, 3]
    sh_rest: np.ndarray | None = None,  # [N, K, 3]
) -> Gaussians:
    if sh_rest is None:
        sh_rest = np.empty((len(means), 0, 3))
    logits = np.nan_to_num(logit_opacities, nan=np.nan, posinf=OPAQUE_LOGIT, neginf=-OPAQUE_LOGIT)
    others = (log_scales, quats, logits, sh_dc[:, None], sh_rest)
    return Gaussians(
        torch.from_numpy(np.array(means, np.float64)),
        *(torch.from_numpy(np.require(values, np.float32, ["C", "W"])) for values in others),
    )


def to_logits(opacities: np.ndarray) -> np.ndarray:
    """Some tools store opacities above 1, for merged splats. Those become opaque."""
    return logit(opacities.clip(0, 1))


def to_log_scales(scales: np.ndarray) -> np.ndarray:
    """A flat splat's size of 0 stays finite."""
    return np.log(scales.clip(min=np.finfo(np.float32).tiny))


def with_largest(others: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Unit quaternions `[N, 4]` from their three smallest components and the fourth's index."""
    is_largest = np.arange(4) == index[:, None]
    quats = np.empty(is_largest.shape, np.float32)
    quats[~is_largest] = others.ravel()
    quats[is_largest] = np.sqrt((1 - np.square(others).sum(1)).clip(min=0))
    return quats


def without_largest(quats: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The inverse of `with_largest`. The sign is chosen to make the largest positive."""
    index = np.abs(quats).argmax(1)
    is_largest = np.arange(4) == index[:, None]
    return quats[~is_largest].reshape(-1, 3) * np.sign(quats[is_largest])[:, None], index


@contextmanager
def creating(path: Path, placement: Placement) -> Iterator[BinaryIO]:
    """A file that replaces `path`, and its placement record, once it is complete."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            with scratch.open("wb") as file:
                yield file
            save_placement(path, placement)


def decoded_in_chunks(decode: Callable[[slice], Gaussians], count: int) -> Gaussians:
    """`count` splats, of which threads `decode` some rows each."""

    def quietly(start: int) -> Gaussians:
        with np.errstate(all="ignore"):  # what is not finite is dropped and counted later
            return decode(slice(start, start + CHUNK_ROWS))

    return _joined(map_ahead(quietly, range(0, max(count, 1), CHUNK_ROWS)), count)


def encoded_chunks(
    path: Path,
    gaussians: Gaussians,
    frame: WorldFrame,
    placement: Placement,
    encode: Callable[[Gaussians], T],
) -> Iterator[T]:
    """What threads `encode` the finite splats into, in one chunk or more.

    They get them as float32 on the CPU, in the file's coordinates and with unit quaternions.
    """

    def encoded(chunk: Gaussians) -> tuple[int, T]:
        kept = finite(placement.to_stored(chunk, frame))
        return chunk.rows - kept.rows, encode(kept._replace(quats=unit_quats(kept.quats)))

    parts = zip(*(values.detach().split(CHUNK_ROWS) for values in gaussians), strict=True)
    chunks = (Gaussians(*part).map(Tensor.cpu) for part in parts)  # on the caller's CUDA stream
    dropped = 0
    for count, result in map_ahead(encoded, chunks):
        dropped += count
        yield result
    warn_of_dropped(path, dropped, gaussians.rows)


def stored_whole(
    path: Path, gaussians: Gaussians, frame: WorldFrame, placement: Placement
) -> Gaussians:
    """All that `encoded_chunks` would encode, for a format that cannot be empty."""
    chunks = encoded_chunks(path, gaussians, frame, placement, lambda chunk: chunk)
    whole = _joined(chunks, gaussians.rows)
    require(whole.rows > 0, f"There are no usable splats to write to {path}.")
    return whole


def _joined(chunks: Iterator[Gaussians], most_rows: int) -> Gaussians:
    """Unlike `torch.cat`, this never holds the splats twice."""
    first, count = next(chunks), 0
    whole = first.map(lambda values: values.new_empty(most_rows, *values.shape[1:]))
    for chunk in chain([first], chunks):
        for table, values in zip(whole, chunk, strict=True):
            table[count : count + chunk.rows] = values
        count += chunk.rows
    return whole.map(lambda table: table[:count])


def finite(gaussians: Gaussians) -> Gaussians:
    """The rows, on the CPU, that have no NaN or infinity."""
    spoilt = [v for v in gaussians if v.numel() and not all(map(math.isfinite, v.aminmax()))]
    if not spoilt:  # as is usual, and the extremes tell it without a copy
        return gaussians
    checks = [np.isfinite(v.numpy()).all(tuple(range(1, v.ndim))) for v in spoilt]
    keep = torch.from_numpy(np.all(checks, 0))
    return gaussians.map(lambda values: values[keep])


def warn_of_dropped(path: Path, dropped: int, total: int) -> None:
    if dropped:
        log.warning("%s: left out %d of %d splats for non-finite values.", path, dropped, total)


def to_bytes(values: Tensor) -> np.ndarray:
    return values.float().round().clamp(0, 255).byte().numpy()


def unit_quats(quats: Tensor) -> Tensor:
    """A zero quaternion becomes the identity; a non-finite one stays non-finite."""
    lengths = quats.double().norm(dim=1, keepdim=True)
    return torch.where(lengths == 0, quats.new_tensor([1, 0, 0, 0]), quats / lengths).float()
