from itertools import pairwise

import pytest

from splatlab.config.loader import compose
from splatlab.splats.strategies.guided import GuidedStrategy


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
