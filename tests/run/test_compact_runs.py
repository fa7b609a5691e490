"""Whole runs with `model.compact` and `model.lazy`."""

import pytest
import torch

import splatlab
from splatlab.cli import main
from splatlab.config.loader import compose
from splatlab.errors import SplatlabError
from splatlab.models.splat.memory import MemoryPlan
from splatlab.models.splat.module import SplatModule
from splatlab.run.train import train
from tests.run.runs import EVENTFUL, At, assert_same_model, resume, run, saved
from tests.splats.cases import assert_near

BOTH = ["model.compact=true", "model.lazy=true"]


@pytest.fixture(scope="module")
def trained(scene, tmp_path_factory):
    """A run's folder, which also holds a checkpoint from half-way."""
    out = tmp_path_factory.mktemp("compact")
    half_way = At(7, lambda module: module.checkpoint().write(out / "half.ckpt"))
    run(scene, out, *EVENTFUL, *BOTH, callbacks=[half_way])
    return out


def test_a_splat_of_the_default_recipe_takes_under_300_bytes():
    settings = ["recipe=fast", "data.demo.views=6", "data.demo.size=32", *BOTH]
    module = SplatModule.from_config(compose(settings), torch.device("cpu"))
    state = module.model.state
    stored = sum(tensor.nbytes for tensor in state.tensors()) / state.count
    assert state.params.sh_degree == 3
    assert stored == MemoryPlan.estimate(module.model, 1, 2**33).stored_per_splat == 272
    state.params.sh_rest.fill_(60_000)
    assert module.is_worth_saving()


def test_a_resumed_run_equals_an_unbroken_one(trained, tmp_path):
    resume(trained / "half.ckpt", f"out={tmp_path}")
    assert saved(trained)["model"]["splats"]["params.sh_rest"].dtype == torch.float16
    assert_same_model(trained, tmp_path)


def test_a_run_resumes_as_the_other_kind_and_back(trained, tmp_path):
    plain = ["model.compact=false", "model.lazy=false", "trainer.max_steps=9"]
    resume(trained / "half.ckpt", f"out={tmp_path}", *plain)
    assert saved(tmp_path)["model"]["splats"]["params.sh_rest"].dtype == torch.float32
    resume(tmp_path, *BOTH, "trainer.max_steps=12")
    found, expected = (splatlab.load(out).gaussians for out in (tmp_path, trained))
    assert_near(found.sh_rest, expected.sh_rest, 0.5)
    assert_near(found.means, expected.means, 0.05)


def test_exports_and_the_api_give_the_stored_sh_in_float32(trained, tmp_path):
    stored = saved(trained)["model"]["splats"]["params.sh_rest"].float()
    assert stored.any()
    for source in (trained, trained / "splats.ply"):
        assert torch.equal(splatlab.load(source).gaussians.sh_rest, stored)
    options = ["--format", "ply,spz,sog,glb", "--upright", "--clean", "--out", str(tmp_path)]
    assert main(["export", str(trained), *options]) == 0
    assert main(["eval", str(trained)]) == 0


@pytest.mark.gpu
def test_the_demo_trains_as_well_on_a_gpu(tmp_path):
    demo = ["data.demo.size=96", "trainer.accelerator=gpu", "logger=csv"]
    plain = train(compose([*demo, f"out={tmp_path / 'plain'}"]))
    narrow = train(compose([*demo, *BOTH, f"out={tmp_path / 'compact'}"]))
    assert narrow["psnr"] > plain["psnr"] - 1 > plain["initial_psnr"]
    assert splatlab.load(tmp_path / "compact").gaussians.sh_rest[:, -1].abs().max() > 0.01
    assert main(["export", str(tmp_path / "compact"), "--format", "sog", "--clean"]) == 0
    assert main(["eval", str(tmp_path / "compact")]) == 0


def test_lazy_and_visible_only_exclude_each_other():
    with pytest.raises(SplatlabError, match="choose one"):
        compose(["model.lazy=true", "model.visible_only=true"])
