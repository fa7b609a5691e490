"""`splatlab view`."""

import argparse
import math
from contextlib import suppress

from splatlab.cli.commands import Commands, overrides_of, reads_run

_EXAMPLES = """examples:
  splatlab view runs/garden                       the splats, cameras and photos of a run
  splatlab view runs/garden data.path=scenes/new  its scene has moved
  splatlab view point_cloud.ply --up=-y           any trainer's splats
  splatlab train viewer=true                      follow a run as it trains

On another machine, forward the port: ssh -L 8080:127.0.0.1:8080 MACHINE"""


def register(commands: Commands) -> None:
    view = commands.add("view", "show splats and cameras in a browser", _view, _EXAMPLES)
    reads_splats(view)
    add_up(view)
    view.add_argument("--host", default="127.0.0.1", help="where to listen (this machine alone)")
    view.add_argument(
        "--port", type=int, help="to listen on (8080, or a free one if that is taken)"
    )
    view.add_argument(
        "--max-splats",
        type=int,
        default=2_000_000,
        metavar="N",
        help="the most that the browser draws itself (%(default)s)",
    )


def reads_splats(parser: argparse.ArgumentParser) -> None:
    kinds = "a run folder, a checkpoint, or a .ply, .spz, .sog, .splat or .glb file"
    reads_run(parser, "RUN_OR_FILE", kinds)


def add_up(parser: argparse.ArgumentParser) -> None:
    help_text = "the input's up, as --up=z, --up=-y or --up=0,-1,-0.5 (estimated)"
    parser.add_argument("--up", type=_direction, metavar="AXIS", help=help_text)


def _direction(text: str) -> tuple[float, ...]:
    axis = text.lower().removeprefix("+").removeprefix("-")
    if axis in ("x", "y", "z"):
        return tuple((-1.0 if text[0] == "-" else 1.0) * (name == axis) for name in "xyz")
    with suppress(ValueError):
        x, y, z = map(float, text.split(","))
        if 0 < (length := math.hypot(x, y, z)) < math.inf:
            return x / length, y / length, z / length
    raise argparse.ArgumentTypeError(f"{text} is not an axis such as -y, or a direction X,Y,Z")


def _view(arguments: argparse.Namespace) -> None:
    overrides = overrides_of(arguments, viewer_host="--host", viewer_port="--port")
    from splatlab.viewer.saved import view

    options = (arguments.up, arguments.host, arguments.port, arguments.max_splats)
    view(arguments.path, overrides, *options)
