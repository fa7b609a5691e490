"""`splatlab train -m`: a Hydra multirun."""

import logging
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from hydra._internal.callbacks import Callbacks
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper, BasicSweeperConf
from hydra._internal.hydra import Hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from splatlab.config.convert import explained
from splatlab.config.idle import warn_of_idle_settings
from splatlab.config.loader import PRIMARY, Loader
from splatlab.config.overrides import parse, quoted, with_literal_paths
from splatlab.errors import SplatlabError, require
from splatlab.files import write_file, writing
from splatlab.run.start import keep_out_of_scene
from splatlab.sweep.gpu_slots import visible_gpus
from splatlab.sweep.job import Task, is_finished
from splatlab.sweep.job_record import JobRecord, place
from splatlab.sweep.plan import Job, grid_jobs, task_overrides
from splatlab.training.run_folder import SWEEP_FILE, RunFolder

log = logging.getLogger(__name__)

_PLUGINS = {
    "joblib": "hydra-joblib-launcher",
    "submitit": "hydra-submitit-launcher",
    "optuna": "hydra-optuna-sweeper",
}


class Outcome(NamedTuple):
    folder: Path
    failure: str | None


def multirun(overrides: Sequence[str], config_dir: Path | None = None) -> Outcome:
    """Raises only before the first job. What goes wrong after that is in the outcome."""
    overrides = with_literal_paths(overrides, multirun=True)
    _check_plugins(overrides)
    loader = Loader(config_dir)
    hydra = Hydra("train", loader)
    GlobalHydra.instance().clear()
    GlobalHydra.instance().initialize(hydra)
    try:
        with explained():
            shared = hydra.compose_config(
                PRIMARY, [*overrides, "hydra.mode=MULTIRUN"], RunMode.MULTIRUN
            )
            is_grid = shared.hydra.sweeper._target_ == BasicSweeperConf._target_
            jobs = grid_jobs(loader, shared) if is_grid else []  # the others choose as they go
            if len({job.config.model.kind for job in jobs}) == 1:
                named = [override.key_or_group for override in parse(jobs[0].overrides)]
                warn_of_idle_settings(named, jobs[0].config.model.kind)
            folder = _make_folder(shared, jobs)
            swept = {o.key_or_group for o in parse(overrides) if o.is_sweep_override()}
            swept |= {key.lstrip("+") for key in shared.hydra.sweeper.get("params") or ()}
            task = Task(swept, _gpus_to_share(shared.hydra.launcher))
            context = HydraContext(loader, Callbacks(shared))
            context.callbacks.on_multirun_start(config=shared, config_name=PRIMARY)
        try:
            if is_grid:
                _launch(jobs, folder, shared, context, task)
            else:
                _search(shared, context, task)
        except Exception as error:  # launchers and sweepers raise what they like
            failure = str(error).strip() or type(error).__name__
            return Outcome(folder, failure)
        context.callbacks.on_multirun_end(config=shared, config_name=PRIMARY)
        return Outcome(folder, None)
    finally:
        GlobalHydra.instance().clear()


def _check_plugins(overrides: Sequence[str]) -> None:
    """Hydra would only say that there is no such option."""
    for override in parse(overrides):
        if override.key_or_group in ("hydra/launcher", "hydra/sweeper", "sweeps"):
            for name, package in _PLUGINS.items():
                if str(override.value()).startswith(name):
                    found = any(metadata.distributions(name=package))
                    require(found, f"{override.input_line} needs `pip install {package}`.")


def _make_folder(shared: DictConfig, jobs: Sequence[Job]) -> Path:
    folder = Path(shared.hydra.sweep.dir).expanduser()
    if folder.is_relative_to("multirun"):  # Hydra's default
        for scene in (shared.data.path, *(job.config.data.path for job in jobs)):
            keep_out_of_scene(scene)
    holds_run = RunFolder(folder).has_run_config()
    require(not holds_run, f"{folder} holds a single run. Give the sweep another out=.")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return folder.absolute()


def _gpus_to_share(launcher: DictConfig) -> list[str]:
    """With joblib, this also lowers the number of workers to the number of GPUs."""
    if not launcher._target_.endswith("JoblibLauncher") or not (gpus := visible_gpus()):
        return []
    launcher.n_jobs = len(gpus) if launcher.n_jobs < 0 else min(launcher.n_jobs, len(gpus))
    return gpus if launcher.n_jobs > 1 else []  # a single worker is this very process


def _launch(
    jobs: Sequence[Job], sweep: Path, shared: DictConfig, context: HydraContext, task: Task
) -> None:
    """As Hydra's basic sweeper does, but without the jobs that are finished or the same."""
    placed = [(job, place(job.record, sweep, job.folder_names(n))) for n, job in enumerate(jobs)]
    todo = [(job, at) for job, at in placed if not is_finished(job.config, RunFolder(at))]
    if len(todo) < len(jobs):
        log.info("%d of %d jobs are finished already.", len(jobs) - len(todo), len(jobs))
    # A job that broke may have taken its process or its GPU along, and may do so again.
    todo.sort(key=lambda pair: JobRecord.read(pair[1]).status in ("failed", "running"))
    for job, at in todo:
        if job.config.overwrite:
            job.record.write(at, "pending")
    write_file(sweep / SWEEP_FILE, OmegaConf.to_yaml(shared))
    if not todo:
        return

    launcher = Plugins.instance().instantiate_launcher(context, task, shared)
    lines = [
        [*job.overrides, f"hydra.sweep.subdir={quoted(str(at.relative_to(sweep)))}"]
        for job, at in todo
    ]
    results: list[JobReturn] = []
    for batch in BasicSweeper.split_overrides_to_chunks(lines, shared.hydra.sweeper.max_batch_size):
        results += launcher.launch(batch, initial_job_idx=len(results))
    errors = [result._return_value for result in results if result.status is JobStatus.FAILED]
    if errors:
        raise SplatlabError(f"{len(errors)} of {len(jobs)} jobs failed. The first: {errors[0]}")


def _search(shared: DictConfig, context: HydraContext, task: Task) -> None:
    sweeper = Plugins.instance().instantiate_sweeper(
        hydra_context=context, task_function=task, config=shared
    )
    sweeper.sweep(task_overrides(shared.hydra))
