"""The LightningModule that trains splats."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self, TypeVar

import torch

from splatlab.checkpoint import Checkpoint
from splatlab.config.schema import ModelKind, RunConfig
from splatlab.data.tiles import View, largest_grid
from splatlab.distributed.ranks import Ranks
from splatlab.distributed.shards import Shards
from splatlab.errors import SplatlabError, require
from splatlab.geometry.camera import Camera
from splatlab.metrics import EvaluatedView
from splatlab.models.splat.build import build_parts
from splatlab.models.splat.data_module import Batch, TileDataModule
from splatlab.models.splat.evaluation import SplatEvaluator, evaluate_view
from splatlab.models.splat.memory import MemoryPlan
from splatlab.models.splat.model import SplatModel
from splatlab.models.splat.resident_photos import ResidentPhotos
from splatlab.models.splat.step_queue import StepQueue
from splatlab.ops.variants import Launch, Op, Step
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.renderer import SplatRenderer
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
            rows = Shards(model.ranks).size(cap)
            rows = rows if memory is None else min(rows, memory.max_splats)
            model.state.reserve(rows, through_host=True)
        self._fit_grid()
        self._photos = ResidentPhotos(model, data, memory)
        self._queue = StepQueue(
            model, self._within_memory, self._photos.leave_room, self._has_room_to_densify
        )
        self._runs_ahead = False
        self._step_size: tuple[int, float] | None = None  # the grid and the photos' scale
        data.pins_whole_views = self._queue.is_on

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
        queue, count = self._queue, self.model.state.count
        if self._step_size != (batch.grid, batch.scale):  # the old shapes will not come again
            self._step_size = (batch.grid, batch.scale)
            queue.release()
        update = partial(queue.update, batch=batch.size)
        losses = self._within_memory(update, batch.views, self.model.ranks.redoable)
        queue.finish_step(batch.views)
        if not self._runs_ahead:
            queue.settle()
        self.data.pins_whole_views = queue.is_on
        if self.model.state.count > count:
            self._photos.yield_to_splats()
        if self.auto_grid and self.data.can_regrid:
            self._fit_grid()
        return StepRecord(batch.step, tuple(view.photo_id for view in batch.views), losses)

    @contextmanager
    def running_ahead(self) -> Iterator[None]:
        self._runs_ahead = True
        try:
            yield
        finally:
            self._runs_ahead = False
            self._queue.settle()

    def on_train_end(self) -> None:
        super().on_train_end()
        self._queue.release()
        self.data.free_photos()

    def evaluate(self, view: View) -> EvaluatedView:
        self._queue.release()
        evaluate = partial(evaluate_view, self.model, self.evaluator())
        return self._within_memory(lambda views: evaluate(views[0]), [view])

    def renderer(self) -> SplatRenderer:
        """Of the splats as they are now. The next step makes it stale."""
        model, step = self.model, self.model.tiled_step
        background = model.evaluation_background
        return SplatRenderer(model.state.params, step.backend, step.rasterizer, background)

    def evaluator(self) -> SplatEvaluator:
        model = self.model
        return SplatEvaluator(self.renderer(), model.sh_degree, model.kernels.loss is Op.cuda)

    def load_photos(self) -> None:
        self.data.cache.warm()
        self._photos.move_in()

    def is_worth_saving(self) -> bool:
        # A sum needs no memory, which may have run out. In float16 it would overflow.
        sums = (values.sum(dtype=torch.float32) for values in self.model.state.params)
        return not self._queue.has_lost_steps and all(total.isfinite() for total in sums)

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
        lines = {"grid": f"{grid}×{grid} tiles" + (", auto" if self.auto_grid else "")}
        if self.model.kernels.launch is not Launch.eager and self.memory is not None:
            lines["launch"] = self._queue.description()
        return lines

    def kernels(self) -> dict[str, str]:
        config = self.model.config
        has_response = config.exposure or config.vignetting
        return self.model.kernels.in_use(config.bilagrid, config.pose_opt, has_response)

    def curves(self) -> dict[str, float]:
        return {"num_gaussians": self.model.state.total, "grid": self.data.grid}

    def progress(self) -> str:
        return f"{self.model.state.total:,} splats"

    def summary(self) -> dict[str, Any]:
        launch = {**self._queue.summary(), "photos_on_gpu": self._photos.have_stayed}
        model = self.model
        state = {"compact": model.state.compact, "lazy": model.state.lazy}
        return {**self.curves(), "sh_degree": model.sh_degree, "state": state, "launch": launch}

    def _has_room_to_densify(self) -> bool:
        """A round may move the splats to buffers of twice the size."""
        if self.memory is None:
            return False
        state, held = self.model.state, torch.cuda.memory_reserved(self.model.device)
        return held + 2 * state.capacity * state.row_bytes <= self.memory.budget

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
            is_relieved = self._queue.holds_graphs
            self._queue.release()
            is_relieved = is_relieved or self.data.evict_photos() or self._queue.make_leaner(views)
            torch.cuda.empty_cache()
            views = views if is_relieved else self._finer(views)

    def _finer(self, views: Sequence[View]) -> list[View]:
        limits = [min(largest_grid(view.camera), _FINEST_USEFUL_GRID) for view in views]
        coarse = max(view.grid for view in views)
        if coarse >= max(limits):
            can_shrink = self.model.kernels.step is Step.fused and not self.model.state.compact
            shrink = ", or set model.compact=true" if can_shrink else ""
            raise SplatlabError(
                f"Out of GPU memory with {self.model.state.total} splats, even at grid {coarse}. "
                f"Lower strategy.max_gaussians or data.batch_size{shrink}."
            )
        grid = min(coarse + max(1, coarse // 2), max(limits))
        if self.data.can_regrid and grid > self.data.grid:
            log.warning("Out of GPU memory: going on in %d×%d tiles.", grid, grid)
            self.data.grid = grid
        return [view.retiled(min(grid, limit)) for view, limit in zip(views, limits, strict=True)]
