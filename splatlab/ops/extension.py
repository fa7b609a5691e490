"""Loads the CUDA extension of gsplat or nerfacc, and builds it first if need be.

Both import a prebuilt `<package>.csrc` if there is one. Otherwise they build it themselves, with no
progress, only with a system toolkit, and by deleting the lock of any other process's build. So we
build it from their sources, and put it where they look for the prebuilt one.
"""

import hashlib
import importlib
import importlib.util
import json
import logging
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import psutil
import torch
from filelock import FileLock
from tqdm import tqdm

from splatlab.errors import SplatlabError, require
from splatlab.files import writing
from splatlab.ops.toolchain import Toolchain, find_toolchain

log = logging.getLogger(__name__)

_BYTES_PER_JOB = 3 * 2**30
_LIBRARY_SUFFIX = ".pyd" if sys.platform == "win32" else ".so"
# In a process of its own, since torch reads CUDA_HOME once, and ninja writes to the real stdout.
_BUILDER = (
    "import json, sys; from torch.utils.cpp_extension import load; "
    "load(**json.loads(sys.argv[1]), verbose=True)"
)


class ExtensionStatus(NamedTuple):
    ready: bool  # it is built, or everything that builds it is here
    detail: str
    fix: str = ""
    prebuilt: bool = False  # by the package's wheel, or by an earlier run


class Extension(NamedTuple):
    """Paths are relative to the package's `cuda` folder."""

    package: str
    version: str  # to recommend
    sources: tuple[str, ...]  # glob patterns
    includes: tuple[str, ...] = ()
    nvcc_flags: tuple[str, ...] = ()
    renames: tuple[
        tuple[str, str], ...
    ] = ()  # (file, a name in it that clashes with a standard one)

    def load(self) -> ModuleType:
        """The compiled module. Call this before any op of the package, which would build it."""
        name, status = self.package, self.status()
        require(status.ready, f"{name} cannot run on the GPU: {status.detail}. {status.fix}")
        with suppress(ImportError):
            return importlib.import_module(f"{name}.csrc")
        if backend := sys.modules.get(f"{name}.cuda._backend"):  # the user's code came first
            require(
                backend._C is not None,
                f"{name} was used before splatlab could build it, and has disabled itself. Restart "
                "Python, and let splatlab use it first.",
            )
            return backend._C

        library = self._library()
        with writing(library), FileLock(library.with_name(f"{library.stem}.lock")):
            if not library.exists():  # another process may have built it meanwhile
                log.info("Building %s's CUDA extension. This takes minutes, once.", name)
                self._build(library, find_toolchain())
        spec = importlib.util.spec_from_file_location(f"{name}.csrc", library)
        assert spec and spec.loader
        try:
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        except ImportError as error:
            raise SplatlabError(f"{error}. Delete {library}, and it is built again.") from error
        sys.modules[spec.name] = module
        return module

    def status(self) -> ExtensionStatus:
        """Whether `load` can succeed. It builds nothing."""
        try:
            version = importlib.import_module(self.package).__version__
        except ImportError as error:
            fix = f"Run `pip install {self.package}=={self.version}`."
            return ExtensionStatus(False, f"it does not import ({error})", fix)
        try:
            importlib.import_module(f"{self.package}.csrc")
            return ExtensionStatus(True, f"{version}, prebuilt", prebuilt=True)
        except ModuleNotFoundError:
            why_build = f"{version} is not built yet"
        except ImportError as error:
            why_build = f"the prebuilt extension of {version} does not load ({error})"
        if self._library().exists():
            return ExtensionStatus(True, f"{version}, built by an earlier run", prebuilt=True)
        _, release, problems = find_toolchain()
        if problems:
            detail = "; ".join([why_build, *problems])
            return ExtensionStatus(False, detail, " ".join(problems.values()))
        return ExtensionStatus(True, f"{why_build}; nvcc {release} builds it at first use")

    def _library(self) -> Path:
        """Where the built extension is kept, under a name that follows all that it depends on."""
        from torch.utils.cpp_extension import get_default_build_root  # slow to import

        gpus = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
        facts = (
            tuple(self),
            importlib.import_module(self.package).__version__,
            str(torch.__version__),
            torch.version.cuda,
            sysconfig.get_config_var("EXT_SUFFIX"),
            os.environ.get("TORCH_CUDA_ARCH_LIST") or sorted(gpus),
        )
        key = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
        root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root())
        return root.absolute() / f"splatlab-{self.package}-{key}{_LIBRARY_SUFFIX}"

    def _build(self, library: Path, toolchain: Toolchain) -> None:
        """A build that was interrupted goes on from the files that it had finished."""
        folder = library.with_suffix("")
        arguments = json.dumps(self._prepare(folder, toolchain))
        jobs = min(os.cpu_count() or 1, psutil.virtual_memory().available // _BYTES_PER_JOB)
        environment = {"MAX_JOBS": str(max(jobs, 1))} | toolchain.environment()
        environment["NINJA_STATUS"] = "[%f/%t] "
        output = folder / "build.log"
        command = [sys.executable, "-P", "-c", _BUILDER, arguments]
        if _run_with_progress(command, environment, output, f"Building {self.package}"):
            lines = output.read_text("utf-8", errors="replace").splitlines()
            errors = [line for line in lines if re.search(r"error\b|fatal|Killed", line)]
            reason = "\n".join(line[-300:] for line in errors[:5] or lines[-5:])
            raise SplatlabError(
                f"{self.package}'s CUDA extension did not build:\n{reason}\nThe whole log is "
                f"{output}. nvcc must support the C++ compiler. If memory ran out, set MAX_JOBS=1."
            )
        (folder / f"csrc{_LIBRARY_SUFFIX}").replace(library)
        shutil.rmtree(folder)

    def _prepare(self, folder: Path, toolchain: Toolchain) -> dict[str, Any]:
        """Copy the sources into `folder`. Returns the arguments of torch's `load`."""
        original = Path(importlib.import_module(self.package).__path__[0], "cuda")
        copy = shutil.copytree(original, folder / "cuda", dirs_exist_ok=True)
        for file, name in self.renames:
            text = (copy / file).read_text("utf-8")
            (copy / file).write_text(re.sub(rf"\b{name}\b", f"{name}_", text), "utf-8")
        (folder / "lock").unlink(missing_ok=True)  # torch's, left by a build that was killed

        # NVIDIA's wheels lack the unversioned name that the linker looks for.
        link = folder / "libcudart.so"
        link.unlink(missing_ok=True)
        if runtime := next(toolchain.cuda_home.glob("lib/libcudart.so.*"), None):
            link.symlink_to(runtime)
        return {
            "name": "csrc",
            "build_directory": str(folder),
            "sources": sorted(str(path) for pattern in self.sources for path in copy.glob(pattern)),
            "extra_include_paths": [str(copy / include) for include in self.includes],
            "extra_cflags": ["/O2" if sys.platform == "win32" else "-O3"],
            "extra_cuda_cflags": ["-O3", *self.nvcc_flags],
            "extra_ldflags": ["-L."] if runtime else [],
        }


def _run_with_progress(
    command: list[str], environment: dict[str, str], output: Path, label: str
) -> int:
    """Show ninja's count of finished files, and keep all else in `output`. Returns the status."""
    with (
        output.open("wb", buffering=0) as file,
        tqdm(desc=label, unit="file", leave=False, disable=None) as bar,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment
        ) as builder,
    ):
        try:
            for line in builder.stdout or ():
                file.write(line)
                if count := re.match(rb"\[(\d+)/(\d+)\]", line):
                    done, bar.total = map(int, count.groups())
                    bar.update(done - bar.n)
                    if bar.disable:
                        log.info("%s: %d of %d files", label, done, bar.total)
        except BaseException:
            # Compilers that went on would write into the next build's folder.
            with suppress(psutil.NoSuchProcess):
                for process in psutil.Process(builder.pid).children():
                    process.terminate()  # ninja, which ends its own jobs
            builder.kill()
            raise
    return builder.returncode
