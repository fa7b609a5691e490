from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from splatlab.geometry import sh
from splatlab.nerf.bounds import SceneBox, contract, fit_box
from splatlab.nerf.config import FieldConfig, Marching, NerfConfig, OccupancyConfig, ProposalConfig
from splatlab.nerf.field import Numerics, RadianceField
from splatlab.nerf.nerfacc_build import load_nerfacc
from splatlab.nerf.proposal import distortion, shortfall
from splatlab.nerf.scene_field import SceneField
from tests.data import captures

SMALL = FieldConfig(levels=4, coarsest=4, finest=64, log2_entries=8, width=16)
PLAIN = Numerics(torch.float32, use_kernels=False)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def test_directions_become_the_splats_harmonics():
    directions = F.normalize(torch.randn(50, 3))
    found = RadianceField(SMALL, True, PLAIN).encode_directions(directions)
    torch.testing.assert_close(found, sh.evaluate(3, directions, torch.eye(16)[None]))


def test_contraction_keeps_the_box_linear_and_all_space_inside():
    points = torch.tensor([[0.5, -1, 0], [2, 1, 0], [0, 0, -1e9]])
    wanted = torch.tensor([[0.25, -0.5, 0], [0.75, 0.375, 0], [0, 0, -1]])
    torch.testing.assert_close(contract(points), wanted)


def test_without_gradients_many_points_go_in_parts():
    field, positions = RadianceField(SMALL, False, PLAIN), torch.randn(2**15 + 8, 3)
    torch.nn.init.normal_(field.table)
    views = field.encode_directions(F.normalize(positions))
    whole, sizes = field(positions, views), []
    field.color.register_forward_hook(lambda _, __, logits: sizes.append(len(logits)))
    with torch.no_grad():
        torch.testing.assert_close(field(positions, views), whole)
        torch.testing.assert_close(field.density(positions), whole[1])
    assert sizes == [2**15, 8]


def test_half_precision_with_our_kernels_is_close_to_float_with_the_reference(kernel_device):
    results = []
    for numerics in (PLAIN, Numerics(torch.float16, use_kernels=True)):
        torch.manual_seed(0)
        field = RadianceField(SMALL, False, numerics)
        torch.nn.init.normal_(field.table)
        positions = torch.randn(101, 3).to(kernel_device).requires_grad_()
        views = field.to(kernel_device).encode_directions(F.normalize(positions.detach()))
        colors, densities = field(positions, views)
        torch.testing.assert_close(field.density(positions), densities)
        grads = torch.autograd.grad(
            colors.sum() + densities.sum(), [positions, *field.parameters()]
        )
        results.append([colors, densities, *grads])
    for wanted, found in zip(*results, strict=True):
        assert (found - wanted).norm() < 0.03 * wanted.norm()


def test_an_objects_box_is_as_wide_as_its_photos(tmp_path):
    captures.write_colmap(tmp_path)
    scene = captures.load(tmp_path)
    box = fit_box(scene)
    assert not box.bounded and box.half_side / scene.frame.scale == pytest.approx(5)
    np.testing.assert_allclose(scene.frame.to_input(box.center), 0, atol=1e-9)

    captures.save(tmp_path / "images/b.png", np.zeros((32, 48, 4), np.uint8))
    scene = captures.load(tmp_path)
    box = fit_box(scene)
    assert box.bounded and box.half_side / scene.frame.scale == pytest.approx(1.05 * 5 * 24 / 50)


def ball(positions):
    return 300.0 * (positions.norm(dim=1) < 0.5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bounded", [True, False])
@pytest.mark.parametrize("marching", [Marching.occupancy, Marching.proposal])
def test_a_known_ball_is_rendered_where_it_is(marching, bounded, device, monkeypatch):
    """Its radius is 1 in the scene's frame, where it stands at (1, 2, 3)."""
    torch.manual_seed(0)
    if device == "cuda":
        load_nerfacc()
    occupancy = OccupancyConfig(resolution=16, step=0.01, cascades=2, every=1)
    proposal = ProposalConfig(samples=[64, 32], finest=[8, 8], final_samples=32, log2_entries=8)
    config = NerfConfig(field=SMALL, occupancy=occupancy, proposal=proposal)
    box = SceneBox(np.array([1.0, 2, 3]), 2.0, bounded)
    nerf = SceneField(config, box, marching, PLAIN, torch.device(device))
    orange = torch.tensor([1, 0.5, 0], device=device)
    for part in (nerf.field, *getattr(nerf.marcher, "proposals", ())):
        monkeypatch.setattr(part, "density", ball)
    monkeypatch.setattr(nerf.field, "forward", lambda at, _: (orange.expand_as(at), ball(at)))

    offsets = torch.tensor([[0, 0, -3], [0.6, 0, -3], [0, 1.2, -3], [0, 9, -3]], device=device)
    rays = (nerf.center + offsets, F.normalize(offsets.new_tensor([[1e-4, 1e-4, 1]] * 4)))
    for step in (*range(12), None):
        marched = nerf(*rays, step, with_depth=True)
    hits = offsets.new_tensor([1, 1, 0, 0])
    torch.testing.assert_close(marched.opacity, hits, atol=0.02, rtol=0)
    torch.testing.assert_close(marched.rgb, hits[:, None] * orange, atol=0.02, rtol=0)
    torch.testing.assert_close(marched.depth, hits.new_tensor([2, 2.2, 0, 0]), atol=0.05, rtol=0)
    if marching is Marching.occupancy:  # the inside of the ball is hidden, and the rest is empty
        assert marched.samples < marched.probes / 3
        assert marched.samples_by_ray()[3] == 0


@pytest.mark.parametrize("device", DEVICES)
def test_marching_through_even_fog_follows_the_rendering_equation(device, monkeypatch):
    if device == "cuda":
        load_nerfacc()
    config = NerfConfig(field=SMALL, occupancy=OccupancyConfig(resolution=4, step=0.1))
    box = SceneBox(np.zeros(3), 1.0, bounded=True)
    nerf = SceneField(config, box, Marching.occupancy, PLAIN, torch.device(device))
    nerf.marcher.grid.binaries[:] = True
    density = torch.tensor(0.7, device=device, requires_grad=True)
    monkeypatch.setattr(nerf.field, "density", lambda at: density.expand(len(at)))
    monkeypatch.setattr(nerf.field, "forward", lambda at, _: (at, density.expand(len(at))))

    origins = torch.tensor([[0, 0, -3.0], [0, 9, -3], [0, 0, 0]], device=device)
    marched = nerf(origins, F.normalize(origins.new_tensor([[1e-4, 1e-4, 1]] * 3)))
    wanted = 1 - (-density * origins.new_tensor([2, 0, 0.9])).exp()  # the last starts at `near`
    grads = [torch.autograd.grad(opacity.sum(), density) for opacity in (marched.opacity, wanted)]
    torch.testing.assert_close((marched.opacity, grads[0]), (wanted, grads[1]), atol=1e-4, rtol=0)


def test_the_proposal_losses_equal_their_definitions():
    torch.manual_seed(0)
    fine, coarse = (
        SimpleNamespace(edges=parts[0] / parts[0, :, -1:], cdf=parts[1] / parts[1, :, -1:])
        for parts in (F.pad(torch.rand(2, 3, n), (1, 0)).cumsum(2) for n in (7, 5))
    )
    weights, middles = fine.cdf.diff(), (fine.edges[:, 1:] + fine.edges[:, :-1]) / 2
    pairs = weights[:, None] * weights[..., None] * (middles[:, None] - middles[..., None]).abs()
    wanted = pairs.sum((1, 2)) + (weights**2 * fine.edges.diff()).sum(1) / 3
    torch.testing.assert_close(distortion(fine.edges, weights), wanted.mean())

    overlaps = (coarse.edges[:, None, :-1] < fine.edges[:, 1:, None]) & (
        coarse.edges[:, None, 1:] > fine.edges[:, :-1, None]
    )
    bounds = (overlaps * coarse.cdf.diff()[:, None]).sum(2)
    wanted = ((weights - bounds).relu() ** 2 / weights).mean()
    assert wanted > 0
    torch.testing.assert_close(shortfall(fine.edges, fine.cdf, coarse.edges, coarse.cdf), wanted)
