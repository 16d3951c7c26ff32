"""A table of up to 16 levels as unsigned bytes, which one byte shuffle looks up for the int8 products."""

import math
from functools import cache
from typing import NamedTuple

import torch

from qcompile.ir.encodings.levels import Table


class ByteLevels(NamedTuple):
    """The level of a code is `unit * (values[code] - zero)`, exactly or to the nearest unit."""

    values: tuple[int, ...]
    unit: float
    zero: int
    is_exact: bool


@cache
def byte_levels(table: Table) -> ByteLevels | None:
    """Use a power of two as the unit if that is exact, as for FP4 and IQ4, and else the unit that errs least."""
    if len(table) > 16 or not all(map(math.isfinite, table)) or min(table) == max(table):
        return None
    levels, reach = torch.tensor(table, dtype=torch.float32, device="cpu").double(), max(table) - min(table)
    powers = 2.0 ** (math.ceil(math.log2(reach / 253)) + torch.arange(7, -1, -1, device="cpu").double())
    units = torch.cat([powers, reach / torch.linspace(192, 253, 4096, dtype=torch.float32, device="cpu").double()])
    steps = (levels / units[:, None]).round()
    errors = steps * units[:, None] - levels
    # A mean error adds up along a row, so it counts for more. Weights take the levels near zero most often.
    shares = (-1.5 * (levels / levels.abs().max()).square()).softmax(0)
    error, best = (errors.square() @ shares + 100 * (errors @ shares).square()).min(0)  # the first of equals
    least, top = int(steps[best].min()), int(steps[best].max())
    # Narrow bytes start at 0. Wide ones lie within 127 of their centre, 128, which is their zero if it can be.
    zero = -least if top - least < 64 else min(max(128, 1 - least), 255 - top)
    return ByteLevels(tuple(int(step) + zero for step in steps[best]), float(units[best]), zero, not error)
