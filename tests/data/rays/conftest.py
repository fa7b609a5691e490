import numpy as np
import pytest

from splatlab.data.rays.photos import TrainingPhotos
from tests.data import captures


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Two scenes. The second's photos are smaller, and one each has alpha, a mask and depth."""
    plain, layered = (tmp_path_factory.mktemp(name) for name in ("plain", "layered"))
    captures.write_colmap(plain)
    captures.write_colmap(layered, size=(24, 16))
    rgba = np.random.default_rng(0).integers(0, 256, (16, 24, 4), np.uint8)
    captures.save(layered / "images/b.png", rgba)
    captures.save(layered / "masks/c.png", 255 * captures.LEFT_HALF[::2, ::2].astype(np.uint8))
    captures.save(layered / "depths/d.png", np.full((16, 24), 4000, np.uint16))
    return TrainingPhotos([captures.load(plain), captures.load(layered, depths=True)])
