"""The runs under a folder, finished or not."""

import csv
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from splatlab.errors import SplatlabError, require
from splatlab.run_folder import RunFolder
from splatlab.sweep import job_record
from splatlab.sweep.experiment import experiment
from splatlab.sweep.job_record import JobRecord

_NO_REASON = {
    "pending": "not started",
    "running": "still running, or stopped early",
    "done": "its metrics.json is gone",
}


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    settings: dict[str, Any]  # by dotted key
    overrides: dict[str, str] | None  # None outside a sweep
    status: str  # done, failed, skipped, stopped or unfinished
    reason: str = ""
    metrics: dict[str, Any] = field(default_factory=dict)  # by dotted key
    starts: list[dict[str, Any]] = field(default_factory=list)  # of provenance.json

    def curve(self, name: str) -> list[tuple[float, float]]:
        """Pixels seen, and the logged value of `name` there."""
        by_step: dict[str, dict[str, float]] = {}
        try:
            with self.folder.history.open(newline="", encoding="utf-8") as file:
                for step, key, value in list(csv.reader(file))[1:]:
                    by_step.setdefault(step, {})[key] = float(value)
        except (OSError, ValueError):
            return []
        rows = (row for row in by_step.values() if name in row and "pixels_seen" in row)
        return [(row["pixels_seen"], row[name]) for row in rows]

    def logger(self) -> dict[str, Any]:
        """Its `logger` settings; empty if it never started."""
        return (_config(self.folder) or {}).get("logger", {})


def find_runs(root: Path) -> tuple[list[Run], list[str]]:
    """The runs in job order, and a message for each folder that cannot be read."""
    require(root.is_dir(), f"{root} is not a folder.")
    folders = {
        file.parent for name in (job_record.NAME, "config.yaml") for file in root.rglob(name)
    }
    runs, problems = [], []
    for path in sorted(folders, key=_natural_order):
        try:
            if run := _read(RunFolder(path)):
                runs.append(run)
        except (OSError, ValueError, KeyError, TypeError, SplatlabError) as error:
            problems.append(f"{path.relative_to(root)} is left out: it cannot be read ({error}).")
    require(bool(runs), " ".join([f"{root} holds no runs.", *problems]))
    return runs, problems


def _read(folder: RunFolder) -> Run | None:
    if (folder.path / job_record.NAME).exists():
        record = JobRecord.read(folder.path)
    elif config := _config(folder):
        record = JobRecord({}, experiment(config), "running")
    else:
        return None  # another tool's config.yaml, such as wandb's
    settings = dict(_flattened(record.experiment))
    overrides = record.overrides if (folder.path / job_record.NAME).exists() else None
    if not folder.metrics.exists():
        status = "unfinished" if record.status in _NO_REASON else record.status
        return Run(folder, settings, overrides, status, record.reason or _NO_REASON[record.status])
    metrics = dict(_flattened(dict(json.loads(folder.metrics.read_text()))))
    starts = (
        json.loads(folder.provenance.read_text())["starts"] if folder.provenance.exists() else []
    )
    return Run(folder, settings, overrides, "done", "", metrics, starts)


def _config(folder: RunFolder) -> dict[str, Any] | None:
    try:
        values = yaml.safe_load(folder.config.read_text(encoding="utf-8"))
    except (OSError, ValueError, yaml.YAMLError):
        return None
    return values if isinstance(values, dict) and {"recipe", "trainer"} <= set(values) else None


def _flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _natural_order(path: Path) -> list[tuple[int, str]]:
    """Job 2 before job 10."""
    return [(int(p), "") if p.isdecimal() else (-1, p) for p in re.split(r"(\d+)", str(path))]
