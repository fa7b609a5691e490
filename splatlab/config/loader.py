"""Hydra's config loader, taught recipes, typed variants and saved runs.

From weakest to strongest: the dataclasses' defaults, the groups' files, the recipe, a sweep's
file, the command line. With `resume=` or `repeat=`, the saved config replaces all but the last.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from splatlab.config.budget import settle_equal
from splatlab.config.convert import (
    Plain,
    escaped,
    explained,
    from_hydra,
    to_plain,
    typed,
    variant_class,
)
from splatlab.config.idle import warn_of_idle_settings
from splatlab.config.overrides import asks_for_several_runs, parse, with_literal_paths
from splatlab.config.saved import check_compatible, repeated_config, saved_config
from splatlab.config.schema import ModelKind, RunConfig
from splatlab.errors import require
from splatlab.files import resource_dir

PRIMARY = "config"
DEMO_RECIPE = "demo"
SCENE_RECIPE = "fast"  # what `recipe=auto` means with a data.path
NERF_RECIPE = "ngp"  # and with model=nerf besides

# The key by which the options of a group differ.
_IDENTITIES = {
    "model": "kind",
    "tiling": "_target_",
    "strategy": "_target_",
    "kernels": "preset",
    "logger": "backend",
}


def compose(overrides: Sequence[str] = (), config_dir: Path | None = None) -> RunConfig:
    """The checked config of a single run, from overrides as the command line takes them."""
    overrides = with_literal_paths(overrides)
    for override in parse(overrides):
        require(
            not asks_for_several_runs(override),
            f"{override.input_line} asks for several runs: add -m.",
        )
    config = Loader(config_dir).load_configuration(PRIMARY, overrides, RunMode.RUN)
    warn_of_idle_settings([o.key_or_group for o in parse(overrides)], config.model.kind)
    with explained():
        if config.out is None and config.hydra.run.dir != ".":
            config.out = escaped(config.hydra.run.dir)
    return from_hydra(config)


class Loader(ConfigLoaderImpl):
    """Hydra composes each job of a sweep through this, and all of them before the first starts."""

    def __init__(self, config_dir: Path | None = None) -> None:
        version.setbase("1.3")
        setup_globals()
        search_path = create_config_search_path(str(resource_dir("conf")))
        if config_dir is not None:
            require(config_dir.is_dir(), f"--config-dir: {config_dir} is not a folder.")
            anchor = SearchPathQuery(provider="schema")
            search_path.prepend("command-line", f"file://{config_dir.absolute()}", anchor)
        # Searching the sweeps' parent would make a config group of every folder in it.
        for file in resource_dir("sweeps").glob("*.yaml"):
            ConfigStore.instance().store(file.stem, OmegaConf.load(file), "sweeps", "_global_")
        super().__init__(search_path)
        self._saved: RunConfig | None = None
        self._named: set[str] = set()
        self._recipes: dict[tuple[str, ...], list[str]] = {}  # by the overrides that decide

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        def load(lines: list[str]) -> DictConfig:
            return super(Loader, self).load_configuration(
                config_name, lines, run_mode, from_shell, validate_sweep_overrides
            )

        parsed = parse(overrides)
        with explained():
            resume, repeat = _given_path(parsed, "resume"), _given_path(parsed, "repeat")
            require(not (resume and repeat), "Give resume= or repeat=, not both.")
            self._saved = saved_config(resume) if resume else None
            if repeat:
                self._saved = repeated_config(repeat)
            self._named = {override.key_or_group for override in parsed}
            is_one_new_run = self._saved is None and run_mode is RunMode.RUN  # jobs each decide
            if is_one_new_run and not _names_a_recipe(parsed):
                deciding = tuple(str(o.input_line) for o in parsed if self._bears_on_recipe(o))
                if deciding not in self._recipes:
                    self._recipes[deciding] = _automatic_recipe(load(list(deciding)))
                overrides = [*overrides, *self._recipes[deciding]]
            config = load(overrides)
            recipe = config.hydra.runtime.choices.get("recipe") or "auto"
            config.recipe = self._saved.recipe if self._saved and recipe == "auto" else recipe
            if config.out:
                require(
                    "hydra.sweep.dir" not in self._named, "Give out or hydra.sweep.dir, not both."
                )
                config.hydra.sweep.dir = escaped(str(Path(config.out).expanduser()))

        if run_mode is RunMode.RUN:
            checked = from_hydra(config)
            require(bool(resume) or not checked.resume, "Give resume= on the command line.")
            require(bool(repeat) or not checked.repeat, "Give repeat= on the command line.")
            if resume and self._saved is not None:
                check_compatible(self._saved, checked)
            if checked.equal is not None:
                settle_equal(config, checked)
        return config

    def _bears_on_recipe(self, override: Override) -> bool:
        key = override.key_or_group
        deciding = ("data.path", "model.kind", "hydra.searchpath")
        return key in deciding or self.repository.group_exists(key)

    def _compose_config_from_defaults_list(self, defaults: Any, repo: Any) -> DictConfig:
        """The files, merged. Hydra applies the command line's values to what this returns."""
        files = super()._compose_config_from_defaults_list(defaults, repo)
        values = cast(Plain, OmegaConf.to_container(files))
        del values["hydra"]
        _apply_per_strategy(values)
        config = typed(values if self._saved is None else self._over_saved(self._saved, values))
        with open_dict(config):
            config.hydra = files.hydra
        return config

    def _over_saved(self, saved: RunConfig, files: Plain) -> Plain:
        """The saved config, but for the groups of which the command line picks another option."""
        values = escaped(to_plain(saved)) | {"out": None, "overwrite": False}
        for group, identity in _IDENTITIES.items():
            if group in self._named and files[group].get(identity) != values[group][identity]:
                values[group] = files[group]
        return values


def _given_path(overrides: Sequence[Override], key: str) -> str | None:
    given = [o.value() for o in overrides if o.key_or_group == key and not o.is_sweep_override()]
    if not given or given[-1] is None:
        return None
    return OmegaConf.create({key: str(given[-1])})[key]  # undoes the escapes


def _names_a_recipe(overrides: Sequence[Override]) -> bool:
    given = [o.value() for o in overrides if o.get_key_element() == "recipe"]
    return bool(given) and given[-1] != "auto"


def _automatic_recipe(config: DictConfig) -> list[str]:
    """The override that settles `recipe=auto`."""
    if config.hydra.runtime.choices.get("recipe") != "auto":
        return []
    for_scene = NERF_RECIPE if config.model.kind is ModelKind.nerf else SCENE_RECIPE
    return [f"recipe={DEMO_RECIPE if config.data.path is None else for_scene}"]


def _apply_per_strategy(values: Plain) -> None:
    """A recipe's `per_strategy` holds, by class name, the keys that not all strategies have."""
    by_class = values.pop("per_strategy", {})
    for ancestor in variant_class("strategy", values).__mro__:
        values["strategy"] = by_class.get(ancestor.__name__, {}) | values["strategy"]
