"""`splatlab render`, which makes stills and videos."""

import argparse
from dataclasses import fields

from splatlab.cli.commands import Commands, overrides_of, user_path
from splatlab.cli.signals import unwinding
from splatlab.cli.view import add_up, reads_splats

_EXAMPLES = """examples:
  splatlab render RUN                                   an orbit, as RUN/orbit.mp4
  splatlab render RUN --cameras capture --depth         along the photos' path, in depth
  splatlab render RUN --cameras capture --out stills    a still from each photo's camera
  splatlab render RUN --width 16384 --out poster.jpg    one large still
  splatlab render RUN --panorama --out room.jpg         all round, as a 360° photo
  splatlab render RUN --cameras camera_path.json        a path saved in a viewer
  splatlab render RUN --cameras keys.json --frames 300  smoothly through your own cameras
  splatlab render splats.sog                            an orbit, as splats-orbit.mp4"""


def register(commands: Commands) -> None:
    parser = commands.add("render", "make a video or stills", _render, _EXAMPLES)
    reads_splats(parser)
    add = parser.add_argument
    add(
        "--cameras",
        default="orbit",
        metavar="orbit|capture|FILE",
        help="FILE is a camera_path.json, a transforms.json or a COLMAP model (orbit)",
    )
    add(
        "--dataparser",
        type=user_path,
        metavar="FILE",
        help="the dataparser_transforms.json of the Nerfstudio run that saved the camera path",
    )
    add(
        "--out",
        type=user_path,
        metavar="PATH",
        help="FILE.mp4, .png or .jpg, or a folder of stills",
    )
    add("--frames", type=int, metavar="N", help="spread N frames evenly along the path")
    add("--only", type=int, metavar="K", help="render frame K alone, counting from 0 (a still: 0)")
    add("--fps", type=float, help="frames a second of a video (the camera path's, or 30)")
    add("--width", type=int, metavar="PX", help="of a frame (the cameras'; a video fits 1920)")
    add(
        "--height",
        type=int,
        metavar="PX",
        help="either alone keeps the frame's shape; both keep the vertical field of view",
    )
    add("--depth", action="store_true", help="show depth; stills also get its values, as .npy")
    add("--panorama", action="store_true", help="make each frame a level 360° panorama")
    add_up(parser)
    add("--overwrite", action="store_true", help="replace files that exist")


@unwinding()
def _render(arguments: argparse.Namespace) -> None:
    overrides = overrides_of(arguments, out="--out")
    from splatlab.render.command import render
    from splatlab.render.options import RenderOptions

    given = {field.name: getattr(arguments, field.name) for field in fields(RenderOptions)}
    render(arguments.path, RenderOptions(**given), overrides)
