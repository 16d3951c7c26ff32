"""Native attention in which each query sees every real key, against float64."""

from dataclasses import replace

import pytest
import torch
from models import relative_error

from qcompile.codegen.cpu.isa import Isa
from qcompile.codegen.cpu.toolchain import Toolchain, chosen_isa
from qcompile.codegen.spec import AttentionSpec
from qcompile.runtime.cpu import attention
from qcompile.runtime.cpu.library import shared_library


def case(key_width, value_width):
    """Four query heads share two key heads. The rows have no padding, holes, and no real key."""
    torch.manual_seed(0)
    q = torch.randn(3, 70, 4, key_width).transpose(1, 2) + 3 * torch.randn(key_width)
    k, v = torch.randn(3, 2, 141, key_width) + 50, torch.randn(3, 2, 141, value_width)
    real = torch.stack([torch.ones(141), torch.rand(141) < 0.6, torch.zeros(141)]).long()
    return AttentionSpec(4, 2, key_width, value_width, key_width**-0.5), q, k, v, real


def exact(spec, q, k, v, real):
    k, v = (x.double().repeat_interleave(2, 1) for x in (k, v))
    scores = (q.double() @ k.mT * spec.scale).masked_fill(real[:, None, None] == 0, -torch.inf)
    return scores.softmax(-1).where(real.any(1)[:, None, None, None], 0) @ v


@pytest.fixture(scope="module")
def library():
    return shared_library(Toolchain.find(chosen_isa()))


def test_float_products(library):
    operands = case(20, 7)
    assert relative_error(attention.stored_attention(library, *operands), exact(*operands)) < 1e-4


has_shorts = pytest.mark.skipif("avx2" not in chosen_isa().features, reason="only x86 multiplies 16-bit integers")


@has_shorts
@pytest.mark.parametrize("kind", ["plain", "outliers", "sink", "aligned", "rising", "tiny"])
def test_16_bit_integers_err_less_than_a_bfloat16_cache(library, kind):
    spec, q, k, v, real = case(67, 72)
    k -= 50
    if kind == "outliers":  # channels that are large in the keys alone, in the queries alone, and in the values
        q[..., 0], k[..., 0], q[..., 1], k[..., 1] = q[..., 0] / 30, k[..., 0] * 30, q[..., 1] * 30, k[..., 1] / 30
        v[..., 2] *= 50
    if kind == "sink":  # nearly all the weight goes to a key whose value is nearly 0
        q[..., 0], k[..., 0], k[:, :, 0, 0], v[:, :, 0] = 8, 0, 20, 1e-6
    if kind == "aligned":  # the largest sums that the codes can give
        q[:], k[:], v[:] = q * 1e-3 + 1, k * 1e-3 + 1, v * 1e-3 - 1.003
    if kind == "rising":  # each block's scores are far above those of the one before
        q[..., 0], k[..., 0] = 8, torch.arange(141) / 3 - 47
    if kind == "tiny":
        q, k, v = q * 1e9, k * 1e-9, v * 1e-12
    found = attention.stored_attention(library, replace(spec, cache_bits=16), q, k, v, real)
    expected, coarse = exact(spec, q, k, v, real), exact(spec, q, k.bfloat16(), v.bfloat16(), real)
    bound = 1 if kind == "outliers" else 0.3
    assert relative_error(found[..., 3:], expected[..., 3:]) < bound * relative_error(
        coarse[..., 3:], expected[..., 3:]
    )
    assert not found[2].any()


@has_shorts
def test_16_bit_integers_pass_on_a_nan_only_to_the_queries_that_see_it(library):
    spec, q, k, v, real = case(67, 72)
    hidden, seen = (real[1] == 0).nonzero()[0], real[1].nonzero()[3]
    k[1, 0, hidden, 4] = v[1, 0, hidden, 5] = k[0, 0, 70, 66] = q[0, 2, 9, 3] = torch.nan
    v[1, 1, seen, 5] = torch.inf
    spoilt = torch.zeros(q.shape[:3], dtype=torch.bool)
    spoilt[0, :2] = spoilt[0, 2, 9] = spoilt[1, 2:] = True
    found = attention.stored_attention(library, replace(spec, cache_bits=16), q, k, v, real)
    assert found[spoilt].isnan().all() and found[~spoilt].isfinite().all()


@pytest.mark.skipif(chosen_isa() not in (Isa.AVX512_VNNI, Isa.NEON_I8MM), reason="no other set rounds")
def test_rounded_products_give_way_where_they_would_be_too_coarse(library):
    _, q, k, v, real = operands = case(32, 48)
    q[..., 0], k[..., 0] = q[..., 0] / 100, k[..., 0] * 100  # a channel that only balancing can round
    q[0, 1] *= 40
    v[1, 0, real[1].nonzero()[1], 5] = q[0, 2, 9, 3] = torch.nan
    found, expected = attention.rounded_attention(library, *operands), exact(*operands)
    assert torch.equal(found.isnan(), expected.isnan()) and not found[2].any()
    errors = [relative_error(found[at].nan_to_num(), expected[at].nan_to_num()) for at in [(0, 0), (1, 3), (0, 1)]]
    assert all(1e-3 < error < 0.02 for error in errors[:2]) and errors[2] < 2e-3
