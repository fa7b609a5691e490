"""The config that a run saved, and what may differ from it when the run goes on."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from splatlab.checkpoint import read_config
from splatlab.config.convert import VARIANTS, Plain, from_plain, read_yaml, to_plain, value_at
from splatlab.config.schema import RunConfig
from splatlab.errors import SplatlabError
from splatlab.run_folder import RunFolder, SavedRun
from splatlab.settings import FIXED, marked


def resumed_settings(path: str | Path) -> Plain:
    """Of a run folder or a checkpoint.

    A run writes `config.yaml` whenever it starts, so that is newer than its checkpoint if it was
    resumed with other settings and killed before it saved again.
    """
    run = SavedRun.at(path)
    has_file = run.folder is not None and run.folder.has_run_config()
    source = run.folder.config if run.folder and has_file else run.checkpoint
    return _settings(source or RunFolder.at(path).config) | {"out": None, "overwrite": False}


def repeated_settings(path: str | Path) -> Plain:
    """Of a run folder, finished or not, for a new run."""
    values = _settings(RunFolder.at(path).config)
    logger = values["logger"] | {"id": None, "name": None, "group": None}
    return values | {"out": None, "overwrite": False, "logger": logger}


def inference_settings(checkpoint: Path) -> Plain:
    """Without the classes that only training needs, so a user's own need not be importable."""
    values = read_config(checkpoint)
    for group in VARIANTS:
        if not values[group]["_target_"].startswith("splatlab."):
            del values[group]
    values |= {"model": values["model"] | {"losses": {}, "corrections": {}}, "callbacks": {}}
    return _completed(values, checkpoint) | {"out": None, "overwrite": False}


def as_saved(
    config: RunConfig, folder: RunFolder | None = None, wandb_id: str | None = None
) -> RunConfig:
    """The config that means the same from any working directory, and opens no port unasked."""

    def absolute(path: str | None) -> str | None:
        return None if path is None else str(Path(path).expanduser().absolute())

    more_paths = [str(absolute(path)) for path in config.data.more_paths]
    return replace(
        config,
        out=str(folder.path) if folder else None,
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


def check_compatible(config: RunConfig, saved: Plain | None = None) -> None:
    """Raise if a fixed setting differs from `saved`, by default those of the resumed run."""
    if saved is None:
        run = SavedRun.at(str(config.resume))
        saved = _settings(run.checkpoint or RunFolder.at(str(config.resume)).config)
    now = to_plain(config)
    for key in (*marked(RunConfig, FIXED), *(f"{group}._target_" for group in VARIANTS)):
        _check_same(key, value_at(saved, key), value_at(now, key))


def _check_same(key: str, before: Any, now: Any) -> None:
    if isinstance(before, dict):
        for name in before:
            _check_same(f"{key}.{name}", before[name], now[name])
    elif before != now:
        raise SplatlabError(
            f"{key.removesuffix('._target_')} cannot change in a saved run: it has {before}, "
            f"not {now}."
        )


def _settings(source: Path) -> Plain:
    is_yaml = source.suffix == ".yaml"
    return _completed(read_yaml(source) if is_yaml else read_config(source), source)


def _completed(values: Plain, source: Path) -> Plain:
    """With the keys that are newer than `values`."""
    try:
        return to_plain(from_plain(values))
    except SplatlabError as error:
        raise SplatlabError(f"The config in {source} does not fit this splatlab: {error}") from None
