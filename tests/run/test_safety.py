"""No stale result passes for a new one, and no file of the user's is lost."""

import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import splatlab
from splatlab.cli import main
from splatlab.config.loader import Composer
from splatlab.errors import SplatlabError, Stopped
from splatlab.files import Outputs
from splatlab.run_folder import RunFolder
from splatlab.splats.formats import write_ply
from splatlab.splats.strategies.default import DefaultStrategy
from tests.data import captures
from tests.run.runs import (
    QUICK,
    arguments,
    assert_same_model,
    exit_code,
    metrics_of,
    resume,
    run,
    saved,
    signal_at,
    start,
)


@pytest.fixture(scope="module")
def first(scene, tmp_path_factory):
    out = tmp_path_factory.mktemp("first")
    run(scene, out)
    assert main(["export", str(out), "--format=spz"]) == 0
    return out


@pytest.fixture
def finished(first, tmp_path):
    return shutil.copytree(first, tmp_path / "run")


def swapped(a, b):
    poses = captures.ring(4)
    poses[a], poses[b] = poses[b], poses[a]
    return poses


@pytest.mark.parametrize(
    ("change", "names"),
    [
        ({"cameras": ["1 PINHOLE 48 32 100 104 23 17"]}, "b.png, c.png"),
        ({"cameras": ["1 OPENCV 48 32 50 52 23 17 0.1 0 0 0"]}, "b.png, c.png"),
        ({"cameras": ["1 FISHEYE 48 32 50 52 23 17"]}, "b.png, c.png"),
        ({"poses": swapped(1, 2)}, "b.png.* c.png has changed"),
    ],
)
def test_changed_training_cameras_are_refused_by_name(finished, tmp_path, capsys, change, names):
    other = f"data.path={captures.write_colmap(tmp_path / 'other', **change)}"
    with pytest.raises(SplatlabError, match=f"the pose or lens of {names}"):
        resume(finished, other)
    assert main(["eval", str(finished), other]) == 1
    assert "the pose or lens of b.png" in capsys.readouterr().err


def test_changed_photos_are_named(finished, tmp_path, caplog):
    other = captures.write_colmap(tmp_path / "other")
    assert main(["eval", str(finished), f"data.path={other}"]) == 0
    assert "have changed" not in caplog.text
    captures.save(other / "images/a.png", captures.noise(9))
    captures.save(other / "images/b.png", captures.noise(9, (96, 64)))
    assert main(["eval", str(finished), f"data.path={other}"]) == 0
    assert "The files of a.png, b.png have changed" in caplog.text


def killed_while_extending(folder):
    resume(folder, "trainer.max_steps=8", callbacks=[signal_at(6, signal.SIGKILL)])


def test_a_longer_run_that_is_killed_before_it_saves_keeps_its_new_length(finished):
    assert exit_code(start(killed_while_extending, finished)) == -signal.SIGKILL
    assert saved(finished)["model"]["steps_done"] == 4 and not splatlab.load(finished).metrics
    assert resume(finished)["steps"] == 8


def test_overwrite_removes_the_old_results_and_nothing_else(scene, finished):
    mine = [finished / name for name in ("renders/mine.png", "checkpoints/mine", "export/mine.spz")]
    for file in mine:
        file.write_text("mine")
    with pytest.raises(Stopped):
        run(scene, finished, "overwrite=true", callbacks=[signal_at(1, signal.SIGTERM)])
    assert all(file.read_text() == "mine" for file in mine)
    old = ("export/splats.spz", "renders/a.png", "splats.ply", "metrics.json")
    assert not any((finished / name).exists() for name in old)


def test_a_new_run_spares_what_only_looks_like_a_runs(tmp_path):
    mine = [tmp_path / ".partial-notes", tmp_path / "tensorboard/events.out.tfevents.1"]
    for file in mine:
        file.parent.mkdir(exist_ok=True)
        file.touch()
    RunFolder(tmp_path).prepare([], keep_run=False)
    assert all(file.exists() for file in mine)


def test_overwrite_writes_through_a_linked_folder(scene, finished, tmp_path):
    (finished / "renders").rename(tmp_path / "elsewhere")
    (finished / "renders").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/mine.png").write_text("mine")
    run(scene, finished, "overwrite=true")
    assert sorted(file.name for file in (tmp_path / "elsewhere").iterdir()) == ["a.png", "mine.png"]


@pytest.mark.parametrize("again", ["overwrite=true", "resume={run}"])
def test_a_result_that_the_user_has_edited_stays(scene, finished, again):
    (finished / "splats.ply").write_text("cleaned up by hand")
    with pytest.raises(SplatlabError, match=r"splats\.ply would be replaced"):
        run(scene, finished, again.format(run=finished), "trainer.max_steps=5")
    assert (finished / "splats.ply").read_text() == "cleaned up by hand"
    assert metrics_of(finished)["steps"] == 4


@pytest.mark.parametrize("folder", [".", "images", "sparse/0/run"])
def test_a_run_does_not_write_among_the_scenes_files(scene, folder):
    before = sorted(scene.rglob("*"))
    with pytest.raises(SplatlabError, match="among the scene's own files"):
        run(scene, scene / folder)
    assert sorted(scene.rglob("*")) == before


def test_a_folder_name_need_not_be_utf8(finished):
    moved = finished.rename(finished.with_name(os.fsdecode(b"sc\xe8ne")))
    assert splatlab.load(moved).gaussians.rows == 12
    assert resume(moved, "trainer.max_steps=5")["steps"] == 5
    assert resume(moved, "trainer.max_steps=6")["steps"] == 6


def test_a_run_goes_on_where_tensorboard_cannot_write(scene, tmp_path, caplog):
    (tmp_path / "tensorboard").touch()
    assert run(scene, tmp_path, "logger=tensorboard", "trainer.max_steps=1")["steps"] == 1
    assert "TensorBoard failed" in caplog.text


def test_a_held_out_photo_may_have_the_longest_name(tmp_path):
    names = ("a" * 251 + ".jpg", *captures.NAMES[1:])
    run(captures.write_colmap(tmp_path / "scene", names), tmp_path / "run")
    assert len(list((tmp_path / "run/renders").iterdir())) == 1


def test_an_unwritable_cache_is_named(monkeypatch, capsys):
    Path("file").touch()
    monkeypatch.setenv("SPLATLAB_CACHE", str(Path("file/cache").absolute()))
    assert main(["train", *QUICK, "data.demo.views=4", "data.demo.size=32"]) == 1
    assert "SPLATLAB_CACHE" in capsys.readouterr().err


def test_a_short_demo_on_a_cpu_gives_no_warning(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    small = ["data.demo.views=4", "data.demo.size=32", "trainer.max_steps=3000", "logger=csv"]
    with pytest.raises(Stopped):
        splatlab.train(*small, callbacks=[signal_at(1, signal.SIGTERM)])
    assert "hours or days" not in caplog.text


def test_a_long_run_on_a_cpu_warns_before_it_reads_the_scene(monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["train", f"data.path={tmp_path}"]) == 1
    assert "hours or days" in caplog.text


def test_running_out_of_memory_outside_the_tiles_saves(scene, tmp_path, monkeypatch):
    def densify(self, state, context):
        if context.step == 2:
            raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(SplatlabError, match="Out of GPU memory"):
        patch.setattr(DefaultStrategy, "after_step", densify)
        run(scene, tmp_path, "strategy=default")
    assert saved(tmp_path)["model"]["steps_done"] == 3
    assert resume(tmp_path)["steps"] == 4
    run(scene, tmp_path / "whole", "strategy=default")
    assert_same_model(tmp_path, tmp_path / "whole")  # no update was taken twice


def test_a_run_opens_without_its_own_classes(scene, tmp_path, monkeypatch):
    Path("gone_soon.py").write_text(
        "import splatlab, torch\n"
        "from splatlab.splats.strategies.default import DefaultStrategy\n"
        "class Mine(DefaultStrategy): pass\n"
        "class Look(torch.nn.Module):\n"
        "    def forward(self, rgb, photo, xy): return 0.5 * rgb\n"
    )
    own = ["strategy._target_=gone_soon.Mine", "+model.corrections.look._target_=gone_soon.Look"]
    with monkeypatch.context() as patch:
        patch.syspath_prepend(Path.cwd())
        run(scene, tmp_path, *own)
    del sys.modules["gone_soon"]
    Path("gone_soon.py").unlink()
    for command in (["eval"], ["export"], ["render", "--frames=1", "--width=32"]):
        assert main([*command, str(tmp_path)]) == 0
    assert len(splatlab.load(tmp_path).cameras) == 4


def test_total_seconds_covers_the_whole_command(scene, tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    load = Composer.load

    def slow_load(*given, **named):
        clock[0] += 100
        return load(*given, **named)

    monkeypatch.setattr(Composer, "load", slow_load)
    assert main(["train", *arguments(scene, tmp_path)]) == 0
    assert metrics_of(tmp_path)["total_seconds"] == clock[0] >= 100


def test_the_disk_never_holds_two_checkpoints_and_a_new_ply(finished, monkeypatch):
    def write_after_the_checkpoint(*arguments, **options):
        assert saved(finished)["model"]["steps_done"] == 5
        return write_ply(*arguments, **options)

    monkeypatch.setattr("splatlab.run.train.write_ply", write_after_the_checkpoint)
    assert resume(finished, "trainer.max_steps=5")["steps"] == 5


def test_a_ply_that_is_written_while_scoring_fails_is_the_runs_own(scene, tmp_path, monkeypatch):
    has_failed = threading.Event()

    def fail(*_):
        has_failed.set()
        raise SplatlabError("A photo has gone.")

    def write_late(*arguments, **options):
        assert has_failed.wait(60)
        return write_ply(*arguments, **options)

    monkeypatch.setattr("splatlab.run.train.diagnose", fail)
    monkeypatch.setattr("splatlab.run.train.write_ply", write_late)
    with pytest.raises(SplatlabError, match="has gone"):
        run(scene, tmp_path)
    assert tmp_path / "splats.ply" in Outputs(tmp_path)
