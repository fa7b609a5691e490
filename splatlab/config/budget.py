"""`equal=`: the terms on which `tiling=per_tile` is compared with a run on whole photos."""

from omegaconf import DictConfig, OmegaConf

from splatlab.config.schema import Equal, RunConfig
from splatlab.errors import require
from splatlab.settings import STEPS, marked


def settle_equal(config: DictConfig, checked: RunConfig) -> None:
    """Replace `equal` by the settings that it stands for, so that a saved config is plain."""
    equal, grid, config.equal = checked.equal, checked.data.grid, None
    require(not checked.resume, "equal= sets a run's length, and cannot go with resume=.")
    if "scale_rates" in config.tiling:
        config.tiling.scale_rates = equal is Equal.pixels
    if equal is Equal.steps:
        return
    require(isinstance(grid, int), "equal=pixels needs a number as data.grid, not auto.")
    views = checked.tiling.views_per_photo(int(grid))
    if views == 1:
        return
    # Schedules stretch by max_steps / nominal_steps, so pinned ones now stretch by `views`.
    config.trainer.nominal_steps = config.trainer.nominal_steps or config.trainer.max_steps or None
    for key in (*marked(RunConfig, STEPS), "model.grids.warmup_steps"):
        if steps := OmegaConf.select(config, key):
            OmegaConf.update(config, key, steps * views)
