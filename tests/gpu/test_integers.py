"""The kernels on int8 tensor cores."""

import pytest
import torch
from gpu.cases import BFLOAT16, DEVICE, Layer, transformed
from gpu.test_compile import built
from models import language_model, relative_error, tokens
from roundings import clear_of_ties, rounded

import qcompile
from qcompile.codegen.spec import LinearSpec, Norm, RowSpec, RowTransform
from qcompile.codegen.triton.configs import Regime
from qcompile.codegen.triton.plan import plan
from qcompile.codegen.triton.platform import PLATFORMS
from qcompile.ir.encodings import IntEncoding, Zero
from qcompile.ir.ops import Activation
from qcompile.ir.rounding import Rounding

pytestmark = pytest.mark.filterwarnings("error::qcompile.errors.QCompileWarning")
F32, BF16, K = torch.float32, torch.bfloat16, 300
NORM = {"norm": Norm.RMS, "eps": 1e-6, "gain": True, "hadamard": 256}


@pytest.mark.parametrize(
    ("form", "bits", "group", "rest", "is_integer"),
    [
        (IntEncoding(40, K, 8, K, Zero.IMPLIED), 8, None, {}, True),
        (IntEncoding(40, K, 8, 128), 8, None, {}, True),
        (IntEncoding(23, K, 4, 64), 4, None, NORM, True),
        (IntEncoding(40, K, 3, 32, Zero.FLOAT), 8, 96, NORM, True),
        (IntEncoding(40, K, 1, K, Zero.IMPLIED), 4, 64, NORM | {"permute": True}, True),
        (IntEncoding(40, 1100, 4, 128, Zero.IMPLIED), 8, None, {}, True),
        (IntEncoding(40, 1100, 4, 64), 8, 32, {"norm": Norm.RMS, "eps": 1e-6, "hadamard": 64}, True),
        (IntEncoding(40, K, 4, 38), 8, None, {}, False),
        (IntEncoding(40, K, 4, 64), 4, 24, {}, False),
    ],
)
def test_linears_match_float64_on_the_same_integers(form, bits, group, rest, is_integer):
    rounding = Rounding.of(bits, group, form.columns)
    layer = Layer(LinearSpec(form, F32, RowTransform(**rest, rounding=rounding), bias=True))
    assert layer.kernel.name == ("triton" if is_integer else "triton (float products)")

    def before(x):
        return transformed(layer.transform, x.double(), layer.vectors)

    for rows in (1, 7, 70) if form.bits == 4 and rest else (1, 7):
        x = clear_of_ties(rounding, before, layer.input, rows, margin=2e-4)
        x[1:2] = 0
        inputs, actual = rounded(rounding, before(x)), layer.kernel(x.to(DEVICE), layer.operands()).cpu()
        error = (actual - (inputs @ layer.dense.T + layer.vectors.bias)).abs()
        assert (error <= 1e-5 * (inputs.abs() @ layer.dense.abs().T) + 1e-6).all()
    x[3, -1] = torch.nan
    assert layer.kernel(x.to(DEVICE), layer.operands()).isnan().all(1).nonzero().tolist() == [[3]]


@pytest.mark.parametrize(("group", "rows"), [(None, 1), (128, 20)])
def test_fp8_inputs_are_not_taken_for_integers(group, rows):
    rounding = Rounding.fp8(group, K)
    layer = Layer(LinearSpec(IntEncoding(16, K, 8, 128), F32, RowTransform(rounding=rounding)))
    x = clear_of_ties(rounding, lambda x: x, lambda count: layer.input(count) ** 5, rows, margin=1e-5)
    actual = layer.kernel(x.to(DEVICE), layer.operands()).cpu()
    assert relative_error(actual, rounded(rounding, x) @ layer.dense.T) < 1e-6 and layer.kernel.name == "triton"
    x[0, 7] = torch.nan
    assert layer.kernel(x.to(DEVICE), layer.operands())[0].isnan().all()


@pytest.mark.parametrize("rows", [3, 20])
def test_a_rounding_in_a_second_pass_takes_the_oracles_codes(rows):
    """Rounded to 16 bits between the passes, some inputs would take the next code."""
    rounding = Rounding.of(8, None, K)
    layer = Layer(
        LinearSpec(IntEncoding(16, K, 4, 64), torch.float16, RowTransform(**NORM, permute=True, rounding=rounding))
    )
    x = layer.input(rows)
    expected = rounded(rounding, transformed(layer.transform, x.double(), layer.vectors)) @ layer.dense.T
    assert relative_error(layer.kernel(x.to(DEVICE), layer.operands()).cpu(), expected) < 6e-4


@pytest.mark.parametrize("dtype", [torch.float16, BFLOAT16])
@pytest.mark.parametrize("bits", [4, 8])
def test_the_first_use_check_allows_for_ties(bits, dtype):
    transform = RowTransform(**NORM, permute=True, rounding=Rounding.of(bits, None, K))
    gated = LinearSpec(IntEncoding(64, K, 4, 64), dtype, transform, activation=Activation.SILU, gated=True)
    for layer in (Layer(gated), Layer(RowSpec(K, dtype, transform))):
        layer.kernel._check(plan(layer.spec, Regime.SPLITK64, layer.target.platform), layer.operands())
        assert layer.kernel(layer.input(2).to(DEVICE), layer.operands()).isfinite().all()


def test_w4a4kv4_generates_as_on_the_reference_kernels():
    model = language_model("llama", num_hidden_layers=1)
    ours, theirs = (
        qcompile.compile(model, "W4A4KV4", method="rtn", kernels=kernels, device=device)
        for kernels, device in (("triton", DEVICE), ("reference", "cpu"))
    )
    options = {"max_new_tokens": 3, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    generated = ours.generate(tokens(1, 5).to(DEVICE), **options)
    expected = theirs(generated.sequences.cpu()).logits[:, 4:-1]
    assert relative_error(torch.stack(generated.logits, 1).cpu(), expected) < 0.02
    assert {layer.kernel for layer in ours.report.layers} == {"triton"}


@pytest.mark.parametrize(
    ("arch", "cases"),
    [
        ("sm_80", [(1, Regime.GEMV1), (2, Regime.SPLITK16), (0, Regime.GEMM)]),
        ("sm_90", [(0, Regime.GEMV1), (0, Regime.SPLITK16), (1, Regime.GEMM)]),
    ],
)
def test_llama_2_7b_builds_without_spills(arch, cases):
    def spec(form, bits, **rest):
        return LinearSpec(form, BF16, RowTransform(**rest, rounding=Rounding.of(bits, None, form.columns)))

    specs = [
        spec(IntEncoding(12288, 4096, 8, 4096, Zero.IMPLIED), 8, norm=Norm.RMS, gain=True, hadamard=1024),
        spec(IntEncoding(4096, 11008, 4, 128, Zero.IMPLIED), 8, hadamard=1024),
        spec(IntEncoding(4096, 4096, 4, 64), 4),
    ]
    kernels = built(arch, [(specs[index], regime) for index, regime in cases])
    assert [kernel.name for kernel in kernels if kernel.spill_bytes] == []
    matmuls = [kernel for kernel in kernels if kernel.name.endswith("_i8")]
    assert len(matmuls) == 3
    assert all(kernel.tensor_cores and kernel.shared_bytes <= PLATFORMS[arch].shared_bytes for kernel in matmuls)
