"""`splatlab view`, without a browser."""

import shutil
import socket
import sys
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from splatlab.cli import main
from splatlab.geometry.camera import Camera
from splatlab.geometry.upright import look_at
from splatlab.viewer import server
from splatlab.viewer.comparison import GRID_COLOR, compare
from splatlab.viewer.saved import open_subject
from tests.data.captures import noise
from tests.viewer.scenes import (
    DEVICES,
    FAR,
    LEVEL,
    TILTED,
    is_upright_and_framed,
    places,
    save_ply,
    snowman,
    snowman_run,
)
from tests.viewer.visitors import BareTab, view

Y_UP = np.array([(1, 0, 0), (0, 0, 1), (0, -1, 0)])


def overview(subject):
    up, focus, eye = subject.bearings
    return subject.renderer(Camera(96, 96, 103, 103, 48, 48, look_at(eye, focus, up))).rgb


@DEVICES
def test_the_full_render_has_view_dependent_colour(saved_run, device):
    subject = open_subject(saved_run, [f"trainer.accelerator={device}"])
    assert subject.renderer.gaussians.means.device.type == device
    up, focus, eye = subject.bearings

    def visit(url):
        with BareTab(url) as tab:
            assert tab.text(r"280 splats at step 0")
            tab.set("Full render", True)
            assert places(tab.picture())[0, 1] < 0.5  # red on top
            for height, ground in ((1, (255, 0, 255)), (-1, (0, 0, 255))):
                tab.look_from(focus + 0.1 * (eye - focus) + height * up, focus, up)
                assert (np.abs(tab.picture() - np.array(ground)).max(2) < 40).mean() > 0.02

    view(visit, saved_run, f"trainer.accelerator={device}")


@DEVICES
def test_a_comparison_fills_the_window_with_the_photo_and_its_render(saved_run, device):
    subject = open_subject(saved_run, [f"trainer.accelerator={device}"])
    comparison = compare(subject, subject.photos, 0)
    scored = np.asarray(Image.open(next((saved_run / "renders").glob("*img*"))))
    assert (comparison.photo == noise(0)).all()
    assert np.abs(comparison.render - scored[:, 48:].astype(int)).max() <= 3

    red, green = (np.full((32, 48, 3), color, np.uint8) for color in ((255, 0, 0), (0, 255, 0)))
    plain = replace(comparison, photo=red, render=green)
    wide, tall = plain.filling(1046, 768), plain.filling(360, 640)
    np.testing.assert_allclose(places(wide)[:2], [(0.25, 0.52), (0.75, 0.52)], atol=0.01)
    np.testing.assert_allclose(places(tall)[:2], [(0.5, 0.22), (0.5, 0.62)], atol=0.01)
    assert (wide == (255, 0, 0)).all(2).sum() > 510 * 340
    lines = (plain.filling(1046, 768, grid=2) == GRID_COLOR).all(2)
    assert np.flatnonzero(lines[300]).mean() == pytest.approx(523, abs=2)
    assert lines[300, 259:263].any() and lines.sum(1).max() > 1030


def test_a_click_a_name_or_the_list_goes_to_a_photo_and_a_button_returns(saved_run):
    subject = open_subject(saved_run)
    eye, center = subject.bearings.eye, subject.photos.cameras[3].center

    def visit(url):
        with BareTab(url) as tab:
            tab.text("splats")
            ray = {"ray_origin": eye.tolist(), "ray_direction": (center - eye).tolist()}
            more = {"event_type": "click", "screen_pos": [[0.5, 0.5]], "modifier": None}
            tab.send("ScenePointerMessage", **ray, **more)
            tab.place(center)
            assert tab.text("d.png\ntrained on")
            assert tab.picture().shape == (120, 160, 3)

            tab.set("Find", "F.PN")
            assert tab.text("f.png\ntrained on")
            tab.set("Find", "nowhere")
            assert tab.text("No photo has “nowhere”")
            tab.set("Held out", "5: e.png")
            assert tab.value("Find") == "" and tab.text("e.png\nheld out")

            tab.set("Overview", True)
            tab.place(eye)
            tab.lines("/cameras")
            tab.set("Back to the photo", True)
            tab.place(subject.photos.cameras[4].center)
            tab.set("Cameras", False)
            tab.set("Overview", True)
            tab.place(eye)
            drawn = set()
            tab.next(lambda m: drawn.add(m.get("name")) or m.get("name") == "/frame" or None)
            assert "/cameras" not in drawn

    view(visit, saved_run)


@pytest.mark.parametrize(
    "rotation, origin, scale",
    [(LEVEL, (0, 0, 0), 1), (Y_UP, (0, 0, 0), 1e4), (TILTED, (0, 1, 5), 1), (TILTED, FAR, 1e-3)],
)
def test_a_ply_is_upright_and_framed(tmp_path, rotation, origin, scale):
    subject = open_subject(save_ply(tmp_path / "a.PLY", snowman(rotation), origin, scale))
    assert subject.bearings.up @ rotation[:, 2] > 0.99
    assert is_upright_and_framed(overview(subject))


def test_a_wall_is_not_taken_for_the_ground(tmp_path):
    subject = open_subject(save_ply(tmp_path / "a.ply", snowman(), origin=(0, 0, 5)))
    assert subject.bearings.up.tolist() == [0, -1, 0]


def test_up_can_be_stated_and_the_browser_spared(tmp_path):
    def visit(url):
        with BareTab(url) as tab:
            tab.text("draws the 100 that")
            tab.set("Full render", True)
            (_, red_y), _, (_, blue_y) = places(tab.picture())
            assert red_y > blue_y

    view(visit, save_ply(tmp_path / "a.ply", snowman()), "--up", "-z", "--max-splats=100")


def test_a_run_whose_scene_has_moved_shows_its_splats(tmp_path):
    folder = snowman_run(tmp_path)
    shutil.move(tmp_path / "scene", tmp_path / "moved")
    subject = open_subject(folder / "checkpoints/last.ckpt")
    assert subject.photos is None and "data.path=" in subject.notes[0]
    assert subject.bearings.up @ TILTED[:, 2] > 0.99 and overview(subject).any()

    def visit(url):
        (tmp_path / "moved/images/b.png").unlink()
        with BareTab(url) as tab:
            tab.set("Photo", 2)
            tab.text(r"tiles\n.*b\.png")
            tab.set("Photo", 3)
            tab.picture()

    view(visit, folder, f"data.path={tmp_path / 'moved'}")


def test_mistakes_get_one_plain_message(saved_run, tmp_path, capsys, monkeypatch):
    pytest.importorskip("viser")
    (tmp_path / "bad.ply").write_text("ply")
    nerf = torch.load(saved_run / "checkpoints/last.ckpt")
    del nerf["model"]["splats"]
    torch.save(nerf, tmp_path / "nerf.ckpt")

    def refusal(*arguments):
        assert main(["view", "--port=0", *map(str, arguments)]) == 1
        return capsys.readouterr().err

    assert "does not exist" in refusal(tmp_path / "nothing")
    assert "bad.ply" in refusal(tmp_path / "bad.ply")
    assert "a.spz: No such file" in refusal(tmp_path / "a.spz")
    assert "no settings" in refusal(tmp_path / "bad.ply", "seed=1")
    assert "model=nerf" in refusal(tmp_path / "nerf.ckpt")
    assert "65535" in refusal(saved_run, "--port=70000")
    assert "host is empty" in refusal(saved_run, "--host=")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "already in use" in refusal(saved_run, f"--port={busy.getsockname()[1]}")
    with pytest.raises(SystemExit):
        refusal(saved_run, "--up=0,0,0")
    monkeypatch.setitem(sys.modules, "viser", None)
    assert 'pip install ".[viewer]"' in refusal(saved_run)


def test_it_listens_on_loopback_alone(saved_run):
    def visit(url):
        own = psutil.Process().net_connections()
        assert {c.laddr.ip for c in own if url.endswith(f":{c.laddr.port}")} == {"127.0.0.1"}

    view(visit, saved_run)


def test_a_taken_default_port_gives_way_and_nothing_is_shared(monkeypatch):
    pytest.importorskip("viser")
    monkeypatch.setattr("viser._viser.ViserTunnel", lambda *_: pytest.fail("opened a tunnel"))
    with socket.create_server(("127.0.0.1", 0)) as busy:
        monkeypatch.setattr(server, "DEFAULT_PORT", busy.getsockname()[1])
        with server.listening("localhost", None) as viewer:
            assert viewer.get_port() != server.DEFAULT_PORT
            assert viewer.request_share_url() is None
