import json
import os
import shutil
import signal
import sys

import numpy as np
import psutil
import pytest
from PIL import Image

from splatlab.cli import main
from splatlab.data.load import load_scene
from splatlab.data.options import SceneOptions
from splatlab.data.readers.detect import read_capture
from splatlab.errors import SplatlabError
from splatlab.geometry.alignment import align_cameras
from splatlab.sfm import command, job
from splatlab.sfm.scratch import scratch_in
from tests.geometry.pose_error import pose_error
from tests.run.runs import metrics_of, run
from tests.sfm import footage
from tests.sfm.footage import FOCAL

POSES = footage.poses(6)

needs_pycolmap = pytest.mark.skipif(not command.find_spec("pycolmap"), reason="needs pycolmap")


@pytest.fixture(autouse=True)
def empty_cwd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """From two cameras. The second's are larger and stored on their side, with a focal length."""
    folder, exif = tmp_path_factory.mktemp("my photos"), Image.Exif()
    exif[274], exif.get_ifd(0x8769)[41989] = 6, 35
    (folder / "z phone").mkdir()
    for index, pose in enumerate(POSES):
        if index < 4:
            footage.photo(pose).save(folder / f"é {index}.png")
        else:
            stored = footage.photo(pose, 384, 512, 2 * FOCAL).transpose(Image.Transpose.ROTATE_90)
            stored.save(folder / f"z phone/{index}.jpg", exif=exif, quality=95)
    return folder


def sfm(*arguments):
    return main(["sfm", *map(str, arguments)])


def assert_true_to(out, true_poses):
    """Poses, focal lengths, and points that lie on the walls."""
    scene = load_scene(SceneOptions(str(out)))
    by_number = sorted(scene.photos, key=lambda photo: photo.name[-6:].lstrip(" /"))
    found = np.stack([photo.camera.cam_to_world for photo in by_number])
    error = pose_error(found, true_poses)
    assert error.position < 0.05 and error.rotation_degrees < 1
    fit = align_cameras(found, true_poses)
    points = fit.scale * scene.points @ fit.rotation.T + fit.translation
    assert len(points) > 200 and np.median(np.abs(points).min(1)) < 0.1
    for lens in (photo.source.lens for photo in scene.photos):
        assert lens.fx / max(lens.width, lens.height) == pytest.approx(1, abs=0.05)


@needs_pycolmap
def test_photos_become_a_scene_that_trains(photos, tmp_path, capfd):
    source = shutil.copytree(photos, tmp_path / "in")
    Image.fromarray(footage.mottled(9, (96, 96))).save(source / "cat.png")
    Image.new("RGB", (96, 96)).save(source / "pocket.png")
    before = sorted(source.rglob("*"))
    assert sfm(source, "out", "--feature-size", 256) == 0
    said = capfd.readouterr()
    assert "6 of 8 photos registered" in said.out and "Matching: 28 pairs" in said.out
    assert said.err.startswith("warning: Not registered: cat.png, pocket.png.\nwarning: Few")
    assert sorted(source.rglob("*")) == before
    assert {path.name for path in tmp_path.glob("out/*")} == {"colmap.log", "images", "sparse"}
    assert_true_to("out", POSES)
    run("out", tmp_path / "run", "data.downscale=8", "trainer.max_steps=1")
    assert metrics_of(tmp_path / "run")["train_views"] == 4


@needs_pycolmap
def test_so_does_a_video_when_pairs_are_chosen(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "_MOST_FOR_ALL_PAIRS", 3)
    poses = footage.poses(15)
    video = footage.write_video(tmp_path / "walk.mp4", [footage.photo(pose) for pose in poses])
    assert sfm(video, "out", "--frames", 5) == 0
    picked = sorted(int(path.stem[-6:]) for path in tmp_path.glob("out/images/*"))
    assert [number // 3 for number in picked] == [0, 1, 2, 3, 4]
    assert_true_to("out", poses[picked])


@needs_pycolmap
def test_clips_and_folders_join_in_metres_and_masks_hide_what_moves(tmp_path, monkeypatch):
    """A unit of the corner is 10 m. The same sticker is on the lens in every photo."""
    monkeypatch.setattr(command, "_MOST_FOR_ALL_PAIRS", 3)
    poses, mask = footage.poses(12), Image.new("L", (256, 192), 255)
    mask.paste(0, (0, 0, 100, 192))
    shots = [footage.photo(pose) for pose in poses]
    for shot in shots:
        shot.paste(Image.fromarray(footage.mottled(7, (192, 90))))
    for folder in ("drone/masks", "clips"):
        (tmp_path / folder).mkdir(parents=True)
    for index in range(0, 12, 2):
        exif = footage.gps_tags(10 * poses[index, :3, 3])
        exif.get_ifd(0x8769)[41989] = 35
        shots[index].save(f"drone/{index:02}.jpg", exif=exif, quality=95)
        mask.save(f"drone/masks/{index:02}.png")
    footage.write_video(tmp_path / "clips/a.mp4", shots[1:6:2])
    footage.write_video(tmp_path / "clips/a.mov", shots[7::2])
    mask.save("all.png")

    assert sfm("drone", "clips", "out", "--mask", "all.png") == 0
    assert all(photo.source.mask for photo in load_scene(SceneOptions("out")).photos)
    names = [f"a{'_' * (i < 6)}/frame_{i // 2 % 3:06}.jpg" for i in range(12)]
    names[::2] = [f"drone/{i:02}.jpg" for i in range(0, 12, 2)]
    shots = {shot.name: shot for shot in read_capture(tmp_path / "out").shots}
    found = np.stack([shots[name].cam_to_world for name in names])
    origin = json.loads((tmp_path / "out/georeference.json").read_text())["origin"]
    centers = found[:, :3, 3] + footage.metres_of(**origin)
    assert np.abs(centers - 10 * poses[:, :3, 3]).max() < 1
    assert np.abs(found[:, :3, :3] - poses[:, :3, :3]).max() < 0.05


@needs_pycolmap
@pytest.mark.parametrize("mapper", ["global", "incremental"])
def test_panoramas_are_placed(mapper, tmp_path):
    (tmp_path / "in").mkdir()
    poses = footage.poses(4)
    poses[:, :3, 3] *= 0.5
    for index, pose in enumerate(poses):
        footage.panorama(pose).save(f"in/{index}.png")
    assert sfm("in", "out", "--lens", "equirectangular", "--mapper", mapper) == 0
    shots = sorted(read_capture(tmp_path / "out").shots, key=lambda shot: shot.name)
    assert {shot.lens.model for shot in shots} == {"EQUIRECTANGULAR"}
    error = pose_error(np.stack([shot.cam_to_world for shot in shots]), poses)
    assert error.position < 0.05 and error.rotation_degrees < 1


@needs_pycolmap
def test_photos_that_share_nothing_get_advice_and_leave_nothing(tmp_path, capsys):
    (tmp_path / "in").mkdir()
    for seed in range(3):
        Image.fromarray(footage.mottled(seed, (96, 96))).save(f"in/{seed}.png")
    assert sfm("in", "out") == 1
    errors = capsys.readouterr().err
    assert "0 of 3 photos registered" in errors and "A typical photo has only" in errors
    assert not (tmp_path / "out").exists()


@needs_pycolmap
@pytest.mark.parametrize("number", [None, signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_or_a_crash_leaves_no_process_and_no_files(photos, number, monkeypatch, capsys):
    others, solvers = psutil.Process().children(), []

    def strike(lines):
        next(iter(lines))
        solvers.extend(child for child in psutil.Process().children() if child not in others)
        signal.raise_signal(number) if number else solvers[0].kill()

    monkeypatch.setattr(job, "_show_progress", strike)
    assert sfm(photos, "out") == (128 + number if number else 1)
    assert ("COLMAP stopped with status -9" in capsys.readouterr().err) == (number is None)
    assert not solvers[0].is_running() and not os.listdir()  # noqa: PTH208


@needs_pycolmap
@pytest.mark.parametrize(
    ("files", "arguments", "message"),
    [
        ("", "in out", "in does not exist"),
        ("in/a.jpg", "in in/scene", "is inside in"),
        ("in/a.jpg out/mine.txt", "in out", "not an empty folder"),
        ("in/a.jpg out/unfinished-novel/a.txt", "in out", "not an empty folder"),
        ("in/a.jpg out", "in out", "not an empty folder"),
        ("in/a.jpg", "in out", "gives 0 usable photos"),
        ("in/a.jpg", "in/a.jpg out", "neither a folder of photos nor a video"),
        ("in/a.jpg", "in out --frames 9", "--frames is for a video"),
        ("in/a.DNG", "in out", "Convert them to JPEG"),
        ("in/a.MOV", "in out", "a.MOV cannot be read as a video"),
        ("in/a.txt", "in out", "holds no photos and no videos"),
        ("in/b/a.jpg", "in/b in out", "would count twice"),
        ("in/a.jpg m.png", "in out --mask m.png", "m.png: is damaged"),
        ("a.mp4", "a.mp4 out", "cannot be read as a video"),
    ],
)
def test_mistakes_are_named_and_change_nothing(files, arguments, message, tmp_path, capsys):
    for name in files.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("text")
    before = sorted(tmp_path.rglob("*"))
    assert sfm(*arguments.split()) == 1
    assert message in capsys.readouterr().err
    assert sorted(tmp_path.rglob("*")) == before


def test_a_second_try_clears_a_dead_ones_files_and_spares_a_live_ones(tmp_path):
    with scratch_in(tmp_path / "live") as first:
        shutil.copytree(tmp_path / "live", tmp_path / "dead")  # the same files, and no holder
        with pytest.raises(SplatlabError, match="Another process"), scratch_in(tmp_path / "live"):
            pass
        assert first.is_dir()
    with scratch_in(tmp_path / "dead") as second:
        assert list((tmp_path / "dead").iterdir()) == [second]


def test_without_pycolmap_it_says_what_to_install(photos, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pycolmap", None)
    assert sfm(photos, "out") == 1
    assert 'pip install ".[sfm]"' in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "path", "named"),
    [("a/DCIM/b.HEIC", "a", "a"), ("a/b.mov", "a", "a/b.mov"), ("a/b.MP4", "a/b.MP4", "a/b.MP4")],
)
def test_training_on_footage_without_poses_points_to_the_command(file, path, named, tmp_path):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).touch()
    with pytest.raises(SplatlabError, match=f"`splatlab sfm {tmp_path / named} SCENE`"):
        load_scene(SceneOptions(path))
