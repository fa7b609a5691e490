"""Lightning's Trainer, set up to run our steps and nothing else."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import cast

from lightning import Callback, LightningDataModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities.exceptions import SIGTERMException

from splatlab.training.run_module import RunModule


class _LockstepTrainer(Trainer):
    @property
    def received_sigterm(self) -> bool:
        """Lightning would leave the loop on this rank alone. `Lockstep` ends it on all."""
        return False


def fit(
    module: RunModule,
    callbacks: Sequence[Callback],
    profiler: Profiler | None = None,
    strategy: Strategy | None = None,  # of a run on several devices
) -> None:
    """Take the steps that remain. A callback turns validation on, with `limit_val_batches`."""
    model = module.model
    module.data.first_step = model.steps_done
    if model.steps_done >= model.schedule.max_steps:
        return
    with _quiet_lightning():
        trainer = (_LockstepTrainer if strategy else Trainer)(
            strategy=strategy or "auto",
            use_distributed_sampler=False,
            accelerator=model.device.type,
            devices=[model.device.index] if model.device.type == "cuda" else 1,
            plugins=[LightningEnvironment()],  # or it would take over a Slurm or MPI job
            callbacks=list(callbacks),
            max_epochs=1,
            val_check_interval=1,
            limit_val_batches=0,
            num_sanity_val_steps=0,
            inference_mode=False,
            profiler=profiler,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        with suppress(SIGTERMException):  # raised between steps; `StopRequest` has heard it too
            trainer.fit(module, datamodule=cast(LightningDataModule, module.data))


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Its tips are about optimizers, loaders and loggers that we do not have."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"lightning\.")
        yield
