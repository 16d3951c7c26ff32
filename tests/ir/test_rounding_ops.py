import pytest
import torch
from roundings import cached, clear_of_ties, rounded

from qcompile.ir.ops import qc
from qcompile.ir.rounding import Rounding
from qcompile.runtime.cache import packed, unpacked


@pytest.mark.parametrize(("bits", "group", "width"), [(8, None, 70), (4, None, 576), (4, 32, 70), (8, 1, 3), (4, 9, 5)])
def test_activations(bits, group, width):
    rounding = Rounding.of(bits, group, width)
    x = clear_of_ties(rounding, lambda x: x, lambda rows: torch.randn(rows, width) * 1e3, 6)
    x[2] = 0
    y = qc.round_activations(x.view(2, 3, width), *rounding).flatten(0, 1)
    torch.testing.assert_close(y.double(), rounded(rounding, x), rtol=1e-6, atol=0)
    assert not y[2].any() and len(y[0, : rounding.group_size].unique()) <= 2**bits
    torch.library.opcheck(qc.round_activations.default, (x, *rounding))


def test_fp8_rounds_as_torch_casts():
    """Every level, every tie between two, and the floats on each side of the ties."""
    levels = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (levels[1:] + levels[:-1]) / 2
    x = torch.cat([levels, ties, ties.nextafter(levels[1:]), ties.nextafter(levels[:-1])])
    x = torch.stack([x, -x * 2**20, 0 * x])
    y = qc.round_activations(x, *Rounding.fp8(None, x.shape[1]))
    assert torch.equal(y[0], x[0].to(torch.float8_e4m3fn).float())
    assert torch.equal(y[1], -y[0] * 2**20) and not y[2].any()


def test_clipping_at_4_bits_beats_the_full_range():
    x, rounding = torch.randn(64, 1024), Rounding.of(4, None, 1024)
    assert rounding(x).dist(x) < 0.9 * rounding._replace(reach=7.0)(x).dist(x)


def test_a_gradient_passes_and_a_zero_row_has_a_finite_one():
    x = torch.randn(3, 32).index_fill(0, torch.tensor(1), 0).requires_grad_()
    for function in (Rounding.of(8, None, 32), Rounding.fp8(16, 32), lambda x: qc.round_cache(x, 8)):
        (gradient,) = torch.autograd.grad(function(x).sum(), x)
        assert gradient.isfinite().all() and abs(gradient[0].median() - 1) < 1e-5


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("width", [1, 22, 64])
def test_the_cache_gives_back_what_the_op_does(bits, width):
    x = torch.randn(2, 3, 5, width) + 2
    x[0, 0, 0], x[0, 0, 1] = 0, 7
    y = qc.round_cache(x, bits)
    torch.testing.assert_close(y.double(), cached(x, bits), rtol=1e-6, atol=1e-6)
    assert torch.equal(unpacked(packed(x, bits), bits, width), y) and not y[0, 0, 0].any()
    torch.library.opcheck(qc.round_cache.default, (x, bits))
