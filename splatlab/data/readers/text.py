"""Text as Windows and other tools write it."""

import codecs
import math
import re

import charset_normalizer

from splatlab.errors import SplatlabError

_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]
# Microsoft's C library prints "-nan(ind)" and, in older versions, "1.#QNAN" or "-1.#INF".
_WINDOWS_NAN = re.compile(r"[+-]?(nan\(\w*\)|1\.#(ind|inf|[qs]nan)\d*)", re.IGNORECASE)


def decode_text(data: bytes) -> str:
    """In the first of the encodings that fits, without a byte-order mark."""
    data = data.removeprefix(codecs.BOM_UTF8)
    # Names and numbers are no prose: with no sample to judge, the library does not guess at them.
    matches = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    return str(matches.best())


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
