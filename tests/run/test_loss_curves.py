"""Recorded loss curves, which notice any change to what a run computes.

They say nothing of what is right. After a change that is meant to move them, record them again.
"""

import pytest

from splatlab.config.loader import compose
from splatlab.run.train import train
from tests.run.runs import history
from tests.run.test_ranks import MCMC, first_splats, settings

# Overrides; then the mean loss and the splats, at every second step.
CURVES = {
    "absgrad": (
        ["strategy.absgrad=true"],
        [0.48548, 0.449978, 0.456927, 0.442376, 0.454282, 0.46397],
        [30, 50, 50, 60, 60, 60],
    ),
    "mcmc": (
        MCMC,
        [0.491615, 0.456086, 0.464076, 0.445819, 0.451733, 0.465504],
        [30, 36, 36, 44, 53, 53],
    ),
    "per_tile": (
        ["tiling=per_tile"],
        [0.501842, 0.46313, 0.446467, 0.456277, 0.471521, 0.463172],
        [30, 44, 44, 60, 60, 60],
    ),
}


@pytest.mark.parametrize(("overrides", "losses", "counts"), CURVES.values(), ids=CURVES)
def test_a_run_follows_its_recorded_curve(scene, tmp_path, overrides, losses, counts):
    shared = settings(scene, "data.grid=2", "trainer.log_every=2", f"out={tmp_path}")
    train(compose([*shared, *overrides]), first_splats())
    assert [value for _, value in history(tmp_path, "num_gaussians")] == counts
    found = [value for _, value in history(tmp_path, "train/loss")]
    assert found == pytest.approx(losses, abs=2e-5)
