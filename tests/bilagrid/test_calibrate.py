import itertools
import json

import pytest
import torch

from splatlab.bilagrid import calibrate
from splatlab.errors import SplatlabError
from splatlab.ops.bilagrid import launch
from splatlab.ops.bilagrid.launch import BlockShape, Calibrated, Problem
from splatlab.ops.bilagrid.reference import Window

GRID = (8, 3, 3)
PROBLEM = Problem(GRID, 1, 40, 150, Window(150, 40))
CASE = Calibrated(PROBLEM.pixels, GRID, BlockShape(6, 1), BlockShape(3, 5))
DEFAULT_THREADS = [32 * shape.warps for shape in launch.DEFAULT_SHAPES]


def forget():
    launch.load.cache_clear()
    launch.plan.cache_clear()


@pytest.fixture
def device(kernel_device, monkeypatch, tmp_path):
    """A card that has not been calibrated."""
    monkeypatch.setattr(launch, "cache_dir", lambda name: tmp_path)
    monkeypatch.setattr(calibrate, "IMAGE_SIZES", [(150, 40)])
    monkeypatch.setattr(calibrate, "GRID_SHAPES", [GRID])
    forget()
    yield kernel_device
    forget()


def threads(problem, device):
    return [planned.threads for planned in launch.plan(problem, device)]


def test_stored_shapes_serve_similar_problems_only(device):
    assert threads(PROBLEM, device) == DEFAULT_THREADS
    launch.store([CASE], device)
    assert threads(PROBLEM, device) == threads(PROBLEM._replace(height=30), device) == [192, 96]
    assert threads(PROBLEM._replace(images=9), device) == DEFAULT_THREADS
    assert threads(PROBLEM._replace(grid=(4, 3, 3)), device) == DEFAULT_THREADS


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: "[]",
        lambda text: "\udcff",
        lambda text: json.dumps(json.loads(text) | {"card": "another"}),
        lambda text: json.dumps(json.loads(text) | {"format": 0}),
        lambda text: text.replace("[3, 5]", "[32, 5]"),
        lambda text: text.replace("[3, 5]", "[3, 0.5]"),
    ],
)
def test_a_damaged_or_foreign_file_is_ignored_with_a_warning(device, caplog, damage):
    path = launch.store([CASE], device)
    path.write_text(damage(path.read_text()), "utf-8", "surrogateescape")
    assert threads(PROBLEM, device) == DEFAULT_THREADS
    assert str(path) in caplog.text


def test_stores_the_quickest_shapes(device, capsys):
    clock = itertools.count(1000, -1)  # each candidate beats the one before

    def milliseconds(call):
        call()
        return next(clock)

    calibrate.calibrate(device, milliseconds)
    assert threads(PROBLEM, device) == [256, 128]
    assert "150×40" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize("kernel_device", [torch.device("cuda", 0)], ids=["cuda"])
def test_runs_on_a_gpu(device):
    assert calibrate.run() == 0
    assert [case.pixels for case in launch.load(device)] == [PROBLEM.pixels]


def test_needs_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SplatlabError, match="no GPU"):
        calibrate.run()
