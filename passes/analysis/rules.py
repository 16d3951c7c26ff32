"""One rule for each op: the channel labels of its result, given those of its inputs and the kind of change.

A rule gives `None` where the op does not commute with the change. Such an op, like one with no rule, *pins* the
channels that it touches: they may not change. So an unknown op costs an optimization, and never correctness.
"""

import functools
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import Enum

import sympy
import torch
from torch import Tensor
from torch.fx import Node, map_arg

from qcompile.ir.nodes import args_of, bias_of, is_layer, is_pointwise, tensor_inputs, weight_of
from qcompile.ir.ops import EMBEDDINGS, EXPERTS, FLOAT_PRODUCTS, PRODUCTS, RESHAPES, aten, qc
from qcompile.ir.program import Constant, Program, Size, constant_of, is_constant, is_tensor, shape_of, type_of
from qcompile.passes.analysis.labels import Channels, Role, Space


class Change(Enum):
    ROTATION = "rotation"  # orthogonal; through a LayerNorm it must also keep the all-ones vector
    SCALE = "scale"  # a positive factor for each channel
    PERMUTATION = "permutation"


@dataclass
class _Trace:
    change: Change
    shared: set[Constant]  # weights that a change for one use would have to copy
    channels: Channels = field(default_factory=Channels)
    labels: dict[Node, Tensor] = field(default_factory=dict)
    opaque: set[Node] = field(default_factory=set)

    def pin(self, x: Node, by: Node) -> None:
        if x in self.labels:
            self.channels.note(Role.PIN, by, self.labels[x])

    def of(self, x: Node, like: Node | None = None) -> Tensor:
        """The labels of `x`, with as many axes as `like`. A constant gets new labels on its first use."""
        if x not in self.labels:
            is_rewritable = type_of(x).dtype.is_floating_point and constant_of(x) not in self.shared
            self.labels[x] = self.channels.fresh(x, Role.WRITER if is_rewritable and len(x.users) == 1 else Role.PIN)
        return self.labels[x][(None,) * (len(shape_of(like or x)) - len(shape_of(x)))]


Rule = Callable[[_Trace, Node], Tensor | None]


def spaces(program: Program, change: Change) -> list[Space]:
    """Every space that has a reader, pinned or not, in the order of the graph.

    Most passes change only constants, and each trial runs them on a copy. So the answers for a few graphs are kept.
    """
    nodes, shared = list(program.graph.nodes), _shared(program, change)
    kept = _answers(change, _structure(nodes, shared))
    if not kept:
        with torch.inference_mode(False):  # a later caller may need gradients
            found = _spaces(nodes, _Trace(change, shared))
        places = {node: place for place, node in enumerate(nodes)}
        kept.append([space.moved(places.__getitem__) for space in found])
    return [space.moved(nodes.__getitem__) for space in kept[0]]


@functools.lru_cache(4)
def _answers(change: Change, structure: Hashable) -> list[list[Space]]:
    """Where the spaces of such a graph are kept, with each node's place in the graph for the node."""
    return []


def _structure(nodes: list[Node], shared: set[Constant]) -> Hashable:
    """All that the rules read of a graph."""
    places = {node: {"node": place} for place, node in enumerate(nodes)}

    def described(node: Node) -> Hashable:
        arguments = repr(map_arg((node.args, node.kwargs), places.__getitem__))
        weight = is_constant(node) and (constant_of(node) in shared, constant_of(node).format is None)
        return node.op, node.target, arguments, node.meta.get("type"), node.meta.get("is_scaling"), weight

    return tuple(map(described, nodes))


def _spaces(nodes: list[Node], state: _Trace) -> list[Space]:
    for node in nodes:
        if is_constant(node):
            continue
        rule = _RULES.get(node.target) or (_pointwise if is_pointwise(node) else None)
        labels = rule(state, node) if rule and is_tensor(node) and 0 not in shape_of(node) else None
        if labels is not None:
            state.channels.mark(labels)
            state.labels[node] = labels
        elif node.target is not aten.sym_size.int:
            for x in tensor_inputs(node):
                state.pin(x, node)
            if is_tensor(node):
                state.opaque.add(node)
                state.labels[node] = state.channels.fresh(node, Role.PIN)
    return state.channels.spaces()


def _shared(program: Program, change: Change) -> set[Constant]:
    """The constants with several uses, which must not change. Only a rotation may untie a table from its head."""
    uses = [(constant_of(node), user) for node in program.graph.nodes if is_constant(node) for user in node.users]
    counts = Counter((constant, change is Change.ROTATION and user.target in EMBEDDINGS) for constant, user in uses)
    return {constant for (constant, _), count in counts.items() if count > 1}


def linears_behind(node: Node, *, may_scale: bool = True) -> list[Node] | None:
    """The float linears and experts that read the rows of `node`, if nothing else does.

    With `may_scale`, each row may be multiplied by one number on the way, as by a padding mask.
    """
    found = []
    for user in node.users:
        if user.target in FLOAT_PRODUCTS and _is_rewritable_layer(user) and user.args[0] is node:
            found.append(user)
            continue
        picks_rows = user.target in (aten.slice.Tensor, aten.select.int) and args_of(user)[1] not in _last_axis(node)
        keeps_rows = user.target in (*RESHAPES, aten._to_copy.default) and shape_of(user)[-1:] == shape_of(node)[-1:]
        is_passed = picks_rows or keeps_rows or (may_scale and _scales_rows(user, node))
        behind = linears_behind(user, may_scale=may_scale) if is_passed and _is_float(user) else None
        if behind is None:
            return None
        found += behind
    return found


def _scales_rows(node: Node, x: Node) -> bool:
    if node.target not in (aten.mul.Tensor, aten.mul.Scalar) or node.args[0] is node.args[1]:
        return False
    return all(shape_of(other)[-1:] in ((), (1,)) for other in tensor_inputs(node) if other is not x)


def _last_axis(node: Node) -> tuple[int, int]:
    return -1, len(shape_of(node)) - 1


def _is_float(node: Node) -> bool:
    return type_of(node).dtype.is_floating_point


def _is_rewritable_layer(node: Node) -> bool:
    if not (is_layer(node) and _is_float(node)):
        return False
    return (bias := bias_of(node)) is None or (is_constant(bias) and shape_of(bias) == shape_of(node)[-1:])


def _leading(labels: Tensor) -> list[int]:
    return list(range(labels.ndim - 1))


def _layer(state: _Trace, node: Node) -> Tensor | None:
    """The rule for a layer. Any change folds into a float weight, but a packed linear can only be reordered."""
    if not _is_rewritable_layer(node) or constant_of(weight_of(node)) in state.shared:
        return None
    reorders_a_linear = state.change is Change.PERMUTATION and node.target not in EMBEDDINGS + EXPERTS
    if constant_of(weight_of(node)).format and not reorders_a_linear:
        return None
    if node.target in PRODUCTS:
        _read(state, node)
    return state.channels.fresh(node, Role.WRITER)


def _read(state: _Trace, node: Node) -> None:
    labels = state.of(x := args_of(node)[0])
    row = state.channels.collapse(labels, _leading(labels)).flatten()
    state.channels.note(Role.READER, node, row.expand(shape_of(x)[-1]))


def _permute_channels(state: _Trace, node: Node) -> Tensor | None:
    if state.change is not Change.PERMUTATION:
        return None
    _read(state, node)
    return state.channels.fresh(node, Role.PIN)


def _norm(state: _Trace, node: Node) -> Tensor | None:
    """`norm(x R) = norm(x) R` without a gain, and a gain can move into linears. A scale folds into the gain."""
    x, gain, shift, *_ = args_of(node)
    if not all(part is None or is_constant(part) for part in (gain, shift)):
        return None
    if state.change is Change.SCALE:
        state.pin(x, node)
        return state.channels.fresh(node, Role.WRITER)
    if (gain or shift) and (state.change is Change.PERMUTATION or not linears_behind(node, may_scale=not shift)):
        return None
    if shift and any(reader.target in EXPERTS for reader in linears_behind(node) or ()):
        return None  # they have no bias to take it
    labels = state.of(x)
    state.channels.note(Role.THROUGH, node, labels)
    state.channels.separate(labels, _leading(labels))
    return labels


def _attention(state: _Trace, node: Node) -> Tensor:
    """`softmax(s) (v T) = (softmax(s) v) T`, within each head."""
    q, k, v, *others = args_of(node)
    labels = state.channels.collapse(state.of(v), [0, 2])
    for x in filter(is_tensor, (q, k, *others)):
        state.pin(x, node)
    state.channels.note(Role.THROUGH, node, labels)
    if state.change is not Change.SCALE:
        state.channels.separate(labels, [1])
    return labels.repeat_interleave(shape_of(q)[1] // shape_of(v)[1], 1) if labels.shape[1] > 1 else labels


def _pointwise(state: _Trace, node: Node) -> Tensor | None:
    """The same function of every channel commutes with a permutation, and with no other change."""
    if state.change is not Change.PERMUTATION or not shape_of(node):
        return None
    wide = [x for x in tensor_inputs(node) if shape_of(x)[-1:] == shape_of(node)[-1:]]
    return _tie_operands(state, node, wide) if wide else None


def _tie_operands(state: _Trace, node: Node, followed: list[Node]) -> Tensor:
    """Tie the `followed` operands and pin the others. Channels are separated along the axes where those vary."""
    labels = state.channels.tie(*(state.of(x, node) for x in followed))
    for other in (x for x in tensor_inputs(node) if x not in followed):
        state.pin(other, node)
        if state.change is not Change.SCALE:
            first = len(shape_of(node)) - len(shape_of(other))
            state.channels.separate(labels, [first + i for i, size in enumerate(shape_of(other)) if size != 1])
    return labels


def _unary(state: _Trace, node: Node) -> Tensor | None:
    x = args_of(node)[0]
    return state.of(x) if _is_float(x) and _is_float(node) else None


def _activation(state: _Trace, node: Node) -> Tensor | None:
    is_homogeneous = state.change is Change.SCALE and args_of(node)[1] == "relu"
    return _unary(state, node) if is_homogeneous else _pointwise(state, node)


def _sum(state: _Trace, node: Node) -> Tensor | None:
    operands = node.args[:2]
    if all(is_tensor(x) and shape_of(x)[-1:] == shape_of(node)[-1:] for x in operands) and shape_of(node):
        return _tie_operands(state, node, list(operands))  # type: ignore[arg-type]
    return _pointwise(state, node)


def _product(state: _Trace, node: Node) -> Tensor | None:
    """A product is linear in each factor, and a quotient in its first. A rotation needs the other to be one number."""
    if node.meta.get("is_scaling"):  # a scaling that could not be folded belongs to the linears that read it
        return state.of(args_of(node)[0])
    if state.change is Change.PERMUTATION or node.args[0] is node.args[1] or not shape_of(node):
        return _pointwise(state, node)
    factors = node.args[: 2 if node.target in (aten.mul.Tensor, aten.mul.Scalar) else 1]
    wide = [x for x in factors if is_tensor(x) and shape_of(x)[-1:] == shape_of(node)[-1:] and _is_float(x)]
    others = [x for x in tensor_inputs(node) if x not in wide[:1]]
    if not wide or (state.change is Change.ROTATION and any(shape_of(x)[-1:] not in ((), (1,)) for x in others)):
        return None
    return _tie_operands(state, node, [min(wide, key=lambda x: (x in state.opaque, is_constant(x)))])


def _reduction(state: _Trace, node: Node) -> Tensor | None:
    x, axes, keep, *_ = args_of(node)
    axes = [axis % len(shape_of(x)) for axis in axes or ()]
    if not axes or len(shape_of(x)) - 1 in axes or not _is_float(x):
        return None
    labels = state.channels.collapse(state.of(x), axes)
    return labels if keep else labels.squeeze(axes)


def _lookup(state: _Trace, node: Node) -> Tensor | None:
    """`(table T)[i] = table[i] T`, for a small table that stays in float, such as the biases of experts."""
    table, (indices, *others) = args_of(node)
    if not is_constant(table) or len(shape_of(table)) != 2 or not indices or others:
        return None
    state.pin(indices, node)
    return state.of(table).view([*[1] * (len(shape_of(node)) - 1), -1])


def _permute(state: _Trace, node: Node) -> Tensor:
    return state.of(args_of(node)[0]).permute(args_of(node)[1])


def _expand(state: _Trace, node: Node) -> Tensor:
    return state.of(args_of(node)[0], node)


def _slice(state: _Trace, node: Node) -> Tensor | None:
    x, axis, *bounds = args_of(node)
    if (labels := state.of(x)).shape[axis] == 1:
        return labels if node.target is aten.slice.Tensor else labels.select(axis, 0)
    return None if any(isinstance(bound, Node) for bound in bounds) else node.target(labels, axis, *bounds)  # type: ignore[operator]


def _cat(state: _Trace, node: Node) -> Tensor | None:
    parts, axis = args_of(node)
    if any(len(shape_of(part)) != len(shape_of(node)) or 0 in shape_of(part) for part in parts):
        return None
    labels = [state.of(part) for part in parts]
    if axis not in _last_axis(node) and all(part.shape[axis] == 1 for part in labels):
        return state.channels.tie(*labels)  # more tokens
    if not isinstance(shape_of(node)[axis], int):
        return None
    sizes = [max(sizes) for sizes in zip(*(part.shape for part in labels), strict=True)]
    whole = []
    for part, own in zip(parts, labels, strict=True):
        sizes[axis] = shape_of(part)[axis]
        whole.append(own.expand(sizes))
    return torch.cat(whole, axis)


def _reshape(state: _Trace, node: Node) -> Tensor | None:
    x = args_of(node)[0]
    if (runs := _runs(shape_of(x), shape_of(node))) is None:
        return None
    labels, sizes, shape = state.of(x), list[int](), list[int]()
    for before, after in runs:
        if not all(isinstance(shape_of(x)[axis], int) for axis in before):
            labels = state.channels.collapse(labels, before)
        varies = any(labels.shape[axis] > 1 for axis in before)
        sizes += [shape_of(x)[axis] if varies else 1 for axis in before]
        shape += [shape_of(node)[axis] if varies else 1 for axis in after]
    return labels.expand(sizes).reshape(shape)


@functools.cache
def _runs(old: tuple[Size, ...], new: tuple[Size, ...]) -> list[tuple[list[int], list[int]]] | None:
    """The shortest runs of axes that hold the same elements before and after a reshape."""
    runs: list[tuple[list[int], list[int]]] = []
    i, j = len(old), len(new)
    while i or j:
        ratio, end_i, end_j = sympy.Integer(1), i, j
        while (i, j) == (end_i, end_j) or ratio != 1:
            denominator = sympy.denom(ratio)
            is_short = ratio == 1 or (denominator.free_symbols if ratio.free_symbols else ratio < 1)
            if i and (is_short or not j):
                ratio *= old[i := i - 1]
            elif j:
                ratio /= new[j := j - 1]
            else:
                return None
        runs.insert(0, (list(range(i, end_i)), list(range(j, end_j))))
    return runs


_RULES: dict[object, Rule] = {
    **dict.fromkeys(PRODUCTS + EMBEDDINGS, _layer),
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys((aten.slice.Tensor, aten.select.int), _slice),
    **dict.fromkeys((aten.add.Tensor, aten.sub.Tensor), _sum),
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar), _product),
    **dict.fromkeys((aten.neg.default, aten._to_copy.default), _unary),
    **dict.fromkeys((aten.sum.dim_IntList, aten.mean.dim), _reduction),
    aten.permute.default: _permute,
    aten.expand.default: _expand,
    aten.cat.default: _cat,
    aten.index.Tensor: _lookup,
    qc.norm.default: _norm,
    qc.activation.default: _activation,
    qc.attention.default: _attention,
    qc.permute_channels.default: _permute_channels,
}
