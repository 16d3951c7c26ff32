"""Trellis codes against float64. The source with PTX looks levels up in another way, so both sources run."""

from contextlib import nullcontext

import pytest
import torch
from gpu import cases
from gpu.cases import Layer, random_weight, transformed
from gpu.devices import real_or_simulated
from gpu.simulated import simulated
from gpu.test_compile import built
from models import language_model, relative_error, tokens
from roundings import clear_of_ties, rounded
from weights import same_weight

import qcompile
from qcompile.codegen.oracle import Operands
from qcompile.codegen.spec import EmbeddingSpec, LinearSpec, Norm, RowTransform
from qcompile.codegen.triton import layout
from qcompile.codegen.triton.configs import Regime
from qcompile.ir.encodings import TrellisEncoding
from qcompile.ir.ops import Activation
from qcompile.ir.rounding import Rounding
from qcompile.runtime.gpu import TritonTarget, target

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


@pytest.fixture
def unchecked(monkeypatch):
    """Skip the checks on first use, which are most of the interpreter's time."""
    monkeypatch.setattr(target.TritonKernel, "_check", lambda *_: None)


@pytest.fixture(params=["portable", "ptx"])
def has_ptx(request, monkeypatch, unchecked):
    if has_ptx := request.param == "ptx":
        monkeypatch.setattr(cases, "DEVICE", torch.device("cuda"))
    with real_or_simulated() if has_ptx else nullcontext():
        yield has_ptx


@pytest.mark.parametrize(
    ("bits", "columns", "group", "rows", "dtype"),
    [
        (2, 300, 128, 1, BF16),
        (3, 1100, 64, 7, F16),
        (4, 261, 38, 3, BF16),
        (4, 256, 32, 20, F32),
        (5, 200, 200, 70, BF16),
        (6, 384, 256, 1, BF16),
    ],
)
def test_matmul(has_ptx, bits, columns, group, rows, dtype):
    dtype = F16 if dtype == BF16 and not has_ptx else dtype  # the plain interpreter has no bf16
    fused = {"prologue": RowTransform(Norm.RMS, 0.1), "activation": Activation.SILU, "gated": True} if bits == 3 else {}
    layer = Layer(LinearSpec(TrellisEncoding(22, columns, bits, group), dtype, **fused))
    layer.check(layer.input(rows))


@pytest.mark.parametrize(("bits", "columns"), [(2, 5), (3, 129), (4, 600), (5, 256), (6, 300)])
def test_the_lookup_is_exact_and_so_is_unpack(has_ptx, bits, columns):
    spec = EmbeddingSpec(TrellisEncoding(9, columns, bits, min(columns, 64)), F32)
    generator, (weight, dense) = TritonTarget(cases.DEVICE), random_weight(spec.weight)
    stored, ids = generator.pack(weight), torch.tensor([0, 8, 3])
    actual = generator.build([spec])[spec](ids.to(cases.DEVICE), Operands(stored))
    assert torch.equal(actual.cpu().double(), dense[ids])
    assert same_weight(generator.unpack(spec.weight, stored), weight)
    assert stored[0].nbytes == 9 * layout.blocks(spec.weight) * 128 * bits // 8


@pytest.mark.parametrize(("bits", "group", "name"), [(6, 64, "triton"), (3, 40, "triton (float products)")])
def test_rounded_activations(has_ptx, bits, group, name):
    rounding = Rounding.of(8, None, 200)
    layer = Layer(LinearSpec(TrellisEncoding(16, 200, bits, group), F32, RowTransform(rounding=rounding)))
    x = clear_of_ties(rounding, torch.Tensor.double, layer.input, 2, margin=2e-4)
    inputs = rounded(rounding, transformed(layer.transform, x.double(), layer.vectors))
    error = (layer.kernel(x.to(cases.DEVICE), layer.operands()).cpu() - inputs @ layer.dense.T).abs()
    assert (error <= 1e-5 * (inputs.abs() @ layer.dense.abs().T)).all() and layer.kernel.name == name


@pytest.mark.parametrize("count", [1, 5])
def test_experts(count):
    spec = LinearSpec(TrellisEncoding(8, 200, 3, 64), F32, experts=3, fan=2)
    generator, (weights, dense) = TritonTarget(cases.DEVICE), zip(*map(random_weight, [spec.weight] * 3), strict=True)
    x, chosen = torch.randn(count, 1, 200), torch.arange(1, 2 * count + 1).view(count, 2) % 3
    operands = Operands(generator.pack_experts(weights), chosen=chosen.to(cases.DEVICE))
    actual = generator.build([spec])[spec](x.to(cases.DEVICE), operands).cpu().double()
    torch.testing.assert_close(actual, (torch.stack(dense)[chosen] * x[:, None]).sum(-1), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("rows", [1, 20])
def test_without_tensor_cores(rows, unchecked, monkeypatch):
    monkeypatch.setattr(cases, "DEVICE", torch.device("cuda"))
    with simulated("sm_75"):
        layer = Layer(LinearSpec(TrellisEncoding(8, 200, 4, 64), F16))
        layer.check(layer.input(rows))


def test_a_model_generates_as_on_the_reference_kernels(unchecked, tmp_path, monkeypatch):
    monkeypatch.setattr("qcompile.codegen.triton.attention.PagedSpec.splits", lambda *_: 1)
    scheme, ids = qcompile.Scheme(3, 32, encoding="trellis"), tokens(1, 3)
    reference = qcompile.compile(language_model(num_hidden_layers=1), scheme, method="rtn", kernels="reference")
    reference.save(tmp_path)
    options = {"max_new_tokens": 2, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    with real_or_simulated() as gpu:
        loaded = qcompile.load(tmp_path, device="cuda")
        out = loaded.generate(ids.cuda(), **options)
        expected = reference(out.sequences.cpu()).logits[:, 2:-1]
        assert relative_error(torch.stack(out.logits, 1).cpu(), expected) < 1e-4
        assert {layer.kernel for layer in loaded.report.layers} == {"triton"}
        assert any(name.startswith("gemv1") and "trellis" in name for name in gpu.launches)


def test_levels_go_from_registers_to_the_tensor_cores():
    """A thread takes 128 weights a step. A lookup for each, or a trip through shared memory, would cost far more."""
    spec = LinearSpec(TrellisEncoding(4096, 4096, 4, 64), BF16)
    (one,), (many,) = built("sm_90", [(spec, Regime.GEMV1)]), built("sm_80", [(spec, Regime.GEMM)])
    assert 128 < one.loop_instructions < 7.5 * 128
    for kernel in (one, many):
        assert kernel.tensor_cores and kernel.widest_load == 16 and not kernel.spill_bytes + kernel.loop_blocking_loads
