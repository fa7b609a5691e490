import json
import time

import pytest

from splatlab.data.rays.dataset import SceneDataset
from splatlab.errors import SplatlabError
from splatlab.ops import stages
from splatlab.training.profile import covered
from tests.run import runs
from tests.run.test_nerf import TINY

WORKERS = ["data.rays.source=generated", "data.rays.workers=1"]
MODELS = {
    "splat": (["data.cache_gib=0", "data.disk_cache_gib=0"], ["render", "update"]),
    "occupancy": (
        [*TINY, *WORKERS, "nerf.marching=occupancy"],
        ["copy", "render/field"],
    ),
    "proposal": (TINY, ["backward", "render/nerfacc resample", "render/nerfacc composite"]),
}


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", MODELS)
def test_stages_are_reported_logged_and_traced(scene, tmp_path, name, accelerator, monkeypatch):
    # With many cores, all 16 steps would be loaded before the measured ones.
    monkeypatch.setattr("splatlab.models.splat.data_module.photo_threads", lambda: 2)
    overrides, own_stages = MODELS[name]
    if name == "occupancy":
        march = "march" if accelerator == "gpu" else "nerfacc traverse"
        own_stages = [*own_stages, f"render/{march}"]
    settings = ["profile=true", "trainer.max_steps=16", f"trainer.accelerator={accelerator}"]
    report = runs.run(scene, tmp_path, *overrides, *settings)["profile"]
    assert report == runs.metrics_of(tmp_path)["profile"]
    assert all(report[f"stage_ms/{stage}"] > 0 for stage in ("load", "collate", *own_stages))
    assert runs.history(tmp_path, "profile/data_wait_share") == [(16, report["data_wait_share"])]
    if accelerator == "gpu":
        assert 0 < report["gpu_wait_share"] < 1
    else:
        assert report["gpu_wait_share"] is None
    if name != "splat":
        spread = [report[f"samples_per_ray/{key}"] for key in ("median", "p99", "max")]
        assert spread == sorted(spread) and (spread[0] < spread[2]) == (name == "occupancy")

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(e["name"] == "render" and e["cat"] == "user_annotation" for e in events) == 4


def test_a_slow_loader_shows_as_waiting(scene, tmp_path, monkeypatch):
    def slowly(*arguments, fetch=SceneDataset.__getitems__):
        time.sleep(0.15)
        return fetch(*arguments)

    monkeypatch.setattr(SceneDataset, "__getitems__", slowly)
    report = runs.run(scene, tmp_path, *TINY, "profile=true", "trainer.max_steps=12")["profile"]
    assert 0.2 < report["data_wait_share"] < 1 and report["stage_ms/load"] > 75


def test_profiling_changes_no_result_and_ends_with_a_failed_run(scene, tmp_path):
    runs.run(scene, tmp_path / "plain", *TINY)
    runs.run(scene, tmp_path / "profiled", *TINY, "profile=true")
    runs.assert_same_model(tmp_path / "plain", tmp_path / "profiled")
    with pytest.raises(ZeroDivisionError):
        fail = runs.At(3, lambda _: 1 / 0)
        runs.run(scene, tmp_path / "failed", *TINY, "profile=true", callbacks=[fail])
    assert stages._recorder is None
    with pytest.raises(SplatlabError, match="needs 4 steps or more"):
        runs.run(scene, tmp_path / "short", "profile=true", "trainer.max_steps=3")


def test_overlapping_streams_count_once():
    assert covered([(20, 30), (5, 10), (8, 12), (22, 25)]) == 17
