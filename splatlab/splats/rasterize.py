"""Rendering under autograd, for code outside the training step."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from splatlab.data.tiles import grid_boxes
from splatlab.errors import require
from splatlab.geometry import sh
from splatlab.geometry.camera import Box, Camera
from splatlab.ops import projection, screen
from splatlab.ops.screen import Channels, Rendering
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.rasterizers import Rasterizer, cuda_rasterizer, torch_rasterizer

_WITH_DEPTH = Channels(depth=True)


class Render(NamedTuple):
    rgb: Tensor  # [H, W, 3] over black, not clamped; add (1 - alpha) × any other background
    alpha: Tensor  # [H, W]
    depth: Tensor  # [H, W], the blended splats' mean along the optical axis; 0 where none is


def rasterize(
    gaussians: Gaussians,
    camera: Camera,
    grid: int = 1,
    *,
    antialiased: bool = False,
    near: float = screen.NEAR_PLANE,
) -> Render:
    """Render on the splats' device, in `grid` × `grid` tiles that change only the memory needed.

    Gradients reach the splats and, if it is a tensor, `camera.cam_to_world`. Splats that are less
    than `near` in front of the camera are left out.
    """
    largest = min(camera.width, camera.height)
    require(1 <= grid <= largest, f"grid must be from 1 to {largest} for this camera, not {grid}.")
    require(0 < near < math.inf, f"near must be above 0, not {near}.")
    scale = screen.NEAR_PLANE / near
    splats = _project(gaussians, camera, antialiased, scale)
    has_kernels = splats.is_cuda and splats.dtype == torch.float32
    rasterizer = cuda_rasterizer if has_kernels else torch_rasterizer
    rgb, alpha, depth = _Blend.apply(splats, rasterizer, grid_boxes(camera, grid))
    return Render(rgb, alpha, depth / (scale * alpha.clamp_min(screen.MIN_ALPHA / 2)))


def _project(gaussians: Gaussians, camera: Camera, antialiased: bool, scale: float) -> Tensor:
    """Screen splats `[M, 12]` of the scene, enlarged by `scale` about the camera."""
    means, dtype = gaussians.means, gaussians.log_scales.dtype
    pose = torch.as_tensor(camera.cam_to_world, device=means.device)
    require(pose.shape == (4, 4), f"cam_to_world must be [4, 4], not {list(pose.shape)}.")
    # Subtract first: the means of a scene far from its origin are float64.
    offsets = (scale * (means - pose[:3, 3].to(means))).to(dtype)
    world_to_cam = torch.block_diag(pose[:3, :3].T.to(dtype), offsets.new_ones(1))
    seen = projection.project(
        offsets,
        gaussians.quats,
        scale * gaussians.log_scales.exp(),
        gaussians.logit_opacities.sigmoid(),
        world_to_cam,
        camera,
        antialiased,
        packed=True,
    )
    coefficients = torch.cat([gaussians.sh_dc[seen.ids], gaussians.sh_rest[seen.ids]], 1)
    rgb = (sh.evaluate(gaussians.sh_degree, offsets[seen.ids], coefficients) + 0.5).clamp_min(0)
    return torch.column_stack(
        [seen.means, seen.conics, seen.opacities, rgb, seen.depths, seen.radii]
    )


class _Blend(torch.autograd.Function):
    """The backward pass blends each tile again, so only one tile's buffers exist at a time."""

    @staticmethod
    def forward(ctx: Any, splats: Tensor, rasterizer: Rasterizer, boxes: list[Box]) -> Any:
        ctx.save_for_backward(splats)
        ctx.rasterizer, ctx.boxes = rasterizer, boxes
        size = (boxes[-1].y1, boxes[-1].x1)
        layers = (splats.new_zeros(*size, 3), splats.new_zeros(size), splats.new_zeros(size))
        if len(splats):
            for box, render in zip(boxes, rasterizer(splats, boxes, _WITH_DEPTH), strict=True):
                for layer, tile in zip(layers, render().rendering, strict=True):
                    assert tile is not None
                    layer[box.slices] = tile
        return layers

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        (splats,), boxes = ctx.saved_tensors, ctx.boxes
        into = torch.zeros_like(splats)
        if len(splats):
            for box, render in zip(boxes, ctx.rasterizer(splats, boxes, _WITH_DEPTH), strict=True):
                render().pullback(Rendering(*(grad[box.slices] for grad in grads)), into)
        return into, None, None
