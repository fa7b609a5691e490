"""`splatlab export`."""

import argparse
from pathlib import Path

from splatlab.cli.commands import Commands, overrides_of, reads_run, user_path
from splatlab.cli.signals import unwinding
from splatlab.errors import require
from splatlab.export.files import EXPORTED

_HELP = """formats:
  ply      splats.ply, in full precision: for editors and other trainers
  spz      splats.spz, compressed: for sharing
  splat    splats.splat, without view-dependent colour: for simple web viewers
  colmap   sparse/0, the cameras, refined if the run refined them; this one needs the scene

examples:
  splatlab export runs/garden                                all, in runs/garden/export
  splatlab export runs/garden --format ply,spz --out shared"""


def register(commands: Commands) -> None:
    summary = "write a run's splats and cameras in the input's coordinates"
    parser = commands.add("export", summary, _export, _HELP)
    reads_run(parser)
    add = parser.add_argument
    add("--format", type=_formats, default=[*EXPORTED], metavar="A,B", help="which to write (all)")
    add("--out", type=user_path, metavar="DIR", help="the folder for the files (RUN/export)")
    add("--overwrite", action="store_true", help="replace files that exist in --out")


def _formats(text: str) -> list[str]:
    formats = text.lower().split(",")
    if unknown := [name for name in formats if name not in EXPORTED]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(EXPORTED)}")
    return formats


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
