"""Which setting beats which.

From weakest to strongest: the dataclasses' defaults, an automatic recipe or a saved run, the files
that Hydra composes (the groups', a named recipe, a sweep's), and the values on the command line.
"""

import inspect
from collections.abc import Collection, Sequence
from dataclasses import fields
from typing import cast

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import InterpolationResolutionError

from splatlab.config.convert import (
    VARIANTS,
    Plain,
    escaped,
    flattened,
    target_of,
    typed,
    variant_class,
)
from splatlab.config.schema import ModelKind, RunConfig
from splatlab.errors import require
from splatlab.settings import OPTION, all_settings, marked
from splatlab.splats.strategies.default import DefaultStrategy

DEMO_RECIPE = "demo"
SCENE_RECIPE = "fast"  # what `recipe=auto` means with a data.path
NERF_RECIPE = "ngp"  # and with model=nerf besides
_RECIPES_STRATEGY = "guided"  # which our recipes choose where they once left `default`


def layered(
    files: DictConfig, values: Sequence[Override], saved: Plain | None, names_strategy: bool
) -> tuple[DictConfig, list[str]]:
    """The typed config, and notes on what was chosen. `files` loses its `hydra` node to it."""
    with open_dict(files):
        hydra = files.pop("hydra")
    choices, written, notes = hydra.runtime.choices, _plain(files), []
    OmegaConf.set_struct(choices, False)
    candidates = written.pop("automatic", {})
    # The recipe and the classes decide which keys exist, and depend on the command line's values.
    asked = OmegaConf.create(written)
    _apply([value for value in values if not value.is_delete()], asked)
    classes = {
        group: {"_target_": target}
        for group in VARIANTS
        if (target := OmegaConf.select(asked, f"{group}._target_"))
    }

    own_keys: set[str] = set()  # of the user's files, which a named recipe is mixed up with
    if saved is not None:
        beneath = _without_replaced_groups(escaped(saved), _merged(written, classes))
    elif choices.get("recipe") == "auto":
        choices.recipe = recipe = _automatic_recipe(asked)
        beneath, own_keys = candidates[recipe], set(dict(flattened(written)))
        if choices.get("strategy"):  # as in a named recipe, it takes the place of the recipe's
            beneath.get("strategy", {}).pop("_target_", None)
        else:
            choices.strategy = choices.get(f"strategy@automatic.{recipe}.strategy")
    else:
        beneath = {"recipe": "none"}
        if not choices.get("recipe") and "recipe" not in written:
            notes.append("No recipe applies. A primary config gets one by including `config`.")

    if choices.get("strategy") == _RECIPES_STRATEGY and not names_strategy:
        chosen = variant_class("strategy", _merged(beneath, written))
        if keys := _keys_of(DefaultStrategy) - _keys_of(chosen) & set(asked.get("strategy", ())):
            choices.strategy = "default"
            classes["strategy"] = {"_target_": target_of(DefaultStrategy)}
            notes.append(f"Using strategy=default, since only it has strategy.{min(keys)}.")

    written = _merged(written, classes)
    strategy = variant_class("strategy", _merged(beneath, written))
    beneath, written = _with_per_strategy(beneath, strategy), _with_per_strategy(written, strategy)
    if saved is None:
        for key in _users_defaults(strategy):
            beneath["strategy"].pop(key, None)
            if key not in written["strategy"]:
                own_keys.add(f"strategy.{key}")
    config = typed(_merged(beneath, written))
    _apply(values, config)
    _reset_yielding(config, {value.key_or_group for value in values} | own_keys, saved or {})
    if choices.get("recipe"):
        config.recipe = choices.recipe
    with open_dict(config):
        config.hydra = hydra
    return config, notes


def _apply(values: Sequence[Override], config: DictConfig) -> None:
    for override in values:
        key = override.key_or_group
        if not override.is_delete():
            OmegaConf.update(config, key, override.value())
            continue
        parent, _, name = key.rpartition(".")
        node = OmegaConf.select(config, parent)
        is_there = isinstance(node, DictConfig) and name in node
        require(is_there, f"There is no setting {key} to remove.")
        with open_dict(node):
            del node[name]


def _reset_yielding(config: DictConfig, users_keys: Collection[str], saved: Plain) -> None:
    """Nothing yields to a null, or to a value that the saved run already had."""
    now, before = dict(flattened(_plain(config))), dict(flattened(saved))
    changed = {key for key in users_keys if now.get(key) not in (None, before.get(key))}
    for key, field in all_settings(RunConfig):
        parent, siblings = key.rpartition(".")[0], field.metadata.get("yields_to", ())
        if key not in users_keys and any(f"{parent}.{name}" in changed for name in siblings):
            OmegaConf.update(config, key, field.default)


def _automatic_recipe(asked: DictConfig) -> str:
    try:
        if OmegaConf.select(asked, "data.path") is None:
            return DEMO_RECIPE
    except InterpolationResolutionError:
        pass  # it refers to a default, or the check of the whole config will report it
    is_nerf = OmegaConf.select(asked, "model.kind") == ModelKind.nerf.name
    return NERF_RECIPE if is_nerf else SCENE_RECIPE


def _with_per_strategy(layer: Plain, strategy: type) -> Plain:
    """A recipe's `per_strategy` holds, by class name, the keys that not all strategies have."""
    layer = {"strategy": {}} | layer
    by_class = layer.pop("per_strategy", {})
    for ancestor in strategy.__mro__:
        layer["strategy"] = by_class.get(ancestor.__name__, {}) | layer["strategy"]
    return layer


def _users_defaults(strategy: type) -> list[str]:
    """The fields that a class outside splatlab declares, which an automatic recipe leaves alone."""
    own = [c for c in strategy.__mro__ if not c.__module__.startswith("splatlab.")]
    return [key for ancestor in own for key in inspect.get_annotations(ancestor)]


def _without_replaced_groups(saved: Plain, written: Plain) -> Plain:
    """Another option of a group starts from its own defaults."""
    for key in (*marked(RunConfig, OPTION), *(f"{g}._target_" for g in VARIANTS)):
        group, name = key.split(".")
        if written.get(group, {}).get(name, saved[group][name]) != saved[group][name]:
            del saved[group]
    return saved


def _keys_of(strategy: type) -> set[str]:
    return {field.name for field in fields(strategy)}


def _merged(weak: Plain, strong: Plain) -> Plain:
    """As `OmegaConf.merge`, which takes a hundred times as long."""
    both = {k for k in weak if isinstance(weak[k], dict) and isinstance(strong.get(k), dict)}
    return weak | strong | {key: _merged(weak[key], strong[key]) for key in both}


def _plain(config: DictConfig) -> Plain:
    return cast(Plain, OmegaConf.to_container(config, enum_to_str=True))
