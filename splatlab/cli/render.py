"""`splatlab render`, which makes stills and videos of a run."""

import argparse
from dataclasses import fields

from splatlab.cli.commands import Commands, overrides_of, reads_run, user_path
from splatlab.cli.signals import unwinding

_EXAMPLES = """examples:
  splatlab render RUN                                   an orbit, as RUN/orbit.mp4
  splatlab render RUN --cameras capture --depth         along the photos' path, in depth
  splatlab render RUN --cameras capture --out stills    a still from each photo's camera
  splatlab render RUN --width 16384 --out poster.jpg    one large still
  splatlab render RUN --cameras keys.json --frames 300  smoothly through your own cameras"""


def register(commands: Commands) -> None:
    parser = commands.add("render", "make a video or stills of a run", _render, _EXAMPLES)
    reads_run(parser)
    add = parser.add_argument
    add(
        "--cameras",
        default="orbit",
        metavar="orbit|capture|FILE",
        help="FILE is a transforms.json or a COLMAP model, in the input's coordinates (orbit)",
    )
    add(
        "--out",
        type=user_path,
        metavar="PATH",
        help="FILE.mp4, .png or .jpg, or a folder of stills",
    )
    add("--frames", type=int, metavar="N", help="spread N frames evenly along the path")
    add("--only", type=int, metavar="K", help="render frame K alone, counting from 0")
    add("--fps", type=float, default=30, help="frames a second of a video (30)")
    add("--width", type=int, metavar="PX", help="of a frame (the cameras'; a video fits 1920)")
    add("--height", type=int, metavar="PX", help="either alone keeps the frame's shape")
    add("--depth", action="store_true", help="show depth; stills also get its values, as .npy")
    add("--overwrite", action="store_true", help="replace files that exist")


@unwinding()
def _render(arguments: argparse.Namespace) -> None:
    overrides = overrides_of(arguments, out="--out")
    from splatlab.render.command import render
    from splatlab.render.options import RenderOptions

    given = {field.name: getattr(arguments, field.name) for field in fields(RenderOptions)}
    render(arguments.path, RenderOptions(**given), overrides)
