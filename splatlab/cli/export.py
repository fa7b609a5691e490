"""`splatlab export`."""

import argparse
from contextlib import suppress
from dataclasses import fields

from splatlab.cli.commands import Commands, overrides_of, user_path
from splatlab.cli.signals import unwinding
from splatlab.cli.view import add_up, reads_splats
from splatlab.errors import require
from splatlab.export.options import AUTO, DEFAULT_FORMATS, EXPORTED, ExportOptions

_HELP = """formats:
  ply      splats.ply, in full precision: for editors and other trainers
  sog      splats.sog, the smallest: for the web
  spz      splats.spz, compressed: for sharing
  glb      splats.glb, glTF with KHR_gaussian_splatting: for 3D engines
  splat    splats.splat, without view-dependent colour: for simple web viewers
  html     splats.html, one page that shows the scene offline, in any browser
  colmap   sparse/0, the cameras, refined if the run refined them; this one needs the scene

examples:
  splatlab export runs/garden                                in runs/garden/export
  splatlab export runs/garden --format html --clean --crop auto
  splatlab export runs/garden --upright --scale IMG_01.jpg,IMG_09.jpg,2.5
  splatlab export point_cloud.ply --format sog,spz --out shared"""


def register(commands: Commands) -> None:
    summary = "write splats and cameras for other tools, or a page to send"
    parser = commands.add("export", summary, _export, _HELP)
    reads_splats(parser)
    add = parser.add_argument
    add("--format", type=_formats, metavar="A,B", help=f"to write ({','.join(DEFAULT_FORMATS)})")
    add("--out", type=user_path, metavar="DIR", help="the folder for the files (RUN/export)")
    add("--overwrite", action="store_true", help="replace files that exist")
    add("--upright", action="store_true", help="level the scene, with its subject at the origin")
    add_up(parser)
    add(
        "--scale",
        type=_scale,
        default=1.0,
        metavar="FACTOR|A,B,D",
        help="multiply all lengths, or put the cameras of photos A and B a distance D apart",
    )
    add(
        "--crop",
        type=_box,
        nargs="?",
        const=AUTO,
        metavar="auto|BOX",
        help="keep what the cameras look at, or X0,Y0,Z0,X1,Y1,Z1 in the exported coordinates",
    )
    add("--clean", action="store_true", help="remove floaters, and splats that are barely seen")
    add("--sh-degree", type=int, choices=range(4), help="lower the view-dependent colour's degree")
    add(
        "--psnr",
        action=argparse.BooleanOptionalAction,
        help="measure what each file costs (unless that would be slow, on a CPU)",
    )


def _formats(text: str) -> list[str]:
    formats = [name.strip().replace("gltf", "glb") for name in text.lower().split(",")]
    if unknown := [name for name in formats if name not in EXPORTED]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(EXPORTED)}")
    return formats


def _scale(text: str) -> float | str:
    *photos, number = text.split(",")
    with suppress(ValueError):
        if 1e-12 <= float(number) <= 1e12 and len(photos) != 1:
            return text if photos else float(number)
    raise argparse.ArgumentTypeError(
        f"{text} is not a factor above 0 such as 2.5, or two photos and a distance: a.jpg,b.jpg,2.5"
    )


def _box(text: str) -> tuple[float, ...] | str:
    if text.lower() == AUTO:
        return AUTO
    with suppress(ValueError):
        box = tuple(map(float, text.split(",")))
        if len(box) == 6 and all(low < high for low, high in zip(box[:3], box[3:], strict=True)):
            return box
    raise argparse.ArgumentTypeError(
        f"{text} is not auto, or the lower and the upper corner of a box: X0,Y0,Z0,X1,Y1,Z1"
    )


@unwinding()
def _export(arguments: argparse.Namespace) -> None:
    overrides, out = overrides_of(arguments, out="--out"), arguments.out
    require(
        out is None or out.suffix.lower()[1:] not in EXPORTED,
        f"--out names a folder, and {out} looks like a file. --format chooses the formats.",
    )
    uses_up = arguments.upright or arguments.crop == AUTO or "html" in (arguments.format or ())
    require(uses_up or arguments.up is None, "--up only says which way is up: add --upright.")
    from splatlab.export.command import export

    given = {field.name: getattr(arguments, field.name) for field in fields(ExportOptions)}
    export(arguments.path, arguments.format, out, overrides, ExportOptions(**given))
