"""Each kind of kernel, on each instruction set, element by element against float64."""

from dataclasses import replace

import pytest
import torch
from cpu.cases import check, random_operands, random_weight
from weights import same_weight, with_table

from qcompile.codegen.oracle import Operands
from qcompile.codegen.spec import EmbeddingSpec, FloatFormat, LinearSpec, Norm, RowSpec, RowTransform
from qcompile.ir.encodings import IntEncoding, PackedWeight, Zero
from qcompile.ir.ops import Activation

F32 = torch.float32
DTYPES = (torch.float16, torch.bfloat16, F32)
DEFAULT = IntEncoding(60, 192, 4, 64)

ODD_FORMATS = [
    IntEncoding(1, 12, 4, 12),
    IntEncoding(7, 192, 4, 128, Zero.IMPLIED, torch.bfloat16),
    IntEncoding(60, 130, 3, 40, Zero.FLOAT),
    IntEncoding(17, 21, 5, 1, Zero.FLOAT, F32),
    IntEncoding(33, 343, 1, 343, Zero.IMPLIED),
    IntEncoding(20, 100, 8, 5, Zero.IMPLIED),
    with_table(40, 150, 5, 64, Zero.IMPLIED, F32),
    with_table(9, 70, 6, 32, Zero.FLOAT),
    *(FloatFormat(23, 141, dtype) for dtype in DTYPES),
]


def bound(target, spec):
    weight, values = random_weight(spec.weight)
    return target.build([spec])[spec], values, random_operands(spec, target.pack(weight))


def check_linears(target, specs, rows=(1, 7, 70)):
    target.build(specs)
    for spec in specs:
        kernel, values, operands = bound(target, spec)
        for count in rows:
            check(kernel, torch.randn(count, spec.weight.columns) + 0.3, values, operands)


def whole_numbers(rows, columns):
    """Activations that round to int8 with no error: each span reaches 127, and no neighbours call for a larger step."""
    x = torch.randint(-42, 43, (rows, columns)).float()
    x[:, ::8], x[:, 6::8] = 127, -127
    return x * torch.randn(rows, 1).sign()


@pytest.mark.parametrize("bits", range(1, 9))
def test_every_width_and_group_size(target, bits):
    zeros = list(Zero)
    specs = [
        LinearSpec(IntEncoding(40, 300, bits, group, zeros[(bits + i) % 4], DTYPES[(bits // 3 + i) % 3]), F32)
        for i, group in enumerate((8, 32, 38, 64, (128, 300)[bits % 2]))
    ]
    target.build(specs)
    for spec in specs:
        kernel, values, operands = bound(target, spec)
        for rows in (1, 2, 7, 70):
            check(kernel, torch.randn(rows, 300), values, operands)
            x = whole_numbers(rows, 300)  # the bound on rounding could hide one wrong code; this cannot
            error = (kernel(x, operands) - x.double() @ values.T).abs()
            assert (error <= 1e-6 * (x.double().abs() @ values.abs().T)).all(), spec


def test_exact_activations(target):
    groups = (8, 38, 64, 128, 32, 150, 40, 64)
    forms = [IntEncoding(40, 150, bits, group) for bits, group in enumerate(groups, 1)]
    check_linears(target, [LinearSpec(form, F32, exact_activations=True) for form in forms])


def test_odd_shapes_tables_and_float_weights(target):
    check_linears(target, [LinearSpec(form, F32) for form in ODD_FORMATS], rows=(1, 2, 3, 13))


def test_prologues_and_epilogues(target):
    everything = RowTransform(Norm.LAYER, 1e-5, gain=True, shift=True, hadamard=64, permute=True)
    specs = [
        LinearSpec(replace(DEFAULT, rows=96), F32, everything, True, Activation.SILU, gated=True, residual=True),
        LinearSpec(DEFAULT, F32, RowTransform(Norm.RMS, 1e-6), bias=True, residual=True),
        LinearSpec(FloatFormat(32, 50, F32), F32, everything, True, Activation.GELU_TANH, gated=True),
        *(LinearSpec(FloatFormat(21, 4, F32), F32, bias=True, activation=kind) for kind in Activation),
    ]
    check_linears(target, specs, rows=(1, 7, 600))


def test_row_transforms(target):
    specs = [
        RowSpec(342, F32, RowTransform(hadamard=256)),
        RowSpec(56, F32, RowTransform(gain=True, hadamard=4, permute=True)),
        RowSpec(1111, F32, RowTransform(Norm.RMS, 1e-6, gain=True, hadamard=1024)),
        RowSpec(7, F32, RowTransform(Norm.LAYER, 1e-5, shift=True)),
        RowSpec(40, F32, RowTransform()),
    ]
    for spec, kernel in target.build(specs).items():
        check(kernel, torch.randn(3, 25, spec.width) + 1, None, random_operands(spec))


def test_an_embedding_reads_the_heads_copy_exactly(target):
    specs = [EmbeddingSpec(form, F32) for form in (IntEncoding(50, 96, 8, 64, Zero.IMPLIED), *ODD_FORMATS[2:9:2])]
    for spec, kernel in target.build(specs).items():
        weight, _ = random_weight(spec.weight)
        ids = torch.randperm(spec.weight.rows).repeat(2, 1)
        table = weight.dequantize() if isinstance(weight, PackedWeight) else weight.float()
        assert torch.equal(kernel(ids, Operands(target.pack(weight))), table[ids])


def test_unpack_inverts_pack(target):
    groups = (1, 8, 38, 64, 100, 203)
    forms = [IntEncoding(19, 203, bits, group, zero) for bits in range(1, 9) for group in groups for zero in Zero]
    for form in forms + ODD_FORMATS:
        weight, _ = random_weight(form)
        restored = target.unpack(form, target.pack(weight))
        assert same_weight(weight, restored) if isinstance(weight, PackedWeight) else torch.equal(weight, restored), (
            form
        )


def test_the_largest_codes_do_not_saturate(target):
    x = torch.cat([torch.full((1, 64), -127.0), torch.rand(19, 64) ** torch.linspace(0, 2, 19)[:, None]])
    for bits in (2, 4, 5, 6, 7, 8):
        form = IntEncoding(16, 64, bits, 64, Zero.FLOAT, F32)
        weight = form.pack(torch.full((16, 64), 2**bits - 1), torch.ones(16, 1), torch.zeros(16, 1))
        spec = LinearSpec(form, F32)
        for rows in (1, 4, 20):
            y = target.build([spec])[spec](x[:rows], Operands(target.pack(weight))) / (2**bits - 1)
            torch.testing.assert_close(y[0], x[0].sum().expand(16))
            torch.testing.assert_close(y, x[:rows].sum(1, keepdim=True).expand(-1, 16), rtol=0.01, atol=0)


@pytest.mark.parametrize("exact", [False, True])
def test_zeros_stay_zero_and_nan_stays_nan(target, exact):
    kernel, _, operands = bound(target, LinearSpec(DEFAULT, F32, activation=Activation.RELU, exact_activations=exact))
    x = torch.randn(6, 192)
    x[0], x[1, 5], x[2, 191], x[3], x[4] = 0, torch.nan, torch.inf, 1e-42, 1e30
    for y in (kernel(x, operands), torch.cat([kernel(row[None], operands) for row in x])):
        assert (y[0] == 0).all() and y[1].isnan().all() and not y[2].isfinite().all() and y[3:].isfinite().all()


def test_any_leading_axes_and_strides(target):
    kernel, values, operands = bound(target, LinearSpec(DEFAULT, F32))
    check(kernel, torch.randn(192, 3, 2).permute(2, 1, 0), values, operands)
    assert kernel(torch.randn(192), operands).shape == (60,)
    assert kernel(torch.empty(2, 0, 192), operands).shape == (2, 0, 60)


@pytest.mark.parametrize("form", [DEFAULT, IntEncoding(60, 192, 2, 64), IntEncoding(60, 192, 5, 64, Zero.OFFSET)])
def test_a_row_does_not_depend_on_its_batch(target, form):
    """The counts take each way through the rows: alone, by twos and fours, in strips, and in each thread's blocks."""
    kernel, _, operands = bound(target, LinearSpec(form, F32))
    x = torch.randn(301, 192)
    x[::5, 7] = 100
    alone = torch.stack([kernel(row, operands) for row in x])
    for count in (*range(2, 14), 97, 150, 301):
        assert torch.equal(kernel(x[:count], operands), alone[:count]), count
