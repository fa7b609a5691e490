"""`splatlab eval`, `export` and `report`, which read finished runs."""

import argparse
import logging
from pathlib import Path

from splatlab.cli.commands import Commands, reads_run

log = logging.getLogger(__name__)


def register(commands: Commands) -> None:
    evaluate = commands.add("eval", "score a run on its held-out photos", _evaluate)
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

    export = commands.add(
        "export", "write a run's splats and cameras in the input's coordinates", _export
    )
    reads_run(export, "such as data.path=DIR for a scene that has moved")
    formats = ["ply", "splat", "spz", "colmap"]
    export.add_argument("--format", nargs="+", choices=formats, default=formats, help="(all)")
    export.add_argument("--out", type=Path, metavar="DIR", help="(RUN/export)")

    report = commands.add(
        "report", "compare runs in report.html, report.md and report.csv", _report
    )
    report.add_argument("path", type=Path, metavar="DIR", help="a sweep's folder, or any with runs")
    report.add_argument(
        "--baseline", metavar="SETTINGS", help="such as 'data.grid=2 tiling=exact' (the first)"
    )
    report.add_argument("--wandb", action="store_true", help="also save a wandb workspace")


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
