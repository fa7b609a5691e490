"""Runs the CUDA sources on CPU tensors, so that kernels are tested without a GPU.

g++ compiles a source against the headers in `include/`. Each thread of a block is a fiber, and
blocks run one after another. This checks arithmetic, indexing, alignment and barriers. It says
nothing of speed or of races between blocks, and skips whatever is under `#ifdef __CUDA_ARCH__`.
"""

import ctypes
import hashlib
import re
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch

from splatlab.files import replacing
from splatlab.ops import kernel
from splatlab.ops.compiler import macro_options, source_path
from splatlab.ops.signature import SIGNATURE, without_comments

INCLUDE = Path(__file__).parent / "include"
CACHE = Path(__file__).parents[2] / ".emulator_cache"
FLAGS = "-std=c++17 -O1 -fPIC -fwrapv -fno-strict-aliasing -fno-gnu-unique -fsanitize=alignment -w"
CARD = SimpleNamespace(multi_processor_count=2)

DYNAMIC_SHARED = re.compile(
    r"extern\s+(?:__align__\(\w+\)\s+)?__shared__\s+([^;]+?)(\w+)\s*\[\s*\]"
)


class KernelFault(RuntimeError):
    """An assertion, a trap, a deadlock or a misuse that a GPU would not forgive."""


@contextmanager
def emulated():
    """Inside this block, a `Kernel` given CPU tensors runs in the emulator."""
    on_gpu, properties = kernel.Kernel._launch, kernel._properties

    def launch(self, device, *args):
        (on_gpu if device is not None and device.type != "cpu" else _launch)(self, device, *args)

    with (
        patch.object(kernel.Kernel, "_launch", launch),
        patch.object(kernel, "_properties", lambda d: CARD if d.type == "cpu" else properties(d)),
    ):
        yield torch.device("cpu")


def _launch(self, device, grid, block, shared, values):
    library = _library(source_path(self.file), tuple(macro_options(self.defines)))
    arguments = kernel.Arguments(self.parameters, library[f"emulator_size_{self.name}"])
    arguments.pack(values)
    run = library[f"emulator_run_{self.name}"]
    run.restype = ctypes.c_char_p
    if fault := run((ctypes.c_int * 7)(*grid, *block, shared), ctypes.c_void_p(arguments.address)):
        raise KernelFault(f"{self.name}: {fault.decode()}")


@cache
def _library(source, macros):
    texts = {p.name: _translate(p.read_text()) for p in [source, *source.parent.glob("*.cuh")]}
    shim = [path.read_text() for path in sorted(INCLUDE.iterdir())]
    key = hashlib.sha256(repr((sorted(texts.items()), shim, macros, FLAGS)).encode()).hexdigest()
    library = CACHE / f"{source.stem}-{key[:24]}.so"
    if not library.exists():
        CACHE.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory() as folder, replacing(library) as scratch:
            for name, text in texts.items():
                Path(folder, name).write_text(text)
            includes = [f"-I{_precompiled(*shim)}", f"-I{INCLUDE}", "-include", "intrinsics.h"]
            _gxx(folder, *FLAGS.split(), *macros, *includes, "-xc++", "-c", source.name, "-oa.o")
            # Linked apart, so that the sanitizer calls our handler and needs no runtime library.
            _gxx(folder, "-shared", "-Wl,-Bsymbolic,--no-undefined", "a.o", "-o", scratch)
    return ctypes.PyDLL(str(library))  # keeps the GIL: the emulator's state is global


def _precompiled(*shim):
    """A folder with the shim as a precompiled header. A g++ that it does not suit ignores it."""
    key = hashlib.sha256(repr((shim, FLAGS)).encode()).hexdigest()
    header = CACHE / f"shim-{key[:24]}" / "intrinsics.h.gch"
    if not header.exists():
        header.parent.mkdir(exist_ok=True)
        with replacing(header) as scratch:
            _gxx(INCLUDE, *FLAGS.split(), "-xc++-header", "intrinsics.h", "-o", scratch)
    return header.parent


def _translate(source):
    """Rewrite what macros cannot, and keep the line numbers."""

    def with_entry(match):
        return f"{' '.join(match[0].split())}; EMULATOR_ENTRY({match['name']}) {match[0]}"

    def as_pointer(match):
        element = re.sub(r"__align__\(\w+\)|alignas\(\w+\)", "", match[1])
        return f"static {element}* const {match[2]} = ({element}*)emulator::dynamic_shared"

    return SIGNATURE.sub(with_entry, DYNAMIC_SHARED.sub(as_pointer, without_comments(source)))


def _gxx(folder, *args):
    result = subprocess.run(["g++", *args], cwd=folder, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"g++ cannot build the kernel for the emulator:\n{result.stderr}")
