"""View directions of packed splats, and three ways to their gradient in the camera centres."""

from enum import Enum
from typing import Any

import torch
from torch import Tensor

from splatlab.errors import SplatlabError
from splatlab.ops.kernel import Kernel

_ROWS_PER_THREAD = 16
_SUBTRACT = Kernel("view_directions.cu", "subtract_centers", ROWS=_ROWS_PER_THREAD)
_SUM = Kernel("view_directions.cu", "sum_by_camera", ROWS=_ROWS_PER_THREAD)


class PoseGradient(Enum):
    cuda = "cuda"  # a segmented reduction, as quick for one camera as for many
    broadcast = "broadcast"  # a loop over cameras: quick for one, slow for many
    indexed = "indexed"  # autograd's indexing, which funnels every row into its camera


def view_directions(
    points: Tensor, centers: Tensor, camera_ids: Tensor, variant: PoseGradient
) -> Tensor:
    """`points [M, 3] - centers [C, 3][camera_ids [M]]`, differentiable in points and centres.

    Ids are int64. Any order is right, but `cuda` and `broadcast` are quick only when they are
    sorted, as gsplat's are.
    """
    if variant is PoseGradient.cuda:
        op = _directions if torch.compiler.is_compiling() else _EagerDirections.apply
        return op(points, centers, camera_ids)
    _check(points, centers, camera_ids, points.dtype)
    if camera_ids.is_cpu and ((camera_ids < 0) | (camera_ids >= len(centers))).any():
        raise SplatlabError(f"camera_ids must be from 0 to {len(centers) - 1}")
    if variant is PoseGradient.indexed or len(points) == 0:
        return points - centers[camera_ids]
    cameras, counts = torch.stack(camera_ids.unique_consecutive(return_counts=True)).tolist()
    runs, each_center = points.split(counts), centers.unbind()
    return torch.cat([run - each_center[i] for run, i in zip(runs, cameras, strict=True)])


def _check(points: Tensor, centers: Tensor, camera_ids: Tensor, dtype: torch.dtype) -> None:
    if camera_ids.ndim != 1 or points.shape != (*camera_ids.shape, 3) or centers.shape[1:] != (3,):
        shapes = ", ".join(str(list(t.shape)) for t in (points, centers, camera_ids))
        raise SplatlabError(f"Expected points [M, 3], centers [C, 3], camera_ids [M], not {shapes}")
    if (points.dtype, centers.dtype, camera_ids.dtype) != (dtype, dtype, torch.int64):
        dtypes = ", ".join(str(t.dtype) for t in (points, centers, camera_ids))
        raise SplatlabError(f"Expected {dtype} points and centers and int64 ids, not {dtypes}")


def _allocate(points: Tensor, centers: Tensor, camera_ids: Tensor) -> Tensor:
    _check(points, centers, camera_ids, torch.float32)
    return torch.empty_like(points, memory_format=torch.contiguous_format)


def _subtract_centers(points: Tensor, centers: Tensor, camera_ids: Tensor) -> Tensor:
    directions, rows = _allocate(points, centers, camera_ids), points.shape[0]
    inputs = points.contiguous(), centers.contiguous(), camera_ids.contiguous()
    _SUBTRACT(_blocks(rows, 64), (3, 64), *inputs, directions, rows, centers.shape[0])
    return directions


def _zero_gradient(grad: Tensor, camera_ids: Tensor, cameras: int) -> Tensor:
    grad_centers = grad.new_zeros(cameras, 3)
    _check(grad, grad_centers, camera_ids, torch.float32)
    return grad_centers


def _sum_by_camera(grad: Tensor, camera_ids: Tensor, cameras: int) -> Tensor:
    grad_centers, rows = _zero_gradient(grad, camera_ids, cameras), grad.shape[0]
    inputs = grad.contiguous(), camera_ids.contiguous()
    _SUM(_blocks(rows, 32 * 4), (32, 4), *inputs, grad_centers, rows, cameras)
    return grad_centers


def _blocks(rows: int, threads: int) -> int:
    return -(-rows // (threads * _ROWS_PER_THREAD))


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: Tensor | None) -> None:
    _, centers, camera_ids = inputs
    ctx.save_for_backward(camera_ids)
    ctx.cameras = centers.shape[0]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    return grad, _center_gradient(grad, *ctx.saved_tensors, ctx.cameras), None


class _EagerDirections(torch.autograd.Function):
    """The registered op without the dispatcher, which takes longer than the kernels."""

    @staticmethod
    def forward(ctx: Any, points: Tensor, centers: Tensor, camera_ids: Tensor) -> Tensor:
        _save(ctx, (points, centers, camera_ids), None)
        return _subtract_centers(points, centers, camera_ids)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        if not ctx.needs_input_grad[1]:
            return grad, None, None
        (camera_ids,) = ctx.saved_tensors
        return grad, _sum_by_camera(grad, camera_ids, ctx.cameras), None


_NAME, _BACKWARD_NAME = "splatlab::view_directions", "splatlab::view_directions_backward"
torch.library.define(_NAME, "(Tensor points, Tensor centers, Tensor camera_ids) -> Tensor")
torch.library.impl(_NAME, "default", _subtract_centers)
torch.library.register_fake(_NAME, _allocate)
torch.library.register_autograd(_NAME, _backward, setup_context=_save)
torch.library.define(_BACKWARD_NAME, "(Tensor grad, Tensor camera_ids, SymInt cameras) -> Tensor")
torch.library.impl(_BACKWARD_NAME, "default", _sum_by_camera)
torch.library.register_fake(_BACKWARD_NAME, _zero_gradient)
_directions = torch.ops.splatlab.view_directions.default
_center_gradient = torch.ops.splatlab.view_directions_backward.default
