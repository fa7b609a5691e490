import pytest
import torch

from splatlab.errors import SplatlabError
from splatlab.geometry.rotations import quat_to_matrix
from splatlab.schedule import Schedule
from splatlab.splats.strategies.base import StepContext
from splatlab.splats.strategies.guided import GuidedStrategy
from tests.splats.test_strategies import make_state, origins


def prepared(strategy, opacities, size=0.01):
    state = make_state(opacities, [size] * len(opacities))
    state.track(absgrad=True, others=["weight"])
    strategy.setup(state)
    return state


def finish(strategy, state, done, epoch=100, max_steps=10_000, absgrad=1.0, weight=None):
    """End the step that makes `done`, with these statistics."""
    state.statistics["absgrad"][:] = absgrad
    state.statistics["weight"][:] = 1 + torch.arange(state.count) if weight is None else weight
    generator = torch.Generator().manual_seed(done)
    strategy.after_step(state, StepContext(done - 1, Schedule(max_steps), 1.0, generator, epoch))


def test_a_split_keeps_the_centre_and_the_spread_along_the_longest_axis():
    strategy = GuidedStrategy(max_gaussians=5, refine_start=0, full_at=0)
    state = prepared(strategy, [0.5] * 4)
    state.params.log_scales[2, 1] = 0.0
    before = state.params.map(torch.clone)
    finish(strategy, state, 100, epoch=300, absgrad=torch.tensor([1, 1, 1e6, 1]))

    assert origins(state).tolist() == [0, 1, 2, 3, 2]
    halves = origins(state) == 2
    along = (state.params.means[halves] - before.means[2]) @ quat_to_matrix(before.quats)[2]
    torch.testing.assert_close(along.abs(), torch.tensor([[0, 0.8, 0]] * 2))
    assert along.sum().abs() < 1e-5
    variance = along[:, 1] ** 2 + (2 * state.params.log_scales[halves, 1]).exp()
    torch.testing.assert_close(variance, torch.ones(2))
    assert not state.exp_avg.means[halves].any() and state.exp_avg.means[~halves].all()


def test_pruning_takes_the_faint_and_the_unseen_but_not_the_large():
    strategy = GuidedStrategy(max_gaussians=1, refine_start=0)
    state = prepared(strategy, [0.5, 0.001, 0.5, 0.5], size=50.0)
    finish(strategy, state, 100, weight=torch.tensor([1.0, 1, 0, 1]))
    assert sorted(origins(state).tolist()) == [0, 3]


def test_a_splat_that_one_photo_of_a_long_epoch_sees_survives():
    strategy = GuidedStrategy(max_gaussians=1, refine_start=0)
    state = prepared(strategy, [0.5] * 3)
    for done, weight in {100: [1.0, 0, 0], 200: [0.0, 0, 0], 300: [0.0, 0, 1]}.items():
        assert state.count == 3
        finish(strategy, state, done, epoch=300, weight=torch.tensor(weight))
    assert sorted(origins(state).tolist()) == [0, 2]


@pytest.mark.parametrize("epoch", [7, 161, 450])
def test_the_count_reaches_the_budget_on_time_and_stays_there(epoch):
    strategy = GuidedStrategy(max_gaussians=300, refine_start=100, refine_stop=2100, full_at=0.5)
    state, counts = prepared(strategy, [0.9] * 100), {}
    for done in range(1, 2200):
        finish(strategy, state, done, epoch)
        counts[done] = state.count
    assert 150 < counts[600] < 250
    assert counts[1200] == counts[2199] == max(counts.values()) == 300


def test_opacities_are_halved_every_so_many_epochs():
    strategy = GuidedStrategy(max_gaussians=1, refine_start=0, halve_opacity_every=3)
    state, seen = prepared(strategy, [0.8] * 9), []
    for done in range(100, 700, 100):
        finish(strategy, state, done)
        seen.append(float(state.params.logit_opacities[0].sigmoid()))
    assert seen == pytest.approx([0.8, 0.8, 0.4, 0.4, 0.4, 0.2])


def test_a_run_too_short_to_fit_new_splats_makes_none():
    strategy = GuidedStrategy(refine_start=0)
    state = prepared(strategy, [0.5] * 9)
    for done in range(1, 151):
        finish(strategy, state, done, max_steps=150)
    assert state.count == 9


def test_it_needs_a_budget():
    with pytest.raises(SplatlabError, match="needs a budget"):
        GuidedStrategy(max_gaussians=None)
