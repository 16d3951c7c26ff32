"""Where code runs every expert and gives the unchosen ones a weight of zero, run only the chosen ones.

A sum over all experts equals the sum over a token's distinct choices, if every other term is zero. So the choice of
experts moves from the sum back through the ops before it, up to the `scatter` that spread the router's weights out.
"""

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node, map_arg

from qcompile.ir.nodes import args_of, arguments_of, insert, is_call, is_pointwise, packet_of, tensor_inputs
from qcompile.ir.ops import RESHAPES, aten, qc
from qcompile.ir.program import Size, constant_of, is_constant, is_tensor, shape_of, type_of
from qcompile.passes.canonicalize.rewriting import MUL

ZEROS = (aten.zeros, aten.zeros_like, aten.new_zeros)
_FULL = (aten.full, aten.full_like, aten.new_full)


class MismatchError(Exception):
    """The graph is not one that the choice of experts can move through."""


@dataclass(frozen=True)
class _Chosen:
    """A tensor's entries for the chosen experts."""

    build: Callable[[], Node]  # inserts them, as [tokens or 1, choices or 1, width or 1]
    others: float | None = None  # the value of all its other entries, if they are known to have one


def only_chosen(node: Node) -> Node | None:
    if node.target is not aten.sum.dim_IntList or len(shape_of(x := args_of(node)[0])) != 3:
        return None
    _, axes, keeps, dtype = args_of(node)
    if keeps or dtype or (axes := [axis % 3 for axis in axes or ()]) not in ([0], [1]):
        return None
    count, tokens = shape_of(x)[axes[0]], shape_of(node)[0]
    if not isinstance(count, int) or count == 1 or tokens == 1:
        return None
    search = _Search(node, count, tokens)
    try:
        terms = search.chosen(x, "etw" if axes == [0] else "tew")
    except MismatchError:
        return None
    if terms.others != 0 or not search.has_experts or search.indices is None:
        return None
    return insert(node, node.target, terms.build(), [1], type=type_of(node))


class _Search:
    """Walks back from one sum.

    A *layout* has a letter for each axis of a tensor: "e" for experts, "t" for tokens, "w" for channels, "f" for
    experts and tokens flattened in that order, and "1" for an axis of that size.
    """

    def __init__(self, before: Node, count: int, tokens: Size) -> None:
        self._before, self._sizes = before, {"e": count, "t": tokens, "f": count * tokens, "1": 1}
        self.indices: Node | None = None  # [tokens, choices]
        self.has_experts = False
        self._known: dict[tuple[Node, str], _Chosen] = {}

    def chosen(self, x: Node, layout: str) -> _Chosen:
        layout = "".join("1" if size == 1 else letter for letter, size in zip(layout, shape_of(x), strict=True))
        if (x, layout) not in self._known:
            found = self._find(x, layout)
            self._known[x, layout] = replace(found, build=functools.cache(found.build))
        return self._known[x, layout]

    def _find(self, x: Node, layout: str) -> _Chosen:
        order, width = _order(layout), shape_of(x)[layout.index("w")] if "w" in layout else 1
        if not isinstance(width, int):
            raise MismatchError
        if order in ("tw", "t", "w", ""):  # all experts have the same
            shape = self._sizes["t"] if "t" in order else 1, 1, width
            return _Chosen(lambda: self._call(aten.reshape.default, x, [-1, 1, width], like=x, shape=shape))
        if is_constant(x) and order in ("ew", "e"):
            return _Chosen(lambda: self._rows(x, width))
        if x.target is qc.float_experts.default and layout in ("etw", "tew"):
            return self._experts(x, layout)
        if x.target in (aten.scatter.src, aten.scatter.value) and layout == "te":
            return self._scattered(x)
        if x.target is aten.permute.default:
            axes = list(args_of(x)[1])
            return self.chosen(args_of(x)[0], "".join(layout[axes.index(axis)] for axis in range(len(axes))))
        if x.target in RESHAPES:
            return self.chosen(args_of(x)[0], self._layout(args_of(x)[0], order, width))
        if x.target is aten.repeat.default and layout == "fw" and list(args_of(x)[1]) == [self._sizes["e"], 1]:
            return self.chosen(args_of(x)[0], self._layout(args_of(x)[0], "tw", width))
        if x.target is aten.expand.default and layout in ("etw", "tew"):
            own = layout[3 - len(shape := shape_of(args_of(x)[0])) :]
            if "".join(letter for letter, size in zip(own, shape, strict=True) if size != 1) == "tw":
                return self.chosen(args_of(x)[0], own)
        if x.target is aten.slice.Tensor and layout[args_of(x)[1]] == "w":
            whole = self.chosen(args_of(x)[0], layout)
            return replace(whole, build=lambda: self._sliced(whole.build(), x, width))
        if is_pointwise(x):
            return self._pointwise(x, layout)
        if layout == "te":
            return _Chosen(lambda: self._column(self._call(aten.gather.default, x, 1, self.indices, like=x)))
        raise MismatchError

    def _layout(self, x: Node, order: str, width: int) -> str:
        """The layout in which `x` has its elements in this order."""
        sizes = self._sizes | {"w": width}
        letters = ([letter for letter, known in sizes.items() if known == size] for size in shape_of(x))
        layouts = ("".join(found) for found in itertools.product(*letters))
        if (layout := next((found for found in layouts if _order(found) == order), None)) is None:
            raise MismatchError
        return layout

    def _scattered(self, x: Node) -> _Chosen:
        base, axis, indices, source = args_of(x)
        ranking = args_of(indices)[0] if is_call(indices, operator.getitem) else None
        is_distinct = is_call(ranking, aten.topk.default) and args_of(ranking)[2] in (1, -1)
        is_whole = shape_of(indices)[0] == self._sizes["t"] and self.indices in (None, indices)
        fits = not is_tensor(source) or shape_of(source) == shape_of(indices)
        if not (axis in (1, -1) and is_distinct and is_whole and fits):
            raise MismatchError
        self.indices, packet = indices, packet_of(base)
        others = 0 if packet in ZEROS else arguments_of(base)["fill_value"] if packet in _FULL else None
        fill = functools.partial(self._call, aten.full_like.default, indices, source, dtype=type_of(x).dtype, like=x)
        return _Chosen(lambda: self._column(source if is_tensor(source) else fill()), others)

    def _experts(self, x: Node, layout: str) -> _Chosen:
        rows, weight, each = args_of(x)
        each = args_of(each)[0] if is_call(each, aten.expand.default) else each
        expected = torch.arange(self._sizes["e"]).view([-1, 1][: 2 - layout.index("e")])
        if not is_constant(each) or not torch.equal(constant_of(each).load(), expected):
            raise MismatchError
        self.has_experts, inputs = True, self.chosen(rows, layout)

        def build() -> Node:
            shape = (*self._choices, shape_of(x)[2])
            return self._call(x.target, inputs.build(), weight, self.indices, like=x, shape=shape)

        return _Chosen(build, 0 if inputs.others == 0 else None)

    def _pointwise(self, x: Node, layout: str) -> _Chosen:
        if len(tensor_inputs(x)) < len(x.all_input_nodes):
            raise MismatchError
        inputs = {y: self.chosen(y, layout[len(layout) - len(shape_of(y)) :]) for y in x.all_input_nodes}
        others: float | None = None
        if x.target in MUL and any(y.others == 0 for y in inputs.values()):
            others = 0
        elif all(y.others is not None for y in inputs.values()):
            numbers = {y: torch.tensor(found.others).to(type_of(y).dtype) for y, found in inputs.items()}
            args, kwargs = map_arg((x.args, x.kwargs), numbers.__getitem__)
            others = x.target(*args, **kwargs).item()  # type: ignore[operator]

        def build() -> Node:
            args, kwargs = map_arg((x.args, x.kwargs), lambda y: inputs[y].build())
            axes = zip(*(shape_of(y.build()) for y in inputs.values()), strict=True)
            shape = tuple(next((size for size in sizes if size != 1), 1) for sizes in axes)
            return self._call(x.target, *args, like=x, shape=shape, **kwargs)

        return _Chosen(build, others)

    @property
    def _choices(self) -> tuple[Size, ...]:
        assert self.indices
        return shape_of(self.indices)

    def _rows(self, table: Node, width: int) -> Node:
        table = self._call(aten.reshape.default, table, [-1, width], like=table, shape=(self._sizes["e"], width))
        return self._call(aten.index.Tensor, table, [self.indices], like=table, shape=(*self._choices, width))

    def _sliced(self, x: Node, like: Node, width: int) -> Node:
        return self._call(like.target, x, 2, *args_of(like)[2:], like=like, shape=(*shape_of(x)[:2], width))

    def _column(self, x: Node) -> Node:
        return self._call(aten.unsqueeze.default, x, 2, like=x, shape=(*self._choices, 1))

    def _call(self, target: Any, *args: Any, like: Node, shape: tuple[Size, ...] = (), **kwargs: Any) -> Node:
        """Insert an op whose result has the dtype of `like`, and by default the shape of the indices."""
        return insert(self._before, target, *args, type=replace(type_of(like), shape=shape or self._choices), **kwargs)


def _order(layout: str) -> str:
    return layout.replace("f", "et").replace("1", "")
