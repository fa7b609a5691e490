"""gsplat's CUDA ops, behind the signatures of their torch references."""

from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from splatlab.geometry.camera import Box, Camera
from splatlab.ops import screen
from splatlab.ops.binning import BIN, bin_counts
from splatlab.ops.projection import Footprints
from splatlab.ops.screen import Rendering
from splatlab.splats.gsplat_build import load_gsplat


@lru_cache(maxsize=4096)  # an upload each step would wait for the GPU
def _intrinsics(fx: float, fy: float, cx: float, cy: float, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        matrix = [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]
        return torch.tensor([matrix], dtype=torch.float32, device=device)


def project(
    means: Tensor,
    quats: Tensor,
    scales: Tensor,
    opacities: Tensor,
    world_to_cam: Tensor,
    camera: Camera,
    antialiased: bool,
    packed: bool,
) -> Footprints:
    """See `splatlab.ops.projection.project`."""
    load_gsplat()
    from gsplat import fully_fused_projection

    *indices, radii, centers, depths, conics, compensations = fully_fused_projection(
        means,
        None,
        quats,
        scales,
        world_to_cam[None],
        _intrinsics(camera.fx, camera.fy, camera.cx, camera.cy, means.device),
        camera.width,
        camera.height,
        eps2d=screen.DILATION,
        near_plane=screen.NEAR_PLANE,
        packed=packed,
        calc_compensations=antialiased,
        opacities=opacities.detach(),
    )
    ids = indices[-1] if packed else None
    if ids is not None:
        opacities = opacities.index_select(0, ids)
    if antialiased:
        opacities = opacities * compensations.view(-1)
    centers, conics, radii = centers.view(-1, 2), conics.view(-1, 3), radii.view(-1, 2)
    return Footprints(ids, centers, conics, opacities, depths.view(-1), radii.float())


def spherical_harmonics(degree: int, directions: Tensor, coefficients: Tensor) -> Tensor:
    """See `splatlab.geometry.sh.evaluate`."""
    import gsplat

    return gsplat.spherical_harmonics(degree, directions, coefficients)


class PackedTile(NamedTuple):
    """The splats that touch a tile, as gsplat's blending takes them."""

    means: Tensor  # [K, 2], from the tile's corner
    conics: Tensor  # [K, 3]
    colors: Tensor  # [K, 3], or [K, 4] with depth
    opacities: Tensor  # [K]
    bin_starts: Tensor  # [1, rows, columns] int32, into `order`
    order: Tensor  # [overlaps] int32: for each bin, its splats from front to back


def pack(splats: Tensor, box: Box, with_depth: bool) -> PackedTile:
    """Bin screen splats `[K, 12]` over `box` with gsplat's own sort."""
    import gsplat

    means = torch.stack([splats[:, 0] - box.x0, splats[:, 1] - box.y0], 1)
    columns, rows = bin_counts(box)
    images = splats.new_zeros(len(splats), dtype=torch.int64)
    _, keys, order = gsplat.isect_tiles(
        means,
        splats[:, screen.RADII].int(),
        splats[:, screen.DEPTH],
        BIN,
        columns,
        rows,
        packed=True,
        n_images=1,
        image_ids=images,
        gaussian_ids=images,  # required, but never read
    )
    colors = splats[:, screen.RGB_DEPTH if with_depth else screen.RGB]
    fields = (splats[:, screen.CONIC], colors, splats[:, screen.OPACITY])
    conics, colors, opacities = (field.contiguous() for field in fields)
    starts = gsplat.isect_offset_encode(keys, 1, columns, rows)
    return PackedTile(means, conics, colors, opacities, starts, order)


class PackedGrads(NamedTuple):
    abs_means: Tensor | None
    means: Tensor
    conics: Tensor
    colors: Tensor
    opacities: Tensor


class PackedBlend:
    """gsplat's `rasterize_to_pixels`, called below its autograd wrapper to spare the host."""

    def __init__(self, tile: PackedTile, box: Box) -> None:
        self._inputs = (*tile[:4], None, None, box.width, box.height, BIN, *tile[4:])
        image, self._alpha, self._last = load_gsplat().rasterize_to_pixels_3dgs_fwd(*self._inputs)
        self._with_depth = image.shape[-1] == 4
        rgb, depth = image[0], None
        if self._with_depth:
            rgb, depth = rgb[..., :3].contiguous(), rgb[..., 3]
        self.rendering = Rendering(rgb, self._alpha.view(box.height, box.width), depth)

    def differentiate(self, grad: Rendering, absgrad: bool) -> PackedGrads:
        d_image = grad.rgb
        if self._with_depth:
            d_depth = torch.zeros_like(grad.alpha) if grad.depth is None else grad.depth
            d_image = torch.cat([d_image, d_depth[..., None]], -1)
        grads = load_gsplat().rasterize_to_pixels_3dgs_bwd(
            *self._inputs,
            self._alpha,
            self._last,
            d_image.contiguous()[None],
            grad.alpha.contiguous().view_as(self._alpha),
            absgrad,
        )
        return PackedGrads(*grads)

    def weigh(self, maps: Tensor) -> Tensor:
        """Each splat's weight times `maps [H, W, C]`, summed to `[K, C]`: a colour's gradient."""
        count = maps.shape[2]
        grad = Rendering(F.pad(maps, (0, 3 - count)), torch.zeros_like(self.rendering.alpha))
        return self.differentiate(grad, absgrad=False).colors[:, :count]
