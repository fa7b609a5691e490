"""`splatlab eval`: a run's scores on its held-out photos."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from splatlab.errors import require
from splatlab.files import write_json
from splatlab.run.lpips import Lpips
from splatlab.run.reopen import reopen
from splatlab.run.train import MODULES
from splatlab.training.device import choose_device, fresh_gpu
from splatlab.training.scoring import ALIGNED, CORRECTED, LENS, score_views

log = logging.getLogger(__name__)


def evaluate(
    path: str | Path,
    overrides: Sequence[str] = (),
    json_path: Path | None = None,  # by default eval.json in the run's folder
    lpips_net: str | None = None,
    download: bool = False,
) -> dict[str, Any]:
    """The checkpoint's step, the scores of each view by photo name, and their mean."""
    config, checkpoint, folder = reopen(path, overrides)
    device = choose_device(config.trainer.accelerator)
    with fresh_gpu(device):
        lpips = Lpips(lpips_net, device, download) if lpips_net else None
        module = MODULES[config.model.kind].from_config(config, device, checkpoint)
        require(bool(module.model.scene.test_ids), f"{path} held out no photos to score.")
        fits_colors = config.trainer.color_corrected_scores
        report = score_views(module, lpips=lpips, color_corrected=fits_colors, pose_fitted=False)

    result = {"steps": checkpoint.steps_done, "mean": report.mean, "views": report.views}
    if report.scenes:
        result["scenes"] = report.scenes
    if lpips_net:
        result["lpips_net"] = lpips_net
    if json_path := json_path or (folder.evaluation if folder else None):
        write_json(json_path, result)
        log.info("%-8s %s", "scores", json_path)
    return result


def table(result: dict[str, Any]) -> str:
    """Each column's heading is its JSON key, with the labels of its corrections stacked above."""
    keys = list(result["mean"])
    rows = [
        ["", *(label.strip("_") if label in key else "" for key in keys)]
        for label in (LENS, ALIGNED, CORRECTED)
        if any(label in key for key in keys)
    ]
    rows.append(["photo", *(key.partition("_")[0] for key in keys)])
    means = {f"mean of {name}": scores for name, scores in result.get("scenes", {}).items()}
    for name, scores in (*result["views"].items(), *means.items(), ("mean", result["mean"])):
        rows.append([name, *("-" if scores[key] is None else f"{scores[key]:.3f}" for key in keys)])
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ([name.ljust(first), *map(str.rjust, cells, others)] for name, *cells in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)
