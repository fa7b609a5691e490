"""The fused MLPs, march and compositing, each against the stock variant that it replaces."""

import pytest
import torch
import torch.nn.functional as F

from splatlab.errors import SplatlabError
from splatlab.nerf import nerfacc_ops
from splatlab.nerf.config import FieldConfig, NerfConfig, OccupancyConfig
from splatlab.nerf.field import Numerics, RadianceField
from splatlab.nerf.nerfacc_build import load_nerfacc
from splatlab.nerf.occupancy import OccupancyMarcher
from splatlab.ops.compiler import compile_cubin
from splatlab.ops.composite import composite_cuda
from splatlab.ops.field_mlps import MOST_WIDTH, shade_cuda
from splatlab.ops.samples import Samples, Stepping
from splatlab.ops.spread import spread_cuda
from tests.ops.occupancy import LIMITS, usage_of

ODD = FieldConfig(levels=5, coarsest=2, finest=16, log2_entries=8, width=35)  # no whole tiles
USUAL = FieldConfig(finest=64, log2_entries=8)
STOCK = Numerics(torch.float16, use_kernels=False)
FUSED = STOCK._replace(fused_mlps=True, fused_march=True, fused_composite=True)


@pytest.fixture(autouse=True)
def seeded_and_loaded(request):
    torch.manual_seed(0)
    if request.node.get_closest_marker("gpu"):
        load_nerfacc()


def field_of(config, numerics, device, bounded=True, contrast=1.0):
    """The same for any `numerics`. `contrast` scales its log density."""
    torch.manual_seed(0)
    field = RadianceField(config, bounded, numerics)
    torch.nn.init.normal_(field.table)
    field.geometry.weights[1].data[0] *= contrast
    return field.to(device)


def with_gradients(outputs, leaves):
    generator = torch.Generator().manual_seed(1)
    pulls = [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
    return [*outputs, *torch.autograd.grad(outputs, leaves, pulls)]


def assert_near(found, wanted, tolerance):
    errors = [
        float((a - b).detach().float().norm() / b.detach().float().norm())
        for a, b in zip(found, wanted, strict=True)
    ]
    assert all(error < tolerance for error in errors), errors


def assert_mlps_equal_torchs(config, count, device, contrast=1.0):
    positions = 2 * torch.rand(count, 3, device=device) - 1
    views = torch.randn(count, 16, device=device).half().requires_grad_()
    results = []
    for numerics in (FUSED, STOCK):
        field = field_of(config, numerics, device, contrast=contrast)
        colors, densities = field(positions, views)
        results.append(with_gradients([colors, densities.log1p()], [views, *field.parameters()]))
    assert_near(*results, 1e-2)
    return densities


def test_the_mlps_equal_torchs_also_where_density_is_capped(kernel_device):
    """The emulator's four blocks take 512 samples at a time."""
    densities = assert_mlps_equal_torchs(ODD, 531, kernel_device, contrast=60)
    assert 0 < (densities.log() > 15.999).sum() < 400


@pytest.mark.slow
def test_the_mlps_equal_torchs_at_the_usual_width(kernel_device):
    assert_mlps_equal_torchs(USUAL, 37, kernel_device)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "config", [USUAL, FieldConfig(32, log2_entries=8), FieldConfig(1, log2_entries=8, width=8)]
)
def test_the_mlps_equal_torchs_at_training_size(config):
    assert_mlps_equal_torchs(config, 200_003, "cuda")


def test_the_mlps_take_no_samples_and_pass_on_what_is_not_finite(kernel_device):
    field = field_of(ODD, FUSED, kernel_device)
    positions = torch.rand(2, 3, device=kernel_device)
    views = field.encode_directions(positions)
    field(positions[:0], views[:0])[0].sum().backward()
    assert not any(values.grad.any() for values in field.parameters())
    (1e9 * field(positions, views)[0]).sum().backward()  # as too large a loss scale would
    assert not field.table.grad.isfinite().all()
    field.table.data[:] = torch.nan
    assert all(output.isnan().all() for output in field(positions, views))


def test_the_largest_field_suits_the_gpu_with_the_least_shared_memory():
    cubin = compile_cubin("field_mlps.cu", "sm_75", LEVELS=32, WIDTH=MOST_WIDTH)
    usage = usage_of(cubin, "field_mlps_backward")
    assert usage.resident_warps(LIMITS["sm_75"]) >= 8, usage


def test_wrong_arguments_are_named():
    features, views = torch.zeros(3, 4).half(), torch.zeros(3, 16).half()
    with pytest.raises(SplatlabError, match=r"views \[3, 16\]"):
        shade_cuda(features, views[:2], torch.zeros(9999), 8)
    with pytest.raises(SplatlabError, match="width 64 at most"):
        shade_cuda(features, views, torch.zeros(9999), 65)
    samples = Samples(torch.zeros(3, dtype=torch.int64), torch.ones(3))
    with pytest.raises(SplatlabError, match=r"colours \[3, 3\]"):
        composite_cuda(samples, torch.ones(3, 4), torch.ones(3), 1, Stepping(0.1, 0), False)
    with pytest.raises(SplatlabError, match="float16 views"):
        spread_cuda(samples, torch.ones(1, 3), torch.ones(1, 3), views.float())


@pytest.mark.parametrize("cone_angle", [0, 0.05])
def test_compositing_equals_nerfaccs(kernel_device, cone_angle):
    counts = torch.tensor([0, 3, 0, 70, 1, 32, 33, 0], device=kernel_device)
    ray_ids = torch.repeat_interleave(counts)
    samples = Samples(ray_ids, torch.rand(len(ray_ids), device=kernel_device))
    colors = torch.rand(len(ray_ids), 3, device=kernel_device).requires_grad_()
    logs = torch.randn(len(ray_ids), device=kernel_device)
    logs[[2, 60]] = 16  # opaque samples, whose log of transmittance dwarfs the others'
    logs.requires_grad_()
    results = [
        with_gradients(
            composite(samples, colors, logs.exp(), len(counts), Stepping(0.02, cone_angle), True),
            [colors, logs],
        )
        for composite in (composite_cuda, nerfacc_ops.composite)
    ]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


def marchers_of(config, bounded, device, occupied=0.6):
    """Ours and the reference, on one random grid."""
    pair = [OccupancyMarcher(config, bounded, False, n).to(device) for n in (FUSED, STOCK)]
    binaries = torch.rand(pair[0].grid.binaries.shape, device=device) < occupied
    for marcher in pair:
        marcher.grid.binaries = binaries
        marcher.least_alpha.fill_(0.005)
    return pair


def assert_marches_alike(config, bounded, rays, device, contrast):
    marchers = marchers_of(config, bounded, device)
    origins = 1.5 * torch.randn(rays, 3, device=device)
    directions = F.normalize(0.7 * torch.randn_like(origins) - origins)
    leaves, marched, results = [origins.requires_grad_(), directions.requires_grad_()], [], []
    for marcher, numerics in zip(marchers, (FUSED, STOCK), strict=True):
        field = field_of(config.field, numerics, device, bounded, contrast)
        marched.append(marcher(field, origins, directions, None, True))
        results.append(with_gradients(marched[-1][:3], [*leaves, *field.parameters()]))
    ours, stock = marched
    # Rounding may move a sample across a threshold, or across a cell's face.
    assert (ours.samples_by_ray() - stock.samples_by_ray()).abs().sum() <= 0.005 * stock.samples
    assert ours.samples < ours.probes < stock.probes
    assert_near(*results, 0.03)


@pytest.mark.parametrize("bounded", [True, False])
def test_the_march_keeps_the_same_samples_for_fewer_probes(kernel_device, bounded):
    occupancy = OccupancyConfig(resolution=4, step=0.02, cascades=3, cone_angle=0.02)
    config = NerfConfig(field=ODD, occupancy=occupancy)
    assert_marches_alike(config, bounded, 21, kernel_device, contrast=20)


@pytest.mark.gpu
@pytest.mark.parametrize("bounded", [True, False])
def test_the_march_keeps_the_same_samples_at_training_size(bounded):
    config = NerfConfig(field=USUAL, occupancy=OccupancyConfig(resolution=32))
    assert_marches_alike(config, bounded, 5001, "cuda", contrast=10)


@pytest.mark.parametrize(("cascades", "cone_angle"), [(1, 0.0), (2, 0.0), (4, 0.03)])
def test_the_longest_rays_fit_and_wild_ones_end(kernel_device, cascades, cone_angle):
    options = OccupancyConfig(2, 0.05, cascades=cascades, cone_angle=cone_angle, least_alpha=0)
    config = NerfConfig(near=0, field=ODD, occupancy=options)
    field = field_of(ODD, STOCK, kernel_device, bounded=False)
    field.table.data[:] = torch.nan  # which nothing hides
    corner = -(2.0 ** (cascades - 1))
    origins = torch.tensor([[corner] * 3, [0, 0, 0], [-1e7, 0, 0], [0, 99, 0], [torch.nan] * 3])
    directions = F.normalize(torch.tensor([[1.0, 1, 1]] + [[1, 0, 0]] * 4))
    rays = origins.to(kernel_device), directions.to(kernel_device)
    ours, stock = marchers_of(config, False, kernel_device, occupied=1)
    found = ours(field, *rays, None, False).samples_by_ray()
    wanted = stock(field, *(part[:2] for part in rays), None, False).samples_by_ray()
    assert found[:4].tolist() == [*wanted.tolist(), 0, 0] and wanted.all()
