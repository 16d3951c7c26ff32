import pytest
import torch

from qcompile.calibration.statistics import TOKEN_CAP, hessian, outlier_ratio, second_moments


def test_the_moments_are_those_of_float64_however_the_tokens_are_split():
    x = torch.randn(1500, 200) + 0.5
    expected = (x.double().T @ x.double() / 1500).float()
    for batches in ([x], x.split([5, 0, 40, 1455])):
        torch.testing.assert_close(hessian(batches), expected)
        torch.testing.assert_close(second_moments(batches), expected.diagonal())


def test_one_massive_token_does_not_own_the_moments():
    x = torch.nn.functional.normalize(torch.randn(101, 16))
    x[0] = 1e4 * torch.eye(16)[3]
    capped = torch.cat([TOKEN_CAP * torch.eye(16)[3:4], x[1:]])
    torch.testing.assert_close(hessian(x.split(50)), capped.T @ capped / 101)
    assert x[0, 3] == 1e4


def test_inputs_that_are_mostly_or_all_zero():
    x = torch.zeros(10, 4)
    assert not hessian([x]).any() and outlier_ratio(second_moments([x])) is None
    x[0, 0] = 5.0
    assert hessian([x])[0, 0] == 2.5
    assert outlier_ratio(second_moments([x])) == pytest.approx(2.0)
