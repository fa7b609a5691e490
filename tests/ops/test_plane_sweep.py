import numpy as np
import torch

from splatlab.ops.plane_sweep import correlation_cuda, correlation_torch


def test_the_reference_finds_the_plane_on_which_the_photos_agree():
    grey = torch.rand(24, 30, generator=torch.Generator().manual_seed(0)) - 0.5
    # A unit of inverse depth moves the source by one pixel.
    warp = np.array([[2 / 30, 0, 0], [0, 2 / 24, 0], [-1, -1, 1], [2 / 30, 0, 0]])
    scores = correlation_torch(grey, grey.roll(2, 1), warp, torch.arange(5.0))
    assert scores[2, :, :6].min() > 0.99
    assert scores[[0, 1, 3, 4]].abs().max() < 0.5
    assert not scores[2:, :, -1].any()


def test_the_kernel_matches_the_reference(kernel_device):
    generator = torch.Generator().manual_seed(0)
    grey, source = (torch.rand(size, generator=generator) - 0.5 for size in [(39, 87), (50, 41)])
    warp = np.array([[0.025, 0.002, 0.001], [-0.003, 0.06, 0.002], [-1.1, -1.2, 1], [0.3, 0.1, -1]])
    inverse_depths = torch.tensor([0, 0.4, 1.5])  # the last plane is behind the source
    wanted = correlation_torch(grey, source, warp, inverse_depths)
    assert 0.2 < wanted.count_nonzero() / wanted.numel() < 0.6
    grey, source, inverse_depths = (t.to(kernel_device) for t in (grey, source, inverse_depths))
    found = correlation_cuda(grey, source, warp, inverse_depths)
    torch.testing.assert_close(found.cpu(), wanted, atol=1e-4, rtol=0)
