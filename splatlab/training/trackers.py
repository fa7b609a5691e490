"""Where a run's curves go."""

import csv
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from splatlab.files import write_file

log = logging.getLogger(__name__)

Values = Mapping[str, float | None]


class Tracker:
    """Keeps nothing. Subclasses keep what they can, and no failure of theirs ends a run."""

    def log(self, step: int, values: Values) -> None: ...

    def log_images(self, step: int, images: Mapping[str, np.ndarray]) -> None: ...

    def close(self, summary: Mapping[str, Any] | None) -> None:
        """`summary` is None if the run did not finish."""


class Trackers(Tracker):
    def __init__(self) -> None:
        self.members: list[Tracker] = []

    def log(self, step: int, values: Values) -> None:
        for member in self.members:
            member.log(step, values)

    def log_images(self, step: int, images: Mapping[str, np.ndarray]) -> None:
        for member in self.members:
            member.log_images(step, images)

    def close(self, summary: Mapping[str, Any] | None) -> None:
        for member in self.members:
            member.close(summary)


class CsvTracker(Tracker):
    """One table for the whole run, with a row for each value: `step,name,value`.

    Lightning's CSVLogger would start a new file at each resume, and keep the steps that were lost.
    """

    def __init__(self, path: Path, first_step: int) -> None:
        self._path = path
        self._failed = False
        earlier = path.read_text(errors="replace").split("\n")[1:-1] if path.exists() else []
        kept = [
            f"{line}\n"
            for line in earlier  # without the last, which is empty or was cut off
            if (step := line.partition(",")[0]).isdecimal() and 0 < first_step >= int(step)
        ]
        write_file(path, "".join(["step,name,value\n", *kept]))

    def log(self, step: int, values: Values) -> None:
        rows = [(step, name, value) for name, value in values.items() if value is not None]
        try:
            with self._path.open("a", newline="", encoding="utf-8") as file:
                csv.writer(file, lineterminator="\n").writerows(rows)
        except OSError as error:
            if not self._failed:
                log.warning("Cannot write %s: %s. Training goes on.", self._path, error.strerror)
            self._failed = True
