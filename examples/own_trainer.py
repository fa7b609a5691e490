"""Train in a Lightning Trainer of your own, with its usual callbacks and loggers.

python examples/own_trainer.py data.path=garden
"""

import sys

from lightning import Trainer
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

import splatlab


def main(*overrides: str) -> None:
    config = splatlab.compose(overrides)
    module = splatlab.SplatModule.from_config(config)

    best = ModelCheckpoint(monitor="val/psnr", mode="max")
    trainer = Trainer(
        accelerator=module.model.device.type,
        devices=1,
        max_steps=config.trainer.max_steps,
        val_check_interval=max(config.trainer.max_steps // 4, 1),
        log_every_n_steps=config.trainer.log_every,
        logger=CSVLogger("outputs", "own_trainer"),
        callbacks=[best, EarlyStopping("val/psnr", mode="max"), LearningRateMonitor()],
    )
    trainer.fit(module, module.data)

    # `splatlab eval`, `export`, `view` and `resume=` open this checkpoint too.
    splats = splatlab.load(best.best_model_path).gaussians
    print(f"{best.best_model_path}: {splats.rows} splats, {best.best_model_score:.2f} dB")


if __name__ == "__main__":
    main(*sys.argv[1:])
