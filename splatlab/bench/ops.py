"""Time every variant of every op in `SUITES`, forward plus backward."""

import itertools
import json
import math
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import torch

from splatlab import __version__
from splatlab.bench import timing
from splatlab.bench.bilagrid_cases import slice_cases, total_variation_cases
from splatlab.bench.case import Case, Setting
from splatlab.bench.loss_cases import photometric_cases
from splatlab.bench.plots import plot
from splatlab.bench.pose_cases import view_direction_cases
from splatlab.bench.results import Row, compare, table
from splatlab.errors import SplatlabError
from splatlab.files import replacing

# To add an op, list a function that takes a `Setting` and yields each `Case`.
SUITES = [slice_cases, total_variation_cases, view_direction_cases, photometric_cases]

_SECONDS_A_ROW, _QUICK_SECONDS_A_ROW = 0.3, 0.03
_TURNS = 15
_MOST_PROFILED = 20

_Plan = Sequence[tuple[Case, list[Row]]]


def run(
    out: Path, photo: Path | None = None, only: str | None = None, quick: bool = False
) -> list[Row]:
    """Write `ops.json` and a plot for each op into `out`, and print a table.

    `only` keeps the rows whose op, case and variant contain all of its words; `not:torch` is a
    word that excludes. `quick` keeps one size of each op and takes fewer samples.
    """
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    rate = timing.copy_rate(device)
    plan = _plan(Setting(device, photo, quick), only or "", rate)
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SplatlabError(f"Cannot create {out}: {error.strerror}.") from error
    machine = _machine(device, rate)

    seconds = _QUICK_SECONDS_A_ROW if quick else _SECONDS_A_ROW
    _time_wall(plan, device, seconds)
    if on_gpu:
        for _, part in itertools.groupby(plan, lambda entry: entry[0].op):
            _time_kernels(list(part), device, seconds / 3)
    rows = [row for _, case_rows in plan for row in case_rows]
    compare(rows, on_gpu)

    settings = {"photo": photo.name if photo else "demo", "only": only, "quick": quick}
    with replacing(out / "ops.json") as scratch:
        report = {**machine, **settings, "rows": [asdict(row) for row in rows]}
        scratch.write_text(json.dumps(report, indent=1) + "\n")
    print(f"{machine['device']}, copying at {rate / 1e6:.0f} GB/s\n{table(rows)}", flush=True)
    plot(rows, out, str(machine["device"]))
    return rows


def _plan(setting: Setting, only: str, rate: float) -> _Plan:
    cases = [case for suite in SUITES for case in suite(setting)]
    plan = []
    for case in cases:
        rows = [
            Row(case.op, case.label, variant, floor_ms=case.floor_bytes / rate)
            for variant in case.variants
            if _matches(f"{case.op} {case.label} {variant}", only)
        ]
        if rows:
            plan.append((case, rows))
    if not plan:
        ops = ", ".join(dict.fromkeys(case.op for case in cases))
        raise SplatlabError(f"No benchmark matches '{only}'. The ops are {ops}.")
    return plan


def _matches(name: str, only: str) -> bool:
    return all((w.removeprefix("not:") in name) != w.startswith("not:") for w in only.split())


def _time_wall(plan: _Plan, device: torch.device, seconds: float) -> None:
    """A case's variants take turns, since the host's pace drifts by more than they differ."""
    for case, rows in plan:
        steps = [(row, step, list[float]()) for row, step in _steps(case, rows, device)]
        for turn in range(1, _TURNS + 1):
            for row, step, samples in steps:
                is_ahead = sum(samples) > 1e3 * seconds * turn / _TURNS
                if row.error or is_ahead:
                    continue
                with _noting_failure([row]):
                    if turn == 1:
                        row.peak_bytes = timing.peak_bytes(step, device)  # also compiles
                    samples += timing.wall_times(step, device, seconds / _TURNS)
                    row.wall = timing.Spread.of(samples)


def _time_kernels(plan: _Plan, device: torch.device, seconds: float) -> None:
    working = {id(row): row for _, rows in plan for row in rows if not row.error}
    with _noting_failure(list(working.values())):
        with timing.KernelRecorder() as recorder:
            for case, rows in plan:
                for row, step in _steps(case, rows, device):
                    assert row.wall
                    repeats = min(math.ceil(1e3 * seconds / row.wall.median), _MOST_PROFILED)
                    with _noting_failure([row]):
                        for _ in range(repeats):
                            recorder.record(id(row), step)
        results = recorder.results()
        for key, row in working.items():
            if not row.error:
                row.kernel, row.launches = timing.kernel_time(results[key]), len(results[key][-1])
                row.costliest_kernels = timing.costliest_kernels(results[key])


def _steps(case: Case, rows: list[Row], device: torch.device) -> list[tuple[Row, timing.Step]]:
    """A step for each working row. Steps take turns at enough input sets to overflow the cache."""
    with _noting_failure(rows):
        count = 1
        if device.type == "cuda":
            # Every op here reads at least a third of the bytes that it moves.
            cache = torch.cuda.get_device_properties(device).L2_cache_size
            count = math.ceil(6 * cache / case.floor_bytes)
        torch.manual_seed(0)
        turns = itertools.cycle([case.inputs() for _ in range(count)])

    def step_of(variant: str) -> timing.Step:
        return lambda: case.variants[variant](*next(turns))

    return [(row, step_of(row.variant)) for row in rows if not row.error]


@contextmanager
def _noting_failure(rows: Sequence[Row]) -> Iterator[None]:
    """One broken variant must not cost the results of the others."""
    try:
        yield
    except Exception as error:
        for row in rows:
            row.error = row.error or f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def _machine(device: torch.device, rate: float) -> dict[str, object]:
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} thread(s)"
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
        "copy_bytes_per_second": 1e3 * rate,
        "versions": {
            "splatlab": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
        },
    }
