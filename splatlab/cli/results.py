"""`splatlab eval`, `export` and `report`, which read finished runs."""

import argparse
import logging
from pathlib import Path

from splatlab.cli.commands import Commands, overrides_of, reads_run, user_path
from splatlab.cli.signals import unwinding
from splatlab.errors import require
from splatlab.export.files import EXPORTED

log = logging.getLogger(__name__)

_EVAL_HELP = """examples:
  splatlab eval runs/garden                                  PSNR and SSIM of each held-out photo
  splatlab eval runs/garden --lpips vgg --out scores.json
  splatlab eval runs/garden data.grid=3                      in tiles, for a smaller GPU"""

_EXPORT_HELP = """formats:
  ply      splats.ply, in full precision: for editors and other trainers
  spz      splats.spz, compressed: for sharing
  splat    splats.splat, without view-dependent colour: for simple web viewers
  colmap   sparse/0, the cameras, refined if the run refined them; this one needs the scene

examples:
  splatlab export runs/garden                                all, in runs/garden/export
  splatlab export runs/garden --format ply,spz --out shared"""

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

    summary = "write a run's splats and cameras in the input's coordinates"
    parser = commands.add("export", summary, _export, _EXPORT_HELP)
    reads_run(parser)
    add = parser.add_argument
    add("--format", type=_formats, default=[*EXPORTED], metavar="A,B", help="which to write (all)")
    add("--out", type=user_path, metavar="DIR", help="the folder for the files (RUN/export)")
    add("--overwrite", action="store_true", help="replace files that exist in --out")

    summary = "compare runs in report.html, report.md and report.csv"
    add = commands.add("report", summary, _report, _REPORT_HELP).add_argument
    add("path", type=user_path, metavar="DIR", help="a sweep's folder, or any with runs")
    add("--baseline", metavar="SETTINGS", help="the row to compare with (the first finished one)")
    add("--wandb", action="store_true", help="also save a wandb workspace; needs `wandb login`")


def _formats(text: str) -> list[str]:
    formats = text.lower().split(",")
    if unknown := [name for name in formats if name not in EXPORTED]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(EXPORTED)}")
    return formats


def _evaluate(arguments: argparse.Namespace) -> None:
    overrides = overrides_of(arguments, out="--out")
    require(arguments.lpips or not arguments.download, "--download is for --lpips.")
    from splatlab.run.evaluate import evaluate, table

    result = evaluate(arguments.path, overrides, arguments.out, arguments.lpips, arguments.download)
    log.info("%-8s of step %d", "model", result["steps"])
    print(table(result))


@unwinding()
def _export(arguments: argparse.Namespace) -> None:
    overrides = overrides_of(arguments, out="--out")
    if arguments.out is not None:
        _check_export_folder(arguments.out, arguments.format, arguments.overwrite)
    from splatlab.export.command import export

    export(arguments.path, arguments.format, arguments.out, overrides)


def _check_export_folder(out: Path, formats: list[str], overwrite: bool) -> None:
    """Unlike the run's own folder, it may hold another run's splats or another scene's cameras."""
    require(
        out.suffix.lower()[1:] not in EXPORTED,
        f"--out names a folder, and {out} looks like a file. --format chooses the formats.",
    )
    taken = [str(path) for name in formats if (path := out / EXPORTED[name]).exists()]
    require(
        overwrite or not taken,
        f"This would replace {', '.join(taken)}. Choose another --out, or add --overwrite.",
    )


def _report(arguments: argparse.Namespace) -> None:
    from splatlab.report import pages, table, workspace
    from splatlab.report.comparison import Report

    report = Report.of(arguments.path, arguments.baseline)
    log.info("%s\n", table.terminal_text(report))
    log.info("The report is %s", pages.write_report(report, arguments.path))
    if arguments.wandb:
        log.info("The workspace is %s", workspace.publish(report))
