"""Image losses that add up over a view's tiles to the untiled loss and gradient."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from splatlab.errors import require
from splatlab.geometry.camera import Box, Camera
from splatlab.ops import photometric
from splatlab.ops.photometric import Photo
from splatlab.ops.screen import Rendering
from splatlab.ops.ssim import RADIUS


class Target(NamedTuple):
    """What a tile's rendering is compared with. Images include the tile's halo."""

    photo: Photo
    depth: Tensor | None  # [H, W]; 0 is unknown
    own: Box  # the tile's own pixels, within these images
    # The weight of one item in the step's mean: 1 / (their count in the view × views).
    pixel_weight: float
    window_weight: float
    depth_weight: float
    step: int = 0
    photo_id: int = 0  # among the scene's photos
    camera: Camera | None = None  # sees exactly these images, from the pose that the scene gives
    is_tile: bool = False  # whether the view has other tiles

    def images(self, rendering: Rendering) -> tuple[Tensor, Tensor]:
        """The rendering and the photo over the step's background, each `[H, W, 3]` in 0..1."""
        return photometric.composite(rendering, self.photo)


class ImageLoss(ABC):
    """Subclasses name their terms and write `pixel_terms` in torch.

    Its `nn.Parameter`s are trained, at its `lr`, and saved. Layers need it to be an `nn.Module`.
    """

    names: tuple[str, ...]
    needs_depth = False
    reach = RADIUS  # how many pixels away a term may look; the tiles' halo follows
    replaces: tuple[str, ...] = ()  # of the built-in terms "l1" and "ssim"
    _is_reach_checked = False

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
            terms = self._checked_terms(Rendering(*leaves), target)
            if target.is_tile and not self._is_reach_checked:
                self._check_reach(terms, leaves)
            if trained := list(learnt_parameters(self).values()):
                # The halo's terms belong to other tiles.
                terms[:, *target.own.slices].sum().backward(inputs=trained, retain_graph=True)
            grads = torch.autograd.grad(terms.sum(), leaves, materialize_grads=True)
        totals += terms.detach()[:, *target.own.slices].sum((1, 2))
        own_grads = [torch.zeros_like(g, memory_format=torch.contiguous_format) for g in grads]
        for own_grad, grad in zip(own_grads, grads, strict=True):
            own_grad[target.own.slices] = grad[target.own.slices]
        return Rendering(*own_grads)

    def _checked_terms(self, rendering: Rendering, target: Target) -> Tensor:
        terms = self.pixel_terms(rendering, target)
        is_sequence = not isinstance(terms, Tensor) or terms.dim() == 3
        shapes = [getattr(term, "shape", None) for term in terms] if is_sequence else None
        require(
            shapes == [rendering.alpha.shape] * len(self.names),
            f"{type(self).__name__}.pixel_terms must return a list with a tensor [H, W] for each "
            f"of its names {self.names}: every pixel's share of the loss, and not their sum.",
        )
        return torch.stack(list(terms))

    def _check_reach(self, terms: Tensor, leaves: Sequence[Tensor]) -> None:
        """A term that looks beyond the halo would silently make the result depend on the grid."""
        y, x = terms.shape[1] // 2, terms.shape[2] // 2
        grads = torch.autograd.grad(
            terms[:, y, x].sum(), leaves, retain_graph=True, materialize_grads=True
        )
        sizes = sum(grad.abs().reshape(*terms.shape[1:], -1).sum(-1) for grad in grads)
        assert isinstance(sizes, Tensor)
        used = (sizes > 1e-4 * sizes.max()).nonzero()  # a convolution by FFT leaves noise all over
        if len(used):
            found = int((used - used.new_tensor([y, x])).abs().max())
            require(
                found <= self.reach,
                f"{type(self).__name__} looks at least {found} pixels away, and its `reach` is "
                f"{self.reach}. Raise that attribute, so that tiles add up to the untiled loss.",
            )
            self._is_reach_checked = True


def learnt_parameters(loss: object) -> dict[str, nn.Parameter]:
    """Those of a loss that is an `nn.Module`, or else those among its attributes."""
    attributes = getattr(loss, "__dict__", {}).items()
    found = loss.named_parameters() if isinstance(loss, nn.Module) else attributes
    return {name: p for name, p in found if isinstance(p, nn.Parameter) and p.requires_grad}


class PhotometricLoss(ImageLoss):
    """(1 − w) L1 + w (1 − SSIM), over unmasked pixels and windows."""

    names = ("l1", "ssim")
    _is_reach_checked = True

    def __init__(
        self, ssim_weight: float, use_cuda: bool = False, without: Collection[str] = ()
    ) -> None:
        require(set(without) <= set(self.names), f"A loss can replace only {self.names}.")
        self.l1_weight = 0.0 if "l1" in without else 1 - ssim_weight
        self.ssim_weight = 0.0 if "ssim" in without else ssim_weight
        self.use_cuda = use_cuda

    def pixel_terms(self, rendering: Rendering, target: Target) -> Sequence[Tensor]:
        return photometric.pixel_terms(rendering, target.photo, *self._weights(target))

    def differentiate(self, rendering: Rendering, target: Target, totals: Tensor) -> Rendering:
        if not self.use_cuda:
            return super().differentiate(rendering, target, totals)
        weights = self.channel_weights(target.pixel_weight, target.window_weight)
        return photometric.differentiate(rendering, target.photo, target.own, weights, totals)

    def channel_weights(self, pixel_weight: float, window_weight: float) -> tuple[float, float]:
        """As the kernels take them."""
        return self.l1_weight * pixel_weight / 3, self.ssim_weight * window_weight / 3

    def _weights(self, target: Target) -> tuple[float, float]:
        return self.l1_weight * target.pixel_weight, self.ssim_weight * target.window_weight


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
