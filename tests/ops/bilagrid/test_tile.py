import pytest
import torch

from splatlab.errors import SplatlabError
from splatlab.ops import camera_response
from splatlab.ops.bilagrid import reference
from splatlab.ops.bilagrid.reference import Window
from splatlab.ops.bilagrid.tile import Grid, slice_tile
from splatlab.ops.camera_response import Inputs, Row

WINDOW = Window(200, 40, 31, 7)


def make_case(grid):
    generator = torch.Generator().manual_seed(0)
    rgb, grad = 1.2 * torch.rand(2, 21, 150, 3, generator=generator)
    photo = torch.randint(200, 256, rgb.shape, generator=generator, dtype=torch.uint8)
    values = 0.2 * torch.randn(2, 4, generator=generator)
    return torch.randn(3, 12, *grid, generator=generator), rgb, grad - 0.6, photo, values


def by_reference(grids, rgb, grad, photo, values, responds):
    """With the third grid: the colours, its gradient, theirs, and the response's sums."""
    grid, rgb, sums = grids[2:].double(), rgb.double(), torch.zeros(2, 4, 4).double()
    if responds:
        inputs = Inputs(photo, *map(Row, values.double(), sums), WINDOW)
        rgb, pullback = camera_response.apply_torch(rgb, inputs)
    leaves = grid.requires_grad_(), rgb[None].requires_grad_()
    out = reference.slice_grids(*leaves, torch.tensor([0]), reference.lattice(leaves[1], WINDOW))[0]
    d_grid, d_rgb = torch.autograd.grad(out, leaves, grad.double())
    return out.detach(), d_grid[0], pullback(d_rgb[0]) if responds else d_rgb[0], sums


def error(found, expected):
    return float((found.cpu() - expected).norm() / expected.norm().clamp_min(1e-30))


@pytest.mark.parametrize(
    ("grid", "responds", "tensor_cores"),
    [
        ((8, 3, 3), False, False),
        ((8, 3, 3), True, False),
        ((8, 3, 3), True, True),
        ((2, 2, 2), False, True),
        ((11, 3, 5), False, True),
    ],
)
def test_a_tile_equals_the_references(kernel_device, grid, responds, tensor_cores):
    case = make_case(grid)
    expected = by_reference(*case, responds)
    grids, rgb, grad, photo, values = (tensor.to(kernel_device) for tensor in case)
    d_grids, sums = torch.zeros_like(grids[:2]), values.new_zeros(2, 4, 4)
    chosen = Grid(grids, d_grids, torch.tensor([2, 1], device=kernel_device))
    response = Inputs(photo, *map(Row, values, sums), WINDOW) if responds else None
    out, pullback = slice_tile(chosen, rgb, WINDOW, response, tensor_cores, in_place=True)
    assert pullback(grad) is grad and not d_grids[0].any()
    limits = 1e-5, 2**-10 if tensor_cores else 1e-5, 1e-5, 1e-4
    for found, wanted, limit in zip((out, d_grids[1], grad, sums), expected, limits, strict=True):
        assert error(found, wanted) < limit


def test_float16_rounds_the_same_way_in_any_tile_and_at_any_scale_of_the_loss(kernel_device):
    grids, rgb, grad, *_ = (tensor.to(kernel_device) for tensor in make_case((8, 3, 3)))

    def gradient(width, scale):
        grid = Grid(grids, torch.zeros_like(grids))
        for x0 in range(0, 150, width):
            window, columns = WINDOW._replace(x0=x0), slice(x0, x0 + width)
            _, pullback = slice_tile(grid, rgb[:, columns], window, tensor_cores=True)
            pullback(scale * grad[:, columns])
        return grid.gradients / scale

    whole = gradient(150, 1.0).cpu()
    for scale in (2.0**-40, 2.0**40):
        assert error(gradient(50, scale), whole) < 2e-6


def test_a_colour_that_float16_cannot_hold_leaves_the_gradient_finite(kernel_device):
    grids, rgb, grad, *_ = (tensor.to(kernel_device) for tensor in make_case((8, 3, 3)))
    grid, rgb[3, 5] = Grid(grids, torch.zeros_like(grids)), 1e5
    slice_tile(grid, rgb, WINDOW, tensor_cores=True)[1](grad)
    assert grid.gradients.isfinite().all()


def test_a_gradient_of_another_shape_is_refused(kernel_device):
    values = torch.zeros(1, 12, 2, 2, 2, device=kernel_device)
    rgb = values.new_zeros(4, 5, 3)
    _, pullback = slice_tile(Grid(values, torch.zeros_like(values)), rgb, WINDOW)
    with pytest.raises(SplatlabError, match="does not fit colours"):
        pullback(rgb[1:])
