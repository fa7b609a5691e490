"""From a composed config to a `RunConfig` that can be trained."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from splatlab.config.convert import RUN_FOLDER, escaped, explained, flattened, from_hydra, to_plain
from splatlab.config.overrides import parse, task_overrides
from splatlab.config.saved import check_compatible
from splatlab.config.schema import Equal, ModelKind, RunConfig
from splatlab.errors import require
from splatlab.settings import NERF, SPLATS, STEPS, marked

log = logging.getLogger(__name__)


def single_run(config: DictConfig, remedy: str = "add -m") -> RunConfig:
    """`checked`, for a config with its `hydra` node that must not be a sweep's."""
    overrides, hydra = parse(task_overrides(config.hydra)), config.hydra
    for override in overrides:
        is_sweep = override.key_or_group == "sweeps" or override.is_sweep_override()
        require(not is_sweep, f"{override.input_line} asks for several runs: {remedy}.")
    with resolving(config):
        has_hydras_files = hydra.output_subdir is not None or "handlers" in hydra.job_logging
        if hydra.run.dir != "." or (config.out and has_hydras_files):  # another name for `out`
            out = config.out or hydra.run.dir
            config.out, hydra.run.dir = escaped(out), escaped(str(Path(out).expanduser()))
        run = checked(config)
    warn_of_idle_settings([(task_overrides(hydra), run)])
    return run


def checked(config: DictConfig) -> RunConfig:
    """With interpolations resolved and values in range. What that settles changes `config` too."""
    run = from_hydra(config)
    for key, value in flattened(to_plain(run)):
        require(
            RUN_FOLDER not in str(value) or key.startswith("callbacks."),
            f"{key} cannot use ${{hydra:runtime.output_dir}}. That is the run's folder, which "
            "`out` names and only callbacks are told.",
        )
    config.model.packed = run.model.packed
    if run.resume:
        check_compatible(run)
    if run.equal is None:
        return run
    _settle_equal(config, run)
    return from_hydra(config)


@contextmanager
def resolving(config: DictConfig) -> Iterator[None]:
    """Within this, `${hydra:...}` refers to `config`."""
    current = HydraConfig.instance()
    before = current.cfg
    current.set_config(config)
    OmegaConf.set_readonly(config.hydra, False)
    try:
        with explained():
            yield
    finally:
        current.cfg = before


def warn_of_idle_settings(runs: Sequence[tuple[Sequence[str], RunConfig]]) -> None:
    """Of runs, each with its overrides. Such settings are no error, since a sweep may mix both
    models and both steps.
    """
    if {run.model.kind for _, run in runs} == {ModelKind.splat}:
        _warn_of_unused(runs[0][0], ModelKind.splat, [*marked(RunConfig, NERF), "loading"])
        if any("model.packed=true" in lines and not run.model.packed for lines, run in runs):
            log.warning(
                "model.packed=true has no effect on the fused step, which a GPU takes by default. "
                "For gsplat's packed rasterization, add kernels=stock."
            )
    elif {run.model.kind for _, run in runs} == {ModelKind.nerf}:
        _warn_of_unused(runs[0][0], ModelKind.nerf, [*marked(RunConfig, SPLATS), "fusion"])


def _warn_of_unused(lines: Sequence[str], kind: ModelKind, unused: Sequence[str]) -> None:
    prefixes = tuple(f"{key}." for key in unused)
    if keys := [o.key_or_group for o in parse(lines) if f"{o.key_or_group}.".startswith(prefixes)]:
        log.warning("model=%s does not use %s.", kind.name, ", ".join(keys))


def _settle_equal(config: DictConfig, run: RunConfig) -> None:
    """Replace `equal` by the settings that it stands for, so that a saved config is plain."""
    equal, grid, config.equal = run.equal, run.data.grid, None
    require(not run.resume, "equal= sets a run's length, and cannot go with resume=.")
    if "scale_rates" in config.tiling:
        config.tiling.scale_rates = equal is Equal.pixels
    if equal is Equal.steps:
        return
    require(isinstance(grid, int), "equal=pixels needs a number as data.grid, not auto.")
    views = run.tiling.views_per_photo(int(grid))
    if views == 1:
        return
    # Schedules stretch by max_steps / nominal_steps, so pinned ones now stretch by `views`.
    config.trainer.nominal_steps = config.trainer.nominal_steps or config.trainer.max_steps or None
    keys = marked(RunConfig, STEPS) + [f"strategy.{key}" for key in marked(run.strategy, STEPS)]
    for key, steps in {key: OmegaConf.select(config, key) for key in keys}.items():
        OmegaConf.update(config, key, steps * views)
