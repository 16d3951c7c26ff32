"""The matmul kernels against float64: on the GPU if there is one, and otherwise in Triton's interpreter."""

import itertools
from functools import partial

import pytest
import torch
from gpu.cases import BFLOAT16, DEVICE, Layer
from weights import with_table

from qcompile.codegen.spec import FloatFormat, LinearSpec, Norm, RowTransform
from qcompile.codegen.triton.configs import Config, Regime
from qcompile.codegen.triton.plan import plan
from qcompile.codegen.triton.platform import PLATFORMS
from qcompile.codegen.triton.stage import sources_of
from qcompile.ir.encodings import IntEncoding, Zero
from qcompile.ir.ops import Activation
from qcompile.runtime.gpu.stages import run

HALF = torch.float16


@pytest.mark.parametrize("dtype", [HALF, BFLOAT16])
@pytest.mark.parametrize("bits", range(1, 9))
def test_every_width_and_group(bits, dtype):
    """Each pair of a width, a group and a count of rows occurs."""
    for index, group in enumerate((8 * (1 + bits % 2), 32, 38, 64, 128, 200)):
        layer = Layer(LinearSpec(IntEncoding(20, 200, bits, group), dtype))
        for rows in (1, 7, 70) if bits == 4 else [(1, 7, 70)[(bits + index) % 3]]:
            layer.check(layer.input(rows))


@pytest.mark.parametrize("dtype", [HALF, torch.float32, BFLOAT16])
@pytest.mark.parametrize("zero", Zero)
def test_every_kind_of_grid(zero, dtype):
    shapes = itertools.cycle([(1, 128, 1), (4, 64, 70), (8, 128, 3), (3, 256, 1), (8, 40, 20)])
    for scale_dtype, kind in itertools.product((HALF, torch.bfloat16, torch.float32), (IntEncoding, with_table)):
        bits, group, rows = next(shapes)
        layer = Layer(LinearSpec(kind(11, 300, bits, group, zero, scale_dtype), dtype))
        layer.check(layer.input(rows))


@pytest.mark.parametrize(("outputs", "columns", "group"), [(1, 12, 12), (7, 192, 128), (60, 13, 5), (9, 2048, 38)])
def test_awkward_shapes(outputs, columns, group):
    layer = Layer(LinearSpec(IntEncoding(outputs, columns, 4, group), HALF))
    for rows in (1, 3, 17):
        layer.check(layer.input(rows))


@pytest.mark.parametrize("regime", Regime)
def test_gating_bias_and_residual_over_several_tiles_and_steps(regime):
    form = IntEncoding(96 if regime.value > 4 else 32, 1152 if regime.value <= 64 else 256, 4, 128)
    layer = Layer(LinearSpec(form, HALF, bias=True, activation=Activation.SILU, gated=True, residual=True))
    rows = min(regime.value, 513)
    layer.check(layer.input(rows))
    (stage,) = plan(layer.spec, regime, layer.target.platform)
    assert (stage.splits > 1) == regime.label.startswith("splitk")


@pytest.mark.parametrize("activation", Activation)
def test_activations_hold_at_large_inputs(activation):
    for scale in (1.0, 300.0):
        layer = Layer(LinearSpec(IntEncoding(16, 64, 8, 64), torch.float32, activation=activation), scale)
        layer.check(layer.input(5))


@pytest.mark.parametrize(
    ("prologue", "launches"),
    [
        (RowTransform(Norm.RMS, 0.1), [1, 1, 1, 2]),
        (RowTransform(Norm.RMS, 0.1, gain=True, hadamard=64), [1, 1, 1, 2]),
        (RowTransform(Norm.RMS, 0.1, gain=True, permute=True), [1, 1, 1, 2]),
        (RowTransform(Norm.RMS, 0.1, gain=True, shift=True), [1, 1, 1, 2]),
        (RowTransform(Norm.LAYER, 0.1, gain=True, shift=True, hadamard=128), [1, 1, 1, 2]),
        (RowTransform(Norm.LAYER, 0.1, gain=True, shift=True, hadamard=64, permute=True), [2, 2, 2, 3]),
        (RowTransform(Norm.RMS, 0.1, hadamard=512), [1, 2, 2, 2]),
    ],
)
def test_a_prologue_joins_the_matmul_in_decoding(prologue, launches):
    layer = Layer(LinearSpec(IntEncoding(16, 1336, 4, 64), HALF, prologue, bias=True))
    for rows, count in zip((1, 2, 11, 17), launches, strict=True):
        assert len(plan(layer.spec, Regime.of(rows), layer.target.platform)) == count
        layer.check(layer.input(rows) * 0.5)


@pytest.mark.parametrize("config", [Config(1, 8, 1, 2, 2, 4, True), Config(16, 16, 1, 2, 1, 4, True)])
def test_a_norm_that_is_finished_after_the_splits(config):
    """One split is all zeros, one is tiny, and one would pass the range of float16 if it were not normalised."""
    norm = RowTransform(Norm.RMS, 0.0, gain=True, hadamard=64)
    layer = Layer(LinearSpec(IntEncoding(32, 2000, 4, 64), HALF, norm, activation=Activation.SILU, gated=True))
    (stage,) = stages = plan(layer.spec, Regime.of(config.rows), layer.target.platform, config)
    assert stage.splits > 3 and "squares" in dict(stage.scratch)
    x = layer.input(3) * torch.tensor([0, 1e-4, 1e4, 1e3]).repeat_interleave(512)[:2000].half()
    layer.check(x, partial(run, layer.spec, stages))


@pytest.mark.parametrize("rows", [1, 3, 9, 40])
def test_without_tensor_cores(rows):
    """A T4 multiplies and sums for few rows, and for more writes the weight out for cuBLAS."""
    forms = [IntEncoding(32, 600, 3, 64), with_table(32, 300, 4, 40, Zero.FLOAT), IntEncoding(32, 256, 8, 64)]
    for form in forms:
        spec = LinearSpec(form, HALF, RowTransform(Norm.RMS, 0.1), True, Activation.GELU, True, True)
        stages = plan(spec, Regime.of(rows), PLATFORMS["sm_75"])
        assert not any("tl.dot" in source.text for source in sources_of(stages))
        (layer := Layer(spec)).check(layer.input(rows), partial(run, spec, stages))


@pytest.mark.parametrize(
    "epilogue", [{}, {"bias": True, "activation": Activation.GELU, "gated": True, "residual": True}]
)
def test_float_weights(epilogue):
    layer = Layer(LinearSpec(FloatFormat(32, 24, HALF), torch.float32, RowTransform(hadamard=8), **epilogue))
    layer.check(layer.input(2, 3))


def test_any_leading_axes_and_strides():
    layer = Layer(LinearSpec(IntEncoding(7, 24, 4, 8), HALF, residual=True))
    unaligned = layer.input(3).flatten()[1:49].view(2, 24)
    for x in (layer.input(), layer.input(0), layer.input(2, 0), layer.input(3, 2).transpose(0, 1), unaligned):
        layer.check(x)


def test_a_row_of_infinities_leaves_the_others_alone():
    layer = Layer(LinearSpec(IntEncoding(8, 300, 4, 128), HALF))
    x = layer.input(3)
    clean = layer.check(x)
    x[1] = torch.inf
    with pytest.warns(RuntimeWarning) if DEVICE.type == "cpu" else torch.no_grad():  # numpy's, in the interpreter
        assert torch.equal(layer.kernel(x.to(DEVICE), layer.operands())[::2], clean[::2])


@pytest.mark.parametrize("dtype", [torch.float32, BFLOAT16])
def test_outputs_past_the_range_of_float16(dtype):
    layer = Layer(LinearSpec(IntEncoding(16, 512, 4, 128), dtype), scale=1e4)
    for rows in (1, 7, 70):
        assert layer.check(layer.input(rows) * 100).abs().max() > 1e6


def test_partial_sums_may_pass_the_range_of_float16():
    layer = Layer(LinearSpec(IntEncoding(16, 512, 8, 128), HALF), scale=0.1)
    for rows in (1, 7):  # codes times x reach 1e7 before they are scaled
        layer.check(layer.input(rows) * 1e4)


@pytest.mark.parametrize("config", [Config(1, 4, 1, 2, 8, 8), Config(2, 16, 2, 2, 4), Config(16, 32, 2, 3, 1, 6)])
def test_configs_that_a_tuner_may_pick(config):
    spec = LinearSpec(
        IntEncoding(32, 4224 if config.rows == 1 else 640, 3, 64), HALF, activation=Activation.RELU, gated=True
    )
    layer = Layer(spec)
    layer.check(layer.input(config.rows), partial(run, spec, plan(spec, Regime.GEMV4, layer.target.platform, config)))


def test_split_sums_give_the_same_bits_every_time():
    layer = Layer(LinearSpec(IntEncoding(64 if DEVICE.type == "cpu" else 4096, 1024, 4, 128), HALF))
    x, operands = layer.input(7).to(DEVICE), layer.operands()
    first = layer.kernel(x, operands)
    assert all(torch.equal(layer.kernel(x, operands), first) for _ in range(3 if DEVICE.type == "cpu" else 100))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [HALF, torch.bfloat16])
@pytest.mark.parametrize("form", [IntEncoding(4096, 11008, 4, 128), IntEncoding(8512, 2048, 3, 38)])
def test_full_sized_layers(form, dtype):
    layer = Layer(LinearSpec(form, dtype))
    for rows in (1, 3, 16, 50, 300, 700):
        x = layer.input(rows)
        layer.check(x)
