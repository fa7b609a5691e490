import math

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from splatlab.geometry.bearings import Bearings
from splatlab.viewer.packing import pack
from tests.viewer.scenes import splats

BEARINGS = Bearings(np.array([0, 0, 1.0]), np.array([1.0, 2, 3]), np.array([1.0, 4, 3]))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def packed(request):
    return lambda gaussians, limit=100: pack(
        gaussians.map(lambda values: values.to(request.param)), BEARINGS, limit
    )


@pytest.mark.parametrize("size", [1e-4, 1.0])
def test_fine_and_broad_splats_survive_float16(packed, size):
    sizes, rotation = size * np.array([1.0, 2, 3]), Rotation.from_euler("xyz", (0.3, 0.5, 0.7))
    gaussians = splats([(0.5, 1, -2)], (1.5, 0.2, 0), sizes)
    gaussians.quats[0] = 3 * torch.tensor(np.roll(rotation.as_quat(), 1))
    result, axes = packed(gaussians), rotation.as_matrix() * sizes
    assert np.allclose(result.position + result.scale * result.centers, (0.5, 1, -2))
    covariance = result.covariances[0].astype(float) * result.scale**2
    assert np.allclose(covariance, axes @ axes.T, rtol=0, atol=0.02 * size**2)
    assert result.rgbs.tolist() == [[255, 51, 0]] and result.opacities.tolist() == [[250]]


def test_far_splats_come_nearer_in_order_and_look_the_same(packed):
    distances = np.array([[10.0], [100], [1e4], [1e7]])
    result = packed(splats(BEARINGS.focus + distances * (1, 0, 0), sizes=distances / 20))
    depths = result.centers[:, 0]
    assert (np.diff(depths) > 0).all() and depths[-1] * result.scale < 100
    assert np.allclose(np.sqrt(result.covariances[:, 0, 0].astype(float)) / depths, 0.05, rtol=0.01)


def test_a_limit_keeps_what_covers_most_and_never_what_is_broken(packed):
    sizes = np.array([[0.01], [0.2], [0.3], [0.1], [0.5], [0.5], [0.5]])
    gaussians = splats(BEARINGS.focus + np.arange(7)[:, None] * (0.1, 0, 0), sizes=sizes)
    gaussians.logit_opacities[2] = -4
    gaussians.means[4, 1] = gaussians.quats[5, 0] = gaussians.logit_opacities[6] = math.nan
    for limit, kept in ((2, [1, 3]), (100, [0, 1, 2, 3])):
        result = packed(gaussians, limit)
        assert sorted((result.centers[:, 0] * result.scale * 10).round()) == kept
