"""`splatlab train`: one run, or a Hydra multirun."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hydra._internal.hydra import Hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from splatlab.config.convert import explained, from_hydra, to_yaml
from splatlab.config.loader import PRIMARY, Loader, compose
from splatlab.config.overrides import with_literal_paths
from splatlab.config.schema import RunConfig
from splatlab.errors import SplatlabError, require

log = logging.getLogger(__name__)


def launch(overrides: Sequence[str], multirun: bool, config_dir: Path | None = None) -> None:
    if not multirun:
        config = compose(overrides, config_dir)
        if not config.out and not config.resume:
            _keep_out_of_scene(config.data.path)
        _train(config)
        return

    overrides = with_literal_paths(overrides, multirun=True)
    hydra = Hydra("train", Loader(config_dir))
    GlobalHydra.instance().clear()
    GlobalHydra.instance().initialize(hydra)
    try:
        with explained():
            shared = hydra.compose_config(PRIMARY, overrides, RunMode.MULTIRUN)
            if str(shared.hydra.sweep.dir).startswith("multirun/"):
                _keep_out_of_scene(shared.data.path)
            hydra.multirun(PRIMARY, train, [*overrides, "hydra.mode=MULTIRUN"])
    finally:
        GlobalHydra.instance().clear()


def show(overrides: Sequence[str], config_dir: Path | None = None) -> str:
    return to_yaml(compose(overrides, config_dir))


def train(job: DictConfig) -> float | None:
    """One job of a multirun. Returns its PSNR, as the objective of Hydra's sweepers."""
    config, hydra = from_hydra(job), HydraConfig.get()
    folder, logger = Path(hydra.runtime.output_dir), config.logger
    varied = [line for line in hydra.overrides.task if _is_varied(line)]
    logger = replace(
        logger,
        group=logger.group or Path(hydra.sweep.dir).absolute().name,
        name=logger.name or " ".join(varied) or None,
    )
    try:
        return _train(replace(config, out=str(folder), logger=logger))
    except SplatlabError as error:
        log.error("Job %s failed: %s", hydra.job.num, error)  # Hydra reports only the first, last
        raise


def _is_varied(override: str) -> bool:
    """Whether it belongs in a run's name."""
    return override.partition("=")[0] not in ("out", "data.path", "+sweeps", "recipe")


def _train(config: RunConfig) -> float | None:
    from splatlab.run.train import train  # Lightning takes seconds to import: check first

    return train(config)["psnr"]


def _keep_out_of_scene(scene: str | None) -> None:
    require(
        scene is None or not Path.cwd().is_relative_to(Path(scene).expanduser().resolve()),
        "The run's folder would be made inside the scene's. Name another with out=.",
    )
