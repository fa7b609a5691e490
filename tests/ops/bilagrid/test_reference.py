import math

import pytest
import torch

from splatlab.ops.bilagrid import reference
from tests.ops.bilagrid.reference import (
    assert_near,
    random_rgb,
    random_xy,
    reference_slice,
    regular_xy,
    with_gradients,
)


@pytest.mark.parametrize("grid", [(2, 2, 2), (8, 16, 16), (3, 7, 5)])
@pytest.mark.parametrize("per_pixel", [False, True])
def test_slice_equals_grid_sample(grid, per_pixel):
    index = torch.randint(3, (2, 9, 11)) if per_pixel else torch.tensor([2, 0])
    spread = index if per_pixel else index[:, None, None]
    inputs = (
        torch.randn(3, 12, *grid).double(),
        random_rgb(2, 9, 11, levels=grid[0]).double(),
        random_xy(2, 9, 11, grid=grid).double(),
    )
    assert_near(
        with_gradients(lambda g, c, p: reference.slice_grids(g, c, index, p), *inputs),
        with_gradients(lambda g, c, p: reference_slice(g, c, spread, p), *inputs),
        1e-12,
    )


def test_lattice_is_a_crop_of_linspace():
    rgb = torch.zeros(2, 3, 4, 3).double()
    xy = reference.lattice(rgb, reference.Window(10, 8, 1, 2), torch.tensor([[0, 0], [5, 1]]))
    whole = regular_xy(10, 8)
    assert_near(xy, [whole[2:5, 1:5], whole[3:6, 6:10]], 1e-15)


def test_total_variation_of_a_ramp():
    z, y, x = torch.meshgrid(*(torch.arange(n).double() for n in (3, 4, 5)), indexing="ij")
    ramp = (2 * z + 3 * y + 5 * x).expand(2, 12, 3, 4, 5)
    assert reference.total_variation(ramp).item() == pytest.approx(4 + 9 + 25)


def test_total_variation_gradient_equals_autograd():
    grids = torch.randn(2, 12, 3, 4, 5).double().requires_grad_()
    expected = torch.autograd.grad(reference.total_variation(grids), grids)
    assert_near([reference.total_variation_gradient(grids.detach())], expected, 1e-14)


def test_adam_step_is_torch_adam_less_the_drift():
    start = torch.randn(3, 12, 2, 3, 4).double()
    shapes = (start.shape, start.shape, (3, 12), start.shape[1:])
    state = reference.AdamState(start.clone(), *map(start.new_zeros, shapes))
    rates = reference.AdamRates(0.01, math.log(0.9), math.log(0.999), tv_weight=2.0)
    own = start[1:2].clone().requires_grad_()
    adam = torch.optim.Adam([own], lr=0.01, eps=1e-15)
    for _ in range(4):
        gradient = torch.randn_like(own)
        variation = 2 * reference.total_variation(own)
        own.grad = gradient + torch.autograd.grad(variation, own)[0]
        drift = (own.detach() - start[1:2]) / 3
        adam.step()
        own.data -= drift
        found = start.new_zeros(())
        reference.adam_step(state, 1, gradient, rates, torch.zeros(1), found)
        assert_near([found, state.grids[1:2]], [variation, own], 1e-12)
    assert torch.equal(state.grids[::2], start[::2])
