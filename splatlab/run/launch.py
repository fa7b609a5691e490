"""`splatlab train`: one run, from its overrides."""

from collections.abc import Sequence
from pathlib import Path

from splatlab.config.convert import to_yaml
from splatlab.config.loader import compose
from splatlab.config.overrides import asks_for_several_runs, parse, with_literal_paths
from splatlab.config.schema import RunConfig
from splatlab.errors import require
from splatlab.run.start import keep_out_of_scene


def single(overrides: Sequence[str], config_dir: Path | None = None) -> None:
    config = _follower_without_the_run(overrides, config_dir)
    if config is None:
        config = compose(overrides, config_dir)
        if not config.out and not config.resume:
            keep_out_of_scene(config.data.path)
    from splatlab.run.train import train  # Lightning takes seconds to import: check first

    train(config)


def show(overrides: Sequence[str], config_dir: Path | None = None) -> str:
    for override in parse(with_literal_paths(overrides)):
        require(
            not asks_for_several_runs(override),
            f"--cfg prints the config of one run, and {override.input_line} asks for several.",
        )
    return to_yaml(compose(overrides, config_dir))


def _follower_without_the_run(
    overrides: Sequence[str], config_dir: Path | None
) -> RunConfig | None:
    """On a node that lacks the run to resume, a config that only joins the first rank."""
    pairs = [override.partition("=")[::2] for override in overrides]
    runs = [Path(value).expanduser() for key, value in pairs if key in ("resume", "repeat")]
    placing = [f"{key}={value}" for key, value in pairs if key.startswith("trainer.")]
    if not placing or all(run.exists() for run in runs):
        return None
    config = compose(placing, config_dir)
    if config.trainer.ranks == 1:
        return None
    from splatlab.distributed.cluster import find_place  # imports Lightning

    return config if find_place(config.trainer.devices, config.trainer.num_nodes).rank else None
