"""One tab's key frames, and saving the path through them for `splatlab render`."""

import os
import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from splatlab.data.messages import counted
from splatlab.errors import SplatlabError
from splatlab.files import numbered_paths, write_json
from splatlab.geometry.bearings import Bearings
from splatlab.geometry.camera import Camera
from splatlab.render import paths
from splatlab.render.nerfstudio import camera_path_document
from splatlab.render.subject import DEFAULT_SIZE
from splatlab.viewer import cameras
from splatlab.viewer.subject import Source
from splatlab.viewer.widgets import Drawn, Text, add_lines, pressed

if TYPE_CHECKING:
    from viser import ClientHandle

PATH_COLOR = (0, 220, 220)
_FPS, _PREVIEW_STEPS, _LONGEST_SECONDS = 30, 200, 600.0
_FRUSTUM_DEPTH = 0.05  # of the overview's distance


class PathPanel:
    def __init__(self, client: "ClientHandle", source: Source, wake: Callable[[Any], None]) -> None:
        self._client, self._source, self._drawn = client, source, Drawn()
        self._keys: list[Camera] = []
        self._preview: list[Camera] = []
        gui = client.gui
        with gui.add_folder("Camera path", expand_by_default=False):
            self._add = gui.add_button("Add a key frame", hint="at the present view")
            self._remove = gui.add_button("Remove the last")
            self._loops = gui.add_checkbox("Loop", False, hint="end at the first key frame")
            self._moment = gui.add_slider("Preview", 0, _PREVIEW_STEPS, 1, 0, marks=())
            self._seconds = gui.add_number("Seconds", 8.0, min=0.1, max=_LONGEST_SECONDS, step=0.1)
            self._save = gui.add_button("Save the path")
            self._result = Text(gui)
        self._drawn.changed("moment", self._moment.value)
        self._add.on_click(self._note_view)  # the view may have moved on by the next update
        self._wake, self._views = wake, list[Camera]()
        for button in (self._remove, self._save):
            button.on_click(wake)
        for control in (self._loops, self._moment):
            control.on_update(wake)

    def update(self, bearings: Bearings, is_shown: bool) -> None:
        while self._views:
            self._keys.append(self._views.pop(0))
        if pressed(self._remove):
            del self._keys[-1:]
        if self._drawn.changed("keys", self._loops.value, *self._keys):
            self._preview = self._path(bearings, _PREVIEW_STEPS + 1) if self._keys else []
            self._remove.disabled = not self._keys
            self._save.disabled = self._moment.disabled = len(self._keys) < 2
            self._result.show([counted(len(self._keys), "key frame")])
        if self._drawn.changed("moment", self._moment.value) and self._preview:
            cameras.go_to_view(self._client.camera, self._preview[self._moment.value], bearings)
        if self._drawn.changed("lines", is_shown, *self._preview):
            self._draw(bearings, is_shown)
        if pressed(self._save) and len(self._keys) > 1:
            try:
                self._result.show(self._write(bearings))
            except SplatlabError as error:
                self._result.show([str(error)])

    def _note_view(self, event: Any) -> None:
        self._views.append(paths.framed(cameras.camera_of(self._client.camera), *DEFAULT_SIZE))
        self._wake(event)

    def _path(self, bearings: Bearings, count: int) -> list[Camera]:
        return paths.through(self._keys, bearings.distance, count, closed=self._loops.value)

    def _draw(self, bearings: Bearings, is_shown: bool) -> None:
        if not (is_shown and self._keys):
            self._client.scene.remove_by_name("/path")
            return
        centers = np.stack([camera.center for camera in self._preview])
        outlines = cameras.frustums(self._keys, _FRUSTUM_DEPTH * bearings.distance)
        lines = [np.stack([centers[:-1], centers[1:]], 1), outlines.reshape(-1, 2, 3)]
        add_lines(self._client, "/path", np.concatenate(lines), PATH_COLOR)

    def _write(self, bearings: Bearings) -> list[str]:
        count = max(round(_FPS * min(self._seconds.value, _LONGEST_SECONDS)), 2)
        keys, frames = (
            [self._in_input_coordinates(camera) for camera in group]
            for group in (self._keys, self._path(bearings, count))
        )
        file = self._free_name()
        write_json(file, camera_path_document(keys, frames, _FPS))
        command = self._source.command(
            "render", f"--cameras={file}", f"--out={file.with_suffix('.mp4')}"
        )
        return [f"Saved {count:,} frames. To make the video:", shlex.join(command)]

    def _in_input_coordinates(self, camera: Camera) -> Camera:
        pose = camera.cam_to_world.copy()
        pose[:3, 3] = self._source.splats.frame.to_input(camera.center)
        return replace(camera, cam_to_world=pose)

    def _free_name(self) -> Path:
        """In the run's folder, or beside the file. No earlier path is replaced."""
        splats = self._source.splats
        run_folder = splats.run.folder if splats.run else None
        folder = run_folder.path if run_folder else splats.path.expanduser().parent
        files = numbered_paths(folder / "camera_path.json")
        return next(file for file in files if not os.path.lexists(file))
