"""Classify an attention mask as causal, a sliding window, padding, or none of these.

There are too many ways to build a mask to match them, so the nodes that build it are run at a small length, and the
result is compared with each meaning. A window too long to show at that length is a literal in one of those nodes, and
is found by putting small numbers in its place.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx import Node

from qcompile.ir.interpreter import Placement, evaluate
from qcompile.ir.nodes import reachable
from qcompile.ir.ops import PRODUCTS, RESHAPES, aten
from qcompile.ir.program import Program, Size, constant_of, is_constant, shape_of, type_of
from qcompile.ir.signature import Axis

HIDDEN = -1e4
"""A score pushed this far down has no weight left in float32."""

_LENGTH = 48
_LONG = 32  # literals from here up are replaced
_SUBSTITUTES = (7, 12)
_SCALING_OPS = ("mul", "div", "floor_divide", "floordiv", "remainder", "fmod", "mod", "pow", "__rshift__", "__lshift__")
_LONGEST_TABLE = 8192  # a stored mask is checked whole, up to this length


class MaskKind(Enum):
    ADD = "add"  # added to the scores
    SHOW = "show"  # true where a key is seen
    HIDE = "hide"


@dataclass(frozen=True)
class Mask:
    node: Node
    kind: MaskKind
    fill: float = -math.inf  # the score of a hidden key, for a boolean mask


@dataclass(frozen=True)
class Pattern:
    causal: bool = False
    window: int = 0
    padding: Node | None = None


def classify(program: Program, masks: Sequence[Mask], length: Size) -> Pattern | None:
    """The pattern that `masks` make together over `length` positions, or `None` if no `Pattern` describes them."""
    nodes = sorted(reachable(mask.node for mask in masks))
    if any(node.target in PRODUCTS for node in nodes):
        return None
    read = {x for node in nodes if node.target is not aten.sym_size.int for x in node.all_input_nodes}
    inputs = [x for x in program.inputs if x in read or any(mask.node is x for mask in masks)]
    if inputs and not (program.signature.language_model and inputs == [program.inputs[1]]):
        return None
    padding = inputs[0] if inputs else None

    size = _probe_length(program, nodes, length)
    if size is None or (not isinstance(length, int) and any(map(_may_change_with_length, nodes))):
        return None
    literals = {abs(value) for node in nodes for value in _literals(node) if abs(value) >= max(_LONG, size - 16)}
    if isinstance(length, int) or not literals:
        return _pattern(_visible(program, masks, nodes, {length: size}, padding, {}), padding)
    if len(literals) > 1:
        return None
    (literal,) = literals
    first, second = (
        _pattern(_visible(program, masks, nodes, {length: size}, padding, {literal: small}), padding)
        for small in _SUBSTITUTES
    )
    if not first or not second or first == second:
        return first if first == second else None
    if second != replace(first, window=first.window + _SUBSTITUTES[1] - _SUBSTITUTES[0]):
        return None
    return replace(first, window=first.window + literal - _SUBSTITUTES[0])


def _literals(node: Node) -> list[int]:
    if node.op != "call_function" or node.target in (*RESHAPES, aten.sym_size.int):
        return []
    return [value for value in (*node.args, *node.kwargs.values()) if type(value) is int and abs(value) < 2**31]


def _is_table(node: Node) -> bool:
    return is_constant(node) and sum(size > 1 for size in shape_of(node)) > 1


def _may_change_with_length(node: Node) -> bool:
    """Whether the node holds a number, other than a replaceable literal, that could matter at a greater length."""
    if is_constant(node):
        value = constant_of(node).float()
        return not _is_table(node) and bool(((value != 0) & (value != 1) & (value > HIDDEN)).any())
    name = getattr(getattr(node.target, "overloadpacket", node.target), "__name__", "")
    numbers = [x for x in node.args if type(x) in (int, float) and abs(x) > 1 and x > HIDDEN]  # type: ignore[operator, arg-type]
    return any(name in _SCALING_OPS or isinstance(number, float) for number in numbers)


def _probe_length(program: Program, nodes: list[Node], length: Size) -> int | None:
    if isinstance(length, int):
        return length if length <= _LONGEST_TABLE else None
    axes = {axis.name: axis for x in program.signature.inputs for axis in x.shape if isinstance(axis, Axis)}
    if (axis := axes.get(str(length))) is None or not length.is_Symbol:
        return None
    stored = max((size for node in nodes if _is_table(node) for size in shape_of(node)), default=0)
    size = max(axis.low, min(stored if stored > 1 else _LENGTH, axis.high or _LONGEST_TABLE + 1))
    return size if size <= _LONGEST_TABLE else None


def _visible(
    program: Program,
    masks: Sequence[Mask],
    nodes: list[Node],
    sizes: dict[Size, int],
    padding: Node | None,
    substitutes: dict[int, int],
) -> tuple[Tensor, Tensor] | None:
    """Run the masks. Returns the keys that each query sees, `[B, H, L, L]`, and the real tokens, `[B, L]`."""
    graph, copies = fx.Graph(), dict[Node, Node]()

    def swap(value: Any) -> Any:
        is_replaced = type(value) is int and abs(value) in substitutes
        return int(math.copysign(substitutes[abs(value)], value)) if is_replaced else value

    for node in nodes:
        copies[node] = copy = graph.node_copy(node, copies.__getitem__)
        if _literals(node):
            copy.args, copy.kwargs = tuple(map(swap, copy.args)), {key: swap(x) for key, x in copy.kwargs.items()}

    def concrete(size: Size) -> int:
        return int(sympy.sympify(size).replace(lambda part: part.is_Symbol, lambda symbol: sizes.get(symbol, 2)))

    (length,) = sizes.values()
    real = torch.rand(2, length, generator=torch.Generator().manual_seed(0)) < (0.6 if padding else 2.0)
    real[0] = True
    used = [x for x in program.inputs if x in copies]
    inputs = {x: real if x is padding else torch.zeros(()).expand([*map(concrete, shape_of(x))]) for x in used}
    known = {copies[x]: value.to(type_of(x).dtype) for x, value in inputs.items()}
    visible = torch.ones(1, 1, length, length, dtype=torch.bool)
    for mask in masks:
        try:
            value = evaluate(copies[mask.node], known, Placement())
        except (RuntimeError, IndexError):
            return None  # the literal was a size that others must match, so it is not a window
        if mask.kind is MaskKind.ADD and ((value != 0) & (value > HIDDEN)).any():
            return None
        visible = visible & (value if mask.kind is MaskKind.SHOW else value == 0)
    return visible, real if padding else real[:1]


def _pattern(probed: tuple[Tensor, Tensor] | None, padding: Node | None) -> Pattern | None:
    if probed is None:
        return None
    visible, real = probed
    length = visible.shape[-1]
    causal = not visible[0, 0, 0, -1]
    seen = int(visible[0, 0, -1].sum())
    window = seen if causal and seen < length else 0
    expected = torch.ones(length, length, dtype=torch.bool)
    expected = expected.tril() if causal else expected
    expected = expected.triu(1 - window) if window else expected
    agrees = (visible == (expected & real[:, None, None, :])) | ~real[:, None, :, None]  # padded queries are ignored
    return Pattern(causal, window, padding) if agrees.all() else None
