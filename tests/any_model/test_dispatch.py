"""Code that sends rows to experts or to modules by their values: loops, sorts and masks."""

import pytest
import torch
import torch.nn.functional as F
from graphs import canonical, error_against
from models import randomize
from torch import nn

from qcompile.frontend.capture import CaptureError, capture_module
from qcompile.ir.ops import aten, qc
from qcompile.ir.program import is_tensor, shape_of


class Routed(nn.Module):
    """Two experts in a stack, and a third that has no weights."""

    def __init__(self, dispatch):
        super().__init__()
        self.router, self.dispatch = nn.Linear(8, 3), dispatch
        self.stack, self.bias = nn.Parameter(torch.empty(3, 8, 8)), nn.Parameter(torch.empty(3, 8))

    def forward(self, x):
        return self.dispatch(self, x, *self.router(x).softmax(-1).topk(2))


def loop(least=0, after=lambda y: y):
    def dispatch(self, x, weights, chosen):
        y, marks = torch.zeros_like(x), F.one_hot(chosen, 4).permute(2, 1, 0)
        for row in (marks.sum((-1, -2)) > least).nonzero():
            slots, tokens = torch.where(marks[expert := row[0]])
            if tokens.numel() == 0:
                continue
            rows = x[tokens] if expert == 2 else F.linear(x[tokens], self.stack[expert], self.bias[expert])
            y = after(y.index_add(0, tokens, rows * weights[tokens, slots, None]))
        return y

    return dispatch


def by_sorting(descending):
    def dispatch(self, x, weights, chosen):
        counts = x.new_zeros(x.shape[0], 3).scatter(1, chosen, 1).long().sum(0).tolist()
        order = chosen.flatten().sort(0, descending=descending).indices
        rows = torch.cat([part @ self.stack[i] for i, part in enumerate(x[order // 2].split(counts))])
        return x.index_add(0, order // 2, rows * weights.flatten()[order, None])

    return dispatch


@pytest.mark.parametrize(
    ("dispatch", "is_in_place"),
    [(loop(), True), (loop(least=2), False), (by_sorting(False), True), (by_sorting(True), False)],
    ids=["loop", "loop that skips rare experts", "sort", "sort in another order"],
)
def test_grouped_rows_stay_in_place_only_if_that_gives_the_same(dispatch, is_in_place):
    model, x = randomize(Routed(dispatch)), torch.randn(40, 8)
    program = canonical(model, x[:7])
    assert [shape_of(node)[1] for node in program.find(qc.float_experts.default)] == [2] * is_in_place
    assert bool(program.find(aten.index_add.default)) != is_in_place
    for count in (40, 3, 1):  # one token leaves an expert with no rows
        assert error_against(model, program, x[:count] if is_in_place or count > 1 else x[:1].repeat(3, 1)) < 1e-6


@pytest.mark.parametrize("after", [lambda y: y + 1, lambda y: y.mul_(2)], ids=["new value", "in place"])
def test_a_loop_whose_turns_do_more_than_add_rows_is_not_run_for_all(after):
    with pytest.raises(CaptureError, match="for row in"):
        capture_module(randomize(Routed(loop(after=after))), (torch.randn(7, 8),), {})


class Languages(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        y, languages = torch.zeros_like(x), 1 * torch.ones(x.shape[0])
        for index, part in enumerate(self.parts):
            y[languages == index] = part(x[languages == index])
        return y


def test_a_mask_of_one_known_value_leaves_one_module():
    model, x = randomize(Languages()), torch.randn(5, 8)
    program = canonical(model, x[:3])
    assert set(program.constants().values()) == {"parts.1.weight", "parts.1.bias"}
    assert {shape_of(node) for node in program.graph.nodes if is_tensor(node) and node.op == "call_function"} == {
        shape_of(program.inputs[0])
    }
    assert error_against(model, program, x) < 1e-6
