"""One job of a sweep, in whichever process Hydra's launcher puts it."""

import json
import logging
import os
import pickle
import re
import signal
import subprocess
import sys
import traceback
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from splatlab.config.convert import from_plain
from splatlab.config.saved import resumed_settings
from splatlab.config.schema import Accelerator, RunConfig
from splatlab.errors import REQUEUE, SplatlabError, Stopped, require
from splatlab.files import Outputs, numbered_paths, write_file
from splatlab.run.console import console_logging
from splatlab.run_folder import RunFolder
from splatlab.sweep.experiment import written_like
from splatlab.sweep.gpu_slots import claim_gpu
from splatlab.sweep.job_record import FORMAT, JobFolders, JobRecord
from splatlab.sweep.plan import Job
from splatlab.sweep.requeue import allow_requeue_by_slurm, is_under_submitit

log = logging.getLogger("splatlab.sweep.job")  # also as `__main__`

_cuda_has_faulted = False  # CUDA then fails every call until this process ends


@dataclass(frozen=True)
class Task:
    """Hydra's task function. Launchers pickle it."""

    folders: JobFolders
    planned: Mapping[Path, RunConfig]  # empty in a search, whose jobs are not known beforehand
    swept: Collection[str]  # the keys that name a job's wandb run
    gpus: Sequence[str] = ()  # to share out, one to a process

    def __call__(self, composed: DictConfig) -> float | None:
        """Returns the job's PSNR, as the objective of Hydra's sweepers; None if it is skipped."""
        hydra, sweep = cast(DictConfig, HydraConfig.get()), self.folders.sweep
        path = sweep / str(hydra.sweep.subdir)
        path, config = (path, self.planned[path]) if self.planned else self._place(composed, hydra)
        allow_requeue_by_slurm()
        if self.gpus:
            claim_gpu(sweep, tuple(self.gpus))

        record = JobRecord.read(path)
        if record.format < FORMAT and not config.overwrite:  # as the jobs that ran beside it
            config = written_like(config, record.experiment)
        typed, logger = record.overrides, config.logger
        name = " ".join(f"{key}={value}" for key, value in typed.items() if key in self.swept)
        logger = replace(logger, group=logger.group or sweep.name, name=logger.name or name or None)
        folder = RunFolder.at(path)
        # An overwriting sweep has cleared its folders already, so what is there now is the job's.
        config = replace(config, out=str(folder.path), overwrite=False, logger=logger)
        if folder.metrics.exists():
            return _psnr(folder)
        with console_logging():
            return (_run_in_new_process if _cuda_has_faulted else _run)(config, folder)

    def _place(self, composed: DictConfig, hydra: DictConfig) -> tuple[Path, RunConfig]:
        job, own = Job.of(composed, hydra), str(hydra.sweep.subdir)
        number = int(hydra.job.num)
        with self.folders.locked():
            path = next(iter(self.folders.find(job.record)), None) or self.folders.create(
                job.record, number, lambda later: own if later == number else str(later)
            )
            with suppress(OSError):  # Hydra made it; it is empty if the job's folder is another
                Path(hydra.runtime.output_dir).rmdir()
        return path, job.config


def train(config: RunConfig) -> float | None:
    from splatlab.run.train import train  # Lightning takes seconds to import: check first

    return train(config)["psnr"]


def _run(config: RunConfig, folder: RunFolder) -> float | None:
    global _cuda_has_faulted
    record = JobRecord.read(folder.path)
    on_gpu = config.trainer.accelerator is not Accelerator.cpu and torch.cuda.is_available()
    if not on_gpu and _needs_gpu(config):
        record.write(folder.path, "skipped", "needs a CUDA GPU")
        return None

    folder.check_free(may_hold_run=True)  # or we would write over the record of a running job
    record.write(folder.path, "running")
    _remove_traceback(folder, record)
    try:
        if on_gpu:
            from splatlab.sweep.warm_up import warm_up  # imports Lightning

            warm_up(config)
        psnr = train(_going_on(config, record, folder))
    except Stopped as stop:
        record.write(folder.path, "stopped", str(stop).partition(" Go on")[0])
        if stop.signal == REQUEUE:
            signal.raise_signal(stop.signal)  # the checkpoint is saved: now submitit may requeue
        if stop.signal != signal.SIGTERM or not is_under_submitit():
            raise
    except Exception as error:
        reason, trace = str(error), traceback.format_exc()
        _cuda_has_faulted |= bool(re.search("CUDA.error", trace, re.IGNORECASE))
        if not isinstance(error, SplatlabError):
            summary = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
            reason = f"{summary} (see {_write_traceback(folder, trace).name})"
        record.write(folder.path, "failed", reason)
        log.warning("Job %s failed: %s", folder.path.name, reason)
        raise SplatlabError(reason) from None  # a plain one pickles, and holds no tensors
    else:
        record.write(folder.path, "done")
        return psnr
    # Slurm sends SIGTERM both to cancel and to pre-empt, and only a job that lives to get the
    # signal after it is requeued. So go on from the checkpoint until that comes, or SIGKILL.
    return _run(config, folder)


def _write_traceback(folder: RunFolder, trace: str) -> Path:
    paths = numbered_paths(folder.path / "error.log")
    path = next(path for path in paths if not os.path.lexists(path))
    write_file(path, trace)
    Outputs(folder.path).record([path])
    return path


def _remove_traceback(folder: RunFolder, last_try: JobRecord) -> None:
    """Release 0.1.0 kept no list of its files, but the reason for a failure names this one."""
    outputs = Outputs(folder.path, lambda path: last_try.reason.endswith(f"(see {path.name})"))
    for path in folder.path.glob("error*.log"):
        outputs.remove(path)


def _run_in_new_process(config: RunConfig, folder: RunFolder) -> float | None:
    """The job's record tells what became of it."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    JobRecord.read(folder.path).write(folder.path, "pending")
    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=env) as child:
        before = signal.signal(signal.SIGTERM, lambda *_: child.terminate())
        try:
            child.communicate(pickle.dumps(config))
        finally:
            child.wait()  # after Ctrl-C, which it gets too, it saves
            signal.signal(signal.SIGTERM, before)
    record = JobRecord.read(folder.path)
    if record.status == "stopped":
        raise Stopped(record.reason, child.returncode - 128)
    if record.status in ("pending", "running"):
        record.write(folder.path, "failed", f"its process ended with code {child.returncode}")
        record = JobRecord.read(folder.path)
    require(record.status != "failed", record.reason)
    return _psnr(folder) if record.status == "done" else None


def _going_on(config: RunConfig, record: JobRecord, folder: RunFolder) -> RunConfig:
    """The config that takes up what an earlier try has left in `folder`."""
    if not folder.checkpoint.exists():
        return replace(config, overwrite=folder.config.exists())
    saved = from_plain(resumed_settings(folder.path))
    logger = replace(config.logger, id=saved.logger.id)
    settings = config if record.format == FORMAT else saved  # its recipe may have changed since
    return replace(settings, out=config.out, resume=config.out, logger=logger)


def _psnr(folder: RunFolder) -> float | None:
    return json.loads(folder.metrics.read_text())["psnr"]


def _needs_gpu(config: RunConfig) -> bool:
    fused_options = config.model.half_sh_moments or config.model.visible_only
    return fused_options or config.kernels.gpu_only_setting() is not None


def _main() -> int:
    config = pickle.load(sys.stdin.buffer)
    try:
        with console_logging(), suppress(SplatlabError):
            _run(config, RunFolder.at(config.out))
    except Stopped as stop:
        return 128 + stop.signal
    return 0


if __name__ == "__main__":
    sys.exit(_main())
