"""The one training step, whatever the backend, rasterizer, tiling mode or number of ranks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from splatlab.corrections.base import Correction, Crop
from splatlab.corrections.one_pass import passes
from splatlab.data.pixels import Pixels
from splatlab.data.tiles import HALO, Tile, View
from splatlab.data.upload import Uploads
from splatlab.distributed.ranks import ALONE, Ranks
from splatlab.errors import require
from splatlab.geometry.camera import Poses
from splatlab.losses import ImageLoss, Target
from splatlab.ops.photometric import Color, Photo
from splatlab.ops.screen import Blend, Channels, Rendering, Weighing
from splatlab.ops.stages import stage
from splatlab.splats.backend import Backend, Lag, Projection
from splatlab.splats.exchange import Exchange
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.rasterizers import Rasterizer

ErrorMap = Callable[[Tensor, Tensor], Tensor]  # [H, W], from a render and its photo [H, W, 3]


class Gradients(NamedTuple):
    """A step up to its update: nothing has changed yet."""

    projection: Projection  # its screen gradients are complete
    losses: Tensor  # [len(loss_names) + 1]; the last is left for the regularisers
    skip: Tensor  # float32 scalar: 1 if the loss is not finite


class Request(NamedTuple):
    """What a step is to work out, beyond the splats' gradients."""

    step: int = 0  # for the losses to see
    absgrad: bool = False
    weights: bool = False
    error_map: ErrorMap | None = None
    pose_gradient: bool = False


@dataclass(frozen=True)
class TiledStep:
    backend: Backend
    rasterizer: Rasterizer
    losses: Sequence[ImageLoss]
    corrections: Sequence[Correction] = ()  # in the order in which they apply, each begun
    ranks: Ranks = ALONE

    @cached_property
    def loss_names(self) -> tuple[str, ...]:
        return tuple(name for loss in self.losses for name in loss.names)

    def differentiate(
        self,
        gaussians: Gaussians,
        views: Sequence[View],
        poses: Poses,
        backgrounds: Sequence[Color | Tensor],
        sh_degree: int,
        request: Request = Request(),  # noqa: B008
        lag: Lag | None = None,
    ) -> Gradients:
        """Differentiate this rank's tiles, for the gradients of its own `gaussians`."""
        if self._halo > HALO:
            views = [view.retiled(view.grid, self._halo) for view in views]
        channels = Channels(self._needs_depth, request.absgrad)
        with self.ranks.sharing_out_of_memory():
            shares = self.ranks.shares([view.tiles for view in views], self.ranks.rank)
            uploads = Uploads((tile for tiles in shares for tile in tiles), gaussians.means.device)
            cameras = [view.camera for view in views]
            projection = self.backend.project(
                gaussians, cameras, poses, sh_degree, request.pose_gradient, lag
            )
            totals = gaussians.means.new_zeros(len(self.loss_names) + 1)
            weighed = projection.weighed if request.weights or request.error_map else []
            exchange, splats, grads, weights = None, projection.splats, projection.grads, weighed
            if self.ranks is not ALONE:
                with stage("exchange"):
                    every_box = [[tile.box for tile in view.tiles] for view in views]
                    exchange = Exchange(self.ranks, projection, weighed, every_box)
                splats, grads, weights = exchange.splats, exchange.grads, exchange.weighed

            def take_tile(slot: int, tile: Tile, render: Callable[[], Blend], sums: tuple) -> None:
                view = views[slot]
                target = _target(view, tile, next(uploads), backgrounds[slot], len(views))
                target = target._replace(step=request.step)
                self._add_tile(render(), slot, view, tile, target, request.error_map, *sums)

            for slot, tiles in enumerate(shares):
                boxes = [tile.box for tile in tiles]
                renders = self._rasterizer_of(projection, slot)(splats[slot], boxes, channels)
                sums = (totals, grads[slot], weights[slot] if weights else None)
                jobs = zip(tiles, renders, strict=True)
                self.in_any_order([partial(take_tile, slot, *job, sums) for job in jobs])
            if exchange:
                with stage("exchange"):
                    exchange.send_back(channels)
        if exchange:
            with stage("exchange"):
                dense = [t for part in self.corrections for t in part.tile_sums()]
                self.ranks.all_reduce([totals, *dense])
        return Gradients(projection, totals, self._skip(projection, totals))

    def in_any_order(self, jobs: Sequence[Callable[[], None]], are_tiles: bool = True) -> None:
        """Jobs whose kernels may run side by side. Here they take turns."""
        for job in jobs:
            job()

    @cached_property
    def _passes(self) -> list[Correction]:
        return passes(self.corrections)

    @cached_property
    def _needs_depth(self) -> bool:
        return any(loss.needs_depth for loss in self.losses)

    @cached_property
    def _halo(self) -> int:
        """Every term that looks at a tile's own pixels must see all that it looks at."""
        return 2 * max(loss.reach for loss in self.losses)

    def _rasterizer_of(self, projection: Projection, slot: int) -> Rasterizer:
        return self.rasterizer

    def _skip(self, projection: Projection, losses: Tensor) -> Tensor:
        return losses.sum().mul_(0).nan_to_num_(1).float()

    def _add_tile(
        self,
        blend: Blend,
        slot: int,
        view: View,
        tile: Tile,
        target: Target,
        error_map: ErrorMap | None,
        totals: Tensor,
        grads: Tensor,
        weighed: Tensor | None,
    ) -> None:
        """Correct, compare and differentiate one tile."""
        rgb, pullbacks = blend.rendering.rgb, []
        crop = Crop(view.in_photo(tile.box), view.photo_size, target.photo.rgb)
        for correction in self._passes:
            rgb, pullback = correction.apply(slot, rgb, crop)
            pullbacks.append(pullback)
        corrected = blend.rendering._replace(rgb=rgb)
        grad = self._compare(corrected, target, totals)
        for pullback in reversed(pullbacks):
            grad = grad._replace(rgb=pullback(grad.rgb))
        weighing = None
        if weighed is not None:
            weighing = Weighing(_weight_maps(corrected, target, view, error_map), weighed)
        blend.pullback(grad, grads, weighing)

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


def loss_weights(view: View, views: int) -> list[float]:
    """Of a pixel, an SSIM window and a depth, in a step of that many views."""
    return [1 / (max(count, 1) * views) for count in view.counts]


def _target(
    view: View, tile: Tile, pixels: Pixels, background: Color | Tensor, views: int
) -> Target:
    pixel_weight, window_weight, depth_weight = loss_weights(view, views)
    return Target(
        Photo(pixels.rgb, pixels.alpha, pixels.mask, background),
        pixels.depth,
        tile.own.relative_to(tile.box),
        pixel_weight,
        window_weight,
        depth_weight,
        photo_id=view.photo_id,
        camera=tile.camera,
        is_tile=len(view.tiles) > 1,
    )


def _weight_maps(
    rendering: Rendering, target: Target, view: View, error_map: ErrorMap | None
) -> Tensor:
    """`[H, W, C]`: a pixel's share of the photo, and that times any error. Zero on the halo."""
    maps = rendering.alpha.new_empty(*rendering.alpha.shape, 1 if error_map is None else 2)
    own, share = maps[target.own.slices], 1 / math.prod(view.photo_size)
    if own.shape != maps.shape:
        maps.zero_()
    own.fill_(share)
    if error_map is not None:
        errors = error_map(*target.images(rendering))
        require(errors.shape == rendering.alpha.shape, "A strategy's error_map must be [H, W].")
        own[..., 1] *= errors[target.own.slices]
    if target.photo.mask is not None:
        maps *= target.photo.mask[..., None]
    return maps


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
