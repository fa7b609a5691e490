"""Time whole training steps, through Lightning and with logging on."""

import json
import shlex
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning import Callback

from splatlab.bench import timing
from splatlab.config.loader import compose
from splatlab.config.schema import ModelKind, RunConfig
from splatlab.errors import require
from splatlab.files import resource_dir, write_json
from splatlab.models.splat.module import SplatModule
from splatlab.run.train import train
from splatlab.training.device import choose_device, fresh_gpu

_WINDOW = 20  # steps between two looks at the clock; the first window warms up
_PROFILED_STEPS = 10


class _Stopwatch(Callback):
    step_interval = _WINDOW

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_start(self, _: Any, module: Any) -> None:
        """Prepare the views that a run keeps in RAM.

        Page-locking one takes as long as a step, and torch reuses that memory in later runs. So
        it would slow the first variant alone.
        """
        data = module.data
        for step in range(0 if data.has_photos_on_device else data.schedule.max_steps):
            data.batch(step)
            if data.kept_batch(step) is None:  # then every epoch pays for its views
                return

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        model = trainer.lightning_module.model
        if model.steps_done % _WINDOW == 0:
            timing.wait(model.device)
            self.times.append(time.perf_counter())

    @property
    def step_milliseconds(self) -> list[float]:
        return [1e3 * (b - a) / _WINDOW for a, b in zip(self.times, self.times[1:], strict=False)]


def run(
    out: Path,
    overrides: Sequence[str],
    variants: Sequence[Sequence[str]] | None,
    steps: int,
    profile: bool,
) -> list[dict[str, Any]]:
    """Write `step.json` into `out`, and print a row for each variant."""
    on_gpu = torch.cuda.is_available()
    require(on_gpu or not profile, "--profile lists GPU kernels, and needs a CUDA GPU.")
    fusions = [[f"+fusion={name}"] for name in _fusions()]
    variants = variants or (fusions if on_gpu else fusions[:1])
    fixed = [
        "recipe=reference",
        f"trainer.max_steps={_WINDOW * (1 + -(-steps // _WINDOW))}",
        "strategy.refine_stop=0",
        "model.sh_degree_every=0",
        "trainer.save=false",
        "trainer.val_check_interval=0",
        "logger.mode=offline",
    ]
    configs = [compose([*fixed, *overrides, *variant]) for variant in variants]
    require(
        all(config.model.kind is ModelKind.splat for config in configs),
        "`bench step` times splats. Time a NeRF with `splatlab train model=nerf profile=true`.",
    )
    out.mkdir(parents=True, exist_ok=True)

    rows = []
    for variant, config in zip(variants, configs, strict=True):
        rows.append({"variant": shlex.join(variant), **_measure(config)})
        print(_line(rows[-1]), flush=True)
    # The profiler slows launches even after it stops, so it comes last.
    for row, config in zip(rows, configs, strict=True) if profile else ():
        row |= _profile(config)
        print(row["variant"], json.dumps(row["profile"], indent=1), flush=True)
    write_json(out / "step.json", {"overrides": list(overrides), "rows": rows})
    return rows


def _fusions() -> list[str]:
    """In the order in which the kernels' sweep turns them on."""
    sweep = yaml.safe_load((resource_dir("sweeps") / "kernels.yaml").read_bytes())
    return sweep["hydra"]["sweeper"]["params"]["+fusion"].split(",")


def _measure(config: RunConfig) -> dict[str, Any]:
    stopwatch = _Stopwatch()
    with tempfile.TemporaryDirectory() as scratch:
        metrics = train(replace(config, out=str(Path(scratch, "run"))), callbacks=[stopwatch])
    kept = ("device", "kernels", "grid", "num_gaussians", "peak_gpu_bytes", "peak_driver_gpu_bytes")
    spread = timing.Spread.of(stopwatch.step_milliseconds)
    return {"step_ms": asdict(spread), **{name: metrics[name] for name in kept}}


def _profile(config: RunConfig) -> dict[str, Any]:
    device = choose_device(config.trainer.accelerator)
    with fresh_gpu(device):
        module = SplatModule.from_config(config, device)
        first, *batches = map(module.data.batch, range(1 + _PROFILED_STEPS))
        module.update(first)
        with timing.KernelRecorder() as recorder:
            for batch in batches:
                recorder.record("step", partial(module.update, batch))
    steps = recorder.results()["step"]
    costliest = {name: round(ms, 4) for name, ms in timing.costliest_kernels(steps, 16).items()}
    total = round(timing.kernel_time(steps).median, 4)
    return {"profile": {"launches": len(steps[-1]), "device_ms": total, "costliest": costliest}}


def _line(row: dict[str, Any]) -> str:
    ms, peak = row["step_ms"], row["peak_gpu_bytes"]
    memory = "" if peak is None else f"{peak / 2**30:6.2f} GiB"
    return (
        f"{ms['median']:7.2f} ms ({ms['low']:.2f} to {ms['high']:.2f}) {memory} "
        f"{row['num_gaussians']:>10,} splats  {row['device']}  {row['variant']}"
    )
