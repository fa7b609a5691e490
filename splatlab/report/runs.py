"""The runs under a folder, finished or not, and the splat files that were scored there."""

import csv
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from splatlab.config.convert import Plain, flattened
from splatlab.errors import SplatlabError, require
from splatlab.run_folder import RunFolder
from splatlab.sweep import job_record
from splatlab.sweep.experiment import experiment, without_idle_settings
from splatlab.sweep.job_record import JobRecord

_NO_REASON = {
    "pending": "not started",
    "running": "still running, or stopped early",
    "done": "its metrics.json is gone",
}
_SETTLED_BY_THE_RUN = (
    "resume",
    "tiling.",
    "data.path",
    "data.more_paths",
    "data.images",
    "data.demo.",
    "model.init_ply",
    "model.packed",
)
_SCORES = ("psnr", "ssim", "lpips")


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    settings: dict[str, Any]  # by dotted key
    overrides: dict[str, str] | None  # None outside a sweep
    status: str  # done, failed, skipped, stopped or unfinished
    reason: str = ""
    metrics: dict[str, Any] = field(default_factory=dict)  # by dotted key
    starts: list[dict[str, Any]] = field(default_factory=list)  # of provenance.json
    rescored_by: str = ""  # the command whose scores have replaced its own
    file: str = ""  # if it is no run, but the scores of this splat file
    left_open: dict[str, None] | None = None  # if it never started: the keys that `settings` lacks

    @property
    def protocol(self) -> str:
        return self.metrics.get("protocol", "splatlab")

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
    names = (job_record.NAME, "config.yaml", "eval.json")
    folders = {file.parent for name in names for file in root.rglob(name)}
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
    config, is_job = _config(folder), (folder.path / job_record.NAME).exists()
    if not is_job and not config:
        return _scored_file(folder)
    record = JobRecord.read(folder.path) if is_job else JobRecord({}, {}, "running")
    settings, overrides = _as_run(record, config)
    run = Run(folder, settings, overrides if is_job else None, "done")
    if not config:
        run = replace(run, left_open={k: v for k, v in flattened(record.experiment) if v is None})
    if not folder.metrics.exists():
        status = "unfinished" if record.status in _NO_REASON else record.status
        return replace(run, status=status, reason=record.reason or _NO_REASON[record.status])
    metrics = _tidied(dict(json.loads(folder.metrics.read_text())))
    if folder.splats.is_file():
        metrics.setdefault("file_bytes", folder.splats.stat().st_size)
    starts = (
        json.loads(folder.provenance.read_text())["starts"] if folder.provenance.exists() else []
    )
    return _rescored(replace(run, metrics=metrics, starts=starts))


def _as_run(record: JobRecord, config: Plain | None) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings and overrides that the run really had: it may have been resumed with others."""
    asked = dict(flattened(record.experiment))
    if config is None:  # it never started, so nothing has filled in what was left open
        return {key: value for key, value in asked.items() if value is not None}, record.overrides
    values = experiment(config)
    used = dict(
        flattened(without_idle_settings(values) if "sweeps" in record.overrides else values)
    )
    altered = {
        key: str(used[key])
        for key, value in asked.items()
        if used.get(key, value) != value and not key.startswith(_SETTLED_BY_THE_RUN)
    }
    used |= {key: asked[key] for key in ("resume", "data.path") if key in asked}
    used["model.packed"] = used.get("model.packed") is not False  # null trains as true does
    return used, record.overrides | altered


def _rescored(run: Run) -> Run:
    """With the scores of a later `splatlab eval`. Those of another kind do not mix with them."""
    metrics, result = run.metrics, _evaluation(run.folder)
    if result is None or result["steps"] != metrics.get("steps"):
        return run
    test_set = metrics.get("test_set", None if result["overrides"] else result["test_set"])
    if (run.protocol, test_set) != (result["protocol"], result["test_set"]):
        metrics = {key: value for key, value in metrics.items() if not key.startswith(_SCORES)}
    labels = {key: result.get(key, []) for key in ("protocol", "protocol_departures", "test_set")}
    speed = {"fps": result.get("fps")} if result["device"] == metrics.get("device") else {}
    command = " ".join(["splatlab eval", *result["overrides"]])
    return replace(run, metrics=speed | metrics | _scores(result) | labels, rescored_by=command)


def _scored_file(folder: RunFolder) -> Run | None:
    """None also for another tool's config.yaml, such as wandb's."""
    if (result := _evaluation(folder)) is None or "file" not in result:
        return None
    metrics = {key: value for key, value in result.items() if not isinstance(value, dict)}
    settings = {"data.path": result["scene"], "seed": 0}
    return Run(folder, settings, None, "done", "", metrics | _scores(result), file=result["file"])


def _evaluation(folder: RunFolder) -> dict[str, Any] | None:
    """None for one of release 0.1.0 too, which does not say what it scored."""
    with suppress(OSError, ValueError):
        result = json.loads(folder.evaluation.read_bytes())
        if isinstance(result, dict) and {"mean", "protocol", "test_set"} <= result.keys():
            return result
    return None


def _scores(result: dict[str, Any]) -> dict[str, Any]:
    return _tidied(result["mean"] | {"lpips_net": result.get("lpips_net")})


def _tidied(values: dict[str, Any]) -> dict[str, Any]:
    """By dotted key, with LPIPS under its network's name, and no score of an idle lens."""
    metrics = dict(flattened(values))
    if net := metrics.pop("lpips_net", None):
        metrics[f"lpips_{net}"] = metrics.pop("lpips")
    for name in ("psnr", "ssim"):
        if metrics.get(f"{name}_lens") == metrics.get(name):
            metrics.pop(f"{name}_lens", None)
    return metrics


def _config(folder: RunFolder) -> dict[str, Any] | None:
    try:
        values = yaml.safe_load(folder.config.read_text(encoding="utf-8"))
    except (OSError, ValueError, yaml.YAMLError):
        return None
    return values if isinstance(values, dict) and {"recipe", "trainer"} <= set(values) else None


def _natural_order(path: Path) -> list[tuple[int, str]]:
    """Job 2 before job 10."""
    return [(int(p), "") if p.isdecimal() else (-1, p) for p in re.split(r"(\d+)", str(path))]
