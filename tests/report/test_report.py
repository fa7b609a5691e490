import shutil

import numpy as np
import pytest
import yaml
from PIL import Image
from scipy.stats import ttest_ind

from splatlab.cli import main
from splatlab.config.convert import to_plain
from splatlab.config.loader import compose
from splatlab.report import pages
from splatlab.report.comparison import Report
from splatlab.report.spreadsheet import records
from splatlab.report.statistics import Difference, Estimate, pareto_front
from splatlab.report.table import terminal_text
from splatlab.report.wandb_summary import _plots_by_name
from tests.report.folders import reported, write_job, write_sweep

PSNRS = {1: [25.0, 25.2, 25.1], 2: [25.05, 25.25, 25.15], 3: [24.0, 24.1, 23.9]}


@pytest.fixture
def tiling(tmp_path):
    def results(grid, seed):
        costs = {"train_seconds": 10 * grid + seed / 10, "peak_gpu_bytes": 2**32 // grid}
        return {"psnr": PSNRS[grid][seed], "grid": grid, **costs}

    jobs = [({"seed": s, "data.grid": g}, results(g, s)) for s in range(3) for g in PSNRS]
    return write_sweep(tmp_path, jobs)


def test_the_margin_is_welchs():
    a, b = [1.0, 2.0, 4.0], [7.0, 7.5]
    difference = Difference.between(Estimate.of(a), Estimate.of(b))
    interval = ttest_ind(a, b, equal_var=False).confidence_interval(0.95)
    low, high = difference.value - difference.margin, difference.value + difference.margin
    assert (low, high) == pytest.approx(tuple(interval))
    assert Difference.between(Estimate.of([1, 1]), Estimate.of([1, 1])).within_noise


def test_the_front_keeps_ties_and_drops_the_beaten():
    points = [(3, 9), (1, 5), (2, 5), (1, 5), (1, 4), (4, 8)]
    assert pareto_front([(Estimate.of([x]), Estimate.of([y])) for x, y in points]) == [1, 3, 0]


def test_a_report_holds_means_differences_fronts_and_pictures(tiling, capsys):
    rows = reported(tiling)
    assert [row["variant"] for row in rows] == ["data.grid=1", "data.grid=2", "data.grid=3"]
    assert [float(row["psnr"]) for row in rows] == pytest.approx([25.1, 25.15, 24.0])
    assert [float(row["psnr_std"]) for row in rows] == pytest.approx([0.1] * 3)
    assert [float(row["psnr_delta"]) for row in rows[1:]] == pytest.approx([0.05, -1.1])
    assert [row["psnr_within_noise"] for row in rows] == ["", "True", "False"]
    assert [row["pareto"] for row in rows] == ["time", "memory", "memory"]  # 0.05 dB is noise

    for text in (capsys.readouterr().out, (tiling / "report.md").read_text()):
        assert "+0.05 ± 0.23 ≈" in text and "-1.10 ± 0.23  " in text.replace("|", "")
        assert "Best by PSNR: data.grid=2, with 25.15 dB" in text
        assert "Within noise of it: data.grid=1." in text
        assert "1.99×" in text and "warning" not in text.lower()
    pictures = {path.stem for path in (tiling / "report-images").iterdir()}
    seams = {"0-seam-2-0", "0-seam-2-1", "0-seam-3-0", "0-seam-3-2"}
    assert pictures == {"0-time", "0-memory", "0-loss", *seams}
    error = np.array(Image.open(tiling / "report-images/0-seam-2-1.png"))[100, -272:]
    assert error[100].sum() < 10 and error[200].sum() > 600


def test_a_profiled_sweep_shows_its_waiting(tmp_path, capsys):
    def profiled(share):
        return {"profile": {"step_ms": 12.5, "data_wait_share": share, "gpu_wait_share": None}}

    jobs = [({"loading": "resident"}, profiled(0.004)), ({"loading": "slow"}, profiled(0.25))]
    rows = reported(write_sweep(tmp_path, jobs))
    assert [float(row["profile.data_wait_share"]) for row in rows] == [0.004, 0.25]
    printed = capsys.readouterr().out
    assert "data wait, %" in printed and "25.00" in printed and "GPU wait" not in printed


def test_the_baseline_can_be_chosen(tiling, capsys):
    rows = records(Report.of(tiling, "data.grid=3"))
    assert [row["psnr_delta"] for row in rows] == pytest.approx([1.1, 1.15, None])
    assert main(["report", str(tiling), "--baseline", "data.grid=4"]) == 1
    assert "There are: data.grid=1; data.grid=2" in capsys.readouterr().err


def test_one_seed_says_nothing_of_noise_even_if_repeated(tmp_path):
    jobs = [({"x": x}, {"psnr": psnr}) for x, psnr in [(1, 20), (1, 20.1), (2, 30), (2, 30.1)]]
    report = Report.of(write_sweep(tmp_path, jobs))
    _, row = records(report)
    assert (row["seeds"], row["psnr_std"], row["psnr_within_noise"]) == (1, None, None)
    text = terminal_text(report)
    assert "+10.00 ?" in text and "≈" not in text and "±" not in text


def test_scenes_are_compared_apart_and_averaged_only_where_all_finished(tmp_path):
    psnrs = {("/a/s", 1): 20, ("/a/s", 2): 21, ("/a/s", 3): 9, ("/b/s", 1): 30, ("/b/s", 2): 33}
    jobs = [({"data.path": path, "x": x}, {"psnr": psnr}) for (path, x), psnr in psnrs.items()]
    jobs.append(({"data.path": "/b/s", "x": 3}, {"status": "failed", "reason": "no room"}))
    rows = records(Report.of(write_sweep(tmp_path, jobs)))
    assert [row["scene"] for row in rows[::3]] == ["/a/s", "/b/s", "Mean over 2 scenes"]
    assert [row["psnr_delta"] for row in rows] == [None, 1, -11, None, 3, None, None, 2, None]
    assert rows[-1]["trouble"] == "1 failed: no room"


def test_a_variant_has_one_name_in_all_scenes(tmp_path):
    jobs = [("/a", 1, 20), ("/a", 2, 21), ("/b", 1, 30)]
    write_sweep(tmp_path, [({"data.path": at, "x": x}, {"psnr": psnr}) for at, x, psnr in jobs])
    report = Report.of(tmp_path)
    labels = [[variant.label for variant in each.variants] for each in report.comparisons]
    assert labels == [["x=1", "x=2"], ["x=1"], ["x=1"]] and records(report)[-1]["psnr"] == 25


def test_the_plots_of_a_wandb_panel_have_one_size(tmp_path):
    jobs = [({"data.path": "/a", "x": x}, {}) for x in (1, 2)] + [({"data.path": "/b", "x": 1}, {})]
    panels = _plots_by_name(Report.of(write_sweep(tmp_path, jobs))).values()
    assert max(map(len, panels)) > 1
    assert all(len({image.size for _, image in panel}) == 1 for panel in panels)


def test_refined_poses_compare_with_unrefined_by_their_aligned_score(tmp_path):
    jobs = [({"opt": False}, {"psnr": 20}), ({"opt": True}, {"psnr": 19, "psnr_pose_aligned": 22})]
    off, on = records(Report.of(write_sweep(tmp_path, jobs)))
    assert (on["variant"], on["psnr_delta"], on["psnr_pose_aligned_delta"]) == ("opt=true", -1, 2)
    assert (off["pareto"], on["pareto"]) == ("", "time")


@pytest.mark.parametrize(
    ("results", "warning"),
    [
        ({"device": "H100"}, "differ in GPU (H100, cpu)"),
        ({"commit": "b" * 40}, "differ in commit"),
        ({"commit": "a" * 40 + "-dirty"}, "differ in commit"),
        ({"steps": 5}, "number of steps"),
        ({"grid": 2}, "went on at grid 2"),
        ({"protocol": "3dgs"}, "different protocols (3dgs, splatlab)"),
        ({"protocol_departures": ["does not undistort photos"]}, "protocol does not undistort"),
        ({"test_set": "other"}, "differ in their held-out photos"),
    ],
)
def test_unlike_runs_draw_a_warning(tmp_path, results, warning):
    jobs = [({"seed": 0, "data.grid": 1}, {}), ({"seed": 1, "data.grid": 1}, results)]
    (found,) = Report.of(write_sweep(tmp_path, jobs)).warnings
    assert warning in found


def test_single_runs_are_named_by_their_configs(tmp_path):
    for name, overrides in {"a": [], "b": ["tiling=per_tile"], "c": ["seed=1"]}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.yaml").write_text(yaml.dump(to_plain(compose(overrides))))
        (tmp_path / name / "metrics.json").write_text('{"psnr": 20}')
    rows = [(row["variant"], row["seeds"]) for row in records(Report.of(tmp_path))]
    assert rows == [("tiling=ExactTiling", 2), ("tiling=PerTileTiling", 1)]


def test_a_newer_key_splits_no_variant_but_a_further_loss_does(tmp_path):
    further = [{"seed": 0}, {"seed": 1, "newer": 1}, {"model.losses.edge.weight": 1}]
    rows = records(Report.of(write_sweep(tmp_path, [(overrides, {}) for overrides in further])))
    assert [(row["variant"], row["seeds"]) for row in rows] == [
        ("base", 2),
        ("model.losses.edge.weight=1", 1),
    ]


def test_damaged_and_unfinished_runs_leave_the_rest(tmp_path):
    jobs = [({"x": 0}, {"status": "running"}), ({"x": 1}, {"psnr": None}), ({"x": 2}, {})]
    (write_sweep(tmp_path, jobs) / "2/metrics.json").write_text("{")
    (tmp_path / "1/seams/2.png").write_text("no image")
    report = Report.of(tmp_path)
    page = pages.write_report(report, tmp_path).read_text()
    assert "still running, or stopped early" in page and "2 is left out" in page


def test_a_sweep_with_no_finished_run_and_a_folder_with_none(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == main(["report", str(tmp_path / "none")]) == 1
    errors = capsys.readouterr().err
    assert "holds no runs" in errors and "is not a folder" in errors
    write_job(tmp_path / "0", {}, status="skipped", reason="needs a CUDA GPU")
    assert [row["trouble"] for row in reported(tmp_path)] == ["1 skipped: needs a CUDA GPU"]


def test_jobs_that_never_started_differ_by_a_setting_that_one_leaves_open(tmp_path):
    for number, binning in enumerate([None, "cuda"]):
        write_job(tmp_path / str(number), {"kernels.binning": binning}, "skipped", "no GPU")
    assert [row["trouble"] for row in reported(tmp_path)] == ["1 skipped: no GPU"] * 2


def test_names_stay_text_in_a_spreadsheet_markdown_latex_and_a_terminal(tmp_path, capsys):
    names = ["=1+1", "@a|<b>[c](d)\x1b[2J\n$\\frac$"]
    jobs = [({"data.path": "/-scene", "x": x}, {"psnr": 20 - i}) for i, x in enumerate(names)]
    rows = reported(write_sweep(tmp_path, jobs))
    assert [row["x"] for row in rows] == [f"'{name}" for name in names]
    assert (rows[1]["scene"], rows[1]["psnr_delta"]) == ("'-scene", "-1.0")
    assert r"| x=@a\|\<b\>\[c\](d) \[2J \$\\frac\$ |" in (tmp_path / "report.md").read_text()
    latex = r"x=@a\textbar{}\textless{}b\textgreater{}{[}c{]}(d) {[}2J \$\textbackslash{}frac\$ &"
    assert latex in (tmp_path / "report.tex").read_text()
    assert "\x1b" not in capsys.readouterr().out


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing them takes most of a report's time."""
    monkeypatch.setattr(pages, "plots", lambda _: [])


def test_scenes_are_columns_beside_their_mean(tmp_path, no_plots):
    def results(x, psnr):
        model = {"num_gaussians": 1000 * x, "file_bytes": 2_000_000 * x, "fps": 300 / x}
        return {"psnr": psnr, "lpips": 0.2 / x, "lpips_net": "vgg", "protocol": "3dgs", **model}

    psnrs = {("/a_1", 1): 20, ("/a_1", 2): 21, ("/b", 1): 30, ("/b", 2): 28, ("/b", 3): 9}
    jobs = [({"data.path": path, "x": x}, results(x, psnr)) for (path, x), psnr in psnrs.items()]
    reported(write_sweep(tmp_path, jobs))
    text, latex = ((tmp_path / f"report.{kind}").read_text() for kind in ("md", "tex"))
    assert "| x=1 | 20.00 | **30.00** | **25.00** |\n| x=2 | **21.00** | 28.00 | 24.50 |" in text
    assert r"\caption{PSNR. Scores follow the 3dgs protocol. Measured on cpu.}" in latex
    assert r" & a\_1 & b & mean \\" in latex and r"x=3 & -- & 9.00 & -- \\" in latex
    mean = r"x=2 & 24.50 & 0.5000 & \textbf{0.1000} & 2,000 & 4.0 & 150.0 & 10.0 \\"
    assert mean in latex and r"\textbf{1,000} & \textbf{2.0} & \textbf{300.0}" in latex


@pytest.mark.parametrize("name", ["report.md", "report.tex", "report-images/0-seam-2-0.png"])
def test_a_report_replaces_its_own_files_and_no_others(tmp_path, name, capsys, no_plots):
    sweep = write_sweep(tmp_path / "sweep", [({"x": x}, {"grid": 2}) for x in (1, 2)])
    reported(sweep)
    (sweep / "report-images/mine.png").write_text("mine")
    shutil.rmtree(sweep / "1")
    assert len(reported(sweep)) == 1
    assert {path.stem for path in sweep.glob("report-images/*")} == {"0-seam-2-0", "mine"}

    (sweep / name).write_text("mine")
    assert main(["report", str(sweep)]) == 1 and (sweep / name).read_text() == "mine"
    assert f"{name} would be replaced" in capsys.readouterr().err
    assert main(["report", str(sweep), "--out", str(tmp_path / "elsewhere")]) == 0


def test_without_a_list_of_files_a_report_is_known_by_its_content(tmp_path, no_plots):
    """As release 0.1.0 left it."""
    reported(write_sweep(tmp_path, [({}, {"grid": 2})]))
    for exit_code in (0, 1):
        for name in (".splatlab-files", "report.tex"):
            (tmp_path / name).unlink()
        assert main(["report", str(tmp_path)]) == exit_code
        (tmp_path / "report.md").write_text("# Notes\n")


def test_a_scene_that_is_reached_through_a_link_is_the_same_scene(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "garden")
    paths = [str(tmp_path / name) for name in ("garden", "link")]
    jobs = [({"data.path": path, "seed": seed}, {}) for seed, path in enumerate(paths)]
    (comparison,) = Report.of(write_sweep(tmp_path / "runs", jobs)).comparisons
    assert comparison.title == "garden" and [len(v.finished) for v in comparison.variants] == [2]
