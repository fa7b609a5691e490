import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from splatlab.data import cache as cache_module
from splatlab.data import disk_cache
from splatlab.data.cache import GIB, PhotoCache
from splatlab.data.options import SceneOptions
from splatlab.errors import SplatlabError
from tests.data.captures import load, noise, save, write_colmap

PHOTO = 48 * 32 * 3 / GIB
NAMES = [f"{i}.png" for i in range(8)]


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    """Lists the disk cache, which starts empty."""
    monkeypatch.setenv("SPLATLAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(disk_cache, "SPARE_BYTES", 0)
    return lambda: sorted(path for path in (tmp_path / "cache").rglob("*") if path.is_file())


@pytest.fixture
def root(tmp_path):
    return write_colmap(tmp_path / "scene", NAMES)


@pytest.fixture
def decodes(monkeypatch):
    """The names of the photos decoded so far."""
    names, decode = [], cache_module.decode
    monkeypatch.setattr(
        cache_module, "decode", lambda s: names.append(s.color.path.name) or decode(s)
    )
    return names


def warmed(root, photos_in_ram, photos_on_disk=100, **options):
    budgets = SceneOptions(cache_gib=photos_in_ram * PHOTO, disk_cache_gib=photos_on_disk * PHOTO)
    cache = PhotoCache(load(root, **options), budgets)
    cache.warm()
    return cache


def assert_right(cache):
    for i in range(len(cache)):
        np.testing.assert_array_equal(cache[i].rgb, noise(i))


def test_photos_that_fit_decode_once_and_leave_the_disk_alone(root, decodes, entries):
    cache = warmed(root, 8)
    assert sorted(decodes) == NAMES
    assert_right(cache)
    assert len(decodes) == 8 and entries() == []


def test_photos_set_aside_are_not_decoded(root, decodes):
    warmed(root, 8, val_every=2)
    assert sorted(decodes) == NAMES[1:]


def test_threads_share_one_bounded_cache(root, decodes):
    cache = warmed(root, 3)

    def fetch(index):
        np.testing.assert_array_equal(cache[index].rgb, noise(index))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fetch, np.random.default_rng(0).integers(8, size=200)))
    assert cache.bytes_of(cache._held) == 3 * PHOTO * GIB
    assert len(decodes) == 8


def test_the_disk_gives_back_every_layer(root, decodes):
    save(root / "images/0.png", np.dstack([noise(0), noise(1)[..., 0]]))
    save(root / "masks/0.png", noise(2)[..., 0])
    save(root / "depths/0.png", noise(3)[..., 0].astype(np.uint16))
    expected = warmed(root, 100, depths=True, downscale=3)[0]
    cache = warmed(root, 0, depths=True, downscale=3)
    decodes.clear()
    for layer, reference in zip(cache[0], expected, strict=True):
        assert layer.is_contiguous() and reference.is_contiguous()
        torch.testing.assert_close(layer, reference, rtol=0, atol=0)
    assert decodes == []


def test_ram_and_disk_add_up_and_keep_their_photos_through_the_epochs(root, decodes):
    cache = warmed(root, 5, photos_on_disk=2.5)
    decodes.clear()
    assert_right(cache)
    assert_right(cache)
    assert decodes == ["0.png"] * 2  # the held-out photo comes last


def test_a_later_run_decodes_only_what_changed(root, decodes):
    warmed(root, 0)
    decodes.clear()
    before = (root / "images/5.png").stat()
    save(root / "images/5.png", noise(50))
    os.utime(root / "images/5.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(warmed(root, 0)[5].rgb, noise(50))
    assert decodes == ["5.png"]
    assert warmed(root, 0, downscale=2)[5].rgb.shape == (16, 24, 3)


def test_damaged_and_deleted_entries_are_decoded_again(root, decodes, entries):
    cache = warmed(root, 0)
    cut, flipped, gone, *_ = entries()
    cut.write_bytes(cut.read_bytes()[:100])
    flipped.write_bytes(flipped.read_bytes()[:99] + b"damage" + flipped.read_bytes()[105:])
    gone.unlink()
    decodes.clear()
    assert_right(cache)
    assert_right(cache)
    assert len(decodes) == 3


def test_the_disk_budget_holds_across_scenes(root, decodes, entries):
    for scene in (root, shutil.copytree(root, root.with_name("other"))):
        cache = warmed(scene, 0, photos_on_disk=5.5)
        decodes.clear()
        assert_right(cache)
        assert len(entries()) == 5 and len(decodes) == 3


def test_caches_that_fill_at_once_share_entries(root, entries):
    with ThreadPoolExecutor(3) as pool:
        for cache in pool.map(lambda _: warmed(root, 1), range(3)):
            assert_right(cache)
    assert len(entries()) == 7


def test_a_nearly_full_disk_is_left_alone(root, entries, monkeypatch):
    monkeypatch.setattr(disk_cache, "SPARE_BYTES", 2**60)
    assert_right(warmed(root, 2))
    assert entries() == []


def test_training_goes_on_without_the_disk_cache(root, tmp_path, caplog):
    cache = PhotoCache(load(root), SceneOptions(cache_gib=0))
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    assert_right(cache)
    assert_right(warmed(root, 0))
    assert [message[:12] for message in caplog.messages] == ["Cannot write", "No disk cach"]


def test_a_photo_that_vanishes_after_loading_is_named(root):
    cache = PhotoCache(load(root), SceneOptions())
    (root / "images/3.png").unlink()
    with pytest.raises(SplatlabError, match=r"3\.png"):
        cache.warm()
