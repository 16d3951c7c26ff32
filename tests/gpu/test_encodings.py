"""FP8, FP4, GGUF's types and tables of 16 levels, against `dequantize`. Each kind of GPU has its own source."""

import pytest
import torch
from gpu import cases
from gpu.cases import Layer, random_weight
from gpu.devices import real_or_simulated
from gpu.simulated import simulated
from gpu.test_compile import built
from roundings import clear_of_ties, rounded
from weights import published, same_weight, with_table

from qcompile.codegen.oracle import Operands
from qcompile.codegen.spec import EmbeddingSpec, LinearSpec, Norm, RowTransform
from qcompile.codegen.triton import layout
from qcompile.codegen.triton.configs import Regime
from qcompile.codegen.triton.platform import PLATFORMS
from qcompile.ir.encodings import Fp8Encoding, IntEncoding, Mxfp4Encoding, Nvfp4Encoding, TableEncoding, Zero
from qcompile.ir.ops import Activation
from qcompile.ir.rounding import Rounding
from qcompile.runtime.gpu import TritonTarget, target

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


def encodings(rows, columns):
    return published(rows, columns) | {"nf4": with_table(rows, columns, 4, 64, Zero.IMPLIED, F32)}


NAMES = list(encodings(1, 256))
RAGGED = [
    Nvfp4Encoding.of(7, 200),
    Nvfp4Encoding.of(1, 12),
    Mxfp4Encoding.of(5, 161),
    Fp8Encoding.of(6, 300, 128, 128, F32),
    Fp8Encoding.of(3, 70, 16, 1, F16),
    IntEncoding(7, 200, 5, 16, Zero.OFFSET, F32),
]


@pytest.fixture
def on(monkeypatch):
    """Gives a context for a GPU of some architecture. The check on first use would take most of the time."""
    monkeypatch.setattr(target.TritonKernel, "_check", lambda *_: None)
    monkeypatch.setattr(cases, "DEVICE", torch.device("cuda"))
    return lambda arch: real_or_simulated() if arch == "sm_90" else simulated(arch)


@pytest.mark.parametrize("name", NAMES)
def test_decoding_and_prefill(name, on):
    first, second = (BF16, F16) if NAMES.index(name) % 2 else (F16, BF16)
    with on("sm_90"):
        for dtype, rows in ((BF16, 1), (first, 20), (second, 5)):
            layer = Layer(LinearSpec(encodings(6, 512)[name], dtype))
            layer.check(layer.input(rows))


@pytest.mark.parametrize(("arch", "dtype", "rows"), [("gfx942", BF16, 1), ("sm_75", F16, 5), ("sm_80", F32, 2)])
def test_the_sources_without_packed_arithmetic(arch, dtype, rows, on):
    with on(arch):
        for name in ("fp8_block", "nvfp4", "q2_k", "iq4_xs", "nf4"):
            layer = Layer(LinearSpec(encodings(6, 512)[name], dtype))
            layer.check(layer.input(rows))


@pytest.mark.parametrize("form", RAGGED, ids=str)
def test_widths_that_are_no_whole_groups(form):
    layer = Layer(LinearSpec(form, F16))
    layer.check(layer.input(1))


@pytest.mark.parametrize("name", ["nvfp4", "fp8_row", "q4_k"])
def test_a_prologue_a_gate_and_splits(name):
    """A factor of a whole row comes after the loop, and must come before the splits are added."""
    spec = LinearSpec(encodings(32, 512)[name], F32, RowTransform(Norm.RMS, 0.1), True, Activation.SILU, gated=True)
    layer = Layer(spec)
    layer.check(layer.input(7))


@pytest.mark.parametrize("factor", [1e-7, 1e5])
def test_a_table_that_float16_cannot_hold(factor):
    levels = tuple((torch.tensor(encodings(1, 256)["nf4"].levels) * factor).tolist())
    layer = Layer(LinearSpec(TableEncoding(8, 128, 4, 64, Zero.IMPLIED, F32, levels=levels), F16), 1 / factor)
    layer.check(layer.input(1))


@pytest.mark.parametrize("name", NAMES)
def test_lookups_and_unpack_are_exact(name):
    generator, ids = TritonTarget(cases.DEVICE), torch.tensor([0, 6, 3])
    for form in (encodings(7, 768)[name], *RAGGED[NAMES.index(name) :][:1]):
        spec, weight = EmbeddingSpec(form, F32), random_weight(form)[0]
        stored, rows = generator.pack(weight), ids % form.rows
        actual = generator.build([spec])[spec](rows.to(cases.DEVICE), Operands(stored))
        torch.testing.assert_close(actual.cpu(), weight.dequantize()[rows], rtol=1e-6, atol=1e-7)
        assert same_weight(generator.unpack(form, stored), weight)
        assert [x.numel() for x in stored] == list(layout.tensor_sizes(form).values())


@pytest.mark.parametrize("name", NAMES)
def test_scales_stay_compact(name):
    form = encodings(64, 1024)[name]
    sizes, types = layout.tensor_sizes(form), layout.tensor_types(form)
    assert sum(sizes[x] * types[x].itemsize for x in sizes) <= 1.04 * form.nbytes


@pytest.mark.parametrize(("name", "count"), [("mxfp4", 1), ("nvfp4", 3), ("q4_k", 1), ("fp8_block", 3)])
def test_experts(name, count):
    rounding = Rounding.fp8(128, 256) if name == "fp8_block" else None
    spec = LinearSpec(encodings(6, 256)[name], F32, RowTransform(rounding=rounding), experts=3, fan=2)
    generator, (weights, dense) = TritonTarget(cases.DEVICE), zip(*map(random_weight, [spec.weight] * 3), strict=True)
    x, chosen = torch.randn(count, 1, 256), torch.arange(1, 2 * count + 1).view(count, 2) % 3
    operands = Operands(generator.pack_experts(weights), chosen=chosen.to(cases.DEVICE))
    actual = generator.build([spec])[spec](x.to(cases.DEVICE), operands).cpu().double()
    expected = (torch.stack(dense)[chosen] * (rounded(rounding, x) if rounding else x)[:, None]).sum(-1)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert same_weight(generator.unpack_expert(spec.weight, operands.weight, 1), weights[1])


@pytest.mark.parametrize(
    ("name", "kernel"), [("q4_1", "triton"), ("q5_k", "triton"), ("q6_k", "triton (float products)")]
)
def test_int8_inputs(name, kernel):
    rounding = Rounding.of(8, None, 512)
    layer = Layer(LinearSpec(encodings(6, 512)[name], F32, RowTransform(rounding=rounding)))
    inputs = rounded(rounding, x := clear_of_ties(rounding, torch.Tensor.double, layer.input, 2, margin=1e-4))
    error = (layer.kernel(x.to(cases.DEVICE), layer.operands()).cpu() - inputs @ layer.dense.T).abs()
    assert (error <= 1e-5 * (inputs.abs() @ layer.dense.abs().T)).all() and layer.kernel.name == kernel


def test_levels_go_from_registers_to_the_tensor_cores():
    """A thread takes 128 weights a step. A gather from a table would take 10 instructions for each."""
    forms, most = encodings(4096, 4096), {"nf4": 4, "nvfp4": 5.2, "q4_k": 3.5, "fp8_block": 4.2}
    kernels = built("sm_90", [(LinearSpec(forms[name], BF16), Regime.GEMV1) for name in most])
    assert all(128 < kernel.loop_instructions < 128 * x for kernel, x in zip(kernels, most.values(), strict=True))
    for kernel in kernels:
        assert kernel.tensor_cores and kernel.widest_load == 16 and not kernel.spill_bytes + kernel.loop_blocking_loads
        assert kernel.shared_bytes <= PLATFORMS["sm_86"].shared_bytes


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("name", NAMES)
def test_full_sized_layers(name, dtype):
    layer = Layer(LinearSpec(encodings(4096, 11008)[name], dtype))
    for rows in (1, 3, 16, 50, 300, 700):
        layer.check(layer.input(rows))
