import math

import numpy as np
import pytest
import torch

from splatlab.schedule import Schedule
from splatlab.splats.seeding import seed_gaussians
from splatlab.splats.state import SplatState
from splatlab.splats.strategies.base import StepContext
from splatlab.splats.strategies.default import DefaultStrategy
from splatlab.splats.strategies.mcmc import MCMCStrategy, shared_opacity_and_scale
from tests.splats import cases


def make_state(opacities, sizes, gradients=None):
    """Each splat carries its first row in `sh_dc`, and has moments of one."""
    gaussians = cases.random_gaussians(len(opacities), degree=1)
    gaussians.logit_opacities[:] = torch.tensor(opacities).logit()
    gaussians.log_scales[:] = torch.tensor(sizes).log()[:, None]
    gaussians.sh_dc[:, 0, 0] = torch.arange(len(opacities))
    state = SplatState(gaussians, torch.device("cpu"))
    for moment in (*state.exp_avg, *state.exp_avg_sq):
        moment.fill_(1)
    if gradients:
        state.stats[:, 0], state.stats[:, 1] = 3 * torch.tensor(gradients), 3
    return state


def origins(state):
    return state.params.sh_dc[:, 0, 0].long()


def at(step, schedule=None):
    return StepContext(step, schedule or Schedule(30_000), 1.0, torch.Generator().manual_seed(0))


def test_default_clones_small_splits_large_and_prunes_faint():
    state = make_state([0.001, 0.5, 0.5, 0.5], [0.005, 0.005, 0.05, 0.05], [0, 3e-4, 3e-4, 1e-4])
    before = state.params.map(torch.clone)
    DefaultStrategy().after_step(state, at(600))

    assert sorted(origins(state).tolist()) == [1, 1, 2, 2, 3]
    clones, halves = origins(state) == 1, origins(state) == 2
    assert (state.params.means[clones] == before.means[1]).all()
    assert sorted(state.exp_avg.means[clones, 0].tolist()) == [0, 1]
    torch.testing.assert_close(
        state.params.log_scales[halves].exp(), torch.full((2, 3), 0.05 / 1.6)
    )
    distances = (state.params.means[halves] - before.means[2]).norm(dim=1)
    assert ((distances > 0) & (distances < 0.25)).all()
    assert not state.exp_avg_sq.sh_rest[halves].any()
    assert not state.stats.any()


def test_under_a_cap_the_highest_gradients_grow_in_place():
    state = make_state([0.5] * 4, [0.005] * 4, [3e-4, 9e-4, 4e-4, 8e-4])
    state.reserve(6)
    address = state.params.sh_rest.data_ptr()
    DefaultStrategy(max_gaussians=6).after_step(state, at(600))
    assert origins(state).tolist() == [0, 1, 2, 3, 1, 3]
    assert state.params.sh_rest.data_ptr() == address


def test_paced_growth_shares_the_cap_among_the_remaining_rounds():
    state = make_state([0.5] * 10, [0.005] * 10, [1.0] * 10)
    DefaultStrategy(max_gaussians=22, paced=True, refine_stop=1000).after_step(state, at(600))
    assert state.count == 10 + 12 // 4


def test_growth_stops_with_a_warning_when_memory_is_full(caplog):
    state = make_state([0.5] * 4, [0.005] * 4, [1.0] * 4)
    state.max_rows = 5
    DefaultStrategy().after_step(state, at(600))
    assert state.count == 5
    assert "growth stops" in caplog.text


@pytest.mark.parametrize(("reset", "expected"), [(True, 0.01), (False, 0.5)])
def test_opacity_is_reset_only_when_asked(reset, expected):
    state = make_state([0.5], [0.005])
    DefaultStrategy(reset_opacity=reset).after_step(state, at(3000))
    assert state.params.logit_opacities.sigmoid().item() == pytest.approx(expected)


def test_schedules_stretch_with_the_run_unless_pinned():
    def refinements(schedule):
        return [step for step in range(3000) if DefaultStrategy().refines_at(at(step, schedule))]

    assert refinements(Schedule(3000, nominal_steps=30_000)) == list(range(60, 1500, 10))
    assert refinements(Schedule(3000)) == list(range(600, 3000, 100))


def test_mcmc_moves_dead_splats_onto_live_ones_and_grows_to_the_cap():
    state = make_state([0.001] * 10 + [0.8] * 90, [0.01] * 100)
    MCMCStrategy(max_gaussians=103).after_step(state, at(600))
    assert state.count == 103
    assert origins(state).min() >= 10
    # Together, the copies of a splat hide as much as it did alone.
    clear = torch.zeros(100).index_add(
        0, origins(state), (-state.params.logit_opacities).sigmoid().log()
    )
    torch.testing.assert_close(clear[10:].exp(), torch.full((90,), 0.2))


def test_mcmc_survives_every_splat_being_dead():
    state = make_state([1e-4] * 20, [0.01] * 20)
    MCMCStrategy().after_step(state, at(600))
    assert state.count == 21
    assert all(value.isfinite().all() for value in state.params)


@pytest.mark.parametrize("copies", [1, 2, 7, 51])
def test_shared_scale_is_the_papers_double_sum(copies):
    opacities, counts = torch.tensor([0.9], dtype=torch.float64), torch.tensor([copies])
    shared, scale = map(float, shared_opacity_and_scale(opacities, counts))
    terms = (
        math.comb(i - 1, k) * (-1) ** k * shared ** (k + 1) / math.sqrt(k + 1)
        for i in range(1, copies + 1)
        for k in range(i)
    )
    assert scale == pytest.approx(0.9 / sum(terms))


def test_seeds_are_as_wide_as_their_distinct_neighbours_are_far():
    points = np.array([[0, 0, 0]] * 4 + [[1, 0, 0], [0, 2, 0], [0, 0, 2]], np.float32)
    gaussians = seed_gaussians(points, np.zeros((7, 3), np.uint8), 3, 0.1, 1.0, seed=0)
    torch.testing.assert_close(gaussians.log_scales[:4].exp(), torch.full((4, 3), math.sqrt(3)))
    lone = seed_gaussians(points[:2], np.zeros((2, 3), np.uint8), 3, 0.1, 1.0, seed=0)
    assert lone.log_scales.isfinite().all()
