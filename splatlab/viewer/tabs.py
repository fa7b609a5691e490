"""The open tabs, served by whichever thread owns the splats."""

import threading
from typing import TYPE_CHECKING, Any

from splatlab.viewer.subject import Subject
from splatlab.viewer.tab import Tab

if TYPE_CHECKING:
    from viser import ViserServer


class Tabs:
    def __init__(self, server: "ViserServer", max_splats: int, full_render: bool = False) -> None:
        self._server, self._max_splats, self._full_render = server, max_splats, full_render
        self._tabs: dict[int, Tab] = {}
        self.asked = threading.Event()  # a tab has opened, closed or changed a control
        server.on_client_connect(self.wake)
        server.on_client_disconnect(self.wake)

    def __len__(self) -> int:
        """As of the last `serve`."""
        return len(self._tabs)

    def wake(self, _: Any = None) -> None:
        self.asked.set()

    def serve(self, subject: Subject) -> None:
        self.asked.clear()
        if not self._tabs:  # for viser's own "Reset View"
            home = self._server.initial_camera
            home.up, home.look_at, home.position = subject.bearings
        self._tabs = {
            key: self._tabs.get(key)
            or Tab(client, subject, self.wake, self._max_splats, self._full_render)
            for key, client in self._server.get_clients().items()
        }
        for tab in self._tabs.values():
            tab.update(subject)
