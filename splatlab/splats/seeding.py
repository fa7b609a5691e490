"""The splats that training starts from."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial import KDTree

from splatlab.data.coarse import resized
from splatlab.data.parallel import map_photos
from splatlab.data.pixels import Pixels
from splatlab.data.scene import Scene
from splatlab.errors import require_within
from splatlab.geometry import sh
from splatlab.geometry.camera import Camera
from splatlab.geometry.sampling import thinned
from splatlab.splats import stereo
from splatlab.splats.backdrop import backdrop_seeds
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.stereo import Seeds, Thumbnail

log = logging.getLogger(__name__)

_NEIGHBOURS = 3
_LONE_SIZE = 0.01  # for a point with no neighbour, in training units
_MOST_POINTS = 20_000  # of the scene's, to judge depths by
_FARTHEST = 4.0  # of the backdrop, at least: as a multiple of the cameras' spread


@dataclass
class SeedConfig:
    """Seeds beyond the scene's points, from its training photos."""

    stereo: bool = False  # where photos can be matched
    backdrop: bool = False  # and where they cannot
    photos: int = 96  # at most, spread over the capture
    size: int = 512  # the longer side that they are shrunk to
    share: float = 0.4  # of the splats' budget, at most

    def __post_init__(self) -> None:
        require_within(self, "model.seeds", photos=(1, math.inf), size=(32, 4096), share=(0.01, 1))


def seed_gaussians(
    points: np.ndarray,  # [N, 3]
    colors: np.ndarray,  # [N, 3] uint8
    sh_degree: int,
    opacity: float,
    scale: float,
    seed: int,
) -> Gaussians:
    """A round splat at each point, `scale` times as wide as the RMS distance to its neighbours."""
    return round_splats(_as_seeds(points, colors, scale), sh_degree, opacity, seed)


def round_splats(seeds: Seeds, sh_degree: int, opacity: float, seed: int) -> Gaussians:
    count = len(seeds.points)
    return Gaussians(
        means=seeds.points,
        log_scales=seeds.spacings.log()[:, None].repeat(1, 3),
        quats=torch.rand(count, 4, generator=torch.Generator().manual_seed(seed)),
        logit_opacities=torch.full((count,), math.log(opacity / (1 - opacity))),
        sh_dc=sh.rgb_to_dc(seeds.colors)[:, None, :],
        sh_rest=torch.zeros(count, sh.basis_count(sh_degree) - 1, 3),
    )


def covering_seeds(
    scene: Scene,
    photos: Callable[[int], Pixels],  # by index in the scene
    config: SeedConfig,
    budget: int | None,  # of splats
    scale: float,
    seed: int,
    device: torch.device,
    use_cuda: bool = False,
) -> Seeds:
    """The scene's points, and seeds for what its training photos show beyond them. On the CPU."""
    generator = torch.Generator(device).manual_seed(seed)
    maps, typical = _depth_maps(scene, photos, config, device, use_cuda)
    matched, maps = stereo.agreed_points(maps, generator)
    given = _as_seeds(scene.points, scene.colors, 1.0)
    if scene.points_are_random and len(matched.points) >= 1000:
        given = given.select(torch.arange(0, len(given.points), 10))
    given = Seeds(*(field.to(device) for field in given))
    centers = given.points.new_tensor(
        np.stack([scene.photos[i].camera.center for i in scene.train_ids])
    )
    # A stray point has distant neighbours, and its splat would hang before the scene.
    distances = torch.cat(
        [torch.cdist(c, centers).amin(1) for c in given.points.split(1 + (1 << 22) // len(centers))]
    )
    given = given._replace(spacings=given.spacings.minimum(0.02 * distances).clamp_min(1e-7))

    parts = {"the scene's points": given}
    if config.stereo:
        parts["stereo"] = matched
    if config.backdrop:
        outer = float(np.quantile(np.linalg.norm(scene.points, axis=1), 0.9))
        farthest = max(_FARTHEST * max(scene.scale, 1), 2 * outer)
        known = given.points[: 0 if scene.points_are_random else None]
        parts["the backdrop"] = backdrop_seeds(maps, known, typical, farthest, generator)
    if budget is not None:
        # The backdrop needs few, and they matter the most.
        room = max(round(config.share * budget), min(len(given.points), budget))
        for name, share in (("the backdrop", 0.25), ("the scene's points", 0.5), ("stereo", 1.0)):
            if name in parts:
                parts[name] = _thinned(parts[name], math.ceil(share * room), generator)
                room -= len(parts[name].points)
    counts = ", ".join(f"{len(part.points):,} from {name}" for name, part in parts.items())
    log.info("seeds    %s", counts)
    points, colors, spacings = (field.cpu() for field in Seeds.joined(list(parts.values())))
    return Seeds(points, colors, spacings * scale)


def rehearse(device: torch.device) -> None:
    """Seed from a tiny blank photo. CUDA loads each of torch's kernels at its first use."""
    side, generator = 4 * stereo.CELL, torch.Generator(device)
    camera = Camera(side, side, side, side, side / 2, side / 2, np.eye(4))
    blank = Thumbnail(camera, Pixels(torch.zeros(side, side, 3, dtype=torch.uint8)), (1.0, 1.0))
    depths = stereo.sweep(blank, [blank], device, use_cuda=False)
    depths[0] = 1
    matched, maps = stereo.agreed_points(stereo.depth_maps([blank], [depths]), generator)
    _thinned(backdrop_seeds(maps, matched.points, depths[0], _FARTHEST, generator), 1, generator)


def _depth_maps(
    scene: Scene,
    photos: Callable[[int], Pixels],
    config: SeedConfig,
    device: torch.device,
    use_cuda: bool,
) -> tuple[stereo.DepthMaps, torch.Tensor]:
    """Of some of the training photos, with the median depth `[V]` of the points that each sees."""
    cameras = [scene.photos[index].camera for index in scene.train_ids]
    points = thinned(scene.points, _MOST_POINTS)
    chosen = np.unique(np.linspace(0, len(cameras) - 1, config.photos).round().astype(int))
    depths = {int(i): stereo.depths_in_view(cameras[i], points) for i in chosen}
    sources = {i: stereo.choose_sources(cameras[i], d[1], cameras) for i, d in depths.items()}

    def thumbnail(index: int) -> Thumbnail:
        camera = cameras[index]
        shrink = min(config.size / max(camera.width, camera.height), 1)
        sides = (camera.width, camera.height)
        width, height = (max(int(side * shrink) // stereo.CELL, 1) * stereo.CELL for side in sides)
        small = resized(camera, photos(scene.train_ids[index]), (width, height))
        return Thumbnail(*small, depths.get(index, (1.0, 1.0)))

    needed = sorted({*sources, *(index for group in sources.values() for index in group)})
    small = dict(zip(needed, map_photos(thumbnail, needed, "Shrinking photos"), strict=True))
    swept = [
        stereo.sweep(small[i], [small[j] for j in js], device, use_cuda)
        for i, js in sources.items()
    ]
    maps = stereo.depth_maps([small[i] for i in sources], swept)
    return maps, maps.depths.new_tensor([median for _, median in depths.values()])


def _thinned(seeds: Seeds, limit: int, generator: torch.Generator) -> Seeds:
    count = len(seeds.points)
    if count <= limit:
        return seeds
    rows = torch.randperm(count, generator=generator, device=seeds.points.device)[:limit]
    kept = seeds.select(rows.sort().values)
    return kept._replace(spacings=kept.spacings * math.sqrt(count / max(limit, 1)))


def _as_seeds(points: np.ndarray, colors: np.ndarray, scale: float) -> Seeds:
    spacings = torch.from_numpy(_neighbour_distances(points) * scale).float()
    return Seeds(torch.tensor(points, dtype=torch.float32), torch.tensor(colors) / 255, spacings)


def _neighbour_distances(points: np.ndarray) -> np.ndarray:
    # Repeated points would be each other's neighbours, at distance zero. `np.unique` is slow.
    order = np.lexsort(points.T)
    is_new = np.append(True, np.diff(points[order], axis=0).any(1))
    distinct = points[order[is_new]]
    neighbours = min(_NEIGHBOURS, len(distinct) - 1)
    if neighbours == 0:
        return np.full(len(points), _LONE_SIZE)
    distances, _ = KDTree(distinct).query(distinct, k=neighbours + 1, workers=-1)
    places = (is_new.cumsum() - 1)[order.argsort()]
    return np.sqrt(np.square(distances[:, 1:]).mean(1)).clip(min=1e-7)[places]
