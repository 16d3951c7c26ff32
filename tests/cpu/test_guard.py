"""Rounding to int8 that the scheme did not ask for costs about what it costs on Gaussian rows, against float64."""

import pytest
import torch
from cpu.cases import random_operands, transformed
from models import language_model, tokens
from torch import nn

import qcompile
from qcompile.codegen.oracle import Operands
from qcompile.codegen.spec import LinearSpec, Norm, RowTransform
from qcompile.ir import ops
from qcompile.ir.encodings import IntEncoding, Zero
from qcompile.ir.ops import Activation

F32 = torch.float32
N, K, ROWS = 96, 2048, 21
MOST = {8: 0.015, 4: 0.02}  # of a row's outputs, by the weight's bits. Gaussian rows lose 0.005 to 0.006.
FORMATS = [IntEncoding(N, K, 8, K, Zero.IMPLIED, F32), IntEncoding(N, K, 4, 64, Zero.IMPLIED, F32)]


def ignored(x, w, columns, size):
    x[:, columns], w[:, columns] = size * (1 + 0.01 * torch.randn_like(x[:, columns])), 0
    return x, w


def cancelling(w):
    w[:, 1::2] = -w[:, ::2]
    return w


def rotated(x, w):
    """An outlier, spread by a Hadamard transform to a common offset, which the weights cancel."""
    x[:, ::64] = 500
    return ops.hadamard(x, 64), cancelling(w)


def in_one_span(x, w):
    """All the weights meet one span, where half of the values are large."""
    w[:, 32:] = 0
    return ignored(x, w, slice(0, 32, 2), 30)


CASES = {
    "one column": lambda x, w: ignored(x, w, [7], 2020),
    "a column in each span": lambda x, w: ignored(x, w, slice(3, K, 32), 300),
    "a third of the columns": lambda x, w: ignored(x, w, slice(0, K, 3), 100),
    "mild columns": lambda x, w: ignored(x, w, slice(0, K, 16), 9),
    "outliers of many sizes": lambda x, w: ignored(x, w, slice(0, K, 16), torch.logspace(0.5, 6, K // 16)),
    "outliers that count": lambda x, w: (x * (1 + 200 * (torch.rand_like(x) < 0.01)), w),
    "an offset": lambda x, w: (x + 100, cancelling(w)),
    "a rotated outlier": rotated,
    "heavy tails": lambda x, w: (x / torch.randn_like(x), w),
    "weights in one span": in_one_span,
    "equal values that round alike": lambda x, w: ignored(1 + 0.01 * x, w.abs(), slice(0, K, 3), 100),
    "tiny values": lambda x, w: ignored(1e-25 * x, w, slice(0, K, 3), 1e-22),
    "huge values": lambda x, w: ignored(1e25 * x, w, slice(0, K, 3), 1e28),
}


def whole_weights(form):
    top = 2 ** (form.bits - 1) - 1
    return (torch.randn(form.rows, form.columns) * top / 3).round().clamp(-top, top)


def packed(form, w):
    codes = (w + form.implied_zero).long()
    return form.pack(codes, torch.ones(form.rows, form.groups))


def errors(actual, exact):
    return (actual.double() - exact).norm(dim=-1) / exact.norm(dim=-1)


def both_ways(kernel, x, operands):
    """Many rows at once, as in prefill. A row alone, as in decoding, must give the same bits."""
    y = kernel(x, operands)
    torch.testing.assert_close(torch.stack([kernel(row, operands) for row in x]), y, rtol=0, atol=0, equal_nan=True)
    return y


@pytest.fixture(params=FORMATS, ids=lambda form: f"{form.bits} bits")
def form(request):
    return request.param


@pytest.fixture
def linear(target, form):
    kernel = target.build([spec := LinearSpec(form, F32)])[spec]
    return lambda x, w: both_ways(kernel, x, Operands(target.pack(packed(form, w))))


def test_outliers_of_any_kind(linear, form):
    for name, case in CASES.items():
        x, w = case(torch.randn(ROWS, K), whole_weights(form))
        assert errors(linear(x, w), x.double() @ w.double().T).max() < MOST[form.bits], name


def test_ordinary_rows_stay_in_int8(linear, form):
    x, w = torch.randn(ROWS, K), whole_weights(form)
    x[1], x[2], x[3] = x[1].relu(), x[2] * (torch.rand(K) < 0.1), x[3] * torch.randn(K)
    x[4, 7], x[5, ::3], w[:, 7], w[:, ::3] = 2020, 100, 0, 0
    found = errors(linear(x, w).view(ROWS, -1, 16), (x.double() @ w.double().T).view(ROWS, -1, 16))
    is_rounded = (found > 1e-4).float().mean(1)
    assert is_rounded[5] == 0 and (is_rounded[:5] > 0.5).all() and is_rounded[6:].mean() > 0.95


def test_threads_and_blocks_of_rows_keep_their_own_outliers(linear, form):
    x, w, before = torch.randn(150, K) / torch.randn(150, K), whole_weights(form), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert errors(linear(x, w), x.double() @ w.double().T).max() < MOST[form.bits]
    finally:
        torch.set_num_threads(before)


def test_nan_and_infinity_give_what_floats_give(linear, form):
    x, w = torch.randn(4, K), whole_weights(form)
    x[0, 5], x[1, 70], x[2, K - 1] = torch.nan, torch.inf, -torch.inf
    y, exact = linear(x, w), (x.double()[:, None] * w.double()).sum(-1)
    torch.testing.assert_close(y[:3].double(), exact[:3], equal_nan=True)
    assert errors(y[3], exact[3]) < MOST[form.bits]


def test_a_bias_neither_exposes_nor_excuses_the_error(target):
    kernel = target.build([spec := LinearSpec(form := FORMATS[0], F32, bias=True)])[spec]
    x, w = torch.randn(ROWS, K) + 40, whole_weights(form)
    operands = Operands(target.pack(packed(form, w)), -40 * w.sum(1))
    assert errors(both_ways(kernel, x, operands), x.double() @ w.double().T + operands.bias).max() < MOST[form.bits]
    operands = Operands(target.pack(packed(form, cancelling(w))), torch.full((N,), 1e6))
    assert errors(both_ways(kernel, x, operands) - 1e6, x.double() @ w.double().T).max() < MOST[form.bits]


def test_outliers_that_a_prologue_makes(target):
    prologue = RowTransform(Norm.LAYER, 1e-5, gain=True, shift=True, hadamard=64, permute=True)
    spec = LinearSpec(form := FORMATS[1], F32, prologue, activation=Activation.SILU, gated=True)
    x, w = torch.randn(ROWS, K), cancelling(whole_weights(form))
    operands = random_operands(spec)
    operands.shift[::64] = 500
    operands = operands._replace(weight=target.pack(packed(form, w[:, operands.order])))
    gate, up = (transformed(prologue, x, operands) @ w[:, operands.order].double().T).chunk(2, -1)
    y = both_ways(target.build([spec])[spec], x, operands)
    assert errors(y, Activation.SILU(gate) * up).max() < MOST[form.bits]


def test_each_expert_is_judged_by_its_own_weights(target):
    spec = LinearSpec(form := FORMATS[1], F32, experts=3)
    kernel, weights = target.build([spec])[spec], [whole_weights(form) for _ in range(3)]
    weights[0][:, :32] = 0
    x, weights[2] = in_one_span(torch.randn(ROWS, K), weights[2])
    x[:, 100], weights[0][:, 100], weights[1][:, 100] = 2020, 0, 0
    stored = target.pack_experts([packed(form, w) for w in weights])
    for rows in (1, ROWS):
        chosen = torch.arange(3).repeat(rows, 1)
        y = kernel(x[:rows, None].repeat(1, 3, 1), Operands(stored, chosen=chosen))
        assert (
            errors(y, torch.einsum("rk,enk->ren", x[:rows].double(), torch.stack(weights).double())).max()
            < MOST[form.bits]
        )


@torch.no_grad()
def test_a_year_among_the_inputs():
    model, x = nn.Linear(64, 64), torch.randn(50, 64)
    ignored(x, model.weight, [5], 2020)
    q = qcompile.compile(model, "W8A16", (torch.randn(4, 64),))
    assert errors(q(x), model.double()(x.double())).mean() < 0.008


@torch.no_grad()
def test_a_language_models_layers_and_head():
    model, ids = language_model("gpt2", n_layer=1), tokens(2, 9)
    block, head = model.transformer.h[0], model.lm_head.weight
    block.ln_1.bias[3], block.attn.c_attn.weight[3] = 300, 0
    block.ln_2.bias[::2], block.mlp.c_fc.weight[::2] = 100, 0
    model.transformer.ln_f.bias[7], head[:, 7] = 300, 0
    q = qcompile.compile(model, "W8A16")
    made = q.generate(ids, max_new_tokens=4, return_dict_in_generate=True, output_logits=True)
    exact = model.double()(made.sequences).logits
    assert errors(q(made.sequences).logits, exact).mean() < 0.02
    assert errors(torch.stack(made.logits, 1), exact[:, 8:-1]).mean() < 0.02


def test_small_errors_in_logits_are_left(target):
    """An offset that the weights cancel gives an error of about 2.5%, and a larger one 10%."""
    form, spec = FORMATS[0], LinearSpec(FORMATS[0], F32, logits=True)
    w, x = cancelling(whole_weights(form)), torch.randn(ROWS, K)
    kernel, operands = target.build([spec])[spec], Operands(target.pack(packed(form, w)))

    def error(x):
        return errors(kernel(x, operands), x.double() @ w.double().T).median()

    assert 0.015 < error(1e-4 * (x + 7)) < 0.0375
    assert error(x + 7) < 0.015 and error(1e-4 * (x + 40)) < 0.015
