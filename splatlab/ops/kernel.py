"""Launches the kernels of `csrc/` on torch tensors.

    scale = Kernel("scale.cu", "scale", BLOCK=256)   # nothing is read or compiled yet
    scale(blocks, 256, tensor, 2.0, tensor.numel())

A launch goes to torch's current stream, never synchronises, and can be captured in a CUDA graph.
"""

import ctypes
import os
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from splatlab.errors import SplatlabError
from splatlab.ops.compiler import Define, compile_cubin, source_path
from splatlab.ops.gpu import driver
from splatlab.ops.signature import POINTER, STRUCT, Parameter, layout, read_parameters

Shape = int | Sequence[int]
Shape3 = tuple[int, ...]

_MAX_COMPILE_THREADS = 8

_compile_seconds = 0.0
_background: dict[tuple[str | Path, tuple, str], Future[bytes]] = {}  # by file, macros and arch


def compile_seconds() -> float:
    """The time that this process has waited for kernels to compile and load."""
    return _compile_seconds


def compile_in_background(kernels: Iterable["Kernel"], device: torch.device) -> None:
    """Start compiling `kernels` for `device` in threads, and return at once.

    A first launch waits only for its own kernel, and raises its error if it has one. NVRTC releases
    the GIL, so this overlaps with loading photos. On the CPU it does nothing.
    """
    if device.type != "cuda":
        return
    arch = _architecture(device)
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_COMPILE_THREADS), "nvrtc")
    for kernel in kernels:
        key = (kernel.file, tuple(sorted(kernel.defines.items())), arch)
        if key not in _background:
            _background[key] = pool.submit(compile_cubin, kernel.file, arch, **kernel.defines)
    pool.shutdown(wait=False)


def sm_count(device: torch.device) -> int:
    """The number of multiprocessors, to size a persistent grid."""
    return _properties(device).multi_processor_count


def address_of(tensor: Tensor | None) -> int:
    """For a pointer within a struct."""
    return 0 if tensor is None else tensor.data_ptr()


class Kernel:
    """The function `extern "C" __global__ void name(...)` in `file`, with macros `defines`.

    Its signature says how arguments are checked and packed. A pointer takes a contiguous tensor
    of the matching dtype (any dtype for `void*` or a macro), or None for null. A struct passed by
    value takes `bytes`. Shapes are for the caller to check.
    """

    def __init__(self, file: str | Path, name: str, /, **defines: Define) -> None:
        self.file, self.name, self.defines = file, name, defines
        self._functions: dict[torch.device, _Function] = {}

    @cached_property
    def parameters(self) -> list[Parameter]:
        return read_parameters(source_path(self.file).read_text("utf-8"), self.name)

    @cached_property
    def _pointers(self) -> list[tuple[int, tuple[torch.dtype, ...], int]]:
        numbered = enumerate(self.parameters)
        return [(i, p.dtypes, p.alignment) for i, p in numbered if p.code == POINTER]

    def __call__(self, grid: Shape, block: Shape, *args: Any, shared: int = 0) -> None:
        """Launch `grid` blocks of `block` threads, with `shared` bytes of dynamic shared memory."""
        if len(args) != len(self.parameters):
            names = ", ".join(p.name for p in self.parameters)
            raise TypeError(f"{self.name}({names}) got {len(args)} arguments")
        values, device = list(args), None
        for index, dtypes, alignment in self._pointers:
            tensor = args[index]
            if tensor is None:
                values[index] = 0
                continue
            if not isinstance(tensor, Tensor):
                raise self._refusal(index, tensor, device)
            values[index] = address = tensor.data_ptr()
            if device is None:
                device = tensor.device
            if (
                (dtypes and tensor.dtype not in dtypes)
                or not tensor.is_contiguous()
                or address % alignment
                or tensor.device != device
            ):
                raise self._refusal(index, tensor, device)
        grid = (grid, 1, 1) if isinstance(grid, int) else (*grid, 1, 1)[:3]
        block = (block, 1, 1) if isinstance(block, int) else (*block, 1, 1)[:3]
        if 0 not in grid:
            self._launch(device, grid, block, shared, values)

    def _launch(
        self, device: torch.device | None, grid: Shape3, block: Shape3, shared: int, values: list
    ) -> None:
        if device is None:
            device = torch.device("cuda", torch.cuda.current_device())
        function = self._functions.get(device)
        if function is None:
            if device.type != "cuda":
                raise SplatlabError(f"The kernel {self.name} needs CUDA tensors, not {device} ones")
            defines = tuple(sorted(self.defines.items()))
            function = _function(self.file, defines, self.name, tuple(self.parameters), device)
            self._functions[device] = function
        function.launch(grid, block, shared, values)

    def _refusal(self, index: int, value: object, device: torch.device | None) -> Exception:
        parameter = self.parameters[index]
        subject = f"`{parameter.name}` of the kernel {self.name} must be"
        if not isinstance(value, Tensor):
            return TypeError(f"{subject} a tensor or None, not {type(value).__name__}")
        if parameter.dtypes and value.dtype not in parameter.dtypes:
            return SplatlabError(f"{subject} {parameter.dtypes[0]}, not {value.dtype}")
        if value.device != device:
            return SplatlabError(f"{subject} on {device} like the others, not on {value.device}")
        if not value.is_contiguous():
            return SplatlabError(f"{subject} contiguous")
        return SplatlabError(f"{subject} aligned to {parameter.alignment} bytes")


class Arguments:
    """A kernel's packed arguments, and the array of pointers to them that a launch takes."""

    def __init__(self, parameters: Sequence[Parameter], size_of: Callable[[int], int]) -> None:
        self._parameters = parameters
        self._structs = {i: size_of(i) for i, p in enumerate(parameters) if p.code == STRUCT}
        self._format, offsets = layout(parameters, list(self._structs.values()))
        self._buffer = ctypes.create_string_buffer(self._format.size)
        base = ctypes.addressof(self._buffer)
        self._pointers = (ctypes.c_void_p * len(offsets))(*(base + offset for offset in offsets))
        self.address = ctypes.addressof(self._pointers)

    def pack(self, values: list) -> None:
        for index, size in self._structs.items():
            # `struct.pack` leaves out a C struct's trailing padding.
            if not isinstance(values[index], bytes) or not size - 8 < len(values[index]) <= size:
                raise TypeError(f"`{self._parameters[index].name}` takes {size} bytes")
        try:
            self._format.pack_into(self._buffer, 0, *values)
        except struct.error as error:
            given = {p.name: v for p, v in zip(self._parameters, values, strict=True)}
            raise TypeError(f"Bad scalar argument ({error}) among {given}") from error


class _Function:
    """A kernel loaded on one device."""

    def __init__(self, module: Any, name: str, parameters: Sequence[Parameter], index: int) -> None:
        self._name, self._index = name, index
        self._context = int(primary_context(index))
        (self._handle,) = _checked(driver().cuModuleGetFunction(module, name.encode()), name)
        self._arguments = Arguments(
            parameters, lambda i: _checked(driver().cuFuncGetParamInfo(self._handle, i), name)[1]
        )
        self._shared_limit = 0
        self._lock = threading.Lock()  # the driver reads the arguments with the GIL released

    def launch(self, grid: Shape3, block: Shape3, shared: int, values: list) -> None:
        # Another device may be current, or, in a thread that has not used CUDA yet, none.
        if int(driver().cuCtxGetCurrent()[1]) != self._context:
            with _current(self._index):
                return self.launch(grid, block, shared, values)
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        with self._lock:
            if shared > self._shared_limit:
                self._allow_shared(shared)
            self._arguments.pack(values)
            result = driver().cuLaunchKernel(
                self._handle, *grid, *block, shared, stream, self._arguments.address, 0
            )
        if result[0]:
            _checked(result, f"{self._name}<<<{grid}, {block}, {shared}>>>")

    def _allow_shared(self, size: int) -> None:
        attribute = driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        result = driver().cuFuncSetAttribute(self._handle, attribute, size)
        _checked(result, f"{size} bytes of shared memory for {self._name}")
        self._shared_limit = size


@cache
def _function(
    file: str | Path, defines: tuple, name: str, parameters: tuple, device: torch.device
) -> _Function:
    global _compile_seconds
    start = time.perf_counter()
    with _current(device.index):
        function = _Function(_module(file, defines, device), name, parameters, device.index)
    _compile_seconds += time.perf_counter() - start
    return function


@cache
def _module(file: str | Path, defines: tuple, device: torch.device) -> Any:
    cubin = _cubin(file, defines, _architecture(device))
    return _checked(driver().cuModuleLoadData(cubin), str(file))[0]


def _cubin(file: str | Path, defines: tuple, arch: str) -> bytes:
    started = _background.get((file, defines, arch))
    if started is None or started.cancel():  # a launch does not queue behind other kernels
        return compile_cubin(file, arch, **dict(defines))
    return started.result()


def _architecture(device: torch.device) -> str:
    gpu = _properties(device)
    return f"sm_{gpu.major}{gpu.minor}"


@cache
def _properties(device: torch.device) -> Any:
    return torch.cuda.get_device_properties(device)


@cache
def primary_context(index: int) -> Any:
    """The context that torch uses."""
    _checked(driver().cuInit(0), "the driver")
    (device,) = _checked(driver().cuDeviceGet(index), f"device {index}")
    return _checked(driver().cuDevicePrimaryCtxRetain(device), f"device {index}")[0]


@contextmanager
def _current(index: int) -> Iterator[None]:
    _checked(driver().cuCtxPushCurrent(primary_context(index)), f"device {index}")
    try:
        yield
    finally:
        driver().cuCtxPopCurrent()


def _checked(result: tuple[Any, ...], subject: str) -> tuple[Any, ...]:
    if result[0] == driver().CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(f"CUDA ran out of memory on {subject}")
    if result[0]:
        raise RuntimeError(f"CUDA failed with {result[0].name} on {subject}")
    return result[1:]
