"""`--crop auto` and `--clean`, on photos of a known scene."""

import numpy as np
import pytest
import torch

from splatlab.data.colmap_writer import write_colmap
from splatlab.geometry.camera import Camera
from splatlab.geometry.upright import look_at
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.renderer import SplatRenderer
from tests.data.captures import save
from tests.export.commands import export
from tests.splats.formats.reference import read_with_plyfile
from tests.viewer.scenes import DEVICES, save_ply, splats

UP = np.array([0.0, 0, 1])
EYES = [np.array([3 * np.cos(a), 3 * np.sin(a), 2]) for a in np.arange(12) * np.pi / 6]
CAMERAS = [Camera(48, 48, 48, 48, 24, 24, look_at(eye, np.zeros(3), UP)) for eye in EYES]


def parts():
    rng, axis = np.random.default_rng(0), np.linspace(-4, 4, 21)
    ground = np.stack(np.meshgrid(axis, axis, 0), -1).reshape(-1, 3)
    around = rng.uniform(0, 2 * np.pi, 60)
    return {
        "ground": splats(ground, rng.uniform(0, 0.4, (441, 3)), (0.3, 0.3, 0.01)),
        "subject": splats(rng.normal((0, 0, 0.3), 0.15, (60, 3)), (0, 1, 0)),
        "backdrop": splats(30 * np.column_stack([np.cos(around), np.sin(around), 0 * around])),
        "twig": splats(0.6 * EYES[4][None] - (0, 0, 0.2), 1.0, 0.08),
        "floater": splats(0.7 * EYES[1][None] + (0, 0, 0.1), (1, 0, 1), 0.06),
        "buried": splats([(0, 0, -0.3)], sizes=0.01),
    }


def joined(*sets):
    return Gaussians(*map(torch.cat, zip(*sets, strict=True)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The photos show the twig, and not the floater."""
    folder, names = tmp_path_factory.mktemp("scene"), [f"{i}.png" for i in range(len(CAMERAS))]
    real = joined(*(part for name, part in parts().items() if name != "floater"))
    render = SplatRenderer.on(torch.device("cpu"), real)
    for name, camera in zip(names, CAMERAS, strict=True):
        save(folder / "images" / name, render(camera).rgb)
    points = real.means.double().numpy()
    write_colmap(folder / "sparse/0", names, CAMERAS, points, np.zeros(points.shape, np.uint8))
    save_ply(folder / "a.ply", joined(*parts().values()))
    return folder


def kept_shares(path):
    means = read_with_plyfile(path).means
    return {
        name: float((torch.cdist(part.means.double(), means).amin(1) < 1e-4).double().mean())
        for name, part in parts().items()
    }


def test_auto_keeps_what_the_cameras_look_at(folder, tmp_path):
    assert export(folder / "a.ply", tmp_path, "--crop", "auto", f"data.path={folder}") == 0
    kept = kept_shares(tmp_path / "splats.ply")
    assert kept["subject"] == 1 and kept["backdrop"] == 0 and 0.1 < kept["ground"] < 0.6


def test_auto_keeps_the_top_of_a_tower_that_no_photo_frames(folder, tmp_path):
    tower = splats(np.linspace((0, 0, 0.5), (0, 0, 4), 40))
    ply = save_ply(tmp_path / "a.ply", joined(*parts().values(), tower, splats([(0, 0, 6)])))
    assert export(ply, tmp_path, "--crop=auto", "--format=ply", f"data.path={folder}") == 0
    assert read_with_plyfile(tmp_path / "splats.ply").means[:, 2].max() == pytest.approx(4)


def test_auto_without_cameras_leaves_out_the_far_backdrop(folder, tmp_path):
    assert export(folder / "a.ply", tmp_path, "--crop=auto") == 0
    kept = kept_shares(tmp_path / "splats.ply")
    assert kept["subject"] == 1 and kept["backdrop"] == 0


@DEVICES
def test_clean_removes_a_floater_and_what_is_hidden_but_not_a_twig(folder, tmp_path, device):
    settings = (f"data.path={folder}", f"trainer.accelerator={device}")
    assert export(folder / "a.ply", tmp_path, "--clean", *settings) == 0
    kept = kept_shares(tmp_path / "splats.ply")
    assert (kept["floater"], kept["buried"], kept["twig"]) == (0, 0, 1)
    assert kept["ground"] > 0.95 and kept["subject"] > 0.6
