"""Trace a Python loop over the experts that some token chose, `for e in is_chosen.nonzero()`, as a loop over all.

A turn of such a loop finds its rows with `torch.where`, and adds results to them with `index_add`. If it is given no
rows whenever the model would have skipped it, and has no other effect, then running it changes nothing.
"""

import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qcompile.system.torch_private import assume, tree_leaves

_MOST_TURNS = 1024
_NONZERO = (torch.nonzero, Tensor.nonzero)
_INDEX_ADD = (torch.index_add, Tensor.index_add, Tensor.index_add_)


def stopped_at_a_loop(error: BaseException | None) -> bool:
    """Whether a trace failed as it began to iterate over a tensor."""
    frames = traceback.walk_tb(error.__traceback__ if error else None)
    return any(frame.f_code is Tensor.__iter__.__code__ for frame, _ in frames)


class _Expert(int):
    """Stands for a row of `nonzero`'s result, and for the one number in it."""

    def __getitem__(self, _: object) -> "_Expert":
        return self

    def item(self) -> int:
        return int(self)


class _OtherLoopError(Exception):
    """The loop is not one over a stack of experts, in which a turn with no rows does nothing."""


class EveryExpert(TorchFunctionMode):
    """While it is active, such loops take every turn. Any that might then give another result raises an error."""

    def __init__(self) -> None:
        super().__init__()
        self._choices: tuple[Tensor | None, int] = None, 0  # of the latest top-k, and how many it chose from
        self._classes: dict[int, int] = {}  # how many of the latest one-hot's classes can occur
        self._loop: tuple[Tensor, Tensor] | None = None  # the latest `nonzero` of a vector, and that vector
        self._is_chosen: Tensor | None = None  # of this turn's expert
        self._rows: list[Tensor] = []  # that this turn has found
        self._own: dict[int, Tensor] = {}  # the tensors that this turn has made, by `id`
        self._stale: dict[int, Tensor] = {}  # those of earlier turns

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(id(x) in self._stale for x in tree_leaves((args, kwargs))):
            raise _OtherLoopError
        if self._is_chosen is not None:
            return self._in_turn(function, args, kwargs)
        if function is Tensor.unbind and self._loop and args[0] is self._loop[0]:  # which iterating calls
            return self._turns(self._loop[1])
        result = function(*args, **kwargs)
        if function in (torch.topk, Tensor.topk) and args:
            self._choices = result[1], args[0].shape[args[2] if len(args) > 2 else kwargs.get("dim", -1)]
        elif function is F.one_hot and args:  # some models add a class for choices that are dropped
            self._classes = {result.shape[-1]: self._choices[1]} if args[0] is self._choices[0] else {}
        elif function in _NONZERO and args and args[0].ndim == 1 and isinstance(count := args[0].shape[0], int):
            self._loop = (result, args[0]) if count <= _MOST_TURNS else None
        return result

    def _turns(self, is_chosen: Tensor) -> Iterator[_Expert]:
        count = len(is_chosen)
        for expert in range(min(count, self._classes.get(count, count))):
            self._is_chosen = is_chosen[expert]  # it stays set after a `break`, so that the trace is refused
            yield _Expert(expert)
            self._stale |= self._own
            self._is_chosen, self._rows, self._own = None, [], {}

    def _in_turn(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        assert self._is_chosen is not None
        if function is torch.where and len(args) == 1 and not kwargs:
            self._rows += (result := torch.where(torch.logical_and(args[0], self._is_chosen)))
            assume(result[0].shape[0] != 0)  # answers an `if` that skips an expert with no rows
        elif function in _INDEX_ADD and len(args) > 2 and any(args[2] is rows for rows in self._rows):
            return function(*args, **kwargs)
        elif function is F.linear and len(args) > 1 and id(args[1]) not in self._own:
            raise _OtherLoopError  # a graph gains little where experts are separate layers, and is slow to trace
        else:
            name = getattr(function, "__name__", "")
            writes = name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and name[0] != "_")
            if "out" in kwargs or (writes and not self._has_rows(args[0])):
                raise _OtherLoopError
            result = function(*args, **kwargs)
        given = set(map(id, tree_leaves((args, kwargs))))
        self._own |= {id(x): x for x in tree_leaves(result) if isinstance(x, Tensor) and id(x) not in given}
        return result

    def _has_rows(self, x: Tensor) -> bool:
        return any(str(size) == str(rows.shape[0]) for rows in self._rows for size in x.shape)

    def __exit__(self, kind: Any, *rest: Any) -> None:
        super().__exit__(kind, *rest)
        if kind is None and self._is_chosen is not None:
            raise _OtherLoopError
