"""What a run needs of a model. Folder, checkpoints, logging and scoring know nothing else of it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from lightning import LightningModule
from torch import Tensor

from splatlab.data.scene import Scene
from splatlab.data.tiles import View
from splatlab.geometry.camera import Camera
from splatlab.metrics import FrameScores
from splatlab.schedule import Schedule


@dataclass(frozen=True)
class StepRecord:
    step: int  # counts from 0
    photo_ids: tuple[int, ...]
    losses: Tensor  # the terms of `Model.loss_names`, on the device: reading them waits


@dataclass(frozen=True)
class EvaluatedView:
    photo_id: int
    scores: FrameScores  # undefined if the mask leaves no pixel
    rendered: Tensor  # [H, W, 3] in 0..1 on the CPU, over the evaluation background
    photo: Tensor  # likewise


class Model(Protocol):
    scene: Scene
    schedule: Schedule
    device: torch.device
    steps_done: int
    pixels_seen: int

    @property
    def loss_names(self) -> tuple[str, ...]: ...

    def state_dict(self) -> dict[str, Any]: ...


class Data(Protocol):
    """Also a LightningDataModule."""

    first_step: int
    grid: int  # tiles a side

    def val_dataloader(self) -> Iterable[View]: ...


class RunModule(LightningModule, ABC):
    """Its `training_step` is one update, which it counts in `model` and leaves in `last_step`."""

    model: Model
    data: Data

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False  # the model steps itself
        self.last_step: StepRecord | None = None

    def configure_optimizers(self) -> Any:
        return None

    def validation_step(self, view: View, batch_index: int) -> Any:
        """Callbacks receive the `EvaluatedView` as the step's output."""
        return self.evaluate(view)

    @abstractmethod
    def load_photos(self) -> None:
        """The slow start that only training needs."""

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

    def write_splats(self, path: Path) -> None:
        """If the model is made of any."""

    def photos_by_scene(self) -> Mapping[str, Sequence[int]]:
        """Photo ids by scene name, if `model.scene` joins several."""
        return {}

    def workload(self) -> dict[str, float]:
        """What a profile should say about the last step's work. It may wait for the device."""
        return {}
