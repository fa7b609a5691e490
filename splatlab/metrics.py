"""A render beside its photo, and their PSNR and SSIM, which equal torchmetrics'.

Both come a tile at a time, so that a large frame is never on the GPU whole.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from splatlab.geometry.camera import Box
from splatlab.ops.kernel import Kernel
from splatlab.ops.ssim import RADIUS, _taps, ssim_map

_STRIP_PIXELS = 1 << 17  # SSIM in torch takes some 250 bytes a pixel
_BLOCK_SIDE = 16
_FRAME_SCORES = Kernel("frame_scores.cu", "frame_scores")


class FrameScores:
    """The sums stay on the images' device: `add` never waits for it, and reading a score does."""

    def __init__(self, fused: bool = False) -> None:
        self.fused = fused  # in CUDA, which takes float32
        self._sums: Tensor | None = None  # [3] float64: pixels, squared error, SSIM

    def add(
        self,
        rendered: Tensor,  # [H, W, 3] in 0..1
        photo: Tensor,  # [H, W, 3] in 0..1
        mask: Tensor | None = None,  # [H, W]; False is left out
        own: Box | None = None,  # the part to score; the rest is halo, 5 px or the frame's edge
    ) -> None:
        height, width = photo.shape[:2]
        if rendered.shape != photo.shape or (mask is not None and mask.shape != (height, width)):
            raise ValueError(f"the render and the mask must be {width}×{height}, as the photo is")
        own = own or Box(0, 0, width, height)
        if self._sums is None:
            self._sums = photo.new_zeros(3, dtype=torch.float64)
        if self.fused:
            blocks = (-(-own.width // _BLOCK_SIDE), -(-own.height // _BLOCK_SIDE))
            layers = [x if x is None else x.contiguous() for x in (rendered, photo, mask)]
            taps = _taps(torch.float32, photo.device)
            _FRAME_SCORES(blocks, _BLOCK_SIDE**2, *layers, taps, width, height, *own, self._sums)
            return
        rows = max(2 * RADIUS, _STRIP_PIXELS // own.width)
        for top in range(own.y0, own.y1, rows):
            strip = Box(own.x0, top, own.x1, min(top + rows, own.y1))
            self._sums += _strip_sums(rendered, photo, mask, strip)

    @property
    def pixels(self) -> int:
        return 0 if self._sums is None else int(self._sums[0])

    @property
    def psnr(self) -> float:
        """Capped at 100 dB, so that a perfect view leaves a mean finite."""
        return -10 * math.log10(max(self._mean(1), 1e-10))

    @property
    def ssim(self) -> float:
        return self._mean(2)

    def _mean(self, index: int) -> float:
        assert self._sums is not None
        sums = self._sums.tolist()
        return sums[index] / sums[0]


class RenderedTile(NamedTuple):
    """The images are `[H, W, 3]` in 0..1, over the evaluation background, on the model's device."""

    box: Box  # what the images show of the frame: `own` and a halo
    own: Box
    rendered: Tensor  # the plain model, as any viewer shows it
    photo: Tensor
    mask: Tensor | None  # [H, W]; False is left out
    # With what the model learnt of the camera: the vignetting, and for a training photo its own
    # colour corrections. Without any, it is `rendered` itself.
    corrected: Tensor

    @property
    def inner(self) -> Box:
        """`own`, in the pixels of the images."""
        return self.own.relative_to(self.box)


Layer = Callable[[RenderedTile], Tensor]  # an image [H, W, 3] of the tile


def plain(tile: RenderedTile) -> Tensor:
    return tile.rendered


def corrected(tile: RenderedTile) -> Tensor:
    return tile.corrected


class EvaluatedView:
    """A render beside its photo. `tiles` may render anew at each call, to save memory."""

    def __init__(
        self,
        photo_id: int,
        frame: Box,
        tiles: Callable[[], Iterable[RenderedTile]],
        fused: bool = False,  # whether our CUDA kernels score it
        is_corrected: bool = False,  # whether the tiles' `corrected` differs from `rendered`
    ) -> None:
        self.photo_id, self.frame, self.tiles = photo_id, frame, tiles
        self.fused, self.is_corrected = fused, is_corrected
        self.scores = self.scores_of(plain)  # undefined if the mask leaves no pixel

    @classmethod
    def untiled(
        cls,
        photo_id: int,
        rendered: Tensor,
        photo: Tensor,
        mask: Tensor | None,
        fused: bool = False,
    ) -> Self:
        frame = Box(0, 0, photo.shape[1], photo.shape[0])
        tile = RenderedTile(frame, frame, rendered, photo, mask, rendered)
        return cls(photo_id, frame, lambda: [tile], fused)

    def scores_of(self, layer: Layer) -> FrameScores:
        scores = FrameScores(self.fused)
        for tile in self.tiles():
            scores.add(layer(tile), tile.photo, tile.mask, tile.inner)
        return scores

    def stitched(self, layer: Layer) -> Tensor:
        """The whole frame `[H, W, 3]`, on the model's device."""
        frame = None
        for tile in self.tiles():
            part = layer(tile)[tile.inner.slices]
            if frame is None:
                frame = part.new_empty(self.frame.height, self.frame.width, 3)
            frame[tile.own.slices] = part
        assert frame is not None
        return frame

    @property
    def rendered(self) -> Tensor:
        """The whole frame `[H, W, 3]`, on the CPU."""
        return self.stitched(lambda tile: tile.rendered.cpu())

    @property
    def photo(self) -> Tensor:
        return self.stitched(lambda tile: tile.photo.cpu())


def _strip_sums(rendered: Tensor, photo: Tensor, mask: Tensor | None, strip: Box) -> Tensor:
    context = strip.grown(RADIUS, within=Box(0, 0, photo.shape[1], photo.shape[0]))
    a, b = rendered[context.slices], photo[context.slices]
    if mask is not None:
        # Black in both, or what the mask hides would reach the SSIM windows beside it.
        a, b = (image.where(mask[context.slices][..., None], 0) for image in (a, b))
    inner = strip.relative_to(context).slices
    errors = (a - b)[inner].square().mean(-1)
    similarities = ssim_map(_mirrored(a), _mirrored(b))[inner]
    terms = torch.stack([torch.ones_like(errors), errors, similarities])
    if mask is not None:
        terms = terms.where(mask[strip.slices], 0)
    return terms.sum((1, 2), dtype=torch.float64)


def _mirrored(image: Tensor) -> Tensor:
    return F.pad(image.permute(2, 0, 1), (RADIUS,) * 4, mode="reflect").permute(1, 2, 0)
