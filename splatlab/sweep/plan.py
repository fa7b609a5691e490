"""From a sweep's overrides to its jobs and their folders."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from splatlab.config.convert import from_hydra, to_plain
from splatlab.config.loader import Loader
from splatlab.config.overrides import parse
from splatlab.config.schema import RunConfig, TrainerConfig
from splatlab.errors import require
from splatlab.sweep.experiment import experiment, without_idle_settings
from splatlab.sweep.job_record import JobRecord


@dataclass(frozen=True)
class Job:
    overrides: Sequence[str]
    config: RunConfig
    hydra: DictConfig
    record: JobRecord

    @classmethod
    def of(cls, config: RunConfig, hydra: DictConfig) -> "Job":
        _check_ranks(config.trainer)
        lines = task_overrides(hydra)
        typed = {
            o.key_or_group: value if isinstance(value := o.value(), str) else _as_typed(o)
            for o in parse(lines)
        }
        settings = experiment(to_plain(config))
        if "sweeps" in typed:  # a product typed by hand gets every run that it asks for
            settings = without_idle_settings(settings)
        return cls(lines, config, hydra, JobRecord(typed, json.loads(json.dumps(settings))))

    def folder_names(self, number: int) -> Iterator[str]:
        """What `hydra.sweep.subdir` gives for this job number and later ones, while it changes."""
        name = None
        for later in itertools.count(number):
            self.hydra.job.num = later
            previous, name = name, str(self.hydra.sweep.subdir)
            if name == previous:
                return
            yield name


def grid_jobs(loader: Loader, shared: DictConfig) -> list[Job]:
    """Every combination, checked. Those that mean the same become one job."""
    lines = [f"{key}={values}" for key, values in (shared.hydra.sweeper.params or {}).items()]
    lines += task_overrides(shared.hydra)
    overrides = OverridesParser.create(loader).parse_overrides(lines)
    (combinations,) = BasicSweeper.split_arguments(overrides, max_batch_size=None)
    same: dict[str, list[Job]] = {}
    for combination in combinations:
        composed = loader.load_sweep_config(shared, list(combination))
        job = Job.of(from_hydra(composed), composed.hydra)
        same.setdefault(json.dumps(job.record.experiment, sort_keys=True), []).append(job)
    return [_merged(jobs) for jobs in same.values()]


def task_overrides(hydra: DictConfig) -> list[str]:
    return cast(list[str], OmegaConf.to_container(hydra.overrides.task, resolve=False))


def _check_ranks(options: TrainerConfig) -> None:
    if options.ranks > 1:
        from splatlab.distributed.cluster import is_started_by_cluster  # imports Lightning

        require(
            options.num_nodes == 1 and not is_started_by_cluster(),
            "Each job of a sweep starts its own ranks, on one machine. Leave out torchrun, srun "
            "and trainer.num_nodes, or train one run at a time.",
        )


def _merged(jobs: Sequence[Job]) -> Job:
    """The first, named only by the overrides on which all agree."""
    agreed = {
        key: value
        for key, value in jobs[0].record.overrides.items()
        if all(job.record.overrides.get(key) == value for job in jobs)
    }
    return replace(jobs[0], record=replace(jobs[0].record, overrides=agreed))


def _as_typed(override: Override) -> str:
    return str(override.input_line).partition("=")[2]
