import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splatlab.data.lens import COLMAP_MODELS, Lens, source_map, valid_box
from splatlab.errors import SplatlabError
from tests.data.captures import decoded, import_pycolmap, load, noise, save, write_colmap

pycolmap = import_pycolmap()

REFUSED = [model for model, names in COLMAP_MODELS.items() if "?" in names]
SUPPORTED = [model for model in COLMAP_MODELS if model not in (*REFUSED, "EQUIRECTANGULAR")]
WIDTH, HEIGHT = 120, 80


def random_camera(model, seed, strength=0.04):
    rng = np.random.default_rng(seed)
    camera = pycolmap.Camera.create_from_model_name(1, model, 100.0, WIDTH, HEIGHT)
    params = camera.params + rng.uniform(-6, 6, len(camera.params))
    extra = list(camera.extra_params_idxs())
    params[extra] = rng.uniform(-strength, strength, len(extra))
    camera.params = params
    return camera


def test_the_table_has_colmaps_ids_and_parameter_counts():
    for model_id, (model, names) in enumerate(COLMAP_MODELS.items()):
        camera = pycolmap.Camera.create_from_model_name(1, model, 100.0, WIDTH, HEIGHT)
        assert (int(camera.model), len(camera.params)) == (model_id, len(names.split()))


@pytest.mark.parametrize("model", SUPPORTED)
def test_each_model_projects_as_pycolmap_does(model):
    for seed in range(5):
        camera = random_camera(model, seed, strength=0.2)
        lens = Lens.from_colmap(model, WIDTH, HEIGHT, list(camera.params))
        slopes = np.vstack([np.random.default_rng(seed).uniform(-0.8, 0.8, (50, 2)), [0, 0]])
        pinhole = slopes * (lens.fx, lens.fy) + (lens.cx, lens.cy)
        expected = camera.img_from_cam(np.column_stack([slopes, np.ones(51)]))
        np.testing.assert_allclose(np.column_stack(lens.distort(*pinhole.T)), expected, atol=1e-9)


def pixel_centers(width, height):
    return np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1).reshape(-1, 2) + 0.5


def pattern(slopes):
    """A smooth colour for each direction; it changes by about 10 levels a pixel."""
    x, y = slopes.T
    return 127.5 + 100 * np.column_stack([np.sin(10 * x), np.sin(10 * y), np.sin(7 * (x + y))])


@pytest.mark.parametrize("downscale", [1, 2])
@pytest.mark.parametrize("model", SUPPORTED)
def test_an_undistorted_photo_shows_what_its_pinhole_camera_sees(tmp_path, model, downscale):
    lens = random_camera(model, seed=3)
    line = f"1 {model} {WIDTH} {HEIGHT} {' '.join(map(str, lens.params))}"
    write_colmap(tmp_path, ["a.png"], cameras=[line])
    photo = pattern(lens.cam_from_img(pixel_centers(WIDTH, HEIGHT))).reshape(HEIGHT, WIDTH, 3)
    save(tmp_path / "images/a.png", photo.round().astype(np.uint8))

    camera, pixels = decoded(tmp_path, downscale=downscale, test_every=0)
    slopes = (pixel_centers(camera.width, camera.height) - (camera.cx, camera.cy)) / (
        camera.fx,
        camera.fy,
    )
    error = np.abs(pixels.rgb.reshape(-1, 3) - pattern(slopes))
    assert error.mean() < 0.7 and error.max() < 3  # half a pixel off would give a mean of 3
    assert pixels.mask is None
    assert camera.width * camera.height > 0.75 * WIDTH * HEIGHT / downscale**2


def test_zero_distortion_resamples_nothing(tmp_path):
    camera, pixels = decoded(
        write_colmap(tmp_path, cameras=["1 OPENCV 48 32 50 52 20.3 11.7 0 0 0 0"])
    )
    np.testing.assert_array_equal(pixels.rgb, noise(0))
    assert (camera.cx, camera.cy) == (20.3, 11.7)


@pytest.mark.parametrize("k", [-0.12, -0.03, 0.03, 0.2])
def test_the_view_is_about_as_large_as_colmaps_undistorter_makes_it(k):
    params = [1000, 610, 395, k]
    camera = pycolmap.Camera(model="SIMPLE_RADIAL", width=1200, height=800, params=params)
    expected = pycolmap.undistort_camera(pycolmap.UndistortCameraOptions(), camera)
    box = valid_box(Lens.from_colmap("SIMPLE_RADIAL", 1200, 800, params))
    assert box.width == pytest.approx(expected.width, rel=0.02)
    assert box.height == pytest.approx(expected.height, rel=0.02)


@settings(derandomize=True, max_examples=80, deadline=None, database=None)
@given(st.sampled_from(SUPPORTED), st.integers(0, 2**32), st.sampled_from([0.001, 0.05, 0.5]))
def test_every_pixel_of_the_view_has_one_source(model, seed, strength):
    lens = Lens.from_colmap(model, WIDTH, HEIGHT, list(random_camera(model, seed, strength).params))
    try:
        x, y = source_map(lens)
    except SplatlabError:
        assert strength == 0.5
        return
    assert min(x.min(), y.min()) > -0.1 and x.max() < WIDTH - 0.9 and y.max() < HEIGHT - 0.9
    assert np.diff(x, axis=1).min() > -0.1 and np.diff(y, axis=0).min() > -0.1


@pytest.mark.parametrize("model", REFUSED)
def test_other_models_are_refused_by_name_with_a_remedy(tmp_path, model):
    params = " ".join(["1"] * len(COLMAP_MODELS[model].split()))
    write_colmap(tmp_path, cameras=[f"1 {model} 48 32 {params}"])
    with pytest.raises(SplatlabError, match=f"line 1: .* {model} is not supported; export"):
        load(tmp_path)
