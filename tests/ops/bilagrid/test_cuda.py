import pytest
import torch

from splatlab.ops.bilagrid import cuda, reference
from splatlab.ops.bilagrid.launch import BlockShape, Problem
from splatlab.ops.bilagrid.reference import Window
from tests.ops.bilagrid.reference import assert_near, random_rgb, random_xy


def by_kernels(grids, rgb, index, xy, offsets, window, d_out):
    inputs = (grids, rgb, index, xy, offsets, window)
    d_grids = torch.zeros_like(grids)
    d_xy = None if xy is None else torch.full_like(xy, torch.nan)
    d_rgb = cuda.slice_backward(*inputs, d_out, d_grids, d_xy)
    return [x for x in (cuda.slice_forward(*inputs), d_grids, d_rgb, d_xy) if x is not None]


def by_reference(grids, rgb, index, xy, offsets, window, d_out):
    inputs = [x.double().requires_grad_() for x in (grids, rgb, xy) if x is not None]
    at = reference.lattice(inputs[1], window, offsets) if xy is None else inputs[2]
    out = reference.slice_grids(inputs[0], inputs[1], index, at)
    return [out, *torch.autograd.grad(out, inputs, d_out.double())]


def make_case(device, grid, shape, index, *, scattered=False, offsets=None, window=None):
    rgb = random_rgb(*shape, levels=grid[0], device=device)
    return (
        torch.randn(3, 12, *grid, device=device),
        rgb,
        torch.as_tensor(index, device=device),
        random_xy(*shape, grid=grid, device=device) if scattered else None,
        offsets and torch.tensor(offsets, device=device),
        window or Window(shape[2], shape[1]),
        torch.randn_like(rgb),
    )


def check(*args, **kwargs):
    case = make_case(*args, **kwargs)
    assert_near(by_kernels(*case), by_reference(*case))


@pytest.mark.parametrize(
    ("grid", "height", "width"),
    [
        ((8, 16, 16), 37, 50),
        ((8, 3, 3), 41, 150),  # several blocks to a cell, and ragged ends
        ((8, 3, 5), 9, 65),  # pixels exactly on nodes
        ((8, 16, 16), 3, 5),  # fewer pixels than cells
        ((8, 4, 4), 1, 1),
        ((4, 8, 8), 30, 1),
        ((4, 2, 3), 21, 77),
        ((2, 2, 2), 19, 45),
        ((11, 3, 2), 10, 40),  # two levels to a lane
        ((17, 3, 2), 10, 40),  # too many levels for the lattice kernels
    ],
)
def test_lattice(kernel_device, grid, height, width):
    check(kernel_device, grid, (2, height, width), [2, 0])


@pytest.mark.parametrize("box", [(0, 0, 40, 9), (33, 17, 100, 50), (99, 49, 100, 50)])
def test_crop_of_a_photo(kernel_device, box):
    x0, y0, x1, y1 = box
    check(kernel_device, (8, 4, 5), (1, y1 - y0, x1 - x0), [1], window=Window(100, 50, x0, y0))


@pytest.mark.parametrize("levels", [8, 17])
def test_patches_at_offsets(kernel_device, levels):
    offsets, window = [[0, 0], [70, 38], [24, 15], [49, 16]], Window(100, 50)
    check(kernel_device, (levels, 4, 5), (4, 12, 30), [1, 1, 0, 2], offsets=offsets, window=window)


@pytest.mark.parametrize("shape", [BlockShape(1, 1), BlockShape(3, 2), BlockShape(4, 20)])
def test_block_shape_changes_nothing(kernel_device, shape):
    case = grids, rgb, index, _, _, window, d_out = make_case(
        kernel_device, (8, 3, 3), (1, 43, 210), [1]
    )
    problem = Problem((8, 3, 3), 1, 43, 210, window)
    out, d_rgb = torch.full_like(rgb, torch.nan), torch.full_like(rgb, torch.nan)
    d_grids = torch.zeros_like(grids)
    forward = problem.launch(shape._replace(warps=2 * shape.warps), backward=False)
    cuda.lattice_forward(forward, grids, rgb, out, index, None)
    backward = problem.launch(shape, backward=True)
    cuda.lattice_backward(backward, grids, rgb, d_out, d_grids, d_rgb, index, None)
    assert_near([out, d_grids, d_rgb], by_reference(*case))


@pytest.mark.parametrize("grid", [(8, 16, 16), (2, 2, 2), (3, 7, 5)])
@pytest.mark.parametrize("index", [[2, 2], [0, 1, 2, 1], torch.arange(4 * 23 * 71) % 3])
def test_scattered(kernel_device, grid, index):
    per_pixel = len(index) > 4
    shape = (4 if per_pixel else len(index), 23, 71)
    check(kernel_device, grid, shape, index.view(shape) if per_pixel else index, scattered=True)


@pytest.mark.parametrize("scattered", [False, True])
def test_a_coordinate_on_a_boundary_has_no_gradient(kernel_device, scattered):
    """Here x and grey lie on nodes, so the colours' gradient is that of the map alone."""
    steps = torch.tensor([-0.5, 0, 0.25, 0.5, 1, 1.5], device=kernel_device)
    grids = torch.randn(1, 12, 9 if scattered else 2, 3, 5, device=kernel_device)
    greys = steps if scattered else steps.round()
    rgb = greys[None, None, :, None].repeat(1, 1, 1, 3)
    xy = torch.stack([steps, torch.full_like(steps, 0.3)], -1)[None, None] if scattered else None
    index, window = torch.zeros(1, dtype=torch.long, device=kernel_device), Window(6, 1)
    maps = reference.affine_maps(
        grids, rgb, index, xy if scattered else reference.lattice(rgb, window)
    )
    for run in (by_kernels, by_reference):
        _, _, d_rgb, *d_xy = run(grids, rgb, index, xy, None, window, torch.ones_like(rgb))
        assert_near([d_rgb], [maps[..., :3].sum(-2)])
        if scattered:
            assert not d_xy[0][..., 0].any() and d_xy[0][..., 1].all()


@pytest.mark.parametrize("scattered", [False, True])
@pytest.mark.parametrize("index", [[1, 3], [1, -1], [1, 2**40, -(2**40), 7]])
def test_a_wrong_index_gives_nan_and_spares_the_grids(kernel_device, scattered, index):
    case = make_case(kernel_device, (8, 3, 3), (len(index), 5, 9), index, scattered=scattered)
    out, d_grids, d_rgb, *_ = by_kernels(*case)
    assert out[1:].isnan().all() and d_rgb[1:].isnan().all()
    first = [x[:1] if isinstance(x, torch.Tensor) else x for x in case[1:]]
    assert_near([out[:1], d_grids, d_rgb[:1]], by_reference(case[0], *first)[:3])


@pytest.mark.parametrize("levels", [8, 17])
def test_a_patch_outside_its_photo_gives_nan(kernel_device, levels):
    offsets = [[-1, 0], [12, 0], [0, 16], [2**40, 0]]
    case = make_case(
        kernel_device, (levels, 3, 3), (4, 5, 9), [0] * 4, offsets=offsets, window=Window(20, 20)
    )
    out, d_grids, _ = by_kernels(*case)
    assert out.isnan().all() and not d_grids.any()


@pytest.mark.parametrize("scattered", [False, True])
def test_a_non_finite_colour_stays_in_its_pixel(kernel_device, scattered):
    case = make_case(kernel_device, (8, 3, 3), (1, 5, 9), [0], scattered=scattered)
    case[1][0, 0, :3, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    out, expected = by_kernels(*case)[0], by_reference(*case)[0]
    assert not out[0, 0, :3].isfinite().any()
    assert_near([out.view(-1, 3)[3:]], [expected.view(-1, 3)[3:]])


@pytest.mark.parametrize("grid", [(8, 16, 16), (2, 2, 2), (5, 3, 7), (3, 2, 4)])
@pytest.mark.parametrize("misaligned", [0, 1])
def test_total_variation(kernel_device, grid, misaligned):
    storage = torch.randn(misaligned + 3 * 12 * grid[0] * grid[1] * grid[2], device=kernel_device)
    grids = storage[misaligned:].view(3, 12, *grid)
    scale = torch.tensor(2.5, device=kernel_device)
    assert_near(
        [cuda.total_variation(grids), cuda.total_variation_backward(grids, scale)],
        [
            reference.total_variation(grids.double()),
            2.5 * reference.total_variation_gradient(grids.double()),
        ],
    )


@pytest.mark.gpu
@pytest.mark.parametrize("grid", [(8, 16, 16), (4, 8, 8)])
@pytest.mark.parametrize(
    ("width", "height", "scattered"), [(1440, 1080, False), (2561, 1703, False), (1440, 1080, True)]
)
def test_large_images(grid, width, height, scattered):
    check("cuda", grid, (1, height, width), [1], scattered=scattered)


@pytest.mark.gpu
def test_total_variation_of_many_grids():
    grids = torch.randn(2000, 12, 8, 16, 16, device="cuda")
    assert_near(
        [cuda.total_variation(grids), cuda.total_variation_backward(grids, grids.new_ones(()))],
        [
            reference.total_variation(grids.double()),
            reference.total_variation_gradient(grids.double()),
        ],
    )
