"""PSNR and SSIM of a whole frame, gathered a tile at a time. They equal torchmetrics'."""

import math

import torch.nn.functional as F
from torch import Tensor

from splatlab.geometry.camera import Box
from splatlab.ops.ssim import RADIUS, ssim_map

_STRIP_PIXELS = 1 << 17  # SSIM takes some 250 bytes a pixel


class FrameScores:
    def __init__(self) -> None:
        self._pixels = 0
        self._squared_error = 0.0
        self._similarity = 0.0

    def add(
        self,
        rendered: Tensor,  # [H, W, 3] in 0..1
        photo: Tensor,  # [H, W, 3] in 0..1
        mask: Tensor | None = None,  # [H, W]; False is left out
        own: Box | None = None,  # the part to score; the rest is halo, 5 px or the frame's edge
    ) -> None:
        whole = Box(0, 0, photo.shape[1], photo.shape[0])
        own = own or whole
        rows = max(2 * RADIUS, _STRIP_PIXELS // own.width)
        for top in range(own.y0, own.y1, rows):
            strip = Box(own.x0, top, own.x1, min(top + rows, own.y1))
            context = strip.grown(RADIUS, within=whole)
            a, b = rendered[context.slices], photo[context.slices]
            inner = strip.relative_to(context).slices
            if mask is not None:
                # Black in both, or what the mask hides would reach the SSIM windows beside it.
                a, b = (image.where(mask[context.slices][..., None], 0) for image in (a, b))
            errors = (a - b)[inner].square().mean(-1)
            similarities = ssim_map(_mirrored(a), _mirrored(b))[inner]
            if mask is not None:
                errors, similarities = errors[mask[strip.slices]], similarities[mask[strip.slices]]
            self._pixels += errors.numel()
            self._squared_error += float(errors.double().sum())
            self._similarity += float(similarities.double().sum())

    @property
    def pixels(self) -> int:
        return self._pixels

    @property
    def psnr(self) -> float:
        """Capped at 100 dB, so that a perfect view leaves a mean finite."""
        return -10 * math.log10(max(self._squared_error / self._pixels, 1e-10))

    @property
    def ssim(self) -> float:
        return self._similarity / self._pixels


def _mirrored(image: Tensor) -> Tensor:
    return F.pad(image.permute(2, 0, 1), (RADIUS,) * 4, mode="reflect").permute(1, 2, 0)
