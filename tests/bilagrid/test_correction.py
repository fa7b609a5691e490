import pytest
import torch

from splatlab.corrections.base import Crop, StepEnd
from splatlab.corrections.bilateral_grid import GridConfig, GridCorrection, GridUpdate
from splatlab.data.limits import MAX_SIDE
from splatlab.errors import SplatlabError
from splatlab.geometry.camera import Box
from splatlab.ops.bilagrid.reference import identity_grids, total_variation
from tests.ops.bilagrid.reference import assert_near, random_rgb, reference_slice, regular_xy

SIZE = (23, 14)
WHOLE = Box(0, 0, *SIZE)
TILES = [Box(0, 0, 9, 14), Box(9, 0, 23, 5), Box(9, 5, 23, 14)]
each_update = pytest.mark.parametrize("update", GridUpdate)


def end_step(correction, *arguments, **options):
    """Returns the penalty."""
    penalty = correction.grids.new_zeros(())
    correction.update(StepEnd(*arguments, **options, penalties=penalty))
    return penalty


def make(update, device="cpu", dtype=torch.float64, use_cuda=False, **sizes):
    config = GridConfig(**{"width": 4, "height": 3, **sizes}, warmup_steps=2, update=update)
    correction = GridCorrection(4, config, device, dtype, use_cuda)
    noise = torch.randn(correction.grids.shape, generator=torch.Generator().manual_seed(0))
    correction.grids.add_(0.1 * noise.to(device))
    return correction


def run_tiles(correction, ids, rgb, weights):
    """The corrected photos and the gradient of `rgb`, for the loss sum(weights * corrected)."""
    rgb, weights = rgb.to(correction.grids), weights.to(correction.grids)
    out, d_rgb = torch.empty_like(rgb), torch.empty_like(rgb)
    correction.begin(ids)
    for slot in range(len(ids)):
        for box in TILES:
            out[slot][box.slices], pullback = correction.apply(
                slot, rgb[slot][box.slices], Crop(box, SIZE)
            )
            d_rgb[slot][box.slices] = pullback(weights[slot][box.slices])
    return out, d_rgb


def batch(count):
    return random_rgb(count, 14, 23, levels=8).double(), torch.randn(count, 14, 23, 3).double()


def snapshot(correction):
    return {name: tensor.clone() for name, tensor in correction.state_dict().items()}


@each_update
def test_tiles_add_up_to_autograd_on_whole_photos(update):
    correction, ids, (rgb, weights) = make(update), [2, 0, 2], batch(3)
    run_tiles(correction, [1], *batch(1))  # a step that is given up leaves nothing behind
    found = *run_tiles(correction, ids, rgb, weights), correction.gradient()

    grids, rgb = correction.grids.clone().requires_grad_(), rgb.requires_grad_()
    xy = regular_xy(*SIZE).expand(3, -1, -1, -1)
    out = reference_slice(grids, rgb, torch.tensor(ids)[:, None, None], xy)
    variation = 10 * total_variation(grids if update is GridUpdate.all else grids[[0, 2]])
    gradients = torch.autograd.grad((weights * out).sum() + variation, (rgb, grids))
    assert_near(found, [out, *gradients], 1e-12)
    assert_near([end_step(correction, 0, 0.0, torch.zeros(1))], [variation], 1e-12)


@each_update
def test_kernels_follow_the_torch_path(kernel_device, update):
    ours, reference = make(update, kernel_device, torch.float32, use_cuda=True), make(update)
    start = reference.grids.clone()
    for step, ids in enumerate([[1], [2, 0, 2], [1], [3, 1]]):
        results, inputs = [], batch(len(ids))
        for correction in (ours, reference):
            skip = torch.full((1,), float(step == 2), device=correction.grids.device)
            outputs = *run_tiles(correction, ids, *inputs), correction.gradient()
            variation = end_step(correction, step, step / 4, skip, lr_scale=1.5)
            results.append([*outputs, variation])
        assert_near(*results, 1e-4)
    assert_near(ours.state_dict().values(), reference.state_dict().values(), 1e-3)
    assert_near([ours.grids.cpu() - start], [reference.grids - start], 1e-3)


@pytest.mark.parametrize("sizes", [{"levels": 17}, {"width": 40_001, "height": 2, "levels": 2}])
def test_grids_beyond_the_lattice_kernels_take_the_largest_photos(kernel_device, sizes):
    crop = Crop(Box(0, 0, 1, 14), (MAX_SIDE, 14))
    rgb, weights = random_rgb(14, 1, levels=sizes["levels"]), torch.randn(14, 1, 3)
    results = []
    for use_cuda in (False, True):
        correction = make(GridUpdate.own, kernel_device, torch.float32, use_cuda, **sizes)
        correction.begin([1])
        out, pullback = correction.apply(0, rgb.to(kernel_device), crop)
        results.append([out, pullback(weights.to(kernel_device)), *correction.tile_sums()])
    assert_near(*results, 1e-4)
    assert correction.eager_setting.endswith(f"×{sizes['levels']}")


@each_update
def test_a_skipped_step_changes_nothing(kernel_device, update):
    for use_cuda in (False, True):
        correction = make(update, kernel_device, torch.float32, use_cuda)
        before, (rgb, weights) = snapshot(correction), batch(1)
        run_tiles(correction, [1], rgb, weights * torch.nan)
        end_step(correction, 5, 0.1, torch.full((1,), torch.nan, device=kernel_device))
        assert all(map(torch.equal, correction.state_dict().values(), before.values()))


def test_own_leaves_other_grids_alone():
    correction = make(GridUpdate.own)
    before = correction.grids.clone()
    run_tiles(correction, [2, 2], *batch(2))
    end_step(correction, 0, 0.0, torch.zeros(1))
    assert (correction.grids != before).flatten(1).any(1).tolist() == [False, False, True, False]
    assert correction.state_dict()["steps"][:, 0].tolist() == [0, 0, 1, 0]


def fit_gains(update, gains, steps):
    """Train one grid for each gain on a fixed image, and return how far each has moved."""
    config = GridConfig(width=2, height=2, levels=2, warmup_steps=0, update=update)
    correction = GridCorrection(len(gains), config, "cpu", torch.float32, use_cuda=False)
    rgb = torch.rand(14, 23, 3, generator=torch.Generator().manual_seed(0))
    for step in range(steps):
        photo = step % len(gains)
        correction.begin([photo])
        out, pullback = correction.apply(0, rgb, Crop(WHOLE, SIZE))
        pullback((out - gains[photo] * rgb).sign() / out.numel())
        end_step(correction, step, step / steps, torch.zeros(1))
    return correction.grids - identity_grids(1, 2, 2, 2)


def test_own_learns_as_fast_as_all():
    own, dense = (fit_gains(update, [0.2, 1.8] * 8, 128) for update in GridUpdate)
    assert 0.7 < own[:, 0].abs().mean() / dense[:, 0].abs().mean() < 1.4


@each_update
def test_the_mean_correction_stays_at_identity(update):
    """Every photo wants to be brighter, and only the difference between them is granted."""
    changes = fit_gains(update, [1.0, 1.6] * 2, 200)
    assert changes.mean(0).abs().max() < 1e-3
    assert (changes[1, 0] - changes[0, 0]).mean() > 0.01


@each_update
def test_resumes_from_its_state_dict(update):
    first, second, inputs = make(update), make(update), batch(1)

    def step(correction):
        run_tiles(correction, [1], *inputs)
        end_step(correction, 3, 0.5, torch.zeros(1))

    step(first)
    second.load_state_dict(snapshot(first))
    step(first)
    step(second)
    assert torch.equal(first.grids, second.grids)


def test_wrong_input():
    correction = make(GridUpdate.own)
    with pytest.raises(SplatlabError, match="levels must be"):
        GridConfig(levels=1)
    with pytest.raises(SplatlabError, match="ids below 4"):
        correction.begin([4])
    with pytest.raises(SplatlabError, match="does not fit this run"):
        correction.load_state_dict(snapshot(correction) | {"drift": torch.zeros(3)})
    correction.begin([0])
    with pytest.raises(SplatlabError, match="not the crop"):
        correction.apply(0, torch.rand(14, 23, 3), Crop(TILES[0], SIZE))


@pytest.mark.gpu
@each_update
def test_a_step_never_synchronises(update):
    correction = make(update, "cuda", torch.float32, use_cuda=True)
    before, skip = correction.grids.clone(), torch.zeros(1, device="cuda")
    inputs = [x.cuda() for x in batch(1)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        run_tiles(correction, [1], *inputs)
        end_step(correction, 0, 0.0, skip)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(correction.grids, before)
