"""Each reference against first principles, and on a GPU each NerfAcc op against its reference."""

import nerfacc
import pytest
import torch
import torch.nn.functional as F

from splatlab.nerf import nerfacc_ops as ops
from splatlab.nerf.nerfacc_build import load_nerfacc
from splatlab.nerf.nerfacc_ops import Samples

GPU = "cuda"
STEP = 0.02


def cases(*implementations):
    reference, real = implementations
    on_gpu = pytest.param((real, GPU), marks=pytest.mark.gpu, id="cuda")
    return pytest.fixture(params=[pytest.param((reference, "cpu"), id="reference"), on_gpu])


@pytest.fixture(autouse=True)
def seeded_and_loaded(request):
    torch.manual_seed(0)
    if request.node.get_closest_marker("gpu"):
        load_nerfacc()


@cases(ops.traverse_torch, ops.traverse_cuda)
def traverse(request):
    return request.param


@cases(ops.sum_before_torch, ops.sum_before_cuda)
def sum_before(request):
    return request.param


@cases(ops.resample_torch, ops.resample_cuda)
def resample(request):
    return request.param


def grid_of(cascades, device):
    return nerfacc.OccGridEstimator([-1.0] * 3 + [1.0] * 3, 8, cascades).to(device)


def test_marching_samples_the_occupied_cells_alone(traverse):
    traverse, device = traverse
    grid = grid_of(1, device)
    grid.binaries[0, 2:4, 5, 1] = True  # x from -0.5 to 0, at y = 0.4 and z = -0.6
    origins = torch.tensor([[-3, 0.4, -0.6], [-3, -0.6, 0.4], [-3, 5, 0], [-0.3, 0.4, -0.6]])
    directions = F.normalize(torch.tensor([[1, 1e-4, 1e-4]])).expand(4, 3)
    near = torch.full((4,), 0.1, device=device)
    samples = traverse(origins.to(device), directions.to(device), grid, near, STEP, 0.0)
    assert samples.ray_ids.tolist() == [0] * 25 + [3] * 10
    wanted = torch.cat([2.51 + STEP * torch.arange(25), 0.11 + STEP * torch.arange(10)])
    torch.testing.assert_close(samples.distances.cpu(), wanted, atol=1e-4, rtol=0)


def test_steps_grow_with_distance_and_join_up_across_cascades(traverse):
    traverse, device = traverse
    grid = grid_of(3, device)
    grid.binaries[:] = True
    direction = F.normalize(torch.tensor([[1, 0.01, 0.02]], device=device))
    samples = traverse(0 * direction, direction, grid, direction.new_full((1,), 0.1), STEP, 0.05)
    lengths = ops.step_lengths(samples.distances, STEP, 0.05)
    starts, ends = samples.distances - lengths / 2, samples.distances + lengths / 2
    torch.testing.assert_close(starts[1:], ends[:-1], atol=1e-5, rtol=0)
    torch.testing.assert_close(lengths, (0.05 * starts).clamp_min(STEP))
    assert starts[0].item() == pytest.approx(0.1) and ends[-1].item() == pytest.approx(4, abs=0.11)


def test_a_very_distant_camera_does_not_hang(traverse):
    traverse, device = traverse
    grid = grid_of(1, device)
    grid.binaries[:] = True
    direction = F.normalize(torch.tensor([[1, 1e-9, 1e-9]], device=device))
    samples = traverse(-1e7 * direction, direction, grid, direction.new_zeros(1), STEP, 0.0)
    assert len(samples.ray_ids) == 0


@pytest.mark.gpu
@pytest.mark.parametrize(("cascades", "cone_angle"), [(1, 0.0), (3, 0.0), (3, 0.01)])
def test_nerfacc_marches_as_far_through_random_grids_as_the_reference(cascades, cone_angle):
    grid = grid_of(cascades, GPU)
    grid.binaries = torch.rand(grid.binaries.shape, device=GPU) < 0.4
    origins = torch.randn(500, 3, device=GPU)
    rays = (origins, F.normalize(torch.randn_like(origins)), grid, origins.new_full((500,), 0.1))
    covered = []
    for traverse in (ops.traverse_cuda, ops.traverse_torch):
        ray_ids, distances, _ = traverse(*rays, STEP, cone_angle)
        lengths = ops.step_lengths(distances, STEP, cone_angle) * torch.ones_like(distances)
        covered.append(origins.new_zeros(500).index_add_(0, ray_ids, lengths))
    assert (covered[0] - covered[1]).abs().mean() < 0.03 * covered[1].mean()


def test_each_ray_sums_its_own_earlier_samples(sum_before):
    sum_before, device = sum_before
    counts = [0, 3, 0, 70, 1, 0]
    ray_ids = torch.repeat_interleave(torch.tensor(counts, device=device))
    values = torch.rand(74, device=device).requires_grad_()
    distances, pull = torch.rand(2, 74, device=device)
    found = sum_before(Samples(ray_ids, distances), values, 6)

    wanted = torch.cat([part.cumsum(0) - part for part in values.split(counts)])
    grads = [torch.autograd.grad(sums, values, pull) for sums in (found, wanted)]
    torch.testing.assert_close((found, grads[0]), (wanted, grads[1]), atol=1e-4, rtol=0)
    assert sum_before(Samples(ray_ids[:0], distances[:0]), values[:0], 6).shape == (0,)


def test_resampling_follows_the_cdf(resample):
    resample, device = resample
    edges = torch.tensor([[0, 0.5, 0.6, 1], [0.3] * 4], device=device)
    cdf = torch.tensor([[0, 0, 1, 1], [0, 0, 0, 1.0]], device=device)
    wanted = torch.stack([torch.linspace(0.5, 0.6, 11), torch.full((11,), 0.3)])
    torch.testing.assert_close(resample(edges, cdf, 10, False).cpu(), wanted)
    shifts = resample(edges[:1].repeat(200, 1), cdf[:1].repeat(200, 1), 10, True).cpu() - wanted[0]
    assert shifts.std(1).max() < 1e-6 and 0.004 < shifts.abs().max() <= 0.00501


@pytest.mark.gpu
def test_nerfacc_resamples_as_the_reference_does():
    edges, cdf = F.pad(torch.rand(2, 300, 40, device=GPU) + 0.05, (1, 0)).cumsum(2)
    inputs = (edges / edges[:, -1:], cdf / cdf[:, -1:], 17, False)
    torch.testing.assert_close(ops.resample_cuda(*inputs), ops.resample_torch(*inputs))
