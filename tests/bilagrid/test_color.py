import pytest
import torch

from splatlab.bilagrid import color, color_correct
from splatlab.errors import SplatlabError


def by_lstsq(img, ref, rounds=5, eps=0.5 / 255):
    """The definition, on the whole design matrix."""
    current = img
    for _ in range(rounds):
        r, g, b = current.T
        design = torch.stack([r * r, r * g, r * b, g * g, g * b, b * b, r, g, b, r**0], 1)
        usable = (torch.stack([img, ref, current]) - 0.5).abs().amax(0) <= 0.5 - eps
        fits = [
            torch.linalg.lstsq(design[rows], target[rows, None]).solution
            for rows, target in zip(usable.T, ref.T, strict=True)
        ]
        current = (design @ torch.cat(fits, 1)).clamp(0, 1)
    return current


def test_equals_least_squares_on_the_whole_image(monkeypatch):
    monkeypatch.setattr(color, "_CPU_CHUNK_PIXELS", 700)
    img = (torch.rand(3000, 3).double() * 1.2 - 0.1).clamp(0, 1)
    ref = (1.3 * img**0.7 - 0.2 * img.roll(1, 1) + 0.02 * torch.randn_like(img)).clamp(0, 1)
    torch.testing.assert_close(color_correct(img, ref), by_lstsq(img, ref), atol=1e-9, rtol=0)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_undoes_an_exposure_change(channels):
    ref = torch.rand(2, 20, 30, channels)
    img = 0.6 * ref + 0.1
    before = img.clone()
    torch.testing.assert_close(color_correct(img, ref), ref, atol=1e-5, rtol=0)
    assert torch.equal(img, before)


def test_a_flat_image_takes_the_mean_colour():
    ref = torch.rand(20, 30, 3) * 0.8 + 0.1
    found = color_correct(torch.full_like(ref, 0.3), ref)
    torch.testing.assert_close(found, ref.mean((0, 1)).expand_as(ref))


def test_with_every_pixel_clipped_nothing_changes():
    img = torch.rand(20, 30, 3)
    assert torch.equal(color_correct(img, torch.ones_like(img)), img)


def test_a_nan_spoils_only_itself():
    ref = torch.rand(600, 3) * 0.8 + 0.1
    img = 0.5 * ref
    img[0] = torch.nan
    torch.testing.assert_close(color_correct(img, ref)[1:], ref[1:], atol=1e-5, rtol=0)


def test_sizes_must_match():
    with pytest.raises(SplatlabError, match="differ"):
        color_correct(torch.rand(4, 5, 3), torch.rand(4, 6, 3))


@pytest.mark.parametrize("eps", [0, 0.5 / 255])
def test_the_kernels_equal_torch_on_an_image_in_parts(kernel_device, eps):
    img = (torch.rand(700, 3) * 1.2 - 0.1).clamp(0, 1)
    ref = (1.3 * img**0.7 - 0.2 * img.roll(1, 1) + 0.02 * torch.randn_like(img)).clamp(0, 1)
    img[0, 1], ref[5:50] = torch.nan, torch.nan
    parts = list(zip(*(x.to(kernel_device).split(600) for x in (img, ref)), strict=True))
    warp = color.ColorWarp.fitted(lambda: parts, kernel_device, fused=True, num_iters=3, eps=eps)
    found, wanted = warp(img.to(kernel_device)).cpu(), color_correct(img, ref, 3, eps)
    torch.testing.assert_close(found, wanted, atol=1e-6, rtol=0, equal_nan=True)
