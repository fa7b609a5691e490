"""Compiles the sources in `csrc/` with NVRTC, which needs neither a toolkit nor a GPU."""

import hashlib
import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from splatlab.errors import SplatlabError
from splatlab.files import cache_dir, replacing, resource_dir

Define = bool | int | float | str

# Without the second, NVRTC 13.0 takes a generic lambda for host code.
_OPTIONS = ("--std=c++17", "--device-as-default-execution-space")
_DIGEST_BYTES = hashlib.sha256().digest_size


def source_path(file: str | Path) -> Path:
    """A name in `csrc/`, or an absolute path."""
    return resource_dir("csrc") / file


def macro_options(defines: Mapping[str, Define]) -> list[str]:
    return [f"-D{k}={int(v) if isinstance(v, bool) else v}" for k, v in sorted(defines.items())]


def nvrtc_version() -> tuple[int, int]:
    major, minor = _checked(_nvrtc().nvrtcVersion())
    return major, minor


def wheel_roots(name: str) -> list[Path]:
    """Where NVIDIA's wheels put `nvidia/<name>`, which is laid out like a toolkit."""
    wheels = importlib.util.find_spec("nvidia")
    return [Path(folder, name) for folder in (wheels and wheels.submodule_search_locations) or []]


def compile_cubin(file: str | Path, arch: str, /, **defines: Define) -> bytes:
    """Machine code of `file` for `arch`, such as "sm_90", from the cache if it is there."""
    source = source_path(file)
    options = [f"--gpu-architecture={arch}", *_OPTIONS, *macro_options(defines)]
    texts = [(path.name, path.read_bytes()) for path in [source, *_headers(source)]]
    key = hashlib.sha256(repr((texts, options, nvrtc_version())).encode()).hexdigest()[:32]
    cached = cache_dir("kernels") / f"{source.stem}-{arch}-{key}.bin"

    # The driver takes a cubin without its length, so a cut-off one could crash it.
    if cached.exists():
        stored = cached.read_bytes()
        digest, cubin = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(cubin).digest() == digest:
            return cubin

    cubin = _compile(source, options + [f"-I{path}" for path in (source.parent, *_cuda_include())])
    with replacing(cached) as scratch:
        scratch.write_bytes(hashlib.sha256(cubin).digest() + cubin)
    return cubin


def _headers(source: Path) -> list[Path]:
    return sorted(source.parent.glob("*.cuh"))


def _compile(source: Path, options: list[str]) -> bytes:
    nvrtc = _nvrtc()
    (program,) = _checked(
        nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], [])
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(os.fsencode, options)])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(*_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            reason = log.rstrip(b"\0").decode(errors="replace").strip() or status.name
            raise SplatlabError(f"NVRTC cannot compile {source} ({' '.join(options)}):\n{reason}")
        cubin = bytearray(*_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _cuda_include() -> list[Path]:
    """The folder with `cuda_fp16.h`, if any: that of NVIDIA's wheels, or else a toolkit's."""
    roots = wheel_roots(f"cu{nvrtc_version()[0]}") + wheel_roots("cuda_runtime")
    roots.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")))
    return [root / "include" for root in roots if (root / "include/cuda_fp16.h").exists()][:1]


def _nvrtc() -> ModuleType:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # the first call loads the library
    except (ImportError, RuntimeError) as error:
        raise SplatlabError(
            "NVRTC cannot be loaded. It comes with torch's CUDA builds, or with "
            "`pip install cuda-bindings nvidia-cuda-nvrtc nvidia-cuda-runtime`."
        ) from error
    return nvrtc


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0] != 0:
        raise RuntimeError(f"NVRTC failed with {result[0].name}")
    return result[1:]
