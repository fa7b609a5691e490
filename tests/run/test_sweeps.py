import signal

import pytest
from omegaconf import OmegaConf

from splatlab.cli import main
from splatlab.config.loader import SCENE_RECIPE
from splatlab.errors import SplatlabError, Stopped
from splatlab.run import launch, sweep_job
from tests.data.captures import write_colmap
from tests.run.runs import arguments, metrics_of, resume, wandb_runs

JOBS = {"tiling": 7, "bilagrid": 5, "pose": 8, "kernels": 5, "strategy": 2}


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


@pytest.mark.parametrize("name", JOBS)
def test_each_sweep_has_its_jobs(name, launched, empty_cwd):
    assert main(["train", "-m", f"+sweeps={name}", "seed=0"]) == 0
    assert len(list(empty_cwd.rglob("job.json"))) == JOBS[name]
    assert [path.name for path in empty_cwd.iterdir()] == ["multirun"]


def test_the_command_line_narrows_a_sweep(launched):
    assert main(["train", "-m", "+sweeps=tiling", "data.grid=2", "seed=0"]) == 0
    assert [config.data.grid for config in launched] == [2, 2, 2]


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
    assert main(["train", "-m", f"out={tmp_path}", "+sweeps=tiling", "seed=0,-1"]) == 1
    assert (tmp_path / "multirun.yaml").read_text() == before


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


def test_a_job_returns_its_psnr_to_the_sweeper(scene, tmp_path):
    launch.multirun(arguments(scene, tmp_path, "seed=0,1"))
    with pytest.raises(SplatlabError, match=r"Name one of the runs in it: 0, 1\."):
        resume(tmp_path)
