"""Rough depth maps of the training photos, by plane sweep, and the points that they agree on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from splatlab.data.pixels import Pixels
from splatlab.geometry.camera import Camera

CELL = 3  # a depth map has one value for each CELL × CELL pixels

_SOURCES = 4  # photos that each is matched with; the better half of them counts, for occlusion
_BEST_ANGLE = math.radians(8)  # between two photos, as seen from what they show
_WINDOWS = (3, 7)  # in cells: the wide one finds soft textures, and the narrow one edges
_NOISE_VARIANCE = 1e-5  # a flatter window matches nothing
_LEAST_CORRELATION = 0.5
_LEAST_AGREEING = 2  # other depth maps
_DEPTH_TOLERANCE = 0.02
_SAMPLES_AT_ONCE = 1 << 21  # bounds the memory


class Seeds(NamedTuple):
    points: Tensor  # [N, 3]
    colors: Tensor  # [N, 3] in 0..1
    spacings: Tensor  # [N]: the distance to a neighbour

    def select(self, rows: Tensor) -> "Seeds":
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
        """`[1, 1, H, W]`, around zero."""
        grey = self.pixels.rgb.to(device).float().mean(-1) / 255
        if self.pixels.alpha is not None:
            grey *= self.pixels.alpha.to(device) / 255
        return grey[None, None] - 0.5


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
        view, row, column = torch.unravel_index(cells, self.depths.shape)
        inverse = torch.linalg.inv(self.projections[..., :3].cpu()).to(depths.device)[view]
        image = torch.stack([column + 0.5, row + 0.5, torch.ones_like(depths)], 1) * depths[:, None]
        points = (inverse * (image - self.projections[view, :, 3])[:, None]).sum(2)
        return Seeds(points, self.colors[view, row, column], depths * inverse[:, :, 0].norm(dim=1))

    def chunks(self, values: Tensor, points_per_row: int = 1) -> Sequence[Tensor]:
        """As many rows at a time as `locate` should get."""
        return values.split(max(_SAMPLES_AT_ONCE // (len(self.depths) * points_per_row), 1))


def depths_in_view(camera: Camera, points: np.ndarray) -> tuple[float, float]:
    """For a `Thumbnail`. With no point in view, the cameras' usual distance of 1 stands in."""
    depths = (points - camera.center) @ camera.cam_to_world[:3, 2]
    ahead = depths > 1e-6
    pixels = camera.project(points[ahead])
    seen = depths[ahead][((pixels >= 0) & (pixels < (camera.width, camera.height))).all(1)]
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


def sweep(reference: Thumbnail, sources: Sequence[Thumbnail], device: torch.device) -> Tensor:
    """The depth of each cell, `[H / CELL, W / CELL]`: NaN where no plane matches well."""
    camera, grey = reference.camera, reference.grey(device)
    if not sources:
        return grey.new_full((camera.height // CELL, camera.width // CELL), math.nan)
    planes = max(max(camera.width, camera.height) // 3, 24)
    spacing = 1 / (0.6 * reference.depths[0] * planes)  # in inverse depth
    inverse_depths = (torch.arange(planes, device=device) + 0.25) * spacing
    own = _window_means(F.avg_pool2d(torch.cat([grey, grey * grey], 1), CELL))
    warps = [(source.grey(device), *_rays_in(camera, source.camera, device)) for source in sources]

    scores = []
    for chunk in inverse_depths.split(max(2 * _SAMPLES_AT_ONCE // grey.numel(), 1)):
        by_source = torch.stack([_correlation(grey, own, *warp, chunk) for warp in warps])
        scores.append(by_source.sort(0).values[len(warps) // 2 :].mean(0))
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


def _rays_in(camera: Camera, source: Camera, device: torch.device) -> tuple[Tensor, Tensor]:
    """`[3, H, W]` and `[3, 1, 1]`: a pixel at inverse depth q is at a + q b in `source`.

    That place is homogeneous, and runs from −1 to 1 over the source.
    """
    to_unit = np.array([[2 / source.width, 0, -1], [0, 2 / source.height, -1], [0, 0, 1]])
    onto = to_unit @ _projection(source)
    turn = onto[:, :3] @ np.linalg.inv(_projection(camera)[:, :3])
    table = np.column_stack([turn, onto @ np.append(camera.center, 1)])
    by_x, by_y, corner, shift = torch.tensor(table.T, dtype=torch.float32).to(device)[
        ..., None, None
    ]
    x, y = (torch.arange(size, device=device) + 0.5 for size in (camera.width, camera.height))
    return by_x * x + by_y * y[:, None] + corner, shift


def _correlation(
    grey: Tensor, own: Tensor, source: Tensor, rays: Tensor, shift: Tensor, inverse_depths: Tensor
) -> Tensor:
    """The normalised cross-correlation `[planes, H / CELL, W / CELL]`; zero outside the source."""
    places = torch.addcmul(rays, shift, inverse_depths[:, None, None, None])
    grid = (places[:, :2] / places[:, 2:].clamp_min(1e-6)).permute(0, 2, 3, 1)
    warped = F.grid_sample(source.expand(len(grid), -1, -1, -1), grid, "bilinear", "border", False)
    moments = F.avg_pool2d(torch.cat([warped, warped * warped, warped * grey], 1), CELL)
    mean, square, product = _window_means(moments).unbind(2)
    own_mean, own_square = own.unbind(2)
    variance = (square - mean * mean).clamp_min(0) + _NOISE_VARIANCE
    own_variance = (own_square - own_mean * own_mean).clamp_min(0) + _NOISE_VARIANCE
    correlation = ((product - mean * own_mean) * (variance * own_variance).rsqrt()).mean(0)
    return correlation * (grid[:, CELL // 2 :: CELL, CELL // 2 :: CELL].abs().amax(-1) < 1)


def _window_means(cells: Tensor) -> Tensor:
    """`[windows, ...]` from `[B, C, H, W]`."""
    pooled = [F.avg_pool2d(cells, side, 1, side // 2, count_include_pad=False) for side in _WINDOWS]
    return torch.stack(pooled)
