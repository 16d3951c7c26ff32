"""Find the runs of row-wise ops in a step, and put one generated kernel in the place of each.

Ops join the current run, in the graph's order, until another node needs one of their results. A view costs nothing
either way: a kernel reads through it, and a view of a kernel's result stays in the graph.
"""

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from qcompile.codegen.spec import Norm, RowTransform
from qcompile.codegen.triton.platform import INTERPRETER, Platform
from qcompile.codegen.triton.rowwise import Op, Ref, RowwiseSpec, can_generate, rowwise_kernel
from qcompile.errors import KernelBuildError
from qcompile.ir.nodes import args_of, arguments_of, remove_dead
from qcompile.ir.ops import RESHAPES, aten, qc
from qcompile.ir.program import Size, is_tensor, shape_of, type_of
from qcompile.runtime.gpu import rowwise
from qcompile.runtime.gpu.attention_nodes import row_call
from qcompile.runtime.gpu.launch import precompile

_VIEWS = (*RESHAPES, aten.expand.default, aten.permute.default, aten.slice.Tensor, aten.select.int)


class Vector(NamedTuple):
    """The gain or the shift of a norm's kernel call."""

    norm: Node
    name: str


class Run(NamedTuple):
    """Nodes that one kernel computes."""

    spec: RowwiseSpec
    nodes: list[Node]  # in the graph's order, with the views of their results
    inputs: list[Node | Vector]
    outputs: list[Node]


def runs(graph: fx.Graph) -> Iterator[Run]:
    """Find the runs that would take several launches in torch. The first input's axes are batch and length."""
    batch, length = shape_of(graph.find_nodes(op="placeholder")[0])
    layouts = {(batch, length), (batch * length,), (batch,), (length,)}  # type: ignore[operator]
    views, pending = set[Node](), dict[Node, None]()
    for node in list(graph.nodes):
        joins, is_needed = _joins(node, layouts), any(x in pending for x in node.all_input_nodes)
        if joins and node.target in _VIEWS:
            views.add(node)
            joins = is_needed
        if pending and (_count(node) != _count(next(iter(pending))) if joins else is_needed):
            yield from _run_of(list(pending), views)
            pending = {}
        if joins:
            pending[node] = None


def _tokens(node: Node) -> tuple[Size, ...]:
    """The dynamic sizes of a node's result, or of its first result."""
    shape = shape_of(node if is_tensor(node) else next(iter(node.users)))
    return tuple(size for size in shape if not isinstance(size, int))


def _count(node: Node) -> Size:
    return math.prod(_tokens(node))


def _token_shape(node: Node) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else 1 for size in shape_of(node))


def _joins(node: Node, layouts: set[Any]) -> bool:
    """Whether each token's result follows from that token's operands and from constants, by a rule of the generator."""
    if not is_tensor(node):  # an op with several results
        results = list(node.users)
        return bool(results) and all(
            x.target is operator.getitem and is_tensor(x) and _joins(x, layouts) for x in results
        )
    source = args_of(node)[0] if node.target is operator.getitem else node
    named, tokens = _arguments(source), _tokens(node)
    if not named or tokens not in layouts:
        return False
    if node.target in RESHAPES:
        x = named["self"]
        return is_tensor(x) and _tokens(x) in layouts and _around_tokens(x) == _around_tokens(node)
    operands: list[Node] = []
    fx.map_arg([x for name, x in named.items() if name != "size"], operands.append)
    if not operands or not all(is_tensor(x) and _tokens(x) in ((), tokens) for x in operands):
        return False
    axis = named.get("dim", -1 if "x" in named else None)
    if isinstance(axis, int) and node.target is not aten.stack.default:
        shape = shape_of(operands[0])
        if not shape or not isinstance(shape[axis], int):
            return False
    return node.target in _VIEWS or can_generate(_translated([node], [node], set())[0])


def _around_tokens(node: Node) -> tuple[int, int, int]:
    """The elements that the static axes make before the dynamic ones, after them, and in all."""
    shape, axes = _token_shape(node), _token_axes(shape_of(node))
    return math.prod(shape[: axes[0]]), math.prod(shape[axes[-1] :]), math.prod(shape)


def _token_axes(shape: tuple[Size, ...]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if not isinstance(size, int)]


def _arguments(node: Node) -> dict[str, Any]:
    """An op's arguments by name. The kernel call of a norm gives those of `qcompile::norm`."""
    x, row = row_call(node)
    if not row.norm or row != RowTransform(row.norm, row.eps, row.gain, row.shift):
        return arguments_of(node)
    vectors = {name: Vector(node, name) if getattr(row, name) else None for name in ("gain", "shift")}
    return {"x": x, **vectors, "eps": row.eps, "centre": row.norm is Norm.LAYER}


def _run_of(nodes: list[Node], views: set[Node]) -> Iterator[Run]:
    computed = [x for x in nodes if x not in views and is_tensor(x)]

    def is_used_outside(x: Node) -> bool:
        return any(y not in nodes or (y in views and is_used_outside(y)) for y in x.users)

    if not (outputs := list(filter(is_used_outside, computed))):
        return
    spec, inputs = _translated(computed, outputs, views)
    is_copied = spec.ops[-1].target is qc.norm.default and spec.ops[0].size > spec.ops[-1].size  # a norm of a slice
    if len(computed) > 1 or computed[0].target is qc.rope.default or is_copied:
        yield Run(spec, nodes, inputs, outputs)


def _translated(computed: list[Node], outputs: list[Node], views: set[Node]) -> tuple[RowwiseSpec, list[Node | Vector]]:
    """The spec that computes `outputs`, and its inputs."""
    ops: dict[Node | Vector, Op] = {}
    refs: dict[Node | Vector, Ref] = {}

    def argument(x: Any) -> Any:
        if not isinstance(x, Node | Vector):
            return tuple(map(argument, x)) if isinstance(x, list | tuple) else x
        if x not in refs:
            ops[x] = translate(x)
            refs[x] = Ref(len(refs))
        return refs[x]

    def translate(x: Node | Vector) -> Op:
        if isinstance(x, Vector):
            return Op(_token_shape(x.norm)[-1:], torch.float32, is_shared=True)
        shape, dtype = _token_shape(x), type_of(x).dtype
        if x in views:
            view = _viewed(x)
            layout = ("size", shape), ("stride", view.stride()), ("storage_offset", view.storage_offset())
            return Op(shape, dtype, aten.as_strided.default, (("self", argument(x.args[0])), *layout))
        if x not in computed:
            return Op(shape, dtype, is_shared=not _tokens(x))
        source, result = args_of(x) if x.target is operator.getitem else (x, None)
        named = {name: argument(y) for name, y in _arguments(source).items() if name != "device"}
        return Op(shape, dtype, qc.norm.default if "centre" in named else source.target, tuple(named.items()), result)

    results = argument(outputs)
    return RowwiseSpec(tuple(ops.values()), results), [x for x, op in ops.items() if op.target is None]


def _viewed(view: Node) -> Tensor:
    """Take a view of one token's contiguous elements."""
    source, *rest = args_of(view)
    x = torch.empty(_token_shape(source), device="meta")
    if view.target in RESHAPES:
        return x.view(_token_shape(view))
    return x.expand(_token_shape(view)) if view.target is aten.expand.default else view.target(x, *rest)  # type: ignore[operator]


def with_rowwise_kernels(module: fx.GraphModule, platform: Platform, device: torch.device) -> list[KernelBuildError]:
    """Replace a step's runs by their kernels. A run whose kernel fails stays as it is, and its error is returned."""
    graph, found, errors = module.graph, list(runs(module.graph)), dict[RowwiseSpec, KernelBuildError]()
    specs = [] if platform == INTERPRETER else list(dict.fromkeys(run.spec for run in found))
    precompile([rowwise_kernel(spec, platform).source for spec in specs], device)
    for spec in specs:
        try:
            rowwise.check(spec, platform, device)
        except KernelBuildError as error:
            errors[spec] = error
    for number, run in reversed(list(enumerate(found))):  # from the last, so that each run's inputs are still there
        if run.spec not in errors:
            module.add_module(name := f"rowwise_{number}", _RowwiseCall(run, platform))
            _replace(run, name)
    remove_dead(graph)
    return list(errors.values())


def _replace(run: Run, name: str) -> None:
    graph, after = run.nodes[-1].graph, run.nodes[-1].next
    with graph.inserting_before(after):
        inputs = [graph.get_attr(f"{x.norm.target}.{x.name}") if isinstance(x, Vector) else x for x in run.inputs]
        call = graph.call_module(name, (graph.find_nodes(op="placeholder")[0], *inputs))
        for number, node in enumerate(run.outputs):
            node.replace_all_uses_with(graph.call_function(operator.getitem, (call, number)), propagate_meta=True)
    for node in reversed(run.nodes):
        if node.users:  # a view of a result
            after.prepend(node)
            after = node
        else:
            graph.erase_node(node)


class _RowwiseCall(nn.Module):
    """Takes the step's token ids, for their shape, and then a run's inputs. Gives its outputs."""

    def __init__(self, run: Run, platform: Platform) -> None:
        super().__init__()
        self._spec, self._platform = run.spec, platform
        batch, length = shape_of(run.nodes[0].graph.find_nodes(op="placeholder")[0])
        sizes = [batch, length, batch * length]  # type: ignore[operator]
        self._input_axes = [[] if isinstance(x, Vector) else _token_axes(shape_of(x)) for x in run.inputs]
        self._outputs = [  # each one's token axes, their sizes by number, and its other sizes
            (
                _token_axes(shape_of(x)),
                list(map(sizes.index, _tokens(x))),
                [n for n in shape_of(x) if isinstance(n, int)],
            )
            for x in run.outputs
        ]

    def forward(self, ids: Tensor, *inputs: Tensor) -> list[Tensor]:
        sizes = *ids.shape, ids.numel()
        tokens = math.prod(sizes[number] for number in self._outputs[0][1])
        rows = [x.movedim(axes, list(range(len(axes)))) for x, axes in zip(inputs, self._input_axes, strict=True)]
        results = rowwise.run(self._spec, self._platform, tokens, rows)
        return [
            y.view(*(sizes[number] for number in numbers), *rest).movedim(list(range(len(axes))), axes)
            for y, (axes, numbers, rest) in zip(results, self._outputs, strict=True)
        ]
