import os
import sys
from types import ModuleType

import pytest
import torch
from filelock import FileLock, Timeout
from torch.utils import cpp_extension

from splatlab.errors import SplatlabError
from splatlab.splats.gsplat_build import gsplat_status, load_gsplat

load_afresh = load_gsplat.__wrapped__


def program(path, output=""):
    path.write_text(f"#!/bin/sh\necho '{output}'\n")
    path.chmod(0o755)


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """The real gsplat, not yet built, beside a make-believe CUDA 13 toolchain."""
    import gsplat.cuda

    folder = tmp_path / "bin"
    folder.mkdir()
    program(folder / "nvcc", "Cuda compilation tools, release 13.2, V13.2.1")
    program(folder / "c++")
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "extensions"))
    monkeypatch.setenv("MAX_JOBS", "1")
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setitem(sys.modules, "gsplat.csrc", None)
    # Setting each before deleting it makes monkeypatch restore an absence too.
    for owner, name in [
        (vars(gsplat), "csrc"),
        (vars(gsplat.cuda), "_backend"),
        (sys.modules, "gsplat.cuda._backend"),
    ]:
        monkeypatch.setitem(owner, name, None)
        del owner[name]
    return folder


def test_a_prebuilt_extension_needs_no_toolchain(toolkit, monkeypatch):
    (toolkit / "nvcc").unlink()
    extension = ModuleType("gsplat.csrc")
    monkeypatch.setitem(sys.modules, "gsplat.csrc", extension)
    assert gsplat_status().prebuilt
    assert load_afresh() is extension


def test_everything_missing_is_named_at_once(toolkit):
    for name in ("nvcc", "c++"):
        (toolkit / name).unlink()
    with pytest.raises(SplatlabError, match=r"no nvcc.*no C\+\+ compiler.*13\.0 toolkit.*g\+\+"):
        load_afresh()


def test_nvcc_must_match_torch(toolkit):
    assert gsplat_status().ready
    program(toolkit / "nvcc", "Cuda compilation tools, release 12.8, V12.8.1")
    status = gsplat_status()
    assert not status.ready
    assert "is for CUDA 12.8 but torch for 13.0" in status.detail


def test_gsplat_reaches_torchs_compiler_under_our_lock(toolkit, monkeypatch):
    """gsplat calls a private function of torch, so this follows the real path up to ninja."""

    def build(*, sources, **_):
        cpp_extension.verify_ninja_availability()
        with pytest.raises(Timeout):
            FileLock(f"{os.environ['TORCH_EXTENSIONS_DIR']}/splatlab-gsplat.lock").acquire(0)
        assert any(source.endswith("IntersectTile.cu") for source in sources)
        raise RuntimeError("nvcc fatal: out of luck")

    monkeypatch.setattr(cpp_extension, "_write_ninja_file_and_build_library", build)
    with pytest.raises(SplatlabError, match="did not build:\nnvcc fatal: out of luck"):
        load_afresh()


@pytest.mark.gpu
def test_the_extension_loads():
    assert callable(load_gsplat().rasterize_to_pixels_3dgs_fwd)
