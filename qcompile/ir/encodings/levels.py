"""The fixed tables of levels that formats define, by code, and the search for the nearest level of a table."""

import functools

import torch
from torch import Tensor

Table = tuple[float, ...]


def _minifloat(exponent_bits: int, mantissa_bits: int) -> Table:
    """A float type with subnormals and no infinity, whose highest bit negates."""
    steps, bias = 2**mantissa_bits, 2 ** (exponent_bits - 1) - 1
    fields = (divmod(code, steps) for code in range(2 ** (exponent_bits + mantissa_bits)))
    positive = [(mantissa / steps + (exponent > 0)) * 2.0 ** (max(exponent, 1) - bias) for exponent, mantissa in fields]
    return (*positive, *(-x for x in positive))


E2M1 = _minifloat(2, 1)
"""FP4: 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and then their negatives."""

E4M3 = _minifloat(4, 3)
"""FP8. The codes 127 and 255 are 480 and -480 here and NaN in `torch.float8_e4m3fn`, so nothing produces them."""

E4M3_MAX = 448.0

E8M0 = tuple(2.0 ** (min(code, 254) - 127) for code in range(256))
"""Powers of two. The code 255 is NaN in the MX formats, so nothing produces it."""

IQ4 = (-127.0, -104.0, -83.0, -65.0, -49.0, -35.0, -22.0, -10.0, 1.0, 13.0, 25.0, 38.0, 53.0, 69.0, 89.0, 113.0)
"""The levels of GGUF's IQ4_NL and IQ4_XS."""


def look_up(table: Table, codes: Tensor) -> Tensor:
    """Return the float32 level of each code."""
    return codes.new_tensor(table, dtype=torch.float32)[codes.int()]


@functools.cache
def rising(table: Table) -> tuple[Table, tuple[int, ...]]:
    """A table's distinct levels in rising order, and the first code of each."""
    levels = tuple(sorted({x for x in table if table is not E4M3 or abs(x) <= E4M3_MAX}))
    return levels, tuple(map(table.index, levels))


def nearest_code(table: Table, values: Tensor, out: Tensor | None = None) -> Tensor:
    """Return, as floats, the code whose level is nearest to each value."""
    levels, codes = map(values.new_tensor, rising(table))
    return torch.take(codes, torch.bucketize(values.contiguous(), levels[1:] / 2 + levels[:-1] / 2), out=out)
