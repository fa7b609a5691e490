from dataclasses import replace

import numpy as np
import pytest
import torch

from splatlab.geometry.camera import Camera
from splatlab.ops.blend import blend
from splatlab.ops.screen import Channels
from splatlab.splats.fused import FusedBackend
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.rasterizers import cuda_rasterizer
from splatlab.splats.renderer import SplatRenderer
from tests.splats.cases import random_camera, random_gaussians, screen_splats

CPU = torch.device("cpu")
CAMERA, GAUSSIANS, BACKGROUND = random_camera(75, 53), random_gaussians(60), (1.0, 0.5, 0.0)


def assert_equals_untiled(renderer):
    splats = screen_splats(GAUSSIANS, CAMERA)
    rgb, alpha, depth = blend(splats, CAMERA.frame, Channels(depth=True)).rendering
    wanted = (rgb + (1 - alpha[..., None]) * torch.tensor(BACKGROUND)).clamp(0, 1)
    frame = renderer(CAMERA, with_depth=True)
    np.testing.assert_allclose(frame.rgb, 255 * wanted, atol=1.5)
    np.testing.assert_allclose(frame.depth, torch.where(alpha >= 0.5, depth / alpha, 0), atol=0.02)
    on_device = splats.to(renderer.device)
    boxes = [box for box, _ in renderer.tiles(on_device, CAMERA.frame)]
    assert len(boxes) > 3
    assert sum(box.area for box in boxes) == CAMERA.frame.area


def test_tiles_add_up_to_the_whole_frame():
    renderer = SplatRenderer.on(CPU, GAUSSIANS, background=BACKGROUND)
    assert_equals_untiled(replace(renderer, tile_bytes=100_000))


def test_so_they_do_with_our_kernels(kernel_device):
    gaussians = GAUSSIANS.map(lambda value: value.to(kernel_device))
    parts = (FusedBackend(), cuda_rasterizer)
    assert_equals_untiled(SplatRenderer(gaussians, *parts, BACKGROUND, tile_bytes=100_000))


def test_blend_sums_weigh_an_image_by_each_splat(kernel_device):
    values = torch.rand(CAMERA.height, CAMERA.width, 3, generator=torch.Generator().manual_seed(0))
    wanted = SplatRenderer.on(CPU, GAUSSIANS).blend_sums(CAMERA, values)
    alpha = blend(screen_splats(GAUSSIANS, CAMERA), CAMERA.frame, Channels()).rendering.alpha
    np.testing.assert_allclose(wanted.sum(0), (alpha[..., None] * values).sum((0, 1)), rtol=1e-3)
    gaussians = GAUSSIANS.map(lambda value: value.to(kernel_device))
    tiled = SplatRenderer(gaussians, FusedBackend(), cuda_rasterizer, tile_bytes=100_000)
    sums = tiled.blend_sums(CAMERA, values.to(kernel_device)).cpu()
    np.testing.assert_allclose(sums, wanted, rtol=0.01, atol=0.01)


def test_splats_that_stay_on_the_cpu_give_the_same(kernel_device, monkeypatch):
    monkeypatch.setattr("splatlab.splats.renderer._STREAMED_ROWS", 24)
    parts = (FusedBackend(), cuda_rasterizer, BACKGROUND, 100_000)
    streamed = SplatRenderer(GAUSSIANS, *parts, stream_to=kernel_device)
    held = SplatRenderer(GAUSSIANS.map(lambda value: value.to(kernel_device)), *parts)
    np.testing.assert_array_equal(streamed(CAMERA).rgb, held(CAMERA).rgb)
    sums = [each.blend_sums(CAMERA, torch.ones(53, 75, 3)).cpu() for each in (streamed, held)]
    torch.testing.assert_close(*sums, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_splats_that_would_fill_the_gpu_stay_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
    monkeypatch.setattr(torch.cuda, "memory_reserved", torch.cuda.memory_allocated)
    renderer = SplatRenderer.on(torch.device("cuda"), GAUSSIANS, background=BACKGROUND)
    assert renderer.on_gpu and not renderer.gaussians.means.is_cuda
    assert_equals_untiled(replace(renderer, tile_bytes=100_000))


def test_depth_is_along_the_axis_and_zero_in_empty_space():
    point = [[[1.0, 0, 4]], [[-2.0] * 3], [[1.0, 0, 0, 0]], [9.0], [[[0.0] * 3]]]
    renderer = SplatRenderer.on(CPU, Gaussians(*map(torch.tensor, point), torch.empty(1, 0, 3)))
    depth = renderer(Camera(40, 20, 40, 40, 20, 10, np.eye(4)), with_depth=True).depth
    assert (depth[10, 30], depth[10, 10]) == (pytest.approx(4), 0)


def test_no_splats_leave_the_background():
    renderer = SplatRenderer.on(CPU, GAUSSIANS.map(lambda value: value[:0]), background=BACKGROUND)
    assert (renderer(CAMERA).rgb == (255, 128, 0)).all()


@pytest.mark.gpu
def test_a_million_splats_render_16384_wide_within_2_gib():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    renderer = SplatRenderer.on(torch.device("cuda"), random_gaussians(1_000_000, size=0.01))
    large = renderer(random_camera(16384, 4096)).rgb
    assert torch.cuda.max_memory_allocated() - before < 2**31
    small = renderer(random_camera(4096, 1024)).rgb
    assert np.abs(large[::4, ::4].astype(int) - small).mean() < small.std() / 3
