import os
import sys
from pathlib import Path

import pytest

from splatlab.export import web_viewer
from tests.viewer.scenes import snowman_run

NODE_FOLDER = Path(sys.prefix, "node")  # where .ci/run installs npm's packages


@pytest.fixture(scope="session")
def snowman(tmp_path_factory):
    return snowman_run(tmp_path_factory.mktemp("snowman"))


@pytest.fixture
def viewer_package(monkeypatch):
    name = f"playcanvas-supersplat-viewer-{web_viewer.VERSION}.tgz"
    package = Path(os.environ.get("SPLATLAB_WEB_VIEWER") or NODE_FOLDER / name)
    if not package.is_file():
        pytest.skip(f"needs {package}: see .ci/run")
    monkeypatch.setenv("SPLATLAB_WEB_VIEWER", str(package))
    return package
