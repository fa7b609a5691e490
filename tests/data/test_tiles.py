import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from splatlab.data.coarse import CoarseToFine, shrunk
from splatlab.data.pixels import Pixels
from splatlab.data.tiles import check_grid, largest_grid, make_view
from splatlab.data.tiling import PerTileTiling
from splatlab.errors import SplatlabError
from tests.splats import cases


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(width=st.integers(11, 150), height=st.integers(11, 150), data=st.data())
def test_tiles_hold_each_pixel_once_in_row_major_order(width, height, data):
    camera = cases.random_camera(width, height)
    grid = data.draw(st.integers(1, largest_grid(camera)))
    pixels = cases.random_pixels(camera, extras=True)
    tiles = make_view(0, camera, pixels, grid).tiles
    points = np.random.default_rng(0).normal(0, 0.5, (5, 3))

    owners = torch.zeros(height, width)
    for tile in tiles:
        owners[tile.own.slices] += 1
        assert min(tile.own.width, tile.own.height) >= 11
        assert (tile.camera.height, tile.camera.width) == tile.pixels.rgb.shape[:2]
        for crop, layer in zip(tile.pixels, pixels, strict=True):
            assert torch.equal(crop, layer[tile.box.slices])
        expected = camera.project(points) - (tile.box.x0, tile.box.y0)
        np.testing.assert_allclose(tile.camera.project(points), expected, atol=1e-9)
    assert (owners == 1).all()
    corners = [(tile.own.y0, tile.own.x0) for tile in tiles]
    assert len(tiles) == grid * grid
    assert corners == sorted(corners)


def test_a_per_tile_view_is_a_crop_that_knows_its_place():
    camera = cases.random_camera(50, 40)
    pixels = cases.random_pixels(camera)
    view = PerTileTiling().view(7, camera, pixels, grid=3, index=5)
    (tile,) = view.tiles
    assert view.in_photo(tile.box) == view.region == (33, 13, 50, 27)
    assert view.photo_size == (50, 40)
    assert (view.camera.cx, view.camera.fx) == (camera.cx - 33, camera.fx)
    assert torch.equal(tile.pixels.rgb, pixels.rgb[13:27, 33:])
    assert view.counts == (17 * 14, 7 * 4, 0)


def test_too_fine_a_grid_is_refused_with_the_largest():
    camera = cases.random_camera(96, 60)
    check_grid(5, camera, "a.png")
    with pytest.raises(SplatlabError, match=r"a\.png.*largest grid is 5"):
        check_grid(6, camera, "a.png")


def test_coarse_photos_grow_to_full_size():
    coarse = CoarseToFine(start=0.25, until=0.5)
    assert [coarse.scale(p) for p in (0, 0.25, 0.5, 0.9)] == [0.25, 0.5, 1, 1]


def test_shrinking_weighs_colour_by_alpha_and_keeps_masked_pixels_out():
    camera = cases.random_camera(4, 2)
    rgb = torch.tensor([[200, 0, 50, 150]] * 2, dtype=torch.uint8)[..., None].repeat(1, 1, 3)
    alpha = torch.tensor([[254, 0, 255, 255]] * 2, dtype=torch.uint8)
    mask = torch.tensor([[True, True, True, False], [True] * 4])
    small, pixels = shrunk(camera, Pixels(rgb, alpha, mask), 0.5)
    assert (small.width, small.fx) == (2, camera.fx / 2)
    assert pixels.rgb[0, :, 0].tolist() == [200, 100]
    assert pixels.alpha.tolist() == [[127, 255]]
    assert pixels.mask.tolist() == [[True, False]]


def test_a_large_photo_starts_smaller_and_stays_small_for_longer():
    coarse = CoarseToFine(start=0.5, until=0.4, megapixels=1)
    assert [coarse.scale(p, 10**6) for p in (0, 0.2, 0.4)] == [0.5, 2**-0.5, 1]
    assert [coarse.scale(p, 16 * 10**6) for p in (0, 0.33, 0.65)] == [0.25, 0.5, 1]
