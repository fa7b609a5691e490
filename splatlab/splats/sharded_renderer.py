"""Rendering splats that several ranks hold. The first rank collects the pixels."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from splatlab.data.tiles import grid_boxes, largest_grid
from splatlab.distributed.ranks import Ranks
from splatlab.geometry.bearings import Bearings
from splatlab.geometry.camera import Box, Camera
from splatlab.ops.screen import Channels, Rendering
from splatlab.splats.exchange import Routed
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.renderer import Frame, SplatRenderer


class AllRanks(Protocol):
    """What the first rank can have all of them do."""

    def render(
        self, camera: Camera, boxes: Sequence[Box], sh_degree: int, with_depth: bool
    ) -> list[Tensor]:
        """See `render_boxes`."""

    def most_covering(self, bearings: Bearings, limit: int) -> Gaussians:
        """On the CPU: each rank's `limit` splats that cover the most."""


@dataclass(frozen=True, kw_only=True)
class ShardedRenderer(SplatRenderer):
    """For the first rank, whose shard `gaussians` is."""

    ranks: AllRanks
    total: int
    grid: int  # tiles a side

    @property
    def count(self) -> int:
        return self.total

    def __call__(self, camera: Camera, with_depth: bool = False) -> Frame:
        frame = Frame.blank(camera, with_depth)
        boxes = grid_boxes(camera, max(min(self.grid, largest_grid(camera)), 1))
        images = self.ranks.render(camera, boxes, self.gaussians.sh_degree, with_depth)
        for box, image in zip(boxes, images, strict=True):
            frame.paste(box, _rendering(image), self.background)
        return frame

    def prepare(
        self, camera: Camera, boxes: Sequence[Box], sh_degree: int
    ) -> Callable[[], Iterator[Rendering]]:
        images = self.ranks.render(camera, boxes, sh_degree, False)
        return lambda: (_rendering(image.to(self.device)) for image in images)

    def overview(self, bearings: Bearings, limit: int) -> Gaussians:
        return self.ranks.most_covering(bearings, limit)


@torch.no_grad()
def render_boxes(
    ranks: Ranks,
    shard: SplatRenderer,
    camera: Camera,
    boxes: Sequence[Box],
    sh_degree: int,
    with_depth: bool,
) -> list[Tensor]:
    """On the first rank's CPU, each box's `[H, W, 4 or 5]`: colour, alpha and depth."""
    shares = [ranks.shares([boxes], rank)[0] for rank in range(ranks.size)]
    own, images = shares[ranks.rank], {}
    with ranks.sharing_out_of_memory():
        splats = Routed(ranks, *shard.project_rows(camera, sh_degree), shares).splats
        for box, render in zip(
            own, shard.rasterizer(splats, own, Channels(with_depth)), strict=True
        ):
            layers = [layer for layer in render().rendering if layer is not None]
            images[box] = torch.dstack(layers).cpu()
    if ranks.rank:
        for box in own:
            ranks.send(images[box], 0)
        return []
    for rank, share in enumerate(shares[1:], 1):
        for box in share:
            images[box] = torch.empty(box.height, box.width, 4 + with_depth, dtype=splats.dtype)
            ranks.receive(images[box], rank)
    return [images[box] for box in boxes]


def _rendering(image: Tensor) -> Rendering:
    return Rendering(image[..., :3].contiguous(), *image[..., 3:].movedim(2, 0).contiguous())
