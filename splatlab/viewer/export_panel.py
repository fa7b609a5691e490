"""One tab's controls for the up direction and the crop box, and for exporting with them."""

import itertools
import math
import shlex
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.spatial.transform import Rotation

from splatlab.errors import SplatlabError
from splatlab.export.command import export_splats
from splatlab.export.crop import CropBox, subject_box
from splatlab.export.options import ExportOptions
from splatlab.export.transform import levelled
from splatlab.geometry.bearings import Bearings
from splatlab.geometry.upright import look_at
from splatlab.viewer import cameras
from splatlab.viewer.subject import Crop, Source, Subject
from splatlab.viewer.widgets import Drawn, Settling, Text, add_lines, pressed

if TYPE_CHECKING:
    from viser import ClientHandle

BOX_COLOR, LEVEL_COLOR = (255, 140, 0), (200, 200, 200)
_FORMATS = ("html", "sog", "ply", "spz", "glb", "splat")
_CORNERS = list(itertools.product((0, 1), repeat=3))
_EDGES = np.array([pair for pair in itertools.combinations(_CORNERS, 2) if math.dist(*pair) == 1])
_AXES = {"X": 1, "Height": -1, "Z": 1}  # a levelled export has −y up
_GRID_LINES = 11


class ExportPanel:
    def __init__(
        self,
        client: "ClientHandle",
        source: Source,
        bearings: Bearings,
        wake: Callable[[Any], None],
    ) -> None:
        self._client, self._source, self._drawn = client, source, Drawn()
        self._settling, self._estimate = Settling(wake), bearings
        self._crop: Crop | None = None
        gui, saved = client.gui, source.splats
        box = subject_box(saved, levelled(saved, bearings))
        with gui.add_folder("Export", expand_by_default=False):
            self._level = gui.add_checkbox("Level grid", False, hint="to line the ground up with")
            hint = "turns the up direction, in degrees, as seen from the overview"
            self._roll = gui.add_slider("Roll", -180.0, 180.0, 0.1, 0.0, marks=(), hint=hint)
            self._pitch = gui.add_slider("Pitch", -90.0, 90.0, 0.1, 0.0, marks=(), hint=hint)
            self._crops = gui.add_checkbox("Crop", False, hint="keep only the splats in the box")
            size = float((box.high - box.low).max()) or 1.0
            self._sides = [
                _range_slider(client, label, sorted((sign * low, sign * high)), size)
                for (label, sign), low, high in zip(_AXES.items(), box.low, box.high, strict=True)
            ]
            self._cleans = gui.add_checkbox(
                "Clean", False, hint="remove floaters on export", visible=saved.scene is not None
            )
            self._format = gui.add_dropdown("Format", _FORMATS)
            self._export = gui.add_button("Write the files")
            self._result = Text(gui)
        controls: list[Any] = [self._level, self._roll, self._pitch, self._crops, *self._sides]
        for control in controls:
            control.on_update(wake)
        self._export.on_click(wake)

    def update(self, subject: Subject) -> Subject:
        """Returns the subject as it would be exported: with this up, and cropped."""
        bearings = self._bearings()
        box, up = self._box(bearings), tuple(bearings.up.tolist())
        corners = box and (*box.low.tolist(), *box.high.tolist())
        if self._drawn.changed("up", up):
            cameras.stand_up(self._client.camera, bearings.up)
        if self._drawn.changed("guides", up, corners, self._level.value):
            self._draw_guides(bearings, box)
        if pressed(self._export):
            self._write(ExportOptions(upright=True, up=up, crop=corners, clean=self._cleans.value))

        # Sending the splats again takes long, so that waits until the sliders are at rest.
        crop = corners and (up, corners)
        if self._settling.is_steady(crop) and self._drawn.changed("crop", crop):
            self._crop = box and Crop(box.holds(self._source.splats))
        return replace(subject, bearings=bearings, crop=self._crop)

    def _bearings(self) -> Bearings:
        up, focus, eye = self._estimate
        right = look_at(eye, focus, up)[:3, 0]
        pitch, roll = np.radians([self._pitch.value, self._roll.value])
        turn = Rotation.from_rotvec(roll * np.cross(up, right)) * Rotation.from_rotvec(
            pitch * right
        )
        return Bearings(turn.apply(up), focus, eye)

    def _box(self, bearings: Bearings) -> CropBox | None:
        for slider in self._sides:
            slider.visible = self._crops.value
        if not self._crops.value:
            return None
        ranges = np.array([slider.value for slider in self._sides]).T * list(_AXES.values())
        return CropBox(levelled(self._source.splats, bearings), *np.sort(ranges, axis=0))

    def _draw_guides(self, bearings: Bearings, box: CropBox | None) -> None:
        client = self._client
        if box is None:
            client.scene.remove_by_name("/box")
        else:
            edges = box.coordinates.inverse().move_points(np.where(_EDGES, box.high, box.low))
            add_lines(client, "/box", self._source.splats.frame.to_training(edges), BOX_COLOR)
        if self._level.value:
            rows = np.array([[(-1, 0, z), (1, 0, z)] for z in np.linspace(-1, 1, _GRID_LINES)])
            lines = np.concatenate([rows, rows[..., ::-1]]) @ bearings.levelling
            add_lines(client, "/level", bearings.focus + bearings.distance / 2 * lines, LEVEL_COLOR)
        else:
            client.scene.remove_by_name("/level")

    def _write(self, options: ExportOptions) -> None:
        formats, splats = [self._format.value], self._source.splats
        if splats.scene is not None and formats != ["html"]:
            formats.append("colmap")
        command = self._source.command("export", f"--format={','.join(formats)}", *_flags(options))
        self._result.show(["Exporting. The view waits until that is done."])
        self._client.flush()
        try:
            lines = export_splats(splats, formats, None, options)
        except SplatlabError as error:
            lines = [f"The export failed: {error}"]
        self._result.show([*lines, "", "The same, as a command:", shlex.join(command)])


def _range_slider(client: "ClientHandle", label: str, ends: list[float], size: float) -> Any:
    """It reaches one `size` beyond both `ends`, in round steps."""
    digits = -math.floor(math.log10(size / 200))
    low, high, least, most = (
        round(float(value), digits) for value in (*ends, ends[0] - size, ends[1] + size)
    )
    step = 10.0**-digits
    return client.gui.add_multi_slider(
        label, least, most, step, (low, high), min_range=step, marks=(), visible=False
    )


def _flags(options: ExportOptions) -> list[str]:
    numbers = {"up": options.up, "crop": options.crop}
    flags = [f"--{name}={','.join(f'{v:.7g}' for v in at)}" for name, at in numbers.items() if at]
    return ["--upright", *flags, *["--clean"] * options.clean]
