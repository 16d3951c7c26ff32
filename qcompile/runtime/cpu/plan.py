"""Turn a step's graph into instructions for native/step.h."""

import ctypes
import functools
import operator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, fx
from torch.fx import Node

from qcompile.codegen.cpu.layout import FLOAT_TYPES
from qcompile.codegen.spec import EmbeddingSpec, LinearSpec, RowSpec
from qcompile.ir.interpreter import CPU
from qcompile.ir.nodes import args_of, describe
from qcompile.ir.ops import RESHAPES, Activation, aten, qc
from qcompile.ir.program import is_tensor, shape_of, type_of
from qcompile.runtime.cpu.assembler import NO_OPERAND, Assembler, Rows, Storage, Table
from qcompile.runtime.cpu.instructions import Buffer, Code, Heads, Index, Instruction, NativePlan, Operand
from qcompile.runtime.cpu.kernel import CppKernel
from qcompile.runtime.cpu.states import StateLayout
from qcompile.runtime.kernel_call import KernelCall
from qcompile.runtime.session import Step, cached_attention
from qcompile.runtime.tables import evaluate, position_table
from qcompile.runtime.target import KernelBuildError
from qcompile.system.memory import trim_heap

_VIEWS = {
    *RESHAPES,
    *(aten.permute.default, aten.transpose.int, aten.expand.default, aten.slice.Tensor, aten.select.int),
    *(aten.clone.default, aten.alias.default),
}
_REARRANGEMENTS = {*_VIEWS, aten.cat.default, aten.stack.default, aten.flip.default, aten.repeat_interleave.self_int}
_BINARY = {
    **dict.fromkeys((aten.add.Tensor, aten.add.Scalar), Code.ADD),
    **dict.fromkeys((aten.sub.Tensor, aten.sub.Scalar), Code.SUBTRACT),
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar), Code.MULTIPLY),
    **dict.fromkeys((aten.div.Tensor, aten.div.Scalar), Code.DIVIDE),
}
_UNARY = {aten.tanh.default: Code.TANH, aten.sigmoid.default: Code.SIGMOID}
_POINTWISE = {*_BINARY, *_UNARY, qc.activation.default, aten.neg.default, aten.clamp.default, aten.pow.Tensor_Scalar}
_MOST_TERMS = 64  # of a sum, each of which is an instruction


@dataclass(frozen=True, eq=False)
class Plan:
    """A step as native instructions. All the sessions of the step share it."""

    library: ctypes.CDLL
    native: NativePlan  # with no buffers yet
    buffers: list[Storage]
    module: fx.GraphModule
    states: list[Heads | int]  # as in `StateLayout`

    @torch.no_grad()
    def for_positions(self, positions: range) -> NativePlan:
        """Build the plan that native code takes, with tables that have a row for each of `positions`."""
        plan, buffers = NativePlan.from_buffer_copy(self.native), (Buffer * len(self.buffers))()
        plan.buffers, plan.buffer_count = ctypes.addressof(buffers), len(buffers)
        plan.first_position, plan.end_position = positions.start, positions.stop
        plan.tables, plan.held = [], [*self.native.held, buffers]
        for number, storage in enumerate(self.buffers):
            if isinstance(storage, Rows):
                buffers[number] = Buffer(None, storage.width, storage.tall)
            elif isinstance(storage, Tensor):
                plan.held.append(storage)
                buffers[number] = Buffer(storage.data_ptr(), 0)
            else:
                rows = range(2) if storage.index is Index.MASK else positions
                plan.tables.append(table := position_table(self.module, storage.node, rows, CPU).float())
                buffers[number] = Buffer(table.data_ptr(), table.shape[1])
        return plan


@torch.no_grad()
def plan_step(step: Step) -> Plan:
    """Translate a step to instructions. Raises `KernelBuildError` at the first node that has none."""
    plan = _Planner(step).plan()
    trim_heap()
    return plan


class _Planner:
    def __init__(self, step: Step) -> None:
        self._step, self._module, self._code = step, step.module, Assembler()
        self._ids, *others = inputs = step.module.graph.find_nodes(op="placeholder")
        self._sized: dict[Node, Any] = {
            x: torch.zeros(_token_shape(x), dtype=torch.int64, device="cpu") for x in inputs
        }
        self._indices = {x: {index} for x, index in zip(others, Index, strict=True)}  # those that each node depends on
        self._places: dict[Node, Tensor] = {}  # at first only of the nodes that depend on the tokens
        self._varying = {self._ids}  # those nodes
        self._kernels: list[CppKernel] = []
        self._layout = StateLayout(step)

    def plan(self) -> Plan:
        code, output = self._code, self._module.graph.output_node()
        for node in self._module.graph.nodes:
            if node.target is aten.sym_size.int:
                self._sized[node] = _token_shape(args_of(node)[0])[args_of(node)[1]]
                continue
            indices = self._indices.setdefault(node, set())
            indices.update(*(self._indices.get(x, ()) for x in node.all_input_nodes))
            if node is not output and (len(indices) > 1 or not self._varying.isdisjoint(node.all_input_nodes)):
                self._places[node] = self._translate(node)
                self._varying.add(node)
        (result,) = output.all_input_nodes
        logits = code.operand(self._place(result), self._step.vocabulary)
        if code.buffers[logits.buffer] != Rows(self._step.vocabulary, tall=False):
            logits = code.copied(self._place(result), self._step.vocabulary)
        buffer = code.share_buffers(logits.buffer)
        instructions = (Instruction * len(code.instructions))(*code.instructions)
        native = NativePlan(
            instructions=ctypes.addressof(instructions),
            instruction_count=len(instructions),
            tail=code.tail or 0,
            logits=buffer,
            cache_type=list(FLOAT_TYPES).index(self._step.cache_dtype),
            **self._layout.sizes(),
            embedding_rows=min(x.spec.weight.rows for x in self._kernels if isinstance(x.spec, EmbeddingSpec)),
            vocabulary=self._step.vocabulary,
        )
        native.held = [*code.held, instructions]
        return Plan(self._kernels[0].library, native, code.buffers, self._module, self._layout.states)

    def _place(self, node: Node) -> Tensor:
        """Find where a node's value lies. One that does not depend on the tokens becomes a constant, or a table."""
        if node in self._places:
            return self._places[node]
        if node is self._ids or not is_tensor(node) or type_of(node).dtype.is_complex:
            _refuse(node, "is not a real tensor that a table can hold")
        if node.target in _VIEWS:  # each layer has its own views of one table
            place = self._rearrange(node)
        elif shape_of(self._ids)[1] in shape_of(node):
            shape, (index,) = _token_shape(node), self._indices[node] or {Index.MASK}
            table = self._code.operand(self._code.place(Table(node, index), shape), width := int(np.prod(shape)))
            place = self._code.compute(Code.LOOK_UP, [table], shape, width, index=index)
        else:
            value = evaluate(self._module, node, self._sized).detach().float().contiguous()
            place = self._code.place(value, value.shape)
        self._places[node] = place
        return place

    def _translate(self, node: Node) -> Tensor:
        if node.target is aten.topk.default:
            return self._top_k(node)
        if node.target is operator.getitem:
            return self._places[args_of(node)[0]].select(-2, args_of(node)[1])
        if node.target in _VIEWS:  # which may be of experts' numbers
            return self._rearrange(node)
        if not is_tensor(node) or type_of(node).dtype != torch.float32:
            _refuse(node, "does not give a float32 tensor")
        if node.target in (aten.softmax.int, aten.sum.dim_IntList):
            return self._along_an_axis(node)
        if node.op == "call_module":
            return self._kernel_call(node)
        if node.target is cached_attention:
            return self._attention(node)
        if node.target in _REARRANGEMENTS:
            return self._rearrange(node)
        if node.target is aten._to_copy.default:
            return self._place(args_of(node)[0])
        if node.target is qc.rope.default:
            return self._elementwise(Code.ROPE, [self._place(source) for source in args_of(node)])
        return self._pointwise(node)

    def _rearrange(self, node: Node) -> Tensor:
        """Apply an op that only moves values to their places. The last position's slice is left to the tail."""

        def argument(source: Node) -> Any:
            return self._place(source) if is_tensor(source) else evaluate(self._module, source, self._sized)

        args, kwargs = fx.node.map_arg((node.args, node.kwargs), argument)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    def _kernel_call(self, node: Node) -> Tensor:
        call = self._module.get_submodule(str(node.target))
        if not isinstance(call, KernelCall) or not isinstance(call.kernel, CppKernel):
            _refuse(node, "is not a generated C++ kernel")
        spec, shape, operands = call.spec, _token_shape(node), call.operands()
        layer = call.kernel.layer(operands)
        self._kernels.append(call.kernel)
        self._code.held += [x for x in (*operands.weight, *operands[1:]) if x is not None]
        if isinstance(spec, EmbeddingSpec):
            if node.all_input_nodes != [self._ids]:
                _refuse(node, "looks up something other than the tokens")
            return self._code.compute(Code.EMBED, [], shape, shape[-1], layer=layer)
        places = [self._place(source) for source in node.args if isinstance(source, Node)]
        if isinstance(spec, LinearSpec) and spec.experts:
            x, chosen = places
            rows = self._code.operand(x.expand(*shape[:-1], -1), spec.weight.columns)
            choices = self._code.operand(chosen, chosen.numel())
            return self._code.compute(Code.EXPERTS, [rows, choices], shape, shape[-1], layer=layer)
        if not isinstance(spec, RowSpec) and np.prod(shape[:-1]) != 1:
            _refuse(node, "is a linear with several rows for each token")
        inputs = [self._code.operand(place, place.shape[-1]) for place in places]
        code = Code.TRANSFORM if isinstance(spec, RowSpec) else Code.LINEAR
        return self._code.compute(code, inputs, shape, shape[-1], layer=layer)

    def _attention(self, node: Node) -> Tensor:
        q, k, v, layer, *terms = args_of(node)
        spec, code = self._step.layers[layer], self._code
        values = [x and evaluate(self._module, x, self._sized).float().contiguous() for x in terms]
        code.held += [x for x in values if x is not None]
        heads, queries = self._layout.heads(layer, values), code.operand(self._place(q), spec.key_width)
        if self._step.owners[layer] == layer:
            new = [code.operand(self._place(x), shape_of(x)[-1]) for x in (k, v)]
            code.emit(Code.APPEND, new, count=spec.kv_heads, heads=heads)
            self._after_state()
        return code.compute(Code.ATTEND, [queries], (1, spec.heads, 1, spec.value_width), spec.value_width, heads=heads)

    def _after_state(self) -> None:
        """Once every state has taken in the new tokens, only the last of them matters."""
        if self._layout.is_complete:
            self._code.tail = len(self._code.instructions)

    def _top_k(self, node: Node) -> Tensor:
        """The largest values and their indices, as `[..., 2, k]`."""
        source, count, axis, largest, _ = args_of(node)
        x = self._place(source)
        if axis % x.ndim != x.ndim - 1 or not largest or not isinstance(count, int):
            _refuse(node, "has no native instruction for these arguments")
        inputs = [self._code.operand(x, x.shape[-1])]
        return self._code.compute(Code.TOP_K, inputs, (*x.shape[:-1], 2, count), 2 * count, scalar=x.shape[-1])

    def _along_an_axis(self, node: Node) -> Tensor:
        source, axes, *_ = args_of(node)
        x = self._place(source)
        if node.target is aten.softmax.int:
            return self._elementwise(Code.SOFTMAX, [x.movedim(axes, -1)]).movedim(-1, axes)
        if len(axes) != 1 or x.shape[axes[0]] > _MOST_TERMS:
            _refuse(node, "has no native instruction for so long a sum")
        total = functools.reduce(lambda a, b: self._elementwise(Code.ADD, [a, b]), x.split(1, axes[0]))
        return total.reshape(_token_shape(node))

    def _pointwise(self, node: Node) -> Tensor:
        target = node.target
        if target not in _POINTWISE:
            _refuse(node, "has no native instruction")
        first, *rest = args_of(node)
        x = self._place(first) if isinstance(first, Node) else self._code.place(torch.tensor(float(first)), ())
        if target in _UNARY:
            return self._elementwise(_UNARY[target], [x])
        if target is qc.activation.default:
            return self._elementwise(Code.ACTIVATE, [x], activation=1 + list(Activation).index(Activation(rest[0])))
        if target is aten.neg.default:
            return self._binary(Code.MULTIPLY, x, -1)
        if target is aten.clamp.default:
            for code, bound in zip((Code.MAXIMUM, Code.MINIMUM), rest, strict=True):
                x = x if bound is None else self._binary(code, x, bound)
            return x
        if target is aten.pow.Tensor_Scalar and rest == [2]:
            return self._binary(Code.MULTIPLY, x, first)
        if target is aten.pow.Tensor_Scalar or rest[1:] not in ([], [1]):
            _refuse(node, "has no native instruction for these arguments")
        return self._binary(_BINARY[target], x, rest[0])

    def _binary(self, code: Code, x: Tensor, other: Node | float) -> Tensor:
        if not isinstance(other, Node):
            return self._elementwise(code, [x], scalar=other)
        y = self._place(other)
        if y.shape[-1:] != (1,) or np.broadcast_shapes(x.shape, y.shape) != x.shape:
            return self._elementwise(code, [x, y])
        inputs = [self._code.operand(x, x.shape[-1]), NO_OPERAND, self._code.operand(y.expand(*x.shape[:-1], 1), 1)]
        return self._code.compute(code, inputs, x.shape, x.shape[-1])

    def _elementwise(self, code: Code, places: list[Tensor], **fields: Any) -> Tensor:
        shape = np.broadcast_shapes(*(place.shape for place in places))
        inputs: list[Operand] = [self._code.operand(place.expand(shape), shape[-1]) for place in places]
        return self._code.compute(code, inputs, shape, shape[-1], **fields)


def _token_shape(node: Node) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else 1 for size in shape_of(node))


def _refuse(node: Node, reason: str) -> NoReturn:
    raise KernelBuildError(f"{describe(node)} {reason}")
