"""Find what the attention kernels take over in a bound graph: attention, and what prepares its queries and keys."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import fx
from torch.fx import Node

from qcompile.codegen.spec import AttentionSpec, Norm, RowSpec, RowTransform
from qcompile.codegen.triton.attention import HeadTransform, PagedSpec
from qcompile.ir.nodes import args_of, is_call
from qcompile.ir.ops import aten, qc
from qcompile.ir.program import shape_of, type_of
from qcompile.passes.lower import launch
from qcompile.runtime.gpu.angles import unviewed
from qcompile.runtime.step_graph import causal_attention

_HEADS_FIRST = [0, 2, 1, 3]


class Heads(NamedTuple):
    """Queries or keys before their `HeadTransform`."""

    x: Node
    transform: HeadTransform = HeadTransform()
    angles: tuple[Node, ...] = ()
    norm: Node | None = None  # the kernel call that holds the gain
    is_transposed: bool = False  # `x` is [B, L, H, D]
    has_transposed_angles: bool = False  # they are [B, L, 1, D]

    @property
    def work(self) -> object:
        """What must be equal for queries and keys to share a transform. Each may have its own view of the angles."""
        return self.transform, self.has_transposed_angles, [(unviewed(x), shape_of(x)) for x in self.angles]


class Match(NamedTuple):
    """An attention node, with the nodes before it that its kernels take over."""

    spec: PagedSpec
    q: Heads
    k: Heads
    v: Node
    terms: Sequence[Node | None]  # the sinks, slopes and biases

    def inputs(self, graph: fx.Graph) -> list[Node | None]:
        """Give the nodes of `Inputs`. New ones go at the graph's point of insertion."""

        def heads_first(x: Node, is_transposed: bool) -> Node:
            return graph.call_function(aten.permute.default, (x, _HEADS_FIRST)) if is_transposed else x

        both = [self.q, self.k] if self.spec.appends else [self.q]
        heads = [heads_first(x.x, x.is_transposed) for x in both]
        angles = [heads_first(x, self.q.has_transposed_angles) for x in self.q.angles]
        gains = [x.norm and graph.get_attr(f"{x.norm.target}.gain") for x in both]
        operands = [*heads, self.v, *gains] if self.spec.appends else [*heads, None, None, *gains, None]
        return [*operands, *(angles or (None, None)), *self.terms]


def match(layer: AttentionSpec, q: Node, k: Node, v: Node, terms: Sequence[Node | None], appends: bool = True) -> Match:
    """Take over as much as is done alike to the queries and to the keys, if the layer `appends` those to a cache."""
    pairs = zip(_undone(q), _undone(k if appends else q), strict=False)
    *_, (queries, keys) = ((a, b) for a, b in pairs if a.work == b.work)
    dtypes = {type_of(x).dtype for x in terms if x}
    term_dtype = dtypes.pop() if dtypes == {type_of(q).dtype} else torch.float32
    return Match(PagedSpec(layer, type_of(q).dtype, queries.transform, term_dtype, appends), queries, keys, v, terms)


def _undone(x: Node) -> Iterator[Heads]:
    """Yield `x`, and then what it was before each step of a `HeadTransform`, from the last step to the first."""
    yield (heads := Heads(x))
    source, row = row_call(x)
    if row.hadamard and row == RowTransform(hadamard=row.hadamard):
        yield (heads := Heads(source, HeadTransform(hadamard=row.hadamard)))
    heads = _untransposed(heads)
    if rope := _rope(heads.x, -2 if heads.is_transposed else -3):
        source, cos, sin = rope
        transform = replace(heads.transform, rope=int(shape_of(cos)[-1]), angle_dtype=type_of(cos).dtype)
        yield (heads := Heads(source, transform, (cos, sin), None, heads.is_transposed, heads.is_transposed))
    heads = _untransposed(heads)
    source, row = row_call(heads.x)
    if row == RowTransform(Norm.RMS, row.eps, gain=True):
        yield heads._replace(x=source, transform=replace(heads.transform, norm_eps=row.eps), norm=heads.x)


def _untransposed(heads: Heads) -> Heads:
    if is_call(heads.x, aten.permute.default) and list(args_of(heads.x)[1]) == _HEADS_FIRST:
        return heads._replace(x=args_of(heads.x)[0], is_transposed=not heads.is_transposed)
    return heads


def row_call(node: Node) -> tuple[Node, RowTransform]:
    """The input and the transform of a row kernel, bound or only lowered. Any other node gives itself and none."""
    spec, *args = node.args if node.target is launch else (node.meta.get("spec"), *node.args)
    return (args[0], spec.transform) if isinstance(spec, RowSpec) else (node, RowTransform())  # type: ignore[return-value]


def _rope(node: Node, head_axis: int) -> tuple[Node, Node, Node] | None:
    """The input, `cos` and `sin` of a rope that is alike in all heads. It may turn only the first channels."""
    turned, rest = node, None
    if is_call(node, aten.cat.default) and len(args_of(node)[0]) == 2 and args_of(node)[1] in (-1, 3):
        turned, rest = args_of(node)[0]
    turned = args_of(turned)[0] if is_call(turned, aten._to_copy.default) else turned  # after wider angles
    if not is_call(turned, qc.rope.default):
        return None
    x, cos, sin = args_of(turned)
    shape, width = (1, 1, *shape_of(cos)), shape_of(x)[-1]
    if type_of(cos) != type_of(sin) or shape[-1:] != (width,) or shape[head_axis:][:1] != (1,):
        return None
    if head_axis == -2 and len(shape_of(cos)) != 4:
        return None
    if rest is not None:
        if not is_call(rest, aten.slice.Tensor) or not is_call(x, aten.slice.Tensor):
            return None
        whole = args_of(rest)[0]
        if (args_of(x), args_of(rest)) != ((whole, 3, 0, width, 1), (whole, 3, width, shape_of(whole)[-1], 1)):
            return None
        x = whole
    return (x, cos, sin) if type_of(x) == type_of(node) and type_of(cos).dtype.is_floating_point else None


def matches(graph: fx.Graph) -> dict[Node, Match]:
    """Find each attention of a forward graph that the kernels compute."""
    nodes = graph.find_nodes(op="call_function", target=qc.attention.default)
    return {node: match(*found, args_of(node)[-3:]) for node in nodes if (found := causal_attention(node))}
