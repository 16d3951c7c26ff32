"""Stop a trace whose symbolic sizes grow too complex.

Code that pads a picture to whole windows, as Swin's does, makes each size a formula in the height and the width. The
formulas grow with every layer, and sympy then takes minutes for each one.
"""

from contextlib import ExitStack
from typing import Any

import sympy
from torch import Tensor, nn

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
