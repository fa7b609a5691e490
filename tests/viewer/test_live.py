"""`viewer=true`."""

import socket
import threading
import time

import pytest
import torch

from splatlab.errors import SplatlabError, Stopped
from splatlab.splats.renderer import SplatRenderer
from splatlab.training import meters
from splatlab.viewer import live
from splatlab.viewer.tabs import Tabs
from tests.run.runs import EVENTFUL, At, assert_same_model, run, saved
from tests.viewer.scenes import DEVICES
from tests.viewer.visitors import (
    BareTab,
    browser_page,
    canvas,
    need_chromium,
    press_ctrl_c,
    visited,
)
from tests.waiting import PATIENCE, until

LIVE = ("viewer=true", "viewer_port=0")


def wait_for_pause(module):
    viewer = next(c for c in module.trainer.callbacks if isinstance(c, live.LiveViewer))
    until(lambda: viewer._pause.value, "a pause")


HELD = At(1, wait_for_pause)  # a tiny run would be over before its visitor arrives


def test_a_browser_pauses_a_run_sees_it_and_lets_it_go_on(scene, tmp_path):
    need_chromium()

    def visit(url):
        with browser_page(url) as page:
            page.get_by_text("The splats appear after the first step").wait_for()
            page.get_by_label("Pause").check()
            try:
                page.get_by_text("12 splats at step 1").wait_for()
                page.get_by_role("checkbox", name="Cameras").uncheck()
                until(lambda: (canvas(page)[..., :3].max(2) > 20).mean() > 0.02, "the splats")
                assert not (tmp_path / "run/metrics.json").exists()
            finally:
                page.get_by_label("Pause").click()
            page.get_by_text(f"splatlab view {tmp_path / 'run'}").wait_for()
            assert page.get_by_text("splats at step 4").is_visible()

    with visited(visit):
        assert run(scene, tmp_path / "run", *LIVE, callbacks=[HELD])["steps"] == 4


@DEVICES
def test_watching_changes_neither_the_result_nor_the_clock(scene, tmp_path, monkeypatch, device):
    """Each render takes an hour by the run's clock, paused or not."""
    hours, render, threads = [], SplatRenderer.__call__, set()

    def slow_render(*arguments):
        hours.append(3600)
        threads.add(threading.current_thread())
        return render(*arguments)

    monkeypatch.setattr(SplatRenderer, "__call__", slow_render)
    monkeypatch.setattr(meters, "compile_seconds", lambda: -sum(hours))
    monkeypatch.setattr(live, "_REFRESH_SECONDS", 0)
    monkeypatch.setattr(live, "_TRAINING_PER_REFRESH", 0)

    def visit(url):
        with BareTab(url) as tab:
            tab.set("Pause", True)
            try:
                tab.set("Full render", True)
                assert tab.picture().any()
                tab.set("Full render", False)
                tab.next(lambda message: message.get("format") == "png" or None)  # behind splats
                tab.set("Full render", True)
                tab.set("Photo", 2)
                tab.text("trained on, ")
            finally:
                tab.set("Pause", False)
            tab.text("at step 9")
        seen.set()

    seen = threading.Event()
    settings = (*EVENTFUL, f"trainer.accelerator={device}", "kernels.prefer_cuda_raster=true")
    gates = [HELD, At(10, lambda _: seen.wait(PATIENCE))]
    with visited(visit):
        metrics = run(scene, tmp_path / "watched", *settings, *LIVE, callbacks=gates)
    assert len(hours) >= 10 and metrics["train_seconds"] < 3600
    assert threads == {threading.main_thread()}
    assert not saved(tmp_path / "watched")["config"]["viewer"]  # resuming opens no port unasked
    if device == "cpu":  # a GPU's sums have no fixed order
        run(scene, tmp_path / "alone", *settings)
        assert_same_model(tmp_path / "watched", tmp_path / "alone")


def test_with_no_tab_open_nothing_is_read_and_no_thread_wakes(scene, tmp_path, monkeypatch):
    pytest.importorskip("viser")
    touched, before = [], set(threading.enumerate())
    monkeypatch.setattr(live.LiveViewer, "_subject", lambda *_, **__: touched.append("the model"))

    def watch_the_server(_):
        (loop,) = (
            t for t in set(threading.enumerate()) - before if t.daemon and "lambda" in t.name
        )
        clock = time.pthread_getcpuclockid(loop.ident)
        used = time.clock_gettime_ns(clock)
        time.sleep(1.2)
        assert time.clock_gettime_ns(clock) == used

    run(scene, tmp_path / "run", *LIVE, callbacks=[At(3, watch_the_server)])
    assert not touched


def test_ctrl_c_ends_a_paused_run_at_its_step(scene, tmp_path):
    def visit(url):
        with BareTab(url) as tab:
            notice = tab.notice_after(press_ctrl_c, paused_at="at step 1")
            assert notice["title"] == "Stopped and saved" and "resume=" in notice["body"]

    with visited(visit), pytest.raises(Stopped, match="SIGINT at step 1"):
        run(scene, tmp_path / "run", *LIVE, callbacks=[HELD])
    assert saved(tmp_path / "run")["model"]["steps_done"] == 1


def test_a_fault_ends_the_viewer_and_its_pause_but_not_the_run(
    scene, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(Tabs, "serve", lambda *_: 1 / 0)

    def visit(url):
        with BareTab(url) as tab:
            tab.set("Pause", True)
            until(lambda: "training goes on: ZeroDivisionError" in caplog.text, "the warning")

    with visited(visit):
        assert run(scene, tmp_path / "run", *LIVE, callbacks=[HELD])["steps"] == 4


def test_a_picture_that_does_not_fit_in_memory_is_only_left_out(scene, tmp_path, monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(SplatRenderer, "__call__", too_large)

    def visit(url):
        with BareTab(url) as tab:
            tab.set("Pause", True)
            try:
                tab.set("Full render", True)
                tab.text("no memory to spare")
            finally:
                tab.set("Pause", False)
            until((tmp_path / "run/metrics.json").exists, "the run's end")

    with visited(visit):
        run(scene, tmp_path / "run", *LIVE, callbacks=[HELD])


def test_a_run_that_cannot_be_followed_does_not_start(scene, tmp_path):
    pytest.importorskip("viser")
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(SplatlabError, match="use"):
        run(scene, tmp_path / "run", "viewer=true", f"viewer_port={busy.getsockname()[1]}")
    with pytest.raises(SplatlabError, match="not model=nerf"):
        run(scene, tmp_path / "run", *LIVE, "model=nerf")
    assert not (tmp_path / "run").exists()
