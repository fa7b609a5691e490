"""An independent slice on `grid_sample`, and inputs on which float32 and float64 can agree."""

import torch
import torch.nn.functional as F

GREY = torch.tensor([0.299, 0.587, 0.114], dtype=torch.float64)


def reference_maps(grids, rgb, index, xy):
    """Maps [..., 3, 4] for rgb [..., 3] and xy [..., 2]. `index` broadcasts to [...]."""
    points = torch.cat([xy, rgb @ GREY.to(rgb)[:, None]], -1) * 2 - 1
    points = points.reshape(1, 1, 1, -1, 3).expand(len(grids), -1, -1, -1, -1)
    maps = F.grid_sample(grids, points, padding_mode="border", align_corners=True)[:, :, 0, 0]
    index = index.expand(rgb.shape[:-1]).flatten()
    return maps[index, :, torch.arange(len(index))].reshape(*rgb.shape[:-1], 3, 4)


def reference_slice(grids, rgb, index, xy):
    maps = reference_maps(grids, rgb, index, xy)
    return (maps[..., :3] @ rgb[..., None])[..., 0] + maps[..., 3]


def regular_xy(width, height):
    axes = (torch.linspace(0, 1, size, dtype=torch.float64) for size in (width, height))
    return torch.stack(torch.meshgrid(*axes, indexing="xy"), -1)


def _near_boundary(coordinate, nodes):
    position = coordinate * (nodes - 1)
    return (position - position.round()).abs() < 1e-3


def random_rgb(*shape, levels, device="cpu"):
    """float32, partly outside [0, 1], with no grey next to a level."""
    rgb = torch.rand(*shape, 3, device=device) * 1.4 - 0.2
    return rgb + _near_boundary(rgb.double() @ GREY.to(device), levels)[..., None] * 0.003


def random_xy(*shape, grid, device="cpu"):
    """float32, partly outside [0, 1], and never next to a node of the grid (L, H, W)."""
    xy = torch.rand(*shape, 2, device=device) * 1.2 - 0.1
    return xy + _near_boundary(xy, torch.tensor([grid[2], grid[1]], device=device)) * 0.003


def with_gradients(function, *inputs):
    """The output, and the gradients of a fixed random weighting of it."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = function(*inputs)
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
    return out, *torch.autograd.grad(out, inputs, weights.to(out))


def assert_near(found, expected, tolerance=1e-5):
    """Each tensor is within `tolerance` of its counterpart, in relative L2."""
    for number, (a, b) in enumerate(zip(found, expected, strict=True)):
        assert a.shape == b.shape
        error, size = (a.to(b) - b).norm().item(), b.norm().item()
        assert error <= tolerance * size, f"tensor {number}: error {error} in {size}"
