"""What the subcommands' parsers share."""

import argparse
import os
import re
from collections.abc import Callable
from pathlib import Path

from splatlab.errors import require

Handler = Callable[[argparse.Namespace], int | None]


class Commands:
    def __init__(self, parser: argparse.ArgumentParser) -> None:
        self._subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
        self.parsers: dict[str, argparse.ArgumentParser] = {}

    def add(
        self, name: str, summary: str, run: Handler | None, epilog: str | None = None
    ) -> argparse.ArgumentParser:
        parser = self.parsers[name] = self._subparsers.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        # argparse would take the values in `--crop -1,-1,-1,1,1,1` and `--up -y` for options.
        parser._negative_number_matcher = re.compile(r"-(\.?\d|[xyz]$)", re.IGNORECASE)
        parser.set_defaults(run=run)
        return parser


def user_path(text: str) -> Path:
    """A shell leaves the `~` in `--out=~/scene`."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib's raises for an unknown user)


def reads_run(
    parser: argparse.ArgumentParser, name: str = "RUN", kinds: str = "a run folder or a checkpoint"
) -> None:
    parser.add_argument("path", type=user_path, metavar=name, help=kinds)
    parser.add_argument(
        "overrides",
        nargs="*",
        default=[],
        metavar="KEY=VALUE",
        help="overrides of the run's settings, such as data.path=DIR for a scene that has moved",
    )


def overrides_of(arguments: argparse.Namespace, **options: str) -> list[str]:
    """Refuses the keys that only training reads, and names the option that each stands for."""
    for override in arguments.overrides:
        key, _, value = override.partition("=")
        require(key not in options, f"{key}= is for training. Here, use {options.get(key)} {value}")
    return arguments.overrides
