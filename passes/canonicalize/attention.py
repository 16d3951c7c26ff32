"""Attention, fused or written out, becomes one op that states its scale, mask, soft cap, sinks and position terms."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from qcompile.ir.nodes import args_of, either_order, insert, insert_constant, is_call
from qcompile.ir.ops import RESHAPES, aten, qc
from qcompile.ir.program import Constant, Program, TensorType, constant_of, is_constant, is_tensor, shape_of, type_of
from qcompile.passes.canonicalize import indexers
from qcompile.passes.canonicalize.linears import MATMULS
from qcompile.passes.canonicalize.masks import HIDDEN, Mask, MaskKind, Pattern, classify
from qcompile.passes.canonicalize.position_terms import biases_of, slopes_of
from qcompile.passes.canonicalize.rewriting import ADD, DIV, MUL, is_number
from qcompile.passes.canonicalize.views import transposed

_SOFTMAX = (aten.softmax.int, aten._softmax.default, aten._safe_softmax.default)
_ANDS = (aten.__and__.Tensor, aten.bitwise_and.Tensor)
_PRODUCTS = (*MATMULS, aten.baddbmm.default)


@dataclass
class _Match:
    q: Node
    k: Node
    v: Node
    scale: float
    masks: tuple[Mask, ...]
    causal: bool = False
    softcap: float = 0.0
    sinks: Node | None = None


@dataclass
class Matcher:
    """The rule for attention. It caches what it finds of each mask, since layers share their masks."""

    program: Program
    patterns: dict[tuple[Mask, ...], Pattern | None] = field(default_factory=dict)
    slopes: dict[Node, Tensor | None] = field(default_factory=dict)
    biases: dict[Node, Node | None] = field(default_factory=dict)

    def __call__(self, node: Node) -> Node | None:
        found = _fused(node) or _written_out(node)
        if found is None or not _has_heads(found):
            return None
        pattern, terms = self._pattern(found, found.masks), tuple[Node | None, ...]((None, None))
        if not pattern:
            pattern, terms = self._with_position_term(found, node) or (None, terms)
        mask = None
        if not pattern:
            pattern, mask = self._with_indexer(found, node) or (None, _explicit(node, found.masks))
        pattern = pattern or Pattern()
        flags = float(found.scale), found.causal or pattern.causal, pattern.window, float(found.softcap)
        more = (pattern.chunk, found.sinks, *terms)
        kind = replace(type_of(node), shape=(*shape_of(found.q)[:3], shape_of(found.v)[3]))
        operands = found.q, found.k, found.v, pattern.padding, mask
        result = insert(node, qc.attention.default, *operands, *flags, *(more if any(more) else ()), type=kind)
        return (
            result if kind == type_of(node) else insert(node, aten.flatten.using_ints, result, 0, 1, type=type_of(node))
        )

    def _pattern(self, found: _Match, masks: tuple[Mask, ...]) -> Pattern | None:
        if masks and masks not in self.patterns:
            self.patterns[masks] = classify(self.program, masks, shape_of(found.q)[2], shape_of(found.k)[2])
        return self.patterns.get(masks)

    def _with_position_term(self, found: _Match, node: Node) -> tuple[Pattern, tuple[Node | None, ...]] | None:
        """Read the masks as a causal pattern and one term for the positions. Gives the `slopes` and the `biases`."""
        parts, (_, heads, length, _) = [part for mask in found.masks for part in _parts(mask)], shape_of(found.q)
        for term in (part for part in parts if part.kind is MaskKind.ADD):
            pattern = self._pattern(found, tuple(part for part in parts if part is not term))
            if not (pattern and pattern.causal):
                continue
            if term.node not in self.slopes:
                self.slopes[term.node] = slopes_of(self.program, term.node, pattern.padding, heads, length)
                self.biases[term.node] = biases_of(self.program, term.node, heads, length, node)
            if (slopes := self.slopes[term.node]) is not None and not found.sinks:  # a sink would see their offset
                return pattern, (insert_constant(node, "slopes", Constant.of(slopes * term.factor)), None)
            if self.biases[term.node] and term.factor == 1 and not found.sinks:
                return pattern, (None, self.biases[term.node])
        return None

    def _with_indexer(self, found: _Match, node: Node) -> tuple[Pattern, Node] | None:
        """Read the masks as a causal pattern, and an indexer's choice among the keys that this pattern shows."""
        parts, (batch, _, length, _) = [part for mask in found.masks for part in _parts(mask)], shape_of(found.q)
        for part in parts if self.program.signature.language_model else ():
            if not (ranked := indexers.ranking(part, batch, length)):
                continue
            pattern = self._pattern(found, tuple(other for other in parts if other is not part))
            if not pattern or pattern != Pattern(causal=True, padding=pattern.padding):
                continue
            sums = ((x, Mask(term, MaskKind.ADD)) for x, term in either_order(ranked[0], ADD) if is_tensor(term))
            for scores, mask in filter(None, [_hidden(ranked[0]), *sums]):
                chosen = is_tensor(scores) and indexers.top_keys(node, scores, pattern.padding, ranked[1])
                if chosen and self._pattern(found, (indexers.for_all_heads(node, mask),)) == pattern:
                    return pattern, chosen
        return None


def _parts(mask: Mask) -> Iterator[Mask]:
    """Split a mask that is a sum, a term with some keys hidden, or the keys that two boolean masks both show."""
    node = _uncast(mask.node) if mask.kind is MaskKind.ADD else None
    if mask.kind is MaskKind.SHOW and is_call(mask.node, *_ANDS):
        yield from (part for term in args_of(mask.node) for part in _parts(replace(mask, node=term)))
    elif node and (hidden := _hidden(node)) and is_tensor(hidden[0]):
        yield from (*_parts(replace(mask, node=hidden[0])), hidden[1])
    elif node and (terms := next(either_order(node, ADD), None)) and all(map(is_tensor, terms)):
        yield from (part for term in terms for part in _parts(replace(mask, node=term)))
    elif node and (scaled := _scaled(node, _uncast))[1] != 1 and scaled[1] > 0:
        yield from _parts(replace(mask, node=scaled[0], factor=mask.factor * scaled[1]))
    else:
        yield mask


def _has_heads(found: _Match) -> bool:
    q, k, v = map(shape_of, (found.q, found.k, found.v))
    if not (len(q) == len(k) == len(v) == 4 and all(isinstance(size, int) for size in (q[1], k[1], q[3], v[3]))):
        return False
    same_dtype = type_of(found.q).dtype == type_of(found.k).dtype == type_of(found.v).dtype
    return same_dtype and q[0] == k[0] and k[:3] == v[:3] and q[1] % k[1] == 0


def _fused(node: Node) -> _Match | None:
    if node.target is not aten.scaled_dot_product_attention.default:
        return None
    q, k, v, mask, dropout, causal, scale, _ = args_of(node)
    # This op aligns a causal mask to the first key, and ours to the last.
    if dropout or (causal and shape_of(q)[-2] != shape_of(k)[-2]) or not isinstance(shape_of(q)[-1], int):
        return None
    masks = () if mask is None else (Mask(mask, MaskKind.SHOW if type_of(mask).dtype == torch.bool else MaskKind.ADD),)
    return _Match(q, k, v, shape_of(q)[-1] ** -0.5 if scale is None else scale, masks, causal)


def _written_out(node: Node) -> _Match | None:
    """Match `softmax(mask(b * tanh(a * q @ k'))) @ v`. The masks, the `tanh` and the factors may be missing.

    Any of the steps may have the batch and the heads on one axis.
    """
    mixed, gated_scores, gate_sinks = _sink_gate(node) or (node, None, None)
    if mixed.target not in MATMULS or (mixed is node and any(map(_sink_gate, node.users))):
        return None
    weights, v = args_of(mixed)
    softmax, scores, sinks = _softmax(_bare(weights))
    if scores is None or (gate_sinks and (sinks or gated_scores is not scores)):
        return None
    sinks = sinks or gate_sinks
    masks, outer, masked = list[Mask](), 1.0, list[Node]()
    while True:
        scores, factor = _scaled(scores)
        outer *= factor
        if not (peeled := _masked(scores)):
            break
        masked.append(scores := peeled[0])
        masks.append(replace(peeled[1], factor=outer))
    inner, softcap = 1.0, 0.0
    if is_call(scores, aten.tanh.default):
        (scores, inner), softcap = _scaled(args_of(scores)[0]), outer
    if not is_call(scores, *_PRODUCTS):
        return None
    q, keys = args_of(scores)[:2]
    if scores.target is aten.baddbmm.default:
        term, q, keys, beta, inner = args_of(scores)
        masks += [Mask(term, MaskKind.ADD, factor=outer * beta)] * bool(beta and term.target is not aten.zeros.default)
    if outer * inner <= 0 or any(mask.factor <= 0 for mask in masks) or (softcap and scores.target not in MATMULS):
        return None

    shapes = [shape_of(x) for x in (scores, softmax, _bare(v), _bare(q))]
    batch, heads = next((shape[:2] for shape in shapes if len(shape) == 4), (0, 0))
    if not isinstance(heads, int) or not heads or softcap < 0 or shape_of(scores)[-2:] != shape_of(weights)[-2:]:
        return None
    steps = q, scores, *masked, softmax, weights, node
    if any(shape_of(x)[:-2] not in ((batch, heads), (batch * heads,)) for x in steps):
        return None
    if any(len(shape_of(x)) not in (3, 4) for x in (keys, v)):
        return None

    def by_head(x: Node) -> Node:
        if len(shape_of(x)) != 3 or shape_of(x)[0] != batch * heads:
            return x
        kind = replace(type_of(x), shape=(batch, heads, *shape_of(x)[1:]))
        known = (y for y in x.users if y.target is aten.unflatten.int and type_of(y) == kind and y < node)
        return next(known, None) or insert(node, aten.unflatten.int, x, 0, [-1, heads], type=kind)

    masks = [replace(mask, node=by_head(mask.node)) for mask in masks]
    if sinks and not (sinks := _for_each_head(node, sinks, heads, -2 if gate_sinks else -3)):
        return None
    is_turned = is_call(keys, aten.permute.default) and list(args_of(keys)[1]) == [0, 2, 1]
    q, k, v = map(by_head, (q, args_of(keys)[0] if is_turned else transposed(node, keys), v))
    return _Match(q, k, v, outer * inner, tuple(masks), softcap=softcap, sinks=sinks)


def _softmax(weights: Node) -> tuple[Node, Node | None, Node | None]:
    """Match a softmax over the keys, and perhaps over a sink after them. Gives that node, its scores and the sinks."""
    has_sinks = is_call(weights, aten.slice.Tensor) and args_of(weights)[1:] in ((3, 0, -1, 1), (-1, 0, -1, 1))
    softmax = _bare(args_of(weights)[0]) if has_sinks else weights
    if not is_call(softmax, *_SOFTMAX) or softmax.args[1] not in (-1, len(shape_of(softmax)) - 1):
        return softmax, None, None
    scores = _uncast(args_of(softmax)[0])
    if is_call(scores, aten.sub.Tensor) and _is_row_maximum(scores.args[1]):
        scores = args_of(scores)[0]
    if not has_sinks:
        return softmax, scores, None
    parts, axis = args_of(scores) if is_call(scores, aten.cat.default) else ((), None)
    is_joined = len(parts) == 2 and axis in (-1, 3) and shape_of(parts[1])[3:] == (1,)
    return (softmax, *parts) if is_joined else (softmax, None, None)  # type: ignore[return-value]


def _sink_gate(node: Node) -> tuple[Node, Node, Node] | None:
    """Match `y * sigmoid(logsumexp(scores) - sinks)`, the share of the keys beside a sink. Gives those three nodes."""
    for mixed, gate in either_order(node, MUL):
        if not is_call(gate := _uncast(gate), aten.unsqueeze.default) or args_of(gate)[1] not in (-1, 3):
            continue
        if is_call(share := _uncast(args_of(gate)[0]), aten.sigmoid.default):
            gap = _uncast(args_of(share)[0])
            total, sinks, factor = args_of(gap) if is_call(gap, aten.sub.Tensor) else (None, None, None)
            if factor == 1 and is_call(total, aten.logsumexp.default) and total.args[1] in ([-1], [3]):
                return mixed, _uncast(args_of(total)[0]), sinks
    return None


def _is_row_maximum(node: Any) -> bool:
    found = node.args[0] if is_call(node, operator.getitem) else node
    return is_call(found, aten.max.dim, aten.amax.default) and shape_of(node)[-1:] == (1,)


def _for_each_head(before: Node, sinks: Node, heads: int, axis: int) -> Node | None:
    """The constant `[H]` that `sinks` repeats along the scores' other axes."""
    while is_call(sinks, aten.expand.default, aten._to_copy.default):
        sinks = args_of(sinks)[0]
    if not is_constant(sinks) or shape_of(sinks)[axis:][:1] != (heads,) or constant_of(sinks).numel != heads:
        return None
    return insert(before, aten.reshape.default, sinks, [heads], type=replace(type_of(sinks), shape=(heads,)))


def _uncast(node: Node) -> Node:
    while is_call(node, aten._to_copy.default) and type_of(args_of(node)[0]).dtype.is_floating_point:
        node = args_of(node)[0]
    return node


def _bare(node: Node) -> Node:
    """Strip casts, and reshapes that only join or part the batch and the heads."""
    node = _uncast(node)
    if not is_call(node, *RESHAPES):
        return node
    own, source = shape_of(node), shape_of(args_of(node)[0])
    return _bare(args_of(node)[0]) if {len(own), len(source)} == {3, 4} and own[-2:] == source[-2:] else node


def _scaled(node: Node, strip: Callable[[Node], Node] = _bare) -> tuple[Node, float]:
    """Take scalar factors, and whatever `strip` takes, off `node`. Returns what is left, and their product."""
    factor = 1.0
    while is_call(node := strip(node), *MUL, *DIV) and is_number(value := args_of(node)[1]) and value:
        factor *= value if node.target in MUL else 1 / value
        node = args_of(node)[0]
    return node, factor


def _is_scores(node: Any) -> bool:
    while is_tensor(node) and (peeled := _masked(node := _scaled(node)[0])):
        node = peeled[0]
    return is_call(node, *_PRODUCTS, aten.tanh.default)


def _masked(node: Node) -> tuple[Node, Mask] | None:
    if is_call(node, aten.max.other, aten.maximum.default) and _hides(node.args[1]):
        return _masked(_bare(args_of(node)[0]))  # this only keeps a masked score finite
    for scores, mask in either_order(node, ADD):
        for unmasked, shown in either_order(scores, MUL):
            if _is_scores(unmasked) and _hides_the_rest(mask, shown):
                return unmasked, Mask(mask, MaskKind.ADD)
        if is_tensor(mask) and _is_scores(scores):
            return scores, Mask(mask, MaskKind.ADD)
    return _hidden(node)


def _hides_the_rest(term: Any, shown: Any) -> bool:
    """Whether `term` is `-1e4 * (1 - shown)` or lower, for a part `shown` of a stored table of ones and zeros."""
    rest, factor = _scaled(term) if is_tensor(term) else (None, 0)
    if factor > HIDDEN or not is_call(rest, aten.rsub.Scalar) or args_of(rest) != (shown, 1, 1):
        return False
    while is_call(shown, aten.slice.Tensor):
        shown = args_of(shown)[0]
    return is_constant(shown) and torch.equal(table := constant_of(shown).float(), table.bool().float())


def _hidden(node: Node) -> tuple[Node, Mask] | None:
    """Match a choice between a value and a number so low that it hides a key."""
    if node.target in (aten.masked_fill.Scalar, aten.masked_fill.Tensor):
        (scores, condition, fill), kind = args_of(node), MaskKind.HIDE
    elif node.target in (aten.where.self, aten.where.ScalarOther):
        (condition, scores, fill), kind = args_of(node), MaskKind.SHOW
    else:
        return None
    return (scores, Mask(condition, kind, low)) if (low := _hides(fill)) else None


def _hides(fill: Any) -> float | None:
    """The value of `fill`, if it is one number that is low enough to hide a key."""
    if is_constant(fill) and constant_of(fill).numel == 1:
        fill = constant_of(fill).load().item()
    return fill if is_number(fill) and fill <= HIDDEN else None


def grouped_heads(node: Node) -> Node | None:
    """Drop an explicit repeat of key and value heads, since the attention op groups heads by itself."""
    if node.target is not qc.attention.default:
        return None
    q, k, v, *rest = args_of(node)
    keys, values = _unrepeated(k), _unrepeated(v)
    if keys is k or shape_of(keys)[1] != shape_of(values)[1]:
        return None
    return insert(node, qc.attention.default, q, keys, values, *rest, type=type_of(node))


def _unrepeated(x: Node) -> Node:
    """The key or value heads of which `x` repeats each one in turn."""
    batch, _, length, width = shape_of(x)
    source = x
    if is_call(x, aten.repeat_interleave.self_int) and args_of(x)[2] in (1, -3):
        return args_of(x)[0]
    if is_call(x, *RESHAPES) and is_call(spread := x.args[0], aten.expand.default) and len(shape_of(spread)) == 5:
        single = args_of(spread)[0]
        if is_call(single, *RESHAPES) and shape_of(single) == (batch, shape_of(spread)[1], 1, length, width):
            source = args_of(single)[0]
            return source if shape_of(source) == (batch, shape_of(spread)[1], length, width) else x
    if is_call(x, aten.expand.default):
        source = args_of(x)[0]
    return source if shape_of(source) == (batch, 1, length, width) else x


def _explicit(before: Node, masks: tuple[Mask, ...]) -> Node | None:
    """Combine masks that follow no known pattern into one operand."""
    if len(masks) == 1 and masks[0].kind is MaskKind.SHOW and masks[0].fill == -torch.inf:
        return masks[0].node
    total = None
    for mask in masks:
        term = mask.node
        if mask.kind is not MaskKind.ADD:
            values = (0.0, mask.fill) if mask.kind is MaskKind.SHOW else (mask.fill, 0.0)
            term = insert(before, aten.where.Scalar, term, *values, type=TensorType(shape_of(term), torch.float32))
        if mask.factor != 1:
            term = insert(before, aten.mul.Tensor, term, mask.factor, type=type_of(term))
        if total is not None:
            rank = max(len(shape_of(term)), len(shape_of(total)))
            shapes = ((1,) * (rank - len(shape_of(x))) + shape_of(x) for x in (term, total))
            shape = tuple(b if a == 1 else a for a, b in zip(*shapes, strict=True))
            dtype = torch.promote_types(type_of(term).dtype, type_of(total).dtype)
            term = insert(before, aten.add.Tensor, total, term, type=TensorType(shape, dtype))
        total = term
    return total
