"""`job.json`: what a sweep asked of a job, and what became of it. It outlives a failed run."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from splatlab.errors import SplatlabError
from splatlab.files import write_json, writing
from splatlab.training.run_folder import RunFolder

NAME = "job.json"


@dataclass(frozen=True)
class JobRecord:
    overrides: dict[str, str]  # by key, as typed
    experiment: dict[str, Any]  # the config's part that makes two jobs the same job
    status: str = "pending"  # then running, and done, failed, skipped or stopped
    reason: str = ""

    @classmethod
    def read(cls, folder: Path) -> "JobRecord":
        try:
            values = json.loads((folder / NAME).read_text())
            return cls(*(values[key] for key in ("overrides", "experiment", "status", "reason")))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SplatlabError(f"Cannot read {folder / NAME}: {error}") from error

    def write(self, folder: Path, status: str, reason: str = "") -> None:
        write_json(folder / NAME, asdict(replace(self, status=status, reason=reason)))


def place(record: JobRecord, sweep: Path, names: Iterable[str]) -> Path:
    """The folder in which this job ran before, or else the first of `names` that is free.

    Jobs are known by their settings and not by their number, so a sweep may grow or shrink.
    """
    with writing(sweep):
        sweep.mkdir(parents=True, exist_ok=True)
    with FileLock(sweep / ".jobs.lock"):
        for file in sorted(sweep.rglob(NAME)):
            if JobRecord.read(file.parent).experiment == record.experiment:
                return file.parent
        for name in names:
            folder = sweep / name
            if not (folder / NAME).exists() and not RunFolder(folder).config.exists():
                record.write(folder, "pending")
                return folder
    raise SplatlabError(f"hydra.sweep.subdir gives two jobs one folder, {folder}.")
