"""The `splatlab` command. Each subcommand imports what it needs when it runs."""

import argparse
import logging
import os
import shlex
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from splatlab import __version__
from splatlab.errors import SplatlabError, Stopped, require
from splatlab.run.console import console_logging

log = logging.getLogger(__name__)

_TRAIN_HELP = """\
common overrides (--cfg prints every key):
  data.path=DIR            a COLMAP or transforms.json scene; without it, the built-in demo
  data.grid=N|auto         train in N×N tiles
  data.downscale=K         at 1/K of the cameras' size
  tiling=exact|per_tile    one update a photo, or one a tile
  strategy=default|mcmc    densification; strategy.max_gaussians=N caps it
  kernels=auto|fused|stock
  recipe=NAME              a bundle of settings; overrides beat it
  model.bilagrid=true      correct exposure
  model.pose_opt=true      refine the cameras
  trainer.max_steps=N
  logger=wandb|csv
  out=DIR                  the run's folder; by default under outputs/
  resume=PATH              go on from a run folder or a checkpoint
  repeat=DIR               a new run with that run's settings

examples:
  splatlab train data.path=garden data.grid=3 out=runs/garden
  splatlab train resume=runs/garden
  splatlab train -m data.grid=1,2,3 tiling=exact,per_tile
  splatlab train -m +sweeps=tiling out=runs/tiling    also bilagrid, pose, kernels, strategy
"""


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    # Spinning threads make CPU training many times slower once anything else wants a core.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    parser, commands = _parsers()
    if not argv or argv[0] not in commands:
        parser.parse_args(argv)  # prints the help, the version or an error, and exits
    try:
        with console_logging():
            if argv[0] == "bench":
                return _bench(argv[1:])
            arguments = commands[argv[0]].parse_intermixed_args(argv[1:])
            return arguments.run(arguments) or 0
    except SplatlabError as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        print(f"error: {error}", file=sys.stderr)
        return 1
    except Stopped as stop:
        with suppress(OSError):  # the terminal may be gone
            print(stop, file=sys.stderr)
        return 128 + stop.signal
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser("splatlab", description="Train 3D Gaussian splats in tiles.")
    parser.add_argument("--version", action="version", version=f"splatlab {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def reads_run(parser: argparse.ArgumentParser, examples: str) -> None:
        parser.add_argument("path", metavar="RUN", help="a run folder or a checkpoint")
        parser.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help=examples)

    train = command("train", "train a scene, or sweep over settings", _TRAIN_HELP)
    train.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
    train.add_argument("-m", "--multirun", action="store_true", help="one run per combination")
    train.add_argument(
        "-c", "--cfg", nargs="?", const="job", choices=["job"], help="print the config and exit"
    )
    train.add_argument("--config-dir", type=Path, metavar="DIR", help="also find groups here")
    train.set_defaults(run=_train)

    evaluate = command("eval", "score a run on its held-out photos")
    reads_run(evaluate, "such as data.path=DIR for a scene that has moved, or data.grid=3")
    evaluate.add_argument(
        "--json", type=Path, metavar="FILE", help="where to write the scores (RUN/eval.json)"
    )
    evaluate.add_argument(
        "--lpips", nargs="?", const="alex", choices=["alex", "vgg"], help="also LPIPS (alex)"
    )
    evaluate.add_argument(
        "--download", action="store_true", help="let torchvision fetch LPIPS's missing weights"
    )
    evaluate.set_defaults(run=_evaluate)

    export = command("export", "write a run's splats and cameras in the input's coordinates")
    reads_run(export, "such as data.path=DIR for a scene that has moved")
    formats = ["ply", "splat", "spz", "colmap"]
    export.add_argument("--format", nargs="+", choices=formats, default=formats, help="(all)")
    export.add_argument("--out", type=Path, metavar="DIR", help="(RUN/export)")
    export.set_defaults(run=_export)

    report = command("report", "compare runs in report.html, report.md and report.csv")
    report.add_argument("path", type=Path, metavar="DIR", help="a sweep's folder, or any with runs")
    report.add_argument(
        "--baseline", metavar="SETTINGS", help="such as 'data.grid=2 tiling=exact' (the first)"
    )
    report.add_argument("--wandb", action="store_true", help="also save a wandb workspace")
    report.set_defaults(run=_report)

    command("doctor", "say what is present and missing for GPU training").set_defaults(run=_doctor)
    calibrate = command("calibrate", "tune the bilateral grid's kernels for this GPU")
    calibrate.set_defaults(run=_calibrate)
    command("bench", "time kernels and training steps")
    return parser, dict(commands.choices)


def _train(arguments: argparse.Namespace) -> None:
    from splatlab.run import launch

    if arguments.cfg:
        print(launch.show(arguments.overrides, arguments.config_dir), end="")
    elif arguments.multirun:
        outcome = launch.multirun(arguments.overrides, arguments.config_dir)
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


def _report(arguments: argparse.Namespace) -> None:
    from splatlab.report import pages, table, workspace
    from splatlab.report.comparison import Report

    folder = arguments.path.expanduser()
    report = Report.of(folder, arguments.baseline)
    log.info("%s\n", table.terminal_text(report))
    log.info("The report is %s", pages.write_report(report, folder))
    if arguments.wandb:
        log.info("The workspace is %s", workspace.publish(report))


def _evaluate(arguments: argparse.Namespace) -> None:
    from splatlab.run.evaluate import evaluate, table

    options = (arguments.json, arguments.lpips, arguments.download)
    print(table(evaluate(arguments.path, arguments.overrides, *options)))


def _export(arguments: argparse.Namespace) -> None:
    from splatlab.run.export import export

    export(arguments.path, arguments.format, arguments.out, arguments.overrides)


def _doctor(_: argparse.Namespace) -> int:
    from splatlab import doctor

    return doctor.run()


def _calibrate(_: argparse.Namespace) -> int:
    from splatlab.bilagrid import calibrate

    return calibrate.run()


def _bench(argv: list[str]) -> int:
    from splatlab.bench import command

    return command.main(argv)
