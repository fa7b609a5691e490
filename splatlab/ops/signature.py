"""Reads a kernel's parameters from its CUDA source, so that they are stated only once."""

import re
from collections.abc import Sequence
from itertools import accumulate
from struct import Struct
from typing import NamedTuple

import torch

SIGNATURE = re.compile(
    r'extern\s+"C"\s+__global__\s+void\s+(?:__launch_bounds__\s*\([^{;]*?\)\s*)?'
    r"(?!__launch_bounds__)(?P<name>\w+)\s*\((?P<parameters>[^()]*)\)(?=\s*\{)"
)
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_QUALIFIERS = {"const", "volatile", "__restrict__", "__restrict", "__grid_constant__", "struct"}

# C type: its `struct` code as a scalar, and the dtypes that a pointer to it accepts.
_TYPES = {
    "bool": ("?", (torch.bool,)),
    "char": ("b", (torch.int8,)),
    "signed char": ("b", (torch.int8,)),
    "unsigned char": ("B", (torch.uint8,)),
    "short": ("h", (torch.int16,)),
    "unsigned short": ("H", (torch.int16, torch.uint16)),
    "int": ("i", (torch.int32,)),
    "unsigned": ("I", (torch.int32, torch.uint32)),
    "unsigned int": ("I", (torch.int32, torch.uint32)),
    "long long": ("q", (torch.int64,)),
    "unsigned long long": ("Q", (torch.int64, torch.uint64)),
    "float": ("f", (torch.float32,)),
    "double": ("d", (torch.float64,)),
    "__half": ("e", (torch.float16,)),
    "__nv_bfloat16": ("", (torch.bfloat16,)),
}
_VECTOR_ELEMENTS = {
    "uchar": "unsigned char",
    "ushort": "unsigned short",
    "uint": "unsigned",
    "longlong": "long long",
    "ulonglong": "unsigned long long",
}
POINTER, STRUCT = "P", ""


class Parameter(NamedTuple):
    name: str
    code: str  # POINTER, STRUCT, or a scalar's code in the `struct` module
    dtypes: tuple[torch.dtype, ...] = ()  # that a pointer accepts; none means any
    alignment: int = 1  # in bytes, that a pointer needs


def without_comments(source: str) -> str:
    """Lines keep their numbers."""
    return _COMMENT.sub(lambda match: " " + "\n" * match[0].count("\n"), source)


def read_parameters(source: str, name: str) -> list[Parameter]:
    for match in SIGNATURE.finditer(without_comments(source)):
        if match["name"] == name:
            return [_parameter(text) for text in match["parameters"].split(",") if text.strip()]
    raise LookupError(f'The source defines no `extern "C" __global__ void {name}(...)`')


def layout(
    parameters: Sequence[Parameter], struct_sizes: Sequence[int]
) -> tuple[Struct, list[int]]:
    """How to pack the arguments into one buffer, and the offset of each."""
    sizes = iter(struct_sizes)
    codes = [p.code or f"{next(sizes)}s" for p in parameters]
    # "0q" pads to 8 bytes, which aligns every scalar.
    slots = [f"{code}0q" for code in codes]
    offsets = list(accumulate((Struct(slot).size for slot in slots), initial=0))
    return Struct("".join(slots)), offsets[:-1]


def _parameter(declaration: str) -> Parameter:
    *words, name = (w for w in re.findall(r"\w+", declaration) if w not in _QUALIFIERS)
    ctype = " ".join(words)
    if "*" not in declaration:
        return Parameter(name, _TYPES[ctype][0] if ctype in _TYPES else STRUCT)
    lanes = 1
    if vector := re.fullmatch(r"(\w+)([234])", ctype):
        ctype, lanes = _VECTOR_ELEMENTS.get(vector[1], vector[1]), int(vector[2])
    if ctype not in _TYPES or declaration.count("*") > 1:
        return Parameter(name, POINTER)
    dtypes = _TYPES[ctype][1]
    alignment = dtypes[0].itemsize * (1 if lanes == 3 else lanes)
    return Parameter(name, POINTER, dtypes, min(alignment, 16))
