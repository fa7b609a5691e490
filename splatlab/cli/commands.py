"""What the subcommands' parsers share."""

import argparse
from collections.abc import Callable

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
        parser.set_defaults(run=run)
        return parser


def reads_run(parser: argparse.ArgumentParser, examples: str) -> None:
    parser.add_argument("path", metavar="RUN", help="a run folder or a checkpoint")
    parser.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help=examples)
