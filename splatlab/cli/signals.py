"""Letting a command clear up when it is told to end."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from splatlab.errors import Stopped


@contextmanager
def unwinding() -> Iterator[None]:
    """`kill` and a closed terminal raise, as Ctrl-C does, so that `finally` blocks run."""
    known = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    numbers = [number for number in known if signal.getsignal(number) is not signal.SIG_IGN]

    def stop(number: int, _: Any) -> None:
        for each in numbers:
            signal.signal(each, signal.SIG_IGN)  # a terminal and its shell each send a hang-up
        raise Stopped(f"Stopped by {signal.Signals(number).name}.", number)

    previous = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
