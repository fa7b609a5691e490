"""Image losses that add up over a view's tiles to the untiled loss and gradient."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from splatlab.geometry.camera import Box
from splatlab.ops import photometric
from splatlab.ops.photometric import Photo
from splatlab.ops.screen import Rendering


class Target(NamedTuple):
    """What a tile's rendering is compared with. Images include the tile's halo."""

    photo: Photo
    depth: Tensor | None  # [H, W]; 0 is unknown
    own: Box  # the tile's own pixels, within these images
    # The weight of one item in the step's mean: 1 / (their count in the view × views).
    pixel_weight: float
    window_weight: float
    depth_weight: float


class ImageLoss(ABC):
    """Subclasses name their terms and write `pixel_terms` in torch.

    A term at one pixel may depend on pixels up to 5 away: the halo covers that much.
    """

    names: tuple[str, ...]
    needs_depth = False

    @abstractmethod
    def pixel_terms(self, rendering: Rendering, target: Target) -> Sequence[Tensor]:
        """For each name, every pixel's weighted share `[H, W]` of the step's loss."""

    def differentiate(self, rendering: Rendering, target: Target, totals: Tensor) -> Rendering:
        """Add the own pixels' terms to `totals [len(names)]`, and return the loss's gradient.

        The gradient is whole on the tile's own pixels and zero on its halo, so that each pixel's
        gradient arises in exactly one tile.
        """
        leaves = [layer.detach().requires_grad_() for layer in rendering if layer is not None]
        with torch.enable_grad():
            terms = torch.stack(list(self.pixel_terms(Rendering(*leaves), target)))
            grads = torch.autograd.grad(terms.sum(), leaves, materialize_grads=True)
        totals += terms.detach()[:, *target.own.slices].sum((1, 2))
        own_grads = [torch.zeros_like(g, memory_format=torch.contiguous_format) for g in grads]
        for own_grad, grad in zip(own_grads, grads, strict=True):
            own_grad[target.own.slices] = grad[target.own.slices]
        return Rendering(*own_grads)


class PhotometricLoss(ImageLoss):
    """(1 − w) L1 + w (1 − SSIM), over unmasked pixels and windows."""

    names = ("l1", "ssim")

    def __init__(self, ssim_weight: float, use_cuda: bool = False) -> None:
        self.ssim_weight = ssim_weight
        self.use_cuda = use_cuda

    def pixel_terms(self, rendering: Rendering, target: Target) -> Sequence[Tensor]:
        return photometric.pixel_terms(rendering, target.photo, *self._weights(target))

    def differentiate(self, rendering: Rendering, target: Target, totals: Tensor) -> Rendering:
        if not self.use_cuda:
            return super().differentiate(rendering, target, totals)
        weights = self._weights(target)
        return photometric.differentiate(rendering, target.photo, target.own, *weights, totals)

    def _weights(self, target: Target) -> tuple[float, float]:
        return (1 - self.ssim_weight) * target.pixel_weight, self.ssim_weight * target.window_weight


class DepthLoss(ImageLoss):
    """L1 between inverse depths, where the photo's depth is known."""

    names = ("depth",)
    needs_depth = True

    def __init__(self, weight: float) -> None:
        self.weight = weight

    def pixel_terms(self, rendering: Rendering, target: Target) -> Sequence[Tensor]:
        assert rendering.depth is not None
        if target.depth is None:
            return [0 * rendering.depth]
        known = target.depth > 0
        if target.photo.mask is not None:
            known &= target.photo.mask
        rendered = rendering.alpha / rendering.depth.clamp_min(1e-6)
        wanted = torch.where(known, target.depth, 1).to(rendered.dtype).reciprocal()
        error = F.l1_loss(rendered, wanted, reduction="none")
        return [torch.where(known, error, 0) * (self.weight * target.depth_weight)]
