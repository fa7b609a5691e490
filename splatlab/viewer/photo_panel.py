"""One tab's cameras: their outlines, going to one, and comparing its photo with the render."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from splatlab.errors import SplatlabError
from splatlab.viewer import cameras
from splatlab.viewer.comparison import GRID_COLOR, Comparison, compare
from splatlab.viewer.subject import Photos, Subject
from splatlab.viewer.widgets import Drawn, Text, add_legend, add_lines, pressed, set_value

if TYPE_CHECKING:
    from viser import ClientHandle, SceneClickEvent

TRAINING_COLOR, HELD_OUT_COLOR = (10, 70, 255), (255, 10, 120)
_FRUSTUM_DEPTH = 0.03  # of the overview's distance
_LONGEST_LIST = 500  # thousands of names would stall the page
_NO_PHOTO = "choose a photo"


class PhotoPanel:
    def __init__(self, client: "ClientHandle", photos: Photos, wake: Callable[[Any], None]) -> None:
        self._client, self._drawn, self._wake = client, Drawn(), wake
        self._click: SceneClickEvent | None = None
        self._comparison: Comparison | None = None
        self._place, self._shows_cameras = np.zeros(3), False
        gui, scene = client.gui, photos.scene
        self._held_out = {_entry(photos, i): i for i in scene.test_ids[:_LONGEST_LIST]}
        with gui.add_folder("Photos"):
            self._cameras = gui.add_checkbox("Cameras", True, hint="click one to go to its photo")
            legend = {
                TRAINING_COLOR: f"{len(scene.train_ids):,} trained on",
                HELD_OUT_COLOR: f"{len(scene.test_ids):,} held out",
            }
            add_legend(gui, legend)
            count = len(photos.cameras)
            self._number = gui.add_slider("Photo", 0, count, 1, 0, marks=(), hint="0 is none")
            self._list = gui.add_dropdown(
                "Held out", [_NO_PHOTO, *self._held_out], visible=bool(self._held_out)
            )
            self._search = gui.add_text("Find", "", hint="part of a photo's name")
            self._found, self._caption = Text(gui), Text(gui)
            self._back = gui.add_button("Back to the photo", visible=False)
            self._compares = gui.add_checkbox("Compare", True, hint="the photo with its render")
            self._grid = gui.add_checkbox("Tile grid", False, hint="on the chosen photo")
        choices = (self._number, self._list, self._search)
        for control in (self._cameras, self._compares, self._grid, *choices):
            control.on_update(wake)
        self._back.on_click(wake)
        client.scene.on_click()(self._note_click)

    @property
    def has_chosen(self) -> bool:
        return self._number.value > 0

    def update(self, subject: Subject, photos: Photos) -> tuple[Comparison, int] | None:
        """Returns what to show instead of the scene, with its grid, while the view is a photo's."""
        eye, index = self._client.camera, self._chosen(subject, photos)
        goes_there = pressed(self._back) | self._drawn.changed("place", index)
        if goes_there and index is not None:
            cameras.go_to_photo(eye, photos.cameras[index], subject.bearings)
            self._place = photos.cameras[index].center  # which refining the pose then leaves
        is_there = index is not None and cameras.is_at(eye, self._place, subject.bearings)
        self._back.visible = index is not None and not is_there

        self._shows_cameras = self._cameras.value and not is_there  # they would block the photo
        if self._drawn.changed("cameras", self._shows_cameras, subject.step):
            self._draw_cameras(subject, photos)
        if self._drawn.changed("photo", index, subject.step):
            self._compare(subject, photos, index)
        grid = photos.grid if self._grid.value else 1
        comparison = self._comparison if is_there and self._compares.value else None
        outlined = index if comparison is None else None
        if self._drawn.changed("frame", outlined, grid, subject.step):
            self._draw_frame(subject, photos, outlined, grid)
        return None if comparison is None else (comparison, grid)

    def _note_click(self, click: "SceneClickEvent") -> None:
        self._click = click
        self._wake(click)

    def _chosen(self, subject: Subject, photos: Photos) -> int | None:
        """Follow whichever control has changed, and bring the others into line with it."""
        number = min(max(self._number.value, 0), len(photos.cameras))
        before = index = number - 1 if number else None
        if self._drawn.changed("list", self._list.value):
            index = self._held_out.get(self._list.value, index)
        click, self._click = self._click, None
        if click is not None and self._shows_cameras:
            ray = np.array([click.ray_origin, click.ray_direction])
            if (clicked := cameras.clicked(_frustums(subject, photos), *ray)) is not None:
                index = clicked
        is_typed = self._drawn.changed("search", self._search.value)
        if is_typed:
            index = next(iter(self._find(photos)), index)
        if index is not None and index != before:
            set_value(self._number, index + 1)
        if self._drawn.changed("chosen", index):
            entry = _NO_PHOTO if index is None else _entry(photos, index)
            set_value(self._list, entry if entry in self._held_out else _NO_PHOTO)
            self._drawn.changed("list", self._list.value)
            if not is_typed:
                set_value(self._search, "")
                self._found.show([])
        return index

    def _find(self, photos: Photos) -> list[int]:
        text = self._search.value.strip()
        names = enumerate(photo.name.casefold() for photo in photos.scene.photos)
        found = [index for index, name in names if text and text.casefold() in name]
        if text and not found:
            self._found.show([f"No photo has “{text}” in its name."])
        else:
            self._found.show([f"This is the first of {len(found):,} matches."] * (len(found) > 1))
        return found

    def _draw_cameras(self, subject: Subject, photos: Photos) -> None:
        if not self._shows_cameras:
            self._client.scene.remove_by_name("/cameras")
            return
        lines = _frustums(subject, photos)
        colors = np.full(lines.shape, HELD_OUT_COLOR, np.uint8)
        colors[list(photos.scene.train_ids)] = TRAINING_COLOR
        add_lines(self._client, "/cameras", lines, colors)

    def _draw_frame(self, subject: Subject, photos: Photos, index: int | None, grid: int) -> None:
        if index is None:
            self._client.scene.remove_by_name("/frame")
            return
        depth = _FRUSTUM_DEPTH * subject.bearings.distance
        lines = cameras.tile_lines(photos.cameras[index], grid, depth)
        add_lines(self._client, "/frame", lines, GRID_COLOR)

    def _compare(self, subject: Subject, photos: Photos, index: int | None) -> None:
        self._comparison = None
        caption = [] if index is None else _caption(photos, index)
        try:
            if index is not None:
                self._comparison = compare(subject, photos, index)
        except SplatlabError as error:  # such as a photo that has gone
            caption.append(str(error))
        self._caption.show(caption)


def _frustums(subject: Subject, photos: Photos) -> np.ndarray:
    shrink = min(100 / len(photos.cameras), 1) ** 0.5  # or thousands would hide the scene
    return cameras.frustums(photos.cameras, _FRUSTUM_DEPTH * subject.bearings.distance * shrink)


def _entry(photos: Photos, index: int) -> str:
    return f"{index + 1}: {photos.scene.photos[index].name}".encode(errors="replace").decode()


def _caption(photos: Photos, index: int) -> list[str]:
    camera, grid = photos.cameras[index], photos.grid
    role = "trained on" if index in photos.scene.train_ids else "held out"
    return [
        photos.scene.photos[index].name,
        f"{role}, {camera.width}×{camera.height} in {grid}×{grid} tiles",
    ]
