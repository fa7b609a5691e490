import itertools
from dataclasses import dataclass

import pytest
import yaml

from splatlab.config.convert import from_plain, read_yaml, to_plain, to_yaml
from splatlab.config.layers import SCENE_RECIPE
from splatlab.config.loader import compose, composing
from splatlab.config.schema import RunConfig
from splatlab.data.tiling import PerTileTiling
from splatlab.errors import SplatlabError
from splatlab.files import resource_dir
from splatlab.ops.variants import Preset, Step
from splatlab.splats.strategies.default import DefaultStrategy
from splatlab.splats.strategies.mcmc import MCMCStrategy

CONF = resource_dir("conf")


def options(group):
    return sorted(file.stem for file in (CONF / group).glob("*.yaml"))


@dataclass
class Patient(DefaultStrategy):
    patience: int = 3


@pytest.mark.parametrize(
    "override",
    [
        f"{group}={option}"
        for group in ("data", "tiling", "model", "kernels", "trainer", "logger")
        for option in options(group)
    ],
)
def test_every_option_composes_and_survives_saving(override):
    config = compose([override])
    assert from_plain(to_plain(config)) == config


@pytest.mark.parametrize(
    ("recipe", "strategy"), list(itertools.product(options("recipe"), options("strategy")))
)
def test_every_recipe_takes_every_strategy(recipe, strategy):
    config = compose([f"recipe={recipe}", f"strategy={strategy}"])
    target = yaml.safe_load((CONF / f"strategy/{strategy}.yaml").read_text())["_target_"]
    assert to_plain(config)["strategy"]["_target_"] == target


def test_overrides_reach_typed_objects():
    variants = ["tiling=per_tile", "strategy=mcmc", "kernels=stock"]
    config = compose([*variants, "strategy.noise_lr=7", "data.grid=auto", "kernels.step=fused"])
    assert isinstance(config.tiling, PerTileTiling)
    assert isinstance(config.strategy, MCMCStrategy)
    assert (config.strategy.noise_lr, config.data.grid) == (7.0, "auto")
    assert (config.kernels.preset, config.kernels.step) == (Preset.stock, Step.fused)


def test_configs_from_the_same_files_share_nothing():
    with composing() as composer:
        first = composer.load(["strategy=mcmc", "seed=1", "hydra.job.chdir=true"])
        second = composer.load(["strategy=mcmc", "data.path=scene", "hydra.job.chdir=true"])
    assert (first.seed, first.recipe) == (1, "demo")
    assert (second.seed, second.recipe) == (0, SCENE_RECIPE)
    assert "chdir" in first.callbacks and "chdir" in second.callbacks
    assert "seed=1" in first.hydra.overrides.task and "seed=1" not in second.hydra.overrides.task


def test_reference_recipe_is_gsplats():
    config = compose(["recipe=reference", "trainer.max_steps=7000"])
    assert (config.trainer.max_steps, config.trainer.nominal_steps) == (7000, None)
    assert config.strategy == DefaultStrategy(reset_opacity=False)
    assert config.model == RunConfig().model
    assert compose(["recipe=reference"]).trainer.max_steps == 30_000
    assert compose(["recipe=reference", "strategy=mcmc"]).strategy == MCMCStrategy()


def test_overrides_beat_the_recipe_in_any_order():
    overrides = ["strategy.reset_opacity=true", "trainer.max_steps=5", "recipe=reference"]
    config = compose(overrides)
    assert (config.strategy.reset_opacity, config.trainer.max_steps) == (True, 5)


@pytest.mark.parametrize(
    ("overrides", "recipe"),
    [
        ([], "demo"),
        (["data.path=null"], "demo"),
        (["data.path=x"], SCENE_RECIPE),
        (["++data.path=x"], SCENE_RECIPE),
        (["data={path:x}"], SCENE_RECIPE),
        (["data=mine"], SCENE_RECIPE),
        (["data.path=x", "recipe=auto"], SCENE_RECIPE),
        (["data.path=x", "recipe=demo"], "demo"),
    ],
)
def test_the_recipe_follows_the_scene_however_it_is_named(tmp_path, overrides, recipe):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/mine.yaml").write_text("path: x")
    config = compose(overrides, tmp_path)
    assert config.recipe == recipe
    assert config.trainer == compose([f"recipe={recipe}"]).trainer


def test_a_new_strategy_is_one_class_and_one_file(tmp_path):
    (tmp_path / "strategy").mkdir()
    (tmp_path / "strategy/patient.yaml").write_text(f"_target_: {__name__}.Patient")
    config = compose(["recipe=reference", "strategy=patient", "strategy.patience=9"], tmp_path)
    assert config.strategy == Patient(patience=9, reset_opacity=False)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.gird=3", "no setting data.gird. Did you mean grid?"),
        ("+data.gird=3", "no setting data.gird"),
        ("sead=3", "Did you mean seed?"),
        ("model.lr.zzz=3", "no setting model.lr.zzz. Choose from means"),
        ("strategy=mcmc strategy.absgrad=true", "no setting strategy.absgrad"),
        ("data.grid=0", "data.grid must be 1 or more, or auto, not 0"),
        ("data.grid=many", "data.grid must be"),
        ("data.grid=1.5", "data.grid"),
        ("data.path=", "data.path is empty"),
        ("trainer.max_steps=soon", "trainer.max_steps: Value 'soon'"),
        ("trainer.max_steps=-1", "trainer.max_steps must be 0 or more"),
        ("strategy.split_size=0", "strategy.split_size must be above 0"),
        ("strategy.opacity_regularizer=nan", "opacity_regularizer must be 0 or more, not nan"),
        ("strategy=mcmc strategy.noise_lr=-1", "strategy.noise_lr must be 0 or more"),
        ("trainer.devices=0", "trainer.devices must be 1 or more"),
        ("trainer.devices=2 tiling=per_tile", "tiling=per_tile makes an update of each"),
        ("trainer.num_nodes=2 model=nerf", "model=nerf trains on one device"),
        ("viewer=true model=nerf", "viewer=true shows splats"),
        ("kernels.step=quick", "kernels.step: .*stock, fused"),
        ("tiling=roughly", "no tiling=roughly. Choose from exact, per_tile"),
        ("strategy._target_=os.nothing", "cannot import the class os.nothing"),
        ("strategy._target_=pathlib.Path", "not a complete subclass of Strategy"),
        ("model.depth_weight=0.1", "needs depth maps"),
        ("+model.losses.edges.weight=1", "model.losses.edges needs a _target_"),
        ("seed=${nothing}", "seed: .*nothing"),
        ("grid", "Cannot read the override grid"),
        ("data.grid=1,2", "add -m"),
        ("+sweeps=tiling", "add -m"),
        (".", "Did you mean data.path=.?"),
        ("resume=nowhere", "nowhere does not exist"),
    ],
)
def test_a_mistake_gets_one_plain_line(overrides, message):
    with pytest.raises(SplatlabError, match=message) as caught:
        compose(overrides.split())
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "text", ["my scène (2), b", "${x y}", "a\\${b}", "C:\\new\\", "it's", "007", "a=b#c"]
)
def test_paths_stay_text(tmp_path, text):
    config = compose([f"data.path={text}", f"out={text}"])
    assert (config.data.path, config.out) == (text, text)
    (tmp_path / "config.yaml").write_text(to_yaml(config), encoding="utf-8")
    assert from_plain(read_yaml(tmp_path / "config.yaml")) == config


def test_a_path_in_hydras_own_quotes_interpolates():
    assert compose(["seed=4", "out='runs/${seed}'"]).out == "runs/4"


def test_hydras_run_dir_is_another_name_for_out():
    assert compose(["hydra.run.dir=runs/é"]).out == "runs/é"


def test_a_stored_config_may_lack_later_keys():
    stored = to_plain(compose(["recipe=reference", "strategy=mcmc", "seed=3"]))
    del stored["data"]["coarse"], stored["strategy"]["growth"], stored["logger"]
    assert from_plain(stored) == compose(["recipe=reference", "strategy=mcmc", "seed=3"])


@pytest.mark.parametrize(
    ("overrides", "packed"),
    [
        ("", None),
        ("model.packed=true", None),
        ("model.packed=true kernels=stock kernels.step=fused", None),
        ("model.packed=true kernels=stock", True),
        ("model.packed=false", False),
    ],
)
def test_packed_reads_true_only_on_the_step_that_has_it(overrides, packed, caplog):
    assert compose(overrides.split()).model.packed is packed
    assert ("has no effect" in caplog.text) == ("true" in overrides and not packed)
