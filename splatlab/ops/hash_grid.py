"""The multiresolution hash encoding of Instant NGP: in torch, and as one kernel each way.

Both take `positions [N, 3]`, clamped to [-1, 1]³, a `table [entries, 2]` and the `levels` of
`plan_levels`. They return `[N, 2 L]` in `dtype`: each level's trilinear blend of eight entries.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from splatlab.errors import SplatlabError
from splatlab.ops.kernel import Kernel

FEATURES = 2  # of a level
_PRIMES = (1, 2654435761, 805459861)
_THREADS = 256
_C_TYPES = {torch.float16: "__half", torch.float32: "float"}
_FORWARD, _BACKWARD = (
    {dtype: Kernel("hash_grid.cu", name, FEATURE=ctype) for dtype, ctype in _C_TYPES.items()}
    for name in ("hash_encode", "hash_encode_backward")
)


def plan_levels(count: int, coarsest: int, finest: int, log2_entries: int) -> tuple[Tensor, int]:
    """int32 `[L, 3]`, and the table's entries in all.

    A level is its cells a side, its first entry, and the mask of its hash: 0 if it needs none.
    """
    rows, entries, limit = [], 0, 2**log2_entries
    for resolution in np.geomspace(coarsest, finest, count).round().astype(int).tolist():
        vertices = (resolution + 1) ** 3
        rows.append((resolution, entries, limit - 1 if vertices > limit else 0))
        entries += min(vertices, limit)
    return torch.tensor(rows, dtype=torch.int32), entries


def encode_torch(positions: Tensor, table: Tensor, levels: Tensor, dtype: torch.dtype) -> Tensor:
    _check(positions, table, levels)
    shifted = positions.clamp(-1, 1).T.contiguous() + 1
    entries, weights = [], []
    for resolution, first, mask in levels.tolist():
        scaled = shifted * (resolution / 2)
        low = scaled.detach().long().clamp_(0, resolution - 1)
        fraction = scaled - low
        steps = _PRIMES if mask else (1, resolution + 1, (resolution + 1) ** 2)
        x, y, z = _corners(torch.stack([low, low + 1], 1) * low.new_tensor(steps)[:, None, None])
        entries.append((((x ^ y ^ z) & mask) if mask else x + y + z) + first)
        x, y, z = _corners(torch.stack([1 - fraction, fraction], 1))
        weights.append(x * y * z)
    shape = (len(levels), 8, len(positions))
    index, weight = torch.stack(entries).flatten(), torch.stack(weights).view(shape)
    columns = [(column.gather(0, index).view(shape) * weight).sum(1) for column in table.unbind(1)]
    return torch.stack(columns, 1).flatten(0, 1).T.to(dtype)


def encode_cuda(positions: Tensor, table: Tensor, levels: Tensor, dtype: torch.dtype) -> Tensor:
    """For float32 inputs. The result is column-major, which a matrix product takes as it is."""
    _check(positions, table, levels)
    if dtype not in _C_TYPES:
        raise SplatlabError(f"The hash encoding gives float16 or float32, not {dtype}.")
    return _Encode.apply(positions.contiguous(), table, levels, dtype).T


class _Encode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, positions: Tensor, table: Tensor, levels: Tensor, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(positions, table, levels)
        points = positions.shape[0]
        features = table.new_empty(FEATURES * levels.shape[0], points, dtype=dtype)
        _FORWARD[dtype](_grid(points, levels), _THREADS, positions, table, levels, features, points)
        return features

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_features: Tensor) -> tuple[Tensor | None, Tensor, None, None]:
        positions, table, levels = ctx.saved_tensors
        points, d_table = positions.shape[0], torch.zeros_like(table)
        d_positions = torch.zeros_like(positions) if ctx.needs_input_grad[0] else None
        tensors = (positions, table, levels, d_features.contiguous(), d_table, d_positions)
        _BACKWARD[d_features.dtype](_grid(2 * points, levels), _THREADS, *tensors, points)
        return d_positions, d_table, None, None


def _grid(threads: int, levels: Tensor) -> tuple[int, int]:
    return -(-threads // _THREADS), levels.shape[0]


def _corners(pairs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From each axis's two values `[3, 2, N]`, views that broadcast to a cell's `[2, 2, 2, N]`."""
    x, y, z = pairs
    return x[None, None], y[None, :, None], z[:, None, None]


def _check(positions: Tensor, table: Tensor, levels: Tensor) -> None:
    if (positions.shape[1:], table.shape[1:], levels.shape[1:]) != ((3,), (FEATURES,), (3,)):
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (positions, table, levels))
        raise SplatlabError(f"The hash encoding takes [N, 3], [E, 2] and [L, 3], not {shapes}.")
