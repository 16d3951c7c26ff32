"""The row kernel, the embedding lookup and the layout that it shares with the matmul."""

import itertools
from dataclasses import replace

import pytest
import torch
from gpu.cases import BFLOAT16, DEVICE, Layer, random_weight
from weights import same_weight, with_table

from qcompile.codegen.oracle import Operands
from qcompile.codegen.spec import EmbeddingSpec, FloatFormat, LinearSpec, Norm, RowSpec, RowTransform
from qcompile.codegen.triton import layout
from qcompile.codegen.triton.configs import Regime
from qcompile.codegen.triton.plan import plan
from qcompile.codegen.triton.platform import INTERPRETER
from qcompile.ir.encodings import IntEncoding, Zero
from qcompile.ir.rounding import Rounding
from qcompile.runtime.gpu import TritonTarget
from qcompile.runtime.gpu.launch import launch
from qcompile.runtime.gpu.stages import run


@pytest.mark.parametrize("dtype", [torch.float32, BFLOAT16])
@pytest.mark.parametrize(("width", "block"), [(1, 4), (56, 64), (342, 32), (576, 512), (1157, 128), (3072, 2048)])
def test_hadamard_at_any_width(width, block, dtype):
    layer = Layer(RowSpec(width, dtype, RowTransform(hadamard=block)))
    layer.check(layer.input(2))


@pytest.mark.parametrize("norm", [None, *Norm])
def test_every_combination_of_steps(norm):
    for affine, block, permute in itertools.product((False, True), (0, 16), (False, True)):
        transform = RowTransform(norm, 0.1 if norm else 0.0, affine, affine and bool(norm), block, permute)
        layer = Layer(RowSpec(1100 if block == 0 else 42, torch.float16, transform))
        layer.check(layer.input(2, 1))


def test_a_row_too_long_for_one_chunk():
    rounding = Rounding.of(8, None, 2100)
    spec = RowSpec(2100, torch.float32, RowTransform(Norm.LAYER, 0.1, True, True, 256, rounding=rounding))
    layer, stages = Layer(spec), plan(spec, Regime.GEMV1, replace(INTERPRETER, shared_bytes=2**13))
    assert "tl.range(0, 2560, 512)" in stages[0].source.text
    x = layer.input(2)
    actual = run(spec, stages, x.to(DEVICE), layer.operands()).cpu()
    exact = layer.expected(x, None)[0]
    step = exact.abs().amax(1, keepdim=True) / rounding.reach
    assert ((actual - exact).abs() <= 0.501 * step).all()
    assert (actual / step - (actual / step).round()).abs().max() < 1e-3


def test_norm_of_values_whose_squares_pass_float16():
    layer = Layer(RowSpec(48, torch.float16, RowTransform(Norm.RMS, 1e-6)))
    layer.check(layer.input(2) * 1e4)


def formats(bits):
    grids = zip(Zero, (torch.float16, torch.float32, torch.bfloat16, torch.float16), strict=True)
    shapes = [(7, 12, 12), (61, 600, 38), (1, 129, 8), (5, 200, 16)]
    for (zero, scale_dtype), (rows, columns, group) in zip(grids, shapes, strict=True):
        yield (with_table if bits == 4 else IntEncoding)(rows, columns, bits, group, zero, scale_dtype)


@pytest.mark.parametrize("bits", range(1, 9))
def test_embedding(bits):
    target = TritonTarget(DEVICE)
    for form in [*formats(bits), FloatFormat(9, 5, torch.float16)]:
        spec, (weight, dense) = EmbeddingSpec(form, torch.float32), random_weight(form)
        ids = torch.tensor([[0, form.rows - 1], [form.rows // 2, form.rows // 3]]).T
        kernel, operands = target.build([spec])[spec], Operands(target.pack(weight))
        torch.testing.assert_close(kernel(ids.to(DEVICE), operands).cpu().double(), dense[ids], rtol=1e-6, atol=1e-7)
        assert kernel(ids[:0].to(DEVICE), operands).shape == (0, 2, form.columns)
        assert kernel.name == "triton"


@pytest.mark.parametrize("bits", range(1, 9))
def test_unpack_is_exact(bits, monkeypatch):
    monkeypatch.setattr(layout, "_SLAB_ELEMENTS", 5000)
    target = TritonTarget(DEVICE)
    for form in formats(bits):
        weight = random_weight(form)[0]
        assert same_weight(target.unpack(form, target.pack(weight)), weight)


@pytest.mark.parametrize("bits", range(1, 9))
def test_layout_is_dense(bits):
    form = IntEncoding(64, 1024, bits, 128)
    assert sum(tensor.nbytes for tensor in layout.pack(random_weight(form)[0])) <= 1.05 * form.nbytes


@pytest.mark.skipif(DEVICE.type != "cpu", reason="only a host maps 5 GB without filling it")
def test_offsets_past_two_to_the_31():
    """The last block of this weight starts past 2^31 words. Only the pages that the first tiles read are touched."""
    small = Layer(LinearSpec(IntEncoding(64, 1024, 8, 1024, Zero.IMPLIED), torch.float16))
    form = IntEncoding(5_000_000, 1024, 8, 1024, Zero.IMPLIED)
    codes, scales = torch.empty(8, form.rows * 64, dtype=torch.int16), torch.empty(form.rows // 2, dtype=torch.int32)
    assert codes[-1].storage_offset() > 2**31
    codes[:, : 64 * 64], scales[:32] = small.packed

    def first_tiles(x, operands):
        (stage,), out = plan(LinearSpec(form, x.dtype), Regime.GEMV1, INTERPRETER), x.new_empty(1, form.rows)
        launch(
            stage.source,
            (64 * stage.tiles // form.rows, 1),
            {"x": x, "codes": codes, "scales": scales, "out": out, "rows": 1},
        )
        return out[:, :64].clone()

    small.check(small.input(1), first_tiles)
    spec = EmbeddingSpec(form, torch.float32)
    looked_up = small.target.build([spec])[spec](torch.tensor([5]), Operands((codes, scales)))
    torch.testing.assert_close(looked_up[0].double(), small.dense[5])
