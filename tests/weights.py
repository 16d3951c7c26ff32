"""Encodings to test with."""

import torch

from qcompile.ir.encodings import (
    BlockEncoding,
    Fp8Encoding,
    IntEncoding,
    Iq4Encoding,
    KQuantEncoding,
    Mxfp4Encoding,
    Nvfp4Encoding,
    TableEncoding,
    Zero,
)
from qcompile.ir.encodings.levels import E4M3_MAX, IQ4


def with_table(rows, columns, bits, *fields):
    """A `TableEncoding` whose levels are random, and about as spread as integers of its bits."""
    levels = torch.randn(2**bits, generator=torch.Generator().manual_seed(bits)) * 2**bits / 4
    return TableEncoding(rows, columns, bits, *fields, levels=tuple(levels.tolist()))


def same_weight(a, b):
    """Whether two packed weights have the same encoding and the same tensors."""
    is_alike = a.encoding == b.encoding and a.tensors.keys() == b.tensors.keys()
    return is_alike and all(torch.equal(x.cpu(), b.tensors[name].cpu()) for name, x in a.tensors.items())


def published(rows, columns):
    """One encoding of each kind that FP8, FP4 and GGUF files hold, by name. `columns` is a multiple of 256."""
    return {
        "fp8_row": Fp8Encoding.of(rows, columns, None, 1, torch.float32),
        "fp8_block": Fp8Encoding.of(rows, columns, 128, 128, torch.bfloat16),
        "nvfp4": Nvfp4Encoding.of(rows, columns),
        "mxfp4": Mxfp4Encoding.of(rows, columns),
        **{f"q{bits}_k": KQuantEncoding.of(rows, columns, bits) for bits in range(2, 7)},
        "iq4_xs": Iq4Encoding.of(rows, columns),
        "iq4_nl": TableEncoding(rows, columns, 4, 32, Zero.IMPLIED, levels=IQ4),
        "q4_1": IntEncoding(rows, columns, 4, 32, Zero.OFFSET),
    }


def random_published(encoding):
    """A weight in one of `published`, with every code that a file may hold, and scales of 0 where they can be."""
    rows, groups = encoding.rows, (encoding.rows, encoding.groups)
    codes = torch.randint(2**encoding.bits, (rows, encoding.columns), dtype=torch.uint8)
    codes[encoding.level(codes).abs() > E4M3_MAX] = 0
    size = 1 / max(map(abs, encoding.level(torch.arange(2**encoding.bits)).tolist()))
    if not isinstance(encoding, BlockEncoding):
        return encoding.pack(codes, size * torch.randn(groups), torch.randn(groups))
    low, high = {"nvfp4": (0, 127), "mxfp4": (118, 128)}.get(encoding.name, (0, len(encoding.scale_levels)))
    units = torch.randn(2, rows, encoding.columns // (encoding.block or 1)) / max(encoding.scale_levels[low:high])
    fields = {"scale_codes": torch.randint(low, high, groups), "offset_codes": torch.randint(low, high, groups)}
    return encoding.from_fields({"codes": codes, **fields, "units": size * units[0], "offset_units": units[1]})
