"""A pass of one's own: fold a constant factor into the linear before it, `(x W^T + b) c = x (c W)^T + c b`.

A pass edits the program's FX graph in place. qcompile verifies the graph after it, and checks that the model's output
has not changed.
"""

import torch
from torch import nn

import qcompile
from qcompile.ir.nodes import is_call, is_layer, map_operand, only_user, replace_node
from qcompile.ir.ops import aten
from qcompile.ir.program import Program
from qcompile.passes.recipe import Recipe


def fold_factors(program: Program, recipe: Recipe) -> None:
    for product in program.find(aten.mul.Tensor):
        linear, factor = product.args
        if (
            is_call(linear, aten.linear.default)
            and is_layer(linear)
            and only_user(linear)
            and isinstance(factor, float)
        ):
            for operand in (1, 2):  # the weight and the bias; the model's own tensors are not written to
                map_operand(linear, operand, lambda value, factor=factor: value * factor)
            replace_node(product, linear)


class Damped(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(64, 256), nn.Linear(256, 64)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(self.up(x).relu()) * 0.25


model, x = Damped(), torch.randn(8, 64)
plain = qcompile.compile(model, example_inputs=(x,))
folded = qcompile.compile(model, example_inputs=(x,), extra_passes=[fold_factors])

# With the product gone, the residual joins the second linear's kernel, and two kernels are all that is left.
for compiled in (plain, folded):
    print(compiled.graph_module.code)
