import ctypes
import gc
import multiprocessing
import os
import signal

import psutil
import pytest
import torch

from splatlab.data.rays.dataset import RayCollator, SceneDataset
from splatlab.data.rays.options import RayOptions, RaySource, Sampling
from splatlab.data.rays.photos import TrainingPhotos
from splatlab.data.rays.pipeline import RayPipeline
from splatlab.data.rays.samplers import BalancedSampler, UniformSampler
from splatlab.errors import SplatlabError
from tests.data import captures

CPU = torch.device("cpu")


def feeder(photos, steps, device=CPU, **options):
    return RayPipeline(photos, RayOptions(**options), device).feeder(steps, seed=3)


@pytest.fixture
def new_workers():
    others = set(multiprocessing.active_children())
    return lambda: [child for child in multiprocessing.active_children() if child not in others]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("source", "workers", "pin_memory", "sampler"),
    [
        ("resident", None, True, "uniform"),
        ("resident", None, True, "balanced"),
        ("generated", 0, False, "uniform"),
        ("generated", 3, True, "balanced"),
        ("precomputed", 2, True, "uniform"),
    ],
)
def test_every_source_gives_the_same_batches(
    photos, new_workers, device, source, workers, pin_memory, sampler
):
    """In blocks of 4 steps and a last one of 3. All are kept, so none may be written over."""
    steps, options = range(5, 72), {"workers": workers, "pin_memory": pin_memory, "batch_size": 33}
    options |= {"source": RaySource[source], "sampler": Sampling[sampler]}
    found = list(feeder(photos, steps, torch.device(device), **options))
    assert not new_workers()
    kind = BalancedSampler if sampler == "balanced" else UniformSampler
    ids = kind(photos, 33, steps, seed=3).draw(steps)
    wanted = RayCollator(photos)(SceneDataset(photos).__getitems__(ids)).split(33)
    tolerance = 0 if device == "cpu" else 1e-6
    for batch, expected in zip((b for pair in found for b in pair), wanted, strict=True):
        assert batch.origins.device == torch.device(device)
        assert all(field.is_contiguous() for field in batch.fields.values())
        torch.testing.assert_close(batch.to(CPU).fields, expected.fields, rtol=0, atol=tolerance)


def test_the_default_source_follows_the_scenes_size(photos):
    def chosen(device, ram, gpu):
        sizes = (photos.decoded_bytes * ram, photos.decoded_bytes * gpu)
        return RayPipeline(photos, RayOptions(), torch.device(device), *sizes).source.name

    assert chosen("cuda", ram=0, gpu=5) == chosen("cpu", ram=1, gpu=0) == "resident"
    assert chosen("cuda", ram=1, gpu=3) == "generated"
    assert chosen("cuda", ram=0.9, gpu=3) == chosen("cpu", ram=0.9, gpu=0) == "precomputed"


def test_a_dead_worker_is_an_error(photos, new_workers, monkeypatch):
    monkeypatch.setattr(torch.utils.data._utils, "MP_STATUS_CHECK_INTERVAL", 0.2)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # an earlier DataLoader's handler would be first
    batches = iter(feeder(photos, range(64), source=RaySource.generated, workers=2, batch_size=8))
    next(batches)
    os.kill(new_workers()[0].pid, signal.SIGKILL)
    with pytest.raises(SplatlabError, match="process that loads rays has died"):
        list(batches)
    gc.collect()
    assert not new_workers()


def anonymous_bytes(pid):
    """Private pages would not do: they grow whenever the parent writes to one that was shared."""
    memory = psutil.Process(pid).memory_info()
    return memory.rss - memory.shared


@pytest.mark.parametrize("source", [RaySource.generated, RaySource.precomputed])
def test_workers_share_the_scene_and_do_not_grow(tmp_path, new_workers, source):
    size, lens = (2048, 1024), ["1 PINHOLE 2048 1024 2000 2000 1024 512"]
    captures.write_model(tmp_path / "sparse/0", cameras=lens)
    for name in captures.NAMES:
        captures.save(tmp_path / "images" / name, captures.Image.new("RGB", size))
    photos = TrainingPhotos([captures.load(tmp_path, test_every=0)])
    batches = feeder(photos, range(800), source=source, workers=2, batch_size=512)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or a worker could hide a copy in the heap that is free
    inherited, added = anonymous_bytes(os.getpid()), []
    for step, _ in enumerate(batches):
        if step in (100, 700):
            added.append([anonymous_bytes(child.pid) - inherited for child in new_workers()])
    early, late = torch.tensor(added)
    assert len(late) == 2 and (late < photos.decoded_bytes / 2).all()
    assert (late - early < 2**21).all()
