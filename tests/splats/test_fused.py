"""The fused backend against the stock one in float64."""

import pytest
import torch

from splatlab.ops import screen
from splatlab.splats.backend import Lag
from splatlab.splats.fused import FusedBackend, Staging
from splatlab.splats.state import SplatState
from splatlab.splats.stock import StockBackend
from tests.splats import cases
from tests.splats.cases import assert_near

CAMERAS = [cases.random_camera(60, 45, seed=1), cases.random_camera(40, 70, seed=2)]
COUNT = 203  # leaves the last block, and its last 16 bytes of SH, partly filled


def step(backend, state, cameras, degree, number=1, **changes):
    """One update from random screen gradients. Returns screen splats, pose gradient, penalty."""
    like = state.params.means
    generator = torch.Generator().manual_seed(number)
    noise = torch.randn(like.shape, generator=generator).to(like)
    scales = [(3.0 + i, 2.0) for i in range(len(cameras))]
    settings = {"stat_scales": scales, "noise": noise, "opacity_regularizer": 30.0}
    settings |= {"scale_regularizer": 50.0, "number": number, "means_per_size": 0.02} | changes
    update = cases.make_update(like, **settings)
    lag = Lag(state, update) if update.waits_whole else None
    poses = cases.poses_of(cameras, like)
    projection = backend.project(state.params, cameras, poses, degree, True, lag)
    seen = []
    views = zip(
        projection.splats, projection.grads, projection.weighed, projection.rows, strict=True
    )
    for splats, grads, weighed, rows in views:
        assert not grads.any()
        rows = slice(None) if rows is None else rows
        seen.append(splats.new_zeros(len(like), screen.COLUMNS))
        seen[-1][rows] = splats * (splats[:, screen.RADII.start, None] > 0)
        values = torch.randn(seen[-1].shape, generator=generator).to(like) * (seen[-1] != 0)
        grads += values[rows]
        weighed += values[rows, :2].abs()
    return seen, projection.update(state, update), update.regularizers


def states(device, stored_degree=3, **options):
    gaussians = cases.random_gaussians(COUNT, stored_degree, size=0.12)
    reference = SplatState(gaussians.map(torch.Tensor.double), torch.device("cpu"))
    return SplatState(gaussians, device, **options), reference


@pytest.mark.parametrize(
    ("stored", "degree", "views", "extras"),
    [(3, 3, 1, False), (3, 3, 2, True), (3, 1, 1, True), (3, 0, 1, False), (2, 2, 1, False)],
)
def test_updates_equal_the_stock_step(kernel_device, stored, degree, views, extras):
    state, reference = states(kernel_device, stored)
    for each in (state, reference):
        each.track(extras, ["gradient", "weight", "error", "radius"] if extras else [])
    first = reference.state_dict()
    cameras = CAMERAS[:views]
    for number in (1, 2):
        arguments = (cameras, degree, number)
        found = step(FusedBackend(extras), state, *arguments, absgrad=extras)
        expected = step(StockBackend(extras, packed=False), reference, *arguments, absgrad=extras)
        for splats, wanted in zip(found[0], expected[0], strict=True):
            for column in range(screen.COLUMNS):
                assert_near(splats[:, column], wanted[:, column], 2e-5, f"column {column}")
        assert_near(found[1].world_to_cam, expected[1].world_to_cam, 1e-4, "pose")
        if degree:
            assert_near(found[1].centers, expected[1].centers, 1e-4, "centre")
        assert_near(found[2], expected[2], 1e-5, "regularisers")

    saved = state.state_dict()
    for name, wanted in reference.state_dict().items():
        if degree == 0 and "sh_rest" in name:
            assert torch.equal(saved[name], first[name].float())
        else:
            assert_near(saved[name] - first[name], wanted - first[name], 1e-3, name)


@pytest.mark.parametrize("stored", [0, 1])
def test_low_stored_degrees(kernel_device, stored):
    state, reference = states(kernel_device, stored)
    step(FusedBackend(), state, CAMERAS[:1], stored)
    step(StockBackend(packed=False), reference, CAMERAS[:1], stored)
    found, expected = (
        torch.cat([s.exp_avg.sh_dc, s.exp_avg.sh_rest], 1) for s in (state, reference)
    )
    assert_near(found, expected, 1e-5)


@pytest.mark.parametrize("degree", [0, 3])
def test_losses_on_the_parameters_equal_the_stock_step(kernel_device, degree):
    losses = [lambda g: g.sh_rest.square().sum(), lambda g: (g.quats[:, :3] * g.means).sum()]
    state, reference = states(kernel_device)
    *_, found = step(FusedBackend(parameter_losses=losses), state, CAMERAS[:1], degree)
    stock = StockBackend(packed=False, parameter_losses=losses)
    *_, expected = step(stock, reference, CAMERAS[:1], degree)
    assert_near(found, expected, 1e-5)
    for name, moment, wanted in zip(
        reference.exp_avg._fields, state.exp_avg, reference.exp_avg, strict=True
    ):
        assert_near(moment, wanted, 1e-3, name)


def test_the_pose_gradient_alone_leaves_the_splats_as_they_are(kernel_device):
    results = []
    for backend, state in zip(
        (FusedBackend(), StockBackend(packed=False)), states(kernel_device), strict=True
    ):
        before, like = state.state_dict(), state.params.means
        projection = backend.project(state.params, CAMERAS, cases.poses_of(CAMERAS, like), 3, True)
        for splats, grads in zip(projection.splats, projection.grads, strict=True):
            grads += splats[:, screen.RADII.start, None] > 0
        results.append(projection.pose_gradient())
        assert all(torch.equal(value, before[name]) for name, value in state.state_dict().items())
    for found, expected in zip(*results, strict=True):
        assert_near(found, expected, 1e-3)


def test_step_parameters_on_the_device_replace_those_of_the_host(kernel_device):
    (staged, _), (eager, _) = states(kernel_device), states(kernel_device)
    backend, like = FusedBackend(), eager.params.means
    poses = cases.poses_of(CAMERAS, like)
    numbers = {"number": 7, "opacity_regularizer": 30.0, "scale_regularizer": 50.0}
    update = cases.make_update(like, stat_scales=[(3.0, 2.0), (4.0, 5.0)], **numbers)
    stale = cases.make_update(like, stat_scales=[(0.0, 0.0)] * 2, learning_rates=(0.0,) * 6)
    packed = bytearray(backend.step_parameters(CAMERAS, update))
    staging = Staging(torch.frombuffer(packed, dtype=torch.int32).to(kernel_device), COUNT)
    for state, projection, plan in (
        (eager, backend.project(eager.params, CAMERAS, poses, 3, False), update),
        (
            staged,
            backend.project(staged.params, CAMERAS[::-1], poses, 3, False, staging=staging),
            stale,
        ),
    ):
        for splats, grads in zip(projection.splats, projection.grads, strict=True):
            grads += splats.sin()
        projection.update(state, plan)
    assert all(map(torch.equal, staged.tensors(), eager.tensors()))
    with pytest.raises(ValueError, match="1 views"):
        backend.project(eager.params, CAMERAS[:1], poses, 3, False, staging=staging)


def test_only_seen_splats_have_screen_rows_and_none_lies_beyond_a_staged_capacity(kernel_device):
    backend, params = FusedBackend(), states(kernel_device)[0].params
    poses = cases.poses_of(CAMERAS, params.means)
    projection = backend.project(params, CAMERAS, poses, 3, False)
    packed = bytearray(backend.step_parameters(CAMERAS, cases.make_update(params.means)))
    staging = Staging(torch.frombuffer(packed, dtype=torch.int32).to(kernel_device), rows=40)
    short = backend.project(params, CAMERAS, poses, 3, False, staging=staging)
    for view, camera in enumerate(CAMERAS):
        every = backend.screen_splats(params, camera, cases.poses_of([camera], params.means), 3)
        (rows,) = every[:, screen.RADII.start].nonzero().T
        assert 40 < len(rows) == short.ends[view, -1] < COUNT
        assert projection.rows[view].tolist() == rows.tolist()
        assert torch.equal(projection.splats[view], every[rows])
        assert torch.equal(short.splats[view], every[rows[:40]]) and not short.grads[view].any()


def test_skipping_changes_nothing(kernel_device):
    state, _ = states(kernel_device)
    before = state.state_dict()
    step(FusedBackend(), state, CAMERAS, 3, skip=torch.ones((), device=kernel_device))
    assert all(torch.equal(value, before[name]) for name, value in state.state_dict().items())


def test_spare_rows_stay_untouched(kernel_device):
    state, _ = states(kernel_device)
    before = state.state_dict()
    buffers = dict(state._buffers)
    state.remove(torch.arange(COUNT, device=kernel_device) >= 101)
    step(FusedBackend(), state, CAMERAS, 3)
    for name, buffer in buffers.items():
        assert torch.equal(buffer[101:].cpu(), before[name][101:]), name
        assert not torch.equal(buffer[:101].cpu(), before[name][:101]), name


def test_visible_only_leaves_unseen_splats_alone(kernel_device):
    (sparse, _), (dense, _) = states(kernel_device), states(kernel_device)
    for state in (sparse, dense):
        step(FusedBackend(), state, CAMERAS[1:], 3, noise=None)
    before = sparse.state_dict()
    (splats,), *_ = step(FusedBackend(visible_only=True), sparse, CAMERAS[:1], 3, 2, noise=None)
    step(FusedBackend(), dense, CAMERAS[:1], 3, 2, noise=None)
    seen = splats[:, screen.RADII.start].cpu() > 0
    after, everywhere = sparse.state_dict(), dense.state_dict()
    for name in after:
        assert torch.equal(after[name][~seen], before[name][~seen]), name
        assert_near(after[name][seen], everywhere[name][seen], 1e-5, name)
    assert not torch.equal(everywhere["params.sh_rest"][~seen], before["params.sh_rest"][~seen])


def test_half_moments_decay_without_bias(kernel_device):
    """Rounding to nearest would freeze a second moment that changes by 0.1% a step."""
    (half, _), (full, _) = states(kernel_device, half_sh_moments=True), states(kernel_device)
    for state in (half, full):
        state.exp_avg_sq.sh_rest.fill_(64)
        for number in range(1, 21):
            step(FusedBackend(), state, CAMERAS[:1], 3, number)
    assert half.exp_avg.sh_rest.dtype == torch.bfloat16
    assert_near(half.exp_avg.sh_rest, full.exp_avg.sh_rest, 0.02)
    decays = [64 - state.exp_avg_sq.sh_rest.double().mean() for state in (half, full)]
    assert_near(*decays, 0.03)


def test_no_splats(kernel_device):
    state = SplatState(cases.random_gaussians(0), kernel_device)
    (splats,), pose_grads, _ = step(FusedBackend(), state, CAMERAS[:1], 3)
    assert splats.shape == (0, 12)
    assert not pose_grads.world_to_cam.any()
