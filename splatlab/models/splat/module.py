"""The LightningModule that trains splats."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self, TypeVar

import torch

from splatlab.checkpoint import Checkpoint
from splatlab.config.schema import ModelKind, RunConfig
from splatlab.data.tiles import View, largest_grid
from splatlab.distributed.ranks import ALONE, Ranks
from splatlab.errors import SplatlabError, require
from splatlab.geometry.camera import Camera
from splatlab.metrics import EvaluatedView
from splatlab.models.splat.build import build_parts
from splatlab.models.splat.data_module import Batch, TileDataModule
from splatlab.models.splat.evaluation import evaluate_view
from splatlab.models.splat.memory import MemoryPlan
from splatlab.models.splat.model import SplatModel
from splatlab.splats.gaussians import Gaussians
from splatlab.training.device import claim_budget
from splatlab.training.loss_guard import StepRecord
from splatlab.training.refined_cameras import refined_cameras
from splatlab.training.run_module import RunModule

log = logging.getLogger(__name__)

T = TypeVar("T")
_FINEST_USEFUL_GRID = 64


class SplatModule(RunModule):
    model: SplatModel
    data: TileDataModule
    out_of_memory_advice = (
        "Out of GPU memory for the splats themselves. Lower strategy.max_gaussians, or raise "
        "data.memory_budget_gib."
    )

    def __init__(
        self,
        model: SplatModel,
        data: TileDataModule,
        memory: MemoryPlan | None = None,  # None on a CPU
        auto_grid: bool = False,
    ) -> None:
        super().__init__(model, data)
        self.memory, self.auto_grid = memory, auto_grid
        cameras = (photo.camera for photo in data.scene.photos)
        self._largest_camera = max(cameras, key=lambda camera: camera.frame.area)

        cap = model.strategy.max_gaussians
        if memory is not None:
            model.state.max_rows = memory.max_splats
        if cap is not None:
            rows = cap if memory is None else min(cap, memory.max_splats)
            model.state.reserve(rows, through_host=True)
        self._fit_grid()

    @classmethod
    def _build(
        cls,
        config: RunConfig,
        device: torch.device,
        checkpoint: Checkpoint | None,
        gaussians: Gaussians | None,
        ranks: Ranks,
    ) -> Self:
        require(config.model.kind is ModelKind.splat, "This needs splats, and not model=nerf.")
        options = config.data
        budget = claim_budget(device, options.memory_budget_gib) if device.type == "cuda" else None
        model, data = build_parts(config, device, checkpoint, gaussians, ranks)
        auto_grid = options.grid == "auto"
        if checkpoint and auto_grid and not data.can_regrid:  # its samples depend on the grid
            data.grid, auto_grid = checkpoint.totals["grid"], False
        memory = None if budget is None else MemoryPlan.estimate(model, options.batch_size, budget)
        return cls(model, data, memory, auto_grid)

    def update(self, batch: Batch) -> StepRecord:
        ranks = self.model.ranks
        if ranks is not ALONE:  # one may have gone on to a finer grid, or prefetched on an old one
            (self.data.grid,) = ranks.maximum(self.data.grid)
            batch = batch if batch.grid == self.data.grid else self.data.batch(batch.step)
        update = partial(self.model.update, batch=batch.size)
        losses = self._within_memory(update, batch.views, ranks.redoable)
        self.model.finish_step(batch.views)
        if self.auto_grid and self.data.can_regrid:
            self._fit_grid()
        return StepRecord(batch.step, tuple(view.photo_id for view in batch.views), losses)

    def evaluate(self, view: View) -> EvaluatedView:
        return self._within_memory(lambda views: evaluate_view(self.model, views[0]), [view])

    def load_photos(self) -> None:
        self.data.cache.warm()

    def is_worth_saving(self) -> bool:
        model = self.model
        # A sum needs no memory, which may have run out.
        return model.is_whole and all(values.sum().isfinite() for values in model.state.params)

    @property
    def corrects_colors(self) -> bool:
        return self.model.corrects_colors

    def refined_cameras(self) -> list[Camera] | None:
        if self.model.refiner is None:
            return None
        return refined_cameras(self.model.scene, self.model.refiner.cam_to_world())

    def gaussians(self) -> Gaussians:
        return self.model.state.params

    def fitted_camera(self, view: View) -> Camera:
        return self._within_memory(lambda views: self.model.fitted_camera(views[0]), [view])

    def settings(self) -> dict[str, str]:
        grid = self.data.grid
        return {"grid": f"{grid}×{grid} tiles" + (", auto" if self.auto_grid else "")}

    def kernels(self) -> dict[str, str]:
        config = self.model.config
        has_response = config.exposure or config.vignetting
        return self.model.kernels.in_use(config.bilagrid, config.pose_opt, has_response)

    def curves(self) -> dict[str, float]:
        return {"num_gaussians": self.model.state.count, "grid": self.data.grid}

    def progress(self) -> str:
        return f"{self.model.state.count:,} splats"

    def summary(self) -> dict[str, Any]:
        return {**self.curves(), "sh_degree": self.model.sh_degree}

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
