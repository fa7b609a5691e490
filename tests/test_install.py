"""splatlab trains the demo once it is installed outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SHIPPED = ["pyproject.toml", "README.md", ".gitignore", "splatlab", "conf", "csrc", "sweeps"]

# With neither cuda-bindings, as on macOS, nor the modules and signals that Windows lacks.
WITHOUT_LINUX = """
import importlib, os, pkgutil, signal, sys

sys.modules["cuda"] = None
import filelock, lightning, psutil, torch, wandb  # these go by `sys.platform`, which stays as it is

for name in "fcntl resource pwd grp termios pty".split():
    sys.modules[name] = None
for name in "SIGHUP SIGCHLD SIGUSR2 SIGALRM SIGPIPE SIGQUIT".split():
    delattr(signal, name)
for name in "fork killpg setsid sched_getaffinity".split():
    delattr(os, name)

import splatlab
from splatlab.cli import main

for module in pkgutil.walk_packages(splatlab.__path__, "splatlab."):
    if not module.name.endswith(("__main__", "sfm.solver")):  # each is a program of its own
        importlib.import_module(module.name)
for command in (sys.argv[1:], ["export", "runs/1"], ["report", "runs"]):
    assert main(command) == 0, command
assert main(["doctor"]) == 1
"""


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_the_installed_command_trains_the_demo(source, tmp_path):
    copy, site, work = tmp_path / "copy", tmp_path / "site", tmp_path / "work"
    copy.mkdir()
    work.mkdir()
    for name in SHIPPED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, copy / name)
    if source == "wheel":
        call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, copy)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "copy"]):
            call(*git, *command)
        requirement = f"git+{copy.as_uri()}"
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    call(sys.executable, "-m", "pip", "install", *offline, "--target", site, requirement)
    shutil.rmtree(copy)

    options = {"cwd": work, "env": os.environ | {"PYTHONPATH": str(site)}}
    probe = "from splatlab.files import resource_dir; print(resource_dir('csrc'))"
    sources = Path(call(sys.executable, "-c", probe, **options).strip())
    assert sources == site / "splatlab" / "csrc"
    assert {path.name for path in sources.iterdir()} == {p.name for p in (ROOT / "csrc").iterdir()}

    small = ["data.demo.views=4", "data.demo.size=33", "trainer.max_steps=2", "logger=csv"]
    sweep = ["-m", "+sweeps=tiling", "data.grid=3", "seed=0", "equal=steps", "out=runs"]
    if source == "wheel":
        call(site / "bin" / "splatlab", "train", *small, *sweep, **options)
    else:
        single = ["train", *small, "trainer.accelerator=cpu", "out=runs/1"]
        said = call(sys.executable, "-c", WITHOUT_LINUX, *single, **options)
        assert "cuda-bindings does not import" in said
        assert (work / "runs/report.html").exists() and list(work.glob("runs/1/export/*.ply"))
    assert json.loads((work / "runs/1/metrics.json").read_text())["steps"] == 2
