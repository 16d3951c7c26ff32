"""Code whose meaning hangs on sizes, strides or dtypes gives the original's output, or a clear error."""

import pytest
import torch
import torch.nn.functional as F
from graphs import Function
from torch import nn

import qcompile
from qcompile import QCompileError, QCompileWarning


def pair(function, *shapes, scheme="float", **settings):
    model = Function(function, a=nn.Linear(8, 8), b=nn.Linear(8, 8), v=(4,)).requires_grad_(False)
    return model, qcompile.compile(model, scheme, tuple(map(torch.randn, shapes)), **settings)


def test_a_branch_on_a_multiple_is_not_baked_in():
    model, q = pair(lambda m, x: m.a(F.pad(x, (0, 0, 0, 4 - x.shape[1] % 4)) if x.shape[1] % 4 else x), (2, 7, 8))
    torch.testing.assert_close(q(x := torch.randn(2, 10, 8)), model(x))
    torch.testing.assert_close(q(x := torch.randn(2, 8, 8)), model(x))


def test_a_size_that_follows_from_another_is_checked():
    _, q = pair(lambda m, x, y: m.a(torch.cat([x, x], 1) + y), (2, 3, 8), (2, 6, 8))
    assert q(torch.randn(2, 4, 8), torch.randn(2, 8, 8)).shape == (2, 8, 8)
    with pytest.raises(QCompileError):
        q(torch.randn(2, 4, 8), torch.randn(2, 6, 8))


def test_a_branch_on_a_size_of_one_is_not_baked_in():
    model, q = pair(lambda m, x: m.a(x - x.mean(1, keepdim=True) if x.shape[1] > 1 else x), (2, 7, 8))
    torch.testing.assert_close(q(x := torch.randn(1, 2, 8)), model(x))
    torch.testing.assert_close(q(x := torch.randn(2, 1, 8)), model(x))


@pytest.mark.parametrize("other", [(1, 7, 8), (2, 1, 8)])
def test_a_size_of_one_may_be_there_to_broadcast(other):
    model, q = pair(lambda m, x, y: m.a(x + y), (2, 7, 8), other)
    torch.testing.assert_close(q(*(inputs := (torch.randn(2, 7, 8), torch.randn(other)))), model(*inputs))


def test_nothing_depends_on_strides():
    model, q = pair(lambda m, x: (m.a(x).mT.contiguous().view_as(x), m.b(x)), (2, 7, 8))
    torch.testing.assert_close(actual := q(x := torch.randn(3, 5, 8)), model(x))
    assert all(y.is_contiguous() for y in actual)
    with pytest.warns(QCompileWarning, match="own code.*as_strided"):
        model, q = pair(lambda m, x: m.a(x).as_strided((2, 2), (8, 1)) + m.b(x).sum(), (2, 8))
    torch.testing.assert_close(q(x[0]), model(x[0]))


def test_frequencies_are_not_weights():
    _, q = pair(lambda m, x: m.a(x)[:, :4] + (x[:, :1] @ m.v[None]).sin(), (2, 8), scheme="W4A16")
    assert [layer.name for layer in q.report.layers] == ["a"]


def test_autocast_does_not_reach_the_kernels():
    _, q = pair(lambda m, x: m.b((y := m.a(x)) @ y.mT @ y), (2, 7, 8))
    expected = q(x := torch.randn(2, 7, 8))
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(q(x), expected)


def test_one_parameter_at_two_widths_calibrates():
    model = Function(lambda m, x: (x @ m.w).relu() @ m.w.T, w=(16, 8))
    assert qcompile.compile(model, calibration=[(torch.randn(60, 16),)]).report.quantized_fraction == 1


def test_a_model_with_nothing_to_quantize_says_so():
    with pytest.warns(QCompileWarning, match="Nothing was quantized"):
        q = qcompile.compile(nn.Sequential(nn.Conv1d(64, 64, 3, groups=2)), example_inputs=(torch.randn(2, 64, 9),))
    assert "0" in [skip.what for skip in q.report.skipped]
