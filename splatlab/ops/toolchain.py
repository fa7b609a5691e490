"""Finds what builds a torch extension: nvcc, a C++ compiler, ninja and Python's headers."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

import torch

from splatlab.ops.compiler import wheel_roots

_FIRST_CUDA_WITH_NVCC_WHEEL = 13


class Toolchain(NamedTuple):
    cuda_home: Path
    release: str | None  # of its nvcc, if it has one
    problems: dict[str, str]  # what is missing, and its remedy

    def environment(self) -> dict[str, str]:
        """For a process that calls torch's extension builder."""
        return os.environ | {"CUDA_HOME": str(self.cuda_home), "PATH": _path_with_scripts()}


def find_toolchain() -> Toolchain:
    """NVIDIA's wheels come before a system toolkit, because pip has matched them to torch."""
    cuda, problems = torch.version.cuda, {}
    major = int(cuda.split(".")[0]) if cuda else 0
    for home in [*wheel_roots(f"cu{major}"), _system_toolkit()]:
        if release := _nvcc_release(home):
            break

    get_nvcc = 'In your clone of splatlab, run `pip install ".[nvcc]"`.'
    if major < _FIRST_CUDA_WITH_NVCC_WHEEL or sys.platform != "linux":
        get_nvcc = f"Install the CUDA {cuda} toolkit and set CUDA_HOME to it."
    if cuda is None:
        problems["torch is not built for CUDA"] = "Install a CUDA build of torch."
    elif release is None:
        problems["there is no nvcc"] = get_nvcc
    elif int(release.split(".")[0]) != major:
        problems[f"the nvcc in {home} is for CUDA {release} but torch for {cuda}"] = get_nvcc

    if sys.platform == "win32":
        if not shutil.which("cl"):
            remedy = "Install Visual Studio's C++ tools, and use their x64 Native Tools prompt."
            problems["there is no C++ compiler `cl`"] = remedy
    elif not shutil.which(compiler := os.environ.get("CXX", "c++")):
        problems[f"there is no C++ compiler `{compiler}`"] = "Install g++, or set CXX."
    if not shutil.which("ninja", path=_path_with_scripts()):
        problems["there is no ninja"] = "Run `pip install ninja`."
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        problems["there is no Python.h"] = "Install Python's headers (python3-dev)."
    return Toolchain(home, release, problems)


def _system_toolkit() -> Path:
    """Where torch's extension builder would look."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return Path(home)
    return Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").parents[1]


def _nvcc_release(home: Path) -> str | None:
    try:
        result = subprocess.run([home / "bin/nvcc", "--version"], capture_output=True, text=True)
    except OSError:
        return None
    match = re.search(r"release (\d+\.\d+)", result.stdout)
    return match[1] if match else None


def _path_with_scripts() -> str:
    """ninja is in the virtual environment, which need not be activated."""
    return os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
