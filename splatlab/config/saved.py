"""The config that a run saved, and what may differ from it when the run goes on."""

from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

from splatlab.config.convert import Plain, from_plain, read_yaml, to_plain
from splatlab.config.schema import RunConfig
from splatlab.errors import SplatlabError
from splatlab.training.checkpoint import read_config
from splatlab.training.run_folder import RunFolder, SavedRun

# These shape the saved state, or say which experiment it is.
_FIXED = (
    *("model.kind", "recipe", "seed", "tiling._target_", "strategy._target_"),
    *("data.demo.views", "data.demo.size", "data.demo.exposure", "data.demo.pose_noise"),
    *("model.sh_degree", "model.antialiased", "model.bilagrid", "model.pose_opt"),
    *("model.grids.width", "model.grids.height", "model.grids.levels"),
    *("nerf.marching", "nerf.bounded", "nerf.box_scale", "nerf.field"),
    *("nerf.occupancy.resolution", "nerf.occupancy.cascades"),
    *("nerf.proposal.finest", "nerf.proposal.levels", "nerf.proposal.log2_entries"),
    *("data.rays.sampler", "data.rays.adaptive.cells"),
)


def saved_config(path: str | Path) -> RunConfig:
    """Of a run folder or a checkpoint."""
    run = SavedRun.at(path)
    source = run.checkpoint or RunFolder.at(path).config
    return _checked(read_config(source) if run.checkpoint else read_yaml(source), source)


def repeated_config(path: str | Path) -> RunConfig:
    """The settings of a run folder, finished or not, for a new run."""
    source = RunFolder.at(path).config
    config = _checked(read_yaml(source), source)
    return replace(config, logger=replace(config.logger, id=None, name=None, group=None))


def as_saved(config: RunConfig, folder: RunFolder, wandb_id: str) -> RunConfig:
    """The config that means the same from any working directory, and opens no port unasked."""

    def absolute(path: str | None) -> str | None:
        return None if path is None else str(Path(path).expanduser().absolute())

    more_paths = [str(absolute(path)) for path in config.data.more_paths]
    return replace(
        config,
        out=str(folder.path),
        resume=None,
        repeat=None,
        overwrite=False,
        viewer=False,
        viewer_host=RunConfig.viewer_host,
        viewer_port=None,
        data=replace(config.data, path=absolute(config.data.path), more_paths=more_paths),
        model=replace(config.model, init_ply=absolute(config.model.init_ply)),
        logger=replace(config.logger, id=wandb_id),
    )


def _checked(values: Plain, source: Path) -> RunConfig:
    try:
        return from_plain(values)
    except SplatlabError as error:
        raise SplatlabError(f"The config in {source} does not fit this splatlab: {error}") from None


def check_compatible(saved: RunConfig, config: RunConfig) -> None:
    before, now = to_plain(saved), to_plain(config)
    for key in _FIXED:
        if _select(before, key) != _select(now, key):
            raise SplatlabError(
                f"{key.removesuffix('._target_')} cannot change in a saved run: {config.resume} "
                f"has {_select(before, key)}, not {_select(now, key)}."
            )


def _select(values: Plain, key: str) -> Any:
    return reduce(lambda node, name: node[name], key.split("."), values)
