import weakref

import torch
from torch import nn

from qcompile.calibration.batch import Batch
from qcompile.calibration.walk import Walk, float_linears, input_moments, siblings
from qcompile.frontend.capture import capture_module
from qcompile.ir.nodes import set_operand, weight_of
from qcompile.ir.program import Constant, constant_of


class Layouts(nn.Module):
    """Linears that see the tokens in each layout that models use."""

    def __init__(self):
        super().__init__()
        self.plain, self.flat, self.time_major, self.pooled = (nn.Linear(8, 8) for _ in range(4))
        self.heads = nn.Linear(2, 2)

    def forward(self, x):
        heads = x.unflatten(-1, (4, 2)).transpose(1, 2)
        flat, time_major = x.flatten(0, 1), x.transpose(0, 1)
        return self.plain(x), self.flat(flat), self.time_major(time_major), self.heads(heads), self.pooled(x[:, 2])


def chain(depth):
    model = nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(8, 8), nn.Tanh())))
    return model, capture_module(model, (torch.randn(2, 3, 8),), {}).program


def test_padding_is_not_counted_in_any_layout_even_where_sizes_coincide():
    program = capture_module(Layouts(), (torch.randn(2, 5, 8),), {}).program
    x = torch.randn(4, 4, 8)  # as many rows as positions as heads
    mask = torch.tensor([[0, 1, 1, 1], [1, 1, 1, 0], [0, 0, 1, 1], [1, 1, 1, 1]]).bool()
    batch = Batch([x.masked_fill(~mask[..., None], torch.nan)], mask)
    *per_token, heads, pooled = input_moments(program, [batch]).values()
    for moments in per_token:
        torch.testing.assert_close(moments, x[mask].square().mean(0))
    torch.testing.assert_close(heads, x[mask].view(-1, 2).square().mean(0), atol=0.05, rtol=0.05)
    torch.testing.assert_close(pooled, x[:, 2].square().mean(0))


def test_later_layers_see_a_substitute():
    model, program = chain(2)
    first, second = float_linears(program)
    x = torch.randn(2, 3, 8)
    walk = Walk(program, [Batch([x])], siblings([first, second]))
    walk.read(first.args[0])
    walk.substitute(constant_of(weight_of(first)), Constant.of(torch.eye(8)))
    torch.testing.assert_close(walk.read(second.args[0])[0], (x + model[0].bias).tanh().flatten(0, 1))


def test_each_weight_is_loaded_once_and_the_last_never():
    _, program = chain(3)
    loads = []
    for index, linear in enumerate(float_linears(program)):
        counted = constant_of(weight_of(linear)).map(lambda weight, index=index: loads.append(index) or weight)
        set_operand(linear, 1, counted)
    input_moments(program, [Batch([torch.randn(1, length, 8)]) for length in (5, 40, 600)])
    assert loads == [0, 1]


def test_a_value_is_kept_until_its_last_use_and_no_longer():
    _, program = chain(6)
    readers = siblings(float_linears(program))
    walk = Walk(program, [Batch([torch.randn(2, 3, 8)])], readers)
    seen, alive = [], []
    for x in readers:
        seen.append(weakref.ref(walk.read(x)[0].untyped_storage()))
        alive.append(sum(storage() is not None for storage in seen[1:]))  # the first is the caller's own
    assert alive == [0, 1, 1, 1, 1, 0]
