"""The one training step, whatever the backend, rasterizer, tiling mode or number of ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from splatlab.data.pixels import Pixels
from splatlab.data.tiles import Tile, View
from splatlab.data.upload import Uploads
from splatlab.distributed.ranks import ALONE, Ranks
from splatlab.geometry.camera import Box, Poses
from splatlab.losses import ImageLoss, Target
from splatlab.ops.photometric import Color, Photo
from splatlab.ops.screen import Blend, Channels, Rendering
from splatlab.ops.stages import stage
from splatlab.splats.backend import Backend, Projection
from splatlab.splats.exchange import exchange
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.rasterizers import Rasterizer

# (view's place in the batch, rgb [H, W, 3], its box in the photo, photo's width and height)
# -> (corrected rgb, a call that turns the gradient of that into the gradient of rgb)
ColorCorrection = Callable[
    [int, Tensor, Box, tuple[int, int]], tuple[Tensor, Callable[[Tensor], Tensor]]
]


class Gradients(NamedTuple):
    """A step up to its update: nothing has changed yet."""

    projection: Projection  # its screen gradients are complete
    losses: Tensor  # [len(loss_names) + 1]; the last is left for the regularisers
    skip: Tensor  # float32 scalar: 1 if the loss is not finite


@dataclass(frozen=True)
class TiledStep:
    backend: Backend
    rasterizer: Rasterizer
    losses: Sequence[ImageLoss]
    correct: ColorCorrection | None = None
    absgrad: bool = False
    pose_gradient: bool = False
    ranks: Ranks = ALONE
    correction_grads: Callable[[], Sequence[Tensor]] = tuple  # what `correct` adds to

    @cached_property
    def loss_names(self) -> tuple[str, ...]:
        return tuple(name for loss in self.losses for name in loss.names)

    def differentiate(
        self,
        gaussians: Gaussians,
        views: Sequence[View],
        poses: Poses,
        backgrounds: Sequence[Color],
        sh_degree: int,
    ) -> Gradients:
        """Differentiate this rank's tiles, and add the other ranks' gradients and losses."""
        with self.ranks.sharing_out_of_memory():
            projection, totals = self._own_tiles(gaussians, views, poses, backgrounds, sh_degree)
        if self.ranks is not ALONE:
            with stage("exchange"):
                exchange(self.ranks, projection, self._channels, [totals, *self.correction_grads()])
        skip = totals.sum().mul_(0).nan_to_num_(1).float()
        return Gradients(projection, totals, skip)

    @cached_property
    def _channels(self) -> Channels:
        return Channels(any(loss.needs_depth for loss in self.losses), self.absgrad)

    def _own_tiles(
        self,
        gaussians: Gaussians,
        views: Sequence[View],
        poses: Poses,
        backgrounds: Sequence[Color],
        sh_degree: int,
    ) -> tuple[Projection, Tensor]:
        """Project once, then blend, correct, compare and differentiate a tile at a time."""
        shares = self.ranks.shares([view.tiles for view in views])
        uploads = Uploads((tile for tiles in shares for tile in tiles), gaussians.means.device)
        cameras = [view.camera for view in views]
        projection = self.backend.project(gaussians, cameras, poses, sh_degree, self.pose_gradient)
        totals = gaussians.means.new_zeros(len(self.loss_names) + 1)

        for slot, (view, background) in enumerate(zip(views, backgrounds, strict=True)):
            boxes = [tile.box for tile in shares[slot]]
            renders = self.rasterizer(projection.splats[slot], boxes, self._channels)
            for tile, render in zip(shares[slot], renders, strict=True):
                target = _target(view, tile, next(uploads), background, len(views))
                self._tile_loss(render(), slot, view, tile, target, totals, projection.grads[slot])
        return projection, totals

    def _tile_loss(
        self,
        blend: Blend,
        slot: int,
        view: View,
        tile: Tile,
        target: Target,
        totals: Tensor,
        into: Tensor,
    ) -> None:
        if self.correct is None:
            grad = self._compare(blend.rendering, target, totals)
        else:
            place = view.in_photo(tile.box)
            rgb, uncorrect = self.correct(slot, blend.rendering.rgb, place, view.photo_size)
            grad = self._compare(blend.rendering._replace(rgb=rgb), target, totals)
            grad = grad._replace(rgb=uncorrect(grad.rgb))
        blend.pullback(grad, into)

    def _compare(self, rendering: Rendering, target: Target, totals: Tensor) -> Rendering:
        grads, start = [], 0
        for loss in self.losses:
            stop = start + len(loss.names)
            grads.append(loss.differentiate(rendering, target, totals[start:stop]))
            start = stop
        if len(grads) == 1:
            return grads[0]
        layers = ([g for g in layer if g is not None] for layer in zip(*grads, strict=True))
        return Rendering(*(torch.stack(layer).sum(0) for layer in layers if layer))


def _target(view: View, tile: Tile, pixels: Pixels, background: Color, views: int) -> Target:
    photo = Photo(pixels.rgb, pixels.alpha, pixels.mask, background)
    weights = (1 / (max(count, 1) * views) for count in view.counts)
    return Target(photo, pixels.depth, tile.own.relative_to(tile.box), *weights)


def statistic_scales(views: Sequence[View]) -> list[tuple[float, float]]:
    """Factors to gradients of one whole photo's loss, per half of its width and height.

    A `per_tile` view averages over fewer pixels, which would inflate its gradients and grow far
    too many splats.
    """
    scales = []
    for view in views:
        width, height = view.photo_size
        share = len(views) * view.region.area / (width * height)
        scales.append((share * width / 2, share * height / 2))
    return scales
