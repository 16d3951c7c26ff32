"""The kernels of trellis weights, on each instruction set, against float64."""

import pytest
import torch
from cpu.cases import random_operands, random_weight
from weights import same_weight

from qcompile.codegen.cpu.layout import layout_of
from qcompile.codegen.oracle import Operands
from qcompile.codegen.spec import EmbeddingSpec, LinearSpec
from qcompile.ir.encodings import TrellisEncoding

F32 = torch.float32
FORMS = [
    TrellisEncoding(40, 300, 2, 300),
    TrellisEncoding(40, 300, 3, 64),
    TrellisEncoding(23, 300, 4, 128, scale_dtype=torch.bfloat16),
    TrellisEncoding(40, 200, 5, 96, scale_dtype=F32),
    TrellisEncoding(40, 256, 6, 64),
]


def whole_numbers(rows, columns):
    """Activations that round to int8 with no error: each span reaches 127, and no neighbours call for a larger step."""
    x = torch.randint(20, 43, (rows, columns)).float()
    x[:, ::32], x[:, 1::32] = 127, 0
    return x * torch.randn(rows, columns).sign()


@pytest.mark.parametrize("form", FORMS, ids=TrellisEncoding.describe)
def test_every_path_of_a_linear(target, form):
    spec, (weight, values) = LinearSpec(form, F32), random_weight(form)
    kernel, operands = target.build([spec])[spec], random_operands(spec, target.pack(weight))

    def assert_errors(x, exact, bound):
        """Rows are run together, on expanded levels, and alone, straight from the codes."""
        y = kernel(x, operands)
        assert torch.equal(y, torch.stack([kernel(row, operands) for row in x]))
        assert ((y - exact).abs() <= bound).all()

    x = whole_numbers(11, form.columns)  # so that one wrong level shows
    assert_errors(x, x.double() @ values.T, 1e-6 * (x.double().abs() @ values.abs().T))

    x = torch.randn(form.columns, form.columns) + 1e6 * torch.eye(form.columns)  # each column is an outlier once
    assert_errors(x, x.double() @ values.T, 1e-6 * (x.double().abs() @ values.abs().T) + 0.02 * values.abs().sum(1))

    # The weights cancel a large part of this input, so the guard must multiply it again in float.
    ignored = torch.linalg.svd(values).Vh[-1] * form.columns**0.5
    x = (torch.randn(3, form.columns) + 300 * ignored).float()
    assert_errors(x, x.double() @ values.T, 1e-6 * (x.double().abs() @ values.abs().T))

    # The largest levels meet the largest activations, and no sum in 16 bits may overflow.
    weight = form.pack(torch.randint(2**form.bits - 2, 2**form.bits, values.shape), weight.tensors["scales"].abs())
    operands, values = Operands(target.pack(weight)), weight.dequantize().double()
    x = torch.cat([torch.ones(1, form.columns), torch.rand(4, form.columns) ** 0.2, -torch.rand(4, form.columns)])
    assert_errors(x, x.double() @ values.T, 0.01 * (x.double() @ values.T).abs())


@pytest.mark.parametrize("form", [FORMS[1], FORMS[3], TrellisEncoding(20, 100, 4, 38)], ids=TrellisEncoding.describe)
def test_a_lookup_gives_the_exact_values(target, form):
    (weight, values), ids = random_weight(form), torch.randperm(form.rows)
    kernel = target.build([spec := EmbeddingSpec(form, F32)])[spec]
    assert torch.equal(kernel(ids, Operands(target.pack(weight))), values.float()[ids])
    assert ("(widened)" in kernel.name) == (form.group_size == 38)


def test_unpack_inverts_pack(target):
    for bits in TrellisEncoding.BITS:
        for columns, group in (203, 5), (203, 38), (203, 32), (203, 128), (203, 203), (7, 7):
            weight, _ = random_weight(form := TrellisEncoding(19, columns, bits, group))
            assert same_weight(weight, target.unpack(form, target.pack(weight))), form


def test_a_weight_takes_about_its_stored_bytes():
    for bits in TrellisEncoding.BITS:
        for group in 32, 64, 576:
            form = TrellisEncoding(576, 576, bits, group)
            assert layout_of(form).nbytes < 1.01 * form.nbytes


def test_the_guard_gets_the_gains_of_the_same_values_in_integers(target):
    for bits in 2, 3, 4:  # whose levels have equally long spans
        weight, _ = random_weight(form := TrellisEncoding(40, 300, bits, 64))
        count = 4 * 2 + layout_of(form).spans
        ours, plain = (target.pack(w)[0][-4 * count :].view(F32) for w in (weight, form.widen(weight.tensors)))
        torch.testing.assert_close(ours[:6], plain[:6])  # three tiles, and room for a fourth
        torch.testing.assert_close(ours[8:], plain[8:])
