"""Fitting a run into GPU memory: the grid that its tiles need, and the splats it can hold.

These are estimates. Where they fall short, the step is redone on a finer grid.
"""

import math
from dataclasses import dataclass

from splatlab.data.tiles import HALO, largest_grid
from splatlab.geometry.camera import Camera
from splatlab.models.splat.model import SplatModel
from splatlab.ops.screen import ROW_BYTES
from splatlab.ops.variants import Op, Raster, Step

_USABLE = 0.9  # the rest goes to the allocator's fragments
_LEAST_TILE_BYTES = 64 * 2**20
_MESSAGE_BYTES = 160  # for each own splat: those sent, received and answered, on the busiest rank


@dataclass(frozen=True)
class MemoryPlan:
    budget: int  # bytes, as all below
    stored_per_splat: int
    working_per_splat: int
    per_pixel: int

    @classmethod
    def estimate(cls, model: SplatModel, batch_size: int, budget: int) -> "MemoryPlan":
        kernels = model.kernels
        views = batch_size * max(map(len, model.scene.train_ids_by_shot))
        working = ROW_BYTES * views + 12  # if they see every splat
        if kernels.step is Step.stock:
            working = 500 + 700 * views
        if model.ranks.size > 1:
            working += _MESSAGE_BYTES * views
        per_pixel = 120 if kernels.loss is Op.cuda else 500
        per_pixel += 0 if kernels.binning is Raster.cuda else 100
        if model.response:
            per_pixel += 24 if kernels.response is Op.cuda else 150
        if model.grids:
            per_pixel += 24 if kernels.bilagrid is Op.cuda else 400
        if model.strategy.max_gaussians is None:  # growing holds the widest buffer twice
            working = max(working, *model.state.buffer_row_bytes())
        return cls(int(_USABLE * budget), model.state.row_bytes, working, per_pixel)

    @property
    def max_splats(self) -> int:
        room = max(self.budget - _LEAST_TILE_BYTES, 0)
        return room // (self.stored_per_splat + self.working_per_splat)

    def grid_for(self, camera: Camera, splats: int) -> int:
        """The smallest grid whose tiles fit beside that many splats."""
        room = self.budget - splats * (self.stored_per_splat + self.working_per_splat)
        pixels = max(room, _LEAST_TILE_BYTES) / self.per_pixel
        grid = 1
        while grid < largest_grid(camera) and _tile_pixels(camera, grid) > pixels:
            grid += 1
        return grid


def _tile_pixels(camera: Camera, grid: int) -> int:
    sides = (camera.width, camera.height)
    return math.prod(min(math.ceil(side / grid) + 2 * HALO, side) for side in sides)
