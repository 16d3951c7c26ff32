"""Shifts and short grouped convolutions become causal convolutions, with the same values."""

import pytest
import torch
import torch.nn.functional as F
from graphs import Function, canonical, error_against
from torch import nn

from qcompile.ir.ops import aten, qc
from qcompile.passes.canonicalize import canonicalize, delays
from qcompile.passes.canonicalize.rewriting import apply_rules

CASES = {  # each with the causal convolutions that it needs
    "cat": (lambda m, x: torch.cat([x.new_zeros(x.shape[0], 1, 12), x[:, :-1]], 1), 1),
    "cat of ones": (lambda m, x: torch.cat([x.new_ones(x.shape[0], 1, 12), x[:, :-1]], 1), 0),
    "cat that looks ahead": (lambda m, x: torch.cat([x.new_zeros(x.shape[0], 1, 12), x[:, 1:]], 1), 0),
    "grouped": (lambda m, x: m.grouped(F.pad(x.mT, (1, 0))), 1),
    "grouped and centred": (lambda m, x: m.grouped(F.pad(x.mT, (1, 1))), 0),
    "depthwise, then grouped": (lambda m, x: m.grouped(m.depthwise(F.pad(x.mT, (3, 0)))), 3),
}


@pytest.mark.parametrize("name", CASES)
def test_a_spelling_keeps_its_values(name):
    (function, count), x = CASES[name], torch.randn(2, 9, 12)
    model = Function(function, grouped=nn.Conv1d(12, 6, 2, groups=3), depthwise=nn.Conv1d(12, 12, 3, groups=12))
    program = canonical(model, x)
    apply_rules(program.graph, delays.RULES)
    canonicalize(program)
    assert len(program.find(qc.causal_conv.default)) == count
    assert not (count and program.find(aten.conv1d.default, aten.pad.default))
    assert error_against(model, program, x[:, :7]) < 1e-6
