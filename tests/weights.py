"""Encodings to test with."""

import torch

from qcompile.ir.encodings import TableEncoding


def with_table(rows, columns, bits, *fields):
    """A `TableEncoding` whose levels are random, and about as spread as integers of its bits."""
    levels = torch.randn(2**bits, generator=torch.Generator().manual_seed(bits)) * 2**bits / 4
    return TableEncoding(rows, columns, bits, *fields, levels=tuple(levels.tolist()))


def same_weight(a, b):
    """Whether two packed weights have the same encoding and the same tensors."""
    is_alike = a.encoding == b.encoding and a.tensors.keys() == b.tensors.keys()
    return is_alike and all(torch.equal(x.cpu(), b.tensors[name].cpu()) for name, x in a.tensors.items())
