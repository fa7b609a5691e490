"""One browser tab. Each has its own view and controls, and what it was sent goes with it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from splatlab.viewer import cameras
from splatlab.viewer.packing import pack
from splatlab.viewer.photo_panel import PhotoPanel
from splatlab.viewer.subject import Subject
from splatlab.viewer.widgets import Drawn, Text, set_value

if TYPE_CHECKING:
    from viser import ClientHandle


class Tab:
    """viser's threads only call `wake`. `update` reads the controls and sends what has changed."""

    def __init__(
        self,
        client: "ClientHandle",
        subject: Subject,
        wake: Callable[[Any], None],
        max_splats: int,
        full_render: bool,
    ) -> None:
        self._client, self._max_splats, self._drawn = client, max_splats, Drawn()
        self._left_out = False
        self._status = Text(client.gui)
        self._overview = client.gui.add_button("Overview")
        hint = "drawn by the server, with view-dependent colour"
        self._full_render = client.gui.add_checkbox(
            "Full render", full_render, hint=hint if subject.on_gpu else f"{hint}; slow on its CPU"
        )
        photos = subject.photos
        self._photos = photos and PhotoPanel(client, len(photos.cameras), wake)
        self._overview.on_click(wake)
        self._full_render.on_update(wake)
        client.camera.on_update(lambda eye: wake(eye) if self._full_render.value else None)
        cameras.go_to_overview(client.camera, subject.bearings)

    def update(self, subject: Subject) -> None:
        if self._overview.value:
            set_value(self._overview, False)
            cameras.go_to_overview(self._client.camera, subject.bearings)
            if self._photos:
                self._photos.choose_none()
        notes = list(subject.notes)
        try:
            if self._photos and subject.photos:
                self._photos.update(subject, subject.photos)
            if self._full_render.value:
                self._draw_full_render(subject)
            else:
                self._draw_splats(subject)
        except torch.OutOfMemoryError:
            notes.append("The GPU has no memory to spare for this picture.")
        if self._left_out and not self._full_render.value:
            notes.append(f"The browser draws the {self._max_splats:,} that cover the most.")
        step = "" if subject.step is None else f" at step {subject.step:,}"
        count = f"{subject.renderer.gaussians.rows:,} splats{step}"
        self._status.show([subject.title, count, *notes])
        self._client.flush()

    def _draw_splats(self, subject: Subject) -> None:
        if self._drawn.changed("scene", subject.step):
            scene, renderer = self._client.scene, subject.renderer
            splats = pack(renderer.gaussians, subject.bearings, self._max_splats)
            self._left_out = len(splats.centers) == self._max_splats < renderer.gaussians.rows
            scene.set_background_image(np.full((1, 1, 3), renderer.background), format="png")
            if len(splats.centers):
                scene.add_gaussian_splats("/splats", **splats._asdict())
            else:
                scene.remove_by_name("/splats")

    def _draw_full_render(self, subject: Subject) -> None:
        camera = subject.within_budget(cameras.camera_of(self._client.camera))
        view = (camera.frame, camera.fy, camera.cam_to_world.tobytes())
        if self._drawn.changed("scene", subject.step, view):
            image = subject.renderer(camera).rgb
            self._client.scene.set_background_image(image, format="jpeg", jpeg_quality=90)
            self._client.scene.remove_by_name("/splats")
