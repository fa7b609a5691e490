import json
import signal
from importlib import metadata

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image

from splatlab.cli import main
from splatlab.config.layers import SCENE_RECIPE
from splatlab.config.loader import compose, composing
from splatlab.errors import SplatlabError, Stopped
from splatlab.run.train import train
from splatlab.schedule import Schedule
from splatlab.sweep import job as sweep_job
from splatlab.sweep import multirun, warm_up
from tests.data.captures import noise, write_colmap
from tests.run.runs import At, arguments, assert_same_model, metrics_of, resume, run, wandb_runs
from tests.run.test_nerf import TINY
from tests.sweep.launched import first_steps

# Those that a CPU runs, and those that it skips.
JOBS = {
    "tiling": (7, 0),
    "bilagrid": (3, 2),
    "pose": (6, 2),
    "kernels": (1, 12),
    "strategy": (3, 0),
}


@pytest.fixture
def launched(monkeypatch):
    """The configs that would have been trained."""
    configs = []
    monkeypatch.setattr(sweep_job, "train", configs.append)
    return configs


def test_six_jobs_are_six_folders_and_six_wandb_runs(tmp_path, empty_cwd):
    lens = ["1 PINHOLE 36 36 40 40 18 18"]
    scene, out = write_colmap(tmp_path / "scene", size=(36, 36), cameras=lens), tmp_path / "swé ep"
    shared = arguments(scene, out, "trainer.max_steps=2", "logger=wandb")
    assert main(["train", "-m", *shared, "data.grid=1,2,3", "tiling=exact,per_tile"]) == 0
    assert not list(empty_cwd.iterdir())

    folders = [out / str(job) for job in range(6)]
    assert [metrics_of(folder)["grid"] for folder in folders] == [1, 1, 2, 2, 3, 3]
    seen = [metrics_of(folder)["pixels_seen"] // 2 for folder in folders]
    assert seen == [36**2, 36**2, 36**2, 18**2, 36**2, 12**2]
    runs = [run for folder in folders for run in wandb_runs(folder)]
    assert len({run["id"] for run in runs}) == len(runs) == 6
    assert [run["summary"]["psnr"] for run in runs] == [metrics_of(f)["psnr"] for f in folders]
    assert (runs[3]["name"], runs[3]["group"]) == ("data.grid=2 tiling=per_tile", "swé ep")

    (summary,) = wandb_runs(out)
    assert (summary["name"], summary["group"]) == ("summary", "swé ep")
    assert summary["history"][0]["sweep/table.nrows"] == 6
    assert list(out.glob("wandb/*/files/media/images/sweep/time*.png"))


@pytest.mark.parametrize("name", JOBS)
def test_each_sweep_has_its_jobs(name, monkeypatch, empty_cwd):
    planned = []
    monkeypatch.setattr(
        multirun, "_launch", lambda _, task, *__: planned.extend(task.planned.values())
    )
    with composing() as composer:
        multirun.multirun(composer, [f"+sweeps={name}", "seed=0"])
    skipped = sum(map(sweep_job._needs_gpu, planned))
    assert (len(planned) - skipped, skipped) == JOBS[name]
    assert [path.name for path in empty_cwd.iterdir()] == ["multirun"]


def test_a_job_that_needs_a_gpu_is_a_skipped_row(launched, capsys):
    assert main(["train", "-m", "kernels=fused,stock", "trainer.accelerator=cpu"]) == 0
    assert [config.kernels.preset.name for config in launched] == ["stock"]
    assert "kernels=fused  1 skipped: needs a CUDA GPU" in capsys.readouterr().out


def test_each_job_chooses_its_recipe(launched):
    assert main(["train", "-m", "data.path=null,my scène ${x}"]) == 0
    chosen = [(config.data.path, config.recipe) for config in launched]
    assert chosen == [(None, "demo"), ("my scène ${x}", SCENE_RECIPE)]


@pytest.mark.parametrize("key", ["out", "hydra.sweep.dir"])
def test_jobs_get_numbered_folders(key, launched, tmp_path):
    assert main(["train", "-m", f"{key}={tmp_path}", "seed=0,1"]) == 0
    assert [config.out for config in launched] == [str(tmp_path / "0"), str(tmp_path / "1")]
    assert OmegaConf.load(tmp_path / "multirun.yaml").hydra.mode == "MULTIRUN"


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["+sweeps=tiling"], "add -m"),
        (["-m", "+sweeps=tiling", "--cfg"], "--cfg prints the config of one run"),
        (["-m", "+sweeps=tilling"], "There is no sweeps=tilling. Choose from"),
        (["-m", "seed=0,1", f"out={__file__}/below"], "Cannot write"),
        (["-m", "data.grid=1,0"], "data.grid must be"),
        (["-m", "data.gird=1,2"], "Did you mean grid?"),
    ],
)
def test_a_bad_sweep_starts_no_job(argv, message, launched, capsys, empty_cwd):
    assert main(["train", *argv]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not launched
    assert not list(empty_cwd.iterdir())


def test_a_bad_sweep_leaves_the_record_of_an_earlier_one(launched, tmp_path):
    assert main(["train", "-m", f"out={tmp_path}", "seed=0,1"]) == 0
    before = (tmp_path / "multirun.yaml").read_text()
    assert main(["train", "-m", f"out={tmp_path}", "+sweeps=strategy", "seed=0,-1"]) == 1
    assert (tmp_path / "multirun.yaml").read_text() == before
    with pytest.raises(SplatlabError, match="holds a sweep"):
        train(compose([f"out={tmp_path}"]))


@pytest.mark.parametrize(
    ("error", "seeds", "code"),
    [(SplatlabError("no"), [0, 1], 1), (Stopped("stop", signal.SIGTERM), [0], 143)],
)
def test_a_failed_job_lets_the_others_run_and_a_signal_does_not(error, seeds, code, monkeypatch):
    started = []

    def fail(config):
        started.append(config.seed)
        raise error

    monkeypatch.setattr(sweep_job, "train", fail)
    assert main(["train", "-m", "seed=0,1"]) == code
    assert started == seeds


@pytest.mark.parametrize("recipe", ["demo", "reference"])
def test_equal_pixels_stretch_every_schedule(recipe):
    def schedule(*overrides):
        config = compose([f"recipe={recipe}", "trainer.max_steps=200", "data.grid=3", *overrides])
        stretched = Schedule(config.trainer.max_steps, config.trainer.nominal_steps).stretched
        counts = (config.strategy.refine_stop, config.model.sh_degree_every)
        steps = [config.trainer.max_steps, config.model.grids.warmup_steps]
        return config, [*steps, *map(stretched, counts)]

    _, whole = schedule("equal=pixels")
    by_steps, same = schedule("tiling=per_tile", "equal=steps")
    by_pixels, longer = schedule("tiling=per_tile", "equal=pixels")
    assert whole == same == schedule()[1] and longer == [9 * steps for steps in whole]
    assert (by_steps.tiling.scale_rates, by_pixels.tiling.scale_rates) == (False, True)
    with pytest.raises(SplatlabError, match="not auto"):
        schedule("data.grid=auto", "equal=pixels")


def test_a_narrowed_tiling_sweep_sees_equal_pixels_and_a_job_repeats(scene, tmp_path):
    shared = arguments(scene, tmp_path / "sweep", "trainer.max_steps=2", "trainer.save=false")
    assert main(["train", "-m", "+sweeps=tiling", "seed=0", "data.grid=1,2", *shared]) == 0
    jobs = [metrics_of(tmp_path / "sweep" / job) for job in "0123"]
    assert [job["pixels_seen"] / (48 * 32) for job in jobs] == [2, 2, 0.5, 2]
    assert main(["train", f"repeat={tmp_path}/sweep/3", f"out={tmp_path}/again"]) == 0
    again = metrics_of(tmp_path / "again")
    assert (again["steps"], again["psnr"]) == (8, jobs[3]["psnr"])

    (start,) = json.loads((tmp_path / "again/provenance.json").read_text())["starts"]
    assert start["device"] == "cpu" and start["packages"]["torch"] == metadata.version("torch")
    crops = np.array(Image.open(tmp_path / "sweep/3/seams/2.png"))
    np.testing.assert_array_equal(crops[:, :32], noise(0)[:, 8:40])


def test_the_bilagrid_sweep_corrects_colours_without_the_grid(scene, tmp_path):
    shared = arguments(scene, tmp_path, "seed=0", "model.bilagrid=false")
    assert main(["train", "-m", "+sweeps=bilagrid", *shared]) == 0
    assert metrics_of(tmp_path / "0")["psnr_color_corrected"] > metrics_of(tmp_path / "0")["psnr"]
    assert not (tmp_path / "1").exists()


def test_a_second_try_skips_resumes_and_grows(scene, tmp_path, monkeypatch, capsys):
    def breaking(config):
        def fail(_):
            raise {1: torch.OutOfMemoryError(), 2: ZeroDivisionError("oops")}[config.seed]

        return train(config, callbacks=[At(3, fail)] if config.seed else [])["psnr"]

    sweep = tmp_path / "sweep"
    shared = ["train", "-m", *arguments(scene, sweep, "trainer.checkpoint_every=2")]
    with monkeypatch.context() as patch:
        patch.setattr(sweep_job, "train", breaking)
        assert main([*shared, "seed=1,2,0"]) == 1
    printed = capsys.readouterr()
    assert "1 failed: Out of GPU memory" in printed.out and "2 of 3 jobs failed" in printed.err
    assert "1 failed: ZeroDivisionError: oops" in printed.out
    assert "in fail" in (sweep / "1/error.log").read_text()

    assert main([*shared, "seed=3,0,1,2"]) == 0
    assert "4 of 4 runs finished" in capsys.readouterr().out
    assert not (sweep / "1/error.log").exists()
    assert [first_steps(sweep / job) for job in "0123"] == [[0, 3], [0, 2], [0], [0]]
    run(scene, tmp_path / "unbroken", "seed=1")
    assert_same_model(sweep / "0", tmp_path / "unbroken")
    with pytest.raises(SplatlabError, match=r"Name one of the runs in it: 0, 1"):
        resume(sweep)

    monkeypatch.setattr(sweep_job, "train", (redone := []).append)
    assert main([*shared, "seed=0", "overwrite=true"]) == 0
    assert [(config.out, config.resume) for config in redone] == [(str(sweep / "2"), None)]
    assert [(sweep / job / "metrics.json").exists() for job in "0123"] == [True, True, False, True]


def test_a_users_error_log_outlasts_failures(scene, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sweep_job, "train", lambda config: 1 / 0)
    command = ["train", "-m", *arguments(scene, tmp_path, "seed=0")]
    assert main(command) == 1
    (tmp_path / "0/error.log").write_text("my notes")
    assert main(command) == main(command) == 1
    assert "(see error-2.log)" in capsys.readouterr().out
    assert sorted(file.name for file in tmp_path.glob("0/*.log")) == ["error-2.log", "error.log"]
    assert "ZeroDivisionError" in (tmp_path / "0/error-2.log").read_text()
    assert (tmp_path / "0/error.log").read_text() == "my notes"


def test_a_warm_up_takes_steps_once_and_leaves_nothing(scene, tmp_path, monkeypatch):
    def watched(config, callbacks):
        calls.append(
            train(config, callbacks=[At(6, lambda _: calls.append("stepped")), *callbacks])
        )

    calls = []
    monkeypatch.setattr(warm_up, "train", watched)
    monkeypatch.setattr(warm_up, "_warm", set())
    for _ in range(2):
        warm_up.warm_up(compose(arguments(scene, tmp_path, "logger=wandb")))
    assert calls == ["stepped"] and not list(tmp_path.iterdir())


def test_a_warm_up_has_the_jobs_profiler_and_ray_source(scene, tmp_path, monkeypatch):
    def watched(config, callbacks):
        note = At(6, lambda module: seen.append((config.profile, module.data.rays.source.name)))
        train(config, callbacks=[note, *callbacks])

    seen = []
    monkeypatch.setattr(warm_up, "train", watched)
    monkeypatch.setattr(warm_up, "_warm", set())
    warm_up.warm_up(compose(arguments(scene, tmp_path, *TINY, "profile=true")))
    assert seen == [(True, "resident")]


def test_a_sweep_names_the_settings_that_none_of_its_jobs_uses(launched, capsys):
    assert main(["train", "-m", "model=splat,nerf", "data.grid=2"]) == 0
    assert "does not use" not in "".join(capsys.readouterr())
    assert main(["train", "-m", "model=nerf", "data.grid=2"]) == 0
    assert "".join(capsys.readouterr()).count("model=nerf does not use data.grid.") == 1


@pytest.mark.gpu
def test_a_small_job_after_a_large_one_has_its_own_peak(scene, tmp_path):
    sizes = "strategy.max_gaussians=100,1000000,101"
    assert main(["train", "-m", *arguments(scene, tmp_path, "trainer.accelerator=gpu", sizes)]) == 0
    before, large, after = (metrics_of(tmp_path / job)["peak_gpu_bytes"] for job in "012")
    assert after == pytest.approx(before, abs=2**20) and large > after + 5e8
