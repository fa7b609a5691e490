"""`splatlab train`: one run, or a Hydra multirun."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper, BasicSweeperConf
from hydra._internal.hydra import Hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from splatlab.config.convert import explained, from_hydra, to_yaml
from splatlab.config.loader import PRIMARY, Loader, compose
from splatlab.config.overrides import parse, with_literal_paths
from splatlab.config.schema import RunConfig
from splatlab.data.readers.detect import scene_root
from splatlab.errors import SplatlabError, require
from splatlab.training.run_folder import writing

log = logging.getLogger(__name__)


def single(overrides: Sequence[str], config_dir: Path | None = None) -> float | None:
    """Returns the run's PSNR."""
    config = compose(overrides, config_dir)
    if not config.out and not config.resume:
        _keep_out_of_scene(config.data.path)
    return _train(config)


def multirun(overrides: Sequence[str], config_dir: Path | None = None) -> Any:
    """Returns what the sweeper does."""
    overrides = with_literal_paths(overrides, multirun=True)
    loader = Loader(config_dir)
    hydra = Hydra("train", loader)
    GlobalHydra.instance().clear()
    GlobalHydra.instance().initialize(hydra)
    try:
        with explained():
            shared = hydra.compose_config(PRIMARY, overrides, RunMode.MULTIRUN)
            jobs = _compose_jobs(loader, shared)
            folder = Path(shared.hydra.sweep.dir)
            if folder.is_relative_to("multirun"):  # Hydra's default, named when the sweep starts
                for job in (shared, *jobs):
                    _keep_out_of_scene(job.data.path)
                folder = Path("multirun")
            with writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
            swept = {o.key_or_group for o in parse(overrides) if o.is_sweep_override()}
            swept |= set(shared.hydra.sweeper.get("params") or ())
            task = partial(train, swept=swept)
            return hydra.multirun(PRIMARY, task, [*overrides, "hydra.mode=MULTIRUN"])
    finally:
        GlobalHydra.instance().clear()


def show(overrides: Sequence[str], config_dir: Path | None = None) -> str:
    return to_yaml(compose(overrides, config_dir))


def train(job: DictConfig, swept: Collection[str] = ()) -> float | None:
    """One job of a multirun. Returns its PSNR, as the objective of Hydra's sweepers."""
    config, hydra = from_hydra(job), HydraConfig.get()
    folder, logger = Path(hydra.runtime.output_dir), config.logger
    varied = [
        str(o.input_line) for o in parse(list(hydra.overrides.task)) if o.key_or_group in swept
    ]
    logger = replace(
        logger,
        group=logger.group or Path(hydra.sweep.dir).absolute().name,
        name=logger.name or " ".join(varied) or None,
    )
    try:
        return _train(replace(config, out=str(folder), logger=logger))
    except SplatlabError as error:
        # Hydra runs the other jobs, and only then raises the first error.
        log.warning("Job %s failed: %s", hydra.job.num, error)
        raise


def _compose_jobs(loader: Loader, shared: DictConfig) -> list[DictConfig]:
    """Raises for a bad job. Hydra's sweeper would too, but only after writing into the folder."""
    sweeper = shared.hydra.sweeper
    if sweeper._target_ != BasicSweeperConf._target_:
        return []  # the others choose their jobs as they go
    lines = [f"{key}={values}" for key, values in (sweeper.params or {}).items()]
    lines += cast(list[str], OmegaConf.to_container(shared.hydra.overrides.task, resolve=False))
    overrides = OverridesParser.create(loader).parse_overrides(lines)
    batches = BasicSweeper.split_arguments(overrides, max_batch_size=None)
    return [loader.load_sweep_config(shared, list(job)) for batch in batches for job in batch]


def _train(config: RunConfig) -> float | None:
    from splatlab.run.train import train  # Lightning takes seconds to import: check first

    return train(config)["psnr"]


def _keep_out_of_scene(scene: str | None) -> None:
    if scene is not None:
        require(
            not Path.cwd().is_relative_to(scene_root(Path(scene).expanduser().resolve())),
            "The run's folder would be made inside the scene's. Name another with out=.",
        )
