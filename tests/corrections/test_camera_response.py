"""Exposure and vignetting: the reference against autograd, and the kernels against it."""

import pytest
import torch

from splatlab.ops import camera_response
from splatlab.ops.bilagrid.reference import Window
from splatlab.ops.camera_response import Inputs, Rates, Row
from tests.splats.cases import assert_near

WINDOW = Window(90, 50, 31, 7)


def inputs(dtype, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    rgb, grad = (1.3 * torch.rand(2, 33, 41, 3, generator=generator)).to(device, dtype)
    photo = torch.randint(200, 256, rgb.shape, generator=generator, dtype=torch.uint8).to(device)
    values = (0.2 * torch.randn(2, 4, generator=generator)).to(device, dtype)
    return rgb, grad - 0.5, photo, values, values.new_zeros(2, 4, 4)


def test_the_pullback_is_the_derivative():
    rgb, grad, photo, values, sums = inputs(torch.float64)
    leaves = rgb.requires_grad_(), values.requires_grad_()
    out, pullback = camera_response.apply_torch(rgb, Inputs(photo, *map(Row, values, sums), WINDOW))
    d_rgb, d_values = torch.autograd.grad(out, leaves, grad)
    with torch.no_grad():
        assert_near(pullback(grad), d_rgb, 1e-12)
    assert_near(sums[..., 0], d_values, 1e-12)
    assert out[photo == 255].max() == 1 < out[photo == 250].max()


@pytest.mark.parametrize("parts", [(0, 1), (0,), (1,)])
def test_the_kernels_equal_the_reference(kernel_device, parts):
    def run(apply, rgb, grad, photo, values, sums):
        rows = [Row(values[i], sums[i]) if i in parts else Row() for i in range(2)]
        out, pullback = apply(rgb, Inputs(photo, *rows, WINDOW))
        return out, pullback(grad), sums

    found = run(camera_response.apply_cuda, *inputs(torch.float32, kernel_device))
    expected = run(camera_response.apply_torch, *inputs(torch.float64))
    for ours, wanted in zip(found, expected, strict=True):
        assert_near(ours, wanted, 1e-5)


@pytest.mark.parametrize(("photos", "skip"), [(150, 0), (0, 0), (150, 1)])
def test_the_update_kernel_equals_the_reference(kernel_device, photos, skip):
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(152, 4, generator=generator)
    sums = torch.rand(152, 4, 4, generator=generator) - torch.tensor([0.5, 0, 0, 0])
    sums[3:100] = 0
    results = []
    for update in (camera_response.update_torch, camera_response.update_cuda):
        values, own = (x.to(kernel_device, copy=True) for x in (start, sums))
        update(values, own, photos, values.new_full((), skip), Rates(0.8, 0.1, 0.3, 0.05))
        assert not own.any()
        results.append(values.cpu())
    assert_near(*results, 1e-5)
    assert torch.equal(results[1], start) == bool(skip)
    if photos and not skip:
        assert results[1][:photos].mean(0).abs().max() < 1e-6


def test_a_few_visits_find_each_exposure_and_the_vignetting():
    generator = torch.Generator().manual_seed(0)
    whole, rgb = Window(60, 40), 0.1 + 0.5 * torch.rand(40, 60, 3, generator=generator)
    true = 0.1 * torch.randn(5, 4, generator=generator)
    true[:4] -= true[:4].mean(0)
    true[4] = torch.tensor([-0.3, 0.02, 0, 0])
    black = torch.zeros_like(rgb, dtype=torch.uint8)
    photos = [
        camera_response.apply_torch(rgb, Inputs(black, Row(e), Row(true[4]), whole))[0]
        for e in true
    ]
    values, sums = torch.zeros(5, 4), torch.zeros(5, 4, 4)
    for step in range(100):
        photo = (255 * photos[step % 4]).round().byte()
        rows = [Row(values[i], sums[i]) for i in (step % 4, 4)]
        out, pullback = camera_response.apply_torch(rgb, Inputs(photo, *rows, whole))
        pullback((out - photo / 255).sign())
        camera_response.update_torch(values, sums, 4, torch.zeros(()), Rates(0.7, 0, 0.2, 0))
    assert (values - true).abs().max() < 0.01
