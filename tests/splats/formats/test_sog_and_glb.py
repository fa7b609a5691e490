"""Our SOG and glTF files, as splat-transform and Khronos's validator see them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from splatlab.geometry import sh
from splatlab.geometry.camera import Camera
from splatlab.geometry.rotations import quat_to_matrix
from splatlab.geometry.upright import look_at
from splatlab.splats.formats import read_splats, write_glb, write_sog
from splatlab.splats.formats.quantization import Visibility, fit_palette
from splatlab.splats.formats.sog import encoding_device
from tests.splats.formats.reference import (
    FRAME,
    SURVEY_FRAME,
    assert_close,
    in_input_frame,
    needs_splat_transform,
    random_gaussians,
    read_with_plyfile,
    splat_transform,
)
from tests.viewer.scenes import DEVICES

VALIDATOR = Path(sys.prefix, "node/node_modules/gltf-validator")  # as .ci/run installs it
VALIDATE = """require(process.argv[1]).validateBytes(fs.readFileSync(process.argv[2]))
    .then(report => console.log(JSON.stringify(report.issues.messages)))"""


def assert_same_splats(read, expected, tolerance):
    """In any order."""
    rows = torch.cdist(expected.means.double(), read.means.double()).argmin(1)
    read = read.map(lambda values: values[rows])
    assert_close(read.means, expected.means, tolerance / 50)
    assert_close(quat_to_matrix(read.quats), quat_to_matrix(expected.quats), tolerance)
    assert_close(read.logit_opacities.sigmoid(), expected.logit_opacities.sigmoid(), tolerance / 10)
    for name in ("log_scales", "sh_dc", "sh_rest"):
        assert_close(getattr(read, name), getattr(expected, name), tolerance)


@needs_splat_transform
@pytest.mark.parametrize(
    ("write", "name", "tolerance"), [(write_sog, "a.sog", 0.05), (write_glb, "a.glb", 1e-4)]
)
def test_splat_transform_reads_the_same_splats(tmp_path, write, name, tolerance):
    gaussians = random_gaussians()
    assert write(tmp_path / name, gaussians, FRAME, antialiased=True) == 50
    converted = splat_transform(tmp_path / name)
    assert_same_splats(read_with_plyfile(converted), in_input_frame(gaussians, FRAME), tolerance)
    assert (b"SplatRenderMode: mip" in converted.read_bytes()) == (name == "a.sog")


@pytest.mark.skipif(not VALIDATOR.is_dir(), reason="needs gltf-validator: see .ci/run")
def test_the_validator_finds_no_fault_in_what_it_knows(tmp_path):
    write_glb(tmp_path / "a.glb", random_gaussians(), FRAME)
    command = ["node", "-e", VALIDATE, VALIDATOR, tmp_path / "a.glb"]
    issues = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    # It predates the extension, and so knows neither its name nor those of its attributes.
    unknown = [issue for issue in issues if "KHR_gaussian_splatting" in json.dumps(issue)]
    assert issues == unknown
    assert {i["code"] for i in unknown} == {
        "UNSUPPORTED_EXTENSION",
        "MESH_PRIMITIVE_INVALID_ATTRIBUTE",
    }


@DEVICES
@pytest.mark.parametrize("degree", [0, 1, 3])
def test_a_far_scene_comes_back_from_sog_without_its_non_finite_splat(tmp_path, device, degree):
    gaussians = random_gaussians(degree=degree)
    gaussians.log_scales[0] = torch.nan
    assert write_sog(tmp_path / "a.sog", gaussians, SURVEY_FRAME, device=device) == 49
    read = read_splats(tmp_path / "a.sog", SURVEY_FRAME).gaussians
    assert_same_splats(read, gaussians.map(lambda values: values[1:]), 0.05)


@DEVICES
def test_the_palette_is_fitted_to_the_directions_that_the_cameras_see(device):
    gaussians = random_gaussians(rows=4000).map(lambda values: values.to(device))
    gaussians.log_scales.fill_(-4)
    eyes = [np.array([x, 0, -6.0]) for x in np.linspace(-1, 1, 8)]
    poses = [look_at(eye, np.zeros(3), np.array([0, -1.0, 0])) for eye in eyes]
    cameras = [Camera(32, 32, 70, 70, 16, 16, pose) for pose in poses]
    directions = torch.nn.functional.normalize(gaussians.means.cpu() - torch.tensor([0, 0, -6]))
    basis = sh.basis(3, directions)[:, 1:, None].to(device)

    def color_error(cameras):
        palette = fit_palette(gaussians.sh_rest, Visibility.of(gaussians, cameras, False))
        difference = palette.codebook[palette.levels][palette.labels] - gaussians.sh_rest
        return ((basis * difference).sum(1) + sh.DC * palette.dc_shifts).square().mean().sqrt()

    assert color_error(cameras) < 0.3 * color_error([])


def test_splats_too_many_for_the_gpu_are_encoded_on_the_cpu(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10_000, 10_000))
    splats = random_gaussians(20)  # which alone would fit
    assert (
        encoding_device(splats, torch.device("cuda")).type == "cpu" and "on the CPU" in caplog.text
    )
