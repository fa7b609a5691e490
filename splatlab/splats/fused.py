"""The fused backend: one kernel projects, one differentiates and steps. Reference: `stock.py`."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import torch
from torch import Tensor

from splatlab.distributed.ranks import ALONE, Ranks
from splatlab.geometry.camera import Camera, Poses
from splatlab.ops.kernel import Kernel
from splatlab.ops.screen import COLUMNS
from splatlab.splats.backend import ADAM_EPS, ParameterLoss, Update, parameter_penalty
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.state import SplatState

# These mirror csrc/splat_project.cu and csrc/splat_update.cu.
_ROWS = 64
_FIELDS, _LENS, _ADAM = struct.Struct("6Q"), struct.Struct("6f"), struct.Struct("11fI")
_NO_FIELDS = bytes(_FIELDS.size)


@dataclass(frozen=True)
class FusedBackend:
    antialiased: bool = False
    visible_only: bool = False
    parameter_losses: Sequence[ParameterLoss] = ()
    ranks: Ranks = ALONE

    def project(
        self,
        gaussians: Gaussians,
        cameras: Sequence[Camera],
        poses: Poses,
        sh_degree: int,
        pose_gradient: bool,
    ) -> "FusedProjection":
        splats, grads = gaussians.means.new_empty(2, len(cameras), gaussians.rows, COLUMNS)
        projection = FusedProjection(
            self, gaussians, cameras, poses, sh_degree, pose_gradient, splats, grads
        )
        for view, camera in enumerate(cameras):
            outputs = (projection.splats[view], projection.grads[view])
            self._project(gaussians, camera, poses, view, sh_degree, *outputs)
        return projection

    def screen_splats(
        self, gaussians: Gaussians, camera: Camera, poses: Poses, sh_degree: int
    ) -> Tensor:
        splats = gaussians.means.new_empty(gaussians.rows, COLUMNS)
        self._project(gaussians, camera, poses, 0, sh_degree, splats, None)
        return splats

    def _project(
        self,
        gaussians: Gaussians,
        camera: Camera,
        poses: Poses,
        view: int,
        sh_degree: int,
        splats: Tensor,
        grads: Tensor | None,
    ) -> None:
        _kernel("splat_project", SH_DEGREE=gaussians.sh_degree)(
            -(-gaussians.rows // _ROWS),
            _ROWS,
            _fields(gaussians, splats.device),
            gaussians.rows,
            poses.world_to_cam[view],
            poses.centers[view],
            _LENS.pack(*_lens(camera)),
            sh_degree,
            self.antialiased,
            splats,
            grads,
        )


class FusedProjection:
    """Every splat has a row, seen or not, so that projecting need not wait for a count."""

    def __init__(
        self,
        backend: FusedBackend,
        gaussians: Gaussians,
        cameras: Sequence[Camera],
        poses: Poses,
        sh_degree: int,
        pose_gradient: bool,
        splats: Tensor,  # [B, N, 12]
        grads: Tensor,  # [B, N, 12]
    ) -> None:
        self._backend, self._cameras, self._poses = backend, cameras, poses
        self._sh_degree, self._pose_gradient = sh_degree, pose_gradient
        self._gaussians, self._tables = gaussians, (splats, grads)
        self.splats, self.grads = splats.unbind(), grads.unbind()
        self.rows = [None] * len(cameras)

    def pose_gradient(self) -> Poses:
        skip = self.grads[0].new_zeros(())
        nothing = Update(1, (0.0,) * 6, (0.0, 0.0), 0.0, 0.0, None, False, None, skip, skip)
        grads = self._launch([_NO_FIELDS] * 3, None, nothing, FROZEN=1)
        assert grads is not None
        return grads

    def update(self, state: SplatState, update: Update) -> Poses | None:
        if self.splats[0].shape[0] != state.count:
            raise ValueError("the splats have changed since they were projected")
        fields = [_fields(group, state.stats.device) for group in (state.exp_avg, state.exp_avg_sq)]
        extra = self._parameter_gradients(update)
        fields.append(_FIELDS.pack(*(0 if grad is None else grad.data_ptr() for grad in extra)))
        return self._launch(
            fields,
            None if update.stat_scales is None else state.stats,
            update,
            HALF_MOMENTS=int(state.exp_avg.sh_rest.dtype == torch.bfloat16),
            VISIBLE_ONLY=int(self._backend.visible_only),
            EXTRA_GRADS=int(bool(self._backend.parameter_losses)),
        )

    def _parameter_gradients(self, update: Update) -> Sequence[Tensor | None]:
        """Of the losses on the parameters, for each field; None where they have none."""
        if not self._backend.parameter_losses:
            return [None] * len(self._gaussians)
        leaves = self._gaussians.map(lambda value: value.detach().requires_grad_())
        penalty = parameter_penalty(self._backend.parameter_losses, leaves)
        update.regularizers.add_(penalty.detach())
        grads = torch.autograd.grad(penalty, leaves, allow_unused=True)
        grads = tuple(
            grad if grad is None else grad.nan_to_num(0, 0, 0).contiguous() for grad in grads
        )
        self._backend.ranks.broadcast([grad for grad in grads if grad is not None])
        return grads

    def _launch(
        self, fields: Sequence[bytes], stats: Tensor | None, update: Update, **defines: int
    ) -> Poses | None:
        """`fields` are Adam's two moments, and the gradients to add."""
        params, views, device = self._gaussians, len(self._cameras), self._gaussians.means.device
        scales = update.stat_scales or [(0.0, 0.0)] * views
        rows = [
            _view_row((*_lens(c), *s), device) for c, s in zip(self._cameras, scales, strict=True)
        ]
        table = rows[0] if views == 1 else torch.stack(rows)
        d_poses = table.new_zeros(views * (16 + 3)) if self._pose_gradient else None
        _kernel("splat_update", SH_DEGREE=params.sh_degree, **defines)(
            -(-params.rows // _ROWS),
            _ROWS,
            _fields(params, device),
            *fields,
            params.rows,
            _adam(update),
            views,
            table,
            *self._poses,
            *self._tables,
            self._sh_degree,
            self._backend.antialiased,
            update.absgrad,
            update.opacity_regularizer / max(params.rows, 1),
            update.scale_regularizer / max(3 * params.rows, 1),
            update.noise,
            update.skip,
            stats,
            d_poses,
            update.regularizers,
        )
        if d_poses is None:
            return None
        matrices, centers = d_poses.split_with_sizes((16 * views, 3 * views))
        return Poses(matrices.view(views, 4, 4), centers.view(views, 3))


@cache
def _kernel(name: str, **defines: int) -> Kernel:
    return Kernel(f"{name}.cu", name, **defines)


def _fields(gaussians: Gaussians, device: torch.device) -> bytes:
    """The kernels' `Fields`. A launch checks its tensors, but cannot see inside a struct."""
    usable = gaussians.means.dtype == torch.float32 and gaussians.means.device == device
    if not usable or not all(map(Tensor.is_contiguous, gaussians)):
        raise ValueError(f"the fused step needs contiguous float32 splats on {device}")
    return _FIELDS.pack(*map(Tensor.data_ptr, gaussians))


def _lens(camera: Camera) -> tuple[float, ...]:
    return camera.fx, camera.fy, camera.cx, camera.cy, camera.width, camera.height


@lru_cache(maxsize=1 << 14)  # an upload each step would wait for the GPU
def _view_row(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)


def _adam(update: Update) -> bytes:
    beta1, beta2 = update.betas
    rates = (rate / (1 - beta1**update.number) for rate in update.learning_rates)
    per_root_correction = 1 / math.sqrt(1 - beta2**update.number)
    per_size = update.means_per_size / (1 - beta1**update.number)
    return _ADAM.pack(
        *rates, per_size, 1 - beta1, 1 - beta2, per_root_correction, ADAM_EPS, update.number
    )
