"""`splatlab eval`: the scores of a run, of every run in a folder, or of a splat file."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from splatlab.data.messages import counted
from splatlab.errors import SplatlabError, require
from splatlab.files import Outputs, write_json
from splatlab.models.splat.sharded_module import ShardedModule
from splatlab.run.file_scores import score_file
from splatlab.run.final_scores import FinalScores
from splatlab.run.ranks import follow, joined, lead
from splatlab.run.reopen import reopen
from splatlab.run.train import MODULES
from splatlab.run_folder import RunFolder
from splatlab.splats.formats import is_splat_file
from splatlab.training.device import device_name, fresh_gpu
from splatlab.training.run_module import RunModule
from splatlab.training.scoring import ALIGNED, CORRECTED, FITTED, LENS

log = logging.getLogger(__name__)

_ELSEWHERE = "Name another file with --out."


def evaluate(
    path: str | Path,  # a run's folder, a checkpoint or a splat file
    overrides: Sequence[str] = (),
    json_path: Path | None = None,  # by default eval.json in the run's folder
    lpips_net: str | None = None,
    download: bool = False,
    fit_poses: bool = False,
    name: str | None = None,  # of a splat file's row in a report
) -> dict[str, Any]:
    """The scores of each view by photo name, their mean, and what a table needs beside them."""
    overrides = [*overrides, *([f"trainer.lpips={lpips_net}"] if lpips_net else [])]
    if json_path:
        _outputs(json_path).check([json_path], _ELSEWHERE)
    if is_splat_file(path):
        require(not fit_poses, "--fit-poses needs a run, and not a splat file.")
        result = score_file(Path(path).expanduser(), overrides, download, name)
    else:
        require(name is None, "--name is for a splat file. A run is named by its settings.")
        result, json_path = _score_run(path, overrides, json_path, download, fit_poses)
    if json_path:
        write_json(json_path, result | {"overrides": overrides})
        if RunFolder(json_path.parent).has_run_config():  # so that further training removes it
            _outputs(json_path).record([json_path])
        log.info("%-8s %s", "scores", json_path)
    return result


def runs_under(path: Path) -> list[RunFolder]:
    """Empty, unless `path` is a sweep or another folder of runs."""
    if not path.is_dir() or RunFolder(path).has_run_config():
        return []
    folders = (RunFolder(file.parent) for file in sorted(path.glob("*/**/config.yaml")))
    return [folder for folder in folders if folder.has_run_config()]


def evaluate_each(runs: Sequence[RunFolder], overrides: Sequence[str], **options: Any) -> list[str]:
    """Write each finished run's eval.json. Returns why the others have none."""
    faults = []
    for number, run in enumerate(runs, 1):
        log.info("Run %d of %d: %s", number, len(runs), run.path)
        try:
            require(run.metrics.exists(), f"{run.path} has not finished.")
            evaluate(run.path, overrides, **options)
        except SplatlabError as error:
            log.warning("%s", error)
            faults.append(str(error))
    if len(faults) == len(runs):
        raise SplatlabError(f"None of {counted(len(runs), 'run')} could be scored. {faults[0]}")
    return faults


def table(result: dict[str, Any]) -> str:
    """Each column's heading is its JSON key, with the labels of its corrections stacked above."""
    views = result["views"].values()
    keys = [
        key
        for key in result["mean"]
        if not key.endswith(LENS) or any(v[key] != v[key.removesuffix(LENS)] for v in views)
    ]
    rows = [
        ["", *(label.strip("_") if label in key else "" for key in keys)]
        for label in (LENS, ALIGNED, FITTED, CORRECTED)
        if any(label in key for key in keys)
    ]
    rows.append(["photo", *(key.partition("_")[0] for key in keys)])
    means = {f"mean of {name}": scores for name, scores in result.get("scenes", {}).items()}
    for name, scores in (*result["views"].items(), *means.items(), ("mean", result["mean"])):
        rows.append([name, *("-" if scores[key] is None else f"{scores[key]:.3f}" for key in keys)])
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ([name.ljust(first), *map(str.rjust, cells, others)] for name, *cells in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def _score_run(
    path: str | Path,
    overrides: Sequence[str],
    json_path: Path | None,
    download: bool,
    fit_poses: bool,
) -> tuple[dict[str, Any], Path | None]:
    config, checkpoint, folder = reopen(path, overrides)
    if json_path is None and folder:
        json_path = folder.evaluation
        _outputs(json_path).check([json_path], _ELSEWHERE)
    # The run's own ranks may not be at hand, so several must be asked for.
    asks_for_ranks = any(override.startswith("trainer.devices=") for override in overrides)
    devices = config.trainer.devices if asks_for_ranks else 1
    config.trainer = replace(config.trainer, devices=devices, num_nodes=1)
    # An unfinished run's PLY, if it has one, is of an earlier step.
    ply = folder.splats if folder and folder.metrics.exists() else None

    def score(module: RunModule, final: FinalScores) -> dict[str, Any]:
        report = final.held_out(module, fit_poses)
        return {
            "steps": checkpoint.steps_done,
            "mean": report.mean,
            "views": report.views,
            **({"scenes": report.scenes} if report.scenes else {}),
            **final.describe(module, report, ply),
            "device": device_name(module.model.device),
        }

    with joined(config.trainer) as process, fresh_gpu(process.device):
        if process.ranks.rank:
            return follow(process, None), None
        final = FinalScores.of(config, process.device, download)
        kind = ShardedModule if devices > 1 else MODULES[config.model.kind]
        module = kind.from_config(
            process.within_share(config), process.device, checkpoint, ranks=process.ranks
        )
        require(bool(module.model.scene.test_ids), f"{path} held out no photos to score.")
        if not isinstance(module, ShardedModule):
            return score(module, final), json_path
        module.config = config  # the other ranks work out their own share of memory
        return lead(module, partial(score, module, final), keeps_splats=False), json_path


def _outputs(json_path: Path) -> Outputs:
    return Outputs(json_path.parent, recognize=_is_replaceable)


def _is_replaceable(path: Path) -> bool:
    """An empty file, as `mktemp` makes, or one that holds our scores."""
    content = path.read_bytes()
    try:
        return not content or {"steps", "mean", "views"} <= set(json.loads(content))
    except (ValueError, TypeError):
        return False
