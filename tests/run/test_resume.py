import os
import resource
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

from splatlab.checkpoint import FORMAT
from splatlab.cli import main
from splatlab.errors import SplatlabError, Stopped
from tests.data.captures import ring, write_colmap
from tests.run.runs import (
    EVENTFUL,
    At,
    arguments,
    assert_same_model,
    command,
    exit_code,
    history,
    metrics_of,
    resume,
    run,
    saved,
    signal_at,
    start,
)

OFTEN = [
    *EVENTFUL,
    *("trainer.checkpoint_every=4", "trainer.log_every=2", "trainer.val_check_interval=5"),
]
FORMAT_1 = Path(__file__).with_name("format1.ckpt")


@pytest.fixture(scope="module")
def unbroken(scene, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    run(scene, out, *OFTEN)
    return out


@pytest.fixture
def finished(unbroken, tmp_path):
    """A copy, and so also a run whose folder has moved."""
    return shutil.copytree(unbroken, tmp_path / "finished")


@pytest.fixture(autouse=True)
def without_nohup():
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, previous)


def assert_same_run(out, unbroken):
    assert_same_model(out, unbroken)
    timeless = {"train_seconds": 0, "total_seconds": 0, "fps": 0}
    assert metrics_of(out) | timeless == metrics_of(unbroken) | timeless
    assert history(out, "val/psnr") == history(unbroken, "val/psnr")
    assert not list(out.rglob(".partial-*"))


@pytest.mark.parametrize(
    ("variant", "number"),
    [
        (["strategy=default", "data.grid=2"], signal.SIGINT),
        (["strategy=mcmc", "data.batch_size=2"], signal.SIGTERM),
        (["tiling=per_tile", "data.grid=2"], signal.SIGHUP),
    ],
)
def test_a_signal_saves_and_resuming_equals_an_unbroken_run(scene, tmp_path, variant, number):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert run(scene, whole, *OFTEN, *variant)["num_gaussians"] > 12
    with pytest.raises(Stopped, match=f"{number.name} at step [67]. Go on with: splatlab train"):
        run(scene, broken, *OFTEN, *variant, callbacks=[signal_at(6, number)])
    assert saved(broken)["model"]["steps_done"] in (6, 7)
    assert not (broken / "metrics.json").exists()
    resume(broken)
    assert_same_run(broken, whole)


def test_under_nohup_a_closed_terminal_stops_nothing(scene, tmp_path):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    assert run(scene, tmp_path, callbacks=[signal_at(1, signal.SIGHUP)])["steps"] == 4


def test_photos_that_go_away_cost_no_steps(unbroken, tmp_path):
    scene, out = write_colmap(tmp_path / "scene"), tmp_path / "run"
    unmount = At(2, lambda _: (scene / "images").rename(scene / "away"))
    uncached = ["data.cache_gib=0", "data.disk_cache_gib=0", "trainer.checkpoint_every=0"]
    with pytest.raises(SplatlabError, match=r"\.png: cannot be decoded"):
        run(scene, out, *EVENTFUL, *uncached, callbacks=[unmount])
    assert saved(out)["model"]["steps_done"] >= 2
    (scene / "away").rename(scene / "images")
    resume(out)
    assert_same_model(out, unbroken)


def killed_at(scene, out, step):
    run(scene, out, *OFTEN, callbacks=[signal_at(step, signal.SIGKILL)])


def killed_in_second_save(scene, out):
    save = torch.save

    def save_half(content, file):
        save(content, file)
        if content["model"]["steps_done"] == 8:
            file.truncate(file.tell() // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    torch.save = save_half
    run(scene, out, *OFTEN)


@pytest.mark.parametrize("step", [2, 7, 12])
def test_kill_before_between_and_after_checkpoints(scene, unbroken, tmp_path, step):
    assert exit_code(start(killed_at, scene, tmp_path, step)) == -signal.SIGKILL
    assert (tmp_path / "checkpoints/last.ckpt").exists() == (step > 4)
    resume(tmp_path)
    assert_same_run(tmp_path, unbroken)
    assert history(tmp_path, "train/loss") == history(unbroken, "train/loss")


def test_kill_in_the_middle_of_a_checkpoint(scene, unbroken, tmp_path):
    assert exit_code(start(killed_in_second_save, scene, tmp_path)) == -signal.SIGKILL
    assert list(tmp_path.glob("checkpoints/.partial-*"))
    assert saved(tmp_path)["model"]["steps_done"] == 4
    resume(tmp_path / "checkpoints/last.ckpt")
    assert_same_run(tmp_path, unbroken)


def test_a_live_run_keeps_its_folder_and_stops_on_sigterm(scene, tmp_path):
    endless = ["trainer.max_steps=1000000", "trainer.checkpoint_minutes=0.001"]
    process = start(command, ["train", *arguments(scene, tmp_path, *endless)])
    try:
        while process.is_alive() and not (tmp_path / "checkpoints/last.ckpt").exists():
            time.sleep(0.02)
        with pytest.raises(SplatlabError, match="Another process is training"):
            resume(tmp_path)
        with pytest.raises(SplatlabError, match="Another process is training"):
            run(scene, tmp_path, "overwrite=true")
    finally:
        process.terminate()
    assert exit_code(process) == 128 + signal.SIGTERM


def with_file_size_limit(limit, argv, messages):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    sys.stderr = messages.open("w", buffering=1)
    command(argv)


def test_a_full_disk_leaves_the_previous_checkpoint(finished, tmp_path):
    checkpoint, messages = finished / "checkpoints/last.ckpt", tmp_path / "stderr"
    before = checkpoint.read_bytes()
    argv = ["train", f"resume={finished}", "trainer.max_steps=18"]
    assert exit_code(start(with_file_size_limit, len(before) // 2, argv, messages)) == 1

    *warnings, error = messages.read_text().splitlines()
    cause = "File too large. The previous checkpoint is whole."
    assert warnings == [
        f"warning: Cannot write {checkpoint} at step {n}: {cause}" for n in (16, 18)
    ]
    assert error.startswith("error: ") and "the last checkpoint is not" in error
    assert checkpoint.read_bytes() == before
    assert list(checkpoint.parent.iterdir()) == [checkpoint]
    assert not (finished / "metrics.json").exists()
    assert resume(finished, "trainer.max_steps=13")["steps"] == 13


def test_overrides_apply_and_are_saved(finished):
    changes = ["data.grid=2", "kernels=stock", "trainer.max_steps=16"]
    assert resume(finished, *changes)["grid"] == 2
    config = saved(finished)["config"]
    assert (config["kernels"]["preset"], config["trainer"]["max_steps"]) == ("stock", 16)
    assert (config["strategy"]["refine_every"], config["recipe"]) == (3, "demo")
    assert [step for step, _ in history(finished, "val/psnr")] == [5, 10, 12, 15, 16]


def test_the_first_command_can_be_repeated_with_resume(scene, finished, unbroken):
    again = arguments(scene, finished, *OFTEN, "strategy=default", "tiling=exact")
    assert main(["train", *again, f"resume={finished}"]) == 0
    assert_same_model(finished, unbroken)
    assert saved(finished)["config"]["strategy"] == saved(unbroken)["config"]["strategy"]


def test_resuming_into_another_folder_leaves_the_first(finished, unbroken, tmp_path):
    assert resume(finished, f"out={tmp_path / 'fork'}", "trainer.max_steps=13")["steps"] == 13
    assert_same_run(finished, unbroken)
    ids = [saved(out)["config"]["logger"]["id"] for out in (finished, tmp_path / "fork")]
    assert ids[0] != ids[1]


def test_a_fork_holds_its_start_before_the_first_step(finished, tmp_path):
    fork, steps = tmp_path / "fork", []
    look = At(13, lambda _: steps.append(saved(fork)["model"]["steps_done"]))
    resume(finished, f"out={fork}", "trainer.max_steps=14", callbacks=[look])
    assert steps == [12]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.save=false", "would no longer be those of its checkpoint"),
        ("model.sh_degree=1", "model.sh_degree cannot change.* has 3, not 1"),
        ("model.bilagrid=false", "model.bilagrid cannot change"),
        ("model.grids.width=5", "model.grids.width cannot change"),
        ("strategy=mcmc", "strategy cannot change"),
        ("recipe=reference", "recipe cannot change"),
        ("trainer.max_steps=5", "is at step 12"),
        ("data.test_every=2", "only one of them trains on c.png"),
        ("data.path=gone", "If the scene has moved"),
    ],
)
def test_what_cannot_change_is_refused(finished, unbroken, override, message):
    with pytest.raises(SplatlabError, match=message):
        resume(finished, override)
    assert_same_run(finished, unbroken)


def test_another_scene_with_the_same_names_is_refused(finished, tmp_path):
    other = write_colmap(tmp_path / "other", poses=ring(7)[:4])
    with pytest.raises(SplatlabError, match="its cameras stand elsewhere"):
        resume(finished, f"data.path={other}")


def flip_a_bit_of_the_splats(file):
    data = bytearray(file.read_bytes())
    means = torch.load(file, weights_only=True)["model"]["splats"]["params.means"]
    data[data.index(means.numpy().tobytes())] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.write_bytes(b""), "is damaged"),
        (lambda file: file.write_bytes(file.read_bytes()[:5000]), "is damaged"),
        (flip_a_bit_of_the_splats, "is damaged"),
        (lambda file: torch.save({"state_dict": {}}, file), "not a splatlab checkpoint"),
        (lambda file: torch.save({"format": Path()}, file), "not a splatlab checkpoint"),
        (lambda file: torch.save({"format": FORMAT + 1}, file), "Upgrade splatlab"),
        (lambda file: file.unlink(), "finished run without a checkpoint"),
    ],
)
def test_a_bad_checkpoint_gets_a_clear_message(finished, damage, message):
    damage(finished / "checkpoints/last.ckpt")
    with pytest.raises(SplatlabError, match=message):
        resume(finished)


def test_format_1_opens_and_resumes(scene, tmp_path):
    """Never write this file again: it stands for the checkpoints that people already have."""
    stored = torch.load(FORMAT_1, weights_only=True)
    assert stored["format"] == 1
    same = resume(FORMAT_1, f"data.path={scene}", f"out={tmp_path}")
    assert same["psnr"] == pytest.approx(5.5136, abs=1e-3)
    kept = {key: saved(tmp_path)["model"][key] for key in stored["model"]}
    torch.testing.assert_close(kept, stored["model"], rtol=0, atol=0)
    assert resume(tmp_path, "trainer.max_steps=16")["steps"] == 16
