"""Small helpers for viser's controls."""

import html
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from viser import ClientHandle, GuiApi, GuiButtonHandle

Rgb = tuple[int, int, int]
_TEXT_STYLE = "padding:0 .8em .6em;font-size:.8em;white-space:pre-line;overflow-wrap:anywhere"
_SETTLING_SECONDS = 0.3


def set_value(control: Any, value: object) -> None:
    """mypy takes viser's `value` for read-only."""
    control.value = value


def pressed(button: "GuiButtonHandle") -> bool:
    """Whether it was, since this was last asked."""
    if was_pressed := button.value:
        set_value(button, False)
    return was_pressed


def add_lines(
    client: "ClientHandle", name: str, lines: np.ndarray, color: np.ndarray | Rgb
) -> None:
    """`lines [..., 2, 3]`, in one colour or with one for each end."""
    colors = np.broadcast_to(np.asarray(color, np.uint8), lines.shape).reshape(-1, 2, 3)
    client.scene.add_line_segments(
        name, lines.reshape(-1, 2, 3), colors, thickness=1.5, thickness_units="screen"
    )


def add_legend(gui: "GuiApi", labels: dict[Rgb, str]) -> None:
    """For lines, whose colours viser takes as linear."""
    swatch = '<b style="color:color(srgb-linear {} {} {})">■</b> '
    entries = (swatch.format(*np.divide(rgb, 255)) + html.escape(t) for rgb, t in labels.items())
    gui.add_html(f'<div style="{_TEXT_STYLE}">{"&emsp;".join(entries)}</div>')


class Text:
    """Lines that stay text, whatever a file's name holds: viser has only HTML and Markdown."""

    def __init__(self, gui: "GuiApi", order: float | None = None) -> None:
        self._handle = gui.add_html("", order=order)

    def show(self, lines: Iterable[str]) -> None:
        text = html.escape("\n".join(lines)).encode(errors="replace").decode()
        self._handle.content = text and f'<div style="{_TEXT_STYLE}">{text}</div>'


class Drawn:
    """What each part of a page was last drawn from, so that nothing is drawn twice."""

    def __init__(self) -> None:
        self._inputs: dict[str, tuple[object, ...]] = {}

    def changed(self, part: str, *inputs: object) -> bool:
        before, self._inputs[part] = self._inputs.get(part), inputs
        return before != inputs


class Settling:
    """Tells when a value has stopped changing, and calls `wake` at that moment."""

    def __init__(self, wake: Callable[[Any], None]) -> None:
        self._wake, self._steady_at = wake, 0.0
        self._value: Hashable = None

    def is_steady(self, value: Hashable) -> bool:
        if value != self._value:
            self._value, self._steady_at = value, time.monotonic() + _SETTLING_SECONDS
            threading.Timer(1.1 * _SETTLING_SECONDS, self._wake, [None]).start()
        return time.monotonic() >= self._steady_at
