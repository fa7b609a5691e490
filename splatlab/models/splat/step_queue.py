"""Queueing steps on the GPU without waiting for them, and redoing those that did not fit."""

import logging
import operator
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from splatlab.data.tiles import View
from splatlab.models.splat.model import SplatModel, StepPlan
from splatlab.models.splat.staged_step import Sizes, StagedStep, Stager, StepInputs, obstacle
from splatlab.ops.graphs import Graph
from splatlab.ops.stages import stages_wait
from splatlab.ops.streams import LateReading
from splatlab.ops.variants import Launch
from splatlab.splats.state import SplatState

log = logging.getLogger(__name__)

# Calls its first argument with the views, or with finer tiles of them if memory runs out.
Attempt = Callable[[Callable[[Sequence[View]], Tensor], Sequence[View]], Tensor]

_STEPS_BETWEEN_READINGS = 4  # the host runs up to twice as many steps ahead
_HEADROOM = 1.4  # of a size over the most that has been needed
_LEAST_HEADROOM = 1.1
_MOST_OVERLAPS = 2**31 - 2
_MOST_SHAPES = 16
_FEWEST_USES = 4  # on average, for a staged step to be worth making
_COUNTS = ("queued_steps", "replayed_steps", "redone_steps", "recordings")


class _Queued(NamedTuple):
    plan: StepPlan
    losses: Tensor


@dataclass
class _Entry:
    staged: StagedStep
    graph: Graph | None = None


class StepQueue:
    """Takes the model's steps as `kernels.launch` says.

    Queued steps may yet prove void, so the model is up to date only after `settle`. That redoes
    them eagerly and in order, and the result is the same as if every step had been eager.
    """

    def __init__(
        self,
        model: SplatModel,
        attempt: Attempt,
        has_spare_memory: Callable[[], bool],
        can_densify: Callable[[], bool],  # without the memory that the graphs hold
    ) -> None:
        self._model, self._attempt, self._has_spare_memory = model, attempt, has_spare_memory
        self._can_densify = can_densify
        self._mode = model.kernels.launch
        is_eager = self._mode is Launch.eager
        self.eager_reason = "it has kernels.launch=eager" if is_eager else obstacle(model)
        self.has_lost_steps = False  # whether a redo has failed
        self._counts = dict.fromkeys(_COUNTS, 0)
        self._unsettled: list[_Queued] = []
        self._steps_read = 0  # of those, when the last reading started
        self._entries: dict[Hashable, _Entry] = {}
        self._settings: Hashable = None  # that all entries have
        self._warm: set[Hashable] = set()
        self._staged_at: deque[int] = deque(maxlen=_MOST_SHAPES)
        self._sizes = self._needed = Sizes(0, 0)
        self._tiles = 0
        if self.is_on:
            self._stager = Stager(model)
            self._status = torch.zeros(3, dtype=torch.int32, device=model.device)  # see StagedStep
            self._reading = LateReading(self._status)

    @property
    def is_on(self) -> bool:
        return self.eager_reason is None

    @property
    def holds_graphs(self) -> bool:
        """Their memory serves no other step, such as the first one of another shape."""
        return any(entry.graph for entry in self._entries.values())

    def update(self, views: Sequence[View], batch: float) -> Tensor:
        """As `SplatModel.update`, but the losses too are final only after `settle`."""
        if len(self._unsettled) >= self._steps_read + _STEPS_BETWEEN_READINGS:
            self._read_late()
        if not self.is_on or stages_wait():
            self.release()
            return self._model.update(views, batch)
        plan = self._model.plan(views, batch)
        inputs = self._stager.inputs(plan)
        entry = self._entry(plan, inputs)
        if entry is None:
            return self._model.launch(plan)

        kind = (plan.update.stat_scales is None, inputs.shape)
        if entry.graph is None and self._mode is Launch.graph and kind in self._warm:
            share = next((other.graph for other in self._entries.values() if other.graph), None)
            entry.graph = Graph(entry.staged.launch, self._model.device, share)
            self._counts["recordings"] += 1
        entry.staged.load(plan, inputs)
        if entry.graph is None:
            losses = entry.staged.launch()
            self._warm.add(kind)
        else:
            losses = self._status.new_empty(len(self._model.loss_names), dtype=torch.float32)
            losses.copy_(entry.graph.replay())
        self._counts["replayed_steps" if entry.graph else "queued_steps"] += 1
        self._unsettled.append(_Queued(plan, losses))
        return losses

    def finish_step(self, views: Sequence[View]) -> None:
        """As `SplatModel.finish_step`. It settles only if something there looks at the splats."""
        state = self._model.state
        settling = cast(SplatState, _SettlingState(state, self)) if self._entries else state
        self._model.finish_step(views, settling)

    def settle(self) -> None:
        """Wait for the queued steps, and redo the void ones."""
        if not self._unsettled:
            return
        *needed, voided = self._status.tolist()
        void = self._unsettled[len(self._unsettled) - voided :]
        self._unsettled, self._steps_read = [], 0
        self._needed = Sizes(*needed)
        if self._is_tight(self._needed):
            self._entries.clear()
        if voided:
            self._status[2] = 0
            self._counts["redone_steps"] += voided
            self.has_lost_steps = True
            for plan, losses in void:
                losses.copy_(self._attempt(partial(self._redo, plan), plan.views))
            self.has_lost_steps = False

    def release(self) -> None:
        """Settle, and give back the memory of the staged steps and their graphs."""
        self.settle()
        self._entries.clear()

    def make_way(self) -> None:
        """Settle for a strategy. The graphs stay if there is room, as the count often does."""
        self.settle()
        if self._entries and not self._can_densify():
            self._entries.clear()

    def stop(self, reason: str) -> None:
        """Take all further steps eagerly."""
        self.release()
        if self.is_on:
            self.eager_reason = f"{reason}, from step {self._model.steps_done + 1} on"
            log.info("The run is eager, because %s.", self.eager_reason)

    def make_leaner(self, views: Sequence[View]) -> bool:
        """Memory has run out. Returns whether this has saved some, where finer tiles would not."""
        pixels = max(view.tiles[0].box.area for view in views)
        helps = self.is_on and 2 * pixels <= 1e6 * self._model.kernels.concurrent_megapixels
        if helps:
            self.stop("its memory has run out")
        return helps

    def description(self) -> str:
        return self._mode.name if self.is_on else f"eager, because {self.eager_reason}"

    def summary(self) -> dict[str, Any]:
        """The counts are those of this process, and include void steps."""
        mode = self._mode if self.is_on else Launch.eager
        return {"mode": mode.name, "eager_reason": self.eager_reason, **self._counts}

    def _redo(self, plan: StepPlan, views: Sequence[View]) -> Tensor:
        return self._model.launch(plan._replace(views=views))

    def _is_tight(self, needed: Sizes) -> bool:
        return any(map(operator.gt, self._padded(needed, _LEAST_HEADROOM), self._sizes))

    def _padded(self, needed: Sizes, headroom: float) -> Sizes:
        overlaps, rows = (round(headroom * size) for size in needed)
        return Sizes(min(overlaps, _MOST_OVERLAPS), min(rows, self._model.state.count))

    def _read_late(self) -> None:
        """Look at the last reading, while the device has the steps since then to work on."""
        if self._steps_read:
            if self._is_tight(Sizes(*self._reading.result()[:2])):
                self.settle()
                return
            del self._unsettled[: self._steps_read]
        self._reading.start()
        self._steps_read = len(self._unsettled)

    def _entry(self, plan: StepPlan, inputs: StepInputs) -> _Entry | None:
        """None if the run has become eager."""
        state = self._model.state
        optional = (plan.update.stat_scales is None, plan.update.waits_whole, not plan.noise_scale)
        settings = (state.count, state.addresses, plan.sh_degree, *optional)
        if settings != self._settings:
            self.release()
            self._settings = settings
        if inputs.shape in self._entries:
            return self._entries[inputs.shape]

        self.settle()
        step, made = plan.end.step, self._staged_at
        if len(self._entries) == _MOST_SHAPES:
            self.stop(f"its views come in more than {_MOST_SHAPES} shapes")
        elif len(made) == _MOST_SHAPES and 0 < step - made[0] < _MOST_SHAPES * _FEWEST_USES:
            self.stop("its launches change every few steps")
        if not self.is_on:
            return None
        made.append(step)
        if not self._entries:
            self._size_for(plan.views[0])
        staged = StagedStep(
            self._model, plan, inputs, self._sizes, self._status, self._has_spare_memory()
        )
        return self._entries.setdefault(inputs.shape, _Entry(staged))

    def _size_for(self, view: View) -> None:
        count, (overlaps, rows) = self._model.state.count, self._needed
        if len(view.tiles) != self._tiles:
            self._tiles, overlaps = len(view.tiles), 0
            self._status[0] = 0
        self._status[1].clamp_(max=count)
        self._needed = Sizes(overlaps, rows)
        guess = (2 * count + view.region.area // 4) // view.grid
        self._sizes = self._padded(Sizes(overlaps or guess, rows or count), _HEADROOM)


class _SettlingState:
    """Stands for the splats between two steps. Most steps' strategies never touch it.

    One that wants more than the parameters is densifying, and may need the memory that graphs hold.
    """

    def __init__(self, state: SplatState, queue: StepQueue) -> None:
        vars(self).update(_state=state, _queue=queue, _has_way=False)

    def __getattr__(self, name: str) -> Any:
        if name == "params":
            self._queue.settle()
        elif name not in ("count", "total") and not self._has_way:
            self._queue.make_way()
            vars(self).update(_has_way=True)
        return getattr(self._state, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._queue.release()
        setattr(self._state, name, value)
