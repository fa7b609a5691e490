"""`splatlab eval` and `report`, which read finished runs."""

import argparse
import logging

from splatlab.cli.commands import Commands, overrides_of, reads_run, user_path
from splatlab.errors import require

log = logging.getLogger(__name__)

_EVAL_HELP = """examples:
  splatlab eval runs/garden                                  PSNR and SSIM of each held-out photo
  splatlab eval runs/garden --lpips vgg --out scores.json
  splatlab eval runs/garden data.grid=3                      in tiles, for a smaller GPU"""

_REPORT_HELP = """The files go into DIR. Runs that differ only in their seed are one row.

examples:
  splatlab report runs/tiling
  splatlab report runs/tiling --baseline 'data.grid=2 tiling=exact'
  splatlab report runs                                       every run under that folder"""


def register(commands: Commands) -> None:
    parser = commands.add("eval", "score a run on its held-out photos", _evaluate, _EVAL_HELP)
    reads_run(parser)
    add = parser.add_argument
    add("--out", type=user_path, metavar="FILE", help="for the scores, as JSON (RUN/eval.json)")
    add("--lpips", choices=["alex", "vgg"], help="also LPIPS, with this backbone")
    add("--download", action="store_true", help="let torchvision fetch LPIPS's missing weights")

    summary = "compare runs in report.html, report.md and report.csv"
    add = commands.add("report", summary, _report, _REPORT_HELP).add_argument
    add("path", type=user_path, metavar="DIR", help="a sweep's folder, or any with runs")
    add("--baseline", metavar="SETTINGS", help="the row to compare with (the first finished one)")
    add("--wandb", action="store_true", help="also save a wandb workspace; needs `wandb login`")


def _evaluate(arguments: argparse.Namespace) -> None:
    overrides = overrides_of(arguments, out="--out")
    require(arguments.lpips or not arguments.download, "--download is for --lpips.")
    from splatlab.run.evaluate import evaluate, table

    result = evaluate(arguments.path, overrides, arguments.out, arguments.lpips, arguments.download)
    log.info("%-8s of step %d", "model", result["steps"])
    print(table(result))


def _report(arguments: argparse.Namespace) -> None:
    from splatlab.report import pages, table, workspace
    from splatlab.report.comparison import Report

    report = Report.of(arguments.path, arguments.baseline)
    log.info("%s\n", table.terminal_text(report))
    log.info("The report is %s", pages.write_report(report, arguments.path))
    if arguments.wandb:
        log.info("The workspace is %s", workspace.publish(report))
