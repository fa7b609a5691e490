"""Each rank's peak memory and the bytes of a step, in short runs of a large made-up model."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from splatlab.config.loader import compose
from splatlab.config.schema import ModelKind, RunConfig
from splatlab.errors import require
from splatlab.files import write_json
from splatlab.run.train import train
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.seeding import seed_gaussians
from splatlab.training.device import choose_device
from splatlab.training.scenes import open_scene, with_demo_size

_DEAD_EVERY = 25  # the round of densification relocates one splat in so many


def run(out: Path, overrides: Sequence[str], splats: int, ranks: Sequence[int]) -> None:
    """Write `ranks.json` into `out`, and print a row for each number of ranks."""
    fixed = [
        "recipe=reference",
        "strategy=mcmc",
        f"strategy.max_gaussians={splats}",
        "strategy.refine_start=0",
        "strategy.refine_every=1",
        "model.sh_degree_every=0",
        "kernels.prefer_cuda_raster=true",
        "data.grid=4",
        "data.test_every=1000000",
        "data.cache_gib=0",  # so few steps need few photos
        "data.disk_cache_gib=0",
        "trainer.max_steps=3",
        "trainer.share_gpu=true",
        "trainer.save=false",
        "logger=csv",
    ]
    configs = [compose([*fixed, *overrides, f"trainer.devices={size}"]) for size in ranks]
    require(configs[0].model.kind is ModelKind.splat, "`bench ranks` needs splats, not model=nerf.")
    out.mkdir(parents=True, exist_ok=True)
    gaussians = _around_points(configs[0], splats)
    rows: list[dict[str, Any]] = []
    for config in configs:
        rows.append(_measure(config, gaussians))
        print(_line(rows[-1], rows[0]), flush=True)
        write_json(out / "ranks.json", {"overrides": list(overrides), "rows": rows})


def _around_points(config: RunConfig, count: int) -> Gaussians:
    """Each of the scene's points becomes a cloud of splats that together cover as much as it."""
    device = choose_device(config.trainer.accelerator)
    scene = open_scene(with_demo_size(config.data, device), device, None)
    seeds = seed_gaussians(scene.points, scene.colors, config.model.sh_degree, 0.5, 1, config.seed)
    copies = math.ceil(count / seeds.rows)

    def repeated(values: Tensor) -> Tensor:
        return torch.cat([values] * copies)[:count]

    splats = Gaussians(  # what is expanded takes no time to make
        repeated(seeds.means),
        repeated(seeds.log_scales[:, :1] - math.log(copies) / 2).expand(-1, 3),
        seeds.quats[:1].expand(count, -1),
        repeated(seeds.logit_opacities),
        repeated(seeds.sh_dc),
        seeds.sh_rest[:1].expand(count, -1, -1),
    )
    generator = torch.Generator().manual_seed(config.seed)
    for means in splats.means.split(seeds.rows):
        offsets = torch.randn(len(means), 3, generator=generator)
        means.addcmul_(seeds.log_scales[: len(means)].exp(), offsets)
    splats.logit_opacities[::_DEAD_EVERY] = -10
    return splats


def _measure(config: RunConfig, gaussians: Gaussians) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        metrics = train(replace(config, out=str(Path(scratch, "run"))), gaussians)
    peak = metrics["peak_gpu_bytes"]
    return {
        "ranks": config.trainer.ranks,
        "peak_gpu_bytes_by_rank": metrics.get("peak_gpu_bytes_by_rank", peak and [peak]),
        "exchanged_bytes_per_step": metrics.get("exchanged_bytes_per_step", 0),
        **{name: metrics[name] for name in ("num_gaussians", "psnr", "grid", "device", "kernels")},
    }


def _line(row: dict[str, Any], first: dict[str, Any]) -> str:
    megabytes = (row["exchanged_bytes_per_step"] or 0) / 1e6
    line = f"ranks {row['ranks']}: {row['num_gaussians']:,} splats, {megabytes:,.1f} MB a step"
    if peaks := row["peak_gpu_bytes_by_rank"]:
        line += f", peaks {' '.join(f'{peak / 2**30:.2f}' for peak in peaks)} GiB"
        if first["ranks"] == 1 < len(peaks):
            share = max(peaks) / first["peak_gpu_bytes_by_rank"][0]
            line += f", at most {share * len(peaks):.2f}/{len(peaks)} of one device's"
    return f"{line}  {row['device']}"
