"""What the two ways of placing samples along rays have in common."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from splatlab.nerf.field import RadianceField


class Marched(NamedTuple):
    rgb: Tensor  # [R, 3], premultiplied: without a background
    opacity: Tensor  # [R]
    depth: Tensor | None  # [R] along the ray, premultiplied; only if asked for
    samples: int  # of the radiance field
    probes: int  # samples of density alone, which placed those
    ray_ids: Tensor | None  # [samples]; None if every ray has as many
    losses: dict[str, Tensor]  # the marcher's own weighted terms, in training

    def samples_by_ray(self) -> Tensor:
        rays = len(self.opacity)
        if self.ray_ids is None:
            return torch.full((rays,), self.samples // rays, device=self.opacity.device)
        return torch.bincount(self.ray_ids, minlength=rays)


class Marcher(nn.Module, ABC):
    """Rays are `[R, 3]` in the box's coordinates, with directions of length 1."""

    loss_names: tuple[str, ...] = ()
    first_samples_per_ray: int  # before anything is learnt

    @abstractmethod
    def forward(
        self,
        field: RadianceField,
        origins: Tensor,
        directions: Tensor,
        step: int | None,  # None renders for evaluation: nothing is random, and nothing changes
        with_depth: bool,
    ) -> Marched: ...
