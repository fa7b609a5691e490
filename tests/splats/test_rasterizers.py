"""Each GPU rasterizer against the torch one in float64."""

from functools import partial

import pytest
import torch

from splatlab.data.tiles import grid_boxes
from splatlab.geometry.camera import Box
from splatlab.ops import binning, blend, blend_cuda, screen, tile_sorter
from splatlab.ops.blend_cuda import Backward
from splatlab.ops.screen import Channels, Rendering, Weighing
from splatlab.ops.staged import Capacity
from splatlab.splats import rasterizers
from tests.splats import cases
from tests.splats.cases import assert_near

CAMERA = cases.random_camera(75, 53)
TENSOR_CORES = partial(rasterizers.cuda_rasterizer, backward=Backward(tensor_cores=True))
HALF_ROUNDING = 2**-11
ALL_CHANNELS = [Channels(), Channels(depth=True, absgrad=True)]


@pytest.fixture(params=[2**31, 0], ids=["single", "paired"])
def patches(request, monkeypatch):
    monkeypatch.setattr(blend_cuda, "_LEAST_PATCHES_TO_PAIR", request.param)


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
def test_our_blending(kernel_device, patches, channels, grid):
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
def test_our_weighing(kernel_device, patches, used):
    check_weighing(rasterizers.cuda_rasterizer, kernel_device, used)


@pytest.mark.parametrize(("channels", "used"), list(zip(ALL_CHANNELS, [1, 2], strict=True)))
def test_the_backward_pass_on_tensor_cores(kernel_device, patches, channels, used):
    check(TENSOR_CORES, kernel_device, channels, grid_boxes(CAMERA, 2), HALF_ROUNDING)
    check_weighing(TENSOR_CORES, kernel_device, used, HALF_ROUNDING)


def test_float16_rounds_the_same_way_in_any_tile_and_at_any_scale_of_the_loss(
    kernel_device, patches
):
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


def layered_splats():
    """So many that most pixels finish, and some of them opaque."""
    splats = cases.screen_splats(cases.random_gaussians(1500, size=0.12), CAMERA)
    splats[::9, screen.OPACITY] = torch.linspace(0.96, 1, len(splats[::9]))
    splats[:, screen.RADII] *= 3
    return splats


def reference_skipping_hidden(splats, boxes, channels):
    return [partial(blend.blend, splats, box, channels, skip_hidden=True) for box in boxes]


@pytest.mark.parametrize("tensor_cores", [False, True])
@pytest.mark.parametrize("skip_hidden", [False, True])
def test_pixels_that_finish(kernel_device, patches, skip_hidden, tensor_cores):
    ours = partial(rasterizers.cuda_rasterizer, backward=Backward(tensor_cores, skip_hidden))
    reference = reference_skipping_hidden if skip_hidden else rasterizers.torch_rasterizer
    splats = layered_splats()
    found, expected = weigh(ours, splats.to(kernel_device), 2), weigh(reference, splats.double(), 2)
    for values, wanted in zip(found, expected, strict=True):
        assert_near(values, wanted, 5e-4 + HALF_ROUNDING)
    unseen = expected[0][:, 0] == 0
    assert 100 < unseen.sum() < 1400
    assert torch.equal(found[0][:, 0].cpu() == 0, unseen)
    assert not found[1][unseen].any()


def test_a_splat_is_hidden_once_no_more_than_a_level_of_light_reaches_it():
    splats = torch.tensor([0.5, 0.5, 1, 0, 1, 0.8, 1, 1, 1, 0, 4, 4]).double().repeat(5, 1)
    splats[:, screen.DEPTH] = torch.arange(1, 6)  # the fourth gets 1/125 of the light
    colors, (exact, skipping) = [], splats.new_zeros(2, *splats.shape)
    for into, skip_hidden in ((exact, False), (skipping, True)):
        (rgb, alpha, _), pullback = blend.blend(splats, Box(0, 0, 1, 1), Channels(), skip_hidden)
        pullback(Rendering(torch.ones_like(rgb), torch.ones_like(alpha)), into)
        colors.append(rgb)
    assert torch.equal(*colors)
    assert torch.equal(skipping[:4], exact[:4])
    assert exact[4].any() and not skipping[4].any()


def test_a_patch_waits_for_its_splats_while_its_neighbour_has_many(kernel_device, patches):
    splats = torch.tensor([4, 4, 2, 0, 2, 0.01, 0.2, 0.5, 0.9, 0, 2, 2]).repeat(500, 1)
    splats[:, screen.DEPTH] = torch.arange(1, 501)
    splats[::150, 0] = 12
    arguments = [Box(0, 0, 16, 8)], Channels()
    found = render_and_differentiate(TENSOR_CORES, splats.to(kernel_device), *arguments)
    expected = render_and_differentiate(rasterizers.torch_rasterizer, splats.double(), *arguments)
    assert_near(found[0][0], expected[0][0], 2e-5)
    assert_near(found[1], expected[1], 2 * HALF_ROUNDING)


def test_a_pixel_comes_out_the_same_in_any_tile(kernel_device, patches):
    splats, images = layered_splats().to(kernel_device), []
    for boxes in (grid_boxes(CAMERA, 1), grid_boxes(CAMERA, 3)):
        images.append(splats.new_empty(CAMERA.height, CAMERA.width, 3))
        renders = rasterizers.cuda_rasterizer(splats, boxes, Channels())
        for box, render in zip(boxes, renders, strict=True):
            images[-1][box.slices] = render().rendering.rgb
    assert torch.equal(*images)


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
def test_a_nan_gradient_stays_with_the_splats_near_its_pixel(kernel_device, patches, tensor_cores):
    splats = torch.tensor([[x, 8, 1, 0, 1, 0.5, 1, 1, 1, 1, 4, 4] for x in (8.0, 40.0)])
    splats = splats.to(kernel_device)
    (render,) = rasterizers.cuda_rasterizer(
        splats, [Box(0, 0, 48, 16)], Channels(), Backward(tensor_cores)
    )
    (rgb, alpha, _), pullback = render()
    grads, d_alpha = torch.zeros_like(splats), torch.ones_like(alpha)
    d_alpha[8, 40] = torch.nan
    pullback(Rendering(torch.ones_like(rgb), d_alpha), grads)
    assert grads.isnan().any(1).tolist() == [False, True]
