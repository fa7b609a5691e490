"""Matches a render's colours to its photo's, so that a score ignores exposure."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from splatlab.ops.bilagrid.library import BilagridError
from splatlab.ops.kernel import Kernel, sm_count

_CPU_CHUNK_PIXELS, _GPU_CHUNK_PIXELS = 1 << 13, 1 << 18  # to stay in cache; to launch seldom
# Directions that the image varies along less than this, squared and relative, are left alone.
_RANK_TOLERANCE = 1e-12

_THREADS = 256
_WARP = Kernel("color_fit.cu", "color_warp")
_NORMAL_EQUATIONS = Kernel("color_fit.cu", "color_normal_equations")


@torch.no_grad()
def color_correct(img: Tensor, ref: Tensor, num_iters: int = 5, eps: float = 0.5 / 255) -> Tensor:
    """`img` `[..., C]` warped towards `ref` `[..., C]`, both in [0, 1]. It has no gradient.

    Each round fits every channel of `ref` as a quadratic in the current colours, by least squares,
    and clips the result. A channel's fit leaves out the pixels within `eps` of 0 or 1 in `img`,
    in `ref` or in the current estimate. What the rest do not determine stays as it is.
    """
    if img.dim() == 0 or img.shape[-1:] != ref.shape[-1:] or img.numel() != ref.numel():
        raise BilagridError(f"The image {list(img.shape)} and reference {list(ref.shape)} differ.")
    channels = img.shape[-1]
    fused = img.is_cuda and channels == 3 and img.dtype == ref.dtype == torch.float32
    return ColorWarp.fitted(lambda: [(img, ref)], img.device, fused, num_iters, eps, channels)(img)


@dataclass(frozen=True)
class ColorWarp:
    """The map that `color_correct` applies. It can be fitted to an image that comes in parts."""

    rounds: Tensor  # [R, C, K] float64: what each round adds to a colour, by monomial
    fused: bool  # in CUDA, which takes float32 RGB

    @classmethod
    def fitted(
        cls,
        parts: Callable[[], Iterable[tuple[Tensor, Tensor]]],  # of image and reference, `[..., C]`
        device: torch.device,
        fused: bool,
        num_iters: int = 5,
        eps: float = 0.0,
        channels: int = 3,
    ) -> Self:
        """Goes over the parts once a round. Pixels that are NaN in the reference are left out."""
        count = (channels + 1) * (channels + 2) // 2
        rounds = torch.empty(num_iters, channels, count, dtype=torch.float64, device=device)
        for done in range(num_iters):
            equations = rounds.new_zeros(channels, count, count + 1)
            for image, reference in parts():
                colors, targets = image.reshape(-1, channels), reference.reshape(-1, channels)
                cls(rounds[:done], fused)._add_normal_equations(colors, targets, eps, equations)
            gram, moments = equations.cpu().split(count, -1)
            # Fitting the change, with the least norm, gives a flat or clipped image an answer too.
            inverse = torch.linalg.pinv(gram, rtol=_RANK_TOLERANCE, hermitian=True)
            rounds[done] = (inverse @ moments)[..., 0]
        return cls(rounds, fused)

    def __call__(self, image: Tensor) -> Tensor:
        """`[..., C]` to `[..., C]`."""
        colors = image.reshape(-1, image.shape[-1]).contiguous()
        warped, pixels = torch.empty_like(colors), len(colors)
        if self.fused:
            blocks = -(-pixels // _THREADS)
            _WARP(blocks, _THREADS, colors, pixels, self.rounds, len(self.rounds), warped)
        else:
            for chunk, into in zip(_chunks(colors), _chunks(warped), strict=True):
                into.copy_(self._warped(chunk))
        return warped.view(image.shape)

    def _warped(self, colors: Tensor) -> Tensor:
        """`[C, n]` to `[C, n]`."""
        for change in self.rounds:
            colors = (change @ _monomials(colors)).add_(colors).to(colors.dtype).clamp_(0, 1)
        return colors

    def _add_normal_equations(
        self, colors: Tensor, targets: Tensor, eps: float, equations: Tensor
    ) -> None:
        """Of the next round, for `[n, C]`. CUDA fills only the lower triangle, as `pinv` reads."""
        if self.fused:
            pixels = len(colors)
            blocks = (min(-(-pixels // _THREADS), sm_count(colors.device)), 3)
            images = (colors.contiguous(), targets.contiguous(), pixels)
            warps = (self.rounds, len(self.rounds))
            _NORMAL_EQUATIONS(blocks, _THREADS, *images, *warps, eps, 1 - eps, equations)
            return
        for original, target in zip(_chunks(colors), _chunks(targets), strict=True):
            current = self._warped(original)
            versions = torch.stack([original, target, current])
            usable = (versions.amin(0) >= eps) & (versions.amax(0) <= 1 - eps)
            terms = _monomials(current)
            errors = (target - terms[-1 - len(current) : -1]).where(usable, 0)
            equations[..., :-1] += (usable.double()[:, None] * terms) @ terms.T
            equations[..., -1] += errors @ terms.T


def _chunks(colors: Tensor) -> tuple[Tensor, ...]:
    """`[n, C]` as views `[C, m]`, so that memory does not grow with the image."""
    return colors.T.split(_CPU_CHUNK_PIXELS if colors.is_cpu else _GPU_CHUNK_PIXELS, dim=1)


def _monomials(colors: Tensor) -> Tensor:
    """float64 `[K, n]` for `[C, n]`: the products of two channels, the channels, and 1."""
    linear = colors.contiguous().nan_to_num(0, 0, 0).double()
    products = [linear[channel] * linear[channel:] for channel in range(len(linear))]
    return torch.cat([*products, linear, torch.ones_like(linear[:1])])
