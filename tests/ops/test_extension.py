"""The real gsplat and nerfacc, with torch's builder and ninja, and a stand-in for the compilers."""

import importlib
import shutil
import subprocess
import sys
import sysconfig
from types import ModuleType, SimpleNamespace

import pytest
import torch
from filelock import FileLock, Timeout

from splatlab.errors import SplatlabError
from splatlab.nerf.nerfacc_build import _NERFACC, load_nerfacc
from splatlab.ops import extension, toolchain
from splatlab.splats.gsplat_build import _GSPLAT, gsplat_status, load_gsplat

MODULE = """#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "csrc", "built by the test"};
PyMODINIT_FUNC PyInit_csrc() { return PyModule_Create(&module); }"""


def program(path, script=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def nvcc(home, release, script=""):
    program(home / "bin/nvcc", f"echo 'Cuda compilation tools, release {release}, V1'\n{script}")


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """A system toolkit for CUDA 13, no wheels of NVIDIA's in `wheels` yet, and nothing built."""
    nvcc(tmp_path, "13.2")
    program(tmp_path / "bin/c++")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", str(tmp_path / "bin/c++"))
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "extensions"))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.6")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(toolchain, "wheel_roots", lambda name: [tmp_path / "wheels" / name])
    for package in ("gsplat", "nerfacc"):
        folder = importlib.import_module(f"{package}.cuda")
        monkeypatch.setitem(sys.modules, f"{package}.csrc", None)
        # Setting each before deleting it makes monkeypatch restore an absence too.
        for owner, name in [
            (vars(sys.modules[package]), "csrc"),
            (vars(folder), "_backend"),
            (sys.modules, f"{package}.cuda._backend"),
        ]:
            monkeypatch.setitem(owner, name, None)
            del owner[name]
    return tmp_path


def test_a_prebuilt_extension_needs_no_toolchain(toolkit, monkeypatch):
    shutil.rmtree(toolkit / "bin")
    module = ModuleType("gsplat.csrc")
    monkeypatch.setitem(sys.modules, "gsplat.csrc", module)
    assert gsplat_status().prebuilt
    assert _GSPLAT.load() is module


def test_an_extension_that_the_package_has_built_itself_is_not_loaded_twice(toolkit, monkeypatch):
    backend = SimpleNamespace(_C=ModuleType("gsplat_cuda"))
    monkeypatch.setitem(sys.modules, "gsplat.cuda._backend", backend)
    assert _GSPLAT.load() is backend._C
    backend._C = None
    with pytest.raises(SplatlabError, match="before splatlab could build it"):
        _GSPLAT.load()


def test_everything_missing_is_named_at_once(toolkit, monkeypatch):
    shutil.rmtree(toolkit / "bin")
    with pytest.raises(SplatlabError, match=r"no nvcc.*no C\+\+ compiler.*\.\[nvcc\].*g\+\+"):
        _GSPLAT.load()
    monkeypatch.setattr(torch.version, "cuda", "12.8")  # for which there is no wheel with nvcc
    assert "Install the CUDA 12.8 toolkit" in gsplat_status().fix


def test_nvcc_must_match_torch_and_the_wheels_come_first(toolkit):
    assert gsplat_status().ready
    nvcc(toolkit, "12.8")
    status = gsplat_status()
    assert not status.ready and "is for CUDA 12.8 but torch for 13.0" in status.detail
    nvcc(toolkit / "wheels/cu13", "13.0")
    assert gsplat_status().ready
    assert toolchain.find_toolchain().cuda_home == toolkit / "wheels/cu13"


def test_a_failed_build_gives_its_reason_and_the_next_is_kept(toolkit, monkeypatch, caplog):
    run = extension._run_with_progress

    def run_under_our_lock(command, environment, output, label):
        with pytest.raises(Timeout):
            FileLock(f"{output.parent}.lock").acquire(0)
        header = (output.parent / "cuda/csrc/include/utils_math.cuh").read_text()
        assert "float lerp_(" in header and "lerp(" not in header
        return run(command, environment, output, label)

    monkeypatch.setattr(extension, "_run_with_progress", run_under_our_lock)
    # A CPU build of torch ignores CUDA_HOME.
    pretend = f"import torch.utils.cpp_extension as builder; builder.CUDA_HOME = '{toolkit}'; "
    monkeypatch.setattr(extension, "_BUILDER", pretend + extension._BUILDER)
    nvcc(toolkit, "13.2", "echo 'nvcc fatal: out of luck'; exit 1")
    with pytest.raises(SplatlabError, match="did not build:\nnvcc fatal: out of luck"):
        _NERFACC.load()

    include, built = sysconfig.get_path("include"), toolkit / "module.so"
    command = ["g++", "-shared", "-fPIC", f"-I{include}", "-xc++", "-", "-o", built]
    subprocess.run(command, input=MODULE, text=True, check=True)
    nvcc(toolkit, "13.2")
    program(
        toolkit / "bin/c++", f'case "$*" in *-shared*) cp "{built}" csrc.so;; *) echo 12;; esac'
    )
    with caplog.at_level("INFO"):
        module = _NERFACC.load()
    assert "Building nerfacc: 6 of 6 files" in caplog.text
    assert module.__doc__ == "built by the test"
    assert importlib.import_module("nerfacc.cuda._backend")._C is module

    shutil.rmtree(toolkit / "bin")
    sys.modules["nerfacc.csrc"] = None
    assert _NERFACC.status().prebuilt and _NERFACC.load().__doc__ == module.__doc__
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.9")
    sys.modules["nerfacc.csrc"] = None
    assert not _NERFACC.status().ready


@pytest.mark.gpu
def test_the_extensions_load():
    assert callable(load_gsplat().rasterize_to_pixels_3dgs_fwd)
    assert callable(load_nerfacc().traverse_grids)
