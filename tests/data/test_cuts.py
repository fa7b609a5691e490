import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import splatlab
from splatlab.corrections.base import Crop, StepEnd
from splatlab.corrections.bilateral_grid import GridConfig
from splatlab.corrections.poses import PoseConfig, PoseRefiner
from splatlab.corrections.shared_grids import SharedGrids
from splatlab.data import images
from splatlab.data.cache import PhotoCache
from splatlab.data.cuts import field_of_view
from splatlab.data.decode import decode
from splatlab.data.lens import Lens
from splatlab.data.options import SceneOptions
from splatlab.data.rays.photos import TrainingPhotos
from splatlab.geometry.camera import Poses
from splatlab.models.nerf.corrections import RayGrids, RayPoses
from tests.data.captures import NAMES, frames, import_pycolmap, load, ring, save, write_colmap

pycolmap = import_pycolmap()

PANORAMA = "EQUIRECTANGULAR 192 96 192 96"
ACTION_CAMERA = "OPENCV_FISHEYE 160 90 66 67 79 46 0.03 -0.01 0 0"  # 136° across
CIRCULAR = "SIMPLE_FISHEYE 120 120 33 60 60"  # 208° across


def pixel_centers(width, height):
    return np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1).reshape(-1, 2) + 0.5


def photo_rays(line):
    """`[H, W, 3]`, by COLMAP itself where it reaches: its fisheyes end at 90°."""
    model, *numbers = line.split()
    width, height, *params = map(float, numbers)
    pixels = pixel_centers(int(width), int(height))
    if line == CIRCULAR:
        offsets = (pixels - 60) / 33
        angles = np.linalg.norm(offsets, axis=1, keepdims=True)
        rays = np.hstack([offsets * np.sin(angles) / angles, np.cos(angles)])
    else:
        camera = pycolmap.Camera(model=model, width=int(width), height=int(height), params=params)
        rays = np.array([camera.cam_ray_from_img(pixel) for pixel in pixels])
    return rays.reshape(int(height), int(width), 3)


def view_rays(camera):
    """`[H, W, 3]` in the world, 1 long along the camera's axis."""
    pixels = pixel_centers(camera.width, camera.height) - (camera.cx, camera.cy)
    local = np.column_stack([pixels / (camera.fx, camera.fy), np.ones(len(pixels))])
    return (local @ camera.cam_to_world[:3, :3].T).reshape(camera.height, camera.width, 3)


def sky(rays):
    return 127.5 + 100 * np.sin(5 * rays / np.linalg.norm(rays, axis=-1, keepdims=True))


def write_wide(root, line, is_lit=True):
    write_colmap(root, cameras=[f"1 {line}"])
    rays = photo_rays(line)
    for name, pose in zip(NAMES, ring(4), strict=True):
        photo = sky(rays @ pose[:3, :3].T) * np.expand_dims(is_lit, -1)
        save(root / "images" / name, photo.round().astype(np.uint8))
    return rays


def worst_error(photo):
    pixels = decode(photo.source)
    error = np.abs(pixels.rgb.numpy() - sky(view_rays(photo.camera)))
    return np.quantile(error if pixels.mask is None else error[pixels.mask], 0.99)


@pytest.mark.parametrize(("line", "count"), [(PANORAMA, 6), (ACTION_CAMERA, 2), (CIRCULAR, 9)])
def test_the_views_show_every_pixel_of_the_photo_in_its_true_direction(tmp_path, line, count):
    rays = write_wide(tmp_path, line).reshape(-1, 3) @ ring(4)[0][:3, :3].T
    scene = load(tmp_path)
    assert (scene.test_ids, len(scene.train_ids)) == (tuple(range(count)), 3 * count)
    assert f"4 used, 0 skipped; {4 * count} views" in scene.summary()
    assert "3 train, 1 held out" in scene.summary()
    shown = np.zeros(len(rays), bool)
    for photo in scene.photos[:count]:
        assert (
            photo.shot == "a.png" and worst_error(photo) < 3
        )  # half a pixel off would give 4 to 8
        camera = photo.camera
        pixels = camera.project(camera.center + rays)
        inside = ((pixels >= 0) & (pixels <= (camera.width, camera.height))).all(1)
        shown |= inside & (rays @ camera.cam_to_world[:3, 2] > 0)
    assert shown.all()
    assert [p.name for p in load(tmp_path, downscale=2).photos] == [p.name for p in scene.photos]


@pytest.mark.parametrize("fields", [{"camera_model": "EQUIRECTANGULAR"}, {"latlong": True}])
def test_a_panorama_in_transforms_json_needs_no_intrinsics(tmp_path, fields):
    write_wide(tmp_path, PANORAMA)
    (tmp_path / "transforms.json").write_text(json.dumps(fields | {"frames": frames()}))
    scene = load(tmp_path / "transforms.json")
    assert len(scene.photos) == 24 and max(map(worst_error, scene.photos[:6])) < 3


def test_the_black_corners_of_a_circular_fisheye_are_masked(tmp_path):
    write_wide(tmp_path, CIRCULAR, is_lit=photo_rays(CIRCULAR)[..., 2] > np.cos(np.radians(95)))
    scene = load(tmp_path)
    assert 180 < field_of_view(scene.photos[0].source.lens)[0] < 190
    assert max(map(worst_error, scene.photos[:9])) < 5
    assert field_of_view(load(tmp_path, fisheye_fov=150).photos[0].source.lens) == (150, 150)


@pytest.mark.parametrize(("radius", "views"), [(30, 1), (40, 4)])
def test_nerfstudios_crop_radius_is_a_mask(tmp_path, radius, views):
    write_wide(tmp_path, CIRCULAR)
    lens = {"camera_model": "OPENCV_FISHEYE", "fl_x": 33, "fisheye_crop_radius": radius}
    (tmp_path / "transforms.json").write_text(json.dumps(lens | {"frames": frames()}))
    scene = load(tmp_path / "transforms.json")
    assert len(scene.test_ids) == views
    rays = view_rays(scene.photos[0].camera)
    angles = np.arccos(rays @ ring(4)[0][:3, 2] / np.linalg.norm(rays, axis=2))
    assert (decode(scene.photos[0].source).mask.numpy() == (angles < radius / 33)).mean() > 0.999


@pytest.mark.parametrize("line", [PANORAMA, ACTION_CAMERA])
def test_masks_and_depth_are_cut_with_the_photo(tmp_path, line):
    rays = write_wide(tmp_path, line)
    save(tmp_path / "masks/a.png", rays[..., 1] < 0.2)
    (tmp_path / "depths").mkdir()
    sphere = np.full(rays.shape[:2], 5.0) if line == PANORAMA else 5 * rays[..., 2]
    np.save(tmp_path / "depths/a.npy", sphere)
    scene = load(tmp_path, depths=True)
    for photo in (scene.photos[i] for i in scene.test_ids):
        pixels, own = decode(photo.source), view_rays(photo.camera)
        lengths, mask = np.linalg.norm(own, axis=2), pixels.mask.numpy()
        assert (own @ ring(4)[0][:3, 1] / lengths)[mask].max(initial=0) < 0.21
        np.testing.assert_allclose(
            (pixels.depth.numpy() * lengths)[mask], 5 * scene.frame.scale, 0.05
        )


def test_a_photo_is_read_once_for_all_its_views(tmp_path, monkeypatch):
    write_wide(tmp_path, PANORAMA)
    cache, reads, read = PhotoCache(load(tmp_path), SceneOptions()), [], images.read_color
    monkeypatch.setattr(images, "read_color", lambda *a, **k: reads.append(a) or read(*a, **k))
    cache.warm()
    assert len({cache[i].rgb.sum().item() for i in range(24)}) > 4 and len(reads) == 4


def test_a_polynomial_that_turns_back_shows_no_pixel_twice():
    lens = Lens.from_colmap("SIMPLE_RADIAL_FISHEYE", 200, 200, [50, 100, 100, -0.1])
    assert 190 < field_of_view(lens)[0] < 2 * np.degrees((1 / 0.3) ** 0.5)
    assert field_of_view(replace(lens, terms=()))[0] == pytest.approx(np.degrees(4), abs=0.2)


@pytest.fixture(scope="module")
def panoramas(tmp_path_factory):
    write_wide(root := tmp_path_factory.mktemp("panoramas"), PANORAMA)
    return load(root)


def assert_only_the_second_shot_moved_as_one(scene, refined):
    given = np.stack([scene.photos[i].camera.cam_to_world for i in scene.train_ids])
    moves = (refined.detach().double().numpy() @ np.linalg.inv(given)).reshape(3, 6, 4, 4)
    assert np.abs(moves - moves[:, :1]).max() < 1e-6
    turns = Rotation.from_matrix(moves[:, 0, :3, :3]).magnitude()
    assert turns[1] > 1e-4 and turns[[0, 2]].max() < 1e-6


def test_panoramas_train_and_score_with_the_default_recipe(panoramas, tmp_path):
    scene = panoramas.reconstruction.parents[1]
    short = ["trainer.max_steps=2", "data.random_points=100", "logger=csv"]
    run = splatlab.train(f"data.path={scene}", f"out={tmp_path}", *short)
    assert run.metrics["psnr_lens"] == run.metrics["psnr"] > 0


def test_the_views_of_a_photo_share_its_pose(panoramas):
    like = torch.zeros(0, dtype=torch.float64)
    refiner = PoseRefiner.of_scene(panoramas, PoseConfig(image_lr=0.01), like, use_cuda=False)
    refiner.begin([9])
    grads = Poses(torch.arange(16.0).view(1, 4, 4).double() ** 2, like.new_ones(1, 3))
    refiner.update(StepEnd(0, 0, torch.zeros(1), pose_grads=grads))
    assert_only_the_second_shot_moved_as_one(panoramas, refiner.cam_to_world())

    of_rays = RayPoses(TrainingPhotos([panoramas]), PoseConfig())
    of_rays.deltas.data[1] = 0.1
    assert_only_the_second_shot_moved_as_one(panoramas, of_rays.cam_to_world())


def test_the_views_of_a_photo_share_its_bilateral_grid(panoramas):
    grids = SharedGrids(panoramas, GridConfig(), torch.zeros(0), use_cuda=False)
    assert len(grids.grids) == len(RayGrids(TrainingPhotos([panoramas]), GridConfig(), False).grids)
    grids.grids[1, :, :, :8] *= 2  # the upper half of the second photo
    camera, gains = panoramas.photos[0].camera, {}
    for view, index in enumerate(panoramas.train_ids):
        grids.begin([view])
        grey = torch.full((camera.height, camera.width, 3), 0.25)
        rgb, _ = grids.apply(0, grey, Crop(camera.frame, (camera.width, camera.height)))
        gains[panoramas.photos[index].name] = round(4 * rgb.mean().item(), 1)
    changed = {name: gain for name, gain in gains.items() if gain != 1}
    sides = {f"c.png.{side}": 1.5 for side in ("front", "back", "left", "right")}
    assert changed == sides | {"c.png.up": 2}
