"""Splats to export, and plyfile's view of a splat PLY."""

import shutil
import subprocess

import numpy as np
import pytest
import torch

from splatlab.geometry.frame import WorldFrame
from splatlab.splats.gaussians import Gaussians

FRAME = WorldFrame(np.array([3.0, -2.0, 1.0]), 0.25)
SURVEY_FRAME = WorldFrame(np.array([500_000.3, 4_000_000.7, 12.0]), 0.05)
needs_splat_transform = pytest.mark.skipif(
    not shutil.which("splat-transform"),
    reason="needs splat-transform on PATH: npm install -g @playcanvas/splat-transform",
)


def splat_transform(path, name="converted.ply", *options):
    converted = path.with_name(name)
    command = ["splat-transform", "--quiet", "--overwrite", "--gpu=cpu", *options, path, converted]
    subprocess.run(command, check=True, timeout=60)
    return converted


def random_gaussians(rows=50, degree=3):
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return 2 * torch.rand(rows, *shape, generator=generator) - 1

    rest = 0.9 * draw((degree + 1) ** 2 - 1, 3)
    return Gaussians(draw(3), 2 * draw(3) - 4, draw(4), 3 * draw(), 1.5 * draw(1, 3), rest)


def in_input_frame(gaussians, frame):
    """Float64, with unit quaternions."""
    splats = gaussians.map(torch.Tensor.double)
    return splats._replace(
        means=torch.from_numpy(frame.to_input(splats.means.numpy())),
        log_scales=(splats.log_scales.exp() / frame.scale).log(),
        quats=splats.quats / splats.quats.norm(dim=1, keepdim=True),
    )


def read_with_plyfile(path):
    vertex = pytest.importorskip("plyfile").PlyData.read(path)["vertex"].data

    def columns(*names):
        return torch.tensor([vertex[name].tolist() for name in names], dtype=torch.float64).T

    bases = sum(name.startswith("f_rest_") for name in vertex.dtype.names) // 3
    rest = [columns(*(f"f_rest_{c * bases + k}" for c in range(3))) for k in range(bases)]
    return Gaussians(
        columns("x", "y", "z"),
        columns("scale_0", "scale_1", "scale_2"),
        columns("rot_0", "rot_1", "rot_2", "rot_3"),
        columns("opacity")[:, 0],
        columns("f_dc_0", "f_dc_1", "f_dc_2")[:, None],
        torch.stack(rest, 1) if rest else torch.zeros(len(vertex), 0, 3, dtype=torch.float64),
    )


def assert_close(actual, expected, tolerance=1e-6):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, check_dtype=False)
