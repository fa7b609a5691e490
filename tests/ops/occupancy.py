"""How many warps of a compiled kernel fit on one multiprocessor, by NVIDIA's published limits."""

import io
import math
import struct
from typing import NamedTuple

from elftools.elf.elffile import ELFFile

_REGISTERS, _MAX_THREADS = 0x2F, 0x05  # attributes in a cubin's .nv.info sections


class Limits(NamedTuple):
    warps: int
    blocks: int
    shared_kib: int
    shared_unit: int  # bytes
    reserved: int  # bytes of shared memory that the system takes for each block


LIMITS = {
    "sm_75": Limits(32, 16, 64, 256, 0),
    "sm_86": Limits(48, 16, 100, 128, 1024),
    "sm_89": Limits(48, 24, 100, 128, 1024),
    "sm_90": Limits(64, 32, 228, 128, 1024),
    "sm_120": Limits(48, 24, 100, 128, 1024),
}


class Usage(NamedTuple):
    threads: int  # of a block, by `__launch_bounds__`
    registers: int  # of a thread
    shared: int  # static bytes of a block

    def resident_warps(self, limits):
        warps = math.ceil(self.threads / 32)
        by_registers = 4 * (16384 // _rounded_up(32 * self.registers, 256))  # four partitions
        shared = _rounded_up(self.shared + limits.reserved, limits.shared_unit)
        by_shared = 1024 * limits.shared_kib // max(shared, 1)
        return warps * min(min(limits.warps, by_registers) // warps, by_shared, limits.blocks)


def usage_of(cubin, name):
    elf = ELFFile(io.BytesIO(cubin))
    symbols = [symbol.name for symbol in elf.get_section_by_name(".symtab").iter_symbols()]
    registers = dict(_attributes(elf, ".nv.info", _REGISTERS))[symbols.index(name)]
    bounds = next(_attributes(elf, f".nv.info.{name}", _MAX_THREADS), [256])
    shared = elf.get_section_by_name(f".nv.shared.{name}")
    # From sm_90 on, the section includes what the system reserves.
    reserved = 1024 if any(symbol.startswith(".nv.reservedSmem") for symbol in symbols) else 0
    return Usage(
        math.prod(bounds), registers, max(shared["sh_size"] - reserved, 0) if shared else 0
    )


def _attributes(elf, section, wanted):
    stream = io.BytesIO(elf.get_section_by_name(section).data())
    while header := stream.read(4):
        form, attribute, size = struct.unpack("<BBH", header)
        payload = stream.read(size if form == 4 else 0)
        if attribute == wanted:
            yield struct.unpack(f"<{len(payload) // 4}I", payload)


def _rounded_up(value, unit):
    return unit * math.ceil(value / unit)
