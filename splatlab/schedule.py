"""The length of a run, and how step counts in the config stretch with it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    max_steps: int
    nominal_steps: int | None = None  # the length that step counts are stated for; None pins them

    def stretched(self, steps: int) -> int:
        if self.nominal_steps is None or steps == 0:
            return steps
        return max(1, round(steps * self.max_steps / self.nominal_steps))

    def progress(self, step: int) -> float:
        return step / max(self.max_steps, 1)
