"""`splatlab sfm`, which finds the camera poses that training needs."""

import argparse

from splatlab.cli.commands import Commands, user_path
from splatlab.cli.signals import unwinding

_EXAMPLES = """examples:
  splatlab sfm photos scene                  then: splatlab train data.path=scene
  splatlab sfm walk.mp4 scene --frames 200
  splatlab sfm gopro scene --lens OPENCV_FISHEYE

It needs pycolmap: in your clone, pip install ".[sfm]"."""


def register(commands: Commands) -> None:
    summary = "make a scene to train from photos or a video"
    add = commands.add("sfm", summary, _sfm, _EXAMPLES).add_argument
    add("source", type=user_path, metavar="PHOTOS_OR_VIDEO", help="a folder of photos, or a video")
    add("out", type=user_path, metavar="OUT", help="a new or empty folder for the scene")
    add("--frames", type=int, metavar="N", help="to pick from a video (3 a second, 30 to 300)")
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
        choices=["SIMPLE_RADIAL", "OPENCV", "OPENCV_FISHEYE", "SIMPLE_PINHOLE"],
        default="SIMPLE_RADIAL",
        metavar="MODEL",
        help="SIMPLE_RADIAL (the default), OPENCV for a wide lens, OPENCV_FISHEYE for an action "
        "camera, or SIMPLE_PINHOLE for renders",
    )
    add("--all-pairs", action="store_true", help="match all with all, also above 50 photos; slow")


@unwinding()
def _sfm(arguments: argparse.Namespace) -> None:
    from splatlab.sfm.command import SfmOptions, sfm

    given = (arguments.frames, arguments.feature_size, arguments.lens, arguments.all_pairs)
    sfm(arguments.source, arguments.out, SfmOptions(*given))
