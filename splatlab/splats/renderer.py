"""Rendering a frame of any size: a tile at a time on the device, stitched on the CPU."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from splatlab.data.pixels import Pixels
from splatlab.geometry.bearings import Bearings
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

log = logging.getLogger(__name__)

_PIXEL_BYTES = 96
_STREAMED_ROWS = 1 << 20  # at once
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
    stream_to: torch.device | None = None  # projects splats that stay on the CPU, a part at a time

    @classmethod
    def on(
        cls,
        device: torch.device,
        gaussians: Gaussians,
        antialiased: bool = False,
        kernel_config: KernelConfig | None = None,
        background: Color = (0.0, 0.0, 0.0),
    ) -> Self:
        """Only the parameters go to `device`, and only if they leave half of its free memory.

        By default a GPU needs no build of gsplat.
        """
        kernel_config = replace(kernel_config or KernelConfig(), prefer_cuda_raster=True)
        kernels = kernel_config.resolve(device.type == "cuda")
        if kernels.raster is Raster.gsplat:
            load_gsplat()
        streams = not fits(gaussians, device, copies=2)
        if streams:
            log.info("The splats are too many for the GPU, so each frame uploads them anew.")
        return cls(
            gaussians.map(lambda value: (value if streams else value.to(device)).contiguous()),
            FusedBackend(antialiased) if kernels.step is Step.fused else StockBackend(antialiased),
            RASTERIZERS[kernels.binning, kernels.raster],
            background,
            stream_to=device if streams else None,
        )

    @property
    def device(self) -> torch.device:
        return self.stream_to or self.gaussians.means.device

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def count(self) -> int:
        return self.gaussians.rows

    @torch.no_grad()
    def __call__(self, camera: Camera, with_depth: bool = False) -> Frame:
        frame = Frame.blank(camera, with_depth)
        splats = self.project(camera, self.gaussians.sh_degree)
        for box, touching in self.tiles(splats, camera.frame):
            if len(touching):
                (render,) = self.rasterizer(touching, [box], Channels(depth=with_depth))
                frame.paste(box, render().rendering, self.background)
            else:
                frame.rgb[box.slices] = np.round(255 * np.array(self.background))
        return frame

    def prepare(
        self, camera: Camera, boxes: Sequence[Box], sh_degree: int
    ) -> Callable[[], Iterator[Rendering]]:
        """Project. Each call of the result then renders the boxes, one at a time."""
        splats = self.project(camera, sh_degree)
        return lambda: (render().rendering for render in self.rasterizer(splats, boxes, Channels()))

    def overview(self, bearings: Bearings, limit: int) -> Gaussians:
        """Splats among which are the `limit` that cover the most."""
        return self.gaussians

    @torch.no_grad()
    def blend_sums(self, camera: Camera, values: Tensor) -> Tensor:
        """For each splat, the sum `[N, 3]` of `values [H, W, 3]` times its blending weights."""
        splats, rows = self.project_rows(camera, self.gaussians.sh_degree)
        sums = splats.new_zeros(len(splats), 3)
        for box, touching in self.tiles(splats, camera.frame):
            if len(touching):
                # The sums are the gradient of the splats' colours, with `values` as the image's.
                (render,) = self.rasterizer(touching, [box], Channels())
                rgb, grads = values[box.slices].to(splats).contiguous(), torch.zeros_like(touching)
                render().pullback(Rendering(rgb, torch.zeros_like(rgb[..., 0])), grads)
                sums.index_add_(0, screen.touching(splats, box), grads[:, screen.RGB])
        if rows is None:
            return sums
        return self.gaussians.means.new_zeros(self.count, 3).index_copy_(0, rows, sums.cpu())

    def within(self, camera: Camera, gpu_side: int, cpu_side: int) -> Camera:
        """The same view, with no side longer than the limit for this device."""
        side = gpu_side if self.on_gpu else cpu_side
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

    @torch.no_grad()
    def project(self, camera: Camera, sh_degree: int) -> Tensor:
        """Screen splats `[M, 12]`."""
        if self.stream_to:
            return self.project_rows(camera, sh_degree)[0]
        return _project(self.backend, self.gaussians, camera, sh_degree)

    @torch.no_grad()
    def project_rows(self, camera: Camera, sh_degree: int) -> tuple[Tensor, Tensor | None]:
        """Screen splats `[M, 12]`, and the splats `[M]` that they show. None means all."""
        backend = self.backend
        if isinstance(backend, StockBackend):
            backend = replace(backend, packed=False)  # a row for every splat
        if not self.stream_to:
            return _project(backend, self.gaussians, camera, sh_degree), None
        splats, rows = [], []
        for part, start in zip(self._parts(), itertools.count(0, _STREAMED_ROWS)):
            projected = _project(backend, part, camera, sh_degree)
            visible = screen.touching(projected, camera.frame)
            splats.append(projected.index_select(0, visible))
            rows.append(visible.cpu() + start)
        return torch.cat(splats), torch.cat(rows)

    def _parts(self) -> Iterator[Gaussians]:
        for part in zip(*(values.split(_STREAMED_ROWS) for values in self.gaussians), strict=True):
            yield Gaussians(*(values.to(self.device) for values in part))

    def _bytes(self, splats: Tensor, box: Box) -> float:
        """An upper bound, from the bins that each splat's bounding box covers."""
        in_torch = self.rasterizer is torch_rasterizer
        side, overlap_bytes = (blend.BIN, 800) if in_torch else (binning.BIN, 40)
        corner, far_corner = splats.new_tensor(box).split(2)
        low = (splats[:, screen.MEAN] - splats[:, screen.RADII]).maximum(corner)
        high = (splats[:, screen.MEAN] + splats[:, screen.RADII]).minimum(far_corner)
        columns, rows = (((high - corner) / side).ceil() - ((low - corner) / side).floor()).T
        return float((columns * rows).sum()) * overlap_bytes + box.area * _PIXEL_BYTES


def fits(gaussians: Gaussians, device: torch.device, copies: int, row_bytes: int = 0) -> bool:
    """Whether `device` holds the splats, or has room for `copies` and `row_bytes` more for each."""
    if device.type != "cuda" or gaussians.means.is_cuda:
        return True
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = torch.cuda.mem_get_info(device)[0] + cached
    return copies * sum(values.nbytes for values in gaussians) + row_bytes * gaussians.rows <= free


def _project(backend: Backend, gaussians: Gaussians, camera: Camera, sh_degree: int) -> Tensor:
    poses = Poses.from_cam_to_world(camera.cam_to_world[None], like=gaussians.means)
    return backend.screen_splats(gaussians, camera, poses, sh_degree)


def _halves(box: Box) -> tuple[Box, Box]:
    if box.width >= box.height:
        middle = box.x0 + box.width // 2
        return box._replace(x1=middle), box._replace(x0=middle)
    middle = box.y0 + box.height // 2
    return box._replace(y1=middle), box._replace(y0=middle)
