"""Rays a second from each source, against a Dataset that yields one ray at a time."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, RandomSampler

from splatlab.bench import timing
from splatlab.config.loader import compose
from splatlab.data.rays.batch import RayBatch
from splatlab.data.rays.dataset import RayCollator
from splatlab.data.rays.options import RaySource
from splatlab.data.rays.photos import TrainingPhotos
from splatlab.data.rays.pipeline import RayPipeline
from splatlab.data.rays.samplers import UniformSampler
from splatlab.files import write_json
from splatlab.training.device import choose_device
from splatlab.training.scenes import open_scene

_BASELINE = "one ray at a time"
_HELD_RAYS = 2**20
_BASELINE_BATCH = 4096  # it is no faster with more
_BASELINE_BATCHES = 16  # timed, for each worker
_WARM_UP_SHARE = 0.25


class _SingleRays(Dataset[dict[str, Tensor]]):
    """The usual way, at its best: the rays are ready in RAM, and an item only indexes them."""

    def __init__(self, rays: RayBatch) -> None:
        self._fields, self._count = rays.fields, len(rays)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {name: field[index] for name, field in self._fields.items()}


def run(out: Path, overrides: Sequence[str], steps: int) -> list[dict[str, Any]]:
    """Write `rays.json` into `out`, and print a row for each loader. All deliver to the device."""
    config = compose(["model=nerf", "recipe=ngp", *overrides])
    device, options = choose_device(config.trainer.accelerator), config.data.rays
    photos = TrainingPhotos([open_scene(config.data, device, None)])
    rates = {}
    for source in (RaySource.generated, RaySource.precomputed, RaySource.resident):
        pipeline = RayPipeline(photos, replace(options, source=source), device)
        if source is RaySource.generated:
            workers = pipeline.workers or 0
            rates[_BASELINE] = _baseline_rate(pipeline, workers, device)
        batches = (batch for (batch,) in pipeline.feeder(range(steps), config.seed))
        rates[source.name] = _rate(batches, steps, device)

    rows = [
        {"loader": name, "rays_per_second": rate, "speedup": rate / rates[_BASELINE]}
        for name, rate in rates.items()
    ]
    for name, rate in rates.items():
        print(f"{rate / 1e6:9.3f} M rays/s {rate / rates[_BASELINE]:7.0f}×  {name}")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    print(f"{workers} workers, to {name}")
    settings = {"overrides": list(overrides), "device": name, "workers": workers}
    write_json(out / "rays.json", {**settings, "rows": rows})
    return rows


def _baseline_rate(pipeline: RayPipeline, workers: int, device: torch.device) -> float:
    photos = pipeline.photos
    held = UniformSampler(photos, min(_HELD_RAYS, photos.pixel_count), range(1)).draw(range(1))
    rays = _SingleRays(RayCollator(photos)(pipeline.open().__getitems__(held)))
    steps = math.ceil(_BASELINE_BATCHES * max(workers, 1) / (1 - _WARM_UP_SHARE))
    order = RandomSampler(rays, replacement=True, num_samples=steps * _BASELINE_BATCH)
    pin = device.type == "cuda"
    loader = DataLoader(rays, _BASELINE_BATCH, sampler=order, num_workers=workers, pin_memory=pin)
    return _rate((RayBatch(**fields).to(device, pin) for fields in loader), steps, device)


def _rate(batches: Iterable[RayBatch], steps: int, device: torch.device) -> float:
    """Without the first steps, in which workers start and touch their pages."""
    rays, start, first = 0, time.perf_counter(), int(_WARM_UP_SHARE * steps)
    for step, batch in enumerate(batches, 1):
        rays += len(batch)
        if step == first:
            timing.wait(device)
            rays, start = 0, time.perf_counter()
        elif step == steps:  # before the workers are shut down
            timing.wait(device)
            seconds = time.perf_counter() - start
    return rays / seconds
