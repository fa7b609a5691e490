"""`splatlab eval` of sweeps and splat files, and what a report then makes of real runs."""

import json
import shutil

import pytest
import torch

from splatlab.cli import main
from splatlab.errors import SplatlabError
from splatlab.report.comparison import Report
from splatlab.report.spreadsheet import records
from splatlab.run.evaluate import evaluate
from splatlab.run.lpips import backbone
from splatlab.run.reopen import reopen
from splatlab.splats.formats import write_ply
from tests.data.captures import write_colmap
from tests.run.runs import QUICK, metrics_of, resume, run

CPU = "trainer.accelerator=cpu"


@pytest.fixture(scope="module")
def finished(scene, tmp_path_factory):
    out = tmp_path_factory.mktemp("sweep")
    line = ["train", "-m", *QUICK, f"data.path={scene}", "model.antialiased=false,true"]
    assert main([*line, f"out={out}"]) == 0
    return out


@pytest.fixture
def sweep(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "sweep")


@pytest.fixture
def alexnet(tmp_path, monkeypatch):
    """Seeded weights, in the place of the published file."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (folder := tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.manual_seed(0)
    torch.save(
        backbone("alex")[0].state_dict(prefix="features."), folder / "alexnet-owt-7be5be79.pth"
    )


def test_a_run_scores_by_lpips_or_stops_before_it_trains(scene, tmp_path, alexnet):
    metrics = run(scene, tmp_path / "run", "trainer.lpips=alex")
    assert metrics["lpips"] == evaluate(tmp_path / "run", [CPU])["mean"]["lpips"] > 0
    assert metrics["file_bytes"] == (tmp_path / "run/splats.ply").stat().st_size
    assert records(Report.of(tmp_path))[0]["lpips_alex"] == metrics["lpips"]
    with pytest.raises(SplatlabError, match="vgg weights are missing"):
        run(scene, tmp_path / "other", "trainer.lpips=vgg")
    assert not (tmp_path / "other").exists()


def test_a_sweep_is_scored_again_for_its_report(sweep, alexnet, capsys):
    assert main(["eval", str(sweep), CPU, "--protocol", "3dgs", "--lpips", "alex"]) == 0
    assert "Scores follow the 3dgs protocol" in capsys.readouterr().out
    for job, row in zip("01", records(Report.of(sweep)), strict=True):
        mean = json.loads((sweep / job / "eval.json").read_text())["mean"]
        assert (row["ssim"], row["lpips_alex"]) == (mean["ssim"], mean["lpips"])
        assert row["ssim"] != metrics_of(sweep / job)["ssim"]

    resume(sweep / "1", "trainer.max_steps=6")
    report = Report.of(sweep)
    row = records(report)[1]
    assert row["variant"] == "trainer.max_steps=6 model.antialiased=true"
    assert (row["ssim"], row["lpips_alex"]) == (metrics_of(sweep / "1")["ssim"], None)
    assert any("different protocols" in warning for warning in report.warnings)


def test_scores_on_other_photos_are_told_apart(sweep):
    evaluate(sweep / "0", [CPU, "data.downscale=2"])
    report = Report.of(sweep)
    assert "1 run are from splatlab eval trainer.accelerator=cpu data.downscale=2" in report.origin
    assert any("differ in their held-out photos" in warning for warning in report.warnings)


def test_a_run_that_cannot_be_scored_leaves_the_others(sweep, capsys):
    (sweep / "0/checkpoints/last.ckpt").unlink()
    assert main(["eval", str(sweep), CPU]) == 1
    assert "1 of 2 runs" in capsys.readouterr().err and (sweep / "1/eval.json").exists()


@pytest.mark.parametrize("job", "01")
def test_a_ply_scores_as_its_run_does_and_joins_a_report(scene, sweep, job, caplog):
    settings = [CPU, f"data.path={scene}", "data.test_every=4", "strategy.max_gaussians=4"]
    out = ["--out", str(sweep / "theirs/eval.json"), "--name", "Theirs"]
    assert main(["eval", str(sweep / job / "splats.ply"), *settings, "data.grid=2", *out]) == 0
    report, metrics = Report.of(sweep), metrics_of(sweep / job)
    *ours, row = records(report)
    assert [each["variant"] for each in ours] == [
        "model.antialiased=false",
        "model.antialiased=true",
    ]
    assert row["variant"] == "Theirs" and row["fps"] > 0 and not report.warnings
    for key in ("psnr", "ssim", "num_gaussians", "file_bytes"):
        assert row[key] == pytest.approx(metrics[key], abs=1e-4)
    assert "far from" not in caplog.text


@pytest.mark.gpu
def test_a_gpu_gives_the_cpus_scores_of_a_run_and_of_its_ply(scene, tmp_path, alexnet):
    scoring = ["trainer.protocol=3dgs", "trainer.lpips=alex", "data.grid=2"]
    on_gpu = ["trainer.accelerator=gpu", "kernels.raster=cuda", "trainer.max_steps=30"]
    metrics = run(scene, tmp_path / "run", *scoring, *on_gpu)
    assert metrics["fps"] > 0 and metrics["train_psnr"] > 0
    expected = evaluate(tmp_path / "run", [CPU])["mean"]
    ply = evaluate(
        tmp_path / "run/splats.ply", [f"data.path={scene}", "data.test_every=4", *scoring]
    )
    for key in ("psnr", "ssim", "lpips"):
        assert [metrics[key], ply["mean"][key]] == pytest.approx([expected[key]] * 2, abs=2e-2)


def test_a_ply_needs_its_scene_and_that_scenes_coordinates(scene, sweep, caplog):
    with pytest.raises(SplatlabError, match=r"with data\.path=DIR"):
        evaluate(sweep / "0/splats.ply")
    saved = reopen(sweep / "0").checkpoint
    moved = saved.gaussians._replace(means=saved.gaussians.means + 2)
    write_ply(sweep / "moved.ply", moved, saved.frame)
    evaluate(sweep / "moved.ply", [CPU, f"data.path={scene}"])
    assert "far from the scene's points" in caplog.text


@pytest.mark.parametrize("name", ["0/eval.json", "notes.json"])
def test_eval_replaces_its_own_scores_and_no_other_file(sweep, name, capsys):
    line = ["eval", str(sweep / "0"), CPU, *(["--out", str(sweep / name)] * ("notes" in name))]
    assert main(line) == main(line) == 0
    (sweep / name).write_text('{"mine": 1}')
    assert main(line) == 1 and (sweep / name).read_text() == '{"mine": 1}'
    assert "splatlab did not write it" in capsys.readouterr().err


def test_a_single_run_of_the_demo_joins_its_sweeps_row(tmp_path):
    demo = [*QUICK, "data.demo.size=24", "trainer.max_steps=0"]
    assert main(["train", "-m", *demo, "seed=0", f"out={tmp_path / 'sweep'}"]) == 0
    assert main(["train", *demo, "seed=2", f"out={tmp_path / 'single'}"]) == 0
    assert [(row["variant"], row["seeds"]) for row in records(Report.of(tmp_path))] == [("base", 2)]


def test_the_suite_reports_each_scene_the_mean_and_the_worst_views(tmp_path):
    for name in ("a", "b"):
        write_colmap(tmp_path / "scenes" / name)
    line = ["train", "-m", "+sweeps=suite", *QUICK, "data.test_every=2", "trainer.save=false"]
    assert main([*line, f"data.path={tmp_path / 'scenes'}", f"out={tmp_path / 'suite'}"]) == 0
    page = (tmp_path / "suite/report.md").read_text()
    assert "| PSNR, colour-corrected | a | b | mean |" in page
    for job in "01":
        picture = tmp_path / f"suite/report-images/{job}-worst-0.jpeg"
        assert picture.read_bytes() == (tmp_path / f"suite/{job}/seams/worst.jpg").read_bytes()
        assert f"base: {metrics_of(tmp_path / 'suite' / job)['worst_view']}, " in page
