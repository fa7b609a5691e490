import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torchmetrics.functional.image import (
    peak_signal_noise_ratio,
    structural_similarity_index_measure,
)

from splatlab.cli import main
from splatlab.data.colmap_writer import write_colmap
from splatlab.data.demo import DemoOptions, demo_scene
from splatlab.errors import SplatlabError
from splatlab.geometry.alignment import Similarity
from splatlab.geometry.camera import Camera
from splatlab.models.splat.module import SplatModule
from splatlab.run.evaluate import evaluate
from splatlab.run.reopen import reopen
from splatlab.splats.gaussians import Gaussians
from splatlab.training.refined_cameras import refined_cameras
from tests.data import captures
from tests.run.runs import EVENTFUL, metrics_of, run
from tests.splats import untiled


@pytest.fixture(scope="module")
def trained(scene, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    run(scene, out, *EVENTFUL, "data.test_every=2", "model.background=black")
    return out


def module_of(out):
    config, checkpoint, _ = reopen(out)
    return SplatModule.from_config(config, torch.device("cpu"), checkpoint)


def frames(out, photo_id):
    """Render and photo, each `[1, 3, H, W]`."""
    module = module_of(out)
    view = module.evaluate(module.data.whole_view(photo_id))
    return [image.permute(2, 0, 1)[None] for image in (view.rendered, view.photo)]


def test_a_reopened_run_reserves_no_rows_to_grow_into(scene, tmp_path):
    metrics = run(scene, tmp_path, "strategy=guided", "strategy.max_per_pixel=1")
    assert module_of(tmp_path).model.state.capacity == metrics["num_gaussians"]


def test_eval_repeats_the_runs_scores_for_each_view(trained, capsys):
    assert main(["eval", str(trained), "trainer.accelerator=cpu", "data.grid=2"]) == 0
    result, metrics = json.loads((trained / "eval.json").read_text()), metrics_of(trained)
    labels = ("", "_lens", "_color_corrected", "_pose_aligned", "_pose_aligned_color_corrected")
    assert list(result["mean"]) == [name + label for label in labels for name in ("psnr", "ssim")]
    assert result["mean"] == pytest.approx({key: metrics[key] for key in result["mean"]}, abs=1e-4)
    assert metrics["psnr_color_corrected"] > metrics["psnr"] != metrics["psnr_pose_aligned"]

    view, (render, photo) = result["views"]["c.png"], frames(trained, 2)
    psnr = peak_signal_noise_ratio(render, photo, data_range=1.0)
    ssim = structural_similarity_index_measure(render, photo, data_range=1.0)
    assert (view["psnr"], view["ssim"]) == pytest.approx((float(psnr), float(ssim)), abs=1e-4)
    *_, first, second, mean = (line.split() for line in capsys.readouterr().out.splitlines())
    assert [first[0], second[0], mean[0]] == ["a.png", "c.png", "mean"]
    assert second[1:] == [f"{value:.3f}" for key, value in view.items() if "_lens" not in key]


def test_a_moved_scene_can_be_pointed_to(tmp_path):
    metrics = run(captures.write_colmap(tmp_path / "here"), tmp_path / "run")
    (tmp_path / "here").rename(tmp_path / "there")
    with pytest.raises(SplatlabError, match="If the scene has moved"):
        evaluate(tmp_path / "run")
    assert main(["export", str(tmp_path / "run"), "--format", "spz"]) == 0  # needs no scene
    result = evaluate(tmp_path / "run", [f"data.path={tmp_path / 'there'}"])
    assert result["mean"]["psnr"] == pytest.approx(metrics["psnr"], abs=1e-3)


def test_masked_pixels_count_in_no_score(tmp_path):
    """Two scenes that differ only under the held-out photo's mask; another is masked whole."""
    mask = np.zeros((captures.HEIGHT, captures.WIDTH), np.uint8)
    results = []
    for seed in (0, 9):
        scene = captures.write_colmap(tmp_path / f"scene{seed}")
        captures.save(scene / "masks/c.png", mask)
        captures.save(scene / "masks/a.png", mask + np.uint8(255) * (np.arange(48) < 30))
        halves = (captures.noise(0)[:, :30], captures.noise(seed)[:, 30:])
        captures.save(scene / "images/a.png", np.hstack(halves))
        run(scene, tmp_path / f"run{seed}", "data.test_every=2", "model.bilagrid=true")
        results.append(evaluate(tmp_path / f"run{seed}", ["trainer.accelerator=cpu"]))
    assert results[0]["views"] == results[1]["views"]
    assert set(results[0]["views"]["c.png"].values()) == {None}
    assert results[0]["mean"] == results[0]["views"]["a.png"]


@pytest.mark.parametrize("background", [0, 255])
def test_color_correction_leaves_a_plain_background_plain(tmp_path, background):
    scene = captures.write_colmap(tmp_path / "scene")
    for seed, name in enumerate(captures.NAMES):
        photo = np.full((32, 48, 3), background, np.uint8)
        photo[10:22, 17:29] = 100 + captures.noise(seed, (12, 12)) // 8
        captures.save(scene / "images" / name, photo)
    settings = ["model.bilagrid=true", f"model.background={'white' if background else 'black'}"]
    metrics = run(scene, tmp_path / "run", *settings)
    assert metrics["psnr_color_corrected"] > metrics["psnr"]


def test_held_out_cameras_follow_the_drift_of_the_training_poses(scene):
    loaded = captures.load(scene, test_every=4)
    turn = np.array([[0.8, -0.6, 0], [0.6, 0.8, 0], [0, 0, 1]])
    drifted = Similarity(turn, np.array([0.1, 0.2, 0.3]), 1.2).apply(
        np.stack([photo.camera.cam_to_world for photo in loaded.photos])
    )
    cameras = refined_cameras(loaded, torch.from_numpy(drifted[1:]))
    np.testing.assert_allclose([camera.cam_to_world for camera in cameras], drifted, atol=1e-9)


def test_the_ply_seen_from_an_input_camera_is_the_trainers_render(trained):
    vertices = pytest.importorskip("plyfile").PlyData.read(trained / "splats.ply")["vertex"]

    def columns(*names):
        return torch.tensor(np.stack([vertices[name] for name in names], 1), dtype=torch.float64)

    def numbered(stem, count):
        return columns(*(f"{stem}_{index}" for index in range(count)))

    gaussians = Gaussians(
        means=columns("x", "y", "z").requires_grad_(),
        log_scales=numbered("scale", 3),
        quats=numbered("rot", 4),
        logit_opacities=columns("opacity")[:, 0],
        sh_dc=numbered("f_dc", 3)[:, None],
        sh_rest=numbered("f_rest", 45).unflatten(1, (3, 15)).mT,
    )
    pose = captures.ring(4)[0]
    rgb, *_ = untiled.render(
        gaussians, Camera(48, 32, 50, 52, 23, 17, pose), torch.tensor(pose), False
    )
    shown = np.array(Image.open(trained / "renders/a.png"))[:, 48:]
    assert shown.std() > 10
    np.testing.assert_allclose(255 * rgb.clamp(0, 1).detach(), shown, atol=0.6)


def test_export_writes_every_format_and_the_refined_cameras(trained, tmp_path):
    assert main(["export", str(trained), "--out", str(tmp_path)]) == 0
    assert (tmp_path / "splats.ply").read_bytes() == (trained / "splats.ply").read_bytes()
    assert (tmp_path / "splats.splat").stat().st_size == 32 * metrics_of(trained)["num_gaussians"]
    assert (tmp_path / "splats.spz").read_bytes()[:2] == b"\x1f\x8b"

    model = captures.import_pycolmap().Reconstruction(tmp_path / "sparse/0")
    images = {image.name: image for image in model.images.values()}
    assert sorted(images) == list(captures.NAMES)
    np.testing.assert_allclose(images["b.png"].camera.params, [50, 52, 23, 17])
    points = np.array([point.xyz for point in model.points3D.values()])
    np.testing.assert_allclose(np.sort(points, 0), np.sort(captures.POINTS, 0), atol=1e-6)

    trainer = module_of(trained).model
    refined = trainer.refiner.cam_to_world()[0].numpy()  # b.png is the first to train on
    center = images["b.png"].projection_center()
    np.testing.assert_allclose(center, trainer.scene.frame.to_input(refined[:3, 3]), atol=1e-5)
    rotation = images["b.png"].cam_from_world().rotation.matrix()
    np.testing.assert_allclose(rotation.T, refined[:3, :3], atol=1e-6)
    assert 1e-3 < np.linalg.norm(center - captures.ring(4)[1][:3, 3]) < 0.2


def test_exported_cameras_fit_the_users_photos_whatever_size_was_trained(tmp_path):
    scene = captures.write_colmap(
        tmp_path / "scene", cameras=["1 SIMPLE_RADIAL 48 32 50 23 17 0.1"]
    )
    run(scene, tmp_path / "run", "data.downscale=2")
    assert main(["export", str(tmp_path / "run"), "--format", "colmap"]) == 0
    model = captures.import_pycolmap().Reconstruction(tmp_path / "run/export/sparse/0")
    (camera,) = model.cameras.values()
    assert (camera.model.name, camera.width, camera.height) == ("SIMPLE_RADIAL", 48, 32)
    assert camera.params.tolist() == [50, 23, 17, 0.1]


def test_export_completes_bare_names_and_tells_of_a_term_that_colmap_lacks(tmp_path, caplog):
    bare = captures.frames([name.removesuffix(".png") for name in captures.NAMES])
    scene = captures.write_transforms(tmp_path / "scene", captures.transforms(frames=bare, k4=0.01))
    run(scene, tmp_path / "run", "data.random_points=20")
    assert main(["export", str(tmp_path / "run"), "--format", "colmap"]) == 0
    model = captures.import_pycolmap().Reconstruction(tmp_path / "run/export/sparse/0")
    assert {scene / image.name for image in model.images.values()} == {*scene.glob("images/*")}
    assert "lacks k4" in caplog.text


def test_export_does_not_replace_the_scenes_own_model(scene, trained, capsys):
    assert main(["export", str(trained), "--format=colmap", f"--out={scene}", "--overwrite"]) == 1
    assert "the scene's own model" in capsys.readouterr().err
    assert not list(scene.rglob("*.bin"))


def test_training_can_start_from_a_ply(scene, trained, tmp_path):
    start = [f"model.init_ply={trained / 'splats.ply'}", "data.test_every=2"]
    metrics, source = (
        run(scene, tmp_path, *start, "trainer.initial_scores=true"),
        metrics_of(trained),
    )
    assert metrics["initial_psnr"] == pytest.approx(source["psnr"], abs=1e-4)
    assert metrics["num_gaussians"] == source["num_gaussians"]


def test_a_far_or_tiny_scene_trains_as_well(tmp_path):
    demo = demo_scene(DemoOptions(views=9, size=24), on_gpu=False)
    source = captures.load(demo)
    results = []
    for index, (scale, shift) in enumerate([(1, 0), (1, (500_000, 4_000_000, 0)), (0.001, 0)]):
        move = Similarity(np.eye(3), np.broadcast_to(shift, 3), scale)
        cameras = [
            replace(p.camera, cam_to_world=move.apply(p.camera.cam_to_world)) for p in source.photos
        ]
        points = source.points[:200].astype(np.float64) * scale + shift
        scene = tmp_path / f"scene{index}"
        shutil.copytree(demo / "images", scene / "images")
        write_colmap(
            scene / "sparse", captures.names_of(source), cameras, points, source.colors[:200]
        )
        steps = ["trainer.max_steps=25", "trainer.initial_scores=true"]
        results.append(run(scene, tmp_path / f"run{index}", *steps))
    assert results[0]["psnr"] > results[0]["initial_psnr"] + 2
    assert [result["psnr"] for result in results] == pytest.approx(
        [results[0]["psnr"]] * 3, abs=0.02
    )
    assert (tmp_path / "run1/splats.ply.offset.json").exists()
