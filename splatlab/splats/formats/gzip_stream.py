"""One gzip stream, deflated in threads as pigz does. Readers of SPZ take no second member."""

import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from splatlab.crc import joined_crc
from splatlab.threads import map_ahead

GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\x04\xff"  # no name, no date, the fastest level
_LAST_BLOCK = b"\x03\0"  # an empty one
_PART_BYTES = 2**20


def write_gzip(file: BinaryIO, parts: Iterable[bytes]) -> None:
    crc = size = 0
    file.write(GZIP_HEADER)
    for blocks, part_crc, part_size in map_ahead(_deflated, _even(parts)):
        file.write(blocks)
        crc, size = joined_crc(crc, part_crc, part_size), size + part_size
    file.write(_LAST_BLOCK + struct.pack("<II", crc, size % 2**32))


def _even(parts: Iterable[bytes]) -> Iterator[bytes]:
    """So that the file depends on the content alone, and not on how that was cut."""
    rest = b""
    for part in parts:
        rest += part
        while len(rest) >= _PART_BYTES:
            yield rest[:_PART_BYTES]
            rest = rest[_PART_BYTES:]
    yield rest


def _deflated(part: bytes) -> tuple[bytes, int, int]:
    """Blocks that end at a whole byte, so that others can follow, and the part's CRC and size."""
    deflate = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=-zlib.MAX_WBITS)
    return deflate.compress(part) + deflate.flush(zlib.Z_SYNC_FLUSH), zlib.crc32(part), len(part)
