"""Text as Windows and other tools write it."""

import codecs
import io
import math
import re
from collections.abc import Iterator
from pathlib import Path

from splatlab.data import limits
from splatlab.errors import SplatlabError

_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# Microsoft's C library prints "-nan(ind)" and, in older versions, "1.#QNAN" or "-1.#INF".
_WINDOWS_NAN = re.compile(r"[+-]?(nan\(\w*\)|1\.#(ind|inf|[qs]nan)\d*)", re.IGNORECASE)


def decode_text(data: bytes) -> str:
    """UTF-8 where it is valid, and else the Western code page of Windows."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def decode_bytes(data: bytes) -> str:
    """A whole file's text, without its byte-order mark."""
    if data.startswith(_UTF16_MARKS):
        return data.decode("utf-16", errors="replace")
    return decode_text(data.removeprefix(codecs.BOM_UTF8))


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a file with any line endings, in UTF-8, UTF-16 or Windows-1252."""
    with path.open("rb") as file:
        is_utf16 = file.read(2) in _UTF16_MARKS
        file.seek(0)
        encoding, errors = ("utf-16", "replace") if is_utf16 else ("utf-8-sig", "surrogateescape")
        with io.TextIOWrapper(file, encoding, errors) as text:
            while line := text.readline(limits.MAX_LINE_BYTES + 1):
                limits.check_count(len(line), limits.MAX_LINE_BYTES, "bytes in a line", path)
                yield line if line.isascii() else decode_text(line.encode(errors="surrogateescape"))


def to_float(word: str) -> float:
    """Errors leave the place to the caller."""
    try:
        return float(word)
    except ValueError:
        if _WINDOWS_NAN.fullmatch(word):
            return math.nan
        hint = "; decimals take a point" if re.fullmatch(r"-?\d+,\d+\S*", word) else ""
        raise SplatlabError(f"{word[:40]!r} is not a number{hint}") from None


def to_int(word: str) -> int:
    value = to_float(word)  # some exporters write sizes and ids as "1920.0"
    if not value.is_integer():
        raise SplatlabError(f"{word[:40]!r} is not a whole number")
    return int(value)
