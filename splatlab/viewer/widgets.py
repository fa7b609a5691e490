"""Small helpers for viser's controls."""

import html
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from viser import GuiApi


def set_value(control: Any, value: object) -> None:
    """mypy takes viser's `value` for read-only."""
    control.value = value


class Text:
    """Lines that stay text, whatever a file's name holds: viser has only HTML and Markdown."""

    def __init__(self, gui: "GuiApi", order: float | None = None) -> None:
        self._handle = gui.add_html("", order=order)

    def show(self, lines: Iterable[str]) -> None:
        text = html.escape("\n".join(lines)).encode(errors="replace").decode()
        style = "padding:0 .8em .6em;font-size:.8em;white-space:pre-line;overflow-wrap:anywhere"
        self._handle.content = f'<div style="{style}">{text}</div>'


class Drawn:
    """What each part of a page was last drawn from, so that nothing is drawn twice."""

    def __init__(self) -> None:
        self._inputs: dict[str, Hashable] = {}

    def changed(self, part: str, *inputs: Hashable) -> bool:
        before, self._inputs[part] = self._inputs.get(part), inputs
        return before != inputs
