"""Running COLMAP in a process of its own.

There its log goes to a file, Ctrl-C ends it at once, its aborts become messages, and its libraries
cannot clash with Pillow's or torch's.
"""

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from splatlab.errors import require

JOB, SOLUTION, LOG = "job.pickle", "solution.pickle", "colmap.log"
GOOD_SHARE = 0.8


class CameraGroup(NamedTuple):
    """Photos that share their intrinsics."""

    ids: list[int]
    size: tuple[int, int]  # of the copies
    lens: str  # a COLMAP camera model
    focal: float | None  # by EXIF, in units of the longer side
    original: Path | None  # whose camera COLMAP may know, where `focal` is None


class Job(NamedTuple):
    copies: Path
    names: list[str]  # of the copies, by photo id
    groups: list[CameraGroup]
    sites: np.ndarray | None  # [P, 3] by GPS, in metres; NaN without a tag
    all_pairs: bool
    mappers: tuple[str, ...]  # each is tried until one registers a good share of the photos
    threads: int


class Placed(NamedTuple):
    cam_to_world: np.ndarray  # [4, 4]
    params: list[float]  # of the lens, at the copy's size


class Solution(NamedTuple):
    """The model with the most photos."""

    placed: dict[int, Placed]  # by photo id
    points: np.ndarray  # [N, 3]
    colors: np.ndarray  # [N, 3] uint8
    error: float  # mean reprojection error, in the copies' pixels
    other_models: list[int]  # how many further photos each holds
    features: list[int]  # of each photo
    mapper: str


def solve(job: Job, folder: Path) -> Solution:
    (folder / JOB).write_bytes(pickle.dumps(job))
    command = [sys.executable, "-P", "-m", "splatlab.sfm.solver", str(folder)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    # Each of our threads multiplies its own matrices.
    environment |= {"OPENBLAS_NUM_THREADS": "1", "VECLIB_MAXIMUM_THREADS": "1"}
    with (
        (folder / LOG).open("wb") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=environment) as solver,
    ):
        try:
            _show_progress(solver.stdout or ())
            solver.wait()
        finally:
            solver.kill()
            solver.wait()
    last_lines = (folder / LOG).read_text(errors="replace").splitlines()[-8:]
    require(
        solver.returncode == 0,
        f"COLMAP stopped with status {solver.returncode}. If memory ran out, lower --feature-size. "
        "Its log ends:\n" + "\n".join(last_lines),
    )
    return pickle.loads((folder / SOLUTION).read_bytes())


def _show_progress(lines: Iterable[bytes]) -> None:
    """Each line is [stage, unit, total, done]. Away from a terminal, only stages are named."""
    for (stage, unit, total), reports in groupby(map(json.loads, lines), lambda line: line[:3]):
        with tqdm(desc=stage, total=total, unit=unit, leave=False, disable=None) as bar:
            if bar.disable:
                print(f"{stage}: {total:,} {unit}s", flush=True)
            for *_, done in reports:
                bar.update(done - bar.n)
