"""The demo through a fisheye and as panoramas, scored on the pinhole demo's held-out photos."""

import pytest

from splatlab.config.loader import compose
from splatlab.run.train import train

# Wide lenses start more slowly: after 60 steps, the panorama is still 1.5 dB behind.
SMALL = ["data.demo.size=24", "data.demo.views=16", "trainer.max_steps=120"]


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(["trainer.accelerator=cpu", *SMALL], id="cpu"),
        pytest.param([], id="gpu", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.slow
def test_wide_lenses_score_within_a_decibel_of_the_pinhole(tmp_path, settings):
    quiet = ["trainer.val_check_interval=0", "trainer.save=false", "logger=csv"]
    pinhole, *wide = (
        train(compose([*quiet, *settings, f"data.demo.lens={lens}", f"out={tmp_path / lens}"]))
        for lens in ("pinhole", "fisheye", "panorama")
    )
    print([round(metrics["psnr"], 2) for metrics in (pinhole, *wide)])
    for metrics in wide:
        assert metrics["initial_psnr"] == pytest.approx(pinhole["initial_psnr"], abs=0.5)
        assert metrics["psnr"] > max(pinhole["psnr"] - 1, metrics["initial_psnr"] + 4)
        assert metrics["pixels_seen"] > 10 * pinhole["pixels_seen"]
