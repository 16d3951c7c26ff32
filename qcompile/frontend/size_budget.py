"""Stop a trace early if its symbolic sizes grow too complex, or if it has fixed a length that must stay dynamic.

Code that pads a picture to whole windows, as Swin's does, makes each size a formula in the height and the width. The
formulas grow with every layer, and sympy then takes minutes for each one.
"""

from contextlib import ExitStack
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import has_static_value

from qcompile.frontend.exported import size_of

_MAX_TERMS = 32  # a product of three sizes after strided convolutions has 22


class SizeBudgetError(Exception):
    """A size in the trace has become too long a formula."""


def size_budget(model: nn.Module) -> ExitStack:
    """Hook layers to raise `SizeBudgetError` on such a size. Closing the result removes the hooks."""
    hooks = ExitStack()
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.LayerNorm | nn.Conv2d):
            hooks.enter_context(module.register_forward_pre_hook(_check))
    return hooks


def _check(module: nn.Module, args: Any) -> None:
    for size in (size_of(size) for x in args if isinstance(x, Tensor) for size in x.shape):
        if sum(1 for _ in sympy.preorder_traversal(size)) > _MAX_TERMS:
            raise SizeBudgetError


class FixedLengthError(Exception):
    """The traced code has fixed the length. The message names the class of the module that did."""


def dynamic_length(model: nn.Module, length: Any) -> ExitStack:
    """Hook modules to raise `FixedLengthError` once a symbolic `length` is fixed, as by a loop over positions.

    The trace then ends in its first layer, and does not unroll that loop in every other.
    """
    hooks, running = ExitStack(), [model]

    def check() -> None:
        if has_static_value(length):
            raise FixedLengthError(type(running[-1]).__name__)

    def enter(module: nn.Module, _: Any) -> None:
        check()
        running.append(module)

    def leave(*_: Any) -> None:
        check()
        running.pop()

    for module in () if isinstance(length, int) else model.modules():
        if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
            hooks.enter_context(module.register_forward_pre_hook(enter))
            hooks.enter_context(module.register_forward_hook(leave))
    return hooks
