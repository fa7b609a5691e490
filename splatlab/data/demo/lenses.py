"""The lenses that the demo can be photographed through."""

import math
from enum import Enum

import torch
from torch import Tensor

from splatlab.data.lens import Lens
from splatlab.geometry.camera import Camera


class DemoLens(Enum):
    pinhole = "pinhole"
    fisheye = "fisheye"  # equidistant, and 180° across
    panorama = "panorama"


def lens_like(camera: Camera, kind: DemoLens) -> Lens:
    """With the resolution that `camera` has at its centre."""
    side = round(math.pi * camera.fx)
    if kind is DemoLens.panorama:
        return Lens.panorama(2 * side, side)
    if kind is DemoLens.fisheye:
        return Lens("OPENCV_FISHEYE", side, side, camera.fx, camera.fy, side / 2, side / 2)
    return Lens("PINHOLE", camera.width, camera.height, camera.fx, camera.fy, camera.cx, camera.cy)


def directions(lens: Lens, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """x, y and z `[N]`, in the camera's frame, of the rays through `pixels [2, N]`."""
    u, v = (pixels[0] - lens.cx) / lens.fx, (pixels[1] - lens.cy) / lens.fy
    if lens.is_panorama:
        return v.cos() * u.sin(), v.sin(), v.cos() * u.cos()
    if lens.is_fisheye:
        angle = torch.hypot(u, v)
        shrink = torch.sinc(angle / math.pi)
        return u * shrink, v * shrink, angle.cos()
    return u, v, torch.ones_like(u)
