"""Several ranks, each with a shard of the splats, compute what one device does."""

import multiprocessing
import os
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

from splatlab.config.loader import compose
from splatlab.corrections.poses import PoseRefiner
from splatlab.distributed.ranks import Ranks
from splatlab.errors import SplatlabError
from splatlab.geometry.camera import Poses
from splatlab.models.splat.model import SplatModel
from splatlab.models.splat.module import SplatModule
from splatlab.run.saved_splats import scene_bearings
from splatlab.run.train import train
from splatlab.splats.coverage import most_covering
from splatlab.splats.exchange import Routed
from splatlab.splats.renderer import SplatRenderer
from splatlab.splats.sharded_state import ShardedState
from splatlab.splats.step import TiledStep
from splatlab.splats.strategies.base import StepContext, StrategyMemory
from splatlab.splats.strategies.default import DefaultStrategy
from splatlab.splats.strategies.hosted import HostedStrategy
from tests.run.ranks import train_on_ranks
from tests.run.runs import EVENTFUL, QUICK, At, history, metrics_of, saved
from tests.splats import cases


@dataclass
class Patient(DefaultStrategy):
    def refines_at(self, context):
        return context.step < 7 and super().refines_at(context)


class Spread(nn.Module):
    """It relates splats to each other, and has a parameter."""

    def __init__(self):
        super().__init__()
        self.target = nn.Parameter(torch.tensor(0.1))

    def forward(self, gaussians):
        return (gaussians.means.std() - self.target).square()


class Faint:
    over_splats = "mean"

    def __init__(self):
        self.target = nn.Parameter(torch.tensor(0.1))

    def __call__(self, gaussians):
        return 0.1 * (gaussians.logit_opacities.sigmoid() - self.target).square().mean()


MCMC = ["strategy=mcmc", "strategy.min_opacity=0.05"]
RESPONSE = ["model.exposure=true", "model.vignetting=true"]
FITTED = "trainer.pose_fitted_scores=true"
OWN_LOSSES = [f"+model.losses.{name}._target_={__name__}.{name}" for name in ("Spread", "Faint")]
CASES = {
    2: {
        "absgrad": ["data.grid=2", "strategy.absgrad=true", "trainer.val_check_interval=5"],
        "mcmc": [*MCMC, "data.grid=2", "model.packed=false", "model.grids.update=all"],
        "users_own": ["data.grid=2", "strategy._target_=error_strategy.ErrorStrategy", *OWN_LOSSES],
    },
    3: {
        "batch": [*MCMC, "data.grid=2", "data.batch_size=2", "model.background=black"],
        "guided": ["strategy=guided", "data.grid=2", *RESPONSE, "strategy.turnover=0.1"],
        "fewer_tiles": ["data.grid=1", f"strategy._target_={__name__}.Patient", FITTED],
    },
}


def first_splats():
    """In float64, since Adam turns a gradient that is only rounding into a whole step."""
    return cases.random_gaussians(30, size=0.05, dtype=torch.float64)._replace(
        means=0.2 * torch.randn(30, 3, generator=torch.Generator().manual_seed(0)).double()
    )


def settings(scene, *overrides):
    return [*QUICK, *EVENTFUL, f"data.path={scene}", "trainer.log_every=4", *overrides]


def assert_close_models(out, reference):
    model = saved(reference)["model"]
    assert model["poses"]["deltas"].abs().max() > 1e-3
    torch.testing.assert_close(saved(out)["model"], model, rtol=1e-6, atol=1e-8)


@contextmanager
def inspected(rank, name):
    """Every rank has only its share. The first one's callbacks see all the splats."""

    def look(module):
        whole, sharded = module.gaussians(), module.renderer()
        assert whole.rows == sharded.count > module.model.state.count
        alone = SplatRenderer(whole, sharded.backend, sharded.rasterizer, sharded.background)
        cameras = [photo.camera for photo in module.model.scene.photos]
        torch.testing.assert_close(sharded(cameras[0], True), alone(cameras[0], True))
        bearings = scene_bearings(module.model.scene, cameras)
        largest = [
            splats.means[most_covering(splats, bearings, 5)].sort(0).values
            for splats in (sharded.overview(bearings, 5), whole)
        ]
        assert torch.equal(*largest)
        module.load_state_dict(module.state_dict())

    def check_share(module):
        state, size = module.model.state, module.model.ranks.size
        assert state.capacity == 60 // size
        for own, whole in zip(state.params, module.gaussians(), strict=True):
            assert torch.equal(own, whole[rank::size])

    hosted = "splatlab.splats.strategies.hosted.HostedStrategy.after_step"
    with ExitStack() as stack:
        stack.enter_context(patch("splatlab.models.splat.pose_fit._STEPS", 5))
        if name != "users_own":
            stack.enter_context(patch(hosted, side_effect=AssertionError))
        yield {"callbacks": [At(5, look)], "on_finish": check_share}


@pytest.mark.parametrize("size", CASES)
def test_the_result_is_that_of_one_device(scene, tmp_path, size, monkeypatch, brief_pose_fits):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    runs = {name: settings(scene, *overrides) for name, overrides in CASES[size].items()}
    train_on_ranks(runs, size, tmp_path, first_splats(), inspected)
    for name, overrides in runs.items():
        shared, single = tmp_path / name, tmp_path / f"{name}-alone"
        expected = train(compose([*overrides, f"out={single}"]), first_splats())
        assert expected["num_gaussians"] != 30
        assert_close_models(shared, single)

        metrics = metrics_of(shared)
        assert metrics["ranks"] == size and len(metrics["replica_sha256"]) == 64
        for key in ("num_gaussians", *(key for key in expected if key.startswith("psnr"))):
            assert metrics[key] == pytest.approx(expected[key]), (name, key)
        for curve in ("train/loss", "val/psnr"):
            torch.testing.assert_close(history(shared, curve), history(single, curve))
        traffic = [value for _, value in history(shared, "exchanged_bytes")]
        assert metrics["exchanged_bytes_per_step"] == pytest.approx(sum(traffic) / 3, abs=1)


def test_a_strategy_that_insists_on_its_device_is_refused_by_name():
    class Insistent(DefaultStrategy):
        def after_step(self, state, context):
            torch.ones(state.count) + torch.ones(state.count, device="meta")

    strategy, state = Insistent(), ShardedState(first_splats(), torch.device("cpu"), Ranks())
    hosted = HostedStrategy(strategy, StrategyMemory(strategy), state)
    with pytest.raises(SplatlabError, match="ranks Insistent runs on the CPU"):
        hosted.after_step(state, StepContext(0, None, 1.0, torch.Generator()))


def tensors_of(run):
    parts = {name: part for name, part in saved(run)["model"].items() if isinstance(part, dict)}
    return {f"{name}.{key}": value for name, part in parts.items() for key, value in part.items()}


def test_a_steps_loss_and_gradients_are_one_devices(scene, tmp_path):
    """The step follows one that cloned splats, so their order at equal depths matters."""
    before = tmp_path / "before"
    rules = [*RESPONSE, "strategy.absgrad=true", "strategy.split_size=1", "trainer.log_every=1"]
    rules += ["strategy.opacity_regularizer=0.01", "model.sh_degree_every=0", "data.grid=2"]
    stop = At(4, lambda module: setattr(module.trainer, "should_stop", True))
    train(compose(settings(scene, *rules, f"out={before}")), first_splats(), [stop])
    start = tensors_of(before)
    assert len(start["splats.params.means"].unique(dim=0)) < len(start["splats.params.means"])

    step = [f"resume={before}", "trainer.max_steps=5"]
    train(compose([*step, f"out={tmp_path / 'one'}"]))
    train_on_ranks({"two": step}, 2, tmp_path)
    train_on_ranks({"three": step, "idle": [*step, "data.grid=1"]}, 3, tmp_path)
    expected = tensors_of(tmp_path / "one")
    first_moments = [key for key in expected if "exp_avg." in key or key.endswith("moment1")]
    first_moments += ["grids.exp_avg", "response.values", "splats.stats"]
    for name in ("two", "three", "idle"):
        losses = (history(tmp_path / run, "train/loss")[-1] for run in (name, "one"))
        torch.testing.assert_close(*losses, rtol=1e-9, atol=0)
        for key in first_moments:  # each has gained a multiple of the gradient
            gained = tensors_of(tmp_path / name)[key] - start[key]
            cases.assert_near(gained, expected[key] - start[key], 1e-9, f"{name}: {key}")


@contextmanager
def wayward(rank, name):
    """The second rank rounds otherwise, has less memory, and changes its grid unasked."""
    update, add_tile, finish = PoseRefiner.update, TiledStep._add_tile, SplatModel.finish_step
    search, step, route = torch.searchsorted, SplatModule.update, Routed.__init__

    def other_pose_gradient(self, end):
        update(self, end._replace(pose_grads=Poses(*(1.001 * grad for grad in end.pose_grads))))

    def no_room_in_two_by_two(self, blend, slot, view, *rest):
        if view.grid == 2 and view.photo_id == 2:
            raise torch.OutOfMemoryError
        add_tile(self, blend, slot, view, *rest)

    def room_for_twenty(self, *arguments):
        self.state.max_rows = 20
        finish(self, *arguments)

    def finer_after_five(self, batch):
        record = step(self, batch)
        if self.model.steps_done == 5:
            self.data.grid = 4
        return record

    def no_room_to_render_four_by_four(self, ranks, splats, rows, boxes):
        if len(boxes[0]) == 8 and not torch.is_grad_enabled():
            raise torch.OutOfMemoryError
        route(self, ranks, splats, rows, boxes)

    patches = [
        patch.object(SplatModule, "update", finer_after_five),
        patch.object(PoseRefiner, "update", other_pose_gradient),
        patch.object(TiledStep, "_add_tile", no_room_in_two_by_two),
        patch.object(SplatModel, "finish_step", room_for_twenty),
        patch.object(torch, "searchsorted", lambda *tensors: search(*tensors) // 2),
        patch.object(Routed, "__init__", no_room_to_render_four_by_four),
    ]
    with ExitStack() as stack:
        for change in patches if rank == 1 else ():
            stack.enter_context(change)
        yield


@contextmanager
def in_the_users_own_group(rank, name):
    with patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", Path(name).absolute().as_uri(), world_size=2, rank=rank)
    yield
    dist.barrier()


def test_a_program_keeps_its_own_process_group(scene, tmp_path):
    runs = {"own": [*QUICK, f"data.path={scene}", "data.grid=2", "trainer.max_steps=1"]}
    train_on_ranks(runs, 2, tmp_path, prepare=in_the_users_own_group)
    assert metrics_of(tmp_path / "own")["ranks"] == 2


def test_what_may_differ_between_ranks_is_agreed_on(tmp_path):
    demo = ["data.demo.views=6", "data.demo.size=66", "data.grid=2"]
    runs = {"default": [*QUICK, *EVENTFUL, *demo], "mcmc": [*QUICK, *EVENTFUL, *demo, *MCMC]}
    train_on_ranks(runs, 2, tmp_path, first_splats(), wayward)
    for name in runs:
        shared, single = tmp_path / name, tmp_path / f"{name}-alone"
        train(compose([*runs[name], "strategy.max_gaussians=41", f"out={single}"]), first_splats())
        assert_close_models(shared, single)
        assert metrics_of(shared)["grid"] == 6


def spawn(target, *arguments):
    """CUDA does not survive a fork."""
    process = multiprocessing.get_context("spawn").Process(target=target, args=arguments)
    process.start()
    return process


@pytest.mark.gpu
def test_two_ranks_on_one_gpu_train_as_one_does(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    common = ["logger=csv", "trainer.share_gpu=true", "data.grid=2", "data.demo.views=16"]
    common += ["data.demo.size=256", "trainer.max_steps=80", "trainer.nominal_steps=null"]
    common += ["model.pose_opt=true", "model.bilagrid=true", "model.sh_degree_every=5"]
    common += ["strategy.refine_start=0", "strategy.refine_every=5", "strategy.max_gaussians=20000"]
    common += ["trainer.log_every=4", "trainer.pose_fitted_scores=false"]
    paced = ["strategy.absgrad=true", "strategy.paced=true"]
    runs = {
        "fused-mcmc": ["kernels=fused", "strategy=mcmc", "kernels.raster=cuda"],
        "fused-default": ["kernels=fused", *paced, "model.grids.update=all"],
        "fused-guided": ["kernels=fused", "strategy=guided", "kernels.raster=cuda"],
        "compact": ["strategy=guided", "model.compact=true", "model.lazy=true", *RESPONSE],
        "users_own": ["strategy._target_=error_strategy.ErrorStrategy", *OWN_LOSSES],
        "stock-default": ["kernels=stock", *paced, "data.batch_size=3"],
    }
    runs = {name: [*common, *overrides] for name, overrides in runs.items()}
    train_on_ranks(runs, 2, tmp_path, start=spawn)
    for name in runs:
        shared = metrics_of(tmp_path / name)
        single = train(compose([*runs[name], f"out={tmp_path / name}-alone"]))
        counts = [count for _, count in history(tmp_path / name, "num_gaussians")]
        assert shared["device"] != "cpu" and counts[0] < counts[-1], name
        assert shared["psnr"] > shared["initial_psnr"] + 3, name
        assert shared["psnr"] == pytest.approx(single["psnr"], abs=1.5), name
        assert all(shared["peak_gpu_bytes_by_rank"]), name
