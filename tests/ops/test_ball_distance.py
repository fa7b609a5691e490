import torch

from splatlab.ops.ball_distance import distances_cuda, distances_torch


def test_the_reference_measures_from_the_nearest_surface():
    balls = torch.tensor([[0.0, 0, 0, 1], [10, 0, 0, 6]])
    points = torch.tensor([[0.0, 0.5, 0], [3, 0, 0], [0, 0, -4]])
    torch.testing.assert_close(distances_torch(points, balls), torch.tensor([-0.5, 1, 3]))


def test_the_kernel_matches_the_reference(kernel_device):
    generator = torch.Generator().manual_seed(0)
    points = torch.randn(700, 3, generator=generator)
    balls = torch.rand(37, 4, generator=generator)
    found = distances_cuda(points.to(kernel_device), balls.to(kernel_device))
    wanted = distances_torch(points.double(), balls.double())
    torch.testing.assert_close(found.cpu(), wanted.float())
