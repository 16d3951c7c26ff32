"""The causal convolution and the scan, against their definitions in float64, one position at a time."""

import pytest
import torch
from recurrences import conv_case, convolved, random_cuts, scan_case, scanned

from qcompile.ir.ops import qc
from qcompile.ir.state import STATE_OPS

CASES = {qc.causal_conv.default: (conv_case, convolved), qc.scan.default: (scan_case, scanned)}


def is_close(actual, expected):
    return bool((actual - expected).abs().max() <= 2e-5 * expected.abs().max())


@pytest.mark.parametrize("op", CASES, ids=str)
def test_any_split_into_chunks_gives_the_whole_sequence(op):
    (case, definition), meaning = CASES[op], STATE_OPS[op]
    for seed in range(40):
        operands, by_token = case(seed)
        expected = definition(*operands)
        state, outputs = meaning.empty(*operands), []
        for part in random_cuts(expected.shape[1], seed):
            given = [
                x[:, part] if x is not None and varies else x for x, varies in zip(operands, by_token, strict=True)
            ]
            y, state = meaning.resume(state, *given)
            outputs.append(y)
        assert is_close(op(*operands), expected) and is_close(torch.cat(outputs, 1), expected), seed


def test_a_small_decay_is_not_lost_after_a_huge_one():
    (q, k, v, _, _, _), _ = scan_case(0, length=40)
    steps = torch.full((*v.shape[:3], 1, 1), -0.013)
    steps[:, 3], steps[:, 9] = -torch.inf, -3e6
    assert is_close(qc.scan(q, k, v, steps, None, None), scanned(q, k, v, steps, None, None))


def test_the_state_of_a_16_bit_scan_is_float32():
    ones, steps = torch.ones(1, 600, 1, 1, dtype=torch.bfloat16), torch.zeros(1, 600, 1, 1, 1, dtype=torch.bfloat16)
    y = qc.scan(ones, ones, ones, steps, None, None)  # a sum in bfloat16 would stop at 256
    assert y.dtype == torch.bfloat16 and y[0, -1].item() == 600


@pytest.mark.parametrize("seed", range(6))
def test_a_scan_has_the_gradients_of_its_definition(seed):
    operands, _ = scan_case(seed, length=19)
    inputs = [x.requires_grad_() for x in operands if x is not None]
    actual, expected = (torch.autograd.grad(f(*operands).square().sum(), inputs) for f in (qc.scan, scanned))
    assert all(map(is_close, actual, expected))
