"""`splatlab bench`: its arguments."""

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path

_KINDS = ("ops", "step", "rays", "scene")


def main(argv: Sequence[str]) -> int:
    if not argv or argv[0] not in (*_KINDS, "-h", "--help"):
        argv = ["ops", *argv]
    args = _parser().parse_args(argv)
    if args.kind == "ops":
        from splatlab.bench import ops

        ops.run(args.out, args.photo, args.only, args.quick)
    elif args.kind == "step":
        from splatlab.bench import step

        variants = args.vary and [shlex.split(variant) for variant in args.vary]
        step.run(args.out, args.overrides, variants, args.steps, args.profile)
    elif args.kind == "rays":
        from splatlab.bench import rays

        rays.run(args.out, args.overrides, args.steps)
    else:
        from splatlab.bench.scaled_scene import write_scaled_scene

        write_scaled_scene(args.scene, args.out, args.size, args.photos)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="splatlab bench", description="Time ops and steps.")
    kinds = parser.add_subparsers(dest="kind", required=True)

    ops = kinds.add_parser("ops", help="every variant of every op (the default)")
    ops.add_argument("--photo", type=Path, help="the photo to slice; by default the demo's")
    ops.add_argument("--only", help="words that a row's name must hold; not:WORD excludes")
    ops.add_argument("--quick", action="store_true", help="one size of each op")

    step = kinds.add_parser("step", help="whole training steps, without densification")
    step.add_argument("overrides", nargs="*", help="such as data.path=DIR model.init_ply=FILE")
    step.add_argument(
        "--vary",
        action="append",
        metavar="OVERRIDES",
        help="one row's further overrides; by default, each fusion is turned on in turn",
    )
    step.add_argument("--steps", type=_positive, default=1000, help="timed steps a row")
    step.add_argument("--profile", action="store_true", help="also list the costliest kernels")

    rays = kinds.add_parser("rays", help="each ray source, against loading a ray at a time")
    rays.add_argument("overrides", nargs="*", help="such as data.path=DIR data.rays.workers=4")
    rays.add_argument("--steps", type=_positive, default=1024, help="batches from each source")
    for command in (ops, step, rays):
        command.add_argument("--out", type=Path, default=Path("outputs/bench"), help="for results")

    scene = kinds.add_parser("scene", help="copy a scene with larger or more photos")
    scene.add_argument("scene", type=Path)
    scene.add_argument("out", type=Path, help="a new folder")
    scene.add_argument("--size", type=_positive, nargs=2, metavar=("WIDTH", "HEIGHT"))
    scene.add_argument("--photos", type=_positive, help="how many; photos repeat if need be")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text} is not a positive whole number")
    return int(text)
