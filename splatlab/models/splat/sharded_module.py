"""The splat module of a run on several ranks."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from splatlab.checkpoint import Checkpoint
from splatlab.data.tiles import View
from splatlab.distributed.calls import Calls
from splatlab.distributed.ranks import SharedError
from splatlab.errors import SplatlabError
from splatlab.geometry.bearings import Bearings
from splatlab.geometry.camera import Box, Camera
from splatlab.models.splat.data_module import Batch
from splatlab.models.splat.module import SplatModule
from splatlab.splats.coverage import most_covering
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.sharded_renderer import ShardedRenderer, render_boxes
from splatlab.splats.sharded_state import ShardedState
from splatlab.training.loss_guard import StepRecord

log = logging.getLogger(__name__)

T = TypeVar("T")


class ShardedModule(SplatModule):
    """On the first rank, it behaves as if it held all the splats. The other ranks only `serve`."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        assert isinstance(self.model.state, ShardedState)
        self.state, self.ranks = self.model.state, self.model.ranks
        if self.data.wants_photos_on_device:  # the ranks would not free them at the same step
            self.data.wants_photos_on_device = False
            log.info("The photos stay in RAM: data.photos_on_gpu is for one GPU.")
        self.calls = Calls(
            self.ranks,
            self._load_photos,
            self._step,
            self._hear_signals,
            self._render,
            self._fit_pose,
            self._most_covering,
            self._params_to,
            self._whole_state,
            self._replace_state,
            self._is_finite,
            self._compare,
            self._fingerprints,
        )
        self.stop_signal = 0  # that another rank has received
        self._own_signal: Callable[[], int | None] = lambda: None
        self._batch: Batch | None = None
        self._batches: Iterator[Batch] = iter(())
        self._kept: Gaussians | None = None
        self._loaded: dict[str, Any] = {}
        self._first_step, self._step_bytes = self.model.steps_done, 0

    def meet(self) -> None:
        """Once every rank has built its module, and before any call."""
        self.ranks.barrier()
        self.state.recount()

    def serve(self, signal: Callable[[], int | None]) -> None:
        """Until the first rank ends its `calls`. `signal` tells whether this one is to stop."""
        self._own_signal = signal
        steps = range(self.model.steps_done, self.model.schedule.max_steps)
        self._batches = iter(self.data.batches(steps))
        self.calls.serve()

    # What the first rank asks for.

    def load_photos(self) -> None:
        self.calls(self._load_photos)

    def update(self, batch: Batch) -> StepRecord:
        self._batch = batch
        return self.calls(self._step, batch.step)

    def renderer(self) -> ShardedRenderer:
        shard = vars(super().renderer())
        return ShardedRenderer(**shard, ranks=self, total=self.state.total, grid=self.data.grid)

    def render(
        self, camera: Camera, boxes: Sequence[Box], sh_degree: int, with_depth: bool
    ) -> list[Tensor]:
        return self.calls(self._render, _plain(camera), boxes, sh_degree, with_depth)

    def most_covering(self, bearings: Bearings, limit: int) -> Gaussians:
        return self.calls(self._most_covering, [vector.tolist() for vector in bearings], limit)

    def fitted_camera(self, view: View) -> Camera:
        def fit(views: Sequence[View]) -> Camera:
            return self.calls(self._fit_pose, view.photo_id, _plain(view.camera), views[0].grid)

        return self._within_memory(fit, [view])

    def gaussians(self) -> Gaussians:
        """A copy on the CPU."""
        if self._kept is not None:
            return self._kept
        return Gaussians(**self.calls(self._params_to, 0))

    def keep_gaussians(self, is_wanted: bool) -> None:
        """For `gaussians` after the calls have ended. All ranks call it then."""
        for rank, wants in enumerate(self.ranks.of_each(is_wanted)):
            if wants and (whole := self._params_to(rank)):
                self._kept = Gaussians(**whole)

    def checkpoint(self, model_state: dict[str, Any] | None = None) -> Checkpoint:
        with self.meters.paused():
            return super().checkpoint(model_state or self.get_extra_state())

    def get_extra_state(self) -> dict[str, Any]:
        return self.calls(self._whole_state)

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._loaded = state
        self.calls(self._replace_state)

    def is_worth_saving(self) -> bool:
        return self.calls.is_open and self.calls(self._is_finite)

    def compare_ranks(self) -> int:
        """Raise if their corrections differ. Returns the bytes that all steps so far exchanged."""
        return self.calls(self._compare)

    def is_asked_to_stop(self) -> bool:
        """By another rank, while no steps are taken. Raises if one has died."""
        self.calls(self._hear_signals)
        return bool(self.stop_signal)

    def summary(self) -> dict[str, Any]:
        steps, exchanged = self.model.steps_done - self._first_step, self.compare_ranks()
        digest, peaks = self.calls(self._fingerprints)
        per_step = round(exchanged / steps) if steps else None
        if per_step:
            log.info("%d ranks exchanged %s bytes a step.", self.ranks.size, f"{per_step:,}")
        return {
            **super().summary(),
            "ranks": self.ranks.size,
            "exchanged_bytes_per_step": per_step,
            "peak_gpu_bytes_by_rank": peaks if any(peaks) else None,
            "replica_sha256": digest,
        }

    # What all ranks then do.

    def _load_photos(self) -> None:
        super().load_photos()
        self.ranks.barrier()

    def _step(self, step: int) -> StepRecord:
        before = self.ranks.sent_bytes
        # One may have gone on to a finer grid, or prefetched on an old one.
        (self.data.grid,) = self.ranks.maximum(self.data.grid)
        record = super().update(self._loaded_on_all(lambda: self._batch_of(step)))
        self._hear_signals()
        self._step_bytes += self.ranks.sent_bytes - before
        return record

    def _hear_signals(self) -> None:
        (self.stop_signal,) = self.ranks.maximum(self._own_signal() or 0)

    def _render(
        self, camera: list[Any], boxes: list[list[int]], sh_degree: int, with_depth: bool
    ) -> list[Tensor]:
        shard, wanted = super().renderer(), [Box(*box) for box in boxes]
        return render_boxes(self.ranks, shard, _camera(camera), wanted, sh_degree, with_depth)

    def _fit_pose(self, photo_id: int, camera: list[Any], grid: int) -> Camera:
        view = self._loaded_on_all(lambda: self.data.whole_view(photo_id))
        return self.model.fitted_camera(replace(view, camera=_camera(camera)).retiled(grid))

    def _most_covering(self, bearings: list[list[float]], limit: int) -> Gaussians:
        params = self.state.params._replace(sh_rest=self.state.params.sh_rest[:, :0])
        with self.ranks.sharing_out_of_memory():
            rows = most_covering(params, Bearings(*map(np.array, bearings)), limit)
            own = params.map(lambda values: values[rows].cpu())
        parts, counts = [own], self.ranks.of_each(own.rows)
        if self.ranks.rank:
            for values in own:
                self.ranks.send(values, 0)
            return own
        for rank, count in enumerate(counts[1:], 1):
            parts.append(Gaussians(*(like.new_empty(count, *like.shape[1:]) for like in own)))
            for values in parts[-1]:
                self.ranks.receive(values, rank)
        return Gaussians(*map(torch.cat, zip(*parts, strict=True)))

    def _params_to(self, rank: int) -> dict[str, Tensor]:
        return self.state.shards.gather(super().gaussians()._asdict(), self.state.total, rank)

    def _whole_state(self) -> dict[str, Any]:
        return self.model.state_dict(splats=False) | {"splats": self.state.whole_state_dict()}

    def _replace_state(self) -> None:
        saved, self._loaded = self._loaded, {}
        rest = self.ranks.broadcast_value(saved | {"splats": {}})
        self.model.load_state_dict(saved or rest | {"splats": self.state.shards.dealt()})
        if self.ranks.rank == 0:
            self.state.deal()
        self.state.recount()

    def _is_finite(self) -> bool:
        return bool(self.ranks.minimum(super().is_worth_saving()))

    def _compare(self) -> int:
        parts = self.model.corrections.values()
        sums = [_checksum(tensor) for part in parts for tensor in part.state_dict().values()]
        self.ranks.require_same(f"their corrections at step {self.model.steps_done}", *sums)
        return sum(self.ranks.of_each(self._step_bytes))

    def _fingerprints(self) -> tuple[str, Sequence[int]]:
        """A digest of every rank's checksums, and each rank's peak on its GPU."""
        sums = [self.ranks.of_each(_checksum(tensor)) for tensor in self.model.tensors()]
        device = self.model.device
        peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0
        return hashlib.sha256(repr(sums).encode()).hexdigest(), self.ranks.of_each(peak)

    def _batch_of(self, step: int) -> Batch:
        batch, self._batch = self._batch or next(self._batches, None), None
        is_right = batch and (batch.step, batch.grid) == (step, self.data.grid)
        return batch if batch and is_right else self.data.batch(step)

    def _loaded_on_all(self, load: Callable[[], T]) -> T:
        """A rank that lacks a photo stays in the run, so that its shard can still be saved."""
        failure = ""
        try:
            loaded = load()
        except SplatlabError as error:
            failure = f"Rank {self.ranks.rank} failed: {error}"
        (last,) = self.ranks.maximum(self.ranks.rank if failure else -1)
        if last >= 0:
            said = self.ranks.broadcast_bytes(failure.encode(errors="replace"), last)
            raise SharedError(said.decode())
        return loaded

    def _finer(self, views: Sequence[View]) -> list[View]:
        try:
            return super()._finer(views)
        except SplatlabError as error:
            raise SharedError(str(error)) from None


def _plain(camera: Camera) -> list[Any]:
    return [np.asarray(value).tolist() for value in astuple(camera)]


def _camera(plain: list[Any]) -> Camera:
    width, height, fx, fy, cx, cy, cam_to_world = plain
    return Camera(width, height, fx, fy, cx, cy, np.array(cam_to_world))


def _checksum(tensor: Tensor) -> int:
    """The wrapping sum of its bits, which no order of adding changes."""
    dtype = {1: torch.int8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
    return int(tensor.flatten().view(dtype).sum(dtype=dtype)) if tensor.numel() else 0
