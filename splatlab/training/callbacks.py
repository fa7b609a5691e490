"""What a run does between two steps. A step takes a millisecond, so most calls here only count."""

import io
import logging
import math
import pickle
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback, Trainer
from tqdm import tqdm

from splatlab.checkpoint import Checkpoint
from splatlab.errors import REQUEUE
from splatlab.training.pictures import preview
from splatlab.training.run_module import RunModule

log = logging.getLogger(__name__)


class StopRequest(Callback):
    """Within `listening`, a signal ends the loop after the steps that it interrupts."""

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = _stop_signals() if in_main_thread else []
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


def _stop_signals() -> list[signal.Signals]:
    """Ctrl-C, `kill`, a closed terminal unless under `nohup`, and a launcher's requeue."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    hangup = getattr(signal, "SIGHUP", None)  # Windows has none
    if hangup is not None and signal.getsignal(hangup) is not signal.SIG_IGN:
        numbers.append(hangup)
    if REQUEUE is not None and callable(signal.getsignal(REQUEUE)):
        numbers.append(REQUEUE)
    return numbers


class Progress(Callback):
    """Draws the progress bar, and decides when to validate. It must follow those that may stop.

    Validation runs every `every` steps before the step `until`. With `at_end`, it also runs after
    the last step, which a run otherwise leaves to its final scoring.
    """

    def __init__(
        self,
        module: RunModule,
        every: int,
        until: int,
        at_end: bool,
        previews: int,  # how many views to keep pictures of
        show: Callable[[Mapping[str, float], Mapping[str, np.ndarray]], None],  # scores, pictures
    ) -> None:
        self._module, self._model = module, module.model
        self._every, self._until, self._at_end = every, until, at_end
        self._preview_count, self._show = previews, show
        self._previews: dict[str, np.ndarray] = {}
        self._bar = tqdm(disable=True)
        self.validated_step: int | None = None

    def on_train_start(self, trainer: Trainer, _: Any) -> None:
        if trainer.progress_bar_callback:  # the user's own
            return
        done, total = self._model.steps_done, self._model.schedule.max_steps
        self._bar = tqdm(initial=done, total=total, unit="step", dynamic_ncols=True, disable=None)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        step, module = self._model.steps_done, self._module
        self._bar.update(step - self._bar.n)
        if step % trainer.log_every_n_steps == 0:  # type: ignore[attr-defined]
            self._bar.set_postfix_str(f"loss {module.last_loss:.4f}, {module.progress()}", False)
        if step == self._model.schedule.max_steps:
            is_due = self._at_end
        else:
            is_due = bool(self._every) and step % self._every == 0 and step < self._until
            is_due &= not trainer.should_stop
        trainer.limit_val_batches = 1.0 if is_due else 0

    def on_validation_batch_end(self, *arguments: Any, **_: Any) -> None:
        result = arguments[2]  # after the Trainer and the module
        if len(self._previews) < self._preview_count:
            self._previews[self._model.scene.photos[result.photo_id].name] = preview(result)

    def on_validation_end(self, trainer: Trainer, _: Any) -> None:
        logged = trainer.callback_metrics.items()
        scores = {name[4:]: float(value) for name, value in logged if name.startswith("val/")}
        self._show(scores, self._previews)
        self._previews, self.validated_step = {}, self._model.steps_done

    def on_train_end(self, *_: Any) -> None:
        self._bar.close()

    def on_exception(self, *_: Any) -> None:
        self._bar.close()


class Checkpoints(Callback):
    """Saves every `steps` steps and every `minutes` minutes; 0 turns either off.

    Unlike Lightning's ModelCheckpoint, it streams to a file that appears whole, and a full disk
    does not end the run. It also saves and restores the state of `others`.
    """

    def __init__(
        self,
        module: RunModule,
        path: Path,
        steps: int,
        minutes: float,
        others: Sequence[Callback],
        states: dict[str, Any],  # of `others`, by `state_key`, as last saved
    ) -> None:
        self._module, self._model, self._path = module, module.model, path
        self._others, self._states = others, states
        self._has_started = False
        self._first_step = module.model.steps_done
        self._steps, self._seconds = steps, 60 * minutes or math.inf
        self._due = time.monotonic() + self._seconds

    def on_fit_start(self, *_: Any) -> None:
        for callback in self._others:
            if state := self._states.get(callback.state_key):
                callback.load_state_dict(state)
        self._has_started = True

    def on_train_batch_start(self, *_: Any) -> None:
        """Here, and not after the step, so that the step's validation is in the saved state."""
        step = self._model.steps_done
        is_due = (self._steps and step % self._steps == 0) or time.monotonic() >= self._due
        if is_due and step > self._first_step:
            self.try_to_save()

    def snapshot(self) -> Checkpoint:
        if self._has_started:
            states = {callback.state_key: _plain_state(callback) for callback in self._others}
            self._states = {key: state for key, state in states.items() if state}
        return replace(self._module.checkpoint(), callbacks=self._states)

    def try_to_save(self) -> bool:
        with self._module.meters.paused():
            return self.try_to_write(self.snapshot())

    def try_to_write(self, checkpoint: Checkpoint) -> bool:
        """A failure is only a warning: there may be room again at the next try."""
        try:
            checkpoint.write(self._path)
        except OSError as error:
            kept = " The previous checkpoint is whole." if self._path.exists() else ""
            step, cause = checkpoint.steps_done, error.strerror
            log.warning("Cannot write %s at step %d: %s.%s", self._path, step, cause, kept)
            return False
        finally:
            self._due = time.monotonic() + self._seconds
        return True


def _plain_state(callback: Callback) -> dict[str, Any]:
    """A copy of its state, or none if that would keep the whole checkpoint from loading."""
    state, file = callback.state_dict(), io.BytesIO()
    try:
        torch.save(state, file)
        return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError):
        message = "The state of %s is not saved: it holds more than tensors and plain types."
        log.warning(message, callback.state_key)
        return {}
