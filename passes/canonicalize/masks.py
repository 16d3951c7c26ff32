"""Classify an attention mask as causal, a sliding window, a chunk, padding, or none of these.

There are too many ways to build a mask to match them, so the nodes that build it are run at a small length, and the
result is compared with each meaning. A window or a chunk too long to show at that length is a literal in one of those
nodes, and is found by putting small numbers in its place.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx import Node

from qcompile.ir.encoder_decoder import TOKENS
from qcompile.ir.interpreter import Placement, evaluate
from qcompile.ir.nodes import args_of, reachable
from qcompile.ir.ops import PRODUCTS, RESHAPES, aten
from qcompile.ir.program import Program, Size, constant_of, is_constant, shape_of, type_of
from qcompile.ir.signature import Axis

HIDDEN = -1e4
"""A score pushed this far down has no weight left in float32."""

_LENGTH = 48
_LONG = 32  # literals from here up are replaced
_SCALING_OPS = ("mul", "div", "floor_divide", "floordiv", "remainder", "fmod", "mod", "pow", "__rshift__", "__lshift__")
_MOVES = (*RESHAPES, aten.expand.default, aten.slice.Tensor)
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
    factor: float = 1.0  # by which it is multiplied


@dataclass(frozen=True)
class Pattern:
    causal: bool = False
    window: int = 0
    padding: Node | None = None
    chunk: int = 0


def classify(program: Program, masks: Sequence[Mask], queries: Size, keys: Size) -> Pattern | None:
    """The pattern that `masks` make together at these lengths, or `None` if no `Pattern` describes them."""
    nodes = sorted(reachable(mask.node for mask in masks))
    if any(node.target in PRODUCTS for node in nodes):
        return None
    read = {x for node in nodes if node.target is not aten.sym_size.int for x in node.all_input_nodes}
    inputs = [x for x in program.inputs if x in read or any(mask.node is x for mask in masks)]
    padding = inputs[0] if inputs else None
    if len(inputs) > 1 or (padding and not _may_be_padding(program, padding, keys, nodes)):
        return None

    lengths = {length: _probe_length(program, nodes, length) or 0 for length in (queries, keys)}
    is_dynamic = not all(isinstance(length, int) for length in lengths)
    if not all(lengths.values()) or (is_dynamic and any(map(_may_change_with_length, nodes))):
        return None

    def probe(substitutes: dict[int, int]) -> Pattern | None:
        real = probe_padding(lengths[keys], padding)
        inputs, shape = probe_inputs(program, lengths, padding, real), (1, 1, lengths[queries], lengths[keys])
        visible = _visible(masks, nodes, inputs, substitutes, shape)
        if visible is None or visible.ndim > 4:
            return None
        found = _pattern(visible, real, padding, ignores_padded=bool(program.signature.language_model))
        if not found or (queries != keys and found.causal):
            return None
        # With a finite mask, a query that sees no key takes the mean of the values, and not zeros.
        is_finite = any(mask.kind is MaskKind.ADD or mask.fill > -math.inf for mask in masks)
        return None if padding and is_finite and _may_use_a_blind_query(program, found) else found

    least = max(_LONG, min(lengths.values()) - 16)
    literals = {abs(x) for node in nodes for x in _literals(node) if abs(x) >= least or _divides(node)}
    if not is_dynamic or not literals:
        return probe({})
    if len(literals) > 1:
        return None
    (literal,) = literals
    short, long = 7, max(12, min(lengths.values()) - 8)  # the second is above every literal that stays
    first, second = probe({literal: short}), probe({literal: long})
    if not first or not second or first == second:
        return first if first == second else None
    if (first.chunk, second.chunk) == (short, long):
        return replace(first, chunk=literal)
    if second != replace(first, window=first.window + long - short) or any(map(_divides, nodes)):
        return None
    return replace(first, window=first.window + literal - short)


def _may_be_padding(program: Program, x: Node, keys: Size, nodes: Sequence[Node]) -> bool:
    if program.signature.language_model:
        return x is program.inputs[1]
    return shape_of(x)[1:] == (keys,) and not type_of(x).dtype.is_floating_point and _is_read_as_boolean(x, nodes)


def _is_read_as_boolean(x: Node, nodes: Sequence[Node]) -> bool:
    """Whether `nodes` ask of `x` only where it is zero. It may hold any integers, and no probe could try them all."""

    def is_such_a_use(user: Node) -> bool:
        if user.target in (aten.eq.Scalar, aten.ne.Scalar):
            return args_of(user)[1] == 0
        if user.target in (aten._to_copy.default, aten.logical_not.default):
            return type_of(user).dtype == torch.bool
        return user.target is aten.sym_size.int or (user.target in _MOVES and _is_read_as_boolean(user, nodes))

    return type_of(x).dtype == torch.bool or all(is_such_a_use(user) for user in x.users if user in nodes)


def _may_use_a_blind_query(program: Program, pattern: Pattern) -> bool:
    """Whether the result of a query that sees only padding may matter.

    A language model's logits at padding mean nothing, and neither does an encoder-decoder's row with no input at all.
    """
    is_encoder_decoder = any(x.name == TOKENS for x in program.signature.inputs)
    return not program.signature.language_model and (pattern.causal or not is_encoder_decoder)


def probe_padding(length: int, padding: Node | None) -> Tensor:
    """The real tokens of two rows. With `padding`, the second row starts with some, and has holes."""
    real = torch.rand(2, length, generator=torch.Generator().manual_seed(0)) < (0.6 if padding else 2.0)
    real[1, :3] = not padding
    real[0] = real[1, -1] = True
    return real


def probe_inputs(
    program: Program, lengths: Mapping[Size, int], padding: Node | None = None, real: Tensor | None = None
) -> dict[Node, Tensor]:
    """Inputs of these `lengths`, and 2 long on other dynamic axes. All are zero but `padding`, where it is `real`."""

    def concrete(size: Size) -> int:
        return int(sympy.sympify(size).replace(lambda part: part.is_Symbol, lambda symbol: lengths.get(symbol, 2)))

    inputs = {x: torch.zeros((), dtype=type_of(x).dtype).expand([*map(concrete, shape_of(x))]) for x in program.inputs}
    if padding and real is not None:
        inputs[padding] = real.to(type_of(padding).dtype)
    return inputs


def _divides(node: Node) -> bool:
    """Whether it finds positions' chunks, by dividing and rounding down, only to tell whether two are the same."""
    floors = node.target is aten.floor_divide.default or node.kwargs.get("rounding_mode") == "floor"
    return (
        floors and type(node.args[1]) is int and all(x.target in (aten.eq.Tensor, aten.ne.Tensor) for x in node.users)
    )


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
    if _divides(node):
        return False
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
    masks: Sequence[Mask],
    nodes: list[Node],
    inputs: Mapping[Node, Tensor],
    substitutes: dict[int, int],
    shape: tuple[int, ...],
) -> Tensor | None:
    """Run the masks. Returns the keys that each query sees, broadcast with `shape`."""
    graph, copies = fx.Graph(), dict[Node, Node]()

    def swap(value: Any) -> Any:
        is_replaced = type(value) is int and abs(value) in substitutes
        return int(math.copysign(substitutes[abs(value)], value)) if is_replaced else value

    for node in nodes:
        copies[node] = copy = graph.node_copy(node, copies.__getitem__)
        if _literals(node):
            copy.args, copy.kwargs = tuple(map(swap, copy.args)), {key: swap(x) for key, x in copy.kwargs.items()}

    known = {copies[x]: value for x, value in inputs.items() if x in copies}
    visible = torch.ones(shape, dtype=torch.bool)
    for mask in masks:
        try:
            value = evaluate(copies[mask.node], known, Placement())
            visible = visible & (value if mask.kind is MaskKind.SHOW else value == 0)
        except (RuntimeError, IndexError):
            return None  # the literal was a size and not a window, or the input's rows are not a batch
        if mask.kind is MaskKind.ADD and ((value != 0) & ~(value * mask.factor <= HIDDEN)).any():
            return None
        if mask.kind is not MaskKind.ADD and mask.fill * mask.factor > HIDDEN:
            return None
    return visible


def _pattern(visible: Tensor, real: Tensor, padding: Node | None, ignores_padded: bool) -> Pattern | None:
    """Guess the pattern from the first row, which has no padding, and check it on both."""
    real = real if padding else real[:1]
    causal = not visible[0, 0, 0, -1]
    if (causal and visible.shape[2] != visible.shape[3]) or (padding and len(visible) != len(real)):
        return None
    expected, window, chunk = real[:, None, None, :], 0, 0
    if causal:
        slots, reach = torch.arange(real.shape[1]), int(visible[0, 0, :, 0].sum())  # of the queries that see key 0
        expected = expected & (slots <= slots[:, None])
        if not reach:
            return None
        if reach < len(slots) and visible[0, 0, reach].sum() == reach:
            expected, window = expected & (slots[:, None] - slots < reach), reach
        elif reach < len(slots):
            runs = (slots - real.int().argmax(1, keepdim=True)) // reach
            expected, chunk = expected & (runs[:, None, :, None] == runs[:, None, None, :]), reach
    agrees = visible == expected
    if ignores_padded and visible.shape[2] == visible.shape[3]:
        agrees = agrees | ~real[:, None, :, None]
    return Pattern(causal, window, padding, chunk) if agrees.all() else None
