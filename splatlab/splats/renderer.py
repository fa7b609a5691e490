"""Rendering a frame of any size: a tile at a time on the device, stitched on the CPU."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from splatlab.data.pixels import Pixels
from splatlab.geometry.camera import Box, Camera, Poses
from splatlab.ops import binning, blend, screen
from splatlab.ops.photometric import Color
from splatlab.ops.screen import Channels, Rendering
from splatlab.ops.variants import KernelConfig, Raster, Step
from splatlab.splats.backend import Backend
from splatlab.splats.fused import FusedBackend
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.gsplat_build import load_gsplat
from splatlab.splats.rasterizers import RASTERIZERS, Rasterizer, torch_rasterizer
from splatlab.splats.stock import StockBackend

_PIXEL_BYTES = 96
_LEAST_ALPHA_FOR_DEPTH = 0.5


class Frame(NamedTuple):
    rgb: np.ndarray  # [H, W, 3] uint8
    depth: np.ndarray | None  # [H, W] float32 along the optical axis; 0 where nothing is

    @classmethod
    def blank(cls, camera: Camera, with_depth: bool) -> "Frame":
        size = (camera.height, camera.width)
        return cls(np.zeros((*size, 3), np.uint8), np.zeros(size, "f4") if with_depth else None)

    def paste(self, box: Box, tile: Rendering, background: Color) -> None:
        rgb = tile.rgb + (1 - tile.alpha[..., None]) * tile.rgb.new_tensor(background)
        self.rgb[box.slices] = rgb.clamp_(0, 1).mul_(255).round_().byte().cpu().numpy()
        if self.depth is not None and tile.depth is not None:
            depth = torch.where(tile.alpha >= _LEAST_ALPHA_FOR_DEPTH, tile.depth / tile.alpha, 0)
            self.depth[box.slices] = depth.cpu().numpy()


@dataclass(frozen=True)
class SplatRenderer:
    """Cameras and depths are in the splats' own coordinates."""

    gaussians: Gaussians
    backend: Backend
    rasterizer: Rasterizer
    background: Color = (0.0, 0.0, 0.0)
    tile_bytes: int = 256 * 2**20  # what one tile may need; also keeps overlaps far below 2³¹

    @classmethod
    def on(
        cls,
        device: torch.device,
        gaussians: Gaussians,
        antialiased: bool = False,
        kernel_config: KernelConfig | None = None,
        background: Color = (0.0, 0.0, 0.0),
    ) -> Self:
        """Only the parameters go to `device`. By default a GPU needs no build of gsplat."""
        kernel_config = replace(kernel_config or KernelConfig(), prefer_cuda_raster=True)
        kernels = kernel_config.resolve(device.type == "cuda")
        if kernels.raster is Raster.gsplat:
            load_gsplat()
        return cls(
            gaussians.map(lambda value: value.to(device).contiguous()),
            FusedBackend(antialiased) if kernels.step is Step.fused else StockBackend(antialiased),
            RASTERIZERS[kernels.binning, kernels.raster],
            background,
        )

    @torch.no_grad()
    def __call__(self, camera: Camera, with_depth: bool = False) -> Frame:
        frame, splats = Frame.blank(camera, with_depth), self._project(self.backend, camera)
        for box, touching in self.tiles(splats, camera.frame):
            if len(touching):
                (render,) = self.rasterizer(touching, [box], Channels(depth=with_depth))
                frame.paste(box, render().rendering, self.background)
            else:
                frame.rgb[box.slices] = np.round(255 * np.array(self.background))
        return frame

    @torch.no_grad()
    def blend_sums(self, camera: Camera, values: Tensor) -> Tensor:
        """For each splat, the sum `[N, 3]` of `values [H, W, 3]` times its blending weights."""
        backend = self.backend
        if isinstance(backend, StockBackend):
            backend = replace(backend, packed=False)  # a row for every splat
        splats = self._project(backend, camera)
        sums = splats.new_zeros(len(splats), 3)
        for box, touching in self.tiles(splats, camera.frame):
            if len(touching):
                # The sums are the gradient of the splats' colours, with `values` as the image's.
                (render,) = self.rasterizer(touching, [box], Channels())
                rgb, grads = values[box.slices].to(splats).contiguous(), torch.zeros_like(touching)
                render().pullback(Rendering(rgb, torch.zeros_like(rgb[..., 0])), grads)
                sums.index_add_(0, screen.touching(splats, box), grads[:, screen.RGB])
        return sums

    def within(self, camera: Camera, gpu_side: int, cpu_side: int) -> Camera:
        """The same view, with no side longer than the limit for this device."""
        side = gpu_side if self.gaussians.means.is_cuda else cpu_side
        scale = min(side / max(camera.width, camera.height), 1)
        return camera.resized(*(max(round(scale * n), 1) for n in (camera.width, camera.height)))

    def comparable_photo(self, pixels: Pixels) -> np.ndarray:
        """`[H, W, 3]` uint8, with this background where the photo is transparent."""
        if pixels.alpha is None:
            return pixels.rgb.numpy()
        alpha, background = pixels.alpha.numpy()[..., None] / 255, 255 * np.array(self.background)
        return (alpha * pixels.rgb.numpy() + (1 - alpha) * background).round().astype(np.uint8)

    def tiles(self, splats: Tensor, box: Box) -> Iterator[tuple[Box, Tensor]]:
        """Halve `box` until each part fits. Yields the parts, each with its screen splats."""
        splats = splats.index_select(0, screen.touching(splats, box))
        if max(box.width, box.height) <= binning.BIN or self._bytes(splats, box) <= self.tile_bytes:
            yield box, splats
        else:
            for half in _halves(box):
                yield from self.tiles(splats, half)

    def _project(self, backend: Backend, camera: Camera) -> Tensor:
        poses = Poses.from_cam_to_world(camera.cam_to_world[None], like=self.gaussians.means)
        return backend.screen_splats(self.gaussians, camera, poses, self.gaussians.sh_degree)

    def _bytes(self, splats: Tensor, box: Box) -> float:
        """An upper bound, from the bins that each splat's bounding box covers."""
        in_torch = self.rasterizer is torch_rasterizer
        side, overlap_bytes = (blend.BIN, 800) if in_torch else (binning.BIN, 40)
        corner, far_corner = splats.new_tensor(box).split(2)
        low = (splats[:, screen.MEAN] - splats[:, screen.RADII]).maximum(corner)
        high = (splats[:, screen.MEAN] + splats[:, screen.RADII]).minimum(far_corner)
        columns, rows = (((high - corner) / side).ceil() - ((low - corner) / side).floor()).T
        return float((columns * rows).sum()) * overlap_bytes + box.area * _PIXEL_BYTES


def _halves(box: Box) -> tuple[Box, Box]:
    if box.width >= box.height:
        middle = box.x0 + box.width // 2
        return box._replace(x1=middle), box._replace(x0=middle)
    middle = box.y0 + box.height // 2
    return box._replace(y1=middle), box._replace(y0=middle)
