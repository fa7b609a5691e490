"""`splatlab eval` and `report`, which read finished runs."""

import argparse
import logging
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from splatlab.cli.commands import Commands, overrides_of, reads_run, user_path
from splatlab.errors import require

if TYPE_CHECKING:
    from splatlab.report.comparison import Report

log = logging.getLogger(__name__)

_EVAL_HELP = """examples:
  splatlab eval runs/garden                                  PSNR and SSIM of each held-out photo
  splatlab eval runs/garden --lpips vgg --out scores.json
  splatlab eval runs/garden data.grid=3                      in tiles, for a smaller GPU
  splatlab eval runs/suite --protocol 3dgs --lpips vgg       every run of a sweep, for its report
  splatlab eval point_cloud.ply data.path=garden             any trainer's splats"""

_REPORT_HELP = """The files go into DIR. Runs that differ only in their seed are one row.

examples:
  splatlab report runs/tiling
  splatlab report runs/tiling --baseline 'data.grid=2 tiling=exact'
  splatlab report runs                                       every run under that folder"""


def register(commands: Commands) -> None:
    summary = "score a run, a sweep or a splat file on held-out photos"
    parser = commands.add("eval", summary, _evaluate, _EVAL_HELP)
    reads_run(parser, "PATH", "a run folder, a checkpoint, a folder of runs or a splat file")
    add = parser.add_argument
    add("--out", type=user_path, metavar="FILE", help="for the scores, as JSON (RUN/eval.json)")
    add(
        "--protocol",
        choices=["splatlab", "3dgs", "nerfbaselines"],
        help="whose conventions the scores follow (the run's trainer.protocol)",
    )
    add("--lpips", choices=["alex", "vgg"], help="also LPIPS, with this backbone")
    add("--download", action="store_true", help="fetch LPIPS's weights if they are missing")
    add("--fit-poses", action="store_true", help="also score with each pose fitted to its photo")
    add("--name", help="of a splat file's row in a report (the file's name)")

    summary = "compare runs in report.html, report.md, report.csv and report.tex"
    add = commands.add("report", summary, _report, _REPORT_HELP).add_argument
    add("path", type=user_path, metavar="DIR", help="a sweep's folder, or any with runs")
    add("--out", type=user_path, metavar="FOLDER", help="for the report's files (DIR)")
    add("--baseline", metavar="SETTINGS", help="the row to compare with (the first finished one)")
    add("--wandb", action="store_true", help="also save a wandb workspace; needs `wandb login`")


def _evaluate(arguments: argparse.Namespace) -> None:
    overrides = overrides_of(arguments, out="--out")
    if arguments.protocol:
        overrides = [*overrides, f"trainer.protocol={arguments.protocol}"]
    require(arguments.lpips or not arguments.download, "--download is for --lpips.")
    from splatlab.run.evaluate import evaluate, evaluate_each, runs_under, table

    path, out, name = arguments.path, arguments.out, arguments.name
    options = {
        "lpips_net": arguments.lpips,
        "download": arguments.download,
        "fit_poses": arguments.fit_poses,
    }
    if runs := runs_under(path):
        require(not out and not name, f"--out and --name are for one model, and {path} has runs.")
        faults = evaluate_each(runs, overrides, **options)
        summarise(path)
        require(not faults, f"{len(faults)} of {len(runs)} runs keep the scores that they had.")
        return
    result = evaluate(path, overrides, out, name=name, **options)
    if result["steps"] is not None:
        log.info("%-8s of step %d", "model", result["steps"])
    log.info("%-8s %s", "protocol", result["protocol"])
    if result.get("fps"):
        log.info("%-8s %.4g frames a second on %s", "speed", result["fps"], result["device"])
    print(table(result))


def summarise(folder: Path, with_page: bool = False) -> "Report":
    """Print the tables of the runs in `folder`."""
    from splatlab.report.comparison import Report
    from splatlab.report.table import terminal_text

    report = Report.of(folder)
    log.info("\n%s\n", terminal_text(report))
    if with_page:
        from splatlab.report.pages import write_report

        log.info("The report is %s", write_report(report, folder))
    else:
        log.info("For plots: splatlab report %s", shlex.quote(str(folder)))
    return report


def _report(arguments: argparse.Namespace) -> None:
    from splatlab.report import pages, table, workspace
    from splatlab.report.comparison import Report

    report = Report.of(arguments.path, arguments.baseline)
    log.info("%s\n", table.terminal_text(report))
    log.info("The report is %s", pages.write_report(report, arguments.out or arguments.path))
    if arguments.wandb:
        log.info("The workspace is %s", workspace.publish(report))
