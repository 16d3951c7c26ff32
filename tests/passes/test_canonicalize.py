import math

import pytest
import torch
import torch.nn.functional as F
from graphs import Function, canonical, error_against, family, inputs_for, ops_of
from models import FAMILIES, relative_error, tokens
from torch import nn

from qcompile.ir.interpreter import run
from qcompile.ir.nodes import args_of
from qcompile.ir.ops import aten, qc
from qcompile.ir.program import shape_of
from qcompile.ir.verify import verify

LEFTOVERS = {"matmul", "addmm", "einsum", "softmax", "rsqrt", "layer_norm", "scaled_dot_product_attention", "dropout"}


def checked(function, *shapes, **parts):
    model = Function(function, **parts)
    program = canonical(model, *(torch.randn(shape) for shape in shapes))
    assert error_against(model, program, *(torch.randn(3, *shape[1:]) for shape in shapes)) < 1e-5
    return program


@pytest.mark.parametrize("name", [*FAMILIES, "nameless"])
def test_each_family_is_left_with_canonical_ops_only(name):
    model, program = family(name)
    assert not LEFTOVERS & set(ops_of(program))
    assert ops_of(program)["attention"] == 2
    assert all(args_of(node)[4] is None and args_of(node)[6] for node in program.find(qc.attention.default))
    assert error_against(model, program) < 1e-5


class ThreeAxes(nn.Module):
    """Takes each third of its frequencies from one of three positions, which are equal or else `step` apart."""

    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, positions):
        axes = positions.expand(3, -1, -1)
        axes = axes + self.step * torch.arange(3.0)[:, None, None] if self.step else axes
        angles = (axes[..., None] * torch.linspace(0.1, 1, 6)).cos()
        return torch.cat([part[axis] for axis, part in enumerate(angles.split(2, -1))], -1)


@pytest.mark.parametrize("step", [0, 1])
def test_picks_from_equal_copies_become_one(step):
    program = canonical(module := ThreeAxes(step), positions := torch.arange(10.0).view(2, 5))
    assert len(program.find(aten.select.int)) == (3 if step else 1)
    assert error_against(module, program, positions) < 1e-6


def test_written_out_attention_states_its_window_soft_cap_and_key_heads():
    model, program = family("gemma2", attention="eager")
    first, second = program.find(qc.attention.default)
    assert args_of(first)[5:9] == (pytest.approx(0.25), True, 5, 2.0)
    assert args_of(second)[7] == 0
    assert shape_of(args_of(first)[1])[1] == 2

    ids, mask, positions = inputs_for(program, tokens(2, 12))
    mask[0, :4] = mask[1, 9:] = 0
    with torch.no_grad():
        expected = model(ids, attention_mask=mask).logits
    assert relative_error(run(program, [ids, mask, positions])[0][mask == 1], expected[mask == 1]) < 1e-5


def test_a_window_too_long_to_probe_is_still_found():
    _, program = family("mistral", sliding_window=131072, num_hidden_layers=1)
    assert args_of(program.find(qc.attention.default)[0])[7] == 131072


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x @ m.w.T + m.b,
        lambda m, x: torch.addmm(m.b, x.flatten(0, 1), m.w.t()).view(*x.shape[:2], -1),
        lambda m, x: torch.einsum("oi,...i->...o", m.w, x),
        lambda m, x: (m.w @ x.mT).mT,
        lambda m, x: F.linear(x, m.w * 2 + 1, bias=m.b),
    ],
)
def test_every_spelling_of_a_linear_is_one_op(function):
    assert set(ops_of(checked(function, (2, 5, 8), w=(6, 8), b=(6,)))) == {"linear"}


def centred(m, x):
    x = x - x.mean(-1, keepdim=True)
    return x * (x.square().mean(-1, keepdim=True) + 1e-3).rsqrt() * m.g + m.b


@pytest.mark.parametrize(
    ("function", "eps", "centre"),
    [
        (lambda m, x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + m.g), 1e-6, False),
        (lambda m, x: m.g * x / ((x * x).sum(2, keepdim=True) / 8 + 1e-5).sqrt(), 1e-5, False),
        (lambda m, x: F.rms_norm(x, (8,), m.g, 1e-4), 1e-4, False),
        (lambda m, x: (x - x.mean(-1, True)) / (x.var(-1, False, True) + 1e-12).sqrt() * m.g + m.b, 1e-12, True),
        (centred, 1e-3, True),
    ],
)
def test_every_spelling_of_a_norm_is_one_op(function, eps, centre):
    program = checked(function, (2, 5, 8), g=(8,), b=(8,))
    assert set(ops_of(program)) == {"norm"}
    assert args_of(program.find(qc.norm.default)[0])[3:] == (pytest.approx(eps, rel=1e-5), centre)


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda m, x: x * torch.sigmoid(x), "silu"),
        (lambda m, x: x / (1 + torch.exp(-x)), "silu"),
        (lambda m, x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), "gelu"),
        (lambda m, x: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), "gelu_tanh"),
    ],
)
def test_a_written_out_activation_is_one_op(function, kind):
    program = checked(lambda m, x: function(m, m.a(x)), (2, 8), a=nn.Linear(8, 8))
    assert [node.args[1] for node in program.find(qc.activation.default)] == [kind]


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x * torch.sigmoid(1.702 * x),
        lambda m, x: x * torch.sigmoid(x.clamp(max=1e4)),
        lambda m, x: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-3),
        lambda m, x: x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt(),
        lambda m, x: x * (x.pow(4).mean(-1, keepdim=True) + 1e-6).rsqrt(),
    ],
)
def test_a_near_miss_is_left_alone(function):
    program = checked(lambda m, x: function(m, m.a(x)), (2, 8, 8), a=nn.Linear(8, 8))
    assert not {"norm", "activation"} & set(ops_of(program))


def attend(mask):
    def function(m, x):
        q, k, v = m.a(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return mask(q @ k.mT / 2, torch.arange(q.shape[2])).softmax(-1) @ v

    return function


@pytest.mark.parametrize(
    ("mask", "causal", "window"),
    [
        (lambda s, i: s.masked_fill(i > i[:, None], -math.inf), True, 0),
        (lambda s, i: torch.where((i <= i[:, None]) & (i[:, None] - i < 3), s, -1e9), True, 3),
        (lambda s, i: s.masked_fill((i > i[:, None]) | (i[:, None] - i >= 128 / 2), -math.inf), False, None),
        (lambda s, i: s.masked_fill((i > i[:, None]) | (i[:, None] - i >= torch.tensor(64)), -math.inf), False, None),
        (lambda s, i: s.masked_fill((i > i[:, None]) | (i[:, None] // 16 - i // 16 > 3), -math.inf), False, None),
        (lambda s, i: s.masked_fill(i < i[:, None], -math.inf), False, None),
        (lambda s, i: s.masked_fill((i > i[:, None]) | (i // 64 != i[:, None] // 64), -math.inf), True, 0),
        (lambda s, i: s.masked_fill((i > i[:, None]) | ((i + 1) // 64 != i[:, None] // 64), -1e9), False, None),
        (lambda s, i: s.masked_fill(i > i[:, None], -1e9) - 0.1 * (i - i[:, None]).abs(), None, None),
        (lambda s, i: s.masked_fill(i > i[:, None], -1e9) + 0.1 * (i - i[:, None]), False, None),
        (lambda s, i: s.masked_fill(i > i[:, None], -1e9) + (i / i.shape[0])[None], False, None),
        (
            lambda s, i: s.masked_fill((i > i[:, None]) | (i[:, None] - i > 20) | (i // 64 != i[:, None] // 64), -1e9),
            False,
            None,
        ),
    ],
)
def test_a_mask_is_stated_only_if_it_is_causal_a_window_or_a_chunk(mask, causal, window):
    model = Function(attend(mask), a=nn.Linear(8, 24))
    program = canonical(model, torch.randn(2, 6, 8))
    assert error_against(model, program, torch.randn(1, 70, 8)) < 1e-5
    for node in program.find(qc.attention.default):
        assert (args_of(node)[4] is None) == (window is not None)
        assert args_of(node)[6:8] == (bool(causal), window or 0)
    assert causal is None or ops_of(program)["attention"] == 1


@pytest.mark.parametrize(
    ("shown", "fill", "is_padding"),
    [
        (lambda ids: ids[:, None, None] != 0, -math.inf, True),
        (lambda ids: ids[:, None, None] != 0, -1e9, False),  # a row of padding alone takes the mean of the values
        (lambda ids: ids[:, None, None] > 0, -math.inf, False),
        (lambda ids: ((ids != 0) & (ids != 102))[:, None, None], -math.inf, False),
        (lambda ids: ids != 0, -math.inf, False),  # its rows are the queries'
    ],
)
def test_an_input_is_padding_only_if_its_zeros_alone_hide_keys(shown, fill, is_padding):
    def function(m, x, ids):
        return attend(lambda s, i: s.masked_fill(~shown(ids), fill))(m, x + m.places)

    model, x, ids = Function(function, a=nn.Linear(8, 24), places=(5, 8)), torch.randn(5, 5, 8), tokens(5, 5)
    program = canonical(model, x, ids)
    ids[:, 1], ids[:, 2], ids[0, 3] = -1, 102, 0
    ids[1] *= fill == -math.inf
    assert error_against(model, program, x, ids) < 1e-5
    assert [args_of(node)[3] for node in program.find(qc.attention.default)] == [
        program.inputs[1] if is_padding else None
    ]


def test_a_bias_on_another_split_of_batch_and_heads_is_not_taken_for_one_on_the_heads():
    def function(m, x):
        q, k, v = m.a(x + m.places).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4).flatten(1, 2)
        queries = q.view(4, 2, 5, 4).relu().flatten(0, 1)
        return ((queries @ k.mT).view(2, 4, 5, 5) + m.bias).view(8, 5, 5).softmax(-1) @ v

    model, x = Function(function, a=nn.Linear(8, 24), places=(4, 5, 8), bias=(4, 5, 5)), torch.randn(4, 5, 8)
    assert error_against(model, canonical(model, x), x) < 1e-5


def test_torchs_own_encoder_layer_gets_a_fixed_width_and_attention():
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    program = canonical(model, torch.randn(2, 5, 16))
    assert ops_of(program)["attention"] == 1
    assert error_against(model, program, torch.randn(3, 7, 16)) < 1e-5


def test_a_width_that_export_left_as_a_formula_is_the_weights():
    def merge_pairs(m, x):
        return m.b(m.a(x).reshape(x.shape[0], x.shape[1] // 2, -1))

    program = checked(merge_pairs, (2, 6, 8), a=nn.Linear(8, 4), b=nn.Linear(8, 3))
    verify(program, "canonicalize")


def test_an_input_whose_width_the_code_checks_has_that_width_in_the_signature():
    def checking(m, x):
        if x.size(-1) != 8:
            raise AssertionError
        return m.a(x * x.pow(2).mean(-1, keepdim=True).rsqrt() * m.gain)

    program = checked(checking, (2, 6, 8), a=nn.Linear(8, 4), gain=(8,))
    assert program.signature.inputs[0].shape[2] == shape_of(program.inputs[0])[2] == 8


def _gated(m, scores, v):
    return scores.softmax(-1) @ v * (scores.logsumexp(-1) - m.sinks.view(1, -1, 1)).sigmoid().unsqueeze(-1)


def _with_a_column(m, scores, v):
    return torch.cat([scores, m.sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1).softmax(-1)[..., :-1] @ v


@pytest.mark.parametrize("mix", [_gated, _with_a_column])
def test_both_ways_to_write_a_sink_become_the_operand(mix):
    def function(m, x):
        (q, k, v), at = m.a(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4), torch.arange(x.shape[1])
        return mix(m, (q @ k.mT).masked_fill(at > at[:, None], -math.inf), v)

    model = Function(function, a=nn.Linear(8, 24), sinks=(2,))
    program = canonical(model, torch.randn(2, 6, 8))
    (node,) = program.find(qc.attention.default)
    assert args_of(node)[10] and not {"logsumexp", "cat"} & set(ops_of(program))
    assert error_against(model, program, torch.randn(1, 20, 8)) < 1e-5
