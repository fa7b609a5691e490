import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from splatlab.geometry.alignment import Similarity
from splatlab.geometry.camera import Camera
from splatlab.geometry.upright import look_at
from splatlab.sfm.gps import find_sites, georeference
from splatlab.sfm.pairs import likely_pairs

ARBITRARY = Similarity(Rotation.from_rotvec((1, 2, 0.5)).as_matrix(), np.array([3, 1, 2]), 0.02)
GRID = np.array([(30 * x, 30 * y, 50) for x in range(8) for y in range(8)], float)
LINE = np.array([(10 * x, 0, 2) for x in range(30)], float)


def placed(sites, forward, noise):
    """The true poses, and what becomes of them when the first tag is a kilometre off."""
    poses = np.stack([look_at(site, site + forward, np.array([0, 0, 1.0])) for site in sites])
    tags = sites + np.random.default_rng(0).normal(0, noise, sites.shape)
    tags[0], tags[1] = 1000, np.nan
    arbitrary = ARBITRARY.apply(poses)
    found = georeference([Camera(4, 3, 4, 4, 2, 1.5, pose) for pose in arbitrary], tags)
    return poses, found and found.to_metres.apply(arbitrary)


@pytest.mark.parametrize(
    ("sites", "forward"),
    [(GRID, (0, 0.01, -1)), (LINE, (1, 0, 0)), (LINE, (0, 1, 0)), (LINE, (0.01, 0, -1))],
    ids=["survey", "street", "facade", "corridor"],
)
def test_cameras_end_in_metres_and_upright(sites, forward):
    true, found = placed(sites, forward, noise=2)
    assert np.abs(found - true)[:, :3, 3].max() < 3
    assert np.abs(found - true)[:, :3, :3].max() < 0.03


def test_tags_as_rough_as_the_scene_is_large_give_no_scale():
    assert placed(GRID / 50, (0, 1, -1), noise=3)[1] is None
    assert placed(GRID * 0 + 5, (0, 1, -1), noise=0)[1] is None


def test_sites_are_in_metres_across_the_date_line_and_without_altitudes():
    longitudes = [179.998, 179.999, 180, -179.999, -179.998]
    sites = find_sites([*((0, longitude, np.nan) for longitude in longitudes), None])
    assert sites.metres[:5, 0] == pytest.approx(111.32 * np.arange(-2, 3), abs=0.01)
    assert np.abs(sites.metres[:5, 1:]).max() < 0.01 and np.isnan(sites.metres[5]).all()


@pytest.mark.parametrize(("scale", "is_survey"), [(1, True), (0.02, False)])
def test_a_survey_is_paired_by_place(scale, is_survey):
    sites = scale * np.random.default_rng(0).permutation(GRID)
    pairs = likely_pairs(len(sites), lambda _: np.empty((0, 128), np.uint8), sites)
    distances = np.linalg.norm(sites[:, None] - sites, axis=2)
    neighbours = {(i, j) for i, j in np.argwhere(distances < 45 * scale).tolist() if i < j}
    assert (neighbours <= pairs) == is_survey
