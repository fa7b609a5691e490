"""One job of a sweep, in whichever process Hydra's launcher puts it."""

import itertools
import json
import logging
import signal
import traceback
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from splatlab.config.convert import from_hydra, read_yaml
from splatlab.config.schema import Accelerator, RunConfig
from splatlab.errors import REQUEUE, SplatlabError, Stopped
from splatlab.files import write_file
from splatlab.run.console import console_logging
from splatlab.sweep.gpu_slots import claim_gpu
from splatlab.sweep.job_record import JobRecord, place
from splatlab.sweep.plan import Job
from splatlab.training.run_folder import RunFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    """Hydra's task function. Launchers pickle it."""

    swept: Collection[str]  # the keys that name a job's wandb run
    gpus: Sequence[str] = ()  # to share out, one to a process

    def __call__(self, composed: DictConfig) -> float | None:
        """Returns the job's PSNR, as the objective of Hydra's sweepers; None if it is skipped."""
        hydra = cast(DictConfig, HydraConfig.get())
        job, own = Job.of(from_hydra(composed), hydra), Path(hydra.runtime.output_dir)
        sweep = Path(hydra.sweep.dir).absolute()
        names = itertools.chain([str(hydra.sweep.subdir)], map(str, itertools.count()))
        folder = RunFolder.at(place(job.record, sweep, names))
        with suppress(OSError):
            own.rmdir()  # Hydra made it; it is empty if the job's folder is another
        if self.gpus:
            claim_gpu(sweep, tuple(self.gpus))

        record, logger = JobRecord.read(folder.path), job.config.logger
        varied = [f"{key}={value}" for key, value in record.overrides.items() if key in self.swept]
        name = logger.name or " ".join(varied) or None
        logger = replace(logger, group=logger.group or sweep.name, name=name)
        with console_logging():
            return _run(replace(job.config, out=str(folder.path), logger=logger), record, folder)


def is_finished(config: RunConfig, folder: RunFolder) -> bool:
    return folder.metrics.exists() and not config.overwrite


def train(config: RunConfig) -> float | None:
    from splatlab.run.train import train  # Lightning takes seconds to import: check first

    return train(config)["psnr"]


def _run(config: RunConfig, record: JobRecord, folder: RunFolder) -> float | None:
    if record.status == "stopped":  # requeued, and what is there is its own
        config = replace(config, overwrite=False)
    if is_finished(config, folder):
        return json.loads(folder.metrics.read_text())["psnr"]
    on_gpu = config.trainer.accelerator is not Accelerator.cpu and torch.cuda.is_available()
    if not on_gpu and _needs_gpu(config):
        record.write(folder.path, "skipped", "needs a CUDA GPU")
        return None

    folder.check_free(may_hold_run=True)  # or we would write over the record of a running job
    record.write(folder.path, "running")
    (folder.path / "error.log").unlink(missing_ok=True)
    try:
        if on_gpu:
            from splatlab.sweep.warm_up import warm_up  # imports Lightning

            warm_up(config)
        psnr = train(_going_on(config, folder))
    except Stopped as stop:
        record.write(folder.path, "stopped", str(stop).partition(" Go on")[0])
        if stop.signal == REQUEUE:
            signal.raise_signal(stop.signal)  # the checkpoint is saved: now submitit may requeue
        raise
    except Exception as error:
        reason = str(error)
        if not isinstance(error, SplatlabError):
            summary = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
            reason = f"{summary} (see error.log)"
            write_file(folder.path / "error.log", traceback.format_exc())
        record.write(folder.path, "failed", reason)
        log.warning("Job %s failed: %s", folder.path.name, reason)
        raise SplatlabError(reason) from None  # a plain one pickles, and holds no tensors
    record.write(folder.path, "done")
    return psnr


def _going_on(config: RunConfig, folder: RunFolder) -> RunConfig:
    """The config that takes up what an earlier try has left in `folder`."""
    if config.overwrite or not folder.config.exists():
        return config
    if not folder.checkpoint.exists():
        return replace(config, overwrite=True)
    logger = replace(config.logger, id=read_yaml(folder.config)["logger"]["id"])
    return replace(config, resume=str(folder.path), logger=logger)


def _needs_gpu(config: RunConfig) -> bool:
    fused_options = config.model.half_sh_moments or config.model.visible_only
    return fused_options or config.kernels.gpu_only_setting() is not None
