"""The two ends of a step: projecting splats, and updating them from their screen gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from splatlab.geometry.camera import Camera, Poses
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.state import SplatState

ADAM_EPS = 1e-15

ParameterLoss = Callable[[Gaussians], Tensor]


def parameter_penalty(losses: Sequence[ParameterLoss], leaves: Gaussians) -> Tensor:
    """The losses' sum, with its graph. Their own parameters get their gradient here."""
    modules = [loss for loss in losses if isinstance(loss, nn.Module)]
    trained = [p for module in modules for p in module.parameters() if p.requires_grad]
    with torch.enable_grad():
        penalty = torch.stack([loss(leaves) for loss in losses]).sum()
        if trained:
            penalty.backward(inputs=trained, retain_graph=True)
    return penalty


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


class Projection(Protocol):
    """For each camera, screen splats `[M, 12]` and zeros to gather their gradients in."""

    @property
    def splats(self) -> Sequence[Tensor]: ...

    @property
    def grads(self) -> Sequence[Tensor]: ...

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
    def project(
        self,
        gaussians: Gaussians,
        cameras: Sequence[Camera],
        poses: Poses,  # these replace the cameras' own
        sh_degree: int,
        pose_gradient: bool,
    ) -> Projection: ...

    def screen_splats(
        self, gaussians: Gaussians, camera: Camera, poses: Poses, sh_degree: int
    ) -> Tensor:
        """Project for rendering alone, to `[M, 12]`."""
