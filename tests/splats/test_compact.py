"""The compact state and lazy updates: the kernels against torch, and torch against plain Adam."""

import pytest
import torch

from splatlab.errors import SplatlabError
from splatlab.ops import screen
from splatlab.splats import compact
from splatlab.splats.backend import parameter_gradients
from splatlab.splats.fused import FusedBackend
from splatlab.splats.lazy_adam import MAX_SKIPPED, step_in_torch
from splatlab.splats.state import SplatState
from splatlab.splats.stock import StockBackend
from tests.splats import cases
from tests.splats.cases import assert_near
from tests.splats.test_fused import CAMERAS, COUNT, step

CPU = torch.device("cpu")
FAST_SH = {"learning_rates": (*cases.RATES[:5], 0.25)}  # far above what float16 resolves
NOTHING_ELSE = {
    "noise": None,
    "opacity_regularizer": 0.0,
    "scale_regularizer": 0.0,
    "waits_whole": True,
}
BOTH = {"compact": True, "lazy": True}


def in_training(device=CPU, degree=3, **options):
    """A state with moments, and with steps to make up if it is lazy."""
    gaussians = cases.random_gaussians(COUNT, degree, size=0.12)
    saved, generator = SplatState(gaussians, CPU).state_dict(), torch.Generator().manual_seed(1)
    for field in gaussians._fields:
        saved[f"exp_avg.{field}"].normal_(0, 0.1, generator=generator)
        saved[f"exp_avg_sq.{field}"].uniform_(0.01, 0.02, generator=generator)
    saved["skipped_steps"] = (torch.arange(COUNT) % (MAX_SKIPPED + 1)).byte()
    state = SplatState(gaussians, device, **options)
    state.load_state_dict(saved)
    return state


def plain(state):
    rows = compact.converted(state.state_dict(), compact=False)
    return {name: values.double() for name, values in rows.items()}


@pytest.mark.parametrize(
    ("options", "stored", "degree", "views", "all_waits"),
    [
        (BOTH, 3, 3, 1, True),
        (BOTH, 3, 2, 2, False),
        (BOTH, 3, 0, 2, True),
        ({"compact": True}, 1, 1, 1, False),
        ({"lazy": True}, 3, 3, 1, True),
    ],
    ids=str,
)
def test_the_kernels_equal_their_reference(
    kernel_device, options, stored, degree, views, all_waits
):
    state, reference = (in_training(device, stored, **options) for device in (kernel_device, CPU))
    for each in (state, reference):
        each.params.means[64:96, 2] = -10  # a whole warp is unseen
        if each.lazy:
            each.skipped_steps[64:96].clamp_(max=5)
    before = plain(reference)
    arguments, changes = (
        (CAMERAS[:views], degree, 50),
        FAST_SH | (NOTHING_ELSE if all_waits else {}),
    )
    found = step(FusedBackend(), state, *arguments, **changes)
    expected = step(StockBackend(packed=False), reference, *arguments, **changes)
    assert (
        torch.equal(state.params.quats[64:96].cpu(), before["params.quats"][64:96].float())
        == all_waits
    )
    for columns in (screen.MEAN, screen.CONIC, screen.OPACITY, screen.RGB):
        assert_near(found[0][0][:, columns], expected[0][0][:, columns], 1e-5, str(columns))
    assert_near(found[1].world_to_cam, expected[1].world_to_cam, 1e-3, "pose")

    after = plain(state)
    for name, wanted in plain(reference).items():
        if torch.equal(wanted, before[name]) or name == "skipped_steps":
            assert torch.equal(after[name], wanted), name
        elif state.compact and name.startswith("exp_avg") and name != compact.EXP_AVG_SQ:
            assert_near(after[name], wanted, 0.015, name)  # each side rounds to 8 bits at random
        else:
            tolerance = 5e-3 if state.compact and name == compact.SH else 1e-3
            assert_near(after[name] - before[name], wanted - before[name], tolerance, name)


@pytest.mark.parametrize("backend", [FusedBackend(), StockBackend()], ids=["fused", "stock"])
def test_steps_too_small_for_the_narrow_types_add_up(kernel_device, backend):
    """Rounding to nearest would leave the SH and the second moments as they are."""
    device = kernel_device if isinstance(backend, FusedBackend) else CPU
    state = in_training(device, compact=True)
    state.params.means[:, 2] = -10  # unseen, so that the moments only decay
    state.params.sh_rest.fill_(0.75)
    state.exp_avg.sh_rest.fill_(3)[:, 0] = 127
    state.exp_avg_scale.fill_(1 / 3)
    for moment in state.exp_avg_sq:
        moment.fill_(1)
    rates = (*cases.RATES[:5], 5e-5)  # a tenth of float16's spacing
    for number in range(10_000, 10_010):
        step(backend, state, CAMERAS[:1], 3, number, learning_rates=rates, noise=None)
    moved = 0.75 - state.params.sh_rest[:, 1:].double().mean()
    assert float(moved) == pytest.approx(5e-5 * sum(0.9**i for i in range(1, 11)), rel=0.05)
    decay = 1 - state.exp_avg_sq.quats.double().mean()
    assert float(decay) == pytest.approx(1 - 0.999**10, rel=0.08)


def test_lazy_steps_add_up_to_those_of_dense_adam():
    gaussians = cases.random_gaussians(100, dtype=torch.float64)
    state, generator = SplatState(gaussians, CPU, lazy=True), torch.Generator().manual_seed(0)
    dense, first = gaussians.map(torch.clone), 20_000  # by when the bias corrections stand still
    groups = [{"params": [p], "lr": lr} for p, lr in zip(dense, cases.RATES, strict=True)]
    adam = torch.optim.Adam(groups, eps=1e-15)
    for param in dense:
        moments = {name: torch.zeros_like(param) for name in ("exp_avg", "exp_avg_sq")}
        adam.state[param] = {"step": torch.tensor(first - 1.0), **moments}
    chance, longest = torch.logspace(-2, 0, 100), 0
    for number in range(first, first + 100):
        seen = (torch.rand(100, generator=generator) < chance) | (number == first + 99)
        for param in dense:
            param.grad = torch.empty_like(param).normal_(generator=generator)
            param.grad[~seen] = 0
        adam.step()
        update = cases.make_update(dense.means, number=number, waits_whole=True)
        step_in_torch(state, dense.map(lambda param: param.grad), seen, 15, update)
        longest = max(longest, int(state.skipped_steps.max()))
    assert longest == MAX_SKIPPED
    for start, lazy, squares, param in zip(
        gaussians, state.params, state.exp_avg_sq, dense, strict=True
    ):
        assert_near(lazy - start, param - start, 1e-6)
        assert_near(squares, adam.state[param]["exp_avg_sq"], 1e-9)


def test_a_loss_on_compact_sh_reaches_every_splat_without_underflow(kernel_device):
    losses = [lambda g: 1e-9 * g.sh_rest.square().sum()]
    gaussians = cases.random_gaussians(COUNT)
    for backend, device in ((FusedBackend, kernel_device), (StockBackend, CPU)):
        state = SplatState(gaussians, device, **BOTH)
        step(backend(parameter_losses=losses), state, CAMERAS[:1], 0)
        assert_near(plain(state)[compact.EXP_AVG], 0.1 * 2e-9 * gaussians.sh_rest, 0.015)


def test_only_a_loss_that_reads_compact_sh_has_them_widened():
    params, shown = in_training(compact=True).params, []

    def sizes(gaussians):
        shown.append(gaussians)
        return gaussians.log_scales.sum()

    assert parameter_gradients([sizes], params)[1][-1] is None
    assert not vars(shown[0])
    for loss in (lambda g: g[-1].sum(), lambda g: sum(g.map(torch.sum))):
        assert_near(parameter_gradients([loss], params)[1][-1], torch.ones(COUNT, 15, 3), 0)


def test_skipping_changes_nothing(kernel_device):
    for backend, device in ((FusedBackend(), kernel_device), (StockBackend(), CPU)):
        state = in_training(device, **BOTH)
        before = state.state_dict()
        step(backend, state, CAMERAS, 3, skip=torch.ones((), device=device))
        assert all(torch.equal(value, before[name]) for name, value in state.state_dict().items())


def test_spare_rows_stay_untouched(kernel_device):
    state = in_training(kernel_device, **BOTH)
    before, buffers = state.state_dict(), dict(state._buffers)
    state.remove(torch.arange(COUNT, device=kernel_device) >= 101)
    state.skipped_steps.fill_(MAX_SKIPPED)
    step(FusedBackend(), state, CAMERAS, 3, **FAST_SH)
    for name, buffer in buffers.items():
        assert torch.equal(buffer[101:].cpu(), before[name][101:]), name
    assert (state.params.sh_rest[100, -1].cpu() != before[compact.SH][100, -1]).all()


def test_new_splats_have_no_history():
    state = in_training(**BOTH)
    rows = state.append(torch.tensor([5, 7]))
    state.clear_moments(torch.tensor([5]))
    assert torch.equal(state.params.sh_rest[rows], state.params.sh_rest[[5, 7]])
    for values in (*state.exp_avg, *state.exp_avg_sq, state.exp_avg_scale, state.skipped_steps):
        assert values[7].any() and not values[rows].any() and not values[5].any()


def test_rows_that_memory_left_unwritten_are_no_splats(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    state = in_training(**BOTH)
    before = state.state_dict()
    monkeypatch.setattr(torch.Tensor, "index_select", fail)
    with pytest.raises(torch.OutOfMemoryError):
        state.append(torch.tensor([5, 7]))
    torch.testing.assert_close(state.state_dict(), before, rtol=0, atol=0)


def test_each_kind_of_state_loads_the_other():
    full, narrow, back = in_training(), in_training(compact=True), in_training(lazy=True)
    full.exp_avg_sq.sh_rest[:, 3:] = 0  # bands that have yet to start
    narrow.load_state_dict(full.state_dict())
    back.load_state_dict(narrow.state_dict())
    found, shared = back.state_dict(), full.exp_avg_sq.sh_rest[:, :3].mean((1, 2), keepdim=True)
    expected = full.state_dict() | {compact.EXP_AVG_SQ: shared.expand(-1, 15, 3)}
    for name in expected.keys() - {"stats"}:
        assert_near(found[name], expected[name], 3e-4 if "params" in name else 8e-3, name)
    assert not back.skipped_steps.any()


@pytest.mark.gpu
def test_the_stock_step_refuses_a_compact_state_on_a_gpu():
    state = in_training(torch.device("cuda"), compact=True)
    with pytest.raises(SplatlabError, match=r"kernels\.step=fused"):
        step(StockBackend(), state, CAMERAS[:1], 3)


@pytest.mark.gpu
def test_coefficients_past_two_to_the_31_are_reached():
    device, count = torch.device("cuda"), 48_000_000
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB")
    small, large = (in_training(device, compact=True) for _ in range(2))
    large.append(torch.arange(count, device=device) % COUNT)
    small.append(torch.arange(COUNT, device=device))
    tail = slice(count // COUNT * COUNT, (count // COUNT + 1) * COUNT)
    for state in (small, large):
        like = state.params.means
        poses = cases.poses_of(CAMERAS[:1], like)
        projection = FusedBackend().project(state.params, CAMERAS[:1], poses, 3, False)
        projection.grads[0].copy_(projection.splats[0]).sin_()
        projection.update(state, cases.make_update(like, **FAST_SH))
    assert 45 * tail.start > 2**31
    assert_near(large.params.sh_rest[tail], small.params.sh_rest[COUNT:], 2e-3)
    assert torch.equal(large.params.means[tail], small.params.means[COUNT:])
