"""The fixed tables of levels that formats define, by code, and the search for the nearest level of a table."""

import bisect
import functools
import itertools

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
    return codes.new_tensor(table, dtype=torch.float32).index_select(0, codes.int().flatten()).view(codes.shape)


@functools.cache
def rising(table: Table) -> tuple[Table, tuple[int, ...]]:
    """A table's distinct levels in rising order, and the first code of each."""
    levels = tuple(sorted({x for x in table if table != E4M3 or abs(x) <= E4M3_MAX}))
    return levels, tuple(map(table.index, levels))


@functools.cache
def _by_quarters(table: Table) -> Table | None:
    """The nearest code within each quarter step from the least level on, if all levels are small multiples of 0.5."""
    levels, codes = rising(table)
    if any(x % 0.5 or abs(x) > 256 for x in levels):
        return None
    middles = [(a + b) / 2 for a, b in itertools.pairwise(levels)]
    return tuple(codes[bisect.bisect(middles, x / 4)] for x in range(int(4 * levels[0]), int(4 * levels[-1]) + 1))


def nearest_code(table: Table, values: Tensor) -> Tensor:
    """Return, as floats, the code whose level is nearest to each value. A binary search is the slowest way."""
    if table == E4M3:
        return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8).to(values.dtype)
    if codes := _by_quarters(table):
        return look_up(codes, (values - min(table)).mul_(4).nan_to_num_().clamp_(0, len(codes) - 1)).to(values.dtype)
    levels, order = map(values.new_tensor, rising(table))
    return order[torch.bucketize(values.contiguous(), levels[1:] / 2 + levels[:-1] / 2)]
