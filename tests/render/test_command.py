import json
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

from splatlab.cli import main
from splatlab.data.colmap_writer import write_colmap
from splatlab.data.demo import capture
from splatlab.geometry.camera import Camera
from splatlab.render import video
from splatlab.splats.renderer import SplatRenderer
from tests.run.runs import run

CAMERAS = capture.orbit(6, 32)
SHIFT, SCALE = np.array([5e5, 4e6, 0]), 30  # of the input's coordinates


def in_input_frame(camera):
    pose = camera.cam_to_world.copy()
    pose[:3, 3] = SCALE * pose[:3, 3] + SHIFT
    return Camera(32, 32, camera.fx, camera.fy, 16, 16, pose)


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("scene"), [f"{index}.png" for index in range(6)]
    (folder / "images").mkdir()
    for name, camera in zip(names, CAMERAS, strict=True):
        photo = capture.photograph(camera, np.zeros(4), "cpu")
        Image.fromarray(photo).save(folder / "images" / name)
    points, colors = capture.seed_points(CAMERAS)
    cameras = [in_input_frame(camera) for camera in CAMERAS]
    write_colmap(folder / "sparse/0", names, cameras, SCALE * points + SHIFT, colors)
    return folder


@pytest.fixture(scope="module")
def trained(scene, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    run(scene, out, "strategy.init_opacity=0.9", "model.background=white", "model.pose_opt=true")
    return out


@pytest.fixture(autouse=True)
def empty_cwd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def render(folder, *arguments):
    return main(["render", str(folder), "trainer.accelerator=cpu", *map(str, arguments)])


def pixels(path):
    return np.asarray(Image.open(path)).astype(int)


def decoded(path):
    with pytest.importorskip("av").open(str(path)) as file:
        codec = file.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def keyframes(path, cameras):
    poses = (in_input_frame(camera).cam_to_world * (1, -1, -1, 1) for camera in cameras)
    frames = [{"file_path": f"{i}", "transform_matrix": p.tolist()} for i, p in enumerate(poses)]
    path.write_text(json.dumps({"fl_x": cameras[0].fx, "frames": frames}))
    return path


def test_a_camera_file_in_the_inputs_frame_gives_the_runs_own_render(trained, tmp_path):
    assert render(trained, "--cameras", keyframes(tmp_path / "k.json", CAMERAS), "--out", "s") == 0
    assert len(list(tmp_path.glob("s/*"))) == 6
    np.testing.assert_allclose(pixels("s/0.png"), pixels(trained / "renders/0.png")[:, 32:], atol=1)


def test_exported_cameras_are_the_captures_refined_ones(trained, scene):
    assert main(["export", str(trained), "--format", "colmap", "--out", "export"]) == 0
    for cameras, name in (("capture", "own"), ("export", "exported"), (scene, "given")):
        assert render(trained, "--cameras", cameras, "--only", 2, "--out", f"{name}.png") == 0
    np.testing.assert_allclose(pixels("exported.png"), pixels("own.png"), atol=1)
    assert np.abs(pixels("given.png") - pixels("own.png")).max() > 5


def test_depth_is_in_the_inputs_units(trained):
    assert render(trained, "--cameras", "capture", "--depth", "--out", "d.png") == 0
    depth, camera = np.load("d.npy"), CAMERAS[0]
    slopes = (np.stack(np.meshgrid(*[np.arange(32)] * 2), -1) + 0.5 - 16) / camera.fx
    descent = slopes @ camera.cam_to_world[1, :2] + camera.cam_to_world[1, 2]
    ground = SCALE * -camera.center[1] / descent
    solid = depth[24:] > 0
    assert np.median((depth / ground)[24:][solid]) == pytest.approx(1, abs=0.1)
    assert ((pixels("d.png").sum(2) > 0) == (depth > 0)).all()


def test_all_frames_share_one_depth_scale(trained):
    assert render(trained, "--cameras", "capture", "--depth", "--out", "d") == 0
    depths = np.stack([np.load(f"d/{index}.npy") for index in range(6)]).ravel()
    colors = np.stack([pixels(f"d/{index}.png") for index in range(6)]).reshape(-1, 3)
    by_depth = colors[depths.argsort()][(depths == 0).sum() :]
    assert np.abs(np.diff(by_depth, axis=0)).max() < 40
    assert (by_depth[0].argmax(), by_depth[-1].argmax()) == (0, 2)  # red to blue


@pytest.mark.parametrize("cameras", ["orbit", "capture"])
def test_a_video_shows_what_the_stills_do(trained, cameras):
    pytest.importorskip("av")
    options = ("--cameras", cameras, "--frames", 3, "--width", 64, "--height", 36)
    assert render(trained, *options) == render(trained, *options, "--out", "s") == 0
    frames, stills = (
        decoded(trained / f"{cameras}.mp4"),
        [pixels(f"s/000{i}.png") for i in range(3)],
    )
    assert frames.shape == (3, 36, 64, 3)
    assert np.abs(frames - stills).mean() < 7 < np.abs(frames[::-1] - stills).mean()


def test_a_video_keeps_its_colours_and_has_its_index_first(tmp_path):
    pytest.importorskip("av")
    images = np.broadcast_to(np.uint8([200, 40, 30]), (2, 16, 16, 3)).copy()
    video.write_video(tmp_path / "a:b.mp4", images, (16, 16), 29.97)
    np.testing.assert_allclose(decoded(tmp_path / "a:b.mp4"), images.astype(int), atol=3)
    content = (tmp_path / "a:b.mp4").read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")


def test_a_nerf_renders_too(scene, tmp_path):
    run(scene, tmp_path / "nerf", "model=nerf", "trainer.max_steps=2", "data.test_every=6")
    options = ("nerf.render_rays=300", "--cameras", "capture")
    assert render("nerf", *options, "--out", "a.png") == 0
    np.testing.assert_allclose(pixels("a.png"), pixels("nerf/renders/0.png")[:, 32:], atol=1)
    assert render("nerf", *options, "--depth", "--out", "d.png") == 0
    assert 0.1 * SCALE < np.median(np.load("d.npy")) < 30 * SCALE


def test_nothing_is_replaced_unasked(trained, tmp_path, capsys):
    (tmp_path / "a.npy").write_text("mine")
    assert render(trained, "--depth", "--out", "a.png") == 1
    assert "would replace a.npy" in capsys.readouterr().err
    assert [(f.name, f.read_text()) for f in tmp_path.iterdir()] == [("a.npy", "mine")]
    assert render(trained, "--depth", "--out", "a.png", "--overwrite", "--width", 21) == 0
    assert np.load("a.npy").shape == (21, 21)


def test_an_interrupted_video_leaves_the_old_one(trained, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    pytest.importorskip("av")
    (tmp_path / "a.mp4").write_text("old")
    monkeypatch.setattr(SplatRenderer, "__call__", interrupt)
    assert render(trained, "--out", "a.mp4", "--overwrite") == 130
    assert [(f.name, f.read_text()) for f in tmp_path.iterdir()] == [("a.mp4", "old")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--width 16384", "H.264 cannot hold 16384×16384"),
        ("--width 33", "even width and height, not 33×32"),
        ("--width 9999999 --out a.png", "GiB of RAM"),
        ("--width 70000 --height 2 --out a.jpg", "JPEG holds at most"),
        ("--out a.gif", "not in .gif"),
        ("--frames 0", "--frames must be 1 or more"),
        ("--only 180 --out a.png", "from 0 to 179"),
        ("--cameras orbitt", "not orbit, capture or a file"),
        ("--cameras path.json", "has no frames"),
        ("--out path.json/a.png", "Cannot write"),
        ("--out a.mp4", "pip install av"),
    ],
)
def test_mistakes_are_named(trained, arguments, message, tmp_path, monkeypatch, capsys):
    (tmp_path / "path.json").write_text('{"camera_path": []}')
    monkeypatch.setitem(sys.modules, "av", None)
    assert render(trained, *arguments.split()) == 1
    assert message in capsys.readouterr().err
    assert len(list(tmp_path.iterdir())) == 1


def test_a_new_run_in_the_folder_removes_the_old_runs_videos(scene, trained, tmp_path):
    pytest.importorskip("av")
    folder = shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("*.mp4"))
    assert render(folder, "--frames", 2) == 0
    assert render(folder, "--frames", 2, "--out", folder / "named.mp4") == 0
    (folder / "capture.mp4").write_text("mine")
    assert render(folder, "--frames", 2, "--cameras", "capture") == 1
    assert (folder / "orbit.mp4").exists()
    run(scene, folder, "overwrite=true")
    assert sorted(file.name for file in folder.glob("*.mp4")) == ["capture.mp4", "named.mp4"]
