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


@pytest.mark.parametrize(("window", "softcap"), [(0, 0.0), (3, 0.0), (3, 2.0)])
def test_attention_is_a_weighted_mean_of_what_each_query_may_see(window, softcap):
    q, (k, v) = torch.randn(1, 4, 2, 8).double(), torch.randn(2, 1, 2, 6, 8).double()
    padding = torch.tensor([[0, 1, 1, 0, 1, 1]])
    actual = ops.attention(q, k, v, padding, None, 0.5, True, window, softcap)
    for head, row in torch.cartesian_prod(torch.arange(4), torch.arange(2)).tolist():
        seen = [key for key in range(5 + row) if padding[0, key] and (not window or 4 + row - key < window)]
        scores = k[0, head // 2, seen] @ q[0, head, row] * 0.5
        weights = F.softmax(softcap * torch.tanh(scores / softcap) if softcap else scores, 0)
        torch.testing.assert_close(actual[0, head, row], weights @ v[0, head // 2, seen])
