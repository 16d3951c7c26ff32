"""An adapter in the CPU's linear, against float64."""

import pytest
import torch
from cpu.cases import random_operands, random_weight, transformed
from cpu.conftest import target  # noqa: F401

from qcompile.codegen.cpu.low_rank import pack_low_rank
from qcompile.codegen.spec import LinearSpec, Norm, RowTransform
from qcompile.ir.adapter import LowRank
from qcompile.ir.encodings import IntEncoding

PROLOGUE = RowTransform(Norm.RMS, 1e-5, gain=True, hadamard=64, permute=True)
SPEC = LinearSpec(IntEncoding(1003, 300, 4, 64), torch.float32, PROLOGUE, bias=True)


def sibling(rank, first, end, size):
    up = torch.zeros(SPEC.weight.rows, rank)
    up[first:end] = torch.randn(end - first, rank) / size
    return LowRank(torch.randn(rank, SPEC.weight.columns) * size / 20, up, torch.randn(rank) * size)


@pytest.mark.parametrize("in_int8, tolerance", [(False, 1e-5), (True, 0.015)])
def test_siblings_of_any_rank_and_size(target, in_int8, tolerance):  # noqa: F811
    update = LowRank.sum([sibling(3, 0, 70, 1e3), sibling(17, 70, 500, 1e-3), sibling(1, 700, 1003, 1)])
    kernel, plain = target.build([SPEC])[SPEC], random_operands(SPEC, target.pack(random_weight(SPEC.weight)[0]))
    adapted = plain._replace(weight=(*plain.weight, *pack_low_rank(update, in_int8=in_int8)))
    x, threads = torch.randn(530, SPEC.weight.columns), torch.get_num_threads()
    exact = (transformed(PROLOGUE, x, plain) @ update.down.T.double() + update.offset) @ update.up.T.double()
    y = kernel(x, adapted)
    for rows in (slice(0, 70), slice(70, 500), slice(700, 1003)):
        assert (y - kernel(x, plain) - exact)[:, rows].norm() < tolerance * exact[:, rows].norm()
    assert torch.equal(y[:, 500:700], kernel(x, plain)[:, 500:700])
    try:
        for count in (1, 2, 3):  # neither the threads nor the other rows change a bit
            torch.set_num_threads(count)
            assert all(torch.equal(kernel(x[:rows], adapted), y[:rows]) for rows in (1, 2, 9))
    finally:
        torch.set_num_threads(threads)
