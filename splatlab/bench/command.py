"""`splatlab bench`: its arguments."""

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path

_KINDS = ("ops", "step", "ranks", "rays", "scene")
_OUT = Path("outputs/bench")
_EXAMPLES = """examples:
  splatlab bench ops --quick --only slice
  splatlab bench step data.path=garden model.init_ply=runs/garden/splats.ply
  splatlab bench step data.path=garden --vary data.grid=1 --vary 'data.grid=3 kernels=stock'
  splatlab bench ranks data.path=garden --splats 20000000 --ranks 1 2 4
  splatlab bench rays data.path=lego
  splatlab bench scene garden big --size 5187 3361 --photos 24

Each kind has its own --help."""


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
    elif args.kind == "ranks":
        from splatlab.bench import ranks

        ranks.run(args.out, args.overrides, args.splats, args.ranks)
    elif args.kind == "rays":
        from splatlab.bench import rays

        rays.run(args.out, args.overrides, args.steps)
    else:
        from splatlab.bench.scaled_scene import write_scaled_scene

        write_scaled_scene(args.scene, args.out, args.size, args.photos)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "splatlab bench",
        description="Time kernels and training steps.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    kinds = parser.add_subparsers(dest="kind", required=True)

    def kind(name: str, summary: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        return kinds.add_parser(name, help=summary, description=description)

    ops = kind("ops", "time every variant of every op (the default)")
    add = ops.add_argument
    add("--photo", type=Path, metavar="FILE", help="the photo to slice (the demo's)")
    add("--only", metavar="WORDS", help="that a row's name must hold; not:WORD excludes")
    add("--quick", action="store_true", help="one size of each op")

    step = kind("step", "time whole training steps, without densification")
    add = step.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="as data.path=DIR model.init_ply=FILE")
    add(
        "--vary",
        action="append",
        metavar="OVERRIDES",
        help="one row's further overrides; by default, each fusion is turned on in turn",
    )
    add("--steps", type=_positive, default=1000, metavar="N", help="timed steps a row (1000)")
    add("--profile", action="store_true", help="also list the costliest kernels")

    ranks = kind("ranks", "measure the memory and traffic of ranks that share one GPU")
    add = ranks.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="as data.path=DIR trainer.save=true")
    add("--splats", type=_positive, default=20_000_000, metavar="N", help="in all (20000000)")
    add("--ranks", type=_positive, nargs="+", default=[1, 2, 4], metavar="N", help="(1 2 4)")

    rays = kind("rays", "time each ray source, against loading a ray at a time")
    add = rays.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="as data.path=DIR data.rays.workers=4")
    add("--steps", type=_positive, default=1024, metavar="N", help="batches a source (1024)")
    for add in (ops.add_argument, step.add_argument, ranks.add_argument, rays.add_argument):
        add("--out", type=Path, default=_OUT, metavar="DIR", help="for results (%(default)s)")

    add = kind("scene", "copy a scene with larger or more photos").add_argument
    add("scene", type=Path, metavar="SCENE", help="a scene, as for data.path")
    add("out", type=Path, metavar="OUT", help="a new folder")
    add("--size", type=_positive, nargs=2, metavar=("WIDTH", "HEIGHT"), help="of the new photos")
    add("--photos", type=_positive, metavar="N", help="how many; photos repeat if need be")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text} is not a positive whole number")
    return int(text)
