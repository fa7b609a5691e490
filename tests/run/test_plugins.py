"""The strategy, loss and correction of `examples/`, and the rules that such classes must keep."""

import signal
from pathlib import Path

import pytest
import torch
from torch import nn

from splatlab import ImageLoss, SplatlabError, Statistic, Strategy
from splatlab.config.loader import compose
from splatlab.errors import Stopped
from splatlab.models.splat.module import SplatModule
from tests.run.runs import arguments, assert_same_model, history, resume, run, saved, signal_at
from tests.splats.cases import assert_near

STRATEGY = "strategy._target_=error_strategy.ErrorStrategy"
LOSS = "+model.losses.wide._target_=wide_window_loss.WideWindowLoss"
CORRECTION = "+model.corrections.look._target_=appearance_network.Appearance"
ROUNDS = ["trainer.max_steps=10", "strategy.refine_start=0", "strategy.refine_every=3"]


@pytest.fixture(autouse=True)
def examples(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")


def test_the_examples_train_and_resume_exactly(scene, tmp_path):
    whole, halves = tmp_path / "whole", tmp_path / "halves"
    settings = [STRATEGY, LOSS, CORRECTION, *ROUNDS, "trainer.log_every=5"]
    assert run(scene, whole, *settings)["num_gaussians"] > 12
    model = saved(whole)["model"]
    assert model["strategy"] == {"rounds": 2}
    assert model["splats"]["buffers.blame"].max() > 0
    assert model["losses.0"]["module.log_width"] != -3
    assert model["corrections.look"]["module.output.weight"].any()
    assert history(whole, "train/wide")

    with pytest.raises(Stopped):
        run(scene, halves, *settings, callbacks=[signal_at(5, signal.SIGTERM)])
    resume(halves)
    assert_same_model(whole, halves)


class Curious(Strategy):
    statistics = tuple(Statistic)

    def after_step(self, state, context):
        pass


def after_two_steps(scene, out, grid):
    curious = f"strategy._target_={__name__}.Curious"
    own = ["model.exposure=true", "model.vignetting=true", "model.response.warmup_steps=0"]
    config = compose(arguments(scene, out, curious, LOSS, CORRECTION, *own, f"data.grid={grid}"))
    module = SplatModule.from_config(config)
    module.load_photos()
    model = module.model
    for photo_id in model.scene.train_ids[:2]:
        model.update([module.data.whole_view(photo_id).retiled(grid)], 1.0)
    parts = model.state_dict()
    return model.state.statistics | {
        "response": parts["response"]["values"],
        "loss": parts["losses.0"]["exp_avg.log_width"],
        "correction": parts["corrections.look"]["exp_avg.output.weight"],
    }


def test_tiles_give_the_statistics_and_corrections_of_the_whole_photo(scene, tmp_path):
    whole, tiled = (after_two_steps(scene, tmp_path, grid) for grid in (1, 2))
    assert {statistic.name for statistic in Statistic} <= whole.keys()
    for name, expected in whole.items():
        assert_near(tiled[name], expected, 1e-3, name)


class FarSighted(ImageLoss):
    names = ("far",)

    def pixel_terms(self, rendering, target):
        return [(rendering.rgb - rendering.rgb.roll(8, 1)).square().sum(-1) + rendering.alpha]


class Summed(ImageLoss):
    names = ("summed",)

    def pixel_terms(self, rendering, target):
        return rendering.rgb.sum()


class Loose(ImageLoss):
    """It is no `nn.Module`."""

    names, lr = ("loose",), 0.1

    def __init__(self):
        self.level, self.layer = nn.Parameter(torch.tensor(5.0)), nn.Linear(1, 1)

    def pixel_terms(self, rendering, target):
        return [target.pixel_weight * (rendering.alpha - self.level).square()]


def test_a_parameter_of_a_plain_loss_trains_and_resumes(scene, tmp_path, caplog):
    loss = f"+model.losses.x._target_={__name__}.Loose"
    run(scene, tmp_path, loss, "trainer.max_steps=2", "trainer.log_every=1")
    resume(tmp_path, "trainer.max_steps=4")
    values = [value for _, value in history(tmp_path, "train/loose")]
    assert values[3] < values[0] - 2 and "Loose.layer is not trained" in caplog.text


class Grey(nn.Module):
    def forward(self, rgb, photo, xy):
        return rgb.mean(-1)


class Hoarder(Curious):
    def after_step(self, state, context):
        self.generator = torch.Generator().manual_seed(0).get_state().numpy()


@pytest.mark.parametrize(
    ("key", "name", "rule"),
    [
        ("+model.losses.x", "FarSighted", "at least 8 pixels away"),
        ("+model.losses.x", "Summed", "not their sum"),
        ("+model.losses.x", "Grey", "called with the splats alone"),
        ("+model.corrections.x", "Grey", "its input's shape"),
        ("strategy", "Hoarder", "cannot hold its ndarray"),
    ],
)
def test_a_broken_rule_is_named(scene, tmp_path, key, name, rule):
    with pytest.raises(SplatlabError, match=rule):
        run(scene, tmp_path, f"{key}._target_={__name__}.{name}", "data.grid=2")
