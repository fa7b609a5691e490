"""The names of `import splatlab`, and the scripts in `examples/`."""

import re
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import splatlab
from splatlab import SplatlabError
from splatlab.splats.strategies.default import DefaultStrategy
from tests.data import captures
from tests.run.runs import EVENTFUL, QUICK, arguments, metrics_of
from tests.run.test_nerf import TINY

ROOT = Path(__file__).parents[2]
FAR = np.array([500_000.0, 4_000_000.0, 0.0])


@pytest.fixture(scope="module")
def result(scene, tmp_path_factory):
    out = tmp_path_factory.mktemp("api")
    return splatlab.train(*arguments(scene, out, *EVENTFUL, "model.background=black"))


def poses(result):
    return np.stack([camera.cam_to_world for camera in result.cameras])


def render(result, index):
    options = {"antialiased": result.antialiased, "near": result.near}
    return splatlab.rasterize(result.gaussians, result.cameras[index], **options)


def ring_of_cameras(shift=0.0, scale=1.0):
    matrices = np.stack(captures.ring(4))
    matrices[:, :3, 3] = scale * matrices[:, :3, 3] + shift
    return [splatlab.Camera(48, 32, 50, 52, 23, 17, pose) for pose in matrices]


def test_importing_is_lazy_and_every_name_is_documented():
    code = "import sys, splatlab.cli; assert not {'torch', 'hydra'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
    page = (ROOT / "docs/api.md").read_text()
    for name in splatlab.__all__:
        assert getattr(splatlab, name).__name__ == name
        assert re.search(rf"`{name}\b", page), name
    assert not hasattr(splatlab, "fit")


def test_train_and_load_agree(result):
    loaded = splatlab.load(str(result.folder))
    assert result.metrics == loaded.metrics == metrics_of(result.folder)
    torch.testing.assert_close(loaded.gaussians, result.gaussians, rtol=0, atol=0)
    np.testing.assert_allclose(poses(loaded), poses(result), atol=1e-5)
    assert loaded.photo_names == result.photo_names == list(captures.NAMES)
    assert loaded.held_out == result.held_out == [0]
    assert 1e-4 < np.abs(poses(result) - captures.ring(4)).max() < 0.5  # refined


def test_a_file_has_the_same_splats_and_nothing_else(result):
    file = splatlab.load(result.folder / "splats.ply")
    assert (file.metrics, file.cameras, file.folder) == ({}, [], None)
    torch.testing.assert_close(file.gaussians.means, result.gaussians.means)
    torch.testing.assert_close(file.gaussians.log_scales, result.gaussians.log_scales)


@pytest.mark.parametrize(("shift", "scale"), [(0.0, 1.0), (FAR, 1.0), (0.0, 1e-3)])
def test_from_images_in_memory_to_the_runs_own_render(tmp_path, shift, scale):
    cameras = ring_of_cameras(shift, scale)
    images = torch.stack([torch.from_numpy(captures.noise(i)) / 255 for i in range(4)])
    points = scale * captures.POINTS + shift
    scene = splatlab.write_scene(str(tmp_path / "scene"), cameras, images, points)
    result = splatlab.train(*arguments(scene, tmp_path / "run", "model.antialiased=true"))
    given = np.stack([camera.cam_to_world for camera in cameras])
    np.testing.assert_allclose(poses(result), given, rtol=0, atol=1e-6 * scale)

    pair = np.asarray(Image.open(tmp_path / "run/renders/000000.png")).astype(int)
    photo, rendered = pair[:, :48], pair[:, -48:]
    assert np.array_equal(photo, captures.noise(0)) and rendered.max() > 20
    assert np.abs(255 * render(result, 0).rgb.numpy() - rendered).max() <= 1

    splatlab.save(tmp_path / "saved.ply", result.gaussians, antialiased=True)
    again = splatlab.load(tmp_path / "saved.ply")
    assert again.antialiased
    means = (again.gaussians.means, result.gaussians.means)
    torch.testing.assert_close(*means, rtol=0, atol=1e-5 * scale)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": [captures.noise(0)] * 3}, "not 4 for 3"),
        ({"images": [captures.noise(0).transpose(2, 0, 1)] * 4}, r"needs \[32, 48, 3 or 4\]"),
        ({"images": [captures.noise(0).astype(float)] * 4}, "floats from 0 to 1"),
        ({"cameras": [replace(ring_of_cameras()[0], cam_to_world=2 * np.eye(4))] * 4}, "rotate"),
        ({"points": np.zeros((5, 2))}, r"\[N, 3\]"),
    ],
)
def test_bad_arrays_are_named_and_leave_no_scene(tmp_path, change, message):
    given = {"cameras": ring_of_cameras(), "images": [captures.noise(0)] * 4} | change
    with pytest.raises(SplatlabError, match=message):
        splatlab.write_scene(tmp_path / "scene", **given)
    assert not list(tmp_path.iterdir())


def test_the_splats_need_no_scene_and_the_cameras_find_a_moved_one(scene, tmp_path):
    own = shutil.copytree(scene, tmp_path / "scene")
    splatlab.train(*arguments(own, tmp_path / "run"))
    own.rename(tmp_path / "moved")
    loaded = splatlab.load(tmp_path / "run")
    assert loaded.gaussians.rows == loaded.metrics["num_gaussians"]
    with pytest.raises(SplatlabError, match="If the scene has moved"):
        loaded.cameras  # noqa: B018
    assert len(splatlab.load(tmp_path / "run", f"data.path={tmp_path / 'moved'}").cameras) == 4


@dataclass
class Halving(DefaultStrategy):
    def after_step(self, state, context):
        if context.step == 1:
            state.remove(torch.arange(state.count) % 2 == 0)


def test_a_notebook_edits_a_config_and_trains_in_any_thread(scene):
    config = splatlab.compose([*QUICK, f"data.path={scene}", "trainer.save=false"])
    config.strategy = Halving()
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(splatlab.train, config=config).result()
    assert result.gaussians.rows == 6 and result.folder.is_relative_to(Path.cwd())


def test_a_nerf_has_cameras_and_no_splats(scene, tmp_path):
    far = captures.write_colmap(
        tmp_path / "far",
        poses=[camera.cam_to_world for camera in ring_of_cameras(FAR)],
        points=captures.POINTS + FAR,
    )
    result = splatlab.train(*arguments(scene, tmp_path / "run", *TINY, f"data.more_paths=[{far}]"))
    given = [camera.cam_to_world for camera in ring_of_cameras() + ring_of_cameras(FAR)]
    for each in (result, splatlab.load(result.folder)):
        np.testing.assert_allclose(poses(each), given, rtol=0, atol=1e-5)
        with pytest.raises(SplatlabError, match="no splats"):
            each.gaussians  # noqa: B018


def test_wrong_calls_are_explained(result, tmp_path):
    with pytest.raises(SplatlabError, match="each override as a string"):
        splatlab.train(["seed=1"])
    with pytest.raises(SplatlabError, match="either overrides or config"):
        splatlab.train("seed=1", config=splatlab.compose())
    with pytest.raises(SplatlabError, match=r"must be a \.ply"):
        splatlab.save(tmp_path / "a.spz", result.gaussians)
    with pytest.raises(SplatlabError, match="does not exist"):
        splatlab.load(tmp_path / "none")


def example(name, *argv):
    runpy.run_path(ROOT / "examples" / name)["main"](*map(str, argv))


def test_the_example_that_edits_and_renders(result, capsys):
    example("edit_and_render.py", result.folder, "edited.ply")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert losses[-1] < 0.8 * losses[0]
    assert 0 < splatlab.load("edited.ply").gaussians.rows < result.gaussians.rows


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_example_with_its_own_trainer(scene, capsys, accelerator):
    chosen = [f"trainer.accelerator={accelerator}", "kernels.prefer_cuda_raster=true"]
    example("own_trainer.py", *QUICK, f"data.path={scene}", "trainer.log_every=2", *chosen)
    assert re.search(r"\.ckpt: 12 splats, \d", capsys.readouterr().out)
    header = Path("outputs/own_trainer/version_0/metrics.csv").read_text().splitlines()[0]
    assert {"train/loss", "val/psnr"} <= set(header.split(",")) and "lr-" in header
