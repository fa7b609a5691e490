"""One tab's cameras: their outlines, going to one, and comparing its photo with the render."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from splatlab.errors import SplatlabError
from splatlab.viewer import cameras
from splatlab.viewer.comparison import GRID_COLOR, compare
from splatlab.viewer.subject import Photos, Subject
from splatlab.viewer.widgets import Drawn, Text, set_value

if TYPE_CHECKING:
    from viser import ClientHandle, SceneClickEvent

TRAINING_COLOR, HELD_OUT_COLOR = (10, 70, 255), (255, 10, 120)
_FRUSTUM_DEPTH = 0.03  # of the overview's distance


class PhotoPanel:
    def __init__(self, client: "ClientHandle", count: int, wake: Callable[[Any], None]) -> None:
        self._client, self._drawn, self._wake = client, Drawn(), wake
        self._click: SceneClickEvent | None = None
        gui = client.gui
        self._cameras = gui.add_checkbox("Cameras", True)
        self._grid = gui.add_checkbox("Tile grid", False, hint="on the chosen photo")
        # A slider, since a list of thousands of names would stall the page.
        self._number = gui.add_slider("Photo", 0, count, 1, 0, marks=(), hint="0 is none")
        self._search = gui.add_text("Find", "", hint="part of a photo's name")
        self._caption = Text(gui)
        self._comparison = gui.add_image(
            np.zeros((1, 1, 3), np.uint8), format="jpeg", jpeg_quality=92, visible=False
        )
        for control in (self._cameras, self._grid, self._number, self._search):
            control.on_update(wake)
        client.scene.on_click()(self._note_click)

    def choose_none(self) -> None:
        set_value(self._number, 0)

    def update(self, subject: Subject, photos: Photos) -> None:
        self._follow_search_and_click(subject, photos)
        number = min(max(self._number.value, 0), len(photos.cameras))
        index = number - 1 if number else None
        if self._drawn.changed("place", index):
            set_value(self._cameras, index is None)  # a photo's neighbours would block its view
            if index is not None:
                cameras.go_to_photo(self._client.camera, photos.cameras[index], subject.bearings)

        if self._drawn.changed("cameras", self._cameras.value, subject.step):
            self._draw_cameras(subject, photos)
        grid = photos.grid if self._grid.value else 1
        if self._drawn.changed("photo", index, grid, subject.step):
            self._draw_photo(subject, photos, index, grid)

    def _note_click(self, click: "SceneClickEvent") -> None:
        self._click = click
        self._wake(click)

    def _follow_search_and_click(self, subject: Subject, photos: Photos) -> None:
        index, wanted = None, self._search.value.casefold()
        if self._drawn.changed("search", wanted) and wanted:
            names = enumerate(photo.name.casefold() for photo in photos.scene.photos)
            index = next((i for i, name in names if wanted in name), None)
        click, self._click = self._click, None
        if click is not None and self._cameras.value:
            ray = np.array([click.ray_origin, click.ray_direction])
            index = cameras.clicked(_frustums(subject, photos), *ray)
        if index is not None:
            set_value(self._number, index + 1)

    def _draw_cameras(self, subject: Subject, photos: Photos) -> None:
        if not self._cameras.value:
            self._client.scene.remove_by_name("/cameras")
            return
        lines = _frustums(subject, photos)
        colors = np.full(lines.shape, HELD_OUT_COLOR, np.uint8)
        colors[list(photos.scene.train_ids)] = TRAINING_COLOR
        self._add_lines("/cameras", lines.reshape(-1, 2, 3), colors.reshape(-1, 2, 3))

    def _draw_photo(self, subject: Subject, photos: Photos, index: int | None, grid: int) -> None:
        if index is None:
            self._client.scene.remove_by_name("/frame")
            self._caption.show([])
            self._comparison.visible = False
            return
        depth = _FRUSTUM_DEPTH * subject.bearings.distance
        lines = cameras.tile_lines(photos.cameras[index], grid, depth)
        self._add_lines("/frame", lines, np.array(GRID_COLOR, np.uint8))
        try:
            self._comparison.image = compare(subject, photos, index, grid)
            self._caption.show([*_caption(photos, index), "The photo, then its render:"])
            self._comparison.visible = True
        except SplatlabError as error:  # such as a photo that has gone
            self._caption.show([*_caption(photos, index), str(error)])
            self._comparison.visible = False

    def _add_lines(self, name: str, lines: np.ndarray, colors: np.ndarray) -> None:
        self._client.scene.add_line_segments(
            name, lines, colors, thickness=1.5, thickness_units="screen"
        )


def _frustums(subject: Subject, photos: Photos) -> np.ndarray:
    shrink = min(100 / len(photos.cameras), 1) ** 0.5  # or thousands would hide the scene
    return cameras.frustums(photos.cameras, _FRUSTUM_DEPTH * subject.bearings.distance * shrink)


def _caption(photos: Photos, index: int) -> list[str]:
    camera, grid = photos.cameras[index], photos.grid
    role = "trained on" if index in photos.scene.train_ids else "held out"
    return [
        photos.scene.photos[index].name,
        f"{role}, {camera.width}×{camera.height} in {grid}×{grid} tiles",
    ]
