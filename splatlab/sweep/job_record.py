"""`job.json`: what a sweep asked of a job, and what became of it. It outlives a failed run."""

import itertools
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from splatlab.config.convert import flattened, read_yaml
from splatlab.config.schema import RunConfig
from splatlab.errors import SplatlabError, require
from splatlab.files import write_json, writing
from splatlab.run_folder import RunFolder
from splatlab.settings import INCIDENTAL, marked
from splatlab.sweep.experiment import departures

NAME = "job.json"
FORMAT = 2  # 1 had no such key, and was written when the recipes had other values

# A run saves these in another form than a record does.
_REWRITTEN = ("resume", "tiling.", "data.path", "data.more_paths", "model.init_ply")


@dataclass(frozen=True)
class JobRecord:
    overrides: dict[str, str]  # by key, as typed
    experiment: dict[str, Any]  # the config's part that makes two jobs the same job
    status: str = "pending"  # then running, and done, failed, skipped or stopped
    reason: str = ""
    format: int = FORMAT

    @classmethod
    def read(cls, folder: Path) -> "JobRecord":
        try:
            return cls(**{"format": 1, **json.loads((folder / NAME).read_text())})
        except (OSError, ValueError, TypeError) as error:
            raise SplatlabError(f"Cannot read {folder / NAME}: {error}") from error

    def write(self, folder: Path, status: str, reason: str = "") -> None:
        write_json(folder / NAME, asdict(replace(self, status=status, reason=reason)))

    @property
    def identity(self) -> str:
        return json.dumps(departures(self.experiment), sort_keys=True)

    @property
    def command(self) -> str:
        """What was typed, and the scene and recipe to which that led.

        Format 1 lists an automatic recipe among the overrides, as if it had been typed.
        """
        incidental = tuple(f"{key}." for key in marked(RunConfig, INCIDENTAL))
        typed = {k: v for k, v in self.overrides.items() if not f"{k}.".startswith(incidental)}
        led_to = {"data.path": self.experiment["data"]["path"], "recipe": self.experiment["recipe"]}
        return json.dumps(typed | led_to, sort_keys=True)


class JobFolders:
    """The jobs in a sweep's folder. They are known by their settings and not by their number, so
    a sweep may grow or shrink. Each record is read once.
    """

    def __init__(self, sweep: Path) -> None:
        self.sweep = sweep
        self.records: dict[Path, JobRecord] = {}  # as they were when found
        self._known_as: dict[str, list[Path]] = defaultdict(list)
        self._next_number = 0

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes from placing jobs, and take note of those that they have placed."""
        with writing(self.sweep):
            self.sweep.mkdir(parents=True, exist_ok=True)
        with FileLock(self.sweep / ".jobs.lock"):
            for parent, folders, files in os.walk(self.sweep):
                folders[:] = sorted(n for n in folders if Path(parent, n) not in self.records)
                if NAME in files and Path(parent) not in self.records:
                    self._add(Path(parent), JobRecord.read(Path(parent)))
            yield

    def find(
        self, record: JobRecord, uses_own_files: bool = False, even_if_altered: bool = False
    ) -> list[Path]:
        """The folders in which this job ran before.

        A job of format 1 is also known by its command, since our recipes have changed. A user's
        own files may have changed too, so with those it must agree in every key that it had.
        """
        found = self._known_as[record.identity] + [
            folder
            for folder in self._known_as[record.command]
            if not uses_own_files or _agrees(self.records[folder].experiment, record.experiment)
        ]
        return [folder for folder in found if even_if_altered or self._is_unaltered(folder)]

    def create(self, record: JobRecord, number: int, name_of: Callable[[int], str]) -> Path:
        """The first free folder among those of this job number and later ones."""
        for later in itertools.count(max(number, self._next_number)):
            folder = self.sweep / name_of(later)
            if not (folder / NAME).exists() and not RunFolder(folder).config.exists():
                break
            is_numbered = name_of(later + 1) != name_of(later)
            require(is_numbered, f"hydra.sweep.subdir gives two jobs one folder, {folder}.")
        self._next_number = later + 1
        record.write(folder, "pending")
        self._add(folder, record)
        return folder

    def _add(self, folder: Path, record: JobRecord) -> None:
        self.records[folder] = record
        self._known_as[record.identity].append(folder)
        if record.format == 1:
            self._known_as[record.command].append(folder)

    def _is_unaltered(self, folder: Path) -> bool:
        """False once someone has resumed the job's run with other settings."""
        run = RunFolder(folder)
        if not run.has_run_config():
            return True
        return _agrees(self.records[folder].experiment, read_yaml(run.config), _REWRITTEN)


def _agrees(asked: dict[str, Any], config: dict[str, Any], but: tuple[str, ...] = ()) -> bool:
    """None leaves a value to the run. Format 1 had `model.packed` true where it now has None."""
    values, but = dict(flattened(config)), (*but, "model.packed")
    return all(v in (None, values.get(k)) for k, v in flattened(asked) if not k.startswith(but))
