"""The fused backend: one kernel projects, one differentiates and steps. Reference: `stock.py`."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from splatlab.geometry.camera import Camera, Poses
from splatlab.ops.kernel import Kernel, address_of
from splatlab.ops.screen import COLUMNS
from splatlab.splats import compact
from splatlab.splats.backend import (
    ADAM_EPS,
    Lag,
    ParameterLoss,
    Update,
    parameter_gradients,
)
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.state import SplatState

# These mirror csrc/splat_project.cu and csrc/splat_update.cu.
_ROWS, _CULL_THREADS = 64, 256
_POSE_COPIES = 16
_FIELDS, _ADAM = struct.Struct("6Q"), struct.Struct("11fI2f")
_LENS, _VIEW = struct.Struct("6f"), struct.Struct("8f")  # a view starts with its lens
_STATISTICS = struct.Struct("5Q")
_NO_FIELDS, _NO_STATISTICS = bytes(_FIELDS.size), bytes(_STATISTICS.size)

_Lens = tuple[bytes, Tensor | None]  # as given, and as staged


class Staging(NamedTuple):
    """What lets a CUDA graph replay a step."""

    # int32. It holds `step_parameters` when the kernels run, in place of the lenses and numbers.
    parameters: Tensor
    rows: int  # of each view's screen splats. A step whose view sees more must skip its update.


class _Tables(NamedTuple):
    """See `splat_update`."""

    masks: Tensor  # [B, words] int32
    ends: Tensor  # [B, words] int32
    capacity: int
    splats: Tensor  # [B, capacity, 12]
    grads: Tensor  # [B, capacity, 12]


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
        lag: Lag | None = None,
        staging: Staging | None = None,
    ) -> "FusedProjection":
        """Without `staging`, this waits to learn how many splats each view sees."""
        views, parameters = len(cameras), None if staging is None else staging.parameters
        if parameters is not None and parameters.nbytes != _ADAM.size + _VIEW.size * views:
            raise ValueError(f"these are not the step parameters of {views} views")
        lenses = [
            (_lens_bytes(camera), None if parameters is None else _staged_view(parameters, view))
            for view, camera in enumerate(cameras)
        ]
        masks, ends = self._cull(gaussians, poses, lenses)
        lengths = [staging.rows] * views if staging else ends[:, -1:].sum(1).tolist()
        capacity = max(lengths)
        tables = _Tables(
            masks, ends, capacity, *gaussians.means.new_empty(2, views, capacity, COLUMNS)
        )
        rows = [None if staging else ends.new_empty(length) for length in lengths]
        lagging = _lagging(lag)
        for view, lens in enumerate(lenses):
            seen, outputs = (masks[view], ends[view]), (tables.splats[view], tables.grads[view])
            rest = (*seen, capacity, *outputs, rows[view], *lagging, parameters)
            self._project(gaussians, poses, view, lens, sh_degree, *rest)
        given = (gaussians, cameras, poses, sh_degree, pose_gradient)
        return FusedProjection(self, *given, tables, lengths, rows, parameters)

    @staticmethod
    def step_parameters(cameras: Sequence[Camera], update: Update) -> bytes:
        """What the kernels read of `cameras` and of the numbers in `update`."""
        return _adam(update) + b"".join(_VIEW.pack(*view) for view in _views(cameras, update))

    def screen_splats(
        self, gaussians: Gaussians, camera: Camera, poses: Poses, sh_degree: int
    ) -> Tensor:
        splats = gaussians.means.new_empty(gaussians.rows, COLUMNS)
        outputs = (None, None, gaussians.rows, splats, None, None, *_lagging(None), None)
        self._project(gaussians, poses, 0, (_lens_bytes(camera), None), sh_degree, *outputs)
        return splats

    def _cull(
        self, gaussians: Gaussians, poses: Poses, lenses: Sequence[_Lens]
    ) -> tuple[Tensor, Tensor]:
        """The masks and ends of `_Tables`."""
        count, means = gaussians.rows, gaussians.means
        masks, ends = means.new_empty(2, len(lenses), -(-count // 32), dtype=torch.int32)
        cull = _kernel("splat_project.cu", "splat_cull", **_storage(gaussians))
        for view, lens in enumerate(lenses):
            inputs = (_params(gaussians, means.device), count, poses.world_to_cam[view], *lens)
            outputs = (masks[view], ends[view])
            cull(-(-count // _CULL_THREADS), _CULL_THREADS, *inputs, self.antialiased, *outputs)
            ends[view].cumsum_(0)
        return masks, ends

    def _project(
        self,
        gaussians: Gaussians,
        poses: Poses,
        view: int,
        lens: _Lens,
        sh_degree: int,
        *outputs: object,  # the kernel's arguments from `masks` on
    ) -> None:
        _kernel("splat_project.cu", "splat_project", **_storage(gaussians))(
            -(-gaussians.rows // _ROWS),
            _ROWS,
            _params(gaussians, gaussians.means.device),
            gaussians.rows,
            poses.world_to_cam[view],
            poses.centers[view],
            *lens,
            sh_degree,
            self.antialiased,
            *outputs,
        )


class FusedProjection:
    """Only the splats that a view sees have a row.

    If staged, unwritten rows follow, and `rows` holds None because no ids are kept.
    """

    def __init__(
        self,
        backend: FusedBackend,
        gaussians: Gaussians,
        cameras: Sequence[Camera],
        poses: Poses,
        sh_degree: int,
        pose_gradient: bool,
        tables: _Tables,
        lengths: Sequence[int],  # of each view's tensors
        rows: Sequence[Tensor | None],
        parameters: Tensor | None,
    ) -> None:
        self._parameters = parameters
        self._backend, self._cameras, self._poses = backend, cameras, poses
        self._sh_degree, self._pose_gradient = sh_degree, pose_gradient
        self._gaussians, self._tables, self._lengths = gaussians, tables, lengths
        self.splats, self.grads = self._by_view(tables.splats), self._by_view(tables.grads)
        self.rows = rows

    @property
    def weighed(self) -> list[Tensor]:
        return self._by_view(self._weighed)

    @property
    def ends(self) -> Tensor:
        """`[B, words]` int32, of which the last column counts the splats that each view sees."""
        return self._tables.ends

    def pose_gradient(self) -> Poses:
        skip = self.grads[0].new_zeros(())
        nothing = Update(1, (0.0,) * 6, (0.0, 0.0), 0.0, 0.0, None, False, None, skip, skip)
        no_state = (_NO_FIELDS, _NO_FIELDS, None, None, False, _NO_STATISTICS, _NO_FIELDS)
        grads = self._launch(no_state, nothing, None, FROZEN=1)
        assert grads is not None
        return grads

    def update(self, state: SplatState, update: Update) -> Poses | None:
        if self._gaussians.rows != state.count:
            raise ValueError("the splats have changed since they were projected")
        if state.params.sh_rest.dtype != self._gaussians.sh_rest.dtype:
            raise ValueError("the projected splats are not those of this state")
        extra = self._parameter_gradients(update)
        arguments = (
            _fields(state.exp_avg),
            _fields(state.exp_avg_sq),
            state.exp_avg_scale,
            state.skipped_steps,
            update.waits_whole,
            _NO_STATISTICS if update.stat_scales is None else _statistics(state),
            _fields(extra),
        )
        weighs = update.stat_scales is not None and {"weight", "error"} & state.statistics.keys()
        return self._launch(
            arguments,
            update,
            self._weighed if weighs else None,
            LAZY=int(state.lazy),
            HALF_MOMENTS=int(state.exp_avg.sh_rest.dtype == torch.bfloat16),
            VISIBLE_ONLY=int(self._backend.visible_only),
            EXTRA_GRADS=int(bool(self._backend.parameter_losses)),
        )

    @cached_property
    def _weighed(self) -> Tensor:
        return self._tables.grads.new_zeros(len(self._cameras), self._tables.capacity, 2)

    def _by_view(self, table: Tensor) -> list[Tensor]:
        return [table[view, :length] for view, length in enumerate(self._lengths)]

    def _parameter_gradients(self, update: Update) -> Sequence[Tensor | None]:
        """Of the losses on the parameters, for each field; None where they have none."""
        if not self._backend.parameter_losses:
            return [None] * len(self._gaussians)
        penalty, grads = parameter_gradients(self._backend.parameter_losses, self._gaussians)
        update.regularizers.add_(penalty)
        return grads

    def _launch(
        self,
        state: Sequence[object],  # the kernel's arguments from `exp_avg` to `extra`
        update: Update,
        weighed: Tensor | None,
        **defines: int,
    ) -> Poses | None:
        params, views, device = self._gaussians, len(self._cameras), self._gaussians.means.device
        if self._parameters is None:
            rows = [_view_row(view, device) for view in _views(self._cameras, update)]
            table = rows[0] if views == 1 else torch.stack(rows)
        else:
            table = _staged_view(self._parameters, 0)
        d_poses = params.means.new_zeros(_POSE_COPIES, 32 * views) if self._pose_gradient else None
        defines |= _storage(params)
        _kernel("splat_update.cu", "splat_update", **defines)(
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
            weighed,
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
        _kernel("splat_update.cu", "sum_pose_copies", **defines)(views, 32, d_poses)
        matrices, centers, _ = d_poses[0].split_with_sizes((16 * views, 3 * views, 13 * views))
        return Poses(matrices.view(views, 4, 4), centers.view(views, 3))


@cache
def _kernel(file: str, name: str, **defines: int) -> Kernel:
    return Kernel(file, name, **defines)


def _storage(gaussians: Gaussians) -> dict[str, int]:
    is_compact = gaussians.sh_rest.dtype == compact.SH_DTYPE
    return {"SH_DEGREE": gaussians.sh_degree, "COMPACT": int(is_compact)}


def _fields(tensors: Sequence[Tensor | None]) -> bytes:
    return _FIELDS.pack(*map(address_of, tensors))


def _lagging(lag: Lag | None) -> tuple[Tensor | None, bytes, bytes, bytes]:
    """The arguments of `splat_project` from `skipped_steps` to `adam`."""
    if lag is None:
        return None, _NO_FIELDS, _NO_FIELDS, bytes(_ADAM.size)
    state, update = lag
    return state.skipped_steps, _fields(state.exp_avg), _fields(state.exp_avg_sq), _adam(update)


def _statistics(state: SplatState) -> bytes:
    others = map(state.added_statistics.get, ("gradient", "weight", "error", "radius"))
    return _STATISTICS.pack(*map(address_of, (state.stats, *others)))


def _params(gaussians: Gaussians, device: torch.device) -> bytes:
    """A launch checks its tensors, but cannot see inside a struct."""
    usable = gaussians.means.dtype == torch.float32 and gaussians.means.device == device
    usable &= gaussians.sh_rest.dtype in (torch.float32, compact.SH_DTYPE)
    if not usable or not all(map(Tensor.is_contiguous, gaussians)):
        raise ValueError(f"the fused step needs contiguous float32 splats on {device}")
    return _fields(gaussians)


def _lens(camera: Camera) -> tuple[float, ...]:
    return camera.fx, camera.fy, camera.cx, camera.cy, camera.width, camera.height


def _lens_bytes(camera: Camera) -> bytes:
    return _LENS.pack(*_lens(camera))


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
