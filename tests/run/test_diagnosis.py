"""The photos are the model's own renders with a little noise, and some of them get a flaw."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation

from splatlab.config.loader import compose
from splatlab.data.pixels import Pixels
from splatlab.data.tiles import make_view
from splatlab.models.splat.module import SplatModule
from splatlab.run.diagnosis import diagnose
from splatlab.training.scoring import score_views

SMALL = ["recipe=demo", "data.demo.views=9", "data.demo.size=32", "data.test_every=9"]


def darker(render):
    return 0.6 * render()


def turned(render):
    return render(degrees=1.0)


def blurred(render):
    padded = F.pad(render().permute(2, 0, 1), (3,) * 4, mode="replicate")
    return F.avg_pool2d(padded, 7, stride=1).permute(1, 2, 0)


def occluded(render):
    photo = render()
    photo[12:20, 12:20] = 1 - photo[12:20, 12:20].round()
    return photo


def noisy(render):
    return render() + 0.1 * torch.randn(32, 32, 3)


@pytest.fixture(scope="module")
def module():
    module = SplatModule.from_config(compose([*SMALL, "model.exposure=true"]), torch.device("cpu"))
    params = module.model.state.params
    params.log_scales.sub_(0.7)  # detail, without which no flaw of pose or focus would show
    params.logit_opacities.fill_(2)
    return module


@pytest.fixture
def findings(module, monkeypatch):
    def view_with(flaw, photo_id):
        view = module.data.whole_view(photo_id)

        def render(degrees=0):
            turn = np.eye(4)
            turn[:3, :3] = Rotation.from_rotvec([0, degrees, 0], degrees=True).as_matrix()
            camera = replace(view.camera, cam_to_world=view.camera.cam_to_world @ turn)
            return module.evaluate(replace(view, camera=camera)).rendered

        photo = (flaw(render) + 0.01 * torch.randn(32, 32, 3)).clamp(0, 1)
        return make_view(photo_id, view.camera, Pixels((255 * photo).round().byte()), 1)

    def find(flaws, steps=1000):
        torch.manual_seed(0)
        views = [view_with(flaws.get(i, lambda render: render()), i) for i in range(9)]
        monkeypatch.setattr(module.data, "whole_view", views.__getitem__)
        monkeypatch.setattr(module.model, "steps_done", steps)
        diagnosis = diagnose(module, score_views(module))
        return diagnosis and diagnosis.findings

    return find


def test_a_sound_capture_has_no_findings(findings):
    assert findings({}) == []


def test_a_short_run_is_not_judged(findings):
    assert findings({3: darker}, steps=20) is None


@pytest.mark.parametrize(
    ("flaw", "cause"),
    [(darker, "exposure or white"), (turned, "pose is"), (blurred, "blurred"), (occluded, "moved")],
)
def test_a_photo_that_fits_badly_is_named_with_its_cause(module, findings, flaw, cause):
    (finding,) = findings({3: flaw})
    _, line = finding.splitlines()
    assert module.model.scene.photos[3].name in line and cause in line


@pytest.mark.parametrize(
    ("flaw", "stops", "causes"),
    [
        (darker, 0.3, {"exposure"}),
        (darker, 0, {"overlap"}),  # as fog would look
        (noisy, 0, {"overlap"}),
        (noisy, 0.3, {"exposure", "overlap"}),
    ],
)
def test_a_wide_gap_is_told_with_its_cause(module, findings, monkeypatch, flaw, stops, causes):
    gains = stops * np.log(2) * torch.tensor([[-1.0] * 4, [1.0] * 4])
    monkeypatch.setattr(type(module.model.response), "exposures", gains)
    (finding,) = findings({0: flaw})
    assert "held-out ones only" in finding and ("±0.30 stops" in finding) == bool(stops)
    assert {word for word in ("exposure", "overlap") if word in finding} == causes
