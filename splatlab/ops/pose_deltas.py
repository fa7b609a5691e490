"""Camera poses moved by learnt deltas, and the deltas' Adam step: in torch, and as one kernel each.

A delta is 6 numbers in the camera's own frame: a translation, then a rotation vector r, which
stands for the quaternion (1, r / 2). For small turns, r is in radians.
"""

import math
import struct
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from splatlab.errors import SplatlabError
from splatlab.geometry.camera import Poses
from splatlab.geometry.rotations import quat_to_matrix
from splatlab.ops import staged
from splatlab.ops.kernel import Kernel

_RATE1, _RATE2, _EPS = 1 - 0.9, 1 - 0.999, 1e-8  # torch.optim.Adam's defaults
_GRADIENT_LIMIT = 1e15  # far past any real gradient, and its square still fits float32
_THREADS = 64


class PoseState(NamedTuple):
    deltas: Tensor  # [P, 6]
    moment1: Tensor  # [P, 6]
    moment2: Tensor  # [P, 6]
    steps: Tensor  # [P] int32, all equal: with a count each, the kernel's threads share nothing

    @classmethod
    def zeros(cls, bases: Tensor) -> "PoseState":
        deltas, moment1, moment2 = (bases.new_zeros(len(bases), 6) for _ in range(3))
        return cls(deltas, moment1, moment2, bases.new_zeros(len(bases), dtype=torch.int32))


def refined_cam_to_world(bases: Tensor, deltas: Tensor) -> Tensor:
    """Rigid `bases [N, 4, 4]`, camera to world, times `deltas [N, 6]` from the right."""
    turns = quat_to_matrix(F.pad(deltas[:, 3:] / 2, (1, 0), value=1.0))
    return bases @ _rigid(turns, deltas[:, :3, None])


def poses_torch(bases: Tensor, deltas: Tensor, photo_ids: Sequence[int]) -> Poses:
    ids = _id_tensor(photo_ids, bases)
    return _inverted(refined_cam_to_world(bases[ids], deltas[ids]))


def poses_cuda(bases: Tensor, deltas: Tensor, photo_ids: Sequence[int] | Tensor) -> Poses:
    """Ids in a tensor are int32, on the device, and not checked."""
    views = len(photo_ids)
    kernel, batch = _kernel_and_batch("refined_poses", photo_ids, bases)
    poses = Poses(bases.new_empty(views, 4, 4), bases.new_empty(views, 3))
    kernel(math.ceil(views / _THREADS), _THREADS, bases, deltas, batch, *poses)
    return poses


def delta_gradient(bases: Tensor, deltas: Tensor, photo_ids: Sequence[int], grads: Poses) -> Tensor:
    """`[P, 6]`, from the gradient of the views' poses. A view that is not finite adds nothing."""
    _check_grads(photo_ids, grads)
    ids = _id_tensor(photo_ids, bases)
    with torch.enable_grad():
        rows = deltas[ids].requires_grad_()
        poses = _inverted(refined_cam_to_world(bases[ids], rows))
        (by_view,) = torch.autograd.grad(poses, rows, grads)
    sound = (by_view.abs() < _GRADIENT_LIMIT).all(1, keepdim=True)
    return torch.zeros_like(deltas).index_add_(0, ids, by_view.where(sound, 0))


def update_torch(
    bases: Tensor,
    state: PoseState,
    photo_ids: Sequence[int],
    grads: Poses,
    skip: Tensor,
    lr: float,
    weight_decay: float,
    directions: Tensor | None = None,
) -> None:
    """One Adam step on every photo's delta, in place, unless `skip [1]` is nonzero.

    Adam's coordinates are the columns of `directions [P, 6, 6]`, if given.
    """
    grad = delta_gradient(bases, state.deltas, photo_ids, grads) + weight_decay * state.deltas
    if directions is not None:
        grad = (directions * grad[:, :, None]).sum(1)
    steps = state.steps + 1
    moment1, moment2 = state.moment1.lerp(grad, _RATE1), state.moment2.lerp(grad * grad, _RATE2)
    filled1, filled2 = (
        -torch.expm1(steps[:, None].to(grad.dtype) * math.log1p(-rate)) for rate in (_RATE1, _RATE2)
    )
    move = lr * moment1 / filled1 / ((moment2 / filled2).sqrt() + _EPS)
    deltas = state.deltas - (move if directions is None else (directions * move[:, None]).sum(2))
    skipped = skip.reshape(()) != 0
    for old, new in zip(state, (deltas, moment1, moment2, steps), strict=True):
        old.copy_(old.where(skipped, new))


def update_cuda(
    bases: Tensor,
    state: PoseState,
    photo_ids: Sequence[int] | Tensor,
    grads: Poses,
    skip: Tensor,
    lr: float | Tensor,
    weight_decay: float,
    directions: Tensor | None = None,
) -> None:
    _check_grads(photo_ids, grads)
    photos = bases.shape[0]
    kernel, batch = _kernel_and_batch("update_deltas", photo_ids, bases)
    views = batch, grads.world_to_cam.contiguous(), grads.centers.contiguous(), directions
    adam = staged.argument(staged.FLOAT, lr), weight_decay, _RATE1, _RATE2, _EPS, _GRADIENT_LIMIT
    kernel(math.ceil(photos / _THREADS), _THREADS, bases, *state, photos, *views, skip, *adam)


def _rigid(rotations: Tensor, translations: Tensor) -> Tensor:
    last_row = torch.eye(4, dtype=rotations.dtype, device=rotations.device)[3:]
    top = torch.cat([rotations, translations], 2)
    return torch.cat([top, last_row.expand(len(top), 1, 4)], 1)


def _inverted(cam_to_world: Tensor) -> Poses:
    rotations, centers = cam_to_world[:, :3, :3].mT, cam_to_world[:, :3, 3]
    return Poses(_rigid(rotations, -rotations @ centers[..., None]), centers.contiguous())


def _id_tensor(photo_ids: Sequence[int], bases: Tensor) -> Tensor:
    _check_ids(photo_ids, bases)
    return torch.tensor(photo_ids, dtype=torch.int64).to(bases.device, non_blocking=True)


def _kernel_and_batch(
    name: str, photo_ids: Sequence[int] | Tensor, bases: Tensor
) -> tuple[Kernel, bytes]:
    views = len(photo_ids)
    if isinstance(photo_ids, Tensor):
        return _kernel(name, 16), struct.pack("Pi64x", photo_ids.data_ptr(), views)
    _check_ids(photo_ids, bases)
    capacity = max(16, 1 << (views - 1).bit_length())
    batch = struct.pack(f"Pi{views}i{4 * (capacity - views)}x", 0, views, *photo_ids)
    return _kernel(name, capacity), batch


@cache
def _kernel(name: str, capacity: int) -> Kernel:
    return Kernel("pose_deltas.cu", name, CAPACITY=capacity)


def _check_ids(photo_ids: Sequence[int], bases: Tensor) -> None:
    photos = bases.shape[0]
    for photo in photo_ids:
        if not 0 <= photo < photos:
            raise SplatlabError(f"There is no pose {photo}: ids run from 0 to {photos - 1}")


def _check_grads(photo_ids: Sequence[int] | Tensor, grads: Poses) -> None:
    views = len(photo_ids)
    if grads.world_to_cam.shape != (views, 4, 4) or grads.centers.shape != (views, 3):
        shapes = " and ".join(str(list(grad.shape)) for grad in grads)
        raise SplatlabError(
            f"Pose gradients must be [{views}, 4, 4] and [{views}, 3], not {shapes}"
        )
