"""Several ranks compute what one device does, and hold the same bits."""

import multiprocessing
import os
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from splatlab.config.loader import compose
from splatlab.corrections.poses import PoseRefiner
from splatlab.data.tiles import make_view
from splatlab.distributed.cluster import find_rank
from splatlab.distributed.process_group import process_group
from splatlab.distributed.ranks import Ranks
from splatlab.geometry.camera import Poses
from splatlab.losses import DepthLoss, PhotometricLoss
from splatlab.models.splat.model import SplatModel
from splatlab.models.splat.module import SplatModule
from splatlab.run.train import train
from splatlab.splats.fused import FusedBackend
from splatlab.splats.rasterizers import torch_rasterizer
from splatlab.splats.step import Request, TiledStep
from splatlab.splats.stock import StockBackend
from tests.run.ranks import assert_identical, replicas_after
from tests.run.runs import EVENTFUL, QUICK, history, metrics_of, saved
from tests.splats import cases

MCMC = ["strategy=mcmc", "strategy.min_opacity=0.05"]
CASES = {
    2: {
        "absgrad": ["data.grid=2", "strategy.absgrad=true", "trainer.val_check_interval=5"],
        "mcmc": [*MCMC, "data.grid=2", "model.packed=false", "model.grids.update=all"],
        "guided": [
            "strategy=guided",
            "data.grid=2",
            "model.exposure=true",
            "model.vignetting=true",
        ],
    },
    3: {
        "batch": [*MCMC, "data.grid=2", "data.batch_size=2", "model.background=black"],
        "fewer_tiles": ["data.grid=1", "trainer.pose_fitted_scores=true"],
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


@pytest.mark.parametrize("size", CASES)
def test_the_result_is_that_of_one_device(scene, tmp_path, size):
    runs = {name: settings(scene, *overrides) for name, overrides in CASES[size].items()}
    for name, replicas in replicas_after(runs, size, tmp_path, first_splats()).items():
        assert_identical(replicas)
        shared, single = tmp_path / name, tmp_path / f"{name}-alone"
        expected = train(compose([*runs[name], f"out={single}"]), first_splats())
        assert expected["num_gaussians"] != 30
        assert_close_models(shared, single)

        metrics = metrics_of(shared)
        assert metrics["ranks"] == size and metrics["psnr"] == pytest.approx(expected["psnr"])
        for curve in ("train/loss", "val/psnr"):
            torch.testing.assert_close(history(shared, curve), history(single, curve))
        traffic = [value for _, value in history(shared, "exchanged_bytes")]
        assert metrics["exchanged_bytes_per_step"] == pytest.approx(sum(traffic) / 3, abs=1)


@contextmanager
def wayward(rank, name):
    """The second rank rounds otherwise, has less memory, and changes its grid unasked."""
    update, add_tile, finish = PoseRefiner.update, TiledStep._add_tile, SplatModel.finish_step
    search, topk, step = torch.searchsorted, torch.Tensor.topk, SplatModule.update

    def other_pose_gradient(self, end):
        update(self, end._replace(pose_grads=Poses(*(1.001 * grad for grad in end.pose_grads))))

    def no_room_in_two_by_two(self, blend, slot, view, *rest):
        if view.grid == 2 and view.photo_id == 2:
            raise torch.OutOfMemoryError
        add_tile(self, blend, slot, view, *rest)

    def room_for_forty(self, views):
        self.state.max_rows = 40
        finish(self, views)

    def finer_after_five(self, batch):
        if self.model.steps_done == 5:
            self.data.grid = 4
        return step(self, batch)

    patches = [
        patch.object(SplatModule, "update", finer_after_five),
        patch.object(PoseRefiner, "update", other_pose_gradient),
        patch.object(TiledStep, "_add_tile", no_room_in_two_by_two),
        patch.object(SplatModel, "finish_step", room_for_forty),
        patch.object(torch, "searchsorted", lambda *tensors: search(*tensors) // 2),
        patch.object(torch.Tensor, "topk", lambda values, count: topk(-values, count)),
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
    assert_identical(replicas_after(runs, 2, tmp_path, prepare=in_the_users_own_group)["own"])


def test_what_may_differ_between_ranks_is_agreed_on(tmp_path):
    demo = ["data.demo.views=6", "data.demo.size=48", "data.grid=2"]
    runs = {"default": [*QUICK, *EVENTFUL, *demo], "mcmc": [*QUICK, *EVENTFUL, *demo, *MCMC]}
    for name, replicas in replicas_after(runs, 2, tmp_path, first_splats(), wayward).items():
        assert_identical(replicas)
        shared, single = tmp_path / name, tmp_path / f"{name}-alone"
        train(compose([*runs[name], "strategy.max_gaussians=40", f"out={single}"]), first_splats())
        assert_close_models(shared, single)
        assert metrics_of(shared)["grid"] == 4


class Doubling(Ranks):
    """As if another rank had the same gradients."""

    def all_reduce(self, buffer):
        self.floats = buffer.numel()
        buffer *= 2


def differentiate(step, device, absgrad=True):
    gaussians, camera = cases.random_gaussians(200, device=device), cases.random_camera(48, 40)
    view = make_view(0, camera, cases.random_pixels(camera, extras=True), 2)
    poses = cases.poses_of([camera], gaussians.means)
    return step.differentiate(
        gaussians, [view], poses, [(0.0, 0.0, 0.0)], 3, Request(absgrad=absgrad)
    )


@pytest.mark.parametrize(("absgrad", "depth"), [(0, 0), (1, 0), (0, 1)])
def test_only_the_visible_splats_gradients_travel(absgrad, depth):
    losses = [PhotometricLoss(0.2), *[DepthLoss(0.1)] * depth]
    alone = TiledStep(StockBackend(packed=False), torch_rasterizer, losses)
    expected = differentiate(alone, "cpu", bool(absgrad))
    doubled = differentiate(replace(alone, ranks=(ranks := Doubling())), "cpu", bool(absgrad))
    assert torch.equal(doubled.projection.grads[0], 2 * expected.projection.grads[0])
    assert torch.equal(doubled.losses, 2 * expected.losses)
    visible = int(expected.projection.splats[0][:, 10].count_nonzero())
    assert 0 < visible < 150
    assert ranks.floats == visible * (9 + 2 * absgrad + depth) + len(expected.losses)


def spawn(target, *arguments):
    """CUDA does not survive a fork."""
    process = multiprocessing.get_context("spawn").Process(target=target, args=arguments)
    process.start()
    return process


@pytest.mark.gpu
def test_two_ranks_on_one_gpu_stay_bit_identical(tmp_path):
    common = ["logger=csv", "trainer.share_gpu=true", "data.grid=2", "data.demo.views=16"]
    common += ["data.demo.size=256", "trainer.max_steps=80", "trainer.nominal_steps=null"]
    common += ["model.pose_opt=true", "model.bilagrid=true", "model.sh_degree_every=5"]
    common += ["strategy.refine_start=0", "strategy.refine_every=5", "strategy.max_gaussians=20000"]
    common += ["trainer.log_every=4"]
    paced = ["strategy.absgrad=true", "strategy.paced=true"]
    runs = {
        "fused-mcmc": ["kernels=fused", "strategy=mcmc", "kernels.raster=cuda"],
        "fused-default": ["kernels=fused", *paced, "model.grids.update=all"],
        "stock-mcmc": ["kernels=stock", "strategy=mcmc"],
        "stock-default": ["kernels=stock", *paced, "data.batch_size=3"],
    }
    runs = {name: [*common, *overrides] for name, overrides in runs.items()}
    for name, replicas in replicas_after(runs, 2, tmp_path, start=spawn).items():
        assert_identical(replicas)
        shared = metrics_of(tmp_path / name)
        single = train(compose([*runs[name], f"out={tmp_path / name}-alone"]))
        counts = [count for _, count in history(tmp_path / name, "num_gaussians")]
        assert shared["device"] != "cpu" and counts[0] < counts[-1], name
        assert shared["psnr"] > shared["initial_psnr"] + 3, name
        assert shared["psnr"] == pytest.approx(single["psnr"], abs=1.5), name


@pytest.mark.gpu
def test_a_step_passes_through_nccl():
    """With one rank, which is all that one GPU allows."""
    device = torch.device("cuda", torch.cuda.current_device())
    with process_group(find_rank(1, 1), device, []) as group:
        alone = TiledStep(FusedBackend(), torch_rasterizer, [PhotometricLoss(0.2)])
        expected, summed = (differentiate(s, device) for s in (alone, replace(alone, ranks=group)))
        cases.assert_near(summed.projection.grads[0], expected.projection.grads[0], 1e-4)
        assert group.agreed(torch.arange(3, device=device)).tolist() == [0, 1, 2]
        assert group.exchanged_bytes > 1000
