import itertools

import pytest
import torch

from splatlab.errors import SplatlabError
from splatlab.ops.compiler import compile_cubin
from splatlab.ops.hash_grid import encode_cuda, encode_torch, plan_levels


def inputs(device, points=300, plan=(5, 3, 4096, 9)):
    """Two dense levels or one, then hashed ones. Some points lie on and beyond the faces."""
    generator = torch.Generator().manual_seed(0)
    levels, entries = plan_levels(*plan)
    positions = 2.2 * torch.rand(points, 3, generator=generator) - 1.1
    positions[:2] = torch.tensor([[1.0], [-1.0]])[:points]
    table = torch.randn(entries, 2, generator=generator)
    return positions.to(device), table.to(device), levels.to(device)


def test_the_reference_follows_the_paper():
    positions, table, levels = inputs("cpu", points=6)
    assert levels[0].tolist() == [3, 0, 0]
    assert levels[-1].tolist() == [4096, len(table) - 512, 511]
    wanted = torch.zeros(6, len(levels), 2)
    for point, (level, (resolution, first, mask)) in itertools.product(
        range(6), enumerate(levels.tolist())
    ):
        scaled = ((positions[point].clamp(-1, 1) + 1) * (resolution / 2)).tolist()
        low = [min(int(value), resolution - 1) for value in scaled]
        for x, y, z in itertools.product(*((n, n + 1) for n in low)):
            entry = x + (resolution + 1) * (y + (resolution + 1) * z)
            if mask:
                entry = (x ^ y * 2654435761 ^ z * 805459861) % 512
            shares = [1 - abs(a - b) for a, b in zip(scaled, (x, y, z), strict=True)]
            wanted[point, level] += shares[0] * shares[1] * shares[2] * table[first + entry]
    found = encode_torch(positions, table, levels, torch.float32)
    torch.testing.assert_close(found, wanted.flatten(1))


def assert_equals_reference(positions, table, levels, dtype):
    pull = torch.randn(len(positions), 2 * len(levels), device=table.device).to(dtype)
    pull[::7] = 0
    results = []
    for encode in (encode_cuda, encode_torch):
        leaves = positions.clone().requires_grad_(), table.clone().requires_grad_()
        features = encode(*leaves, levels, dtype)
        results.append((features, *torch.autograd.grad(features, leaves, pull)))
    for found, wanted in zip(*results, strict=True):
        tolerance = 2e-3 if found.dtype == torch.float16 else 2e-5 * wanted.abs().max().item()
        torch.testing.assert_close(found, wanted, atol=tolerance, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_kernels_equal_the_reference(kernel_device, dtype):
    assert_equals_reference(*inputs(kernel_device), dtype)


def test_neighbours_in_one_cell_are_summed_in_runs_of_any_length(kernel_device):
    positions, table, levels = inputs(kernel_device, points=9, plan=(3, 3, 64, 9))
    lengths = torch.tensor([1, 2, 3, 40, 5, 1, 16, 9, 2], device=kernel_device)
    positions = positions[[2, 3, 2, 4, 5, 4, 6, 0, 7]].repeat_interleave(lengths, 0)
    positions += 0.01 * torch.rand_like(positions)
    assert_equals_reference(positions, table, levels, torch.float32)


@pytest.mark.gpu
def test_the_kernels_equal_the_reference_at_training_size():
    assert_equals_reference(*inputs("cuda", 100_000, (16, 16, 4096, 19)), torch.float16)


def test_no_points_and_wild_points(kernel_device):
    positions, table, levels = inputs(kernel_device, points=3)
    table.requires_grad_()
    encode_cuda(positions[:0], table, levels, torch.float32).sum().backward()
    assert not table.grad.any()
    positions[:] = positions.new_tensor([torch.nan, torch.inf, -1e30])
    assert encode_cuda(positions, table, levels, torch.float32).isfinite().all()


def test_wrong_arguments_are_named():
    positions, table, levels = inputs("cpu")
    with pytest.raises(SplatlabError, match=r"not \[300, 2\]"):
        encode_cuda(positions[:, :2], table, levels, torch.float32)
    with pytest.raises(SplatlabError, match="needs CUDA tensors"):
        encode_cuda(positions, table, levels, torch.float32)


def test_the_float_variant_compiles():
    assert compile_cubin("hash_grid.cu", "sm_90", FEATURE="float").startswith(b"\x7fELF")
