"""Steps before a sweep's first job, so that it is timed on the same terms as the later ones.

CUDA loads torch's kernels at their first use, and torch's profiler slows launches after its own.
"""

import tempfile
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lightning import Callback

from splatlab.config.schema import LoggerBackend, ModelKind, RunConfig
from splatlab.run.console import muted
from splatlab.run.train import train

_STEPS = 6
_warm: set[tuple[ModelKind, bool]] = set()


class _SkipScoring(Callback):
    def on_train_end(self, *_: Any) -> None:
        raise InterruptedError


def warm_up(config: RunConfig) -> None:
    """Take a few steps and keep nothing, once for each model in a process."""
    if (key := (config.model.kind, config.profile)) in _warm:
        return
    _warm.add(key)
    data, trainer = config.data, config.trainer
    if config.model.kind is ModelKind.splat:  # a NeRF would take this as a reason to precompute
        # Decode only the photos that it uses.
        data = replace(data, cache_gib=0, disk_cache_gib=0, photos_on_gpu=False)
    trainer = replace(
        trainer,
        max_steps=_STEPS,
        nominal_steps=trainer.nominal_steps or trainer.max_steps or None,  # so that it densifies
        devices=1,
        val_check_interval=0,
        initial_scores=False,
        save=False,
    )
    config = replace(
        config,
        resume=None,
        viewer=False,
        data=data,
        trainer=trainer,
        logger=replace(config.logger, backend=LoggerBackend.csv),
    )
    # Whatever is wrong with the job, the job itself will say.
    with muted(), tempfile.TemporaryDirectory() as out, suppress(Exception):
        train(replace(config, out=out), callbacks=[_SkipScoring()])
