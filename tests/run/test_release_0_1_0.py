"""What users stored with release 0.1.0, and the programs that its manual taught, keep working.

Never write the folder `release_0_1_0` again. Commit 2c2081f made it, from the tests' scene.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import splatlab
from splatlab.cli import main
from tests.run.runs import At, arguments, history, metrics_of, resume, run, saved

pytestmark = pytest.mark.usefixtures("brief_pose_fits")

STORED = Path(__file__).with_name("release_0_1_0")

PATIENT = """
from dataclasses import dataclass

from splatlab.splats.strategies.default import DefaultStrategy


@dataclass
class Patient(DefaultStrategy):
    share: float = 0.5

    def refines_at(self, context):
        is_early = context.schedule.progress(context.step) < self.share
        return is_early and super().refines_at(context)
"""
SOLID = """
from dataclasses import dataclass

from splatlab.losses import ImageLoss


@dataclass
class Solid(ImageLoss):
    weight: float
    names = ("solid",)

    def pixel_terms(self, rendering, target):
        return [self.weight * target.pixel_weight * (1 - rendering.alpha)]
"""
SHORT = """# @package _global_
trainer:
  max_steps: 10000
per_strategy:
  DefaultStrategy:
    absgrad: true
"""


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(STORED, tmp_path / "runs/old")


def test_its_run_opens_with_the_same_scores(scene, old):
    assert main(["eval", str(old), f"data.path={scene}"]) == 0
    before, now = (json.loads((run / "eval.json").read_text()) for run in (STORED, old))
    assert {key: now["mean"][key] for key in before["mean"]} == pytest.approx(
        before["mean"], abs=1e-3
    )
    result = splatlab.load(old, f"data.path={scene}")
    assert result.metrics == metrics_of(STORED) and len(result.cameras) == 4
    torch.testing.assert_close(
        result.gaussians.means, splatlab.load(old / "splats.ply").gaussians.means
    )


def test_its_run_resumes_from_all_that_it_saved(scene, old):
    resume(old, f"data.path={scene}")
    stored = saved(STORED)["model"]
    torch.testing.assert_close({key: saved(old)["model"][key] for key in stored}, stored)
    assert metrics_of(old).keys() >= metrics_of(STORED).keys()

    assert resume(old, "trainer.max_steps=14")["steps"] == 14
    assert history(old, "train/loss")[:-1] == history(STORED, "train/loss")


def test_its_run_repeats_with_the_same_result(scene, old, tmp_path):
    """Settings that are newer than the run change nothing. Rounding differs between machines."""
    again = splatlab.train(f"repeat={old}", f"data.path={scene}", f"out={tmp_path / 'again'}")
    assert again.metrics["psnr"] == pytest.approx(metrics_of(STORED)["psnr"], abs=0.02)
    assert history(again.folder, "train/loss") == [
        (step, pytest.approx(loss, rel=1e-3)) for step, loss in history(STORED, "train/loss")
    ]


def test_its_run_reports_exports_and_can_be_replaced(scene, old):
    assert main(["report", str(old.parent)]) == 0
    assert f"{metrics_of(STORED)['psnr']:.2f}" in (old.parent / "report.md").read_text()
    assert main(["export", str(old), f"data.path={scene}", "--format=spz"]) == 0
    run(scene, old, "overwrite=true")
    assert not (old / "export").exists() and not (old / "eval.json").exists()


def test_its_manuals_variants_train(scene, tmp_path, monkeypatch):
    files = {
        "released_variants/patient.py": PATIENT,
        "released_variants/solid.py": SOLID,
        "my_conf/strategy/patient.yaml": "_target_: released_variants.patient.Patient",
        "my_conf/recipe/short.yaml": SHORT,
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.syspath_prepend(Path.cwd())
    chosen = ["recipe=short", "strategy=patient", "strategy.share=0.25", "data.grid=2"]
    chosen.append("+model.losses.solid={_target_:released_variants.solid.Solid,weight:0.1}")
    lines = [line for line in arguments(scene, tmp_path, *chosen) if line != "recipe=demo"]
    assert main(["train", "--config-dir", "my_conf", *lines]) == 0
    strategy = saved(tmp_path)["config"]["strategy"]
    assert (strategy["share"], strategy["absgrad"]) == (0.25, True)
    assert 0 < history(tmp_path, "train/solid")[0][1] <= 0.1


def test_its_manuals_python_runs(scene, tmp_path):
    from torch.utils.data import DataLoader

    from splatlab.bilagrid import BilateralGrid, color_correct, slice, total_variation_loss
    from splatlab.config.loader import compose
    from splatlab.data.cache import PhotoCache
    from splatlab.data.load import load_scene
    from splatlab.data.options import SceneOptions
    from splatlab.data.rays.dataset import RayCollator, SceneDataset
    from splatlab.data.rays.photos import TrainingPhotos
    from splatlab.data.rays.samplers import UniformSampler
    from splatlab.run.train import train
    from splatlab.splats.formats import read_ply, write_ply, write_splat, write_spz

    assert all(map(callable, (BilateralGrid, color_correct, slice, total_variation_loss)))

    options = SceneOptions(str(scene), cache_gib=8)
    loaded = load_scene(options)
    cache = PhotoCache(loaded, options)
    cache.warm()
    assert cache[0].rgb.shape == (32, 48, 3)

    photos = TrainingPhotos([loaded])
    sampler = UniformSampler(photos, batch_size=64, steps=range(1))
    (rays,) = DataLoader(
        SceneDataset(photos), batch_sampler=sampler, collate_fn=RayCollator(photos)
    )
    assert rays.origins.shape == rays.directions.shape == rays.colors.shape == (64, 3)

    gaussians = read_ply(str(STORED / "splats.ply"), loaded.frame, sh_degree=3)
    for write, name in [(write_ply, "a.ply"), (write_splat, "a.splat")]:
        assert write(name, gaussians, loaded.frame) == 60
    assert write_spz("a.spz", gaussians, loaded.frame, antialiased=False) == 60

    def agree(module):
        steps.append(module.model.state.ranks.agreed(torch.arange(3)))

    steps = []
    config = compose(arguments(scene, tmp_path))
    metrics = train(config, gaussians=gaussians, callbacks=[At(1, agree)])
    assert metrics == metrics_of(tmp_path) and metrics["num_gaussians"] == 60 and len(steps) == 1
