"""A sweep that is run again into its folder."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from splatlab.cli import main
from splatlab.config.convert import read_yaml
from splatlab.errors import SplatlabError, Stopped
from splatlab.files import Outputs
from splatlab.sweep import job as sweep_job
from splatlab.sweep.job_record import JobFolders, JobRecord
from splatlab.sweep.outdated import warn_of_outdated_jobs
from tests.data.captures import noise, save, write_colmap
from tests.run.runs import arguments, metrics_of, resume
from tests.sweep.launched import first_steps

# Commit 2c2081f made the folder `release` with this command, and got Ctrl-C in its last job. Jobs
# 0 to 2 have lost their checkpoints since, and 1 and 2 their splats and renders.
RELEASE_COMMAND = """train -m +sweeps=tiling data.grid=2 equal=steps recipe=fast data.demo.views=4
data.demo.size=32 trainer.max_steps=4 strategy.max_gaussians=20 model.sh_degree=0 logger=csv
out=sweep"""


@pytest.fixture
def release(empty_cwd):
    return shutil.copytree(Path(__file__).parent / "release", empty_cwd / "sweep")


def contents(*folders):
    files = (path for folder in folders for path in folder.rglob("[!.]*") if path.is_file())
    return {path: path.read_bytes() for path in files}


def finished(sweep):
    return sorted(file.parent.name for file in sweep.glob("*/metrics.json"))


def failing(error):
    def fail(_):
        raise error

    return fail


def test_a_sweep_of_the_release_reports_and_goes_on(release, capsys):
    before = contents(*(release / job for job in "012"))
    assert main(["report", str(release)]) == 0
    assert "3 of 4 runs finished" in capsys.readouterr().out
    assert f"{metrics_of(release / '1')['psnr']:.2f}" in (release / "report.md").read_text()

    assert main(RELEASE_COMMAND.split()) == 0
    printed = capsys.readouterr().out
    assert "3 of 4 jobs are finished already" in printed and "4 of 4 runs finished" in printed
    assert first_steps(release / "3") == [0, 2] and finished(release) == list("0123")
    assert contents(*(release / job for job in "012")) == before

    assert main(RELEASE_COMMAND.split()) == 0
    assert "4 of 4 jobs are finished already" in capsys.readouterr().out


def test_a_job_that_the_release_never_started_keeps_its_recipe(release, caplog):
    record = json.loads((release / "2/job.json").read_text()) | {"status": "pending"}
    shutil.rmtree(release / "2")
    (release / "2").mkdir()
    (release / "2/job.json").write_text(json.dumps(record))

    assert main([*RELEASE_COMMAND.split(), "trainer.checkpoint_every=3"]) == 0
    ran, sibling = (read_yaml(release / job / "config.yaml") for job in "21")
    assert ran["strategy"]["_target_"] == sibling["strategy"]["_target_"]
    assert not ran["model"]["exposure"] and ran["trainer"]["checkpoint_every"] == 3
    assert finished(release) == list("0123") and "recipes of release" not in caplog.text


def test_jobs_that_join_those_of_the_release_get_a_warning(release, monkeypatch, caplog):
    monkeypatch.setattr(sweep_job, "train", lambda _: None)
    main([*RELEASE_COMMAND.split(), "seed=7"])
    assert "which may train differently: 0, 1, 2, 3." in caplog.text
    caplog.clear()
    main([*RELEASE_COMMAND.split(), "overwrite=true"])
    assert "recipes of release" not in caplog.text


def test_no_result_outlasts_an_overwrite_that_is_stopped(release, monkeypatch):
    (release / "0/renders/mine.txt").write_text("kept")
    (release / "report.txt").write_text("kept")
    with Outputs(release).writing([release / "report.md"], ""):
        (release / "report.md").write_text("old scores")
    monkeypatch.setattr(sweep_job, "train", failing(Stopped("Stopped.", signal.SIGINT)))
    assert main([*RELEASE_COMMAND.split(), "overwrite=true"]) == 130
    assert not finished(release) and not list(release.rglob("*.ckpt"))
    assert [path.name for path in release.glob("report*")] == ["report.txt"]

    monkeypatch.setattr(sweep_job, "train", (started := []).append)
    assert main(RELEASE_COMMAND.split()) == 0
    assert [(Path(job.out).name, job.resume) for job in started] == [(n, None) for n in "0123"]
    assert (release / "0/renders/mine.txt").read_text() == "kept"


def test_an_overwrite_whose_jobs_all_fail_reports_no_score(release, monkeypatch, capsys):
    monkeypatch.setattr(sweep_job, "train", failing(SplatlabError("The photos are gone.")))
    assert main([*RELEASE_COMMAND.split(), "overwrite=true"]) == 1
    assert "0 of 4 runs finished" in capsys.readouterr().out


def test_a_job_resumed_with_other_settings_is_no_longer_that_job(scene, tmp_path):
    command = ["train", "-m", *arguments(scene, tmp_path, "trainer.max_steps=1")]
    assert main(command) == 0
    resume(tmp_path / "0", "trainer.max_steps=2")
    assert main(command) == 0
    assert [metrics_of(tmp_path / job)["steps"] for job in "01"] == [2, 1]
    assert main([*command, "overwrite=true"]) == 0
    assert finished(tmp_path) == ["0"] and metrics_of(tmp_path / "0")["steps"] == 1


def test_a_job_of_the_release_is_found_if_its_recipe_was_automatic(release):
    """The release recorded `recipe=fast` whether or not it was typed. Its values have changed."""
    old = JobRecord.read(release / "0")
    typed = {key: value for key, value in old.overrides.items() if key != "recipe"}
    now = old.experiment | {"model": old.experiment["model"] | {"exposure": True}}
    folders = JobFolders(release)
    with folders.locked():
        assert folders.find(JobRecord(typed, now)) == [release / "0"]
        assert not folders.find(JobRecord(typed, now | {"recipe": "quality"}))


def test_jobs_from_before_the_scene_changed_are_named(tmp_path, caplog):
    scene = write_colmap(tmp_path / "scene")
    command = ["train", "-m", *arguments(scene, tmp_path / "sweep", "trainer.max_steps=1")]
    assert main([*command, "seed=0"]) == 0
    warn_of_outdated_jobs([tmp_path / "sweep/0"])
    assert "out of date" not in caplog.text
    save(scene / "images/b.png", noise(9))
    assert main([*command, "seed=1", "overwrite=true"]) == 0
    assert "their scores are out of date: 0." in caplog.text
    assert "changed between its runs (0 against 1)" in caplog.text


def test_a_sweep_writes_neither_into_its_scene_nor_over_another_programs(scene, tmp_path, capsys):
    assert main(["train", "-m", *arguments(scene, scene)]) == 1
    assert "among the scene's own files" in capsys.readouterr().err
    (tmp_path / "multirun.yaml").write_text("theirs: 1")
    assert main(["train", "-m", *arguments(scene, tmp_path)]) == 1
    assert contents(tmp_path) == {tmp_path / "multirun.yaml": b"theirs: 1"}


def test_placing_jobs_reads_each_record_once(release, monkeypatch):
    record, reads, read = JobRecord.read(release / "0"), [], JobRecord.read
    monkeypatch.setattr(JobRecord, "read", lambda folder: reads.append(folder) or read(folder))
    folders = JobFolders(release)
    for seed in range(10, 20):
        new = JobRecord({}, record.experiment | {"seed": seed})
        with folders.locked():
            assert not folders.find(new)
            folders.create(new, 0, str)
    assert len(reads) == 4 and len(folders.records) == 14


def test_jobs_after_a_cuda_fault_get_a_new_process(scene, tmp_path, monkeypatch):
    fault = RuntimeError("CUDA error: an illegal memory access was encountered")
    monkeypatch.setattr(sweep_job, "train", failing(fault))  # for good, but only in this process
    monkeypatch.setattr(sweep_job, "_cuda_has_faulted", False)
    assert main(["train", "-m", *arguments(scene, tmp_path, "seed=0,1")]) == 1
    records = [json.loads((tmp_path / job / "job.json").read_text()) for job in "01"]
    assert [record["status"] for record in records] == ["failed", "done"]
    assert finished(tmp_path) == ["1"]
