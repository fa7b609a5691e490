"""zlib's CRC-32 in parts, since one thread would take most of a minute over a large scene."""

import zlib
from functools import lru_cache
from pathlib import Path

from splatlab.threads import map_ahead

_BLOCK_BYTES = 2**22
# Polynomials over GF(2), with the bits in zlib's order.
_MODULUS, _ONE, _X_TO_THE_8 = 0xEDB88320, 1 << 31, 1 << 23


def file_crc(path: Path, start: int, size: int) -> int:
    """Of `size` bytes from `start`."""

    def of_block(offset: int) -> tuple[int, int]:
        with path.open("rb") as file:
            file.seek(start + offset)
            block = file.read(min(_BLOCK_BYTES, size - offset))
        return zlib.crc32(block), len(block)

    crc = 0
    mapped = map_ahead if size > _BLOCK_BYTES else map
    for block_crc, block_size in mapped(of_block, range(0, size, _BLOCK_BYTES)):
        crc = joined_crc(crc, block_crc, block_size)
    return crc


def joined_crc(first: int, second: int, second_size: int) -> int:
    """Of two byte strings in a row, from that of each: zlib's `crc32_combine`."""
    return _product(first, _shift(second_size)) ^ second


@lru_cache(maxsize=256)
def _shift(size: int) -> int:
    """x to the power of the bits in `size` bytes."""
    if size == 0:
        return _ONE
    half = _shift(size // 2)
    return _product(_product(half, half), _X_TO_THE_8 if size % 2 else _ONE)


def _product(a: int, b: int) -> int:
    product = 0
    for power in range(32):
        if a & _ONE >> power:
            product ^= b
        b = b >> 1 ^ (_MODULUS if b & 1 else 0)
    return product
