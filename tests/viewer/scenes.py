"""A scene whose picture tells which way is up: a red ball above a green one, on blue ground."""

import math

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from splatlab.geometry.frame import WorldFrame
from splatlab.geometry.sh import rgb_to_dc
from splatlab.splats.formats import write_ply
from splatlab.splats.gaussians import Gaussians
from tests.data.captures import ring, write_colmap
from tests.run.runs import run

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
MARKUP = "<img src=x onerror=alert(1)>**b**.png"
NAMES = (MARKUP, "b.png", "c.png", "d.png", "e.png", "f.png")  # the first and fifth are held out
LEVEL, TILTED = np.eye(3), Rotation.from_euler("xy", (115, 20), degrees=True).as_matrix()
FAR = np.array([500_000.0, 4_000_000.0, 0.0])


def splats(means, colors=0.5, sizes=0.1):
    count = len(means)
    return Gaussians(
        torch.tensor(means).float(),
        torch.tensor(np.log(sizes)).float().expand(count, 3).clone(),
        torch.tensor([1.0, 0, 0, 0]).repeat(count, 1),
        torch.full((count,), 4.0),
        rgb_to_dc(torch.tensor(colors).float()).expand(count, 3)[:, None].clone(),
        torch.zeros(count, 15, 3),
    )


def snowman(rotation=LEVEL):
    """Up is `rotation[:, 2]`."""
    rng = np.random.default_rng(0)
    ground = np.column_stack([rng.uniform(-1.2, 1.2, (200, 2)), np.full(200, -0.6)])
    balls = [rng.normal((0, 0, height), 0.1, (40, 3)) for height in (0, 0.7)]
    colors = np.repeat([(0, 0, 1), (0, 1, 0), (1, 0, 0)], (200, 40, 40), 0)
    return splats(np.concatenate([ground, *balls]) @ rotation.T, colors, 0.07)


def save_ply(path, gaussians, origin=(0, 0, 0), scale=1.0):
    write_ply(path, gaussians, WorldFrame(np.array(origin, float), 1 / scale))
    return path


def snowman_run(folder, *overrides):
    """A run of it, tilted and far from the origin. From above, its ground is magenta."""
    move = np.block([[TILTED, FAR[:, None]], [np.zeros(3), 1]])
    gaussians = snowman(TILTED)
    x, y, z = TILTED[:, 2]
    gaussians.sh_rest[:200, :3, 0] = 5 * torch.tensor([y, -z, x])
    points = gaussians.means[::10].double().numpy() + FAR
    poses = [move @ pose for pose in ring(len(NAMES))]
    scene = write_colmap(folder / "scene", NAMES, poses=poses, points=points)
    start = f"model.init_ply={save_ply(folder / 'start.ply', gaussians, FAR)}"
    fixed = ("trainer.max_steps=0", "data.grid=2", "model.sh_degree=3")
    run(scene, folder / "run", start, *fixed, *overrides)
    return folder / "run"


def places(image):
    """Where red, green and blue are, as (x, y) in 0..1, or NaN for what is not there."""
    image = np.asarray(image).astype(int)[..., :3]
    height, width = image.shape[:2]
    found = []
    for channel in range(3):
        y, x = np.nonzero(image[..., channel] - np.delete(image, channel, 2).max(2) > 170)
        is_there = len(x) > width * height / 1000
        found.append((x.mean() / width, y.mean() / height) if is_there else (math.nan, math.nan))
    return np.array(found)


def is_upright_and_framed(image):
    (red_x, red_y), (green_x, green_y), (_, blue_y) = places(image)
    is_centred = abs(red_x - 0.5) < 0.05 and abs(green_x - 0.5) < 0.05
    return is_centred and 0.1 < red_y < green_y - 0.04 and red_y + 0.15 < blue_y < 0.9
