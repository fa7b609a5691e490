"""Rough depth maps of the training photos, by plane sweep, and the points that they agree on."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from splatlab.data.checks import points_in_view
from splatlab.data.pixels import Pixels
from splatlab.geometry.camera import Camera
from splatlab.ops.plane_sweep import CELL, correlation_cuda, correlation_torch

_SOURCES = 4  # photos that each is matched with; the better half of them counts, for occlusion
_BEST_ANGLE = math.radians(8)  # between two photos, as seen from what they show
_LEAST_CORRELATION = 0.5
_LEAST_AGREEING = 2  # other depth maps
_DEPTH_TOLERANCE = 0.02
_SAMPLES_AT_ONCE, _SCORES_AT_ONCE = 1 << 21, 1 << 22  # bound the memory


class Seeds(NamedTuple):
    points: Tensor  # [N, 3]
    colors: Tensor  # [N, 3] in 0..1
    spacings: Tensor  # [N]: the distance to a neighbour

    def select(self, rows: Tensor) -> "Seeds":
        if rows.dtype == torch.bool:  # each field would wait for the GPU to count them
            rows = rows.nonzero()[:, 0]
        return Seeds(*(field[rows] for field in self))

    @classmethod
    def joined(cls, parts: Sequence["Seeds"]) -> "Seeds":
        return cls(*map(torch.cat, zip(*parts, strict=True)))


@dataclass(frozen=True)
class Thumbnail:
    """A small photo, whose sides are whole numbers of cells."""

    camera: Camera
    pixels: Pixels  # on the CPU
    depths: tuple[float, float]  # of the scene's points in view: a near one, and the median

    def grey(self, device: torch.device) -> Tensor:
        """`[H, W]`, around zero."""
        grey = self.pixels.rgb.to(device).float().mean(-1) / 255
        if self.pixels.alpha is not None:
            grey *= self.pixels.alpha.to(device) / 255
        return grey - 0.5


class DepthMaps(NamedTuple):
    """Of V thumbnails, padded to one size."""

    projections: Tensor  # [V, 3, 4]: from a point to (column, row, 1) × depth, in cells
    depths: Tensor  # [V, H, W]: NaN where unknown, and infinite where the photo shows empty space
    colors: Tensor  # [V, H, W, 3]
    usable: Tensor  # [V, H, W]: inside the photo, and not masked

    def locate(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For `points [N, 3]`, each `[V, N]`: flat cell, depth, and whether that cell is usable."""
        views, height, width = self.depths.shape
        x, y, depth = (self.projections[..., :3] @ points.T + self.projections[..., 3:]).unbind(1)
        x, y = x / depth, y / depth
        inside = (depth > 0) & (x >= 0) & (x < width) & (y >= 0) & (y < height)
        first = torch.arange(views, device=points.device)[:, None] * (height * width)
        cells = first + (y.where(inside, 0).long() * width + x.where(inside, 0).long())
        return cells, depth, inside & self.usable.take(cells)

    def unproject(self, cells: Tensor, depths: Tensor) -> Seeds:
        """The points at the centres of flat `cells [N]`, at `depths [N]`."""
        _, height, width = self.depths.shape
        view, row, column = cells // (height * width), cells // width % height, cells % width
        inverse = torch.linalg.inv(self.projections[..., :3].cpu()).to(depths.device)[view]
        image = torch.stack([column + 0.5, row + 0.5, torch.ones_like(depths)], 1) * depths[:, None]
        points = (inverse * (image - self.projections[view, :, 3])[:, None]).sum(2)
        return Seeds(points, self.colors[view, row, column], depths * inverse[:, :, 0].norm(dim=1))

    def chunks(self, values: Tensor, points_per_row: int = 1) -> Sequence[Tensor]:
        """As many rows at a time as `locate` should get."""
        return values.split(max(_SAMPLES_AT_ONCE // (len(self.depths) * points_per_row), 1))


def depths_in_view(camera: Camera, points: np.ndarray) -> tuple[float, float]:
    """For a `Thumbnail`. With no point in view, the cameras' usual distance of 1 stands in."""
    seen = points_in_view(camera, points)[:, 2]
    near, median = np.quantile(seen if len(seen) else [1.0], [0.02, 0.5])
    return float(max(near, median / 10)), float(median)


def choose_sources(camera: Camera, depth: float, others: Sequence[Camera]) -> list[int]:
    """The `others` that best match `camera`, which looks at things `depth` away."""
    shares = np.stack(np.meshgrid([0.15, 0.5, 0.85], [0.15, 0.5, 0.85]), -1).reshape(-1, 2)
    corner = (camera.cx, camera.cy)
    slopes = (shares * (camera.width, camera.height) - corner) / (camera.fx, camera.fy)
    rays = np.column_stack([slopes, np.ones(len(slopes))]) @ camera.cam_to_world[:3, :3].T * depth
    poses = np.stack([other.cam_to_world for other in others])
    lenses = np.array([(c.fx, c.fy, c.cx, c.cy, c.width, c.height) for c in others])[:, None]
    theirs = camera.center + rays - poses[:, None, :3, 3]  # [others, rays, 3]
    local = theirs @ poses[:, :3, :3]
    pixels = local[..., :2] / local[..., 2:].clip(min=1e-9) * lenses[..., :2] + lenses[..., 2:4]
    seen = ((pixels >= 0) & (pixels < lenses[..., 4:])).all(-1)
    lengths, own = np.linalg.norm(theirs, axis=-1).clip(min=1e-9), np.linalg.norm(rays, axis=-1)
    angles = np.arccos(((theirs * rays).sum(-1) / lengths / own).clip(-1, 1)).clip(min=1e-6)
    fits = np.exp(-(np.log(angles / _BEST_ANGLE) ** 2) - 4 * np.log(lengths / own) ** 2)
    scores = (fits * seen).mean(1)
    return [int(index) for index in np.argsort(-scores)[:_SOURCES] if scores[index] > 1e-4]


def sweep(
    reference: Thumbnail, sources: Sequence[Thumbnail], device: torch.device, use_cuda: bool
) -> Tensor:
    """The depth of each cell, `[H / CELL, W / CELL]`: NaN where no plane matches well."""
    camera, grey = reference.camera, reference.grey(device)
    if not sources:
        return grey.new_full((camera.height // CELL, camera.width // CELL), math.nan)
    planes = max(max(camera.width, camera.height) // 3, 24)
    spacing = 1 / (0.6 * reference.depths[0] * planes)  # in inverse depth
    inverse_depths = (torch.arange(planes, device=device) + 0.25) * spacing
    correlation = correlation_cuda if use_cuda else correlation_torch
    warps = [(source.grey(device), _warp(camera, source.camera)) for source in sources]

    scores = []
    for chunk in inverse_depths.split(max(_SCORES_AT_ONCE * CELL**2 // grey.numel(), 1)):
        by_source = (correlation(grey, *warp, chunk) for warp in warps)
        scores.append(_mean_of_largest(by_source, math.ceil(len(warps) / 2)))
    volume = torch.cat(scores)
    best, plane = volume.max(0)
    before, after = (volume.gather(0, (plane + i).clamp(0, planes - 1)[None])[0] for i in (-1, 1))
    peak = plane + (after - before) / (2 * (2 * best - before - after)).clamp_min(1e-6)
    found = (best > _LEAST_CORRELATION) & (plane < planes - 1)
    return (1 / ((peak.clamp_min(0) + 0.25) * spacing)).where(found, math.nan)


def depth_maps(thumbnails: Sequence[Thumbnail], depths: Sequence[Tensor]) -> DepthMaps:
    height, width = (max(depth.shape[axis] for depth in depths) for axis in (0, 1))
    like, views = depths[0], len(depths)
    maps = DepthMaps(
        like.new_tensor(np.stack([_projection(t.camera, CELL) for t in thumbnails])),
        like.new_full((views, height, width), math.nan),
        like.new_zeros(views, height, width, 3),
        like.new_zeros(views, height, width, dtype=torch.bool),
    )

    def by_cell(layer: Tensor) -> Tensor:
        return layer.to(like).unflatten(1, (-1, CELL)).unflatten(0, (-1, CELL)).mean((1, 3))

    for view, (thumbnail, depth) in enumerate(zip(thumbnails, depths, strict=True)):
        pixels, own = thumbnail.pixels, (view, slice(depth.shape[0]), slice(depth.shape[1]))
        if pixels.alpha is not None:
            cover = by_cell(pixels.alpha) / 255
            depth = depth.where(cover > 0.5, math.nan).where(cover > 0, math.inf)
        maps.depths[own], maps.colors[own] = depth, by_cell(pixels.rgb) / 255
        maps.usable[own] = True if pixels.mask is None else by_cell(pixels.mask) == 1
    return maps


def agreed_points(maps: DepthMaps, generator: torch.Generator) -> tuple[Seeds, DepthMaps]:
    """About one point for each cell of surface, and the maps without unconfirmed depths."""
    candidates = (maps.depths.isfinite() & maps.usable).flatten().nonzero()[:, 0]
    checked = maps.depths.where(maps.depths.isinf(), math.nan)
    parts = []
    for cells in maps.chunks(candidates):
        depths = maps.depths.take(cells)
        seeds = maps.unproject(cells, depths)
        there, depth, seen = maps.locate(seeds.points)
        ratio = (depth / maps.depths.take(there)).where(seen, math.nan)
        agreeing = ((ratio - 1).abs() < _DEPTH_TOLERANCE).sum(0)  # its own map too
        see_through = (ratio < 1 - 5 * _DEPTH_TOLERANCE).sum(0)
        sound = (agreeing > _LEAST_AGREEING) & (agreeing > see_through)
        checked.put_(cells, depths.where(sound, math.nan))
        draws = torch.empty_like(depths).uniform_(generator=generator)
        parts.append(seeds.select(sound & (draws * agreeing < 1)))
    return Seeds.joined(parts), maps._replace(depths=checked)


def _projection(camera: Camera, unit: int = 1) -> np.ndarray:
    """`[3, 4]`, to an image whose pixels are `unit` times as wide."""
    lens = np.array([[camera.fx, 0, camera.cx], [0, camera.fy, camera.cy], [0, 0, unit]]) / unit
    return lens @ camera.world_to_cam[:3]


def _warp(camera: Camera, source: Camera) -> np.ndarray:
    """`[4, 3]`, as `correlation_torch` takes it."""
    to_unit = np.array([[2 / source.width, 0, -1], [0, 2 / source.height, -1], [0, 0, 1]])
    onto = to_unit @ _projection(source)
    turn = onto[:, :3] @ np.linalg.inv(_projection(camera)[:, :3])
    return np.vstack([turn.T, onto @ np.append(camera.center, 1)])


def _mean_of_largest(tensors: Iterable[Tensor], count: int) -> Tensor:
    """For each element, of its `count` largest values. A sort would be slow for so few."""
    largest: list[Tensor] = []
    for values in tensors:
        for rank, kept in enumerate(largest):
            largest[rank], values = kept.maximum(values), kept.minimum(values)
        largest = [*largest, values][:count]
    return sum(largest[1:], largest[0]) / count
