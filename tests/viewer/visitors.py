"""Visiting a viewer while the main thread runs it, in Chromium or with a bare websocket."""

import io
import logging
import os
import re
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

from splatlab.cli import main
from tests.report.test_page import QUIET
from tests.waiting import PATIENCE


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


@contextmanager
def visited(visit):
    """Calls `visit(url)` in a thread once the log names a viewer, and raises what it raises."""
    pytest.importorskip("viser")
    visits, logger = [], logging.getLogger("splatlab.viewer")

    class Listener(logging.Handler):
        def emit(self, record):
            if found := re.match(r"The viewer is at (\S+)", record.getMessage()):
                visits.append(pool.submit(visit, found[1]))

    logger.addHandler(listener := Listener())
    logger.setLevel(logging.INFO)
    try:
        with ThreadPoolExecutor() as pool:
            yield
    finally:
        logger.removeHandler(listener)
        logger.setLevel(logging.NOTSET)
    (only,) = visits
    only.result()


def view(visit, *arguments):
    """Run `splatlab view` for the length of a visit."""

    def visit_and_end(url):
        try:
            visit(url)
        finally:
            press_ctrl_c()

    with visited(visit_and_end):
        assert main(["view", *map(str, arguments), "--port=0"]) == 0


def need_chromium():
    pytest.importorskip("playwright.sync_api")
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")


@contextmanager
def browser_page(url, size=(800, 480), **options):
    """Checks afterwards that the page had no error, and asked for nothing but `url`."""
    from playwright.sync_api import sync_playwright

    flags = [*QUIET, "--use-angle=swiftshader", "--enable-unsafe-swiftshader"]
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(viewport={"width": size[0], "height": size[1]}, **options)
        requests, errors = [], []
        page.set_default_timeout(1000 * PATIENCE)
        page.context.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)
        if url.startswith("http"):
            page.locator(".mantine-Notification-closeButton").click()  # "software WebGL"
        yield page
        browser.close()
    assert not errors
    assert not [r for r in requests if r != url and not r.startswith((f"{url}/", "blob:", "data:"))]


def canvas(page):
    box = page.locator("canvas").first.bounding_box()
    return np.asarray(Image.open(io.BytesIO(page.screenshot(clip=box))))


class BareTab:
    """Speaks viser's protocol as its page does, for machines without a browser."""

    def __init__(self, url):
        import viser
        from websockets.sync.client import connect

        protocols = [f"viser-v{viser.__version__}"]
        address = url.replace("http", "ws")
        self._socket = connect(address, subprotocols=protocols, max_size=None, proxy=None)
        self._unread, self._controls = [], {}
        self.look_from((3, 3, 3))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._socket.close()

    def send(self, kind, **fields):
        import msgspec

        self._socket.send(msgspec.msgpack.encode({"type": kind, **fields}))

    def look_from(self, position, target=(0, 0, 0), up=(0, 0, 1)):
        vectors = {"position": position, "look_at": target, "up_direction": up}
        vectors = {name: list(map(float, vector)) for name, vector in vectors.items()}
        lens = {"fov": 1.0, "near": 0.01, "far": 100.0, "image_width": 160, "image_height": 120}
        self.send("ViewerCameraMessage", wxyz=[1.0, 0, 0, 0], **vectors, **lens)

    def set(self, label, value):
        while label not in self._controls:
            self._receive()
        self.send("GuiUpdateMessage", uuid=self._controls[label], updates={"value": value})

    def next(self, read):
        """The first result of `read(message)` that is not None, among the unread messages."""
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            if not self._unread:
                self._receive()
            elif (result := read(self._unread.pop(0))) is not None:
                return result
        raise TimeoutError

    def text(self, pattern):
        return self.next(lambda m: re.search(pattern, m.get("updates", {}).get("content", "")))

    def notice_after(self, end_run, paused_at):
        """Pauses the run, calls `end_run` once the status matches, and reads the notification."""
        self.set("Pause", True)
        try:
            self.text(paused_at)
        finally:
            end_run()
        return self.next(lambda m: m["props"] if "Notification" in m["type"] else None)

    def picture(self):
        """A full render, or a comparison."""
        return _decoded(self.next(lambda m: m["rgb_data"] if m.get("format") == "jpeg" else None))

    def lines(self, name):
        self.next(lambda m: (m["type"], m.get("name")) == ("LineSegmentsMessage", name) or None)

    def value(self, label):
        """The next that the server gives a control."""
        control = self._controls[label]
        return self.next(
            lambda m: m.get("updates", {}).get("value") if m.get("uuid") == control else None
        )

    def place(self, position):
        """Waits until the server moves the view there."""
        self.next(lambda m: np.allclose(m.get("position", np.nan), position) or None)

    def _receive(self):
        import msgspec
        import zstandard

        data = self._socket.recv(PATIENCE)
        packed = zstandard.decompress(data[16 : 16 + int.from_bytes(data[8:16], "little")])
        for message in msgspec.msgpack.decode(packed)["messages"]:
            self._unread.append(message)
            if label := message.get("props", {}).get("label"):
                self._controls[label] = message["uuid"]


def _decoded(data):
    return np.asarray(Image.open(io.BytesIO(data)))
