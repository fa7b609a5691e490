"""The LightningDataModule that both models extend."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol

import torch
from lightning import LightningDataModule

from splatlab.data.tiles import View
from splatlab.schedule import Schedule


class Loader(Protocol):
    def __iter__(self) -> Iterator[Any]: ...

    def __len__(self) -> int: ...


class StepDataModule(LightningDataModule, ABC):
    """A step's batch depends on (seed, step) alone, so resuming needs only `first_step`."""

    schedule: Schedule
    grid: int  # tiles a side
    first_step = 0
    in_bursts = False  # see `RunModule.train_in_bursts`

    @abstractmethod
    def batches(self, steps: range) -> Loader: ...

    @abstractmethod
    def whole_view(self, photo_id: int) -> View: ...

    @abstractmethod
    def val_dataloader(self) -> Iterable[View]: ...

    def train_dataloader(self) -> Loader:
        batches = self.batches(range(self.first_step, self.schedule.max_steps))
        return _Bursts(batches) if self.in_bursts else batches

    def transfer_batch_to_device(self, batch: Any, device: torch.device, _: int) -> Any:
        return batch  # the model uploads what it needs, when it needs it


@dataclass
class _Bursts:
    """Each item iterates over the batches that remain, and the next goes on where it was left."""

    batches: Loader

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Iterator[Any]]:
        remaining = iter(self.batches)
        for first in remaining:
            yield chain([first], remaining)
