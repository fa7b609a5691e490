import pytest
import torch
from scipy.stats import chisquare

from splatlab.data.rays.dataset import RayCollator, SceneDataset
from splatlab.data.rays.error_map import ErrorMap
from splatlab.data.rays.options import AdaptiveOptions
from splatlab.data.rays.samplers import BalancedSampler, UniformSampler

SAMPLERS = pytest.mark.parametrize("kind", [UniformSampler, BalancedSampler])


def rays_of(photos, ids):
    return RayCollator(photos)(SceneDataset(photos).__getitems__(ids))


@SAMPLERS
def test_a_batch_depends_on_seed_and_step_alone(photos, kind):
    batches = list(kind(photos, 40, range(6), seed=1))
    assert kind(photos, 40, range(4, 9), seed=1).draw(range(4, 6)).equal(torch.cat(batches[4:]))
    assert (batches[0] != batches[1]).float().mean() > 0.9
    assert (kind(photos, 40, range(1), seed=2).draw(range(1)) != batches[0]).float().mean() > 0.9
    assert rays_of(photos, batches[0]).scene_ids.tolist() == [0] * 40 + [1] * 40


@SAMPLERS
def test_even_a_short_prefix_reaches_every_pixel_equally(photos, kind):
    ids = kind(photos, 8, range(0)).draw(range(20_000)).view(-1, 2, 8)[..., :5]
    counts = torch.bincount(ids.flatten(), minlength=photos.pixel_count)
    for scene in counts.split([3 * 48 * 32, 3 * 24 * 16]):
        assert scene.min() > 0 and chisquare(scene).pvalue > 1e-3


def test_balanced_prefixes_take_photos_and_regions_in_turn(photos):
    sampler = BalancedSampler(photos, 500, range(0))
    rays = rays_of(photos, sampler.draw(range(7, 8)))
    assert torch.bincount(rays[:30].image_ids).tolist() == [10] * 3
    one_each = rays[: 3 * 64]
    column, row = ((one_each.xy * torch.tensor([47, 31])).round() // torch.tensor([6, 4])).T
    assert len((64 * one_each.image_ids + 8 * row + column).unique()) == 3 * 64


def test_adaptive_sampling_favours_errors_and_stays_unbiased(photos):
    torch.manual_seed(0)
    rays = rays_of(photos, UniformSampler(photos, 500, range(0)).draw(range(1)))
    error_map = ErrorMap(len(photos), AdaptiveOptions(cells=2, rate=1.0))

    def errors(rays):
        return torch.where((rays.image_ids == 1) & (rays.xy[:, 0] < 0.5), 1.0, 0.01)

    error_map.record(rays, errors(rays))
    error_map.record(rays, errors(rays) * torch.nan)
    draws = [error_map.resample(rays, 100) for _ in range(200)]
    plain, weighted = (
        torch.stack([(errors(chosen) * weights**power).mean() for chosen, weights in draws]).mean()
        for power in (0, 1)
    )
    assert plain > 5 * errors(rays).mean()
    assert weighted.item() == pytest.approx(errors(rays).mean().item(), rel=0.02)
    assert max(weights.max() for _, weights in draws) <= 1 / 0.3
