"""A photo and its render, laid out to fill a window."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from splatlab.data.coarse import shrunk
from splatlab.data.tiles import grid_boxes
from splatlab.geometry.camera import Camera
from splatlab.viewer.cameras import is_tall
from splatlab.viewer.subject import Photos, Subject

GRID_COLOR = (255, 220, 0)
_WINDOW_COLOR = (20, 20, 20)
_GAP = 4  # pixels


@dataclass(frozen=True, eq=False)
class Comparison:
    camera: Camera
    photo: np.ndarray  # [H, W, 3] uint8
    render: np.ndarray  # [H, W, 3] uint8

    def filling(self, width: int, height: int, grid: int = 1) -> np.ndarray:
        """`[height, width, 3]` uint8. Side by side, unless the window is much taller than wide."""
        camera, columns = self.camera, 1 if is_tall(width, height) else 2
        heading = max(max(width, height) // 28, 16)
        font = ImageFont.load_default(heading // 2)
        room = width // columns - _GAP, height * columns // 2 - heading
        scale = min(room[0] / camera.width, room[1] / camera.height)
        size = max(round(scale * camera.width), 1), max(round(scale * camera.height), 1)
        left = (width - columns * (size[0] + _GAP) + _GAP) // 2
        # On a phone they keep to the top, clear of the controls.
        top = heading + (height - heading - size[1]) // 2 * (columns == 2)
        second = (left + size[0] + _GAP, top) if columns == 2 else (left, top + size[1] + heading)

        window = Image.new("RGB", (width, height), _WINDOW_COLOR)
        for label, pixels, (x, y) in (
            ("Photo", self.photo, (left, top)),
            ("Render", self.render, second),
        ):
            window.paste(self._with_grid(Image.fromarray(pixels).resize(size), grid), (x, y))
            ImageDraw.Draw(window).text((x + _GAP, y - heading / 2), label, "white", font, "lm")
        return np.asarray(window)

    def _with_grid(self, image: Image.Image, grid: int) -> Image.Image:
        draw, scale = ImageDraw.Draw(image), image.width / self.camera.width
        for box in grid_boxes(self.camera, grid):
            if x := scale * box.x0:
                draw.line((x, 0, x, image.height), GRID_COLOR, 2)
            if y := scale * box.y0:
                draw.line((0, y, image.width, y), GRID_COLOR, 2)
        return image


def compare(subject: Subject, photos: Photos, index: int) -> Comparison:
    camera = photos.cameras[index]
    scale = subject.within_budget(camera).width / camera.width
    camera, pixels = shrunk(camera, photos.pixels(index), scale)
    renderer = subject.renderer
    return Comparison(camera, renderer.comparable_photo(pixels), renderer(camera).rgb)
