"""Finds a dependency's CUDA extension, or has the dependency build it, or says what is missing.

gsplat and nerfacc are laid out alike: `csrc` if prebuilt, and else `cuda._backend` builds it.
"""

import importlib
import logging
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch
from filelock import FileLock

from splatlab.errors import SplatlabError

log = logging.getLogger(__name__)


class ExtensionStatus(NamedTuple):
    ready: bool  # it is prebuilt, or everything that builds it is here
    detail: str
    fix: str = ""
    prebuilt: bool = False


class Extension(NamedTuple):
    package: str
    version: str  # to recommend

    def load(self) -> ModuleType:
        """The compiled module. Call this first: the package's ops would build it with no lock."""
        name, status = self.package, self.status()
        if not status.ready:
            raise SplatlabError(f"{name} cannot run on the GPU: {status.detail}. {status.fix}")
        if status.prebuilt:
            return self._backend()

        log.info(
            "Loading %s's CUDA extension: %s. The first build takes minutes.", name, status.detail
        )
        if not shutil.which("ninja"):  # the virtual environment is not activated
            os.environ["PATH"] = _path_with_scripts()
        if not shutil.which("nvcc"):  # nerfacc does not look in CUDA_HOME
            os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), str(_nvcc().parent)])
        # Both delete torch's lock and build folder, and so would wreck another process's build.
        with FileLock(_build_root() / f"splatlab-{name}.lock"):
            try:
                return self._backend()
            except (ImportError, OSError, RuntimeError) as error:
                raise SplatlabError(
                    f"{name}'s CUDA extension did not build:\n{str(error)[-2000:]}\n"
                    "It needs a full CUDA toolkit and a C++ compiler that nvcc supports. "
                    "If memory ran out, set MAX_JOBS=2."
                ) from error

    def status(self) -> ExtensionStatus:
        """Whether `load` can succeed. It builds nothing."""
        try:
            version = importlib.import_module(self.package).__version__
        except ImportError as error:
            fix = f"Run `pip install {self.package}=={self.version}`."
            return ExtensionStatus(False, f"it does not import ({error})", fix)
        try:
            importlib.import_module(f"{self.package}.csrc")
        except ModuleNotFoundError:
            return _toolchain_status(f"{version} is not prebuilt")
        except ImportError as error:
            return _toolchain_status(f"the prebuilt extension of {version} does not load ({error})")
        return ExtensionStatus(True, f"{version}, prebuilt", prebuilt=True)

    def _backend(self) -> ModuleType:
        extension = importlib.import_module(f"{self.package}.cuda._backend")._C
        if extension is None:
            raise SplatlabError(
                f"{self.package} was loaded before a CUDA toolkit was found. Set CUDA_HOME."
            )
        return extension


def _toolchain_status(why_build: str) -> ExtensionStatus:
    problems: dict[str, str] = {}
    cuda, nvcc = torch.version.cuda, _nvcc()
    release = _nvcc_release(nvcc)
    major = cuda.split(".")[0] if cuda else None
    toolkit = f"Install the CUDA {cuda} toolkit and set CUDA_HOME to it."
    if cuda is None:
        problems["torch is not built for CUDA"] = "Install a CUDA build of torch."
        toolkit = "Install the CUDA toolkit of torch's version and set CUDA_HOME to it."
    if release is None:
        problems[f"there is no nvcc at {nvcc}"] = toolkit
    elif cuda and release.split(".")[0] != major:
        problems[f"{nvcc} is for CUDA {release} but torch for {cuda}"] = toolkit
    if not shutil.which(compiler := os.environ.get("CXX", "c++")):
        problems[f"there is no C++ compiler `{compiler}`"] = "Install g++, or set CXX."
    if not shutil.which("ninja", path=_path_with_scripts()):
        problems["there is no ninja"] = "Run `pip install ninja`."
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        problems["there is no Python.h"] = "Install Python's headers (python3-dev)."
    if problems:
        return ExtensionStatus(
            False, "; ".join([why_build, *problems]), " ".join(problems.values())
        )
    return ExtensionStatus(True, f"{why_build}, so nvcc {release} builds it once")


def _nvcc() -> Path:
    """Where torch's extension builder will look."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return Path(home, "bin", "nvcc")
    return Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc")


def _nvcc_release(nvcc: Path) -> str | None:
    try:
        output = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    except OSError:
        return None
    match = re.search(r"release (\d+\.\d+)", output)
    return match[1] if match else None


def _path_with_scripts() -> str:
    return os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])


def _build_root() -> Path:
    from torch.utils.cpp_extension import get_default_build_root  # slow to import

    return Path(os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root())
