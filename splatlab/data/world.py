"""Training's units, and the points that it starts from."""

import logging
from collections.abc import Sequence

import numpy as np

from splatlab.data import limits
from splatlab.data.messages import counted, listing
from splatlab.data.readers.capture import NO_POINTS, Capture, Points
from splatlab.geometry.camera import Camera
from splatlab.geometry.frame import WorldFrame
from splatlab.geometry.sampling import thinned

log = logging.getLogger(__name__)

STRAY_GAP = 10  # a stray camera is this many times farther out than the next
FOREIGN_CLOUD = 500  # a cloud this many times its radius away is not what the photos show
FARTHEST_POINT = 1e6  # in training units


def fit_frame(capture: Capture) -> tuple[WorldFrame, float]:
    """The training frame and the scene's scale in it.

    Every listed pose counts, so that neither depends on which photos are present or held out.
    """
    poses = np.stack([shot.cam_to_world for shot in capture.shots])
    stray = _strays(poses[:, :3, 3])
    if stray.any():
        log.warning(
            "Far from all other cameras, and left out of the scene's scale: %s. Check the poses.",
            listing([shot.name for shot, far in zip(capture.shots, stray, strict=True) if far]),
        )
    centers, forwards = poses[~stray, :3, 3], poses[~stray, :3, 2]
    mean = centers.mean(0)
    offsets = centers - mean
    radius = np.linalg.norm(offsets, axis=1).max()

    depth = _median_distance(capture.points.xyz, mean)
    if radius <= max(1e-3 * depth, 1e-12 * np.abs(mean).max(), 1e-30):
        if radius > 1e-9 * depth:
            log.warning(
                "The cameras are within %.3g of their middle and the points %.3g from it, so they "
                "count as one viewpoint, as on a tripod. If they moved, the points are in other "
                "units or coordinates.",
                radius,
                depth,
            )
        # One viewpoint, as on a tripod: only the points can give a unit.
        return WorldFrame(mean, 1 / (depth or 1.0)), 1.1

    # The focus is the median of each optical axis's nearest point. gsplat takes the nearest to the
    # input's origin; the cameras' mean is about the same for COLMAP, and moves with the scene.
    focus = np.median(offsets - (offsets * forwards).sum(1, keepdims=True) * forwards, axis=0)
    # The floor is for a camera that stood still for most of its photos.
    unit = max(np.median(np.linalg.norm(offsets - focus, axis=1)), 0.01 * radius)
    return WorldFrame(mean + focus, float(1 / unit)), float(1.1 * radius / unit)


def points_near_cameras(capture: Capture) -> Points:
    """The capture's points, unless they are a speck in the distance, as in other coordinates."""
    sample = _finite_sample(capture.points.xyz)
    if len(sample) < limits.MIN_POINTS:
        return capture.points
    centers = np.stack([shot.cam_to_world[:3, 3] for shot in capture.shots])
    middles = [np.median(each, axis=0) for each in (sample, centers)]
    sizes = [_median_distance(sample, middles[0]), _median_distance(centers, middles[1])]
    distance = np.linalg.norm(middles[0] - middles[1])
    if not sizes[0] or distance < FOREIGN_CLOUD * max(sizes):
        return capture.points
    log.warning(
        "The points are %.3g away from the cameras and only %.3g across, so they are in other "
        "coordinates, and training starts from random ones. Export both with the same offset.",
        distance,
        2 * sizes[0],
    )
    return NO_POINTS


def _strays(centers: np.ndarray) -> np.ndarray:
    """Cameras `[N]` beyond a wide gap, if they are a quarter of all at most."""
    distances = np.linalg.norm(centers - np.median(centers, axis=0), axis=1)
    outer = np.sort(distances)[len(centers) - len(centers) // 4 - 1 :]
    gaps = np.flatnonzero((outer[1:] > STRAY_GAP * outer[:-1]) & (outer[:-1] > 0))
    return distances > (outer[gaps[0]] if len(gaps) else np.inf)


def _finite_sample(points: np.ndarray) -> np.ndarray:
    sample = thinned(points, 10_000)
    return sample[(np.abs(sample) < limits.MAX_COORDINATE).all(1)]


def _median_distance(points: np.ndarray, origin: np.ndarray) -> float:
    sample = _finite_sample(points)
    distance = np.median(np.linalg.norm(sample - origin, axis=1)) if len(sample) else 0.0
    return float(distance) if distance > 1e-30 else 0.0


def usable_points(points: Points, frame: WorldFrame) -> Points:
    """The finite and distinct points, in order, as float32 in the training frame."""
    with np.errstate(over="ignore", invalid="ignore"):
        xyz = frame.to_training(points.xyz).astype(np.float32)
    keep = np.abs(xyz).max(1) < FARTHEST_POINT
    if not keep.all():
        log.warning("Dropped %s with no finite position.", counted(int((~keep).sum()), "point"))
    order = np.lexsort(xyz.T)
    keep[order[1:][(xyz[order[1:]] == xyz[order[:-1]]).all(1)]] = False
    return Points(xyz[keep], points.rgb[keep])


def random_points(
    cameras: Sequence[Camera], count: int, depth_range: Sequence[float] | None = None
) -> Points:
    """Grey points, each in the view of some camera, and the same at every call."""
    rng = np.random.default_rng(0)
    poses = np.stack([camera.cam_to_world for camera in cameras])
    views = np.array([(c.width, c.height, c.fx, c.fy, c.cx, c.cy) for c in cameras])
    chosen = rng.integers(len(cameras), size=count)
    size, focal, principal = np.split(views[chosen], 3, axis=1)
    slopes = (rng.random((count, 2)) * size - principal) / focal

    subject = None if depth_range else subject_depths(poses)
    if subject is None:
        near, far = np.log(depth_range or (0.2, 10))  # if nothing tells the distance, try many
        depths = np.exp(rng.uniform(near, far, count))
    else:
        depths = subject[chosen] * rng.uniform(0.5, 1.5, count)
    local = np.column_stack([slopes, np.ones(count)]) * depths[:, None]
    xyz = np.einsum("nij,nj->ni", poses[chosen, :3, :3], local) + poses[chosen, :3, 3]
    return Points(xyz.astype(np.float32), np.full((count, 3), 128, np.uint8))


def subject_depths(poses: np.ndarray) -> np.ndarray | None:
    """For each camera `[N]`, the depth at which the optical axes meet, if they do."""
    near = ~_strays(poses[:, :3, 3])
    centers, forwards = poses[:, :3, 3], poses[:, :3, 2]
    across = np.eye(3) - forwards[near, :, None] * forwards[near, None]
    if np.linalg.eigvalsh(across.mean(0))[0] < 0.005:  # parallel to within about 4°
        return None
    subject = np.linalg.solve(across.sum(0), np.einsum("nij,nj->i", across, centers[near]))
    depths = ((subject - centers) * forwards).sum(1)
    if np.quantile(depths[near], 0.2) < 0.1:  # many cameras face away from it, as in a room
        return None
    return depths.clip(0.1, None)
