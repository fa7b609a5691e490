"""Ending the loop between two steps, when a signal asks for it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning import Callback, Trainer

from splatlab.errors import REQUEUE


class StopRequest(Callback):
    """Within `listening`, a signal ends the loop after the step that it interrupts."""

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = _signals() if in_main_thread else []
        previous = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self.signal is not None:
            trainer.should_stop = True

    def _note(self, number: int, _: Any) -> None:
        if number == self.signal == signal.SIGINT:
            raise SystemExit(128 + number)  # a second Ctrl-C does not wait
        if self.signal is None or self.signal != REQUEUE:  # Slurm may follow it with SIGTERM
            self.signal = signal.Signals(number)


def _signals() -> list[signal.Signals]:
    """Ctrl-C, `kill`, a closed terminal unless under `nohup`, and a launcher's requeue."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    hangup = getattr(signal, "SIGHUP", None)  # Windows has none
    if hangup is not None and signal.getsignal(hangup) is not signal.SIG_IGN:
        numbers.append(hangup)
    if REQUEUE is not None and callable(signal.getsignal(REQUEUE)):
        numbers.append(REQUEUE)
    return numbers
