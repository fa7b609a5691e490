"""`splatlab train -m`: a Hydra multirun whose jobs are checked first, and run only once."""

import logging
from collections.abc import Collection, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from splatlab.config.checks import resolving, warn_of_idle_settings
from splatlab.config.convert import escaped, explained, from_plain, to_yaml
from splatlab.config.loader import Composer
from splatlab.config.overrides import parse, quoted, with_text_quoted
from splatlab.config.saved import as_saved
from splatlab.config.schema import RunConfig
from splatlab.errors import SplatlabError, require
from splatlab.files import write_file
from splatlab.run.start import keep_out_of_scene
from splatlab.run_folder import SWEEP_FILE, RunFolder, is_our_config, remove_report
from splatlab.sweep.gpu_slots import visible_gpus
from splatlab.sweep.hydra_app import HydraApp
from splatlab.sweep.job import Task
from splatlab.sweep.job_record import NAME, JobFolders, JobRecord
from splatlab.sweep.outdated import warn_of_mixed_releases, warn_of_outdated_jobs
from splatlab.sweep.plan import Job, grid_jobs
from splatlab.sweep.suite import with_scenes_listed

log = logging.getLogger(__name__)

_PLUGINS = {
    "joblib": "hydra-joblib-launcher",
    "submitit": "hydra-submitit-launcher",
    "optuna": "hydra-optuna-sweeper",
}


class Outcome(NamedTuple):
    folder: Path
    failure: str | None


def multirun(composer: Composer, lines: Sequence[str]) -> Outcome:
    """Raises only before the first job. What goes wrong after that is in the outcome."""
    lines = with_scenes_listed(with_text_quoted(lines, multirun=True))
    overrides = parse(lines)
    _check_plugins(overrides)
    shared = composer.load([*lines, "hydra.mode=MULTIRUN"])
    swept = {override.key_or_group for override in overrides if override.is_sweep_override()}
    require("out" not in swept, "A sweep has one out=. Its jobs get numbered folders in it.")
    sweep = _settle_folder(shared, {override.key_or_group for override in overrides})
    app = HydraApp(composer, shared)
    with explained():
        combinations = app.combinations()
        jobs = grid_jobs(app, combinations or [])
        swept |= {key.lstrip("+") for key in shared.hydra.sweeper.get("params") or ()}
        gpus = _gpus_to_share(shared.hydra.launcher)
        _check_one_task(shared.hydra.launcher)
    warn_of_idle_settings([(job.overrides, job.config) for job in jobs])
    is_default = sweep.is_relative_to(Path("multirun").absolute())  # Hydra's
    for scene in {job.config.data.path for job in jobs} or {shared.data.path}:
        keep_out_of_scene(scene, None if is_default else sweep)

    folders = JobFolders(sweep)
    with folders.locked():
        todo = _place(jobs, folders, shared.hydra)
        if combinations is None and shared.overwrite:
            _reset_trials(folders, swept)
    warn_of_outdated_jobs(folders.records)
    warn_of_mixed_releases(folders.records)
    app.notify("on_multirun_start")
    task = Task(folders, {path: job.config for path, job in todo}, swept, gpus)
    try:
        if combinations is None:
            app.search(task)
        else:
            _launch(app, task, todo, len(jobs))
    except Exception as error:  # launchers and sweepers raise what they like
        return Outcome(sweep, str(error).strip() or type(error).__name__)
    app.notify("on_multirun_end")
    return Outcome(sweep, None)


def _check_plugins(overrides: Sequence[Override]) -> None:
    """Hydra would only say that there is no such option."""
    for override in overrides:
        if override.key_or_group in ("hydra/launcher", "hydra/sweeper", "sweeps"):
            for name, package in _PLUGINS.items():
                if str(override.value()).startswith(name):
                    found = any(metadata.distributions(name=package))
                    require(found, f"{override.input_line} needs `pip install {package}`.")


def _check_one_task(launcher: DictConfig) -> None:
    for key in ("nodes", "tasks_per_node"):
        require(
            launcher.get(key, 1) == 1,
            f"hydra.launcher.{key} must be 1: each job of a sweep starts its own ranks, on one "
            "machine. For N GPUs a job, set hydra.launcher.gpus_per_node=N trainer.devices=N.",
        )


def _settle_folder(shared: DictConfig, named: Collection[str]) -> Path:
    """Resolved once, so that a `${now:...}` or a `${seed}` in it is the same for every job."""
    with resolving(shared):
        is_twice = shared.out and "hydra.sweep.dir" in named
        require(not is_twice, "Give out or hydra.sweep.dir, not both.")
        sweep = Path(shared.out or shared.hydra.sweep.dir).expanduser().absolute()
    holds_run = RunFolder(sweep).has_run_config()
    require(not holds_run, f"{sweep} holds a single run. Give the sweep another out=.")
    require(
        not (sweep / SWEEP_FILE).exists() or is_our_config(sweep / SWEEP_FILE),
        f"{sweep} holds another program's {SWEEP_FILE}. Give the sweep another out=.",
    )
    shared.hydra.sweep.dir = escaped(str(sweep))
    shared.hydra.overrides.hydra.append(f"hydra.sweep.dir={quoted(str(sweep))}")
    return sweep


def _gpus_to_share(launcher: DictConfig) -> list[str]:
    """With joblib, this also lowers the number of workers to the number of GPUs."""
    if not launcher._target_.endswith("JoblibLauncher") or not (gpus := visible_gpus()):
        return []
    launcher.n_jobs = len(gpus) if launcher.n_jobs < 0 else min(launcher.n_jobs, len(gpus))
    return gpus if launcher.n_jobs > 1 else []  # a single worker is this very process


def _place(jobs: Sequence[Job], folders: JobFolders, hydra: DictConfig) -> list[tuple[Path, Job]]:
    """The jobs that are still to run, each with its folder."""
    providers = [source.provider for source in hydra.runtime.config_sources]
    uses_own_files = any("command-line" in name or "searchpath" in name for name in providers)
    placed: dict[Path, Job] = {}
    afresh: dict[Path, tuple[JobRecord, RunConfig]] = {}
    for number, job in enumerate(jobs):
        earlier = folders.find(job.record, uses_own_files, even_if_altered=job.config.overwrite)
        path = earlier[0] if earlier else folders.create(job.record, number, job.folder_name)
        placed[path] = job
        if job.config.overwrite:
            afresh |= dict.fromkeys(earlier, (job.record, job.config))
    _reset(folders.sweep, afresh)
    for spare in afresh.keys() - placed.keys():  # it was altered, and its job has run since
        for file in (spare / NAME, RunFolder(spare).config):
            file.unlink(missing_ok=True)

    todo = [(path, job) for path, job in placed.items() if not RunFolder(path).metrics.exists()]
    if len(todo) < len(jobs):
        log.info("%d of %d jobs are finished already.", len(jobs) - len(todo), len(jobs))
    # A job that broke may have taken its process or its GPU along, and may do so again.
    return sorted(todo, key=lambda pair: JobRecord.read(pair[0]).status in ("failed", "running"))


def _reset_trials(folders: JobFolders, searched: Collection[str]) -> None:
    """Those of an earlier search over the same keys."""
    trials = {at: r for at, r in folders.records.items() if r.overrides.keys() >= set(searched)}
    _reset(
        folders.sweep,
        {at: (record, from_plain(record.experiment)) for at, record in trials.items()},
    )


def _reset(sweep: Path, jobs: Mapping[Path, tuple[JobRecord, RunConfig]]) -> None:
    """Before the first job starts, so that no old result outlasts a sweep that ends early."""
    for path, (_, config) in jobs.items():
        RunFolder(path).check_replaceable(needed=config.model.init_ply)
        RunFolder(path).check_free(may_hold_run=True)
    if jobs:
        remove_report(sweep)
    for path, (record, config) in jobs.items():
        run = RunFolder(path)
        if run.has_run_config():
            run.clear()
            # Without a config, files that `clear` has spared would make the folder a stranger's.
            write_file(run.config, to_yaml(as_saved(config, run)))
        record.write(path, "pending")


def _launch(app: HydraApp, task: Task, todo: Sequence[tuple[Path, Job]], total: int) -> None:
    sweep = task.folders.sweep
    write_file(sweep / SWEEP_FILE, OmegaConf.to_yaml(app.config))
    lines = [
        [*job.overrides, f"hydra.sweep.subdir={quoted(str(path.relative_to(sweep)))}"]
        for path, job in todo
    ]
    if lines and (errors := app.launch(lines, task)):
        raise SplatlabError(f"{len(errors)} of {total} jobs failed. The first: {errors[0]}")
