import pytest

from tests.data.captures import write_colmap


@pytest.fixture(scope="session")
def scene(tmp_path_factory):
    """Four photos of 48×32 and twelve points. `a.png` is held out."""
    return write_colmap(tmp_path_factory.mktemp("scene"))


@pytest.fixture(autouse=True)
def empty_cwd(tmp_path_factory, monkeypatch):
    cwd = tmp_path_factory.mktemp("cwd")
    monkeypatch.chdir(cwd)
    return cwd


@pytest.fixture
def brief_pose_fits(monkeypatch):
    """For runs whose `psnr_pose_fitted` is not judged. A whole fit takes seconds for each photo."""
    monkeypatch.setattr("splatlab.models.splat.pose_fit._STEPS", 5)


@pytest.fixture(scope="session", autouse=True)
def private_wandb(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp("wandb")))
        yield
