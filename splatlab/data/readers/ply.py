"""The vertices of a PLY file, and the point cloud that they describe."""

import mmap
import warnings
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from splatlab.data import limits
from splatlab.data.readers.capture import NO_POINTS, Points
from splatlab.data.readers.text import to_float
from splatlab.errors import SplatlabError
from splatlab.geometry.sh import DC

_MAX_HEADER_LINES = 1000
_SH_DC = ("f_dc_0", "f_dc_1", "f_dc_2")
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_TYPES = {
    name: code
    for code, names in {
        "i1": "char int8",
        "u1": "uchar uint8",
        "i2": "short int16",
        "u2": "ushort uint16",
        "i4": "int int32",
        "u4": "uint uint32",
        "f4": "float float32",
        "f8": "double float64",
    }.items()
    for name in names.split()
}


class Vertices(NamedTuple):
    table: np.ndarray  # [N], with a field for each property; from text, all are float64
    types: dict[str, str]  # each property's numpy code, as the header declares it


def read_ply_points(path: Path) -> Points:
    table, types = read_vertices(path, "points")
    if not len(table):
        return NO_POINTS
    with np.errstate(all="ignore"):
        xyz = np.column_stack([table[axis] for axis in "xyz"]).astype(np.float64)
        return Points(xyz, _colors(table, types))


def read_vertices(path: Path, noun: str) -> Vertices:
    """They have at least x, y and z. Errors call them `noun`."""
    try:
        with path.open("rb") as file:
            encoding, count, types = _read_header(file)
            layout = np.dtype([(name, _BYTE_ORDERS[encoding] + types[name]) for name in types])
            smallest = 2 * len(types) - 1 if encoding == "ascii" else layout.itemsize
            if count * smallest > path.stat().st_size - file.tell():
                raise SplatlabError(f"the file is cut off: its {count:,} {noun} do not fit in it")
            limits.check_count(count, limits.MAX_POINTS, noun, "the header")
            if encoding != "ascii":
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)  # it may be huge
                return Vertices(np.frombuffer(mapped, layout, count, file.tell()), types)
            table = _read_ascii(file, count, list(types))
            if len(table) < count:
                raise SplatlabError(
                    f"the file is cut off: it has {len(table):,} of {count:,} {noun}"
                )
            return Vertices(table, types)
    except OSError as error:
        raise SplatlabError(f"Cannot read {path}: {error.strerror}.") from error
    except SplatlabError as error:
        raise SplatlabError(f"{path}: {error}.") from None


def _read_header(file: BinaryIO) -> tuple[str, int, dict[str, str]]:
    """The encoding, the number of vertices and their properties' types."""
    if file.readline(16).strip().removeprefix(b"\xef\xbb\xbf") != b"ply":
        raise SplatlabError("not a PLY file")
    encoding, element, count = "", "", None
    types: dict[str, str] = {}
    for number in range(2, _MAX_HEADER_LINES):
        match file.readline(limits.MAX_NAME_BYTES).decode("ascii", "replace").split():
            case ["format", encoding, _]:
                pass
            case ["element", "chunk", _]:
                raise SplatlabError(
                    "this is a compressed PLY. Unpack it with `splat-transform IN.ply OUT.ply`"
                )
            case ["element", element, size] if size.isdigit() and len(size) < 20:
                if element == "vertex":
                    count = int(size)
                elif count is None and int(size):
                    raise SplatlabError(f"line {number}: the vertices must come first")
            case ["property", kind, name] if element == "vertex" and kind in _TYPES:
                if name in types:
                    raise SplatlabError(f"line {number}: a second property {name}")
                types[name] = _TYPES[kind]
            case ["property", *_] if element == "vertex":
                raise SplatlabError(f"line {number}: vertices can only have plain numbers")
            case ["end_header"]:
                if encoding not in _BYTE_ORDERS or count is None or not {*"xyz"} <= types.keys():
                    raise SplatlabError("the header needs a format, and vertices with x, y and z")
                return encoding, count, types
    raise SplatlabError("the header has no end")


def _read_ascii(file: BinaryIO, count: int, names: list[str]) -> np.ndarray:
    layout = [(name, "f8") for name in names]
    try:
        with warnings.catch_warnings(action="ignore"):  # about blank lines
            return np.loadtxt(
                file, layout, converters=to_float, max_rows=count, ndmin=1, encoding="latin-1"
            )
    except ValueError as error:
        raise SplatlabError(f"among the vertices, {error}".partition(";")[0]) from None


def _colors(table: np.ndarray, types: dict[str, str]) -> np.ndarray:
    for names in ("red green blue", "diffuse_red diffuse_green diffuse_blue", "r g b"):
        if all(name in types for name in names.split()):
            rgb = np.nan_to_num(np.column_stack([table[name] for name in names.split()]))
            kind = types[names.split()[0]]
            if kind.startswith("f") and rgb.max() <= 1:
                rgb = rgb * 255
            elif kind == "u2" and rgb.max() > 255:
                rgb = rgb / 257
            return rgb.astype(np.float32).clip(0, 255).round().astype(np.uint8)
    if all(name in types for name in _SH_DC):  # a trained splat file
        rgb = np.nan_to_num(np.column_stack([table[name] for name in _SH_DC])) * DC + 0.5
        return (255 * rgb.clip(0, 1)).round().astype(np.uint8)
    return np.full((len(table), 3), 128, np.uint8)
