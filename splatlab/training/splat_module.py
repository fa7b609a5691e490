"""The LightningModule that trains splats."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from lightning import LightningModule
from torch import Tensor

from splatlab.data.tiles import View, largest_grid
from splatlab.errors import SplatlabError
from splatlab.training.data_module import Batch, TileDataModule
from splatlab.training.evaluation import EvaluatedView, evaluate_view
from splatlab.training.memory import MemoryPlan
from splatlab.training.splat_model import SplatModel

log = logging.getLogger(__name__)

T = TypeVar("T")
_FINEST_USEFUL_GRID = 64


@dataclass(frozen=True)
class StepRecord:
    step: int  # counts from 0
    photo_ids: tuple[int, ...]
    losses: Tensor  # the terms of `SplatModel.loss_names`, on the device: reading them waits


class SplatModule(LightningModule):
    """One batch is one update. The model counts the steps, since no torch optimizer runs."""

    def __init__(
        self,
        model: SplatModel,
        data: TileDataModule,
        memory: MemoryPlan | None = None,  # None on a CPU
        auto_grid: bool = False,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model, self.data, self.memory = model, data, memory
        self.auto_grid = auto_grid
        self.last_step: StepRecord | None = None
        cameras = (photo.camera for photo in data.scene.photos)
        self._largest_camera = max(cameras, key=lambda camera: camera.frame.area)

        cap = model.strategy.max_gaussians
        if memory is not None:
            model.state.max_rows = memory.max_splats
        if cap is not None:
            rows = cap if memory is None else min(cap, memory.max_splats)
            model.state.reserve(rows, through_host=True)
        self._fit_grid()

    def configure_optimizers(self) -> Any:
        return None

    def training_step(self, batch: Batch, batch_index: int) -> None:
        losses = self._within_memory(partial(self.model.update, batch=batch.size), batch.views)
        self.model.finish_step(batch.views)
        self.last_step = StepRecord(batch.step, tuple(v.photo_id for v in batch.views), losses)
        if self.data.can_regrid:
            self._fit_grid()

    def validation_step(self, view: View, batch_index: int) -> Any:
        """Callbacks receive the `EvaluatedView` as the step's output."""
        return self.evaluate(view)

    def evaluate(self, view: View) -> EvaluatedView:
        return self._within_memory(lambda views: evaluate_view(self.model, views[0]), [view])

    def _fit_grid(self) -> None:
        if self.auto_grid and self.memory is not None:
            grid = self.memory.grid_for(self._largest_camera, self.model.state.capacity)
            if grid > self.data.grid:
                log.info("data.grid=auto: %d×%d tiles.", grid, grid)
                self.data.grid = grid

    def _within_memory(self, work: Callable[[Sequence[View]], T], views: Sequence[View]) -> T:
        """Do `work`, again on finer grids for as long as it runs out of memory."""
        while True:
            try:
                return work(views)
            except torch.OutOfMemoryError:
                pass  # the exception holds the attempt's tensors until this block ends
            torch.cuda.empty_cache()
            views = self._finer(views)

    def _finer(self, views: Sequence[View]) -> list[View]:
        limits = [min(largest_grid(view.camera), _FINEST_USEFUL_GRID) for view in views]
        coarse = max(view.grid for view in views)
        if coarse >= max(limits):
            raise SplatlabError(
                f"Out of GPU memory with {self.model.state.count} splats, even at grid {coarse}. "
                "Lower strategy.max_gaussians or data.batch_size, or set "
                "model.half_sh_moments=true."
            )
        grid = min(coarse + max(1, coarse // 2), max(limits))
        if self.data.can_regrid and grid > self.data.grid:
            log.warning("Out of GPU memory: going on in %d×%d tiles.", grid, grid)
            self.data.grid = grid
        return [view.retiled(min(grid, limit)) for view, limit in zip(views, limits, strict=True)]
