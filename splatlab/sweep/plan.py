"""From a sweep's overrides to its jobs."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

from splatlab.config.checks import checked, resolving
from splatlab.config.convert import to_plain
from splatlab.config.overrides import parse, task_overrides
from splatlab.config.schema import RunConfig, TrainerConfig
from splatlab.errors import require
from splatlab.sweep.experiment import experiment, without_idle_settings
from splatlab.sweep.hydra_app import HydraApp
from splatlab.sweep.job_record import JobRecord


@dataclass(frozen=True)
class Job:
    overrides: Sequence[str]
    config: RunConfig
    hydra: DictConfig
    record: JobRecord

    @classmethod
    def of(cls, composed: DictConfig, hydra: DictConfig) -> "Job":
        config, lines = checked(composed), task_overrides(hydra)
        _check_ranks(config.trainer)
        typed = {override.key_or_group: _as_typed(override) for override in parse(lines)}
        settings = experiment(to_plain(config))
        if "sweeps" in typed:  # a product typed by hand gets every run that it asks for
            settings = without_idle_settings(settings)
        return cls(lines, config, hydra, JobRecord(typed, json.loads(json.dumps(settings))))

    def folder_name(self, number: int) -> str:
        self.hydra.job.num = number
        return str(self.hydra.sweep.subdir)


def grid_jobs(app: HydraApp, combinations: Sequence[list[str]]) -> list[Job]:
    """Every combination, checked. Those that mean the same become one job."""
    same: dict[str, list[Job]] = {}
    for number, combination in enumerate(combinations):
        composed = app.loader.load_sweep_config(app.config, combination)
        composed.hydra.job.id = composed.hydra.job.num = number
        with resolving(composed):
            job = Job.of(composed, composed.hydra)
        same.setdefault(job.record.identity, []).append(job)
    return [_merged(jobs) for jobs in same.values()]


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
    value = override.value()
    return value if isinstance(value, str) else str(override.input_line).partition("=")[2]
