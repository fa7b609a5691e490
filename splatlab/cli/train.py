"""`splatlab train`."""

import argparse
import logging
import shlex
from pathlib import Path

from splatlab.cli.commands import Commands
from splatlab.errors import require

log = logging.getLogger(__name__)

_TRAIN_HELP = """\
common overrides (--cfg prints every key):
  data.path=DIR            a COLMAP or transforms.json scene; without it, the built-in demo
  data.grid=N|auto         train in N×N tiles
  data.downscale=K         at 1/K of the cameras' size
  tiling=exact|per_tile    one update a photo, or one a tile
  strategy=default|mcmc    densification; strategy.max_gaussians=N caps it
  kernels=auto|fused|stock splatlab's CUDA kernels, or only gsplat's and torch's
  recipe=fast|reference    a bundle of settings, which overrides beat; also demo, for a CPU
  model=nerf               a NeRF in place of splats
  model.bilagrid=true      correct exposure
  model.pose_opt=true      refine the cameras
  trainer.max_steps=N      the run's length
  trainer.devices=N        share each photo's tiles among N GPUs; also trainer.num_nodes
  viewer=true              follow the run in a browser
  logger=wandb|csv         wandb is offline until you `wandb login`
  out=DIR                  the run's folder; by default under outputs/
  overwrite=true           replace the run that is in it
  resume=PATH              go on from a run folder or a checkpoint
  repeat=DIR               a new run with that run's settings

examples:
  splatlab train                                      the demo; needs no GPU or data
  splatlab train data.path=garden data.grid=3 out=runs/garden
  splatlab train resume=runs/garden
  splatlab train data.path=garden data.grid=4 trainer.devices=2
  splatlab train -m data.grid=1,2,3 tiling=exact,per_tile
  splatlab train -m +sweeps=tiling out=runs/tiling    also bilagrid, pose, kernels, strategy,
                                                      models, rays and optuna
"""


def register(commands: Commands) -> None:
    train = commands.add("train", "train a scene, or sweep over settings", _train, _TRAIN_HELP)
    train.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
    train.add_argument("-m", "--multirun", action="store_true", help="one run per combination")
    train.add_argument("-c", "--cfg", action="store_true", help="print the config and exit")
    train.add_argument("--config-dir", type=Path, metavar="DIR", help="also find groups here")


def _train(arguments: argparse.Namespace) -> None:
    from splatlab.run import launch

    if arguments.cfg:
        overrides = [word for word in arguments.overrides if word != "job"]  # Hydra's `--cfg job`
        print(launch.show(overrides, arguments.config_dir), end="")
    elif arguments.multirun:
        from splatlab.sweep.multirun import multirun

        outcome = multirun(arguments.overrides, arguments.config_dir)
        try:
            _summarise(outcome.folder)
        finally:
            require(outcome.failure is None, str(outcome.failure))
    else:
        launch.single(arguments.overrides, arguments.config_dir)


def _summarise(sweep: Path) -> None:
    from splatlab.report.comparison import Report
    from splatlab.report.table import terminal_text
    from splatlab.report.wandb_summary import log_summary

    report = Report.of(sweep)
    log_summary(report, sweep)
    log.info(
        "\n%s\n\nFor plots: splatlab report %s", terminal_text(report), shlex.quote(str(sweep))
    )
