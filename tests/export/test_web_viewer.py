"""Getting the page's viewer with the real npm, from a registry on loopback."""

import json
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from splatlab.export import web_viewer
from tests.export.commands import export
from tests.viewer.scenes import save_ply, snowman


@pytest.fixture(autouse=True)
def nothing_cached(viewer_package, tmp_path, monkeypatch):
    monkeypatch.delenv("SPLATLAB_WEB_VIEWER")
    monkeypatch.setenv("SPLATLAB_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Where the registry looks for the package's file."""
    if not shutil.which("npm"):
        pytest.skip("needs npm")
    root, (name, _, version) = tmp_path / "registry", web_viewer.PACKAGE.rpartition("@")
    (root / name).parent.mkdir(parents=True)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=root)) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        release = {"name": name, "version": version, "dist": {"tarball": f"{address}/viewer.tgz"}}
        (root / name).write_text(json.dumps({"name": name, "versions": {version: release}}))
        monkeypatch.setenv("npm_config_registry", address)
        monkeypatch.setenv("npm_config_noproxy", "127.0.0.1")
        monkeypatch.setenv("npm_config_cache", str(tmp_path / "npm"))
        monkeypatch.setenv("npm_config_prefer_online", "true")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield root / "viewer.tgz"
        server.shutdown()


def test_it_is_downloaded_once_and_checked(served, viewer_package, tmp_path, capsys):
    ply = save_ply(tmp_path / "a.ply", snowman())
    assert export(ply, tmp_path / "out", "--format=ply,html") == 1
    assert "E404" in capsys.readouterr().err

    package = viewer_package.read_bytes()
    served.write_bytes(package[:4] + b"time" + package[8:])  # still a sound gzip file
    assert export(ply, tmp_path / "out", "--format=ply,html") == 1
    assert "wrong checksum" in capsys.readouterr().err and not (tmp_path / "out").exists()

    shutil.rmtree(tmp_path / "npm")
    served.write_bytes(package)
    first = web_viewer.load_web_viewer()
    shutil.rmtree(tmp_path / "npm")
    served.unlink()
    assert web_viewer.load_web_viewer() == first and "MIT" in first.licences


def test_without_npm_the_error_names_both_remedies(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert export(save_ply(tmp_path / "a.ply", snowman()), tmp_path / "out", "--format=html") == 1
    message = capsys.readouterr().err
    assert "Install Node.js" in message and "set SPLATLAB_WEB_VIEWER" in message
