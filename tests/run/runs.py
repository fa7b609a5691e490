"""Tiny runs, in this process or in one of their own."""

import csv
import json
import multiprocessing
import os
import struct
import sys
from contextlib import chdir
from multiprocessing import forkserver
from pathlib import Path

import torch
from lightning import Callback

from splatlab.cli import main
from splatlab.config.checks import single_run
from splatlab.config.loader import composing
from splatlab.config.overrides import with_text_quoted
from splatlab.run.train import train

QUICK = [
    *("recipe=demo", "logger=csv", "trainer.accelerator=cpu", "trainer.initial_scores=false"),
    *("trainer.max_steps=4", "trainer.nominal_steps=null", "data.test_every=4"),
    "trainer.pose_fitted_scores=false",
]
# Every kind of state changes within a dozen steps.
EVENTFUL = [
    *("trainer.max_steps=12", "model.sh_degree_every=3", "model.background=random"),
    *("strategy.refine_start=0", "strategy.refine_every=3", "strategy.max_gaussians=60"),
    *("model.bilagrid=true", "model.grids={width:3,height:3,levels:2,warmup_steps:2}"),
    *("model.pose_opt=true", "model.poses.lr=1e-3"),
]
_COMPOSED = {}


def composed(overrides):
    """As `compose`, but Hydra reads each choice of files only once for all tests."""
    with composing() as composer:
        composer._composed = _COMPOSED
        return single_run(composer.load(with_text_quoted(overrides)))


def arguments(scene, out, *overrides):
    return [*QUICK, f"data.path={scene}", f"out={out}", *overrides]


def run(scene, out, *overrides, **options):
    return train(composed(arguments(scene, out, *overrides)), **options)


def resume(path, *overrides, **options):
    return train(composed([f"resume={path}", *overrides]), **options)


def saved(out):
    return torch.load(out / "checkpoints/last.ckpt", weights_only=True)


def metrics_of(out):
    return json.loads((out / "metrics.json").read_text())


def history(out, name):
    """The logged values of `name`, as (step, value)."""
    with (out / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    return [(int(row["step"]), float(row["value"])) for row in rows if row["name"] == name]


def assert_same_model(a, b):
    first, second = saved(a)["model"], saved(b)["model"]
    torch.testing.assert_close(first, second, rtol=0, atol=0)


class At(Callback):
    """Calls `action(module)` once `step` steps are done."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_end(self, trainer, module, *_):
        if module.model.steps_done == self.step:
            self.action(module)


def signal_at(step, number):
    return At(step, lambda _: os.kill(os.getpid(), number))


def start(target, *arguments):
    """Call `target` in a real process, forked from one that has done the slow imports."""
    multiprocessing.set_forkserver_preload(["tests.run.preload"])
    with chdir(Path(__file__).parents[2]):  # or the server would not find `tests`, and say nothing
        forkserver.ensure_running()
    process = multiprocessing.get_context("forkserver").Process(
        target=target, args=arguments, daemon=True
    )
    process.start()
    return process


def exit_code(process, seconds=120):
    process.join(seconds)
    process.kill()
    return process.exitcode


def command(argv):
    sys.exit(main(argv))


def wandb_records(file):
    """The records of an offline run. The file is a LevelDB log after a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset, block, payload = file.read_bytes(), 7, 32768, b""
    while offset + 7 <= len(data):
        if (left := block - offset % block) < 7:
            offset += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, offset)
        payload += data[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(payload)
            payload = b""


def wandb_run(file):
    def values(items):
        return {".".join(i.nested_key) or i.key: json.loads(i.value_json) for i in items}

    result = {"config": {}, "summary": {}, "history": [], "exit_code": None}
    for record in wandb_records(file):
        kind = record.WhichOneof("record_type")
        if kind == "run":
            result |= {"id": record.run.run_id, "name": record.run.display_name}
            result |= {"group": record.run.run_group, "resume": record.run.resume}
        elif kind in ("config", "summary"):
            result[kind] |= values(getattr(record, kind).update)
        elif kind == "history":
            result["history"].append(values(record.history.item))
        elif kind == "exit":
            result["exit_code"] = record.exit.exit_code
    return result


def wandb_runs(out):
    return [wandb_run(file) for file in sorted(out.glob("wandb/offline-run-*/run-*.wandb"))]
