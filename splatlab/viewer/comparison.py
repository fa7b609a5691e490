"""A photo and its render in one picture."""

import math

import numpy as np

from splatlab.data.coarse import shrunk
from splatlab.data.tiles import grid_boxes
from splatlab.viewer.subject import Photos, Subject

GRID_COLOR = (255, 220, 0)
_PANEL_WIDTH = 320


def compare(subject: Subject, photos: Photos, index: int, grid: int = 1) -> np.ndarray:
    """`[H, W, 3]` uint8: the photo above its render, or to its left if it is tall."""
    camera = photos.cameras[index]
    scale = subject.within_budget(camera).width / camera.width
    camera, pixels = shrunk(camera, photos.pixels(index), scale)
    photo = pixels.rgb.numpy()
    if pixels.alpha is not None:
        alpha = pixels.alpha.numpy()[..., None] / 255
        background = 255 * np.array(subject.renderer.background)
        photo = (alpha * photo + (1 - alpha) * background).round()
    pair = np.stack([photo.astype(np.uint8), subject.renderer(camera).rgb])
    zoom = math.ceil(_PANEL_WIDTH / max(camera.width, camera.height))
    pair = pair.repeat(zoom, 1).repeat(zoom, 2)

    width = math.ceil(pair.shape[2] / _PANEL_WIDTH)
    for box in grid_boxes(camera, grid):
        if x := zoom * box.x0:
            pair[:, :, x : x + width] = GRID_COLOR
        if y := zoom * box.y0:
            pair[:, y : y + width] = GRID_COLOR
    return np.concatenate(pair, 1 if camera.height > camera.width else 0)
