"""`splatlab train`."""

import argparse
import gc
import importlib
import logging
import sys
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from splatlab import __version__
from splatlab.cli.commands import Commands, user_path
from splatlab.cli.results import summarise
from splatlab.errors import require

if TYPE_CHECKING:
    from splatlab.config.loader import Composer

log = logging.getLogger(__name__)

_TRAIN_HELP = """\
common overrides (--cfg prints every key):
  data.path=DIR            a COLMAP or transforms.json scene; without it, the built-in demo
  recipe=NAME              preview, fast (the default), quality, or reference for gsplat's settings
  data.grid=N|auto         train in N×N tiles
  data.downscale=K         at 1/K of the cameras' size
  tiling=exact|per_tile    one update a photo, or one a tile
  strategy=NAME            the densification: guided, mcmc or default
  strategy.max_gaussians=N the most splats
  kernels=auto|fused|stock splatlab's CUDA kernels, or only gsplat's and torch's
  model=nerf               a NeRF in place of splats
  model.bilagrid=true      correct each photo's colours with a bilateral grid
  model.pose_opt=true      refine the cameras
  trainer.max_steps=N      the run's length
  trainer.devices=N        share each photo's tiles among N GPUs; also trainer.num_nodes
  viewer=true              follow the run in a browser
  logger=NAME              csv, tensorboard, or wandb, which is offline until you `wandb login`
  out=DIR                  the run's folder; by default under outputs/
  overwrite=true           replace the run that is in it
  resume=PATH              continue from a run folder or a checkpoint
  repeat=DIR               a new run with that run's settings

examples:
  splatlab train                                      the demo; needs no GPU or data
  splatlab train data.path=garden data.grid=3 out=runs/garden
  splatlab train resume=runs/garden
  splatlab train data.path=garden data.grid=4 trainer.devices=2
  splatlab train -m data.grid=1,2,3 tiling=exact,per_tile
  splatlab train -m +sweeps=tiling out=runs/tiling    also bilagrid, pose, kernels, strategy,
                                                      models, rays, suite and optuna
"""
_CONFIG_PARTS = ("job", "hydra", "all")
_INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def register(commands: Commands) -> None:
    train = commands.add("train", "train a scene, or sweep over settings", _train, _TRAIN_HELP)
    train.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
    add = train.add_argument
    add("-m", "--multirun", action="store_true", help="one run per combination")
    add("-r", "--run", action="store_true", dest="_", help="one run, which is the default")
    add("-c", "--cfg", nargs="?", const="", metavar="job|hydra|all", help="print the config")
    add("--resolve", action="store_true", help="with --cfg: resolve interpolations")
    add("-p", "--package", metavar="KEY", help="with --cfg: print only this part")
    add("-i", "--info", nargs="?", const="all", choices=_INFO_TOPICS, help="how Hydra composes")
    add("-cd", "--config-dir", metavar="DIR", help="also find configs here, after splatlab's")
    add("-cp", "--config-path", metavar="DIR", help="also find configs here, before splatlab's")
    add("-cn", "--config-name", default="config", metavar="NAME", help="the primary config")
    add("-sc", "--shell-completion", action="store_true", help="with install=bash, fish or zsh")
    add("--version", action="version", version=f"splatlab {__version__}", help=argparse.SUPPRESS)
    add("--hydra-help", action="help", help=argparse.SUPPRESS)


def _train(arguments: argparse.Namespace) -> None:
    started = time.monotonic()  # before the imports, which `total_seconds` includes
    _import_quickly("splatlab.config.loader")
    from splatlab.config.loader import composing
    from splatlab.config.overrides import with_text_quoted
    from splatlab.sweep import hydra_app

    lines, part = arguments.overrides, arguments.cfg
    if part and part not in _CONFIG_PARTS:  # an override after a bare --cfg
        lines, part = [part, *lines], ""
    is_orphan = part is None and (arguments.resolve or arguments.package)
    require(not is_orphan, "--resolve and --package go with --cfg.")
    with composing(arguments.config_dir, arguments.config_name, arguments.config_path) as composer:
        if arguments.shell_completion:
            hydra_app.complete(composer, lines)
        elif arguments.info:
            hydra_app.show_info(composer, with_text_quoted(lines), arguments.info)
        elif part is not None:
            resolve = arguments.resolve or not part
            lines = with_text_quoted(lines, arguments.multirun)
            hydra_app.show_config(composer, lines, part or "job", arguments.package, resolve)
        elif arguments.multirun:
            _sweep(composer, lines)
        else:
            _run(composer, lines, started)


def _run(composer: "Composer", lines: list[str], started: float) -> None:
    from hydra.types import RunMode

    from splatlab.config.checks import single_run
    from splatlab.config.overrides import with_text_quoted
    from splatlab.run.head_start import meanwhile, start_cuda
    from splatlab.run.start import keep_out_of_scene
    from splatlab.sweep.hydra_app import HydraApp

    composed = composer.load(with_text_quoted(_for_this_node(lines)))
    if composed.hydra.mode is RunMode.MULTIRUN:
        return _sweep(composer, lines)
    config = single_run(composed)
    if not config.out and not config.resume:
        keep_out_of_scene(config.data.path)
    # Hydra sets the job's variables only later, and CUDA reads some once, as it starts.
    with meanwhile(None if composed.hydra.job.env_set else partial(start_cuda, config)):
        _import_quickly("splatlab.run.train")  # Lightning takes seconds to import: check first
    from splatlab.run.train import train

    return HydraApp(composer, composed).run(lambda _: train(config, started=started))


def _import_quickly(module: str) -> None:
    """The garbage collector would take a quarter of the time, and visit these objects again."""
    if module not in sys.modules:
        gc.disable()
        try:
            importlib.import_module(module)
        finally:
            gc.freeze()
            gc.enable()


def _for_this_node(lines: list[str]) -> list[str]:
    """A node that lacks the run to resume needs only the overrides that join it to the first."""
    from splatlab.config.loader import compose

    pairs = [line.partition("=")[::2] for line in lines]
    runs = [user_path(value) for key, value in pairs if key in ("resume", "repeat")]
    placing = [f"{key}={value}" for key, value in pairs if key.startswith("trainer.")]
    if not placing or all(run.exists() for run in runs):
        return lines
    options = compose(placing).trainer
    if options.ranks == 1:
        return lines
    from splatlab.distributed.cluster import find_rank  # imports Lightning

    return placing if find_rank(options.devices, options.num_nodes).rank else lines


def _sweep(composer: "Composer", lines: list[str]) -> None:
    from splatlab.sweep.multirun import multirun

    outcome = multirun(composer, lines)
    try:
        _summarise(outcome.folder, lines)
    finally:
        require(outcome.failure is None, str(outcome.failure))


def _summarise(sweep: Path, lines: list[str]) -> None:
    from splatlab.report.wandb_summary import log_summary

    # The suite is judged by its pictures too.
    log_summary(summarise(sweep, with_page="+sweeps=suite" in lines), sweep)
