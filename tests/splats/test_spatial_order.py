import itertools

import pytest
import torch

from splatlab.geometry.morton import morton_order, spatial_order
from splatlab.splats.state import SplatState
from tests.splats import cases


def test_the_order_is_that_of_interleaved_bits():
    cells = torch.randint(2**21, (200, 3), generator=torch.Generator().manual_seed(0))
    places = list(itertools.product(range(21), range(3)))
    codes = [sum((c[a] >> bit & 1) << 3 * bit + a for bit, a in places) for c in cells.tolist()]
    assert morton_order(cells).tolist() == sorted(range(200), key=codes.__getitem__)


def test_neighbours_in_the_order_are_close_despite_stray_points():
    points = torch.rand(4096, 3, generator=torch.Generator().manual_seed(0))
    points[0], points[1], points[2] = 1e3, torch.nan, -torch.inf
    order = spatial_order(points)
    assert sorted(order.tolist()) == list(range(4096))
    assert points[order[order > 2]].diff(dim=0).norm(dim=1).median() < 0.1  # 0.66 before


@pytest.mark.parametrize("degree", [0, 3])
@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_sorting_keeps_all_of_a_splat_together(device, compact, degree):
    gaussians = cases.random_gaussians(300)
    gaussians = gaussians._replace(sh_rest=gaussians.sh_rest[:, : degree * (degree + 2)])
    state = SplatState(gaussians, torch.device(device), compact=compact, lazy=True)
    state.add_buffer("wide", 5, 7, dtype=torch.float64)
    state.reserve(400)
    for table in state.tensors():
        table.copy_(100 * torch.rand(table.shape))
    before = state.state_dict()
    order = spatial_order(state.params.means).cpu()
    state.is_sortable = True
    state.sort()
    assert order.tolist() != list(range(300))
    for name, table in state.state_dict().items():
        assert torch.equal(table, before[name][order]), name
