from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from splatlab.config.loader import compose
from splatlab.data.pixels import Pixels
from splatlab.data.tiles import make_view
from splatlab.models.splat.module import SplatModule
from splatlab.training.pictures import render_path
from splatlab.training.scoring import score_views

SMALL = ["recipe=demo", "data.demo.views=9", "data.demo.size=32", "data.test_every=9"]


def untrained(*overrides):
    module = SplatModule.from_config(compose([*SMALL, *overrides]), torch.device("cpu"))
    return module, module.data.whole_view(module.model.scene.test_ids[0])


def hold_out(module, view, photo):
    """Replaces the held-out photo by an image `[H, W, 3]` in 0..1."""
    pixels = Pixels((255 * photo).round().byte())
    module.data.val_dataloader = lambda: [make_view(view.photo_id, view.camera, pixels, view.grid)]


def test_the_lens_scores_apply_the_learnt_vignetting():
    module, view = untrained("model.vignetting=true", "data.grid=2")
    state = module.model.response.state_dict()
    module.model.response.load_state_dict({k: v - 0.5 for k, v in state.items()})
    gain = module.model.lens_gain(view, view.camera.frame)
    assert gain.min() < 0.7
    hold_out(module, view, module.evaluate(view).rendered * gain)
    scores = score_views(module).mean
    assert scores["psnr"] < 35 and 55 < scores["psnr_lens"] <= scores["psnr_color_corrected"]
    assert scores["ssim"] < 0.999 < scores["ssim_lens"]


def test_the_pose_fitted_score_recovers_a_wrong_held_out_pose():
    module, view = untrained("model.pose_opt=true")
    turn = np.eye(4)
    turn[:3, :3] = Rotation.from_rotvec([0, 0.5, 0], degrees=True).as_matrix()
    true = replace(view.camera, cam_to_world=view.camera.cam_to_world @ turn)
    hold_out(module, view, module.evaluate(replace(view, camera=true)).rendered)
    scores = score_views(module).mean
    assert scores["psnr_lens"] == scores["psnr"] == pytest.approx(scores["psnr_pose_aligned"], 1e-3)
    assert scores["psnr_pose_fitted"] > scores["psnr"] + 5
    assert "psnr_pose_fitted" not in score_views(module, pose_fitted=False).mean


def test_the_longest_photo_names_get_renders_of_their_own(tmp_path):
    paths = [render_path(tmp_path, f"{'é' * 125}{n}.jpg") for n in "ab"]
    for path in paths:
        path.touch(exist_ok=False)
    assert render_path(tmp_path, "left/a.jpg") == tmp_path / "left/a.jpg.png"
