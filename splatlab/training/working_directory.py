"""`hydra.job.chdir=true`, which the config turns into a callback."""

import os
import sys
from pathlib import Path

from lightning import Callback, LightningModule, Trainer


class WorkInRunFolder(Callback):
    """While the Trainer runs, the relative paths of a user's code lead into the run's folder.

    Hydra would move there first of all. But the folder is made only once the run is sure to start,
    and the paths in the settings have been read by then.
    """

    step_interval = sys.maxsize  # it needs to see no step

    def __init__(self) -> None:
        self._start = Path.cwd()

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        os.chdir(trainer.default_root_dir)

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        os.chdir(self._start)

    def on_exception(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        os.chdir(self._start)
