"""The errors that users see."""

import math
import signal

NOT_NEGATIVE, AT_LEAST_ONE = (0, math.inf), (1, math.inf)  # for `require_within`
REQUEUE = getattr(signal, "SIGUSR2", None)  # submitit's warning that a job's time is up


class SplatlabError(Exception):
    """A fault that the user can mend. The command line prints it without a traceback."""


class Stopped(BaseException):
    """A signal ended the run. Like `KeyboardInterrupt`, it also ends a sweep."""

    def __init__(self, message: str, signal: int, is_saved: bool = False) -> None:
        super().__init__(message)
        self.signal, self.is_saved = signal, is_saved


def require(condition: bool, message: str) -> None:
    if not condition:
        raise SplatlabError(message)


def require_within(config: object, prefix: str, **bounds: tuple[float, float]) -> None:
    """Each named field is None, or finite and within (low, high); of a list, each item."""
    for name, (low, high) in bounds.items():
        given = getattr(config, name)
        for value in given if isinstance(given, list) else [given]:
            rule = f"{low:g} or more" if high == math.inf else f"from {low:g} to {high:g}"
            fits = value is None or (low <= value <= high and math.isfinite(value))
            require(fits, f"{prefix}.{name} must be {rule}, not {value}.")
