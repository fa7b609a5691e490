"""From cameras to the rays through their pixels' centres."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from splatlab.geometry.camera import Camera


class PixelRays(NamedTuple):
    image_ids: Tensor  # [R] int64
    xy: Tensor  # [R, 2], as in `RayBatch`
    directions: Tensor  # [R, 3] of length 1
    stretch: Tensor  # [R]: the distance along the ray for each unit of the camera's z


class RayGenerator:
    """A pixel id counts through the cameras in order, and through each row by row."""

    def __init__(self, cameras: Sequence[Camera], device: torch.device | str = "cpu") -> None:
        areas = [camera.frame.area for camera in cameras]
        ends = np.cumsum(areas)
        self._common_area = areas[0] if len(set(areas)) == 1 else None
        self._ends = torch.tensor(ends, device=device)
        self._firsts = torch.tensor([0, *ends[:-1]], device=device)
        self._widths = torch.tensor([camera.width for camera in cameras], device=device)
        terms = np.stack([_terms(camera) for camera in cameras], axis=1)
        self._terms = torch.tensor(terms, dtype=torch.float32, device=device)

    def __call__(self, pixel_ids: Tensor) -> PixelRays:
        """Each op works on one contiguous column, which a CPU vectorises, and rounds exactly."""
        if self._common_area is None:
            image_ids = torch.searchsorted(self._ends, pixel_ids, right=True)
        else:  # the search would take as long as all the rest
            image_ids = pixel_ids // self._common_area
        within = (pixel_ids - self._firsts.index_select(0, image_ids)).double()
        widths = self._widths.index_select(0, image_ids).double()
        rows = (within / widths).floor_()
        x, y = (within - rows * widths).float(), rows.float()

        def term(index: int) -> Tensor:
            return self._terms[index].index_select(0, image_ids)

        dx, dy, dz = (
            term(i).mul_(x).add_(term(i + 1).mul_(y)).add_(term(i + 2)) for i in (0, 3, 6)
        )
        stretch = (dx * dx).add_(dy * dy).add_(dz * dz).sqrt_()
        directions = torch.stack([dx.div_(stretch), dy.div_(stretch), dz.div_(stretch)], 1)
        xy = torch.stack([x.div_(term(9)), y.div_(term(10))], 1)
        return PixelRays(image_ids, xy, directions, stretch)


def _terms(camera: Camera) -> np.ndarray:
    """The matrix from (column, row, 1) to a direction of unit z, then the last column and row."""
    fx, fy, cx, cy = camera.fx, camera.fy, camera.cx, camera.cy
    unproject = np.array([[1 / fx, 0, (0.5 - cx) / fx], [0, 1 / fy, (0.5 - cy) / fy], [0, 0, 1]])
    last = [max(side - 1, 1) for side in (camera.width, camera.height)]
    return np.concatenate([(camera.cam_to_world[:3, :3] @ unproject).ravel(), last])
