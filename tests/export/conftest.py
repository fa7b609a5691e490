import os
from pathlib import Path

import pytest

from tests.viewer.scenes import snowman_run


@pytest.fixture(scope="session")
def snowman(tmp_path_factory):
    return snowman_run(tmp_path_factory.mktemp("snowman"))


@pytest.fixture
def viewer_package():
    if not (package := Path(os.environ["SPLATLAB_WEB_VIEWER"])).is_file():
        pytest.skip(f"needs {package}: see .ci/run")
    return package
