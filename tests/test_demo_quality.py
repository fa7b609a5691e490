"""Whole runs on the demo scene, on the CPU. Run with -s to see the figures."""

import numpy as np
import pytest
from lightning import Callback

import splatlab
from splatlab.bilagrid import color_correct
from splatlab.config.loader import compose
from splatlab.data.demo import true_poses
from splatlab.metrics import FrameScores
from splatlab.run.train import train
from tests.geometry.pose_error import pose_error


class Keep(Callback):
    def on_train_end(self, trainer, module):
        self.module = module


@pytest.fixture
def run(tmp_path_factory):
    def run(*overrides):
        quiet = ["trainer.accelerator=cpu", "trainer.val_check_interval=0", "trainer.save=false"]
        out = f"out={tmp_path_factory.mktemp('run')}"
        config, kept = compose([*quiet, "logger=csv", out, *overrides]), Keep()
        return train(config, callbacks=[kept]), kept.module, config

    return run


@pytest.mark.slow
def test_both_tiling_modes_learn_the_demo(run):
    exact, module, _ = run("data.grid=3")
    assert exact["initial_psnr"] < 17 and exact["psnr"] >= 24
    assert exact["num_gaussians"] > len(module.model.scene.points)
    assert module.model.state.params.sh_rest[:, -1].abs().max() > 0.01

    per_tile, *_ = run("data.grid=3", "tiling=per_tile", f"trainer.max_steps={9 * exact['steps']}")
    print(f"exact {exact['psnr']:.2f} dB, per_tile {per_tile['psnr']:.2f} dB")
    assert per_tile["pixels_seen"] == exact["pixels_seen"]
    assert per_tile["psnr"] >= exact["psnr"] - 1.5


def veil(module):
    """The mean opacity, over held-out views, of what hangs between a camera and the subject."""
    scene, gaussians = module.model.scene, module.gaussians()
    opacities = []
    for index in scene.test_ids:
        camera = scene.photos[index].camera
        means = gaussians.means.numpy()
        depths = (means - camera.center) @ camera.cam_to_world[:3, 2]
        nearest = ((scene.points - camera.center) @ camera.cam_to_world[:3, 2]).min()
        before = depths < nearest
        fog = gaussians.map(lambda field, rows=before: field[rows])
        opacities.append(float(splatlab.rasterize(fog, camera).alpha.mean()))
    return np.mean(opacities)


def test_a_background_without_points_makes_no_fog(run):
    scene = ["data.demo.backdrop=true", "data.demo.size=48", "recipe=fast", "trainer.max_steps=300"]
    scene += ["strategy.max_gaussians=3000", "strategy.max_per_pixel=null"]
    seeded, module, _ = run(*scene)
    bare, foggy, _ = run(*scene, "model.seeds.stereo=false", "model.seeds.backdrop=false")
    print(
        f"{seeded['psnr']:.2f} dB, veil {veil(module):.4f}; {bare['psnr']:.2f}, {veil(foggy):.4f}"
    )
    assert seeded["psnr"] > 25 > bare["psnr"] + 5
    assert veil(module) < 0.01 < veil(foggy)


def test_more_steps_score_higher(run):
    scene = ["data.demo.size=32", "data.demo.views=16", "recipe=fast", "strategy.max_per_pixel=0.2"]
    psnrs = [run(*scene, f"trainer.max_steps={steps}")[0]["psnr"] for steps in (1, 60, 300)]
    print(psnrs)
    assert psnrs[0] + 1 < psnrs[1] < psnrs[2] - 1


def corrected_psnr(module):
    psnrs = []
    for photo_id in module.model.scene.test_ids:
        result, scores = module.evaluate(module.data.whole_view(photo_id)), FrameScores()
        scores.add(color_correct(result.rendered, result.photo, eps=0), result.photo)
        psnrs.append(scores.psnr)
    return np.mean(psnrs)


@pytest.mark.slow
def test_the_bilateral_grid_absorbs_exposure_changes(run):
    plain = corrected_psnr(run("data.demo.exposure=0.5")[1])
    metrics, module, _ = run("data.demo.exposure=0.5", "model.bilagrid=true")
    print(f"colour-corrected: {plain:.2f} dB without, {corrected_psnr(module):.2f} dB with")
    assert metrics["psnr_color_corrected"] == pytest.approx(corrected_psnr(module), abs=0.01)
    assert metrics["psnr_color_corrected"] >= plain + 1


@pytest.mark.slow
def test_refinement_halves_the_pose_error(run):
    noisy = ["data.demo.pose_noise=0.02", "trainer.max_steps=800"]
    _, module, config = run(*noisy, "model.pose_opt=true", "trainer.pose_fitted_scores=false")
    scene = module.model.scene
    true = true_poses(config.data.demo, on_gpu=False)[list(scene.train_ids)]
    given = np.stack([scene.photos[i].camera.cam_to_world for i in scene.train_ids])
    before = pose_error(given, true)
    after = pose_error(module.model.refiner.cam_to_world().numpy(), true)
    print(f"{before} to {after}")
    assert after.position <= before.position / 2
    assert after.rotation_degrees <= before.rotation_degrees / 2
