"""Photograph the still life: cameras, photos, seed points and the flaws of a real capture."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from splatlab.data.demo.lenses import DemoLens, directions, lens_like
from splatlab.data.demo.solids import unit
from splatlab.data.demo.still_life import BACKDROP_RADIUS, GAMMA, trace
from splatlab.data.lens import Lens
from splatlab.geometry.camera import Camera

_HELD_OUT_EVERY = 8
_DISTANCE = 3.4
_FOCAL = 1.15  # in photo widths
_SEED_POINTS = 1400
_RAYS_AT_ONCE = {"cpu": 2**18, "cuda": 2**21}  # a GPU's time goes into launching kernels
# Five samples a pixel, no two in one row or column.
_SUBPIXELS = ((0.1, 0.3), (0.3, 0.9), (0.5, 0.5), (0.7, 0.1), (0.9, 0.7))


def orbit(views: int, size: int) -> list[Camera]:
    """Cameras once round the scene, 24° to 58° above the ground, at varied distances."""
    cameras = []
    for index in range(views):
        # Irrational strides spread the views evenly, whatever their number.
        height, reach, aim = (0.35 + index * np.array([0.618034, 0.414214, 0.732051])) % 1
        azimuth, elevation = 2 * np.pi * index / views - 0.5, np.radians(24 + 34 * height)
        back = np.array([np.cos(azimuth), -np.tan(elevation), np.sin(azimuth)]) * np.cos(elevation)
        right = np.array([-np.sin(azimuth), 0, np.cos(azimuth)])
        target = (0, -0.2, 0) + 0.3 * (aim - 0.5) * right
        pose = np.eye(4)
        pose[:3, :3] = np.stack([right, np.cross(right, back), -back], 1)
        pose[:3, 3] = target + _DISTANCE * (0.9 + 0.2 * reach) * back
        cameras.append(Camera(size, size, _FOCAL * size, _FOCAL * size, size / 2, size / 2, pose))
    return cameras


def lenses(cameras: Sequence[Camera], kind: DemoLens) -> list[Lens]:
    """The held-out photos stay pinhole, so that scores compare across lenses."""
    return [
        lens_like(camera, kind if index % _HELD_OUT_EVERY else DemoLens.pinhole)
        for index, camera in enumerate(cameras)
    ]


def photograph(
    camera: Camera,
    response: np.ndarray,
    device: str,
    backdrop: bool = False,
    lens: Lens | None = None,  # in place of the camera's own
) -> np.ndarray:
    """An antialiased photo `[H, W, 3]` uint8, under one row of `responses`."""
    lens, pose = lens or lens_like(camera, DemoLens.pinhole), camera.cam_to_world
    rows, columns = (torch.arange(n, device=device) for n in (lens.height, lens.width))
    corners = torch.stack(torch.meshgrid(columns, rows, indexing="xy")).flatten(1)
    subpixels = torch.tensor(_SUBPIXELS, device=device).T[..., None]
    parts = []
    for part in corners.split(_RAYS_AT_ONCE[device] // len(_SUBPIXELS), 1):
        samples, _ = _trace_pixels(lens, pose, (part[:, None] + subpixels).flatten(1), backdrop)
        parts.append(samples.unflatten(1, (len(_SUBPIXELS), -1)).mean(1))
    light = torch.cat(parts, 1)

    off_axis = (corners[0] + 0.5 - lens.cx) ** 2 + (corners[1] + 0.5 - lens.cy) ** 2
    falloff = (off_axis - off_axis.mean()) / (lens.cx**2 + lens.cy**2)
    stops = light.new_tensor(response[:3, None]) - float(response[3]) * falloff
    return _encode(light * stops.exp2()).reshape(lens.height, lens.width, 3)


def seed_points(cameras: Sequence[Camera], backdrop: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Points `[N, 3]` near lit surfaces that the cameras see, and their colours `[N, 3]` uint8.

    The backdrop gets none, as a sky gets none from structure from motion.
    """
    random = np.random.default_rng(0)
    tries = 4 * _SEED_POINTS // len(cameras) + 1
    hits = []
    for camera in cameras:
        pixels = torch.from_numpy(random.random((2, tries)) * camera.width).float()
        lens = lens_like(camera, DemoLens.pinhole)
        hits.append(_trace_pixels(lens, camera.cam_to_world, pixels, backdrop))
    light, points = (torch.cat(parts, 1) for parts in zip(*hits, strict=True))
    colors = _encode(light)
    is_near = points.norm(dim=0).numpy() < BACKDROP_RADIUS / 2
    chosen = random.permutation(np.flatnonzero((colors.max(1) > 24) & is_near))[:_SEED_POINTS]
    return points.T.numpy()[chosen] + random.normal(0, 0.003, (len(chosen), 3)), colors[chosen]


def responses(views: int, exposure: float) -> np.ndarray:
    """`[V, 4]` in stops: the gains of red, green and blue, and the vignetting at a corner."""
    draws = exposure * _flaws(views, 5, seed=1)
    return np.column_stack([draws[:, :1] + 0.25 * draws[:, 1:4], 0.5 * draws[:, 4]])


def misplaced(cameras: Sequence[Camera], noise: float) -> list[Camera]:
    """The cameras, turned by `noise` radians and moved by `noise` distances on each axis."""
    result = []
    for camera, error in zip(cameras, noise * _flaws(len(cameras), 6, seed=2), strict=True):
        pose = camera.cam_to_world.copy()
        pose[:3, :3] = pose[:3, :3] @ Rotation.from_rotvec(error[:3]).as_matrix()
        pose[:3, 3] += _DISTANCE * error[3:]
        result.append(replace(camera, cam_to_world=pose))
    return result


def _flaws(views: int, columns: int, seed: int) -> np.ndarray:
    """`[V, columns]`: zero for held-out views; mean 0 and deviation 1 over the others."""
    flaws = np.zeros((views, columns))
    trained = np.arange(views) % _HELD_OUT_EVERY != 0
    if trained.sum() > 1:
        draws = np.random.default_rng(seed).normal(size=(trained.sum(), columns))
        flaws[trained] = (draws - draws.mean(0)) / draws.std(0)
    return flaws


def _trace_pixels(
    lens: Lens, pose: np.ndarray, pixels: Tensor, backdrop: bool
) -> tuple[Tensor, Tensor]:
    x, y, z = directions(lens, pixels)
    right, down, forward, center = pixels.new_tensor(pose[:3]).split(1, 1)
    return trace(center, unit(x * right + y * down + z * forward), backdrop)


def _encode(light: Tensor) -> np.ndarray:
    """Linear `[3, N]` to gamma-encoded `[N, 3]` uint8."""
    return (light.clamp(0, 1) ** (1 / GAMMA) * 255).round().byte().T.contiguous().cpu().numpy()
