"""Trace both sides of each `if` on a tensor, in the small modules of transformers that turn positions into angles.

LongRoPE and dynamic RoPE choose their frequencies by the highest position, and keep them in a buffer. Export can follow
neither. So each path through the module is traced from the same buffers, and `torch.where` chooses among the results.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qcompile.frontend.attributes import Attributes, package_of
from qcompile.system.torch_private import tree_leaves, tree_map_only

_MOST_CONDITIONS = 4  # on one path. Export refuses any more


def trace_both_sides(model: nn.Module) -> None:
    """Replace `forward` in each such module. The caller restores the model's attributes."""
    for module in model.modules():
        buffers, is_leaf = list(module.buffers()), not [*module.parameters(), *module.children()]
        is_plain = package_of(type(module)) == "transformers" and "forward" not in vars(module)
        if is_plain and is_leaf and buffers and all(x.ndim == 1 and x.is_floating_point() for x in buffers):
            vars(module)["forward"] = partial(_forward, module)


class _Path(TorchFunctionMode):
    """Answers each `bool(tensor)` with the next of `answers`, or with false after them, and lists the conditions."""

    def __init__(self, answers: Sequence[bool]) -> None:
        super().__init__()
        self.answers, self.conditions = list(answers), list[Tensor]()

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not Tensor.__bool__ or len(self.conditions) == _MOST_CONDITIONS or args[0].ndim:
            return function(*args, **kwargs or {})
        self.conditions.append(args[0].bool())
        self.answers += [False] * (len(self.conditions) > len(self.answers))
        return self.answers[len(self.conditions) - 1]


def _forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    def result(answers: Sequence[bool]) -> Any:
        attributes = Attributes(module)
        try:
            for name, buffer in list(module.named_buffers(remove_duplicate=False)):
                setattr(module, name, buffer.clone())
            with _Path(answers) as path:
                found = type(module).forward(module, *args, **kwargs)
        finally:
            attributes.restore()
        for index in reversed(range(len(answers), len(path.conditions))):
            found = _where(path.conditions[index], result([*path.answers[:index], True]), found)
        return found

    return result(())


def _where(condition: Tensor, if_true: Any, if_false: Any) -> Any:
    others = iter(x for x in tree_leaves(if_false) if isinstance(x, Tensor))
    return tree_map_only(Tensor, lambda x: torch.where(condition, x, next(others)), if_true)
