"""The kernels of FP8, FP4, GGUF's types and tables, on each instruction set, against float64."""

import pytest
import torch
from cpu.test_session import run
from models import language_model, relative_error, tokens
from weights import published, random_published, same_weight, with_table

import qcompile
from qcompile.codegen.cpu.layout import layout_of
from qcompile.codegen.cpu.source import rounds_activations
from qcompile.codegen.oracle import Operands
from qcompile.codegen.spec import EmbeddingSpec, LinearSpec, RowTransform
from qcompile.ir.encodings import Fp8Encoding, Mxfp4Encoding, Nvfp4Encoding, TableEncoding, Zero
from qcompile.ir.encodings.bits import pack_bits
from qcompile.ir.rounding import Rounding
from qcompile.runtime.bind import Kernels, Machine, bind
from qcompile.runtime.cpu import CppTarget, NativeSession
from qcompile.runtime.step import derive_step
from qcompile.runtime.torch_session import TorchSession

F32 = torch.float32
FORMS = published(40, 512) | {
    "fp8_odd": Fp8Encoding.of(19, 150, 20, 1, torch.float16),
    "nvfp4_odd": Nvfp4Encoding.of(19, 70),
}

_QUANTILES = torch.special.ndtri(torch.cat([torch.linspace(0.03, 0.5, 8), torch.linspace(0.5, 0.97, 9)[1:]]))
NORMAL = TableEncoding(96, 4096, 4, 64, Zero.IMPLIED, F32, levels=tuple((_QUANTILES / _QUANTILES[-1]).tolist()))
"""Like NF4."""


def whole_numbers(rows, columns):
    """Activations that round to int8 with no error: each span reaches 127, and no neighbours call for a larger step."""
    x = torch.randint(10, 21, (rows, columns)).float()
    x[:, ::16], x[:, 1::16] = 127, 0
    return x * torch.randn(rows, columns).sign()


def linear(target, spec, weight):
    """Rows are run together, on an expanded panel, and some of them alone, straight from the codes."""
    kernel, operands = target.build([spec])[spec], Operands(target.pack(weight))

    def call(x):
        y = kernel(x, operands)
        assert torch.equal(y[:20], torch.stack([kernel(row, operands) for row in x[:20]]))
        return y

    return call


def errors(actual, x, values):
    exact = x.double() @ values.T
    return (actual - exact).norm(dim=-1) / exact.norm(dim=-1)


@pytest.mark.parametrize("name", ["fp8_odd", "nvfp4_odd", "q4_k", "q6_k", "iq4_xs"])
def test_every_path_of_a_linear(target, name):
    check_every_path(target, name)


@pytest.mark.parametrize("name", ["fp8_block", "mxfp4", "q2_k", "q3_k", "q5_k", "iq4_nl"])
def test_the_other_encodings_on_the_best_instructions(name):
    check_every_path(CppTarget(), name)


def check_every_path(target, name):
    form, weight = FORMS[name], random_published(FORMS[name])
    call, values = linear(target, spec := LinearSpec(form, F32), weight), weight.dequantize().double()
    assert rounds_activations(spec) == ("fp8" not in name)

    def assert_exact(x, slack=0):
        assert ((call(x) - x.double() @ values.T).abs() <= 2e-6 * (x.double().abs() @ values.abs().T) + slack).all()

    assert_exact(whole_numbers(14, form.columns))  # so that one wrong level or scale shows
    outliers = torch.randn(form.columns, form.columns) + 1e6 * torch.eye(form.columns)  # each column is one once
    assert_exact(outliers, 0.02 * values.abs().sum(1))
    ignored = torch.linalg.svd(values).Vh[-1] * form.columns**0.5  # so the guard must multiply again in float
    assert_exact((torch.randn(3, form.columns) + 3000 * ignored).float())

    x = torch.randn(9, form.columns)
    assert errors(call(x), x, values).mean() < 0.012


@pytest.mark.parametrize("name", ["q6_k", "iq4_xs"])
def test_the_largest_products_overflow_no_sum(target, name):
    """A row of the weight has its least and largest levels where a row of `x` has its two signs, or the reverse."""
    form, signs = FORMS[name], torch.randn(20, 512).sign()
    signs[0], signs[1], signs[2] = 1, -1, torch.tensor([1, -1]).repeat(256)
    x = signs * torch.rand(20, 512) ** torch.linspace(0, 3, 20)[:, None]
    levels = form.level(torch.arange(2**form.bits))
    codes = torch.where(torch.cat([signs, -signs]) > 0, levels.argmax(), levels.argmin())
    weight = random_published(form).with_tensors(codes=pack_bits(codes, form.bits))
    y, values = linear(target, LinearSpec(form, F32), weight)(x), weight.dequantize().double()
    assert ((y - x.double() @ values.T).abs() <= 0.005 * values.abs().sum(1)).all()


@pytest.mark.parametrize("name", ["fp8_odd", "q4_k", "iq4_xs"])
def test_a_lookup_gives_the_exact_values(target, name):
    weight, ids = random_published(form := FORMS[name]), torch.randperm(form.rows)
    kernel = target.build([spec := EmbeddingSpec(form, F32)])[spec]
    assert torch.equal(kernel(ids, Operands(target.pack(weight))), weight.dequantize()[ids])


def test_every_code_of_a_scale(target):
    for form in Nvfp4Encoding.of(16, 256), Mxfp4Encoding.of(16, 512):
        fields = {"codes": torch.ones(16, form.columns), "scale_codes": torch.arange(256).view(16, 16)}
        weight = form.from_fields(fields | {"units": torch.rand(16, 1)})
        kernel = target.build([spec := EmbeddingSpec(form, F32)])[spec]
        assert torch.equal(kernel(torch.arange(16), Operands(target.pack(weight))), weight.dequantize())


@pytest.mark.parametrize("name", ["q4_k", "iq4_xs"])
def test_a_schemes_own_integers_are_multiplied_exactly(name):
    weight, rounding = random_published(form := FORMS[name]), Rounding.of(8, None, form.columns)
    spec, values = LinearSpec(form, F32, RowTransform(rounding=rounding)), weight.dequantize().double()
    x = torch.cat([torch.randint(-127, 128, (8, form.columns)), torch.full((1, form.columns), 127)]).float()
    x[:, 0] = 127
    assert rounds_activations(spec) and errors(linear(CppTarget(), spec, weight)(x), x, values).max() < 1e-5


def test_a_table_that_bytes_only_come_near(target):
    """Its levels' errors would add up along a row where the activations have a mean."""
    codes = NORMAL.nearest(0.4 * torch.randn(NORMAL.rows, NORMAL.columns)).long()
    codes[:, :64] = NORMAL.levels.index(0)
    weight = NORMAL.pack(codes, 0.5 + torch.rand(NORMAL.rows, NORMAL.groups))
    x, values = torch.randn(16, NORMAL.columns), weight.dequantize().double()
    x[4:8], x[8:12], x[12:, :64] = x[4:8].relu(), x[8:12] + 1, 300 * x[12:, :64]
    found = errors(linear(target, LinearSpec(NORMAL, F32), weight)(x), x, values)
    assert found[:12].min() > 1e-3 and found[:12].max() < 0.014 and found[12:].max() < 0.02
    assert errors(linear(target, LinearSpec(NORMAL, F32, exact_activations=True), weight)(x), x, values).max() < 1e-5
    assert not rounds_activations(LinearSpec(NORMAL, F32, RowTransform(rounding=Rounding.of(8, None, 4096))))


@pytest.mark.parametrize("zero", [Zero.FLOAT, Zero.OFFSET])
def test_a_table_with_zero_points(zero):
    weight = random_published(form := with_table(40, 150, 3, 32, zero))
    x, values = torch.randn(9, 150), weight.dequantize().double()
    found = errors(linear(CppTarget(), LinearSpec(form, F32), weight)(x), x, values)
    assert 1e-3 < found.mean() < 0.015


def test_experts_read_their_own_tables():
    target, spec = CppTarget(), LinearSpec(form := FORMS["iq4_xs"], F32, experts=3, fan=3)
    weights, x = [random_published(form) for _ in range(3)], whole_numbers(5, form.columns)
    operands = Operands(target.pack_experts(weights), chosen=torch.tensor([2, 0, 1]).repeat(5, 1))
    values = torch.cat([weights[index].dequantize() for index in (2, 0, 1)]).double()
    assert errors(target.build([spec])[spec](x[:, None], operands).flatten(1), x, values).max() < 1e-5


@torch.no_grad()
def test_siblings_of_different_types_are_on_the_native_step():
    model = language_model("llama", hidden_size=256, intermediate_size=256, num_hidden_layers=1, head_dim=64)
    settings = {"method": "rtn", "rotate": (), "overrides": {"v_proj": "Q6_K", "down_proj": "IQ4_XS"}}
    bound = qcompile.compile(model, "Q4_K", **settings)._engine.bound
    q, k, v = (bound.calls[f"model.layers.0.self_attn.{name}_proj"] for name in "qkv")
    assert q is k and (q.spec.weight.describe(), v.spec.weight.describe()) == ("Q4_K", "Q6_K")
    reference = bind(bound.program, Machine(kernels=Kernels.REFERENCE))  # its weights are read back from the kernels'
    ids, cuts = tokens(2, 12), [9, 10, 12]
    expected = run(TorchSession, derive_step(reference), ids, cuts)
    assert relative_error(run(NativeSession, derive_step(bound), ids, cuts), expected) < 0.03


def test_unpack_inverts_pack(target):
    for form in [*FORMS.values(), *published(3, 256).values(), Mxfp4Encoding.of(17, 40), Nvfp4Encoding.of(5, 6)]:
        weight = random_published(form)
        assert same_weight(weight, target.unpack(form, target.pack(weight))), form


def test_a_weight_takes_about_its_stored_bytes():
    for name, form in published(2048, 2048).items():
        assert layout_of(form).nbytes < 1.04 * form.nbytes, name
