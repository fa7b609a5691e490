"""Run folders with chosen results."""

import csv
import json

import numpy as np
from PIL import Image

from splatlab.cli import main
from splatlab.sweep.job_record import JobRecord


def write_job(folder, overrides, status="done", reason="", commit="a" * 40, **metrics):
    settings = {"seed": 0, "data.path": None} | overrides
    typed = {key: str(value) for key, value in overrides.items()}
    JobRecord(typed, settings).write(folder, status, reason)
    if status != "done":
        return
    metrics = {"psnr": 20.0, "ssim": 0.5, "train_seconds": 10.0, "device": "cpu"} | metrics
    metrics.setdefault("test_set", "same")
    (folder / "metrics.json").write_text(json.dumps(metrics))
    start = {"device": metrics["device"], "commit": commit, "source_digest": "0"}
    (folder / "provenance.json").write_text(json.dumps({"starts": [start]}))
    curve = [
        f"{step},train/loss,{1 / step}\n{step},pixels_seen,{100 * step}\n" for step in (1, 2, 9)
    ]
    (folder / "metrics.csv").write_text("".join(["step,name,value\n", *curve]))
    (folder / "seams").mkdir()
    crops = np.zeros((16, 32, 3), np.uint8)
    crops[:, 24:] = 255  # the render is wrong right of the seam
    for n in (2, 3):
        Image.fromarray(crops).save(folder / f"seams/{n}.png")


def write_sweep(root, jobs):
    """`jobs` are pairs of overrides and results."""
    for number, (overrides, results) in enumerate(jobs):
        write_job(root / str(number), overrides, **results)
    return root


def reported(root, *options):
    assert main(["report", str(root), *options]) == 0
    with (root / "report.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
