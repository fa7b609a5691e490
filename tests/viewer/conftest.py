import pytest

from tests.data.captures import write_colmap
from tests.viewer.scenes import snowman_run


@pytest.fixture(scope="session")
def scene(tmp_path_factory):
    return write_colmap(tmp_path_factory.mktemp("scene"))


@pytest.fixture(scope="session")
def saved_run(tmp_path_factory):
    return snowman_run(tmp_path_factory.mktemp("snowman"))
