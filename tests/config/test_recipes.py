from itertools import pairwise

import pytest

from splatlab.config.loader import compose
from splatlab.models.splat.build import settled
from splatlab.ops.variants import Launch
from splatlab.splats.strategies.guided import GuidedStrategy
from tests.run.runs import composed

BACKWARD = {"tensor_cores", "skip_hidden"}
ALL = {"compact", "lazy", "photos"} | BACKWARD


class Own(GuidedStrategy):
    pass


def turned_on(config, on_gpu=True):
    kernels = config.kernels.resolve(on_gpu, config.model.is_packed)
    config = settled(config, kernels)
    options = {
        "compact": config.model.compact,
        "lazy": config.model.lazy,
        "photos": config.data.photos_on_gpu,
        **kernels.backward._asdict(),
    }
    return {name for name, is_on in options.items() if is_on}


def test_the_recipes_share_a_strategy_and_differ_in_effort():
    configs = [compose([f"recipe={name}"]) for name in ("preview", "fast", "quality")]
    assert all(type(c.strategy) is GuidedStrategy and c.model.exposure for c in configs)
    efforts = [(c.trainer.max_steps, c.strategy.max_gaussians) for c in configs]
    assert all(a < b for x, y in pairwise(efforts) for a, b in zip(x, y, strict=True))


@pytest.mark.parametrize("recipe", ["auto", "quality"])
def test_no_key_of_a_recipe_overrules_one_that_the_user_set(tmp_path, recipe):
    def overruling(*overrides):
        config = compose([f"data.path={tmp_path}", f"recipe={recipe}", *overrides])
        model = config.model
        return model.poses.image_lr, config.data.coarse.megapixels, model.background_noise

    users = ["model.poses.lr=1e-4", "data.coarse.start=1", "model.background=white"]
    assert all(overruling())
    assert overruling(*users) == (None, None, 0)
    assert overruling(*users, "data.coarse.megapixels=2") == (None, 2, 0)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", ALL),
        ("recipe=quality", ALL),
        ("recipe=classic", set()),
        ("kernels=stock", set()),
        ("kernels.step=stock", BACKWARD),
        ("kernels.pose=indexed", BACKWARD),
        ("model.packed=false", BACKWARD),
        ("kernels.raster=gsplat", ALL - BACKWARD),
        ("model.visible_only=true", ALL - {"lazy"}),
        ("model.half_sh_moments=true", ALL - {"compact"}),
        ("trainer.devices=2", ALL - {"photos"}),
        ("model.compact=false kernels.tensor_cores=false", {"lazy", "photos", "skip_hidden"}),
        (f"strategy._target_={__name__}.Own", {"photos"} | BACKWARD),
        (f"strategy._target_={__name__}.Own model.compact=true", ALL - {"lazy"}),
    ],
)
def test_the_recipes_gpu_options_yield_where_they_cannot_apply(overrides, expected):
    assert turned_on(composed(["data.path=scene", *overrides.split()])) == expected


def test_a_cpu_trains_with_plain_adam():
    config = composed(["data.path=scene"])
    assert config.kernels.launch is Launch.graph and not turned_on(config, on_gpu=False)


def test_each_later_fusion_adds_one_option_under_the_default_recipe():
    names = ["raster", "morton", "compact", "lazy", "queued", "graph", "photos"]
    names += ["tensor_cores", "skip_hidden"]
    configs = [composed(["data.path=scene", f"+fusion={name}"]) for name in names]
    rows = [turned_on(config) | {config.kernels.launch.name} for config in configs]
    for row, config in zip(rows, configs, strict=True):
        row |= {"morton"} if config.kernels.morton_order else set()
    assert rows[0] == {"eager"}
    assert [after - before for before, after in pairwise(rows)] == [{name} for name in names[1:]]
