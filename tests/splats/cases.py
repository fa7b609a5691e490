"""Small random splats, cameras and photos."""

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from splatlab.data.pixels import Pixels
from splatlab.geometry.camera import Camera, Poses
from splatlab.splats.backend import Update
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.stock import StockBackend

RATES = (1e-3, 5e-3, 2e-3, 5e-2, 2.5e-3, 1.25e-3)


def random_gaussians(count, degree=3, size=0.08, seed=0, dtype=torch.float32, device="cpu"):
    """Some lie outside the view, behind the camera, or are too faint or fully opaque."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(count, *shape, generator=generator, dtype=torch.float64)

    means = normal(3) * 0.7
    means[::17, 2] -= 8
    gaussians = Gaussians(
        means=means,
        log_scales=normal(3) * 0.6 + np.log(size),
        quats=normal(4),
        logit_opacities=normal() * 4,
        sh_dc=normal(1, 3),
        sh_rest=normal((degree + 1) ** 2 - 1, 3) * 0.2,
    )
    return gaussians.map(lambda value: value.to(device, dtype))


def random_camera(width, height, seed=0):
    rng = np.random.default_rng(seed)
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_rotvec(rng.normal(0, 0.15, 3)).as_matrix()
    pose[:3, 3] = pose[:3, :3] @ [0, 0, -3] + rng.normal(0, 0.1, 3)
    return Camera(width, height, 1.3 * width, 1.25 * width, 0.47 * width, 0.55 * height, pose)


def random_pixels(camera, extras=False, seed=0):
    generator = torch.Generator().manual_seed(seed)
    size = (camera.height, camera.width)
    rgb = torch.randint(256, (*size, 3), generator=generator, dtype=torch.uint8)
    if not extras:
        return Pixels(rgb)
    mask = torch.rand(size, generator=generator) > 0.002
    mask[20:29, 25:31] = False
    depth = (4 * torch.rand(size, generator=generator)).where(rgb[..., 0] > 60, 0) * 2
    depth[depth > 0] += 1
    return Pixels(
        rgb, torch.randint(256, size, generator=generator, dtype=torch.uint8), mask, depth
    )


def poses_of(cameras, like):
    return Poses.from_cam_to_world(np.stack([camera.cam_to_world for camera in cameras]), like)


def screen_splats(gaussians, camera):
    """Unpacked, so that unseen splats have rows too."""
    poses = poses_of([camera], gaussians.means)
    return StockBackend(packed=False).screen_splats(gaussians, camera, poses, gaussians.sh_degree)


def make_update(like, **changes):
    settings = {
        "number": 1,
        "learning_rates": RATES,
        "betas": (0.9, 0.999),
        "opacity_regularizer": 0.0,
        "scale_regularizer": 0.0,
        "stat_scales": None,
        "absgrad": False,
        "noise": None,
        "skip": like.new_zeros((), dtype=torch.float32),
        "regularizers": like.new_zeros(1),
    }
    return Update(**settings | changes)


def assert_near(actual, expected, tolerance, name=""):
    """Relative L2 error, against an expectation that is not all zeros."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert actual.shape == expected.shape, name
    assert expected.norm() > 0, name
    error = float((actual - expected).norm() / expected.norm())
    assert error <= tolerance, f"{name}: relative error {error:.2e}"
