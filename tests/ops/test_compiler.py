import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from splatlab.errors import SplatlabError
from splatlab.files import resource_dir
from splatlab.ops import kernel
from splatlab.ops.bilagrid.launch import DEFAULT_SHAPES, Problem
from splatlab.ops.bilagrid.reference import Window
from splatlab.ops.compiler import compile_cubin
from splatlab.ops.signature import SIGNATURE, without_comments
from tests.ops.occupancy import LIMITS, Usage, usage_of

FEWEST_WARPS = 8  # two for each scheduler, so that one can run while the other waits
SOURCES = [*sorted(resource_dir("csrc").glob("*.cu")), Path(__file__).with_name("probes.cu")]


@pytest.mark.parametrize("arch", LIMITS)
@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.name)
def test_every_source_compiles_and_fills_a_multiprocessor(source, arch):
    cubin = compile_cubin(source, arch)
    names = [match["name"] for match in SIGNATURE.finditer(without_comments(source.read_text()))]
    assert cubin.startswith(b"\x7fELF")
    assert names and all(f".text.{name}\0".encode() in cubin for name in names)
    for name in names:
        usage = usage_of(cubin, name)
        assert usage.resident_warps(LIMITS[arch]) >= FEWEST_WARPS, (name, usage)


@pytest.mark.parametrize(
    ("macros", "warps"), [({}, 10), ({"LAZY": 1}, 10), ({"COMPACT": 1, "LAZY": 1}, 14)]
)
def test_the_update_suits_the_gpu_with_the_least_shared_memory(macros, warps):
    usage = usage_of(compile_cubin("splat_update.cu", "sm_75", **macros), "splat_update")
    assert usage.resident_warps(LIMITS["sm_75"]) >= warps, usage


@pytest.mark.parametrize("arch", LIMITS)
def test_the_default_recipes_backward_pass_suits_every_gpu_too(arch):
    macros = {"ABSGRAD": 1, "WEIGHS": 1, "TENSOR_CORES": 1, "SKIP_HIDDEN": 1}
    cubin = compile_cubin("blend.cu", arch, PIXELS=4, **macros)  # the larger of the two
    usage = usage_of(cubin, "blend_backward")
    assert usage.resident_warps(LIMITS[arch]) >= 12, usage


@pytest.mark.parametrize("arch", LIMITS)
def test_the_default_recipes_bilateral_grid_suits_every_gpu_too(arch):
    """These kernels alone take shared memory whose size their launch gives."""
    cubin = compile_cubin("bilagrid_lattice.cu", arch, RESPONSE=1, TENSOR_CORES=1)
    problem = Problem((8, 16, 16), 1, 840, 1297, Window(1297, 840))
    for backward, name in enumerate(("lattice_forward", "lattice_backward")):
        own, launch = usage_of(cubin, name), problem.launch(DEFAULT_SHAPES[backward], backward)
        usage = Usage(launch.threads, own.registers, own.shared + launch.shared)
        assert usage.resident_warps(LIMITS[arch]) >= FEWEST_WARPS, (name, usage)


def test_occupancy_is_limited_by_shared_memory_or_registers():
    usage = usage_of(compile_cubin("frame_scores.cu", "sm_120"), "frame_scores")
    assert (
        usage.shared == usage_of(compile_cubin("frame_scores.cu", "sm_75"), "frame_scores").shared
    )
    assert Usage(64, 32, 23_000).resident_warps(LIMITS["sm_75"]) == 4
    assert Usage(256, 128, 0).resident_warps(LIMITS["sm_86"]) == 16
    assert Usage(256, 32, 0).resident_warps(LIMITS["sm_86"]) == 48


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("SPLATLAB_CACHE", str(tmp_path))
    (tmp_path / "value.cuh").write_text("constexpr int VALUE = 1;")
    path = tmp_path / "fill.cu"
    path.write_text(
        '#include "value.cuh"\nextern "C" __global__ void fill(int* x) { *x = VALUE + EXTRA; }'
    )
    return path


def test_the_cache_follows_headers_macros_source_and_architecture(source):
    cubins = [compile_cubin(source, "sm_90", EXTRA=1), compile_cubin(source, "sm_90", EXTRA=2)]
    cubins.append(compile_cubin(source, "sm_80", EXTRA=2))
    source.with_name("value.cuh").write_text("constexpr int VALUE = 10;")
    cubins.append(compile_cubin(source, "sm_80", EXTRA=2))
    source.write_text(source.read_text().replace("+", "-"))
    cubins.append(compile_cubin(source, "sm_80", EXTRA=2))
    assert len(set(cubins)) == 5


def test_a_sound_cache_entry_is_reused_and_a_damaged_one_rebuilt(source):
    cubin = compile_cubin(source, "sm_90", EXTRA=True)
    (entry,) = (source.parent / "kernels").iterdir()
    stored, inode = entry.read_bytes(), entry.stat().st_ino
    assert compile_cubin(source, "sm_90", EXTRA=True) == cubin
    assert entry.stat().st_ino == inode
    entry.write_bytes(stored[:200])
    assert compile_cubin(source, "sm_90", EXTRA=True) == cubin
    assert entry.read_bytes() == stored


def test_an_error_carries_the_compiler_log(source):
    with pytest.raises(SplatlabError, match=r'fill.cu\(2\).*"EXTRA" is undefined'):
        compile_cubin(source, "sm_90")


def test_kernels_compile_once_in_the_background_and_errors_wait_for_the_launch(source, monkeypatch):
    released, started, threads = threading.Event(), threading.Semaphore(0), []

    def compile_when_released(*arguments, **defines):
        threads.append(threading.current_thread())
        started.release()
        assert released.wait(60)
        return compile_cubin(*arguments, **defines)

    monkeypatch.setattr(kernel, "compile_cubin", compile_when_released)
    monkeypatch.setattr(kernel, "_properties", lambda _: SimpleNamespace(major=8, minor=6))
    good, broken = kernel.Kernel(source, "fill", EXTRA=1), kernel.Kernel(source, "fill")
    kernel.compile_in_background([good], torch.device("cpu"))
    kernel.compile_in_background([good, good, broken], torch.device("cuda", 0))
    released.set()
    assert started.acquire(timeout=60) and started.acquire(timeout=60)
    assert kernel._cubin(source, (("EXTRA", 1),), "sm_86") == compile_cubin(
        source, "sm_86", EXTRA=1
    )
    with pytest.raises(SplatlabError, match='"EXTRA" is undefined'):
        kernel._cubin(source, (), "sm_86")
    assert len(threads) == 2 and threading.current_thread() not in threads
