"""The errors that users see."""

import math
import signal

NOT_NEGATIVE = (0, math.inf)  # for `require_within`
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
    """Each named field is None, or finite and within (least, most); of a list, each item."""
    for name, (least, most) in bounds.items():
        given = getattr(config, name)
        for value in given if isinstance(given, list) else [given]:
            rule = f"{least:g} or more" if most == math.inf else f"from {least:g} to {most:g}"
            fits = value is None or (least <= value <= most and math.isfinite(value))
            require(fits, f"{prefix}.{name} must be {rule}, not {value}.")
