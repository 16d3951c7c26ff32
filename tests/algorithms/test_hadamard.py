import math

import pytest
import torch

from qcompile.algorithms.hadamard import RandomRotation, dense_factor, paley
from qcompile.ir.hadamard import hadamard

WIDTHS = [1, 2, 12, 56, 80, 342, 576, 4864, 8512, 11008, 18944]


@pytest.mark.parametrize("order", [4, 12, 20, 28, 36, 52, 76, 100, 344])
def test_paley_matrices_are_hadamard_over_primes_and_their_powers(order):
    matrix = paley(order)
    assert (matrix.abs() == 1).all()
    assert torch.equal(matrix @ matrix.T, order * torch.eye(order, dtype=torch.float64))


def test_an_order_that_paley_does_not_reach_has_no_matrix():
    assert paley(92) is None and paley(6) is None


@pytest.mark.parametrize("keep_ones", [False, True])
@pytest.mark.parametrize("width", WIDTHS)
def test_a_rotation_of_any_width_keeps_angles(width, keep_ones):
    rotation = RandomRotation.of(width, torch.Generator().manual_seed(0), keep_ones)
    x = torch.randn(6, width, dtype=torch.float64)
    torch.testing.assert_close(rotation(x) @ rotation(x).T, x @ x.T)
    if keep_ones:
        torch.testing.assert_close(rotation(x).mean(-1), x.mean(-1))


@pytest.mark.parametrize("width", WIDTHS)
def test_a_rotation_spreads_one_channel_over_all(width):
    spike = torch.zeros(width, dtype=torch.float64).index_fill(0, torch.tensor(width // 3), math.sqrt(width))
    peak = RandomRotation.of(width, torch.Generator().manual_seed(0))(spike).abs().max()
    assert peak <= (math.sqrt(2) if width == 342 else 1) + 1e-9
    assert len(dense_factor(width)) <= 1064


@pytest.mark.parametrize("block", [1, 64, 256])
@pytest.mark.parametrize("width", [1, 7, 56, 342, 576])
def test_the_online_transform_is_symmetric_and_orthogonal(width, block):
    matrix = hadamard(torch.eye(width, dtype=torch.float64), block)
    torch.testing.assert_close(matrix, matrix.T)
    torch.testing.assert_close(matrix @ matrix, torch.eye(width, dtype=torch.float64))
    assert (matrix[0] != 0).sum() == min(block, 1 << width.bit_length() - 1)
