"""Losses through which a test acts inside a launcher's process. They change no gradient."""

import json
import os
import signal
import time
from pathlib import Path


def starts(out):
    return json.loads((out / "provenance.json").read_text())["starts"]


def first_steps(out):
    return [start["step"] for start in starts(out)]


class Preempted:
    """Gets Slurm's signals in their order: SIGTERM in its third step, submitit's in its fourth.

    `marker` says which it has had.
    """

    def __init__(self, marker):
        self.marker, self.calls = Path(marker), 0

    def __call__(self, gaussians):
        self.calls += 1
        if self.calls == 3 and not self.marker.exists():
            self.marker.touch()
            signal.raise_signal(signal.SIGTERM)
        elif self.calls == 1 and self.marker.exists() and not self.marker.read_text():
            self.marker.write_text("warned")
            signal.raise_signal(signal.SIGUSR2)
            signal.raise_signal(signal.SIGTERM)
        return 0 * gaussians.means.sum()


class Meeting:
    """Waits until two processes train at once."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def __call__(self, gaussians):
        (self.folder / f"{os.getpid()}.pid").touch()
        deadline = time.monotonic() + 300
        while len(list(self.folder.glob("*.pid"))) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return 0 * gaussians.means.sum()


class SlowUntilRequeued:
    """Makes `marker` in its third step under Slurm, and dawdles until Slurm restarts its job."""

    def __init__(self, marker):
        self.marker, self.calls = Path(marker), 0

    def __call__(self, gaussians):
        self.calls += 1
        if "SLURM_JOB_ID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ:
            time.sleep(1)
            if self.calls == 3:
                self.marker.touch()
        return 0 * gaussians.means.sum()


def loss(name, **settings):
    """The overrides that add one of these."""
    keys = {"_target_": f"{__name__}.{name}", **settings}
    return [f"+model.losses.probe.{key}='{value}'" for key, value in keys.items()]
