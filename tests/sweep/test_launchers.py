"""Hydra's plugins, for real."""

import os
import signal
import subprocess
from importlib import metadata
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from splatlab.cli import main
from splatlab.sweep import job as sweep_job
from tests.run.runs import arguments, assert_same_model, metrics_of, run
from tests.sweep.launched import first_steps, loss, starts


@pytest.fixture(autouse=True)
def workers_find_the_tests(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)


@pytest.mark.slow
def test_joblib_gives_each_worker_a_gpu_of_its_own(scene, tmp_path, monkeypatch, capsys):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    from joblib.externals.loky import get_reusable_executor

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    shared = arguments(scene, tmp_path, *loss("Meeting", folder=tmp_path), "data.grid=1,9,2")
    try:
        code = main(["train", "-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=8", *shared])
    finally:
        get_reusable_executor().shutdown(kill_workers=True)
    assert code == 1 and "failed: data.grid=9 cuts" in capsys.readouterr().out
    assert {starts(tmp_path / job)[0]["cuda_visible_devices"] for job in "02"} == {"3", "5"}


@pytest.mark.slow
def test_submitit_requeues_from_the_checkpoint(scene, tmp_path):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    preempted = [*loss("Preempted", marker=tmp_path / "marker"), "trainer.max_steps=6"]
    preempted.append("trainer.log_every=1")  # so that the signals are heard after each step
    shared = arguments(scene, tmp_path / "sweep", *preempted)
    assert main(["train", "-m", "hydra/launcher=submitit_local", *shared]) == 0
    assert first_steps(tmp_path / "sweep/0") == [0, 3, 4]
    run(scene, tmp_path / "unbroken", *preempted)
    assert_same_model(tmp_path / "sweep/0", tmp_path / "unbroken")


def test_a_job_that_slurm_has_requeued_already_is_not_failed(tmp_path, monkeypatch):
    def requeue(*_):
        raise subprocess.CalledProcessError(1, "scontrol requeue")

    monkeypatch.setenv("SUBMITIT_EXECUTOR", "slurm")
    monkeypatch.setattr(sweep_job, "train", lambda _: signal.raise_signal(signal.SIGUSR2))
    before = signal.signal(signal.SIGUSR2, requeue)
    try:
        with pytest.raises(SystemExit):  # which submitit does not store as a result
            main(["train", "-m", f"out={tmp_path}"])
    finally:
        signal.signal(signal.SIGUSR2, before)


def test_submitit_may_not_start_a_job_twice(capsys):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    launcher = ["hydra/launcher=submitit_local", "hydra.launcher.tasks_per_node=2"]
    assert main(["train", "-m", *launcher]) == 1
    assert "tasks_per_node must be 1" in capsys.readouterr().err


def test_optuna_finds_the_best_trial_on_a_validation_split(scene, tmp_path, capsys):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    study = [f"hydra.sweeper.storage='sqlite:///{tmp_path}/study.db'", "hydra.sweeper.n_trials=3"]
    assert main(["train", "-m", "+sweeps=optuna", *study, *arguments(scene, tmp_path)]) == 0
    scores = {metrics_of(tmp_path / job)["psnr"]: job for job in "012"}
    result = OmegaConf.load(tmp_path / "optimization_results.yaml")
    assert len(scores) == 3 and result.best_value == max(scores)
    best = OmegaConf.load(tmp_path / scores[max(scores)] / "config.yaml")
    assert best.model.lr.means == result.best_params["model.lr.means"] and best.data.val_every
    assert "3 of 3 runs finished" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("override", "package"),
    [
        ("hydra/launcher=submitit_slurm", "hydra-submitit-launcher"),
        ("+sweeps=optuna", "hydra-optuna-sweeper"),
    ],
)
def test_a_missing_plugin_is_named(override, package, monkeypatch, capsys):
    monkeypatch.setattr(metadata, "distributions", lambda **_: [])
    assert main(["train", "-m", override]) == 1
    assert f"pip install {package}" in capsys.readouterr().err
