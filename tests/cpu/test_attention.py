"""Native attention in which each query sees every real key, against float64."""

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
    assert relative_error(attention.float_attention(library, *operands), exact(*operands)) < 1e-4


@pytest.mark.skipif(chosen_isa() is not Isa.AVX512_VNNI, reason="only VNNI rounds")
def test_rounded_products_give_way_where_they_would_be_too_coarse(library):
    _, q, k, v, real = operands = case(32, 48)
    q[..., 0], k[..., 0] = q[..., 0] / 100, k[..., 0] * 100  # a channel that only balancing can round
    q[0, 1] *= 40
    v[1, 0, real[1].nonzero()[1], 5] = q[0, 2, 9, 3] = torch.nan
    found, expected = attention.rounded_attention(library, *operands), exact(*operands)
    assert torch.equal(found.isnan(), expected.isnan()) and not found[2].any()
    errors = [relative_error(found[at].nan_to_num(), expected[at].nan_to_num()) for at in [(0, 0), (1, 3), (0, 1)]]
    assert all(1e-3 < error < 0.02 for error in errors[:2]) and errors[2] < 2e-3
