"""`splatlab export`: its options, and what it may replace."""

import json
import re
import shutil
from contextlib import suppress

import numpy as np
import pytest
import torch

from splatlab.cli import main
from splatlab.data.decode import decode
from splatlab.geometry.frame import WorldFrame
from splatlab.run.saved_splats import open_splats
from splatlab.splats.formats import read_splats
from tests.data.captures import import_pycolmap
from tests.export.commands import export, psnr, stills
from tests.splats.formats.reference import read_with_plyfile
from tests.viewer.scenes import DEVICES, FAR, TILTED, save_ply
from tests.viewer.scenes import snowman as snowman_splats

AS_STORED = WorldFrame(np.zeros(3), 1.0)


def centers_of(model):
    images = import_pycolmap().Reconstruction(model).images.values()
    return {image.name: image.projection_center() for image in images}


@pytest.fixture(scope="module")
def levelled(snowman, tmp_path_factory):
    out = tmp_path_factory.mktemp("levelled")
    assert export(snowman, out, "--upright", "--scale=B,e.png,25", "--format=ply,colmap") == 0
    return out


@pytest.fixture(scope="module")
def original(snowman, tmp_path_factory):
    return stills(snowman, tmp_path_factory.mktemp("original"), "--cameras=capture")


def test_a_levelled_and_scaled_ply_looks_the_same_from_the_moved_cameras(
    levelled, original, tmp_path
):
    shutil.copy(levelled / "splats.ply", tmp_path)  # as another tool has it, without its record
    moved = stills(tmp_path / "splats.ply", tmp_path / "moved", f"--cameras={levelled}/sparse/0")
    assert original.std() > 50 and psnr(moved, original) > 50


def test_it_is_level_and_in_the_unit_that_was_asked_for(levelled):
    centers = centers_of(levelled / "sparse/0")
    assert np.linalg.norm(centers["b.png"] - centers["e.png"]) == pytest.approx(25)
    heights = -read_with_plyfile(levelled / "splats.ply").means[:, 1]
    ground, top = heights[:200], heights[240:]
    assert ground.std() < 0.01 * (top.mean() - ground.mean())


def test_the_record_maps_the_inputs_coordinates_to_the_exports(levelled):
    record = json.loads((levelled / "splats.ply.transform.json").read_text())
    given = snowman_splats(TILTED).means.double().numpy() + FAR
    moved = record["scale"] * given @ np.transpose(record["rotation"]) + record["translation"]
    np.testing.assert_allclose(read_with_plyfile(levelled / "splats.ply").means, moved, atol=1e-4)


def test_what_was_moved_still_fits_the_scene_and_the_run(snowman, levelled, original, tmp_path):
    scene = f"data.path={snowman.parent / 'scene'}"
    of_file = stills(levelled / "splats.ply", tmp_path / "a", "--cameras=capture", scene)
    of_run = stills(snowman, tmp_path / "b", f"--cameras={levelled}")
    assert min(psnr(of_file, original), psnr(of_run, original)) > 50


def test_a_second_export_adds_to_the_record(levelled, tmp_path):
    assert export(levelled / "splats.ply", tmp_path, "--scale=2", "--format=ply") == 0
    first, second = (
        json.loads((folder / "splats.ply.transform.json").read_text())
        for folder in (levelled, tmp_path)
    )
    assert second["upright"] and second["scale"] == pytest.approx(2 * first["scale"])
    np.testing.assert_allclose(second["translation"], 2 * np.array(first["translation"]))


def test_a_box_is_in_the_exported_coordinates(snowman, tmp_path):
    box = "-2,-3,-2,2,-0.7,2"  # the red ball, 0.7 up before the scale
    assert export(snowman, tmp_path, "--upright", "--scale=2", "--crop", box, "--sh-degree=1") == 0
    kept = read_with_plyfile(tmp_path / "splats.ply")
    assert kept.sh_rest.shape == (40, 3, 3) and (kept.sh_dc[:, 0].argmax(1) == 0).all()


@DEVICES
def test_each_file_is_listed_with_its_size_and_its_cost(snowman, tmp_path, caplog, device):
    formats = "--format=ply,splat,sog,glb"
    assert export(snowman, tmp_path, formats, "--upright", f"trainer.accelerator={device}") == 0
    lines = re.findall(r"splats\.(\w+): 280 splats.*, (\S+)kB .* costs (\S+) dB", caplog.text)
    sizes, costs = ({line[0]: float(line[i]) for line in lines} for i in (1, 2))
    for name, size in sizes.items():
        assert size == pytest.approx((tmp_path / f"splats.{name}").stat().st_size / 1e3, rel=0.01)
    assert costs["ply"] == costs["glb"] == 0 and abs(costs["sog"]) < 0.1

    def score(path):
        saved = open_splats(path, [f"data.path={snowman.parent / 'scene'}", "data.test_every=4"])
        photos = [saved.scene.photos[index] for index in saved.scene.test_ids]
        render = saved.renderer()
        return np.mean([psnr(render(p.camera).rgb, decode(p.source).rgb.numpy()) for p in photos])

    lost = score(tmp_path / "splats.ply") - score(tmp_path / "splats.splat")
    assert abs(lost) > 0.05 and costs["splat"] == pytest.approx(lost, abs=0.01)


@pytest.mark.parametrize("suffix", ["ply", "spz", "sog", "splat", "glb"])
def test_any_splat_file_is_converted_without_a_run(tmp_path, suffix):
    source = save_ply(tmp_path / "a.ply", snowman_splats(TILTED))
    assert main(["export", str(source), f"--format={suffix}"]) == 0
    assert export(tmp_path / f"a-export/splats.{suffix}", tmp_path / "b", "--upright") == 0
    assert {file.suffix for file in (tmp_path / "b").iterdir()} == {
        ".ply",
        ".spz",
        ".splat",
        ".json",
    }
    splats = read_splats(tmp_path / "b/splats.ply", AS_STORED).gaussians
    red, _, blue = (splats.means[splats.sh_dc[:, 0].argmax(1) == c] for c in range(3))
    assert blue[:, 1].std() < 0.05 and red[:, 1].mean() < blue[:, 1].mean() - 1


def test_a_users_file_is_never_replaced_unasked(tmp_path, capsys):
    source = save_ply(tmp_path / "splats.ply", snowman_splats())
    folder, command = tmp_path / "splats-export", ["export", str(source)]
    assert main([*command, "--scale=2"]) == main(command) == 0  # its own last export gives way
    assert not list(folder.glob("*.json"))
    (folder / "splats.spz").write_text("mine")
    assert main(command) == export(source, folder) == 1
    assert capsys.readouterr().err.count("--overwrite") == 2
    assert (folder / "splats.spz").read_text() == "mine"
    assert main([*command, "--overwrite"]) == 0
    assert export(source, tmp_path, "--overwrite") == 1
    assert "its own input" in capsys.readouterr().err


def test_a_run_needs_none_of_its_own_classes(snowman, tmp_path):
    checkpoint = torch.load(snowman / "checkpoints/last.ckpt")
    checkpoint["config"]["strategy"] = {"_target_": "gone.Strategy", "own_key": 1}
    torch.save(checkpoint, tmp_path / "a.ckpt")
    assert export(tmp_path / "a.ckpt", tmp_path / "export") == 0
    assert stills(tmp_path / "a.ckpt", tmp_path / "stills", "--only=0").any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--scale=b,z,1", "no photo is named z"),
        ("--scale=b,b.png,1", "from one spot"),
        ("--scale=0", "a factor above 0"),
        ("--crop=1,1,1,0,0,0", "the lower and the upper corner"),
        ("--crop=7,7,7,8,8,8 --upright", "The subject is in --crop=-"),
        ("--up=z", "add --upright"),
        ("--format=obj", "'obj' is not one of"),
        ("--out=a.sog", "--format chooses"),
    ],
)
def test_mistakes_are_named(snowman, tmp_path, capsys, arguments, message):
    with suppress(SystemExit):
        export(snowman, tmp_path, *arguments.split())
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize("option", ["--clean", "--format=colmap", "--scale=a,b,1", "--psnr"])
def test_what_needs_cameras_asks_for_the_scene(snowman, tmp_path, capsys, option):
    assert export(snowman / "splats.ply", tmp_path, option) == 1
    assert "data.path=DIR" in capsys.readouterr().err and not list(tmp_path.iterdir())
