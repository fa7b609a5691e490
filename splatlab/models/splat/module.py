"""The LightningModule that trains splats."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from splatlab.data.tiles import View, largest_grid
from splatlab.distributed.ranks import ALONE
from splatlab.errors import SplatlabError
from splatlab.geometry.camera import Camera
from splatlab.models.splat.data_module import Batch, TileDataModule
from splatlab.models.splat.evaluation import evaluate_view
from splatlab.models.splat.memory import MemoryPlan
from splatlab.models.splat.model import SplatModel
from splatlab.splats.formats import write_ply
from splatlab.training.refined_cameras import refined_cameras
from splatlab.training.run_module import EvaluatedView, RunModule, StepRecord

log = logging.getLogger(__name__)

T = TypeVar("T")
_FINEST_USEFUL_GRID = 64


class SplatModule(RunModule):
    model: SplatModel
    data: TileDataModule

    def __init__(
        self,
        model: SplatModel,
        data: TileDataModule,
        memory: MemoryPlan | None = None,  # None on a CPU
        auto_grid: bool = False,
    ) -> None:
        super().__init__()
        self.model, self.data, self.memory = model, data, memory
        self.auto_grid = auto_grid
        cameras = (photo.camera for photo in data.scene.photos)
        self._largest_camera = max(cameras, key=lambda camera: camera.frame.area)

        cap = model.strategy.max_gaussians
        if memory is not None:
            model.state.max_rows = memory.max_splats
        if cap is not None:
            rows = cap if memory is None else min(cap, memory.max_splats)
            model.state.reserve(rows, through_host=True)
        self._fit_grid()

    def training_step(self, batch: Batch, batch_index: int) -> None:
        ranks = self.model.ranks
        if ranks is not ALONE:  # one may have gone on to a finer grid, or prefetched on an old one
            (self.data.grid,) = ranks.most(self.data.grid)
            batch = batch if batch.grid == self.data.grid else self.data.batch(batch.step)
        update = partial(self.model.update, batch=batch.size)
        losses = self._within_memory(update, batch.views, ranks.redoable)
        self.model.finish_step(batch.views)
        self.last_step = StepRecord(batch.step, tuple(v.photo_id for v in batch.views), losses)
        if self.data.can_regrid:
            self._fit_grid()

    def evaluate(self, view: View) -> EvaluatedView:
        return self._within_memory(lambda views: evaluate_view(self.model, views[0]), [view])

    def load_photos(self) -> None:
        self.data.cache.warm()

    def is_worth_saving(self) -> bool:
        model = self.model
        return model.is_whole and all(values.isfinite().all() for values in model.state.params)

    @property
    def corrects_colors(self) -> bool:
        return self.model.grids is not None

    def refined_cameras(self) -> list[Camera] | None:
        if self.model.refiner is None:
            return None
        return refined_cameras(self.model.scene, self.model.refiner.cam_to_world())

    def settings(self) -> dict[str, str]:
        grid = self.data.grid
        return {"grid": f"{grid}×{grid} tiles" + (", auto" if self.auto_grid else "")}

    def kernels(self) -> dict[str, str]:
        config = self.model.config
        return self.model.kernels.in_use(config.bilagrid, config.pose_opt)

    def curves(self) -> dict[str, float]:
        return {"num_gaussians": self.model.state.count, "grid": self.data.grid}

    def progress(self) -> str:
        return f"{self.model.state.count:,} splats"

    def summary(self) -> dict[str, Any]:
        return {**self.curves(), "sh_degree": self.model.sh_degree}

    def write_splats(self, path: Path) -> None:
        model = self.model
        write_ply(path, model.state.params, model.scene.frame, antialiased=model.config.antialiased)

    def _fit_grid(self) -> None:
        if self.auto_grid and self.memory is not None:
            grid = self.memory.grid_for(self._largest_camera, self.model.state.capacity)
            if grid > self.data.grid:
                log.info("data.grid=auto: %d×%d tiles.", grid, grid)
                self.data.grid = grid

    def _within_memory(
        self,
        work: Callable[[Sequence[View]], T],
        views: Sequence[View],
        redoable: type[Exception] = torch.OutOfMemoryError,
    ) -> T:
        """Do `work`, again on finer grids for as long as it runs out of memory."""
        while True:
            try:
                return work(views)
            except redoable:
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
