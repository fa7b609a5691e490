import json

import numpy as np
import pytest

from splatlab.bench.command import main
from splatlab.data.demo import DemoOptions, demo_scene
from splatlab.data.load import load_scene
from splatlab.data.options import SceneOptions
from splatlab.models.splat.data_module import TileDataModule


def test_the_step_benchmark_has_a_row_for_each_variant(tmp_path):
    demo = ["data.demo.views=4", "data.demo.size=24", "strategy.max_gaussians=50", "logger=csv"]
    variants = ["--vary", "data.grid=1", "--vary", "data.grid=2 model.sh_degree=0"]
    assert main(["step", *demo, *variants, "--steps", "1", "--out", str(tmp_path)]) == 0
    rows = json.loads((tmp_path / "step.json").read_text())["rows"]
    assert [(row["grid"], row["num_gaussians"]) for row in rows] == [(1, 50), (2, 50)]
    assert [row["step_ms"]["samples"] for row in rows] == [1, 1]


def test_no_timed_step_prepares_a_view_that_the_run_keeps(tmp_path, monkeypatch):
    prepare, at_steps = TileDataModule._train_view, []

    def noting_the_step(data, sample):
        at_steps.append(data.trainer.lightning_module.model.steps_done)
        return prepare(data, sample)

    monkeypatch.setattr(TileDataModule, "_train_view", noting_the_step)
    demo = ["data.demo.views=40", "data.demo.size=16", "strategy.max_gaussians=50", "logger=csv"]
    assert main(["step", *demo, "--vary", "seed=0", "--steps", "1", "--out", str(tmp_path)]) == 0
    assert len(at_steps) > 30 and max(at_steps) < 20


def test_a_scaled_scene_keeps_its_frame(tmp_path):
    source, out = demo_scene(DemoOptions(views=4, size=24), False), tmp_path / "large"
    main(["scene", str(source), str(out), "--size", "48", "72", "--photos", "8"])
    small, large = (load_scene(SceneOptions(path=str(path))) for path in (source, out))
    assert len(large.photos) == 8
    points = small.frame.to_input(small.points[:20])
    before = small.photos[3].camera.project(small.frame.to_training(points))
    after = large.photos[7].camera.project(large.frame.to_training(points))
    np.testing.assert_allclose(after, before * (2, 3), atol=1e-6)


@pytest.mark.slow
def test_the_ranks_benchmark_trains_the_same_splats_on_each_number_of_ranks(tmp_path):
    demo = ["data.demo.views=4", "data.demo.size=48", "trainer.accelerator=cpu"]
    assert main(["ranks", *demo, "--splats=500", "--ranks", "1", "2", f"--out={tmp_path}"]) == 0
    one, two = json.loads((tmp_path / "ranks.json").read_text())["rows"]
    assert one["num_gaussians"] == two["num_gaussians"] == 500
    assert one["exchanged_bytes_per_step"] == 0 < two["exchanged_bytes_per_step"]
    assert abs(one["psnr"] - two["psnr"]) < 0.01
