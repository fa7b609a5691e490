"""The fused backend: one kernel projects, one differentiates and steps. Reference: `stock.py`."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import torch
from torch import Tensor

from splatlab.geometry.camera import Camera, Poses
from splatlab.ops.kernel import Kernel
from splatlab.ops.screen import COLUMNS
from splatlab.splats import compact
from splatlab.splats.backend import ADAM_EPS, ParameterLoss, Update, parameter_gradients
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.state import SplatState

# These mirror csrc/splat_project.cu and csrc/splat_update.cu.
_ROWS = 64
_FIELDS, _ADAM = struct.Struct("6Q"), struct.Struct("11fI2f")
_LENS, _VIEW = struct.Struct("6f"), struct.Struct("8f")  # a view starts with its lens
_NO_FIELDS = bytes(_FIELDS.size)


@dataclass(frozen=True)
class FusedBackend:
    antialiased: bool = False
    visible_only: bool = False
    parameter_losses: Sequence[ParameterLoss] = ()

    def project(
        self,
        gaussians: Gaussians,
        cameras: Sequence[Camera],
        poses: Poses,
        sh_degree: int,
        pose_gradient: bool,
        parameters: Tensor | None = None,
    ) -> "FusedProjection":
        """`parameters`, int32 on the device, holds `step_parameters` when the kernels run.

        It then replaces the lenses and the update's numbers, so a CUDA graph can replay the step.
        """
        if parameters is not None and parameters.nbytes != _ADAM.size + _VIEW.size * len(cameras):
            raise ValueError(f"these are not the step parameters of {len(cameras)} views")
        splats, grads = gaussians.means.new_empty(2, len(cameras), gaussians.rows, COLUMNS)
        projection = FusedProjection(
            self, gaussians, cameras, poses, sh_degree, pose_gradient, splats, grads, parameters
        )
        for view, camera in enumerate(cameras):
            outputs = (projection.splats[view], projection.grads[view])
            lens = None if parameters is None else _staged_view(parameters, view)
            self._project(gaussians, camera, poses, view, sh_degree, *outputs, lens)
        return projection

    @staticmethod
    def step_parameters(cameras: Sequence[Camera], update: Update) -> bytes:
        """What the kernels read of `cameras` and of the numbers in `update`."""
        return _adam(update) + b"".join(_VIEW.pack(*view) for view in _views(cameras, update))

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
        staged_lens: Tensor | None = None,
    ) -> None:
        _kernel("splat_project", **_storage(gaussians))(
            -(-gaussians.rows // _ROWS),
            _ROWS,
            _params(gaussians, splats.device),
            gaussians.rows,
            poses.world_to_cam[view],
            poses.centers[view],
            _LENS.pack(*_lens(camera)),
            staged_lens,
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
        parameters: Tensor | None,
    ) -> None:
        self._parameters = parameters
        self._backend, self._cameras, self._poses = backend, cameras, poses
        self._sh_degree, self._pose_gradient = sh_degree, pose_gradient
        self._gaussians, self._tables = gaussians, (splats, grads)
        self.splats, self.grads = splats.unbind(), grads.unbind()
        self.rows = [None] * len(cameras)

    def pose_gradient(self) -> Poses:
        skip = self.grads[0].new_zeros(())
        nothing = Update(1, (0.0,) * 6, (0.0, 0.0), 0.0, 0.0, None, False, None, skip, skip)
        no_state = (_NO_FIELDS, _NO_FIELDS, None, None, None, _NO_FIELDS)
        grads = self._launch(no_state, nothing, FROZEN=1)
        assert grads is not None
        return grads

    def update(self, state: SplatState, update: Update) -> Poses | None:
        if self.splats[0].shape[0] != state.count:
            raise ValueError("the splats have changed since they were projected")
        if state.params.sh_rest.dtype != self._gaussians.sh_rest.dtype:
            raise ValueError("the projected splats are not those of this state")
        extra = self._parameter_gradients(update)
        arguments = (
            _fields(state.exp_avg),
            _fields(state.exp_avg_sq),
            state.exp_avg_scale,
            state.skipped_steps,
            None if update.stat_scales is None else state.stats,
            _fields(extra),
        )
        return self._launch(
            arguments,
            update,
            LAZY=int(state.lazy),
            HALF_MOMENTS=int(state.exp_avg.sh_rest.dtype == torch.bfloat16),
            VISIBLE_ONLY=int(self._backend.visible_only),
            EXTRA_GRADS=int(bool(self._backend.parameter_losses)),
        )

    def _parameter_gradients(self, update: Update) -> Sequence[Tensor | None]:
        """Of the losses on the parameters, for each field; None where they have none."""
        if not self._backend.parameter_losses:
            return [None] * len(self._gaussians)
        penalty, grads = parameter_gradients(self._backend.parameter_losses, self._gaussians)
        update.regularizers.add_(penalty)
        return grads

    def _launch(
        self, state: Sequence[bytes | Tensor | None], update: Update, **defines: int
    ) -> Poses | None:
        """`state` is the kernel's arguments from `exp_avg` to `extra`."""
        params, views, device = self._gaussians, len(self._cameras), self._gaussians.means.device
        if self._parameters is None:
            rows = [_view_row(view, device) for view in _views(self._cameras, update)]
            table = rows[0] if views == 1 else torch.stack(rows)
        else:
            table = _staged_view(self._parameters, 0)
        d_poses = params.means.new_zeros(views * (16 + 3)) if self._pose_gradient else None
        _kernel("splat_update", **_storage(params), **defines)(
            -(-params.rows // _ROWS),
            _ROWS,
            _params(params, device),
            *state,
            params.rows,
            _adam(update),
            self._parameters,
            views,
            table,
            *self._poses,
            *self._tables,
            self._sh_degree,
            self._backend.antialiased,
            update.absgrad,
            update.noise,
            update.skip,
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


def _storage(gaussians: Gaussians) -> dict[str, int]:
    is_compact = gaussians.sh_rest.dtype == compact.SH_DTYPE
    return {"SH_DEGREE": gaussians.sh_degree, "COMPACT": int(is_compact)}


def _fields(tensors: Sequence[Tensor | None]) -> bytes:
    return _FIELDS.pack(*[0 if tensor is None else tensor.data_ptr() for tensor in tensors])


def _params(gaussians: Gaussians, device: torch.device) -> bytes:
    """A launch checks its tensors, but cannot see inside a struct."""
    usable = gaussians.means.dtype == torch.float32 and gaussians.means.device == device
    usable &= gaussians.sh_rest.dtype in (torch.float32, compact.SH_DTYPE)
    if not usable or not all(map(Tensor.is_contiguous, gaussians)):
        raise ValueError(f"the fused step needs contiguous float32 splats on {device}")
    return _fields(gaussians)


def _lens(camera: Camera) -> tuple[float, ...]:
    return camera.fx, camera.fy, camera.cx, camera.cy, camera.width, camera.height


def _views(cameras: Sequence[Camera], update: Update) -> list[tuple[float, ...]]:
    scales = update.stat_scales or [(0.0, 0.0)] * len(cameras)
    return [(*_lens(camera), *scale) for camera, scale in zip(cameras, scales, strict=True)]


def _staged_view(parameters: Tensor, view: int) -> Tensor:
    """The step parameters from that view on."""
    return parameters[(_ADAM.size + _VIEW.size * view) // parameters.element_size() :]


@lru_cache(maxsize=1 << 14)  # an upload each step would wait for the GPU
def _view_row(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)


def _adam(update: Update) -> bytes:
    beta1, beta2 = update.betas
    rates = (rate / (1 - beta1**update.number) for rate in update.learning_rates)
    per_root_correction = 1 / math.sqrt(1 - beta2**update.number)
    per_size = update.means_per_size / (1 - beta1**update.number)
    return _ADAM.pack(
        *rates,
        per_size,
        1 - beta1,
        1 - beta2,
        per_root_correction,
        ADAM_EPS,
        update.number,
        update.opacity_regularizer,
        update.scale_regularizer,
    )
