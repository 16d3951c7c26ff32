"""A scheme's own rounding of activations and of the cache, on each instruction set."""

import pytest
import torch
from cpu.cases import random_operands, random_weight, transformed
from cpu.test_session import run, step_of
from models import language_model, relative_error, tokens
from roundings import clear_of_ties, rounded

from qcompile import Scheme
from qcompile.codegen.spec import FloatFormat, LinearSpec, Norm, RowSpec, RowTransform
from qcompile.ir.encodings import IntEncoding, TrellisEncoding, Zero
from qcompile.ir.rounding import Rounding
from qcompile.runtime.cpu.session import NativeSession
from qcompile.runtime.torch_session import TorchSession

F32, K = torch.float32, 200
EVERYTHING = {"norm": Norm.RMS, "eps": 1e-6, "gain": True, "hadamard": 128, "permute": True}
CASES = [  # the weight, the activations' bits and group, the rest of the prologue, and whether the products are integer
    (IntEncoding(40, K, 8, K, Zero.IMPLIED), 8, None, {}, True),
    (IntEncoding(40, K, 4, 64), 8, None, EVERYTHING, True),
    (IntEncoding(23, K, 4, 128, Zero.IMPLIED), 4, None, {}, True),
    (IntEncoding(40, K, 3, 38, Zero.FLOAT), 4, 76, {}, True),
    (IntEncoding(40, K, 4, 64), 4, 64, EVERYTHING, True),
    (TrellisEncoding(40, K, 5, K), 8, None, {}, True),
    (IntEncoding(40, K, 4, 64), 4, 24, {}, False),
    (FloatFormat(9, K, F32), 8, None, EVERYTHING, False),
]


def test_linears_match_float64_on_the_same_integers(target):
    specs = [
        LinearSpec(form, F32, RowTransform(**rest, rounding=Rounding.of(bits, group, K)), exact_activations=bits == 4)
        for form, bits, group, rest, _ in CASES
    ]
    for (spec, kernel), (*_, is_integer) in zip(target.build(specs).items(), CASES, strict=True):
        assert ("float products" not in kernel.name) == is_integer
        weight, values = random_weight(spec.weight)
        operands, rounding = random_operands(spec, target.pack(weight)), spec.prologue.rounding
        before = lambda x, spec=spec, operands=operands: transformed(spec.prologue, x, operands)  # noqa: E731
        for rows in (1, 7, 70):
            x = clear_of_ties(rounding, before, lambda count: torch.randn(count, K), rows)
            inputs = rounded(rounding, before(x))
            assert ((kernel(x, operands) - inputs @ values.T).abs() <= 2e-6 * inputs.abs() @ values.abs().T).all(), spec
        x[3], x[4, 100], x[5, 199] = 0, torch.nan, torch.inf
        y = kernel(x, operands)
        assert not y[3].any() and y[4:6].isnan().all() and y[6:].isfinite().all()


def test_fp8_inputs_are_not_taken_for_integers(target):
    spec = LinearSpec(IntEncoding(40, K, 4, 64), F32, RowTransform(rounding=(rounding := Rounding.fp8(128, K))))
    (weight, values), kernel = random_weight(spec.weight), target.build([spec])[spec]
    x = clear_of_ties(rounding, lambda x: x, lambda count: torch.randn(count, K), 7, margin=1e-4)
    x[3], x[4, 100], x[5, 199] = 0, torch.nan, torch.inf
    y = kernel(x, random_operands(spec, target.pack(weight)))
    assert relative_error(y[:3], rounded(rounding, x[:3]) @ values.T) < 1e-6 and "float products" not in kernel.name
    assert not y[3].any() and y[4:6].isnan().all()


@pytest.mark.parametrize("rounding", [Rounding.of(4, 32, 70), Rounding.fp8(32, 70)])
def test_rounding_alone(target, rounding):
    spec = RowSpec(70, F32, RowTransform(rounding=rounding))
    x = clear_of_ties(rounding, lambda x: x, lambda count: torch.randn(count, 70) ** 5, 5, margin=1e-5)
    y = target.build([spec])[spec](x, random_operands(spec))
    torch.testing.assert_close(y.double(), rounded(rounding, x), rtol=1e-6, atol=0)


@pytest.mark.parametrize(("bits", "width"), [(4, 22), (4, 64), (8, 22)])
def test_a_packed_cache(target, bits, width):
    """One layer, so that both sessions round the same keys. A few still fall on the other side of a tie."""
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": width, "max_position_embeddings": 512}
    model = language_model("mistral", sliding_window=200, num_hidden_layers=1, **sizes)
    step, plain = (step_of(model, Scheme(kv_bits=kv, head_bits=16), ignore="*_proj", rotate="R3") for kv in (bits, 16))
    ids, cuts = tokens(2, 300), [3, 4, 290, 291, 300]
    mask = torch.arange(300) >= torch.tensor([0, 2])[:, None]
    actual, expected = (run(kind, step, ids, cuts, mask) for kind in (NativeSession, TorchSession))
    assert relative_error(actual, expected) < 0.05 * relative_error(
        run(NativeSession, plain, ids, cuts, mask), expected
    )
    if width == 64:
        assert NativeSession(step, 64)._native.window_bytes == step.cache_bytes(64) == 64 * 2 * 2 * (32 + 4)
