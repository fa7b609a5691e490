"""The two ends of a step: projecting splats, and updating them from their screen gradients."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from splatlab.geometry.camera import Camera, Poses
from splatlab.losses import learnt_parameters
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.state import SplatState

ADAM_EPS = 1e-15

ParameterLoss = Callable[[Gaussians], Tensor]


class _WidenedIfRead(Gaussians):
    """A gradient underflows in float16, but only a loss that reads the SH should pay for a copy."""

    @cached_property
    def sh_rest(self) -> Tensor:
        return super().sh_rest.to(self.sh_dc.dtype).requires_grad_()

    def __iter__(self) -> Iterator[Tensor]:
        return (getattr(self, field) for field in self._fields)

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]


def parameter_gradients(
    losses: Sequence[ParameterLoss], gaussians: Gaussians
) -> tuple[Tensor, list[Tensor | None]]:
    """The losses' sum, and its finite gradient in each field that they read.

    Their own parameters get their gradient here.
    """
    trained = [p for loss in losses for p in learnt_parameters(loss).values()]
    leaves = gaussians.map(lambda value: value.detach().requires_grad_())
    shown = _WidenedIfRead(*leaves[:-1], gaussians.sh_rest.detach())
    with torch.enable_grad():
        penalty = torch.stack([loss(shown) for loss in losses]).sum()
    if trained:
        penalty.backward(inputs=trained, retain_graph=True)
    inputs = (*leaves[:-1], vars(shown).get("sh_rest", leaves.sh_rest))
    grads = torch.autograd.grad(penalty, inputs, allow_unused=True)
    return penalty.detach(), [g if g is None else g.nan_to_num(0, 0, 0).contiguous() for g in grads]


@dataclass(frozen=True)
class Update:
    """How one step changes the splats, once their screen gradients are known."""

    number: int  # counts from 1, for Adam's bias correction
    learning_rates: tuple[float, ...]  # in the order of `Gaussians`
    betas: tuple[float, float]
    opacity_regularizer: float
    scale_regularizer: float
    # For each view, what turns a gradient per pixel into the statistics' units; None keeps none.
    stat_scales: Sequence[tuple[float, float]] | None
    absgrad: bool
    noise: Tensor | None  # [N, 3], scaled: shaped by each splat's covariance, it moves faint ones
    skip: Tensor  # float32 scalar on the device; 1 leaves the state as it is
    regularizers: Tensor  # [1], to which their value is added
    means_per_size: float = 0.0  # adds this much of a splat's mean scale to its position's rate
    # Whether a lazy state's unseen splats wait as a whole. If anything acts on them, only their
    # higher SH can.
    waits_whole: bool = False


def mean_scales(gaussians: Gaussians) -> Tensor:
    """`[N]`, for `Update.means_per_size`. Zero where not finite."""
    return gaussians.log_scales.exp().mean(1).nan_to_num_(0, 0, 0)


class Lag(NamedTuple):
    """A lazy state whose unseen splats wait as a whole, and the update that will make that up."""

    state: SplatState
    update: Update


class Projection(Protocol):
    """For each camera, screen splats `[M, 12]` and zeros to gather their gradients in."""

    @property
    def splats(self) -> Sequence[Tensor]: ...

    @property
    def grads(self) -> Sequence[Tensor]: ...

    @property
    def weighed(self) -> Sequence[Tensor]:
        """For each camera, zeros `[M, 2]` to gather the statistics `weight` and `error` in."""

    @property
    def rows(self) -> Sequence[Tensor | None]:
        """For each camera, the splats `[M]` that its screen splats show. None means all."""

    def pose_gradient(self) -> Poses:
        """Differentiate the projection in the poses alone."""

    def update(self, state: SplatState, update: Update) -> Poses | None:
        """Differentiate the projection and step. Returns the poses' gradient, if asked for.

        Nothing changes before the last allocation, so that running out of memory loses nothing.
        """


class Backend(Protocol):
    @property
    def parameter_losses(self) -> Sequence[ParameterLoss]: ...

    def project(
        self,
        gaussians: Gaussians,
        cameras: Sequence[Camera],
        poses: Poses,  # these replace the cameras' own
        sh_degree: int,
        pose_gradient: bool,
        lag: Lag | None = None,  # seen splats then appear as they are once they have caught up
    ) -> Projection: ...

    def screen_splats(
        self, gaussians: Gaussians, camera: Camera, poses: Poses, sh_degree: int
    ) -> Tensor:
        """Project for rendering alone, to `[M, 12]`."""
