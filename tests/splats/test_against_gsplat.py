"""Our renderers and tiled gradients against `gsplat.rasterization` on the whole frame."""

import pytest
import torch

from splatlab.data.tiles import make_view
from splatlab.losses import PhotometricLoss
from splatlab.ops.screen import Channels
from splatlab.ops.view_directions import PoseGradient
from splatlab.splats import rasterizers
from splatlab.splats.fused import FusedBackend
from splatlab.splats.gsplat_build import load_gsplat
from splatlab.splats.state import SplatState
from splatlab.splats.step import Request, TiledStep, statistic_scales
from splatlab.splats.stock import StockBackend
from tests.splats import cases, untiled
from tests.splats.cases import assert_near

pytestmark = pytest.mark.gpu
CAMERA = cases.random_camera(203, 149)
COUNT = 3000


def gsplat_frame(gaussians, antialiased):
    load_gsplat()
    from gsplat import rasterization

    c, g = CAMERA, gaussians
    pose = cases.poses_of([c], g.means).world_to_cam.requires_grad_()
    image, alpha, meta = rasterization(
        *(g.means, g.quats, g.log_scales.exp(), g.logit_opacities.sigmoid()),
        torch.cat([g.sh_dc, g.sh_rest], 1),
        pose,
        g.means.new_tensor([[[c.fx, 0, c.cx], [0, c.fy, c.cy], [0, 0, 1]]]),
        *(c.width, c.height),
        sh_degree=3,
        packed=True,
        absgrad=True,
        render_mode="RGB+D",
        rasterize_mode="antialiased" if antialiased else "classic",
    )
    return image[0, ..., :3], alpha[0, ..., 0], image[0, ..., 3], pose, meta


@pytest.mark.parametrize("antialiased", [False, True])
def test_the_torch_renderer_draws_what_gsplat_draws(antialiased):
    gaussians = cases.random_gaussians(COUNT, size=0.03)
    poses = cases.poses_of([CAMERA], gaussians.means)
    splats = StockBackend(antialiased).screen_splats(gaussians, CAMERA, poses, 3)
    (render,) = rasterizers.torch_rasterizer(splats, [CAMERA.frame], Channels(depth=True))
    expected = gsplat_frame(gaussians.map(torch.Tensor.cuda), antialiased)[:3]
    for layer, wanted in zip(render().rendering, expected, strict=True):
        assert_near(layer, wanted, 1e-4)


VARIANTS = {
    "stock": (StockBackend, {}, "gsplat_rasterizer", False),
    "unpacked": (StockBackend, {"packed": False}, "gsplat_rasterizer", False),
    "torch blending": (
        StockBackend,
        {"pose_variant": PoseGradient.indexed},
        "torch_rasterizer",
        False,
    ),
    "our ops": (
        StockBackend,
        {"pose_variant": PoseGradient.cuda},
        "binned_gsplat_rasterizer",
        True,
    ),
    "fused": (FusedBackend, {}, "binned_gsplat_rasterizer", True),
    "fused, our blending": (FusedBackend, {}, "cuda_rasterizer", True),
}


@pytest.mark.parametrize(("grid", "antialiased"), [(1, False), (3, True)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_tiled_gradients_equal_gsplats_untiled_ones(variant, grid, antialiased):
    gaussians = cases.random_gaussians(COUNT, size=0.03, device="cuda")
    pixels, background = cases.random_pixels(CAMERA, True)._replace(depth=None), (0.2, 0.7, 0.4)
    state = SplatState(gaussians, gaussians.means.device)

    leaves = gaussians.map(lambda value: value.requires_grad_())
    *layers, pose, meta = gsplat_frame(leaves, antialiased)
    loss = untiled.image_loss(*(x.cpu().double() for x in layers), pixels, background, 0)
    loss.backward()

    backend, options, rasterizer, cuda_loss = VARIANTS[variant]
    parts = (backend(antialiased, **options), getattr(rasterizers, rasterizer))
    step = TiledStep(*parts, [PhotometricLoss(0.2, cuda_loss)])
    views = [make_view(0, CAMERA, pixels, grid).pin_memory()]
    poses = cases.poses_of([CAMERA], state.params.means)
    result = step.differentiate(
        state.params, views, poses, [background], 3, Request(absgrad=True, pose_gradient=True)
    )
    update = cases.make_update(poses.centers, stat_scales=statistic_scales(views), absgrad=True)
    pose_grads = result.projection.update(state, update)

    assert_near(result.losses.sum(), loss, 1e-5)
    for name, moment, leaf in zip(leaves._fields, state.exp_avg, leaves, strict=True):
        assert_near(moment * 10, leaf.grad, 2e-3, name)
    half_size = pose.new_tensor([CAMERA.width, CAMERA.height]) / 2
    norms = (meta["means2d"].absgrad * half_size).norm(dim=1)
    assert_near(state.stats[meta["gaussian_ids"], 0], norms, 2e-3, "absgrad")

    # gsplat finds the camera's position by inverting the matrix.
    leaf = pose.detach().requires_grad_()
    (through_center,) = torch.autograd.grad(leaf.inverse()[:, :3, 3], leaf, pose_grads.centers)
    assert_near((pose_grads.world_to_cam + through_center)[:, :3], pose.grad[:, :3], 2e-3, "pose")
