import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from qcompile.algorithms.grid import Grid
from qcompile.algorithms.rtn import rtn
from qcompile.ir import ops
from qcompile.ir.encodings.bits import pack_bits, unpack_bits
from qcompile.ir.ops import qc
from qcompile.ir.state import STATE_OPS


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.integers(1, 8), st.lists(st.integers(0, 255), min_size=1, max_size=40))
def test_codes_are_a_dense_stream_with_the_low_bit_first(bits, values):
    codes = [value % 2**bits for value in values]
    stream = sum(code << (bits * index) for index, code in enumerate(codes))
    packed = pack_bits(torch.tensor(codes), bits)
    assert bytes(packed.tolist()) == stream.to_bytes((len(codes) * bits + 7) // 8, "little")
    assert unpack_bits(packed, bits, len(codes)).tolist() == codes


def samples():
    x, heads = torch.randn(2, 5, 24), torch.randn(2, 4, 5, 8)
    return {
        "activation": (x, "gelu_tanh"),
        "norm": (x, torch.randn(24), None, 1e-5, True),
        "hadamard": (x, 16),
        "permute_channels": (x, torch.randperm(24).int()),
        "rope": (heads, torch.randn(5, 8), torch.randn(5, 8)),
        "attention": (heads, heads[:, :2].clone(), heads[:, 2:].clone(), torch.ones(2, 5), None, 0.3, True, 3, 0.0),
    }


@pytest.mark.parametrize("name", samples())
def test_each_op_passes_opcheck(name):
    assert set(torch.library.opcheck(getattr(qc, name).default, samples()[name]).values()) == {"SUCCESS"}


def test_the_ops_on_a_packed_weight_are_those_on_its_dequantized_value():
    """torch cannot pass a `PackedWeight`, so opcheck does not apply to them."""
    weight = rtn(torch.randn(7, 24), Grid(3, 16, False, integer_zeros=True))
    x, bias, order, ids = torch.randn(2, 5, 24), torch.randn(7), torch.randperm(24).int(), torch.tensor([[0, 6]])
    torch.testing.assert_close(ops.linear(x, weight, bias, order), F.linear(x[..., order], weight.dequantize(), bias))
    torch.testing.assert_close(ops.embedding(ids, weight, torch.float32), weight.dequantize()[ids])


@pytest.mark.parametrize("seed", range(12))
def test_attention_with_any_terms_is_its_definition_however_the_text_is_cut(seed, monkeypatch):
    monkeypatch.setattr(ops, "_QUERIES_AT_A_TIME", 4)
    choose, _ = random.Random(seed), torch.manual_seed(seed)
    q, (k, v), padding = (
        torch.randn(2, 4, 11, 8).double(),
        torch.randn(2, 2, 2, 11, 8).double(),
        torch.rand(2, 11) < 0.7,
    )
    (window, chunk), softcap = choose.choice([(0, 0), (3, 0), (0, 4)]), choose.choice([0.0, 2.0])
    sinks, slopes, biases = (choose.choice([None, torch.randn(shape).double()]) for shape in (4, 4, (4, 3)))
    expected = torch.zeros_like(q)
    for row, head, at in itertools.product(range(2), range(4), range(11)):
        real, first = padding[row].tolist(), padding[row].tolist().index(True)
        seen = [key for key in range(at + 1) if real[key] and (not window or at - key < window)]
        seen = [key for key in seen if not chunk or (key - first) // chunk == (at - first) // chunk]
        scores = k[row, head // 2, seen] @ q[row, head, at] * 0.5
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        for index, key in enumerate(seen):
            scores[index] -= 0 if slopes is None else slopes[head] * sum(real[key + 1 : at + 1])
            scores[index] += 0 if biases is None else biases[head, min(at - key, 2)]
        total = scores.exp().sum() + (0 if sinks is None else sinks[head].exp())
        expected[row, head, at] = scores.exp() / total @ v[row, head // 2, seen]
    settings = None, 0.5, True, window, softcap, chunk, sinks, slopes, biases
    torch.testing.assert_close(ops.attention(q, k, v, padding, *settings), expected)

    op, cuts = STATE_OPS[qc.attention.default], [0, *sorted(choose.sample(range(1, 11), 4)), 11]
    state = op.empty(q, k, v)
    for start, end in itertools.pairwise(cuts):
        y, state = op.resume(state, *(x[:, :, start:end] for x in (q, k, v)), padding[:, :end], *settings)
        torch.testing.assert_close(y, expected[:, :, start:end])
    assert state[0].shape[2] == (window or chunk or 11)
