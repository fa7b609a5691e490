import pytest
import torch

from splatlab.errors import SplatlabError
from splatlab.ops.view_directions import PoseGradient, view_directions
from tests.emulator import KernelFault, emulated


def packed(rows, cameras, device="cpu", shuffled=False):
    """Every third camera, from the second, sees nothing."""
    generator = torch.Generator().manual_seed(rows + cameras)
    seeing = torch.tensor([i for i in range(cameras) if i % 3 != 1])
    ids = seeing[torch.randint(len(seeing), (rows,), generator=generator)]
    points, centers = (torch.randn(n, 3, generator=generator) for n in (rows, cameras))
    ids = ids if shuffled else ids.sort().values
    return points.to(device).requires_grad_(), centers.to(device).requires_grad_(), ids.to(device)


def check(points, centers, ids, variant, function=view_directions):
    weights = torch.randn(len(points), 3, device=points.device) + 0.5
    directions = function(points, centers, ids, variant)
    grad_points, grad_centers = torch.autograd.grad(directions, (points, centers), weights)
    expected = -torch.zeros_like(centers).double().index_add_(0, ids, weights.double())
    assert torch.equal(directions, points - centers[ids])
    assert torch.equal(grad_points, weights)
    torch.testing.assert_close(grad_centers.double(), expected, rtol=2e-5, atol=1e-5)
    assert not grad_centers[1::3].any()


@pytest.mark.parametrize("variant", PoseGradient)
@pytest.mark.parametrize(
    "rows, cameras", [(0, 3), (1, 1), (2048, 1), (2049, 8), (5001, 256), (3000, 1024)]
)
def test_variants_match_the_definition(kernel_device, rows, cameras, variant):
    check(*packed(rows, cameras, kernel_device), variant)


@pytest.mark.parametrize("variant", PoseGradient)
def test_unsorted_and_strided_input(kernel_device, variant):
    points, centers, ids = packed(1500, 40, kernel_device, shuffled=True)
    check(points[::2], centers.T.contiguous().T, ids[::2], variant)


@pytest.mark.gpu
@pytest.mark.parametrize("cameras", [1, 8, 256])
def test_two_million_rows(cameras):
    check(*packed(2_000_000, cameras, "cuda"), PoseGradient.cuda)


def test_a_nan_stays_with_its_camera(kernel_device):
    points, centers, ids = packed(100, 4, kernel_device)
    weights = torch.ones_like(points)
    weights[0] = torch.nan
    view_directions(points, centers, ids, PoseGradient.cuda).backward(weights)
    assert centers.grad.isnan().any(1).tolist() == [True, False, False, False]


@pytest.mark.parametrize("rows", [0, 70])
def test_opcheck(kernel_device, rows):
    points, centers, ids = packed(rows, 5, kernel_device)
    torch.library.opcheck(torch.ops.splatlab.view_directions, (points, centers, ids))
    torch.library.opcheck(torch.ops.splatlab.view_directions_backward, (points.detach(), ids, 5))


def test_it_compiles_as_one_graph(kernel_device):
    compiled = torch.compile(view_directions, fullgraph=True, dynamic=True, backend="aot_eager")
    check(*packed(70, 5, kernel_device), PoseGradient.cuda, compiled)


def test_fixed_cameras_leave_the_gradient_to_the_points(kernel_device):
    points, centers, ids = packed(70, 5, kernel_device)
    view_directions(points, centers.detach(), ids, PoseGradient.cuda).sum().backward()
    assert torch.equal(points.grad, torch.ones_like(points))


@pytest.mark.parametrize("bad", [-1, 4, 2**31 - 1, 2**32])
def test_ids_out_of_range(bad):
    points, centers, ids = packed(50, 4)
    ids[-1] = bad
    for variant in (PoseGradient.indexed, PoseGradient.broadcast):
        with pytest.raises(SplatlabError, match="from 0 to 3"):
            view_directions(points, centers, ids, variant)
    with emulated():
        with pytest.raises(KernelFault, match="camera_ids_in_range"):
            view_directions(points, centers, ids, PoseGradient.cuda)
        with pytest.raises(KernelFault, match="camera_ids_in_range"):
            torch.ops.splatlab.view_directions_backward(points.detach(), ids, 4)


@pytest.mark.parametrize("variant", PoseGradient)
def test_wrong_shapes_and_dtypes(variant):
    points, centers, ids = packed(10, 2)
    for args in [
        (points[:9], centers, ids),
        (points, centers[:, :2], ids),
        (points, centers.double(), ids),
        (points, centers, ids.int()),
    ]:
        with pytest.raises(SplatlabError, match="Expected"):
            view_directions(*args, variant)


def test_cuda_never_falls_back():
    with pytest.raises(SplatlabError, match="needs CUDA tensors"):
        view_directions(*packed(10, 2), PoseGradient.cuda)
