"""Copying repeated calls gives the program of a full trace, however the blocks differ."""

import importlib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from models import language_model
from torch import nn
from torch.fx.experimental import proxy_tensor

from qcompile.frontend.capture import capture_module
from qcompile.ir.interpreter import run

X = torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def sweep():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
        return importlib.import_module("repeats")


class Block(nn.Module):
    def __init__(self, index, step):
        super().__init__()
        self.index, self.step, self.linear = index, step, nn.Linear(8, 8)
        self.register_buffer("offset", torch.randn(8))

    def forward(self, x, shared):
        return x + self.step(self, self.linear(x), shared) + self.offset


class Stack(nn.Module):
    """Blocks of one class, whose every op comes from the same line."""

    def __init__(self, step, depth=4):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block(index, step) for index in range(depth))

    def forward(self, x):
        shared = {}
        for block in self.blocks:
            x = block(x, shared)
        return x


def numbers(block, y, _):
    """Numbers that are equal in Python, and give other types or signs."""
    scaled = (y > 0) * (1, 1.0, True, 1)[block.index]
    return scaled + torch.copysign(y, y.new_full((), (0.0, 0.0, -0.0, 0.0)[block.index])) / (block.index + 1)


def windows(block, y, _):
    """At the example's length every block runs the same ops, but the last has a condition of its own."""
    return y * 2 if y.shape[1] > (50, 50, 50, 9)[block.index] else y.tanh()


def layouts(block, y, shared):
    """One operand changes its strides, one its shape, and one its dtype. `contiguous` and `to` may return theirs."""
    z = y.mT.contiguous().mT if block.index == 2 else y
    z = z.contiguous().to(torch.float64 if block.index == 3 else torch.float32)
    z = z * (z if block.index else z.tanh()) + shared.setdefault(block.index // 2, z)
    return z[..., : 1 if block.index == 1 else 8].float()


def writes(block, y, _):
    """Writes through a view and through an alias, and a change of shape in place."""
    z = F.dropout(y.tanh(), training=False)
    z[..., : block.index + 1].mul_(2)
    return z.sin().unsqueeze_(0).relu_()[0] + z


def modes(block, y, _):
    with torch.autocast("cpu", torch.bfloat16, enabled=block.index == 2), torch.no_grad():
        return block.linear(y).float()


def known_values(block, y, _):
    return y[..., : int(torch.tensor(block.index // 2) + 1)].sum(-1, keepdim=True)


def counted_rows(block, y, _):
    """The second use of a mask reuses the first one's count, which the code then fixes."""
    mask = block.offset.argsort() <= block.index
    torch._check(block.offset[mask].shape[0] == block.index + 1)
    return y * block.linear.bias[mask].sum()


def altered(block, y, _):
    return y.tanh()


@pytest.mark.parametrize("step", [numbers, windows, layouts, writes, modes, known_values, counted_rows, altered])
def test_blocks_of_one_class_that_differ(sweep, step):
    model = Stack(step)
    if step is altered:
        model.blocks[1].linear.weight = model.blocks[0].linear.weight
        model.blocks[2].linear.register_forward_hook(lambda _, given, y: y + given[0])
        model.blocks[3].forward = lambda x, shared: Block.forward(model.blocks[3], x.flip(1), shared)
    program = capture_module(model, (X,), {}).program
    with sweep.in_full():
        assert sweep.described(program) == sweep.captured(model, X)
    if step is not modes:  # the interpreter widens bfloat16
        other = torch.randn(3, 7, 8)
        torch.testing.assert_close(run(program, [other])[0], model(other))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {"n_layer": 3, "scale_attn_by_inverse_layer_idx": True}),
        ("gemma2", {"num_hidden_layers": 3, "layer_types": [*["sliding_attention"] * 2, "full_attention"]}),
    ],
)
def test_language_models(sweep, family, changes):
    lines = sweep.captured(model := language_model(family, **changes))
    with sweep.in_full():
        assert len(lines) > 100
        assert lines == sweep.captured(model)


def test_further_blocks_trace_no_op(monkeypatch):
    traced, trace = [], proxy_tensor.proxy_call
    monkeypatch.setattr(proxy_tensor, "proxy_call", lambda *args: traced.append(args[1]) or trace(*args))
    counts = []
    for depth in (2, 6):
        program = capture_module(Stack(altered, depth), (X,), {}).program
        assert len(program.find(torch.ops.aten.linear.default)) == depth
        counts.append(len(traced))
        traced.clear()
    assert 0 < counts[0] == counts[1]
