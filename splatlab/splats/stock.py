"""The stock backend: gsplat's projection and SH (torch's on a CPU), autograd and torch's Adam."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.optim.adam import adam

from splatlab.errors import require
from splatlab.geometry import sh
from splatlab.geometry.camera import Camera, Poses
from splatlab.geometry.rotations import quat_to_matrix
from splatlab.ops import projection, screen
from splatlab.ops.projection import Footprints
from splatlab.ops.view_directions import PoseGradient, view_directions
from splatlab.splats import gsplat_ops
from splatlab.splats.backend import (
    ADAM_EPS,
    Lag,
    ParameterLoss,
    Update,
    mean_scales,
    parameter_gradients,
)
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.lazy_adam import caught_up, step_in_torch
from splatlab.splats.state import SplatState


@dataclass(frozen=True)
class StockBackend:
    antialiased: bool = False
    packed: bool = True
    pose_variant: PoseGradient = PoseGradient.broadcast
    parameter_losses: Sequence[ParameterLoss] = ()

    def project(
        self,
        gaussians: Gaussians,
        cameras: Sequence[Camera],
        poses: Poses,
        sh_degree: int,
        pose_gradient: bool,
        lag: Lag | None = None,
    ) -> "StockProjection":
        gaussians = caught_up(*lag) if lag else gaussians
        leaves = gaussians.widened().map(lambda value: value.detach().requires_grad_())
        poses = Poses(*(value.detach().requires_grad_(pose_gradient) for value in poses))
        with torch.enable_grad():
            ids, outputs = self._project(leaves, cameras, poses, sh_degree)
        return StockProjection(leaves, poses, sh_degree, ids, outputs, self.parameter_losses)

    @torch.no_grad()
    def screen_splats(
        self, gaussians: Gaussians, camera: Camera, poses: Poses, sh_degree: int
    ) -> Tensor:
        return self._project(gaussians, [camera], poses, sh_degree)[1][0]

    def _project(
        self, gaussians: Gaussians, cameras: Sequence[Camera], poses: Poses, sh_degree: int
    ) -> tuple[list[Tensor | None], list[Tensor]]:
        project = gsplat_ops.project if gaussians.means.is_cuda else projection.project
        scales, opacities = gaussians.log_scales.exp(), gaussians.logit_opacities.sigmoid()
        shapes = (gaussians.means, gaussians.quats, scales, opacities)
        # One call a camera, since photos may differ in size.
        views = [
            project(*shapes, world_to_cam, camera, self.antialiased, self.packed)
            for camera, world_to_cam in zip(cameras, poses.world_to_cam, strict=True)
        ]
        colors = self._shade(gaussians, views, poses.centers, sh_degree)
        outputs = [
            torch.cat([v.means, v.conics, v.opacities[:, None], rgb, v.depths[:, None], v.radii], 1)
            for v, rgb in zip(views, colors, strict=True)
        ]
        return [view.ids for view in views], outputs

    def _shade(
        self, gaussians: Gaussians, views: list[Footprints], centers: Tensor, degree: int
    ) -> Sequence[Tensor]:
        evaluate = gsplat_ops.spherical_harmonics if centers.is_cuda else sh.evaluate
        active = gaussians.sh_rest[:, : sh.basis_count(degree) - 1]
        coefficients = torch.cat([gaussians.sh_dc, active], 1)

        def shade(points: Tensor, eyes: Tensor, camera_ids: Tensor, bases: Tensor) -> Tensor:
            directions = view_directions(points, eyes, camera_ids, self.pose_variant)
            return (evaluate(degree, directions, bases) + 0.5).clamp_min(0)

        if not self.packed:
            first = centers.new_zeros(gaussians.rows, dtype=torch.int64)
            return [shade(gaussians.means, eye, first, coefficients) for eye in centers.split(1)]
        seen = [view.ids for view in views if view.ids is not None]
        ids = torch.cat(seen)
        camera_ids = torch.cat([torch.full_like(rows, i) for i, rows in enumerate(seen)])
        points = gaussians.means.index_select(0, ids)
        colors = shade(points, centers, camera_ids, coefficients.index_select(0, ids))
        return colors.split([len(rows) for rows in seen]) if len(seen) > 1 else [colors]


class StockProjection:
    def __init__(
        self,
        leaves: Gaussians,
        poses: Poses,
        sh_degree: int,
        ids: list[Tensor | None],
        outputs: list[Tensor],
        parameter_losses: Sequence[ParameterLoss],
    ) -> None:
        self._leaves, self._poses, self.rows, self._outputs = leaves, poses, ids, outputs
        self._parameter_losses = parameter_losses
        self._bases = sh.basis_count(sh_degree) - 1  # of sh_rest, that have a gradient
        self._loss_reads_sh = False
        self.splats = [output.detach() for output in outputs]
        self.grads = [torch.zeros_like(splats) for splats in self.splats]

    @cached_property
    def weighed(self) -> list[Tensor]:
        return [splats.new_zeros(len(splats), 2) for splats in self.splats]

    def pose_gradient(self) -> Poses:
        grads = torch.autograd.grad(self._outputs, self._poses, self.grads, materialize_grads=True)
        return Poses(*grads)

    def update(self, state: SplatState, update: Update) -> Poses | None:
        for screen_grads in self.grads:
            _zero_non_finite(screen_grads)
        grads, pose_grads = self._differentiate(update)
        statistics = self._statistics(state, update)
        if state.compact or state.lazy:
            self._step_in_torch(state, grads, update)
        else:
            _step(state, grads, update)
        del grads  # what follows needs far less memory than this frees
        applies = 1 - update.skip
        for name, total, share in statistics:
            _combine(name, total, share.mul_(applies))
        if update.noise is not None:
            state.params.means.addcmul_(position_noise(state.params, update.noise), applies)
        return pose_grads

    def _step_in_torch(self, state: SplatState, grads: Gaussians, update: Update) -> None:
        require(  # this allocates while it changes the state, so it could not be redone
            not grads.means.is_cuda,
            "On a GPU, model.compact and model.lazy need kernels.step=fused.",
        )
        if update.skip:
            return
        seen = torch.full_like(grads.logit_opacities, self._loss_reads_sh, dtype=torch.bool)
        for ids, splats in zip(self.rows, self.splats, strict=True):
            in_view = splats[:, screen.RADII.start] > 0
            seen[in_view if ids is None else ids[in_view]] = True
        bases = grads.sh_rest.shape[1] if self._loss_reads_sh else self._bases
        step_in_torch(state, grads, seen, bases, update)

    def _differentiate(self, update: Update) -> tuple[Gaussians, Poses | None]:
        leaves, with_poses = self._leaves, self._poses.centers.requires_grad
        extra: Sequence[Tensor | None] = [None] * len(leaves)
        if self._parameter_losses:
            total, extra = parameter_gradients(self._parameter_losses, leaves)
            update.regularizers.add_(total)
        self._loss_reads_sh = extra[-1] is not None
        penalties = []
        with torch.enable_grad():
            if update.opacity_regularizer and leaves.rows:
                opacity = leaves.logit_opacities.sigmoid().mean()
                penalties.append(update.opacity_regularizer * opacity)
            if update.scale_regularizer and leaves.rows:
                penalties.append(update.scale_regularizer * leaves.log_scales.exp().mean())
        for penalty in penalties:
            update.regularizers.add_(penalty.detach())
        grads = torch.autograd.grad(
            [*self._outputs, *penalties],
            [*leaves, *self._poses] if with_poses else leaves,
            [*self.grads, *map(torch.ones_like, penalties)],
            materialize_grads=True,
        )
        splat_grads = Gaussians(*grads[: len(leaves)]).map(Tensor.contiguous)
        for grad, more in zip(splat_grads, extra, strict=True):
            if more is not None:
                grad.add_(more)
        # A degenerate covariance can overflow although its screen gradient was finite.
        for grad in splat_grads[:4]:
            _zero_non_finite(grad)
        return splat_grads, Poses(*grads[len(leaves) :]) if with_poses else None

    def _statistics(self, state: SplatState, update: Update) -> list[tuple[str, Tensor, Tensor]]:
        """Each of the state's by name, with the step's share `[N]` of it."""
        if update.stat_scales is None:
            return []
        held = ("absgrad" if update.absgrad else "gradient", "views")
        totals = dict(zip(held, state.stats.T, strict=True)) | state.added_statistics
        shares = [(name, total, total.new_zeros(len(total))) for name, total in totals.items()]
        for view, ids in enumerate(self.rows):
            for name, _, share in shares:
                values = self._statistic(name, view, update.stat_scales[view]).nan_to_num(0, 0, 0)
                if ids is not None:
                    values = torch.zeros_like(share).index_copy_(0, ids, values)
                _combine(name, share, values)
        return shares

    def _statistic(self, name: str, view: int, scales: tuple[float, float]) -> Tensor:
        if name in ("weight", "error"):
            return self.weighed[view][:, int(name == "error")]
        if name in ("radius", "views"):
            radii = self.splats[view][:, screen.RADII].amax(1)
            return radii if name == "radius" else radii.sign()
        x, y = self.grads[view][:, screen.ABS_MEAN if name == "absgrad" else screen.MEAN].unbind(1)
        return torch.hypot(x * scales[0], y * scales[1])


def position_noise(gaussians: Gaussians, noise: Tensor) -> Tensor:
    """MCMC's exploration `[N, 3]`: covariance × `noise [N, 3]`, for nearly transparent splats."""
    rotations = quat_to_matrix(gaussians.quats)
    local = (rotations * noise[:, :, None]).sum(1) * (2 * gaussians.log_scales).exp()
    gate = (100 * (0.005 - gaussians.logit_opacities.sigmoid())).sigmoid()
    return (rotations * local[:, None, :]).sum(2) * gate[:, None]


def _combine(statistic: str, total: Tensor, values: Tensor) -> None:
    (torch.maximum if statistic == "radius" else torch.add)(total, values, out=total)


def _zero_non_finite(values: Tensor) -> None:
    values.nan_to_num_(0, 0, 0)


def _step(state: SplatState, grads: Gaussians, update: Update) -> None:
    params, exp_avg, exp_avg_sq = state.params, state.exp_avg, state.exp_avg_sq
    rates, means = update.learning_rates, params.means
    if not update.means_per_size:
        _adam(zip(params, grads, exp_avg, exp_avg_sq, strict=True), rates, update)
        return
    # Adam takes one rate, so it steps zeros that are then scaled.
    sizes = mean_scales(params)[:, None]
    params = params._replace(means=torch.zeros_like(means))
    _adam(zip(params, grads, exp_avg, exp_avg_sq, strict=True), (1.0, *rates[1:]), update)
    means.addcmul_(params.means, sizes.mul_(update.means_per_size).add_(rates[0]))


def _adam(tensors: Iterable[Sequence[Tensor]], rates: Sequence[float], update: Update) -> None:
    """`tensors` has, for each field, the parameter, its gradient and its two moments."""
    steps = update.skip.new_full((len(rates),), update.number - 1, dtype=torch.float32)
    for group, step, lr in zip(tensors, steps, rates, strict=True):
        param, grad, exp_avg, exp_avg_sq = ([tensor] for tensor in group)
        if param[0].numel():
            adam(
                param,
                grad,
                exp_avg,
                exp_avg_sq,
                [],
                [step],
                fused=True,
                found_inf=update.skip,
                lr=lr,
                beta1=update.betas[0],
                beta2=update.betas[1],
                eps=ADAM_EPS,
                weight_decay=0.0,
                amsgrad=False,
                maximize=False,
            )
