"""`splatlab sfm`, which finds the camera poses that training needs."""

import argparse
from dataclasses import fields

from splatlab.cli.commands import Commands, user_path
from splatlab.cli.signals import unwinding

_EXAMPLES = """examples:
  splatlab sfm photos scene                  then: splatlab train data.path=scene
  splatlab sfm walk.mp4 scene --frames 200
  splatlab sfm gopro scene --lens OPENCV_FISHEYE
  splatlab sfm drone hall.mov stairs.mov scene

It needs pycolmap: in your clone, pip install ".[sfm]"."""


def register(commands: Commands) -> None:
    summary = "make a scene to train from photos and videos"
    add = commands.add("sfm", summary, _sfm, _EXAMPLES).add_argument
    add("sources", type=user_path, nargs="+", metavar="SOURCE", help="a folder or a video")
    add("out", type=user_path, metavar="OUT", help="a new or empty folder for the scene")
    add("--frames", type=int, metavar="N", help="to pick from each video (3 a second, 30 to 300)")
    add(
        "--feature-size",
        type=int,
        default=1600,
        metavar="PX",
        help="the longer side at which features are found; the scene keeps the full size (1600)",
    )
    add(
        "--lens",
        type=str.upper,
        choices=["SIMPLE_RADIAL", "OPENCV", "OPENCV_FISHEYE", "EQUIRECTANGULAR", "SIMPLE_PINHOLE"],
        default="SIMPLE_RADIAL",
        metavar="MODEL",
        help="SIMPLE_RADIAL (the default), OPENCV for a wide lens, OPENCV_FISHEYE for an action "
        "camera, EQUIRECTANGULAR to take 2:1 photos for panoramas, or SIMPLE_PINHOLE for renders",
    )
    add("--all-pairs", action="store_true", help="match all with all, also above 50 photos; slow")
    add(
        "--mask",
        type=user_path,
        metavar="FILE",
        help="for all photos that have none of their own; upright, and of their shape",
    )
    add(
        "--mapper",
        choices=["auto", "global", "incremental"],
        default="auto",
        help="COLMAP's; auto is the global one above 50 photos, and the other if that fails",
    )
    add("--no-gps", dest="gps", action="store_false", help="ignore the photos' GPS tags")


@unwinding()
def _sfm(arguments: argparse.Namespace) -> None:
    from splatlab.sfm.command import SfmOptions, sfm

    options = {field.name: getattr(arguments, field.name) for field in fields(SfmOptions)}
    sfm(arguments.sources, arguments.out, SfmOptions(**options))
