import os
import pickle
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from splatlab.data.decode import decode
from splatlab.data.rays.dataset import RayCollator, SceneDataset
from splatlab.data.rays.photos import TrainingPhotos
from splatlab.data.rays.precomputed import PrecomputedDataset
from splatlab.data.rays.samplers import UniformSampler
from splatlab.errors import SplatlabError
from tests.data import captures


def all_rays(dataset):
    return RayCollator(dataset.photos)(dataset.__getitems__(torch.arange(len(dataset))))


@pytest.mark.parametrize("scenes", [1, 2])
def test_each_ray_passes_through_its_pixel_and_carries_its_layers(photos, scenes):
    photos = TrainingPhotos(photos.scenes[:scenes])
    rays = all_rays(SceneDataset(photos))
    rays.validate()
    assert photos.has_alpha == photos.has_mask == photos.has_depth == (scenes == 2)
    for image_id, (photo, ids) in enumerate(
        zip(photos.photos, photos.pixels_of_photo, strict=True)
    ):
        own, camera, pixels = rays[ids.start : ids.stop], photo.camera, decode(photo.source)
        grid = np.mgrid[: camera.height, : camera.width][::-1].reshape(2, -1).T
        seen = camera.project((own.origins + 2 * own.directions).double().numpy())
        np.testing.assert_allclose(seen, grid + 0.5, atol=1e-3)
        np.testing.assert_allclose(own.xy, grid / grid.max(0), atol=1e-6)
        assert (own.image_ids == image_id).all() and (own.scene_ids == image_id // 3).all()
        assert own.colors.equal(pixels.rgb.view(-1, 3) / 255)
        if scenes == 2:
            z = own.depth * (own.directions @ torch.tensor(camera.cam_to_world[:3, 2]).float())
            layers = [(255 * own.alpha, pixels.alpha, 255), (own.mask, pixels.mask, 1)]
            for found, given, absent in [*layers, (z, pixels.depth, 0)]:
                np.testing.assert_allclose(found, absent if given is None else given.view(-1), 1e-5)


def test_the_parts_work_in_a_plain_dataloader(photos):
    dataset, collate = PrecomputedDataset(photos), RayCollator(photos)
    everything = all_rays(SceneDataset(photos))
    sampler = UniformSampler(photos, 50, range(3))
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=collate, num_workers=1)
    for batch, ids in zip(loader, sampler, strict=True):
        batch.validate()
        torch.testing.assert_close(batch.fields, everything[ids].fields, rtol=0, atol=0)
    shuffled = next(iter(DataLoader(dataset, 64, shuffle=True, collate_fn=collate)))
    assert len(shuffled) == 64 and len(shuffled.image_ids.unique()) > 2

    pickled = pickle.dumps(dataset)  # as for a spawned worker
    assert len(pickled) < dataset.path.stat().st_size / 4
    assert pickle.loads(pickled)[-1].directions.equal(everything.directions[-1:])


def test_precomputed_rays_are_reused_until_the_scene_changes(tmp_path):
    def opened():
        return PrecomputedDataset(TrainingPhotos([captures.load(tmp_path)]))

    captures.write_colmap(tmp_path)
    first = opened().path
    written = first.stat().st_mtime_ns
    assert opened().path.stat().st_mtime_ns == written
    os.truncate(first, 100)
    assert all_rays(opened()).colors[0].tolist() == pytest.approx(captures.noise(1)[0, 0] / 255)

    captures.save(tmp_path / "images/b.png", np.full((32, 48, 3), 255, np.uint8))
    repainted = opened()
    assert all_rays(repainted).colors[:100].eq(1).all() and not first.exists()
    captures.write_model(tmp_path / "sparse/0", poses=captures.ring(4)[::-1])
    assert not all_rays(opened()).directions.allclose(all_rays(repainted).directions)


def test_rays_that_do_not_fit_the_disk_are_refused(tmp_path, monkeypatch):
    photos = TrainingPhotos([captures.load(captures.write_colmap(tmp_path))])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(SplatlabError, match=r"too much for .*source=generated"):
        PrecomputedDataset(photos)


@pytest.mark.parametrize(
    ("name", "spoil", "rule"),
    [
        ("origins", lambda x: x[1:], r"must be torch.float32 \[9, 3\]"),
        ("image_ids", lambda x: x.int(), "image_ids must be torch.int64"),
        ("colors", lambda x: x.T.contiguous().T, "colors must be contiguous"),
        ("colors", lambda x: x * 255, r"colors must be in 0\.\.1"),
        ("origins", lambda x: x * torch.nan, "origins must be finite"),
        ("directions", lambda x: x * 2, "directions must be of length 1"),
        ("depth", lambda x: x - 1, "depth must be 0 or more"),
    ],
)
def test_validation_names_the_fault(photos, name, spoil, rule):
    rays = all_rays(SceneDataset(photos))[:10]
    with pytest.raises(SplatlabError, match=rule):
        replace(rays, **{name: spoil(getattr(rays, name))}).validate()
