"""When two configs are the same experiment."""

import copy
from contextlib import suppress
from pathlib import Path

from splatlab.config.convert import (
    VARIANTS,
    Plain,
    flattened,
    from_plain,
    target_of,
    to_plain,
    value_at,
    variant_class,
)
from splatlab.config.loader import CHDIR_CALLBACK
from splatlab.config.schema import RunConfig
from splatlab.data.tiling import ExactTiling, PerTileTiling
from splatlab.errors import SplatlabError
from splatlab.settings import INCIDENTAL, marked


def experiment(config: Plain) -> Plain:
    """A plain config without the settings that only say where and how often it is written."""
    kept = copy.deepcopy(config)
    for key in marked(RunConfig, INCIDENTAL):
        node, name = _holder(kept, key)
        node.pop(name, None)
    if kept.get("callbacks", {}).get("chdir") == {"_target_": CHDIR_CALLBACK}:
        del kept["callbacks"]["chdir"]
    if path := config["data"]["path"]:
        kept["data"]["path"] = str(Path(path).expanduser().absolute())
    return kept


def written_like(config: RunConfig, settings: Plain) -> RunConfig:
    """The experiment `settings`, written where and as often as `config` says."""
    whole, own = copy.deepcopy(settings), to_plain(config)
    for key in marked(RunConfig, INCIDENTAL):
        node, name = _holder(whole, key)
        node[name] = value_at(own, key)
    return from_plain(whole)


def without_idle_settings(config: Plain) -> Plain:
    """Also without those that change nothing, such as the variants of a feature that is off."""
    tiling, model, kernels = config["tiling"], config["model"], config["kernels"]
    if config["data"]["grid"] == 1 and tiling["_target_"] == target_of(PerTileTiling):
        tiling = {"_target_": target_of(ExactTiling)}
    if not model.get("bilagrid"):
        model, kernels = _without(model, "grids"), _without(kernels, "bilagrid")
    if not model.get("pose_opt"):
        model, kernels = _without(model, "poses"), _without(kernels, "pose_update")
        if kernels["step"] == "stock":  # or kernels.pose would be what chooses the step
            kernels = _without(kernels, "pose")
    return config | {"tiling": tiling, "model": model, "kernels": kernels}


def departures(config: Plain) -> Plain:
    """By dotted key, what differs from the defaults. Keys that a release adds leave it as it is."""
    defaults = to_plain(RunConfig())
    for group in VARIANTS:
        defaults[group] = {}
        with suppress(SplatlabError, TypeError):  # not importable, or a field has no default
            defaults[group] = _without(to_plain(variant_class(group, config)()), "_target_")
    usual = dict(flattened(defaults))
    usual["model.packed"] = config["model"].get("packed") or None  # true and None train alike
    return {key: value for key, value in flattened(config) if usual.get(key, ...) != value}


def _holder(config: Plain, key: str) -> tuple[Plain, str]:
    """The node that a dotted key is in, and its name there."""
    *parents, name = key.split(".")
    for parent in parents:
        config = config.get(parent, {})
    return config, name


def _without(values: Plain, *keys: str) -> Plain:
    return {key: value for key, value in values.items() if key not in keys}
