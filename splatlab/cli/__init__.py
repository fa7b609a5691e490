"""The `splatlab` command. Each subcommand imports what it needs when it runs."""

import argparse
import os
import signal
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress

from splatlab import __version__
from splatlab.cli import export, machine, render, results, sfm, train, view
from splatlab.cli.commands import Commands
from splatlab.errors import SplatlabError, Stopped
from splatlab.run.console import console_logging


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    # Spinning threads make CPU training many times slower once anything else wants a core.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    parser, commands = _parsers()
    if not argv:
        parser.exit(2, parser.format_help())
    if argv[0] in ("-sc", "--shell-completion"):  # as the script that Hydra installs calls it
        argv.insert(0, "train")
    if argv[0] == "train" and argv[-1].startswith("query=") and not _completes_train(commands):
        return 0
    if argv[0] not in commands:
        parser.parse_args(argv)  # prints the help, the version or an error, and exits
    try:
        with console_logging():
            if argv[0] == "bench":
                return _bench(argv[1:])
            arguments = commands[argv[0]].parse_intermixed_args(argv[1:])
            return arguments.run(arguments) or 0
    except SplatlabError as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        print(f"error: {error}", file=sys.stderr)
        return 1
    except Stopped as stop:
        with suppress(OSError):  # the terminal may be gone
            print(stop, file=sys.stderr)
        return 128 + stop.signal
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(
        "splatlab",
        description="Train 3D Gaussian splats in tiles.",
        epilog="`splatlab train` alone trains a demo. Each command has its own --help.",
    )
    parser.add_argument("--version", action="version", version=f"splatlab {__version__}")
    commands = Commands(parser)
    for group in (sfm, train, view, render, export, results, machine):
        group.register(commands)
    return parser, commands.parsers


def _completes_train(commands: Iterable[str]) -> bool:
    """Hydra knows no subcommands. Offer their names, or take `train` off the line for it."""
    program, _, rest = os.environ.get("COMP_LINE", "").partition(" ")
    command, is_typed, overrides = rest.lstrip().partition(" ")
    if not is_typed:
        print(*(name for name in commands if name.startswith(command)), sep="\n")
    elif command == "train":
        os.environ["COMP_LINE"] = f"{program} {overrides}"
    return bool(is_typed) and command.endswith(("train", "train.py"))


def _bench(argv: list[str]) -> int:
    from splatlab.bench import command

    return command.main(argv)
