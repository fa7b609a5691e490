"""Seeds from the demo's photos, against the scene that they were traced from."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from splatlab.data.decode import decode
from splatlab.data.demo import DemoOptions, demo_scene
from splatlab.data.demo.still_life import trace
from splatlab.data.load import load_scene
from splatlab.data.options import SceneOptions
from splatlab.splats.seeding import SeedConfig, covering_seeds, rehearse
from splatlab.splats.stereo import CELL


@pytest.fixture(scope="module")
def scene():
    folder = demo_scene(DemoOptions(size=64, backdrop=True), on_gpu=False)
    return load_scene(SceneOptions(path=str(folder)))


def seeds_of(scene, budget=None, **config):
    def photos(index):
        assert index in scene.train_ids
        return decode(scene.photos[index].source)

    return covering_seeds(scene, photos, SeedConfig(**config), budget, 1.0, 0, torch.device("cpu"))


def test_stereo_seeds_lie_on_the_surface(scene):
    points = seeds_of(scene, stereo=True).points[len(scene.points) :].double().numpy()
    points = torch.tensor(scene.frame.to_input(points), dtype=torch.float32)
    points = points[points.norm(dim=1) < 2]
    assert len(points) > 100
    # A point is on the surface if a ray from some camera ends there.
    centers = np.stack([scene.photos[i].camera.center for i in scene.train_ids])
    misses = []
    for center in torch.tensor(scene.frame.to_input(centers), dtype=torch.float32):
        lengths = (points - center).norm(dim=1)
        _, ends = trace(center[:, None], (points - center).T / lengths, backdrop=True)
        misses.append((ends.T - points).norm(dim=1) / lengths)
    assert torch.stack(misses).amin(0).median() < CELL / scene.photos[0].camera.fx


def test_the_backdrop_fills_held_out_views_from_behind_the_subject(scene):
    added = seeds_of(scene, backdrop=True).points[len(scene.points) :].double().numpy()
    assert np.linalg.norm(added, axis=1).min() > 0.5 * scene.scale
    for index in scene.test_ids:
        camera = scene.photos[index].camera

        def empty_cells(points, camera=camera):
            ahead = points[(points - camera.center) @ camera.cam_to_world[:3, 2] > 0]
            counts, *_ = np.histogram2d(*camera.project(ahead).T, 6, [(0, 64)] * 2)
            return (counts == 0).sum()

        assert empty_cells(scene.points) > 0
        assert empty_cells(np.vstack([scene.points, added])) == 0


def test_a_rehearsal_draws_none_of_a_runs_random_numbers():
    before = torch.get_rng_state()
    rehearse(torch.device("cpu"))
    assert torch.equal(torch.get_rng_state(), before)


def test_seeds_keep_to_the_budget_and_need_no_second_photo(scene):
    assert len(seeds_of(scene, 50, stereo=True, backdrop=True, photos=4).points) <= 50
    lone = seeds_of(replace(scene, train_ids=scene.train_ids[:1]), stereo=True, backdrop=True)
    assert len(lone.points) > len(scene.points)
    assert all(field.isfinite().all() for field in lone)
