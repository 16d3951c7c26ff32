"""How a kernel turns a code into its level, and the constants that it takes for that."""

import struct
from enum import Enum
from typing import Self

import torch

from qcompile.codegen.triton import layout
from qcompile.ir.encodings import Fp8Encoding, GroupedEncoding, LookupEncoding, TrellisEncoding, Zero
from qcompile.ir.encodings.levels import E2M1, E4M3

_MINIFLOATS = {E2M1: (2, 1), E4M3: (4, 3)}  # the bits of their exponents and mantissas


class Levels(Enum):
    """Where a weight's levels come from."""

    INTEGERS = "integers"  # the codes themselves, or what a trellis decodes them to
    FP8 = "fp8"
    REGISTERS = "registers"  # a table of sixteen 16-bit floats, written into the source. FP4 is one too
    MEMORY = "memory"  # a gather from the tensor "table"

    @classmethod
    def of(cls, weight: GroupedEncoding, dtype: torch.dtype) -> Self:
        """Choose for products in `dtype`. In float32, a table is held in 16 bits only if that changes no level."""
        if not layout.has_table(weight):
            return cls("fp8" if isinstance(weight, Fp8Encoding) else "integers")
        assert isinstance(weight, LookupEncoding)
        sizes = list(map(abs, weight.levels))
        fits = all(size <= 2**15 for size in sizes) and max(sizes) >= 2**-4  # the range of float16
        if not (weight.bits == 4 and weight.zero is Zero.IMPLIED and fits):
            return cls("memory")
        is_exact = struct.unpack("16e", struct.pack("16e", *weight.levels)) == weight.levels
        return cls("registers" if is_exact or dtype != torch.float32 else "memory")


def level_context(weight: GroupedEncoding, levels: Levels, dtype: torch.dtype) -> dict[str, object]:
    """What `levels.jinja` needs. A table in registers holds floats of `dtype`."""
    context: dict[str, object] = {"levels": levels.value, "level_dtype": dtype, "minifloat": None}
    if isinstance(weight, LookupEncoding) and levels is not Levels.MEMORY:
        context["minifloat"] = _MINIFLOATS.get(weight.levels)
        context["table"] = _table_constants(weight, dtype) if levels is Levels.REGISTERS else None
    return context


def _table_constants(weight: LookupEncoding, dtype: torch.dtype) -> dict[str, object]:
    """Sixteen levels in `dtype`, as four 64-bit words, and as four 32-bit words for each of their two bytes."""
    if dtype == torch.float16:
        table = struct.pack("<16e", *weight.levels)
    else:
        words = struct.unpack("16I", struct.pack("16f", *weight.levels))
        table = struct.pack("<16H", *((word + 0x7FFF + (word >> 16 & 1)) >> 16 for word in words))
    lows, highs = (struct.unpack("<4I", table[byte::2]) for byte in range(2))
    return {"quads": struct.unpack("<4Q", table), "bytes": {"low": lows, "high": highs}}


def trellis_constants(weight: TrellisEncoding) -> dict[str, object]:
    """The constants of `trellis.jinja`. A delay counts the steps of a plane's word, which are 8 columns apart."""
    parities = {
        name: [delay * weight.STRIDE // 8 for delay in range(taps.bit_length()) if taps >> delay & 1]
        for name, taps in zip(("z1", "z0"), weight.TAPS, strict=True)
    }
    delays = sorted({delay for each in parities.values() for delay in each})
    assert weight.STRIDE % 8 == 0 and delays[-1] < 16, "a chain must lie in one thread, and reach back one block"
    mirrors = len(weight.levels) > 8  # one lookup holds eight
    table = bytes(weight.levels[: len(weight.levels) // 2] if mirrors else weight.levels)
    words = [int.from_bytes(table[at : at + 4], "little") for at in range(0, len(table), 4)]
    return {"parities": parities, "delays": delays, "mirrors": mirrors, "words": words}
