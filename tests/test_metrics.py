import pytest
import torch
from torchmetrics.functional.image import (
    peak_signal_noise_ratio,
    structural_similarity_index_measure,
)

from splatlab.data.tiles import HALO, grid_boxes
from splatlab.geometry.camera import Box
from splatlab.metrics import FrameScores
from tests.splats import cases


def images(width, height):
    photo, noise = torch.rand(2, height, width, 3, generator=torch.Generator().manual_seed(0))
    return (photo + 0.3 * noise - 0.1).clamp(0, 1), photo


@pytest.mark.parametrize(("width", "height", "grid"), [(47, 38, 1), (47, 38, 3), (1301, 105, 1)])
def test_tiled_scores_equal_torchmetrics_on_the_whole_frame(width, height, grid):
    camera, (rendered, photo) = cases.random_camera(width, height), images(width, height)
    scores = FrameScores()
    for own in grid_boxes(camera, grid):
        box = own.grown(HALO, camera.frame)
        scores.add(rendered[box.slices], photo[box.slices], own=own.relative_to(box))
    a, b = (image.permute(2, 0, 1)[None] for image in (rendered, photo))
    assert scores.psnr == pytest.approx(peak_signal_noise_ratio(a, b, 1.0).item(), abs=1e-4)
    ssim = structural_similarity_index_measure(a, b, data_range=1.0)
    assert scores.ssim == pytest.approx(ssim.item(), abs=1e-5)


def test_masked_pixels_are_not_scored():
    rendered, photo = images(30, 30)
    mask = torch.ones(30, 30, dtype=torch.bool)
    mask[:, 12:] = False
    rendered[mask] = photo[mask] + 0.1
    first, second = FrameScores(), FrameScores()
    first.add(rendered, photo, mask)
    second.add(rendered * mask[..., None], photo, mask)
    assert first.psnr == pytest.approx(20, abs=1e-4)
    assert (first.pixels, first.ssim) == (360, second.ssim)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("own", [None, Box(10, 0, 31, 17), Box(5, 19, 47, 38)])
def test_the_kernel_equals_torch(kernel_device, own, masked):
    rendered, photo = images(47, 38)
    mask = photo[..., 0] > 0.2 if masked else None
    wanted, found = FrameScores(), FrameScores(fused=True)
    wanted.add(rendered, photo, mask, own)
    found.add(*(x if x is None else x.to(kernel_device) for x in (rendered, photo, mask)), own)
    assert found.pixels == wanted.pixels
    assert (found.psnr, found.ssim) == pytest.approx((wanted.psnr, wanted.ssim), abs=1e-5)
