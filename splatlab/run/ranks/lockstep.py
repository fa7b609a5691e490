"""Keeping ranks in step between two updates."""

import hashlib
import logging
import signal
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor

from splatlab.models.splat.model import SplatModel
from splatlab.training.callbacks.stop_request import StopRequest
from splatlab.training.run_module import RunModule
from splatlab.training.trackers import Tracker

log = logging.getLogger(__name__)


class Lockstep(Callback):
    """Stops all ranks when one asks. Every `every` steps, compares them and logs their traffic.

    It must follow the callbacks that may ask.
    """

    def __init__(self, module: RunModule, stop: StopRequest, tracker: Tracker, every: int) -> None:
        model = module.model
        assert isinstance(model, SplatModel)
        self._model, self._ranks, self._stop = model, model.ranks, stop
        self._tracker, self._every = tracker, every
        self._first = self._logged = (model.steps_done, 0)  # a step, and the bytes up to it

    def on_train_start(self, *_: Any) -> None:
        self._first = self._logged = (self._model.steps_done, self._ranks.exchanged_bytes)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        number, is_asked = self._ranks.most(self._stop.signal or 0, trainer.should_stop)
        if number and self._stop.signal is None:
            self._stop.signal = signal.Signals(number)
        trainer.should_stop = bool(number or is_asked)

        step = self._model.steps_done
        if step % self._every == 0 or step == self._model.schedule.max_steps or trainer.should_stop:
            sums = torch.stack([_checksum(tensor) for tensor in self._model.tensors()])
            self._ranks.require_same(f"their checksums at step {step}", *sums.tolist())
            now = (step, self._ranks.exchanged_bytes)
            self._tracker.log(step, {"exchanged_bytes": _per_step(self._logged, now)})
            self._logged = now

    def finish(self) -> dict[str, Any]:
        """Compare the replicas bit for bit. Returns what `metrics.json` says of the ranks."""
        digest = hashlib.sha256()
        for tensor in self._model.tensors():
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
        self._ranks.require_same("their SHA-256", *digest.digest())
        size, traffic = self._ranks.size, _per_step(self._first, self._logged)
        if traffic is not None:
            message = "%d ranks exchanged %s bytes a step, and hold identical models."
            log.info(message, size, f"{traffic:,}")
        return {
            "ranks": size,
            "exchanged_bytes_per_step": traffic,
            "replica_sha256": digest.hexdigest(),
        }


def _checksum(tensor: Tensor) -> Tensor:
    """The wrapping sum of its bits, which no order of adding changes."""
    words = tensor.flatten().view(torch.int16 if tensor.element_size() == 2 else torch.int32)
    return words.sum(dtype=words.dtype).long()


def _per_step(since: tuple[int, int], until: tuple[int, int]) -> int | None:
    steps = until[0] - since[0]
    return round((until[1] - since[1]) / steps) if steps else None
