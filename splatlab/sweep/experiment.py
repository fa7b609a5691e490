"""When two configs are the same experiment."""

from pathlib import Path
from typing import Any

Plain = dict[str, Any]

_EXACT = {"_target_": "splatlab.data.tiling.ExactTiling"}
_PER_TILE = "splatlab.data.tiling.PerTileTiling"
_VIEWER_KEYS = ("viewer", "viewer_host", "viewer_port")


def experiment(config: Plain) -> Plain:
    """A plain config without the settings that only say where and how often it is written."""
    kept = _without(config, "out", "overwrite", "repeat", "logger", *_VIEWER_KEYS)
    kept["trainer"] = _without(config["trainer"], "checkpoint_every", "checkpoint_minutes")
    if path := config["data"]["path"]:
        kept["data"] = config["data"] | {"path": str(Path(path).expanduser().absolute())}
    return kept


def without_idle_settings(config: Plain) -> Plain:
    """Also without those that change nothing, such as the variants of a feature that is off."""
    tiling, model, kernels = config["tiling"], config["model"], config["kernels"]
    if config["data"]["grid"] == 1 and tiling["_target_"] == _PER_TILE:
        tiling = _EXACT
    if not model.get("bilagrid"):
        model, kernels = _without(model, "grids"), _without(kernels, "bilagrid")
    if not model.get("pose_opt"):
        model, kernels = _without(model, "poses"), _without(kernels, "pose_update")
        if kernels["step"] == "stock":  # or kernels.pose would be what chooses the step
            kernels = _without(kernels, "pose")
    return config | {"tiling": tiling, "model": model, "kernels": kernels}


def _without(values: Plain, *keys: str) -> Plain:
    return {key: value for key, value in values.items() if key not in keys}
