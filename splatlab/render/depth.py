"""Depth as colour, on one scale for all frames."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from matplotlib import colormaps

from splatlab.errors import require
from splatlab.geometry.camera import Camera
from splatlab.render.subject import Renderer

_PROBES, _PROBE_SIDE = 12, 128
_ROWS_AT_ONCE = 256


class DepthScale(NamedTuple):
    near: float
    far: float

    @classmethod
    def spanning(cls, render: Renderer, cameras: Sequence[Camera]) -> Self:
        """From small renders along the whole path, without the extreme 2% at each end."""
        depths = []
        for index in np.unique(np.linspace(0, len(cameras) - 1, _PROBES).astype(int)):
            camera = cameras[index]
            small = camera.resized(min(camera.width, _PROBE_SIDE), min(camera.height, _PROBE_SIDE))
            depth = render(small, True).depth
            assert depth is not None
            depths.append(depth[depth > 0])
        seen = np.concatenate(depths)
        require(len(seen) > 0, "These cameras see nothing solid, so there is no depth to show.")
        near, far = np.quantile(seen, [0.02, 0.98]).tolist()
        return cls(near, max(far, 1.001 * near))

    def colored(self, depth: np.ndarray) -> np.ndarray:
        """`[H, W, 3]` uint8: red near and blue far, even in the logarithm, and black for 0."""
        colors = colormaps["turbo_r"](np.linspace(0, 0.94, 256), bytes=True)[:, :3]
        image = np.empty((*depth.shape, 3), np.uint8)
        span = np.log(self.far / self.near)
        for start in range(0, len(depth), _ROWS_AT_ONCE):
            rows = depth[start : start + _ROWS_AT_ONCE]
            share = np.log(rows.clip(self.near, self.far) / self.near) / span
            shades = colors[(255 * share).round().astype(np.uint8)]
            image[start : start + _ROWS_AT_ONCE] = shades * (rows > 0)[..., None]
        return image
