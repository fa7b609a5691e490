"""The tiled step against an independent untiled computation."""

from functools import cache

import numpy as np
import pytest
import torch

from splatlab.corrections.base import StepEnd
from splatlab.corrections.bilateral_grid import GridConfig, GridCorrection
from splatlab.corrections.poses import PoseConfig, PoseRefiner
from splatlab.data.tiles import make_view
from splatlab.data.tiling import PerTileTiling
from splatlab.losses import DepthLoss, PhotometricLoss
from splatlab.ops.pose_deltas import refined_cam_to_world
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.rasterizers import torch_rasterizer
from splatlab.splats.state import SplatState
from splatlab.splats.step import Request, TiledStep, statistic_scales
from splatlab.splats.stock import StockBackend
from tests.splats import cases, untiled
from tests.splats.cases import assert_near

CPU = torch.device("cpu")
CAMERAS = [cases.random_camera(67, 59, seed=1), cases.random_camera(58, 71, seed=2)]
BACKGROUNDS = [(0.2, 0.7, 0.4), (0.9, 0.1, 0.5)]
GRID_CONFIG = GridConfig(width=4, height=5, levels=3)
DEPTH_WEIGHT, OPACITY_WEIGHT, SCALE_WEIGHT = 0.3, 0.01, 0.02


def start():
    """Splats, grids and poses, all away from their neutral values."""
    generator = torch.Generator().manual_seed(3)
    grids = GridCorrection(2, GRID_CONFIG, CPU, torch.float64, use_cuda=False)
    grids.grids.add_(0.1 * torch.randn(grids.grids.shape, generator=generator))
    bases = torch.tensor(np.stack([camera.cam_to_world for camera in CAMERAS]))
    refiner = PoseRefiner(bases, PoseConfig(), use_cuda=False)
    refiner.deltas.add_(0.02 * torch.randn(refiner.deltas.shape, generator=generator))
    return cases.random_gaussians(120, size=0.15, dtype=torch.float64), grids, refiner, bases


@cache
def untiled_result(full):
    """`full` adds a second photo, alpha, masks, depth, antialiasing and absgrad."""
    gaussians, grids, refiner, bases = start()
    leaves = gaussians.map(lambda value: value.requires_grad_())
    grid_leaves, deltas = (x.clone().requires_grad_() for x in (grids.grids, refiner.deltas))
    views = 2 if full else 1
    loss = OPACITY_WEIGHT * leaves.logit_opacities.sigmoid().mean()
    loss = loss + SCALE_WEIGHT * leaves.log_scales.exp().mean()
    traces = []
    for i, camera in enumerate(CAMERAS[:views]):
        pose = refined_cam_to_world(bases, deltas)[i]
        rgb, alpha, depth, offsets, seen = untiled.render(leaves, camera, pose, antialiased=full)
        rgb, pixels = untiled.slice_grid(grid_leaves[i], rgb), cases.random_pixels(camera, full, i)
        own = untiled.image_loss(rgb, alpha, depth, pixels, BACKGROUNDS[i], DEPTH_WEIGHT)
        loss = loss + (own + 10 * untiled.total_variation(grid_leaves[i])) / views
        traces.append((camera, offsets, seen))
    loss.backward()

    stats = torch.zeros(gaussians.rows, 2, dtype=torch.float64)
    for camera, offsets, seen in traces:
        gradient = (offsets.grad.abs() if full else offsets.grad).sum((1, 2)) * views
        stats[:, 0] += (gradient * torch.tensor([camera.width, camera.height]) / 2).norm(dim=1)
        stats[:, 1] += seen
    grads = {name: leaf.grad for name, leaf in leaves._asdict().items()}
    return grads | {"loss": loss, "stats": stats, "grids": grid_leaves.grad, "poses": deltas.grad}


@pytest.mark.parametrize("grid", [1, 2, 3, 5])
@pytest.mark.parametrize(("full", "packed"), [(False, True), (True, True), (True, False)])
def test_exact_tiles_add_up_to_the_untiled_step(grid, full, packed):
    gaussians, grids, refiner, _ = start()
    ids = [0, 1] if full else [0]
    views = [make_view(i, CAMERAS[i], cases.random_pixels(CAMERAS[i], full, i), grid) for i in ids]
    losses = [PhotometricLoss(0.2), DepthLoss(DEPTH_WEIGHT)] if full else [PhotometricLoss(0.2)]
    backend = StockBackend(antialiased=full, packed=packed)
    step = TiledStep(backend, torch_rasterizer, losses, [grids])
    state = SplatState(gaussians, CPU)

    grids.begin(ids)
    backgrounds = BACKGROUNDS[: len(ids)]
    result = step.differentiate(
        state.params,
        views,
        refiner.poses(ids),
        backgrounds,
        3,
        Request(absgrad=full, pose_gradient=True),
    )
    update = cases.make_update(
        gaussians.means,
        opacity_regularizer=OPACITY_WEIGHT,
        scale_regularizer=SCALE_WEIGHT,
        stat_scales=statistic_scales(views),
        absgrad=full,
        regularizers=result.losses[-1:],
    )
    pose_grads = result.projection.update(state, update)

    # After its first step, Adam's first moment is a tenth of the gradient.
    found = {name: moment / (1 - 0.9) for name, moment in state.exp_avg._asdict().items()}
    found |= {"stats": state.stats, "grids": grids.gradient()}
    found["poses"] = refiner.gradient(ids, pose_grads)
    grids.update(StepEnd(0, 0.0, result.skip, penalties=result.losses[-1:]))
    found["loss"] = result.losses.sum()
    for name, expected in untiled_result(full).items():
        assert_near(found[name], expected, 1e-9, name)


def run_step(state, views, background=(0.0, 0.0, 0.0), losses=None, backend=None):
    step = TiledStep(backend or StockBackend(), torch_rasterizer, losses or [PhotometricLoss(0.2)])
    poses = cases.poses_of([view.camera for view in views], state.params.means)
    result = step.differentiate(state.params, views, poses, [background] * len(views), 3)
    noise = torch.full_like(state.params.means, 1e-3)
    changes = {"skip": result.skip, "stat_scales": statistic_scales(views), "noise": noise}
    result.projection.update(state, cases.make_update(state.params.means, **changes))
    return result


def test_per_tile_statistics_are_in_whole_photo_units():
    camera = cases.random_camera(120, 120)
    gaussians, pixels = cases.random_gaussians(200, size=0.01), cases.random_pixels(camera)
    l1 = [PhotometricLoss(0.0)]
    whole, tile = SplatState(gaussians, CPU), SplatState(gaussians, CPU)
    run_step(whole, [make_view(0, camera, pixels, 1)], losses=l1)
    run_step(tile, [PerTileTiling().view(0, camera, pixels, 3, 4)], losses=l1)

    centers = torch.tensor(camera.project(gaussians.means.numpy()))
    well_inside = ((centers - 60).abs() < 14).all(1)
    assert_near(tile.stats[well_inside], whole.stats[well_inside], 1e-5)
    assert_near(tile.stats[well_inside, 0], whole.stats[well_inside, 0], 1e-3)


def test_a_view_that_sees_no_splat_trains_on():
    gaussians = cases.random_gaussians(20)
    gaussians.means[:, 2] -= 50
    state, camera = SplatState(gaussians, CPU), CAMERAS[0]
    result = run_step(state, [make_view(0, camera, cases.random_pixels(camera), 2)])
    assert result.skip == 0
    assert result.losses[0] == pytest.approx(0.8 * 0.5, abs=0.01)
    assert not state.stats.any()
    assert torch.equal(state.params.sh_dc, gaussians.sh_dc)


def test_a_non_finite_loss_changes_nothing():
    state, camera = SplatState(cases.random_gaussians(50), CPU), CAMERAS[0]
    views = [make_view(0, camera, cases.random_pixels(camera), 2)]
    run_step(state, views)
    before = state.state_dict()
    assert run_step(state, views, background=(float("nan"), 0.0, 0.0)).skip == 1
    for name, value in state.state_dict().items():
        assert torch.equal(value, before[name]), name


def test_masked_pixels_have_no_say():
    camera, gaussians = CAMERAS[0], cases.random_gaussians(80)
    pixels = cases.random_pixels(camera, extras=True)
    painted = pixels._replace(rgb=pixels.rgb.where(pixels.mask[..., None], 255))
    states = [SplatState(gaussians, CPU) for _ in range(2)]
    for state, photo in zip(states, (pixels, painted), strict=True):
        run_step(state, [make_view(0, camera, photo, 2)])
    assert all(map(torch.equal, states[0].exp_avg, states[1].exp_avg))


def test_a_loss_on_the_parameters_reaches_them():
    def pull(gaussians: Gaussians):
        return 1e3 * gaussians.sh_rest.sum()

    gaussians, camera = cases.random_gaussians(30), CAMERAS[0]
    state, backend = SplatState(gaussians, CPU), StockBackend(parameter_losses=[pull])
    run_step(state, [make_view(0, camera, cases.random_pixels(camera), 1)], backend=backend)
    assert_near(state.params.sh_rest, gaussians.sh_rest - cases.RATES[-1], 1e-6)
