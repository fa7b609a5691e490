"""`splatlab doctor`, `calibrate` and `bench`, which look at this machine."""

import argparse

from splatlab.cli.commands import Commands


def register(commands: Commands) -> None:
    commands.add("doctor", "say what is present and missing for GPU training", _doctor)
    commands.add("calibrate", "tune the bilateral grid's kernels for this GPU", _calibrate)
    commands.add("bench", "time kernels and training steps", None)  # it parses for itself


def _doctor(_: argparse.Namespace) -> int:
    from splatlab import doctor

    return doctor.run()


def _calibrate(_: argparse.Namespace) -> int:
    from splatlab.bilagrid import calibrate

    return calibrate.run()
