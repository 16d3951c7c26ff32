"""Fuse the kernels of a lowered graph, so that there are fewer launches and fewer intermediate tensors.

Linears that read one input (siblings) are stacked, since `[x A', x B'] = x [A; B]'`. Then a row transform that only one
kernel reads becomes its prologue, and an activation, gate or residual that is its only reader becomes its epilogue.
A convolution's kernel gathers its own patches.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from qcompile.codegen.spec import GATE_ALIGNMENT, LinearSpec, RowSpec, RowTransform, Weight
from qcompile.ir.encodings import PackedWeight
from qcompile.ir.nodes import (
    args_of,
    either_order,
    insert,
    insert_constant,
    is_call,
    only_user,
    remove_dead,
    replace_node,
)
from qcompile.ir.ops import Activation, aten, qc
from qcompile.ir.patches import Patches
from qcompile.ir.program import Constant, Program, constant_of, is_constant, is_tensor, shape_of, type_of
from qcompile.passes.lower import Launch, Lowering, format_for, launch


@dataclass(frozen=True)
class Piece:
    """A range of rows of one of the program's weights. A stacked weight's node lists its pieces in `meta["pieces"]`."""

    source: Constant
    start: int
    stop: int
    layer: str = ""  # its name in the source


def stack(parts: Sequence[Any]) -> Weight:
    return parts[0].encoding.stack(parts) if isinstance(parts[0], PackedWeight) else torch.cat(list(parts))


def pieces_of(weight: Node) -> list[Piece]:
    whole = Piece(constant_of(weight), 0, shape_of(weight)[0], weight.meta["name"].removesuffix(".weight"))
    return weight.meta.get("pieces") or [whole]


def fuse(program: Program, lowering: Lowering) -> None:
    uses = Counter(constant_of(node) for node in program.graph.nodes if is_constant(node) for _ in node.users)
    siblings: dict[Hashable, list[Node]] = {}
    for node in program.find(launch):
        call = Launch(*args_of(node))
        # Stacking copies, so a weight that has another use stays apart.
        if isinstance(call.spec, LinearSpec) and call.weight and uses[constant_of(call.weight)] == 1:
            stored, order = call.spec.weight.stacking_key(), call.order and constant_of(call.order)
            key = call.x, stored, order, call.spec.prologue, call.spec.exact_activations
            siblings.setdefault(node if call.chosen or stored is None else key, []).append(node)
    for group in siblings.values():
        _join_gate(_stack_siblings(group) if len(group) > 1 else group[0])
    remove_dead(program.graph)
    for join in (_join_prologue, _join_patches, _join_activation, _join_residual, _join_activation):
        for node in program.find(launch):
            join(node)
    remove_dead(program.graph)


def _relaunch(old: Node, call: Launch, layers_of: Node) -> Node:
    new = insert(old, launch, *call, type=type_of(old))
    new.meta["layers"] = layers_of.meta.get("layers", ())
    return replace_node(old, new)


def _stacked_weight(before: Node, like: Node, pieces: list[Piece]) -> Node:
    source, rows = constant_of(like), sum(piece.stop - piece.start for piece in pieces)
    constant = Constant(
        replace(source.type, shape=(rows, source.type.shape[1])),
        lambda: stack([piece.source.load()[piece.start : piece.stop] for piece in pieces]),
        source.format and replace(source.format, rows=rows),
    )
    node = insert_constant(before, like.meta["name"], constant)
    node.meta["pieces"] = pieces
    return node


def _stack_siblings(group: list[Node]) -> Node:
    first, calls = group[0], [Launch(*args_of(node)) for node in group]
    weights = [call.weight for call in calls if call.weight]
    weight = _stacked_weight(first, weights[0], [piece for node in weights for piece in pieces_of(node)])
    widths, bias = [shape_of(node)[-1] for node in group], None
    if any(call.bias for call in calls):
        biases = zip((call.bias for call in calls), widths, strict=True)
        parts = [constant_of(own).stored().float() if own else torch.zeros(width) for own, width in biases]
        bias = insert_constant(first, "bias", Constant.of(torch.cat(parts)))
    assert isinstance(calls[0].spec, LinearSpec)
    spec = replace(calls[0].spec, weight=format_for(constant_of(weight)), bias=bias is not None)
    call = calls[0]._replace(spec=spec, weight=weight, bias=bias)
    stacked = insert(first, launch, *call, type=type_of(first).with_width(sum(widths)))
    stacked.meta["layers"] = tuple(name for node in group for name in node.meta["layers"])
    start, last = 0, len(shape_of(first)) - 1
    for node, width in zip(group, widths, strict=True):
        replace_node(node, insert(node, aten.slice.Tensor, stacked, last, start, start + width, type=type_of(node)))
        start += width
    return stacked


def _join_gate(node: Node) -> None:
    """Fuse `activation(one half) * the other half` into the kernel, which needs the activated half to come first."""
    call, (*_, width), last = Launch(*args_of(node)), shape_of(node), len(shape_of(node)) - 1
    half, halves = width // 2, {user.args[1:]: user for user in node.users if is_call(user, aten.slice.Tensor)}
    low, high = halves.get((last, 0, half)), halves.get((last, half, width))
    if len(node.users) != 2 or not low or not high or width % (2 * GATE_ALIGNMENT):
        return
    for gate, up in ((low, high), (high, low)):
        activated, product = only_user(gate), only_user(up)
        if not (is_call(activated, qc.activation.default) and is_call(product, aten.mul.Tensor)):
            continue
        if only_user(activated) is not product or (gate is high and call.chosen):
            continue
        assert isinstance(call.spec, LinearSpec) and call.weight
        spec = replace(call.spec, activation=Activation(activated.args[1]), gated=True)
        if gate is high:
            call = _with_halves_swapped(product, call, half)
        _relaunch(product, call._replace(spec=spec), node)
        return


def _with_halves_swapped(before: Node, call: Launch, half: int) -> Launch:
    assert call.weight
    halves, offset = (list[Piece](), list[Piece]()), 0
    for piece in pieces_of(call.weight):
        cut = min(max(piece.start + half - offset, piece.start), piece.stop)
        halves[0].append(replace(piece, stop=cut))
        halves[1].append(replace(piece, start=cut))
        offset += piece.stop - piece.start
    weight = _stacked_weight(before, call.weight, [p for p in halves[1] + halves[0] if p.start < p.stop])
    bias = call.bias and insert_constant(before, "bias", Constant.of(constant_of(call.bias).stored().roll(half)))
    return call._replace(weight=weight, bias=bias)


def _stages(transform: RowTransform) -> list[int]:
    stages = transform.norm or transform.gain, transform.hadamard, transform.permute, transform.rounding
    return [stage for stage, present in enumerate(stages) if present]


def _join_prologue(node: Node) -> None:
    call = Launch(*args_of(node))
    if not (isinstance(call.spec, RowSpec | LinearSpec) and is_call(call.x, launch) and only_user(call.x) is node):
        return
    before = Launch(*args_of(call.x))
    if not isinstance(before.spec, RowSpec):
        return
    first, then = before.spec.transform, call.spec.transform if isinstance(call.spec, RowSpec) else call.spec.prologue
    if max(_stages(first)) >= min(_stages(then), default=4):
        return
    both = replace(first, hadamard=first.hadamard or then.hadamard, permute=first.permute or then.permute)
    both = replace(both, rounding=first.rounding or then.rounding)
    spec = replace(call.spec, transform=both) if isinstance(call.spec, RowSpec) else replace(call.spec, prologue=both)
    order = before.order or call.order
    _relaunch(node, call._replace(spec=spec, x=before.x, gain=before.gain, shift=before.shift, order=order), node)


def _join_patches(node: Node) -> None:
    call = Launch(*args_of(node))
    if isinstance(call.spec, LinearSpec) and not call.chosen and is_call(call.x, qc.patches.default):
        x, *fields = args_of(call.x)
        _relaunch(node, call._replace(spec=replace(call.spec, patches=Patches.of(*fields)), x=x), node)


def _join_activation(node: Node) -> None:
    call, user = Launch(*args_of(node)), only_user(node)
    if isinstance(call.spec, LinearSpec) and not call.spec.activation and is_call(user, qc.activation.default):
        spec = replace(call.spec, activation=Activation(user.args[1]), residual_first=call.spec.residual)
        _relaunch(user, call._replace(spec=spec), node)


def _join_residual(node: Node) -> None:
    call, user = Launch(*args_of(node)), only_user(node)
    if not isinstance(call.spec, LinearSpec) or call.chosen or not is_call(user, aten.add.Tensor):
        return
    for y, other in either_order(user, [aten.add.Tensor]):
        is_residual = y is node and other is not node and is_tensor(other) and not is_constant(other)
        if is_residual and type_of(node) == type_of(user) == type_of(other):
            _relaunch(user, call._replace(spec=replace(call.spec, residual=True), residual=other), node)
