"""One browser tab. Each has its own view and controls, and what it was sent goes with it."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from splatlab.viewer import cameras
from splatlab.viewer.comparison import Comparison
from splatlab.viewer.export_panel import ExportPanel
from splatlab.viewer.packing import pack
from splatlab.viewer.path_panel import PathPanel
from splatlab.viewer.photo_panel import PhotoPanel
from splatlab.viewer.subject import Subject
from splatlab.viewer.widgets import Drawn, Text, pressed

if TYPE_CHECKING:
    from viser import ClientHandle, GaussianSplatHandle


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
        self._splats: GaussianSplatHandle | None = None
        self._left_out = False
        gui, photos, source = client.gui, subject.photos, subject.source
        self._status = Text(gui)
        # On a phone, viser's panel lies over the view.
        folded = cameras.is_tall(client.camera.image_width, client.camera.image_height)
        with gui.add_folder("Controls", expand_by_default=False) if folded else nullcontext():
            self._overview = gui.add_button("Overview")
            hint = "drawn by the server, with view-dependent colour"
            hint += "; slow on its CPU" * (not subject.on_gpu)
            self._full_render = gui.add_checkbox("Full render", full_render, hint=hint)
            self._photos = photos and PhotoPanel(client, photos, wake)
            self._export = source and ExportPanel(client, source, subject.bearings, wake)
            self._path = source and PathPanel(client, source, wake)
        self._overview.on_click(wake)
        self._full_render.on_update(wake)
        client.camera.on_update(lambda eye: wake(eye) if self._follows_the_view else None)
        cameras.go_to_overview(client.camera, subject.bearings)

    @property
    def _follows_the_view(self) -> bool:
        return self._full_render.value or bool(self._photos and self._photos.has_chosen)

    def update(self, subject: Subject) -> None:
        notes = list(subject.notes)
        try:
            self._draw(self._export.update(subject) if self._export else subject)
        except torch.OutOfMemoryError:
            notes.append("The GPU has no memory to spare for this picture.")
        if self._left_out and not self._full_render.value:
            notes.append(f"The browser draws the {self._max_splats:,} that cover the most.")
        step = "" if subject.step is None else f" at step {subject.step:,}"
        count = f"{subject.renderer.count:,} splats{step}"
        self._status.show([subject.title, count, *notes])
        self._client.flush()

    def _draw(self, subject: Subject) -> None:
        if pressed(self._overview):
            cameras.go_to_overview(self._client.camera, subject.bearings)
        compared = None
        if self._photos and subject.photos:
            compared = self._photos.update(subject, subject.photos)
        if self._path:
            self._path.update(subject.bearings, is_shown=not compared)
        if compared:
            self._draw_comparison(*compared)
        elif self._full_render.value:
            self._draw_full_render(subject)
        else:
            self._draw_splats(subject)

    def _draw_splats(self, subject: Subject) -> None:
        scene, renderer = self._client.scene, subject.cropped_renderer
        if self._drawn.changed("splats", subject.step, subject.crop):
            gaussians = renderer.overview(subject.bearings, self._max_splats)
            splats = pack(gaussians, subject.bearings, self._max_splats)
            self._left_out = len(splats.centers) == self._max_splats < renderer.count
            if len(splats.centers):
                self._splats = scene.add_gaussian_splats("/splats", **splats._asdict())
            else:
                self._splats = None
                scene.remove_by_name("/splats")
        if self._drawn.changed("background"):
            scene.set_background_image(np.full((1, 1, 3), renderer.background), format="png")
            if self._splats:
                self._splats.visible = True

    def _draw_full_render(self, subject: Subject) -> None:
        camera = subject.within_budget(cameras.camera_of(self._client.camera))
        view = (camera.frame, camera.fy, camera.cam_to_world.tobytes())
        if self._drawn.changed("background", subject.step, subject.crop, view):
            self._cover(subject.cropped_renderer(camera).rgb)

    def _draw_comparison(self, comparison: Comparison, grid: int) -> None:
        window = cameras.camera_of(self._client.camera)
        if self._drawn.changed("background", comparison, grid, window.frame):
            self._cover(comparison.filling(window.width, window.height, grid))

    def _cover(self, image: np.ndarray) -> None:
        """The browser keeps its splats meanwhile, since they take long to send."""
        self._client.scene.set_background_image(image, format="jpeg", jpeg_quality=92)
        if self._splats:
            self._splats.visible = False
