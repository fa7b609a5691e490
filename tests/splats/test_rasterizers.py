"""Each GPU rasterizer against the torch one in float64."""

from functools import partial

import pytest
import torch

from splatlab.data.tiles import grid_boxes
from splatlab.geometry.camera import Box
from splatlab.ops import binning, screen, tile_sorter
from splatlab.ops.screen import Channels, Rendering, Weighing
from splatlab.ops.staged import Capacity
from splatlab.splats import rasterizers
from tests.splats import cases
from tests.splats.cases import assert_near

CAMERA = cases.random_camera(75, 53)
TENSOR_CORES = partial(rasterizers.cuda_rasterizer, tensor_cores=True)
HALF_ROUNDING = 2**-11
ALL_CHANNELS = [Channels(), Channels(depth=True, absgrad=True)]


def render_and_differentiate(rasterizer, splats, boxes, channels):
    generator = torch.Generator().manual_seed(0)
    grads, layers = torch.zeros_like(splats), []
    for render in rasterizer(splats, boxes, channels):
        rendering, pullback = render()
        present = [layer for layer in rendering if layer is not None]
        upstream = [torch.randn(layer.shape, generator=generator).to(splats) for layer in present]
        for layer in upstream:
            layer[:3] = 0  # like a halo
        pullback(Rendering(*upstream), grads)
        layers.append([layer.flatten() for layer in present])
    return [torch.cat(layer) for layer in zip(*layers, strict=True)], grads


def check(rasterizer, device, channels, boxes, rounding=0.0):
    splats = cases.screen_splats(cases.random_gaussians(300, size=0.1), CAMERA)
    images, grads = render_and_differentiate(rasterizer, splats.to(device), boxes, channels)
    reference = render_and_differentiate(
        rasterizers.torch_rasterizer, splats.double(), boxes, channels
    )
    for image, expected in zip(images, reference[0], strict=True):
        assert_near(image, expected, 2e-5)
    for column in range(screen.COLUMNS):
        if column < screen.DEPTH or channels.depth:
            wanted = reference[1][:, column]
            assert_near(grads[:, column], wanted, 5e-4 + rounding, f"column {column}")
        else:
            assert not grads[:, column].any()


@pytest.mark.parametrize("channels", ALL_CHANNELS)
@pytest.mark.parametrize("grid", [1, 5])
def test_our_blending(kernel_device, channels, grid):
    check(rasterizers.cuda_rasterizer, kernel_device, channels, grid_boxes(CAMERA, grid))


@pytest.mark.gpu
@pytest.mark.parametrize("channels", ALL_CHANNELS)
@pytest.mark.parametrize("name", ["gsplat_rasterizer", "binned_gsplat_rasterizer"])
def test_gsplat_blending(name, channels):
    boxes = [*grid_boxes(CAMERA, 2), Box(9000, 9000, 9020, 9020)]
    check(getattr(rasterizers, name), "cuda", channels, boxes)


def weigh(rasterizer, splats, used):
    """Each splat's weight times two maps, and the gradient that the same pullbacks give."""
    generator = torch.Generator().manual_seed(0)
    sums, grads = splats.new_zeros(len(splats), 2), torch.zeros_like(splats)
    for render in rasterizer(splats, grid_boxes(CAMERA, 2), Channels(absgrad=True)):
        (rgb, alpha, _), pullback = render()
        d_rgb = torch.rand(rgb.shape, generator=generator).to(splats)
        d_rgb[..., used:2] = 0
        weighing = Weighing(d_rgb[..., :used].contiguous(), sums)
        pullback(Rendering(d_rgb, 0 * alpha), grads, weighing)
    return sums, grads


def check_weighing(rasterizer, device, used=2, rounding=0.0):
    splats = cases.screen_splats(cases.random_gaussians(300, size=0.1), CAMERA)
    expected, expected_grads = weigh(rasterizers.torch_rasterizer, splats.double(), used)
    assert_near(expected, expected_grads[:, screen.RGB][:, :2], 1e-12)
    sums, grads = weigh(rasterizer, splats.to(device), used)
    assert_near(sums, expected, 1e-4 + rounding)
    assert_near(grads, expected_grads, 5e-4 + rounding)


@pytest.mark.parametrize("used", [1, 2])
def test_our_weighing(kernel_device, used):
    check_weighing(rasterizers.cuda_rasterizer, kernel_device, used)


@pytest.mark.parametrize(("channels", "used"), list(zip(ALL_CHANNELS, [1, 2], strict=True)))
def test_the_backward_pass_on_tensor_cores(kernel_device, channels, used):
    check(TENSOR_CORES, kernel_device, channels, grid_boxes(CAMERA, 2), HALF_ROUNDING)
    check_weighing(TENSOR_CORES, kernel_device, used, HALF_ROUNDING)


def test_float16_rounds_the_same_way_in_any_tile_and_at_any_scale_of_the_loss(kernel_device):
    splats = cases.screen_splats(cases.random_gaussians(200, size=0.1), CAMERA).to(kernel_device)
    generator = torch.Generator().manual_seed(0)
    upstream = torch.randn(CAMERA.height, CAMERA.width, 4, generator=generator).to(splats)

    def gradient(grid, scale):
        boxes, grads = grid_boxes(CAMERA, grid), torch.zeros_like(splats)
        for box, render in zip(boxes, TENSOR_CORES(splats, boxes, Channels()), strict=True):
            own = scale * upstream[box.slices]
            render().pullback(Rendering(own[..., :3], own[..., 3]), grads)
        return grads / scale

    whole = gradient(1, 1.0)
    assert_near(gradient(3, 2.0**-40), whole, 5e-6)
    assert_near(gradient(1, 2.0**40), whole, 5e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gsplat_rasterizer", "binned_gsplat_rasterizer"])
def test_gsplat_weighing(name):
    check_weighing(getattr(rasterizers, name), "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cuda_rasterizer", "binned_gsplat_rasterizer"])
def test_sorting_ahead_changes_nothing(name, monkeypatch):
    camera = cases.random_camera(1500, 1000)
    splats = cases.screen_splats(cases.random_gaussians(50_000), camera).cuda()
    arguments = getattr(rasterizers, name), splats, grid_boxes(camera, 5), Channels()
    results = []
    for least in (0, 2**31):
        monkeypatch.setattr(tile_sorter, "_LEAST_OVERLAPS_AHEAD", least)
        results.append(render_and_differentiate(*arguments))
    (images, grads), (expected_images, expected_grads) = results
    assert all(map(torch.equal, images, expected_images))
    assert_near(grads, expected_grads, 1e-4)


@pytest.mark.parametrize("count", [0, 5])
def test_a_tile_that_no_splat_touches_is_empty(kernel_device, count):
    splats = torch.zeros(count, 12, device=kernel_device)
    (rgb, alpha), grads = render_and_differentiate(
        rasterizers.cuda_rasterizer, splats, [Box(0, 0, 20, 17)], Channels()
    )
    assert rgb.numel() == 20 * 17 * 3
    assert not (rgb.any() or alpha.any() or grads.any())


@pytest.mark.parametrize("count", [1, 17, 700, 2048, 4500])
def test_a_bin_is_sorted_by_depth_then_row(kernel_device, count):
    splats = torch.tensor([24.0, 8, 1, 0, 1, 0.5, 0, 0, 0, 1, 4, 4]).repeat(count, 1)
    depths = torch.randint(1, 500, (count,), generator=torch.Generator().manual_seed(0))
    splats[:, screen.DEPTH] = depths / 7
    splats = splats.to(kernel_device)
    (counted,) = binning.count(splats, [Box(0, 0, 48, 16)])
    _, starts, order = binning.sort(splats, counted())
    assert starts.tolist() == [[[0, 0, count]]]
    assert order.tolist() == depths.argsort(stable=True).tolist()


def test_packing_for_gsplat_keeps_each_bin_and_returns_each_gradient(kernel_device):
    splats = cases.screen_splats(cases.random_gaussians(300), CAMERA).to(kernel_device)
    boxes = grid_boxes(CAMERA, 2)
    plain, packed = (binning.count(splats, boxes)[3]() for _ in range(2))
    rows, means, conics, colors, opacities = binning.pack(splats, packed, with_depth=True)
    assert rows.tolist() == screen.touching(splats, boxes[3]).tolist()
    places = binning.sort(splats, packed, packed=True).order
    assert torch.equal(rows[places], binning.sort(splats, plain).order)

    into = torch.ones_like(splats)
    binning.add_packed(rows, [2 * means, means, conics, colors, opacities], 4, into)
    expected = torch.zeros_like(splats)
    expected[rows] = splats[rows]
    expected[rows, :2] -= splats.new_tensor(boxes[3][:2])
    expected[:, screen.ABS_MEAN] = 2 * expected[:, :2]
    assert torch.equal(into, expected + 1)


@pytest.mark.parametrize("grid", [1, 5])
def test_binning_without_a_wait(kernel_device, grid):
    capacity = Capacity(5000, torch.zeros(1, dtype=torch.int32, device=kernel_device))
    rasterizer = partial(rasterizers.bounded_rasterizer, capacity)
    check(rasterizer, kernel_device, Channels(), grid_boxes(CAMERA, grid))


def test_a_tile_that_exceeds_the_capacity_is_empty_and_says_what_it_needs(kernel_device):
    camera = cases.random_camera(700, 420)
    splats = cases.screen_splats(cases.random_gaussians(60), camera).to(kernel_device)
    boxes = [camera.frame, Box(300, 200, 340, 240)]  # more bins than the prefix sum has threads
    large, small = (counted() for counted in binning.count(splats, boxes))
    for size, first in ((large.overlaps, large.overlaps), (large.overlaps - 1, 0)):
        capacity = Capacity(size, torch.zeros(1, dtype=torch.int32, device=kernel_device))
        tiles = binning.count_within(splats, boxes, capacity)
        assert [int(tile.total) for tile in tiles] == [first, small.overlaps]
        assert int(capacity.needed) == large.overlaps > small.overlaps > 0
        assert torch.equal(tiles[0].ends, large.ends[: len(tiles[0].ends)] * bool(first))


def test_large_splats_are_listed_and_binned_with_the_small_ones(kernel_device):
    splats = cases.screen_splats(cases.random_gaussians(700, size=0.02), CAMERA)
    large = torch.tensor([30.0, 20, 1e-4, 0, 1e-4, 0.02, 1, 1, 1, 2, 300, 300])
    splats[250:290], splats[0] = large, large + 1e4 * (torch.arange(12) == 0)  # one is out of view
    splats = splats.to(kernel_device)
    for counted in binning.count(splats, grid_boxes(CAMERA, 2)):
        tile, starts, order = binning.sort(splats, counted())
        assert sorted(tile.large.rows[: int(tile.large.length)].tolist()) == list(range(250, 290))
        assert len(order) > 40 * starts.numel()
        for rows in order.cpu().tensor_split(starts.flatten()[1:].tolist()):
            assert len(set(rows.tolist())) == len(rows)
            assert set(range(250, 290)) <= set(rows.tolist())


@pytest.mark.parametrize("tensor_cores", [False, True])
def test_a_nan_gradient_stays_with_the_splats_near_its_pixel(kernel_device, tensor_cores):
    splats = torch.tensor([[x, 8, 1, 0, 1, 0.5, 1, 1, 1, 1, 4, 4] for x in (8.0, 40.0)])
    splats = splats.to(kernel_device)
    (render,) = rasterizers.cuda_rasterizer(splats, [Box(0, 0, 48, 16)], Channels(), tensor_cores)
    (rgb, alpha, _), pullback = render()
    grads, d_alpha = torch.zeros_like(splats), torch.ones_like(alpha)
    d_alpha[8, 40] = torch.nan
    pullback(Rendering(torch.ones_like(rgb), d_alpha), grads)
    assert grads.isnan().any(1).tolist() == [False, True]
