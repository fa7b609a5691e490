"""Settings that belong to the other model. They are no error, since a sweep may train both."""

import logging
from collections.abc import Sequence

from splatlab.config.schema import ModelKind, RunConfig
from splatlab.settings import NERF, SPLATS, marked

log = logging.getLogger(__name__)

_OWN_KEYS = {
    ModelKind.splat: (
        *marked(RunConfig, SPLATS),
        "fusion",
        *("model.packed", "model.antialiased", "model.sh_degree", "model.sh_degree_every"),
        *("model.ssim_weight", "model.lr", "model.half_sh_moments", "model.visible_only"),
        *("model.grids.update", "kernels.step", "kernels.loss", "kernels.binning"),
        *("kernels.raster", "kernels.pose", "kernels.pose_update"),
    ),
    ModelKind.nerf: (*marked(RunConfig, NERF), "loading", "kernels.hash_grid"),
}


def warn_of_idle_settings(named: Sequence[str], kind: ModelKind) -> None:
    others = tuple(
        f"{key}." for model, keys in _OWN_KEYS.items() if model is not kind for key in keys
    )
    if idle := [key for key in named if f"{key}.".startswith(others)]:
        log.warning("model=%s does not use %s.", kind.name, ", ".join(idle))
