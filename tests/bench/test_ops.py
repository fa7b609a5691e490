import json
import subprocess
import sys

import pytest
import torch
from PIL import Image

from splatlab.bench import ops, timing
from splatlab.bench.case import Case, Setting
from splatlab.bench.results import PEER, Row, compare, table
from splatlab.bench.timing import Activity, Spread
from splatlab.errors import SplatlabError

OPS = {"slice_regular", "slice_random", "total_variation", "view_directions", "photometric"}
MARK = Activity("at::cuda::(anonymous namespace)::spin_kernel(long)", 0.001)


def test_a_quick_run_times_every_op_and_writes_its_files(tmp_path, capsys):
    rows = ops.run(tmp_path / "bench", quick=True)
    assert {row.op for row in rows} == OPS
    assert [row.error for row in rows if row.error] == []
    for row in rows:
        assert 0 < row.wall.low <= row.wall.median <= row.wall.high
        assert (row.kernel is not None) == torch.cuda.is_available()
    report = json.loads((tmp_path / "bench" / "ops.json").read_text())
    assert report["versions"]["torch"] == torch.__version__
    assert [row["wall"]["median"] for row in report["rows"]] == [row.wall.median for row in rows]
    assert {path.stem for path in (tmp_path / "bench").glob("*.png")} == OPS
    assert "16x16x8" in capsys.readouterr().out


def test_only_selects_by_op_case_and_variant(tmp_path):
    Image.new("L", (9, 7), 90).save(tmp_path / "grey.png")
    rows = ops.run(tmp_path, tmp_path / "grey.png", "regular 8x8x4 not:noise torch", quick=True)
    assert [(row.op, row.variant, row.error) for row in rows] == [("slice_regular", "torch", None)]


def test_bad_arguments_are_explained(tmp_path):
    with pytest.raises(SplatlabError, match="total_variation"):
        ops.run(tmp_path, only="nothing")
    with pytest.raises(SplatlabError, match=r"absent\.jpg"):
        ops.run(tmp_path, photo=tmp_path / "absent.jpg")


def test_failures_become_rows(tmp_path, monkeypatch, capsys):
    def broken(*_):
        raise RuntimeError("no\nluck")

    def ones():
        return (torch.ones(4),)

    cases = [
        Case("sum", "fine", 2**30, ones, {"bad": broken, "good": torch.sum}),
        Case("other", "no inputs", 2**30, broken, {"good": torch.sum}),
    ]
    monkeypatch.setattr(ops, "SUITES", [lambda _: cases])
    bad, good, starved = ops.run(tmp_path, quick=True)
    assert (bad.error, good.error, starved.error) == ("RuntimeError: no luck", None, bad.error)
    assert good.wall.median > 0
    assert "sum, bad: RuntimeError: no luck" in capsys.readouterr().out


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_variants_of_a_case_do_the_same_work(device):
    setting = Setting(torch.device(device), None, quick=True)
    for case in (case for suite in ops.SUITES for case in suite(setting)):
        inputs = case.inputs()
        *others, reference = (variant(*inputs) for variant in case.variants.values())
        assert all(gradient.norm() > 0 for gradient in reference)
        for gradients in others:
            # Only the first: on cell boundaries, the peer's gradient in the colours is its own.
            assert (gradients[0] - reference[0]).norm() < 1e-2 * reference[0].norm(), case.label


def test_kernels_are_attributed_to_the_step_between_their_marks():
    setup, a, b = Activity("setup", 9.0), Activity("a", 1.0), Activity("b", 2.0)
    timeline = [setup, MARK, a, b, MARK, MARK, a, MARK, setup, MARK, b, MARK]
    steps = timing.between_marks(timeline, ["x", "x", "y"])
    assert steps == {"x": [[a, b], [a]], "y": [[b]]}
    assert timing.kernel_time(steps["x"]) == Spread(2.0, 1.2, 2.8, 2)
    assert timing.costliest_kernels(steps["x"]) == {"a": 1.0, "b": 1.0}
    with pytest.raises(RuntimeError, match="5 of 6"):
        timing.between_marks(timeline[:-1], ["x", "x", "y"])


def test_speedups_and_floor_share():
    def row(variant, kernel, wall):
        return Row("op", "case", variant, 0.1, Spread.of([wall]), Spread.of([kernel]))

    ours, peer = row("cuda", 0.2, 0.5), row(PEER, 1.0, 2.0)
    compare([ours, peer], on_gpu=True)
    assert (ours.kernel_speedup, ours.wall_speedup, ours.floor_share) == (5, 4, 0.5)
    assert "case | 0.2/0.5 (5/4×) 50% | 1/2 10%" in table([ours, peer])


@pytest.mark.gpu
def test_the_recorder_sees_each_launch():
    values = torch.zeros(1000, device="cuda")
    with timing.KernelRecorder() as recorder:
        recorder.record("one", lambda: values.add_(1))
        values.mul_(2)
        recorder.record("two", lambda: values.add_(1).cos_())
    assert {key: len(steps[0]) for key, steps in recorder.results().items()} == {"one": 1, "two": 2}


def test_importing_the_package_loads_no_torch():
    code = "import sys, splatlab.bench; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
