"""What ranks send each other, and how they rank splats that none of them holds all of."""

import os
from dataclasses import replace
from unittest.mock import patch

import torch

from splatlab.data.tiles import make_view
from splatlab.distributed import shards as shards_module
from splatlab.distributed.cluster import find_rank
from splatlab.distributed.process_group import process_group
from splatlab.distributed.ranks import ALONE
from splatlab.distributed.shards import Shards
from splatlab.losses import DepthLoss, PhotometricLoss
from splatlab.ops import screen
from splatlab.splats.fused import FusedBackend
from splatlab.splats.rasterizers import cuda_rasterizer, torch_rasterizer
from splatlab.splats.sharded_state import ShardedState
from splatlab.splats.state import SplatState
from splatlab.splats.step import Request, TiledStep
from splatlab.splats.stock import StockBackend
from tests.run.ranks import free_ports, meeting_at
from tests.run.runs import exit_code, start
from tests.splats import cases

CAMERA = cases.random_camera(48, 40)
VIEW = make_view(0, CAMERA, cases.random_pixels(CAMERA, extras=True), 2)
LOSSES = [PhotometricLoss(0.2), DepthLoss(0.1)]


def differentiate(step, gaussians):
    poses, request = cases.poses_of([CAMERA], gaussians.means), Request(absgrad=True, weights=True)
    return step.differentiate(gaussians, [VIEW], poses, [(0.0, 0.0, 0.0)], 3, request)


def check_step(ranks):
    whole = cases.random_gaussians(200, dtype=torch.float64)
    alone = TiledStep(StockBackend(packed=False), torch_rasterizer, LOSSES)
    expected, share = differentiate(alone, whole), Shards(ranks).share
    before = ranks.sent_bytes
    result = differentiate(replace(alone, ranks=ranks), whole.map(share))
    sent = sum(ranks.of_each(ranks.sent_bytes - before))
    cases.assert_near(result.losses, expected.losses, 1e-9)
    cases.assert_near(result.projection.grads[0], share(expected.projection.grads[0]), 1e-9)
    cases.assert_near(result.projection.weighed[0], share(expected.projection.weighed[0]), 1e-9)

    splats, crossing = expected.projection.splats[0], 0
    for rank in range(ranks.size):
        touching = [screen.touching(splats, tile.box) for tile in VIEW.tiles[rank :: ranks.size]]
        crossing += int((torch.cat(touching).unique() % ranks.size != rank).sum())
    assert crossing < (ranks.size - 1) * splats[:, screen.RADII.start].count_nonzero()
    announcements = 4 * ranks.size * (ranks.size - 1)
    assert sent == 8 * (crossing * (13 + 14) + len(expected.losses) + announcements)


def seeded():
    return torch.Generator().manual_seed(0)


def check_ranking(ranks, device="cpu"):
    shards, alone = Shards(ranks), Shards(ALONE)
    for total in (2, 100):  # the first leaves a rank without rows
        values = torch.rand(total, generator=seeded()).mul(20).floor().to(device)  # with ties
        own, order = shards.share(values), values.argsort(descending=True, stable=True)
        for count in (0, 1, total // 2, total):
            assert torch.equal(shards.largest(own, count), order[:count].sort().values)
        assert shards.nth_smallest(own, total // 3) == alone.nth_smallest(values, total // 3)
        generators = [torch.Generator(device).manual_seed(0) for _ in range(2)]
        drawn = shards.sample(own, 500, generators[0]), alone.sample(values, 500, generators[1])
        assert torch.equal(*drawn)

        counter = iter(range(total))
        numbered = shards.draw(
            own, total, lambda x, n=counter: x.copy_(x.cpu().apply_(lambda _: next(n)))
        )
        assert numbered.tolist() == list(range(ranks.rank, total, ranks.size))


def check_state(ranks, device="cpu"):
    whole, shards = cases.random_gaussians(40), Shards(ranks)
    given = whole.map(shards.share) if ranks.rank else whole
    alone, sharded = SplatState(whole, device), ShardedState(given, device, ranks)
    for moment in alone.exp_avg:
        moment.normal_(generator=torch.Generator(device).manual_seed(0))
    sharded.replace(alone.state_dict())
    unwanted = (torch.rand(45, generator=seeded()) < 0.4).to(device)
    for state, mask in ((alone, unwanted), (sharded, shards.share(unwanted))):
        state.append(torch.tensor([3, 3, 3, 38, 1], device=device))
        state.remove(mask)
    saved = sharded.whole_state_dict()
    assert (sharded.total, sharded.count) == (alone.count, shards.size(alone.count))
    if ranks.rank == 0:
        torch.testing.assert_close(saved, alone.state_dict(), rtol=0, atol=0)


def check_all(rank, port):
    os.environ.update(meeting_at(port), NODE_RANK="0", LOCAL_RANK=str(rank))
    with process_group(find_rank(3, 1), None, []) as ranks:
        check_step(ranks)
        with patch.object(shards_module, "_PIECE_ROWS", 4):
            check_ranking(ranks)
            check_state(ranks)


def test_three_ranks_exchange_rank_and_move_splats_as_one_device_would():
    (port,) = free_ports(1)
    ranks = [start(check_all, rank, port) for rank in range(3)]
    assert [exit_code(process) for process in ranks] == [0] * 3


def test_our_kernels_take_exchanged_splats(kernel_device):
    """With one rank, which is all that one GPU allows NCCL."""
    nccl_device = kernel_device if kernel_device.type == "cuda" else None
    gaussians = cases.random_gaussians(60, device=kernel_device)
    alone = TiledStep(FusedBackend(), cuda_rasterizer, LOSSES)
    with process_group(find_rank(1, 1), nccl_device, []) as ranks:
        expected, sent = (differentiate(s, gaussians) for s in (alone, replace(alone, ranks=ranks)))
        cases.assert_near(sent.projection.grads[0], expected.projection.grads[0], 1e-4)
        cases.assert_near(sent.projection.weighed[0], expected.projection.weighed[0], 1e-4)
        none = differentiate(replace(alone, ranks=ranks), gaussians.map(lambda value: value[:0]))
        assert none.losses.sum() > 0
        check_ranking(ranks, kernel_device)
        check_state(ranks, kernel_device)
