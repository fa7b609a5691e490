"""`splatlab doctor`, `calibrate` and `bench`, which look at this machine."""

import argparse

from splatlab.cli.commands import Commands

_DOCTOR = "It uses no network, and exits with 0 if splats can train on the GPU, else with 1."
_CALIBRATE = """This is optional, and matters only with model.bilagrid=true. It times the kernels'
launch shapes, and keeps the best in splatlab's cache for later runs on this kind of GPU."""


def register(commands: Commands) -> None:
    commands.add("doctor", "say what is present and missing for GPU training", _doctor, _DOCTOR)
    commands.add(
        "calibrate", "tune the bilateral grid's kernels for this GPU", _calibrate, _CALIBRATE
    )
    commands.add("bench", "time kernels and training steps", None)  # it parses for itself


def _doctor(_: argparse.Namespace) -> int:
    from splatlab.cli import doctor

    return doctor.run()


def _calibrate(_: argparse.Namespace) -> int:
    from splatlab.bilagrid import calibrate

    return calibrate.run()
