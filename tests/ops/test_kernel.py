import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from splatlab.errors import SplatlabError
from splatlab.ops.kernel import Kernel, compile_seconds, sm_count
from tests.emulator import KernelFault, emulated

PROBES = Path(__file__).with_name("probes.cu")
scale, echo, reverse = (Kernel(PROBES, name) for name in ("scale", "echo", "reverse"))


@pytest.mark.parametrize(
    "dtype, ctype", [(torch.float16, "__half"), (torch.bfloat16, "__nv_bfloat16")]
)
def test_macros_reach_the_source(kernel_device, dtype, ctype):
    values = torch.randn(300, device=kernel_device).to(dtype)
    out = torch.empty_like(values)
    Kernel(PROBES, "scale", ELEMENT=ctype, FACTOR=3)(3, 128, values, out, 300)
    assert torch.equal(out, values * 3)


@pytest.mark.parametrize("null", [False, True])
def test_every_kind_of_argument_arrives(kernel_device, null):
    four = torch.tensor([5.0, 6, 7, 8], device=kernel_device)
    out = torch.empty(10, dtype=torch.float64, device=kernel_device)
    record = struct.pack("Pf", four.data_ptr(), 0.25)
    echo(1, 1, True, 0.1, -3, -(2**40), 2**32 - 1, record, 2**63, 1.5, None if null else four, out)
    assert out.tolist() == [1, 0.1, -3, -(2**40), 2**32 - 1, 5, 0.25, 2**63, 1.5, -1 if null else 8]


@pytest.mark.parametrize(
    "grid, block, threads", [(3, 5, 15), ((2, 3), (7, 5), 210), ((2, 1, 2), (3, 4, 5), 240)]
)
def test_each_thread_runs_once(kernel_device, grid, block, threads):
    counts = torch.zeros(300, dtype=torch.int32, device=kernel_device)
    kernel = Kernel(PROBES, "count_threads")
    kernel(grid, block, counts)
    kernel(0, block, counts)
    kernel((4, 0), block, counts)
    assert counts.tolist() == [1] * threads + [0] * (300 - threads)


def test_dynamic_shared_memory_above_48_kb(kernel_device):
    for count in (100, 15_000, 200):
        values = torch.arange(float(count), device=kernel_device)
        reverse(1, 96, values, count, shared=4 * count)
        assert torch.equal(values.cpu(), torch.arange(float(count)).flip(0))


def test_collectives(kernel_device):
    values = torch.randint(9, (64,), generator=torch.Generator().manual_seed(0)).int()
    values[40] = 9
    out = torch.zeros(64, 12, dtype=torch.int32, device=kernel_device)
    Kernel(PROBES, "collectives")(1, 64, values.to(kernel_device), out)
    v = values.tolist()
    for i, row in enumerate(out.tolist()):
        warp = v[i // 32 * 32 :][:32]
        assert row == [
            v[i // 8 * 8 + 3],
            v[i - 2 if i % 32 >= 2 else i],
            v[i + 5 if i % 16 < 11 else i],
            v[i ^ 9],
            sum(x > 4 for x in warp),
            warp.count(v[i]),
            1 if i >= 32 else 2,
            warp[31 if i & 16 else 0],
            sum(x > 4 for x in v),
            1,
            v[63 - i],
            20 if i % 32 < 20 else 0,
        ]


def test_launches_from_many_threads(kernel_device):
    values = torch.arange(8.0, device=kernel_device)[:, None].repeat(1, 100)
    out = torch.zeros_like(values)
    pairs = list(zip(values, out, strict=True))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda pair: scale(1, 128, *pair, 100), pairs))
    assert torch.equal(out, 2 * values)


def test_bad_arguments_are_named(kernel_device):
    floats = torch.zeros(8, device=kernel_device)
    good = [True, 0.0, 0, 0, 0, bytes(16), 0, 0.0, floats, floats.double()]
    for index, value, error, message in [
        (9, floats, SplatlabError, "`out` .* torch.float64, not torch.float32"),
        (8, floats[::2], SplatlabError, "`maybe` .* contiguous"),
        (8, floats[1:], SplatlabError, "`maybe` .* aligned to 16 bytes"),
        (9, floats.double().to("meta"), SplatlabError, "`out` .* not on meta"),
        (8, 3, TypeError, "`maybe` .* a tensor or None"),
        (5, bytes(8), TypeError, "`f` takes 16 bytes"),
        (5, bytes(20), TypeError, "`f` takes 16 bytes"),
        (2, 2**31, TypeError, "Bad scalar"),
        (2, 0.5, TypeError, "Bad scalar"),
    ]:
        with pytest.raises(error, match=message):
            echo(1, 1, *good[:index], value, *good[index + 1 :])
    with pytest.raises(TypeError, match="got 9 arguments"):
        echo(1, 1, *good[:9])


def test_cpu_tensors_are_refused():
    with pytest.raises(SplatlabError, match="needs CUDA tensors"):
        scale(1, 1, torch.zeros(1), torch.zeros(1), 1)


def test_an_unknown_kernel_is_named_at_its_first_launch():
    kernel = Kernel(PROBES, "absent")
    with pytest.raises(LookupError, match="absent"):
        kernel(1, 1)


def test_sm_count(kernel_device):
    assert sm_count(kernel_device) >= 2


@pytest.mark.parametrize(
    "how, message",
    [(0, "`how != 0` failed at probes.cu"), (1, "trap"), (2, "misaligned"), (3, "deadlock")],
)
def test_the_emulator_reports_faults_and_goes_on(how, message):
    misbehave = Kernel(PROBES, "misbehave")
    with emulated():
        with pytest.raises(KernelFault, match=message):
            misbehave(2, 64, torch.zeros(8), how)
        misbehave(2, 64, torch.zeros(8), 4)


def test_the_emulator_reports_bad_launches():
    with emulated():
        with pytest.raises(KernelFault, match="past the dynamic shared memory"):
            reverse(1, 32, torch.zeros(10), 10, shared=36)
        with pytest.raises(KernelFault, match="invalid launch"):
            reverse(1, 2048, torch.zeros(10), 10, shared=40)


@pytest.mark.gpu
def test_a_launch_is_captured_from_the_current_stream():
    values = torch.ones(100, device="cuda")
    out = torch.zeros_like(values)
    scale(1, 128, values, out, 100)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scale(1, 128, values, out, 100)
    values.fill_(5)
    graph.replay()
    assert out.tolist() == [10] * 100


@pytest.mark.gpu
def test_only_the_first_launch_counts_as_compiling():
    values, kernel = torch.ones(1, device="cuda"), Kernel(PROBES, "scale", FACTOR=7)
    totals = [compile_seconds()]
    for _ in range(2):
        kernel(1, 1, values, values.clone(), 1)
        totals.append(compile_seconds())
    assert totals[0] < totals[1] == totals[2]
