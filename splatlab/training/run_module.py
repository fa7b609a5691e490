"""The LightningModule that both models extend. A run knows nothing else of a model."""

import math
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import torch
from lightning import LightningModule
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor

from splatlab.checkpoint import Checkpoint, describe_photos, train_photo_names
from splatlab.config.convert import to_plain
from splatlab.config.loader import compose
from splatlab.config.saved import as_saved
from splatlab.config.schema import RunConfig
from splatlab.data.scene import Scene
from splatlab.data.tiles import View
from splatlab.distributed.ranks import ALONE, Ranks
from splatlab.errors import require
from splatlab.geometry.camera import Camera
from splatlab.geometry.frame import WorldFrame
from splatlab.metrics import EvaluatedView, FrameScores
from splatlab.run_folder import SavedRun
from splatlab.schedule import Schedule
from splatlab.splats.gaussians import Gaussians
from splatlab.training.data_module import StepDataModule
from splatlab.training.device import choose_device
from splatlab.training.loss_guard import LossGuard, StepRecord
from splatlab.training.meters import Meters, Totals
from splatlab.training.scenes import with_demo_size

_MODEL_KEY = "_extra_state"  # torch's name in a state dict for what `get_extra_state` returns
# The progress bar moves and a signal is heard only between bursts, but there a GPU stands idle.
_LONGEST_BURST_SECONDS = 0.3


class Model(Protocol):
    scene: Scene
    schedule: Schedule
    device: torch.device
    steps_done: int
    pixels_seen: int

    @property
    def loss_names(self) -> tuple[str, ...]: ...

    def learning_rates(self) -> dict[str, float]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, saved: dict[str, Any]) -> None: ...


class ModelOptimizer:
    """A model's own update in the shape of an optimizer, so that Lightning counts its steps.

    The model keeps the moments and follows its own schedule, so `param_groups` is read-only.
    """

    def __init__(self, module: "RunModule") -> None:
        self._module = module
        self.defaults: dict[str, Any] = {}
        self.state: dict[Any, Any] = {}

    @property
    def param_groups(self) -> list[Mapping[str, Any]]:
        rates = self._module.model.learning_rates().items()
        return [MappingProxyType({"name": name, "lr": lr, "params": []}) for name, lr in rates]

    def step(self, closure: Callable[[], None], batch: Any) -> StepRecord:
        closure()  # Lightning's `on_before_optimizer_step` hooks
        return self._module.update(batch)

    def zero_grad(self, set_to_none: bool = True) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class RunModule(LightningModule, ABC):
    """One batch is one update, and one epoch is all the steps that remain.

    A step is host-bound and takes about a millisecond. So losses stay on the device, and are read
    and logged only every `log_every_n_steps`.
    """

    model: Model
    data: StepDataModule
    config: RunConfig  # as checkpoints hold it
    out_of_memory_advice: ClassVar[str]

    def __init__(self, model: Model, data: StepDataModule) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model, self.data = model, data
        self.meters = Meters(model.device, Totals())
        self.last_loss = math.nan  # as last logged
        self._guard = LossGuard(model.scene)
        self._unread: list[StepRecord] = []
        self._validated: list[FrameScores] = []
        self._burst_intervals: Sequence[int] = ()

    @classmethod
    def from_config(
        cls,
        config: RunConfig,
        device: torch.device | None = None,  # by default as `trainer.accelerator` says
        checkpoint: Checkpoint | None = None,  # by default the one that `resume` names
        gaussians: Gaussians | None = None,  # to start from, in the training frame
        ranks: Ranks = ALONE,
    ) -> Self:
        """A module that is ready to train or to render. Its data module is `.data`."""
        device = device or choose_device(config.trainer.accelerator)
        if checkpoint is None and config.resume and (file := SavedRun.at(config.resume).checkpoint):
            checkpoint = Checkpoint.read(file)
        config = replace(config, data=with_demo_size(config.data, device))
        module = cls._build(config, device, checkpoint, gaussians, ranks)
        module.config = as_saved(config)
        if checkpoint is not None:
            module.meters.totals = Totals(**checkpoint.totals)
        return module

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path,
        map_location: str | torch.device | None = None,
        overrides: Sequence[str] = (),
    ) -> Self:
        """From a run's folder, or from a checkpoint that a run or any Trainer saved."""
        config = compose(["trainer.accelerator=auto", *overrides, f"resume={checkpoint_path}"])
        # A tensor's device names the GPU's index, also where `map_location` does not.
        device = None if map_location is None else torch.empty(0, device=map_location).device
        checkpoint = Checkpoint.read(SavedRun.at(checkpoint_path).require_checkpoint())
        module = cls.from_config(config, device, checkpoint)
        module.load_state_dict(checkpoint.state_dict, strict=False)  # what a subclass adds
        return module

    # What a model provides.

    @classmethod
    @abstractmethod
    def _build(
        cls,
        config: RunConfig,
        device: torch.device,
        checkpoint: Checkpoint | None,
        gaussians: Gaussians | None,
        ranks: Ranks,
    ) -> Self: ...

    @abstractmethod
    def load_photos(self) -> None:
        """The slow start that only training needs. A second call does next to nothing."""

    @abstractmethod
    def update(self, batch: Any) -> StepRecord:
        """Take one step, and count it in `model`. This needs no Trainer."""

    @abstractmethod
    def evaluate(self, view: View) -> EvaluatedView: ...

    @abstractmethod
    def is_worth_saving(self) -> bool:
        """After a failure: whether the parameters are finite, and no step is half done."""

    @property
    @abstractmethod
    def corrects_colors(self) -> bool: ...

    @abstractmethod
    def refined_cameras(self) -> list[Camera] | None:
        """Of every photo, if poses are refined."""

    @abstractmethod
    def settings(self) -> dict[str, str]:
        """Lines for the log, by label, at the start."""

    @abstractmethod
    def kernels(self) -> dict[str, str]:
        """The variants that really run."""

    @abstractmethod
    def curves(self) -> dict[str, float]:
        """Logged beside the losses."""

    @abstractmethod
    def progress(self) -> str:
        """A few words for the progress bar."""

    @abstractmethod
    def summary(self) -> dict[str, Any]:
        """For `metrics.json`."""

    def gaussians(self) -> Gaussians | None:
        """The splats themselves, in the training frame, if the model has any."""
        return None

    def frames(self) -> Sequence[WorldFrame]:
        """For each photo, the map from its scene's coordinates to the training frame."""
        return [self.model.scene.frame] * len(self.model.scene.photos)

    def fitted_camera(self, view: View) -> Camera | None:
        """The held-out pose fitted to its photo, if the model can."""
        return None

    def photos_by_scene(self) -> Mapping[str, Sequence[int]]:
        """Photo ids by scene name, if `model.scene` joins several."""
        return {}

    def running_ahead(self) -> AbstractContextManager[None]:
        """Within this only `update` is called, so its effects need be final only at the end."""
        return nullcontext()

    def workload(self) -> dict[str, float]:
        """What a profile should say about the last step's work. It may wait for the device."""
        return {}

    # Training.

    def train_in_bursts(self, intervals: Iterable[int]) -> None:
        """Take many steps in one batch of Lightning's, whose loop costs a tenth of a short step.

        A burst ends at each multiple of `intervals`, and callbacks see only those ends.
        """
        self._burst_intervals = [interval for interval in intervals if interval]
        self.data.in_bursts = 1 not in self._burst_intervals

    def configure_optimizers(self) -> Any:
        return ModelOptimizer(self)

    def setup(self, stage: str) -> None:
        trainer, own = self.trainer, self.model.device
        require(
            trainer.strategy.root_device == own,
            f"The Trainer is on {trainer.strategy.root_device}, and the model on {own}. Pass "
            "that device to from_config, or change the Trainer's accelerator.",
        )
        require(
            isinstance(trainer.strategy, SingleDeviceStrategy),
            "Lightning's strategies cannot share splatlab's step. Use Trainer(devices=1), or "
            "splatlab.train with trainer.devices=.",
        )
        require(
            trainer.datamodule is self.data,  # type: ignore[attr-defined]
            "Pass the module's own data module, as in trainer.fit(module, module.data).",
        )
        require(trainer.precision == "32-true", "splatlab needs Trainer(precision='32-true').")
        last = self.model.schedule.max_steps
        require(
            trainer.max_steps <= last,
            f"The Trainer has max_steps={trainer.max_steps}, but the config's schedules end at "
            f"step {last}. Compose it with trainer.max_steps={trainer.max_steps}.",
        )

    def on_fit_start(self) -> None:
        """Start Lightning's counters and the data at the model's step."""
        self.load_photos()
        self.photo_descriptions  # noqa: B018  now, as the files may be gone when a save is due
        step = self.data.first_step = self.model.steps_done
        loop = self.trainer.fit_loop.epoch_loop
        for progress in (loop.batch_progress, loop.manual_optimization.optim_step_progress):
            progress.total.load_state_dict(dict.fromkeys(progress.total.state_dict(), step))
        loop.on_load_checkpoint({"_batches_that_stepped": step})
        # If limit_train_batches ends an epoch early, the next must go on from there.
        self.trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]

    def on_train_start(self) -> None:
        self._read_seconds = self.meters.totals.train_seconds
        self.meters.start_clock()

    def training_step(self, batch: Any, batch_index: int) -> None:
        trainer, model = self.trainer, self.model
        if self.data.in_bursts:
            self._take_burst(batch)
        else:
            record = self.optimizers().step(batch=batch)  # type: ignore[union-attr]
            self._unread.append(record)
        step, every = model.steps_done, trainer.log_every_n_steps  # type: ignore[attr-defined]
        if step == model.schedule.max_steps:
            trainer.should_stop = True
        if not every:
            self._unread.clear()
        elif step % every == 0 or step in (model.schedule.max_steps, trainer.max_steps):
            curves = self._read_losses()
            self.write_to_loggers(curves)
            if not self.data.in_bursts:  # it takes milliseconds, and no callback is there to read
                self.log_dict(_as_tensors(curves), logger=False)

    def _take_burst(self, batches: Iterable[Any]) -> None:
        model, deadline = self.model, time.perf_counter() + _LONGEST_BURST_SECONDS
        last = min(model.steps_done // n * n + n for n in self._burst_intervals)
        with self.running_ahead():
            for batch in batches:
                self._unread.append(self.update(batch))
                if model.steps_done == last or time.perf_counter() > deadline:
                    break
        counter = self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total
        counter.ready = counter.completed = model.steps_done  # which is `global_step`

    def on_train_epoch_end(self) -> None:
        self.data.first_step = self.model.steps_done

    def on_train_end(self) -> None:
        self.meters.stop_clock()
        if self._unread:
            self.write_to_loggers(self._read_losses())

    def _read_losses(self) -> dict[str, float]:
        """The curves since the last call. It waits for the device."""
        records, self._unread = self._unread, []
        model, totals = self.model, self.meters.totals
        losses = torch.stack([record.losses for record in records]).cpu().numpy()
        finite = np.isfinite(losses).all(1)
        totals.skipped_steps += int((~finite).sum())
        for record, is_finite in zip(records, finite, strict=True):
            self._guard.observe(record, is_finite)

        terms = losses[finite].mean(0).tolist() if finite.any() else [math.nan] * losses.shape[1]
        self.last_loss = sum(terms)
        before, self._read_seconds = self._read_seconds, self.meters.read_clock()
        self.meters.sample_memory()
        return {
            "train/loss": self.last_loss,
            **{f"train/{name}": term for name, term in zip(model.loss_names, terms, strict=True)},
            "step_ms": 1000 * (self._read_seconds - before) / len(records),
            "train_seconds": self._read_seconds,
            **({"peak_gpu_bytes": totals.peak_gpu_bytes} if totals.peak_gpu_bytes else {}),
            **self.curves(),
        }

    # Validation.

    def on_validation_start(self) -> None:
        self.meters.stop_clock()
        self._validated = []

    def validation_step(self, view: View, batch_index: int) -> Any:
        """Callbacks receive the `EvaluatedView` as the step's output."""
        result = self.evaluate(view)
        if result.scores.pixels:
            self._validated.append(result.scores)
        return result

    def on_validation_epoch_end(self) -> None:
        if not self._validated:
            return
        scores = {
            "val/psnr": statistics.fmean(frame.psnr for frame in self._validated),
            "val/ssim": statistics.fmean(frame.ssim for frame in self._validated),
        }
        is_fitting = self.trainer.state.fn == "fit"
        self.log_dict(_as_tensors(scores), prog_bar=True, logger=not is_fitting)
        if is_fitting and not self.trainer.sanity_checking:
            self.write_to_loggers(scores)

    def on_validation_end(self) -> None:
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self.meters.start_clock()

    # Logging.

    def write_to_loggers(self, values: Mapping[str, float]) -> None:
        """Under the number of steps done. `self.log` would file them one step earlier."""
        for logger in self.loggers:
            row = {**values, "pixels_seen": self.model.pixels_seen}
            logger.log_metrics(row, self.model.steps_done)
            logger.save()

    # Checkpoints.

    @cached_property
    def photo_descriptions(self) -> dict[str, Any]:
        return describe_photos(self.model.scene)

    def checkpoint(self, model_state: dict[str, Any] | None = None) -> Checkpoint:
        """A copy of all that resuming needs."""
        meters, scene = self.meters, self.model.scene
        with meters.paused():
            meters.sample_memory()
            meters.totals.grid = self.data.grid
            return Checkpoint(
                to_plain(self.config),
                model_state or self.model.state_dict(),
                asdict(meters.totals),
                scene.frame,
                train_photo_names(scene),
                self.photo_descriptions,
            )

    def get_extra_state(self) -> dict[str, Any]:
        return self.model.state_dict()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Make Lightning's checkpoint one that `resume=`, `eval` and `export` open too."""
        ours = self.checkpoint(checkpoint["state_dict"].pop(_MODEL_KEY)).to_plain()
        checkpoint.update(ours | checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = Checkpoint.from_plain(checkpoint)
        saved.check_scene(self.model.scene)
        self.meters.totals = Totals(**saved.totals)
        checkpoint["state_dict"] = saved.state_dict | {_MODEL_KEY: saved.model}
        # `on_fit_start` sets the loop's counters, and the model holds the optimizer's state.
        checkpoint.update(loops=None, optimizer_states=[], lr_schedulers=[])


def _as_tensors(values: Mapping[str, float]) -> dict[str, Tensor]:
    """Lightning would round plain numbers to float32, and copy them to the GPU one by one."""
    return {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}
