"""Exporting with the viewer's up direction and crop box, and saving a camera path."""

import html
import json
import shlex

import numpy as np
import pytest

from splatlab.cli import main
from splatlab.viewer.saved import open_subject
from tests.export.commands import stills
from tests.splats.formats.reference import assert_close, read_with_plyfile
from tests.viewer.scenes import FAR, TILTED, places, save_ply, snowman
from tests.viewer.visitors import BareTab, view


@pytest.fixture
def ply(tmp_path):
    return save_ply(tmp_path / "my splats.ply", snowman(TILTED), FAR, 10)


def shown_command(tab):
    return shlex.split(html.unescape(tab.text(r"\nsplatlab (.*)</div>")[1]))


def test_an_export_has_the_box_and_the_up_that_were_set(ply, tmp_path):
    commands = []

    def visit(url):
        with BareTab(url) as tab:
            tab.set("Roll", 180.0)
            tab.set("Crop", True)
            tab.set("Height", [-20, -5.5])  # upside down, only the red ball is that low
            tab.lines("/box")
            tab.set("Full render", True)
            while not np.isnan(places(picture := tab.picture())[1:]).all():
                pass
            assert np.isfinite(places(picture)[0]).all()
            tab.set("Format", "ply")
            tab.set("Write the files", True)
            commands.append(shown_command(tab))

    view(visit, ply)
    exported = read_with_plyfile(tmp_path / "my splats-export/splats.ply")
    assert exported.rows == 40 and (exported.sh_dc[:, 0].argmax(1) == 0).all()
    record = json.loads((tmp_path / "my splats-export/splats.ply.transform.json").read_text())
    np.testing.assert_allclose(record["rotation"] @ TILTED[:, 2], (0, 1, 0), atol=0.02)
    assert main([*commands[0], f"--out={tmp_path / 'again'}"]) == 0
    assert_close(read_with_plyfile(tmp_path / "again/splats.ply").means, exported.means, 1e-3)


def test_a_saved_path_plays_from_its_first_key_frame_to_its_last(ply, tmp_path):
    up, focus, eye = open_subject(ply).bearings
    (tmp_path / "camera_path.json").write_text("mine")
    seen, commands = [], []

    def visit(url):
        with BareTab(url) as tab:
            tab.set("Full render", True)
            tab.picture()
            for count, place in enumerate((eye + up, focus + np.cross(eye - focus, up)), 1):
                tab.look_from(place, focus + 0.3 * up, up)
                seen.append(tab.picture())
                tab.set("Add a key frame", True)
                tab.text(f"{count} key frame")
                tab.lines("/path")
            tab.set("Seconds", 0.2)
            tab.set("Save the path", True)
            commands.append(shown_command(tab))

    view(visit, ply)
    assert (tmp_path / "camera_path.json").read_text() == "mine"
    assert commands[0][:3] == ["render", str(ply), f"--cameras={tmp_path}/camera_path-2.json"]
    frames = stills(ply, tmp_path / "frames", commands[0][2], "--width=160", "--height=120")
    errors = np.abs(frames[:, None].astype(int) - seen).mean((2, 3, 4))
    assert len(frames) == 6 and errors.argmin(0).tolist() == [0, 5] and errors.min(0).max() < 3
