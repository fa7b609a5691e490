import io

import pytest
import torch

from splatlab.corrections.base import StepEnd
from splatlab.corrections.poses import PoseConfig, PoseRefiner
from splatlab.errors import SplatlabError
from splatlab.geometry.camera import Poses
from splatlab.geometry.rotations import quat_to_matrix

both_paths = pytest.mark.parametrize("use_cuda", [False, True], ids=["torch", "kernel"])
FAST = PoseConfig(lr=0.05, weight_decay=0.1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def update(refiner, ids, grads, progress, skip, lr_scale=1.0):
    refiner.begin(ids)
    refiner.update(StepEnd(0, progress, skip, lr_scale, pose_grads=grads))


def random_poses(count):
    poses = torch.eye(4, dtype=torch.float64).repeat(count, 1, 1)
    poses[:, :3, :3] = quat_to_matrix(torch.randn(count, 4, dtype=torch.float64))
    poses[:, :3, 3] = torch.randn(count, 3)
    return poses


def random_grads(count, device="cpu", dtype=torch.float32):
    grads = torch.randn(count, 4, 4).mT, torch.randn(count, 3)
    return Poses(*(grad.to(device, dtype) for grad in grads))


def plain_poses(bases, deltas):
    """The same map by another road: Cayley's formula and a general inverse."""
    eye = torch.eye(3, dtype=torch.float64).expand(len(deltas), 3, 3)
    skew = torch.linalg.cross(eye, deltas[:, None, 3:] / 2)
    moves = torch.eye(4, dtype=torch.float64).repeat(len(deltas), 1, 1)
    moves[:, :3, :3] = torch.linalg.solve(eye - skew, eye + skew)
    moves[:, :3, 3] = deltas[:, :3]
    return Poses((bases @ moves).inverse(), (bases @ moves)[:, :3, 3])


def test_the_torch_path_is_autograd_and_adam():
    bases = random_poses(5)
    refiner = PoseRefiner(bases, FAST, use_cuda=False)
    deltas = torch.zeros(5, 6, dtype=torch.float64, requires_grad=True)
    adam = torch.optim.Adam([deltas], weight_decay=FAST.weight_decay)
    for step, ids in enumerate([[0], [3, 1, 3], [], [1, 2]] * 3):
        grads, poses = random_grads(len(ids), dtype=torch.float64), plain_poses(bases, deltas)
        poses = Poses(poses.world_to_cam[ids], poses.centers[ids])
        (deltas.grad,) = torch.autograd.grad(poses, deltas, grads)
        torch.testing.assert_close(refiner.poses(ids), poses, rtol=0, atol=1e-11)
        torch.testing.assert_close(refiner.gradient(ids, grads), deltas.grad, rtol=0, atol=1e-11)
        adam.param_groups[0]["lr"] = 2 * FAST.lr * 0.01 ** (step / 12)
        adam.step()
        with torch.no_grad():
            update(refiner, ids, grads, step / 12, torch.zeros(1), lr_scale=2)
    torch.testing.assert_close(refiner.deltas, deltas, rtol=0, atol=1e-11)
    expected = plain_poses(bases, deltas).world_to_cam.inverse()
    torch.testing.assert_close(refiner.cam_to_world(), expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize("views", [0, 1, 16, 70])
def test_the_kernels_match_the_torch_path(kernel_device, views):
    bases = random_poses(67)
    directions = torch.randn(67, 6, 6).double() if views > 1 else None
    reference = PoseRefiner(bases, FAST, False, directions)
    ours = [None if x is None else x.to(kernel_device, torch.float32) for x in (bases, directions)]
    refiner = PoseRefiner(ours[0], FAST, True, ours[1])
    reference.deltas.normal_(std=0.5)
    refiner.load_state_dict(reference.state_dict())
    close = {"rtol": 1e-4, "atol": 1e-5, "check_device": False, "check_dtype": False}
    for step in range(5):
        ids, grads = torch.randint(67, (views,)).tolist(), random_grads(views, kernel_device)
        torch.testing.assert_close(refiner.poses(ids), reference.poses(ids), **close)
        update(refiner, ids, grads, step / 5, torch.zeros(1, device=kernel_device))
        update(reference, ids, Poses(*(g.cpu().double() for g in grads)), step / 5, torch.zeros(1))
        torch.testing.assert_close(refiner.state_dict(), reference.state_dict(), **close)


@pytest.fixture
def pair(kernel_device, use_cuda):
    bases = random_poses(3).to(kernel_device, torch.float32)
    return [PoseRefiner(bases, FAST, use_cuda) for _ in range(2)]


@both_paths
@pytest.mark.parametrize("flag", [1.0, torch.nan])
def test_skip_changes_nothing(kernel_device, pair, flag):
    grads = random_grads(2, kernel_device)
    for refiner in pair:
        update(refiner, [0, 1], grads, 0, torch.zeros(1, device=kernel_device))
    update(pair[0], [0, 1], grads, 0, torch.tensor([flag], device=kernel_device))
    torch.testing.assert_close(pair[0].state_dict(), pair[1].state_dict(), rtol=0, atol=0)


@both_paths
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e30])
def test_a_broken_view_is_left_out(kernel_device, pair, bad):
    grads, go = random_grads(3, kernel_device), torch.zeros(1, device=kernel_device)
    grads.world_to_cam[1, 0, 1] = grads.centers[2, 0] = bad
    update(pair[0], [0, 0, 2], grads, 0, go)
    update(pair[1], [0], Poses(*(grad[:1] for grad in grads)), 0, go)
    torch.testing.assert_close(pair[0].state_dict(), pair[1].state_dict())
    assert pair[0].deltas[0].all()


@both_paths
def test_resuming_continues_the_same_way(kernel_device, pair):
    go, file = torch.zeros(1, device=kernel_device), io.BytesIO()
    update(pair[0], [0, 2], random_grads(2, kernel_device), 0, go)
    torch.save(pair[0].state_dict(), file)
    file.seek(0)
    pair[1].load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
    grads = random_grads(1, kernel_device)
    for refiner in pair:
        update(refiner, [2], grads, 0.5, go)
    assert torch.equal(pair[0].deltas, pair[1].deltas)


@both_paths
def test_descent_finds_the_true_poses(kernel_device, pair):
    refiner, go = pair[0], torch.zeros(1, device=kernel_device)
    pair[1].deltas.normal_(std=0.1)
    true = pair[1].poses([0, 1, 2])
    for step in range(150):
        poses = refiner.poses([0, 1, 2])
        grads = Poses(*(1000 * (pose - goal) for pose, goal in zip(poses, true, strict=True)))
        update(refiner, [0, 1, 2], grads, step / 300, go)
    torch.testing.assert_close(refiner.deltas, pair[1].deltas, rtol=0, atol=0.005)


@both_paths
def test_bad_input_is_refused(kernel_device, pair):
    refiner, go = pair[0], torch.zeros(1, device=kernel_device)
    for photo in (-1, 3):
        with pytest.raises(SplatlabError, match=f"no pose {photo}"):
            refiner.poses([0, photo])
    with pytest.raises(SplatlabError, match=r"must be \[2, 4, 4\]"):
        update(refiner, [0, 1], random_grads(1, kernel_device), 0, go)
    with pytest.raises(SplatlabError, match="one element"):
        update(refiner, [0], random_grads(1, kernel_device), 0, go[:0])
    with pytest.raises(SplatlabError, match=r"should be \(3, 6\)"):
        refiner.load_state_dict(PoseRefiner(random_poses(1), FAST, False).state_dict())


@pytest.mark.parametrize(
    "name, value", [("lr", -1), ("lr", torch.nan), ("weight_decay", -1), ("final_lr_fraction", 0)]
)
def test_bad_config_is_refused(name, value):
    with pytest.raises(SplatlabError, match=name):
        PoseConfig(**{name: value})
