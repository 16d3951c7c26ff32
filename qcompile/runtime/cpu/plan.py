"""Turn a step's graph into instructions for native/step.h."""

import ctypes
import math
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, fx
from torch.fx import Node

from qcompile.codegen.cpu.layout import FLOAT_TYPES
from qcompile.codegen.cpu.source import rounds_activations
from qcompile.codegen.spec import EmbeddingSpec, KernelSpec, LinearSpec, RowSpec
from qcompile.errors import KernelBuildError
from qcompile.ir.interpreter import CPU
from qcompile.ir.nodes import args_of, arguments_of, describe, packet_of
from qcompile.ir.ops import aten
from qcompile.ir.program import is_tensor, shape_of, type_of
from qcompile.ir.state import RECURRENCES
from qcompile.runtime.cpu.assembler import Assembler, Rows, Storage, Table
from qcompile.runtime.cpu.formulas import NoInstructionError
from qcompile.runtime.cpu.instructions import Buffer, Code, Heads, Index, Instruction, NativePlan
from qcompile.runtime.cpu.kernel import CppKernel
from qcompile.runtime.cpu.library import INDEXER, SCAN, Library, Part, attention_part
from qcompile.runtime.cpu.recurrences import constants_of, emit_recurrence
from qcompile.runtime.cpu.rowwise import VIEWS, largest_integer, translate
from qcompile.runtime.cpu.states import StateLayout, fixed_heads, with_shorts
from qcompile.runtime.kernel_call import KernelCall
from qcompile.runtime.positionwise import FILLS, token_shape
from qcompile.runtime.step_graph import Step, cached_attention, cached_top_keys, cross_attention
from qcompile.runtime.tables import evaluate, position_table
from qcompile.system.memory import trim_heap

_LARGEST_IN_TABLE = 2**22  # of the integers that depend on the position
_EXACT = 2**23  # up to which float32 holds integers, and rounds their quotients down as integers would
_INTEGERS = (torch.bool, torch.int32, torch.int64)


@dataclass(frozen=True, eq=False)
class Plan:
    """A step as native instructions. All the sessions of the step share it."""

    library: Library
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
                table = position_table(self.module, storage.node, rows, CPU)
                if not table.is_floating_point() and table.long().abs().max() > _LARGEST_IN_TABLE:
                    _refuse(storage.node, f"has integers above {_LARGEST_IN_TABLE:,} at these positions")
                plan.tables.append(table := table.float())
                buffers[number] = Buffer(table.data_ptr(), table.shape[1])
        return plan


@torch.no_grad()
def plan_step(step: Step) -> Plan:
    """Translate a step to instructions. Raises `KernelBuildError` at the first node that has none."""
    plan = _Planner(step).plan()
    trim_heap()
    return plan


def parts_for(plan: NativePlan) -> list[Part]:
    """The parts of the library that a plan's instructions call, besides those of its kernels."""
    parts: dict[Part | None, None] = {}
    for op in (Instruction * plan.instruction_count).from_address(plan.instructions):
        attention = attention_part(op.heads.bits, plan.cache_type)
        called = {Code.ATTEND: attention, Code.CROSS_ATTEND: attention, Code.TOP_KEYS: INDEXER, Code.SCAN: SCAN}
        parts[called.get(op.code)] = None
    return list(filter(None, parts))


class _Planner:
    def __init__(self, step: Step) -> None:
        self._step, self._module, self._code = step, step.module, Assembler()
        self._ids, *others = inputs = step.module.graph.find_nodes(op="placeholder")
        self._sized: dict[Node, Any] = {x: torch.zeros(token_shape(x), dtype=torch.int64, device="cpu") for x in inputs}
        self._indices = {x: {index} for x, index in zip(others, Index, strict=True)}  # those that each node depends on
        self._places: dict[Node, Any] = {}  # at first only of the nodes that depend on the tokens
        self._varying = {self._ids}  # those nodes
        tables = (x.meta["spec"] for x in self._ids.users if isinstance(x.meta.get("spec"), EmbeddingSpec))
        self._tokens = min((spec.weight.rows for spec in tables), default=step.vocabulary)
        self._largest: dict[Node, float] = {self._ids: self._tokens}  # a bound on each integer node
        self._kernels: list[CppKernel] = []
        self._layout = StateLayout(step)

    def plan(self) -> Plan:
        code, output, length = self._code, self._module.graph.output_node(), shape_of(self._ids)[1]
        self._after_state()  # there may be none
        for node in self._module.graph.nodes:
            if node.target is aten.sym_size.int:
                self._sized[node] = token_shape(args_of(node)[0])[args_of(node)[1]]
                continue
            if packet_of(node) in FILLS and node.target is not aten.fill.Tensor:
                self._sized[node] = self._filled(node)
                if not self._varying.isdisjoint(node.all_input_nodes):
                    self._varying.add(node)  # no table may need it, since torch would run all that it takes sizes from
                continue
            indices = self._indices.setdefault(node, set())
            indices.update(*(self._indices.get(x, ()) for x in node.all_input_nodes))
            fits_a_table = len(indices) == 1 and is_tensor(node) and length in shape_of(node)
            is_varying = not self._varying.isdisjoint(node.all_input_nodes) or (indices and not fits_a_table)
            if (is_varying or node.target in RECURRENCES) and node.op not in ("placeholder", "output"):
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
            embedding_rows=self._tokens,
            vocabulary=self._step.vocabulary,
        )
        native.held = [*code.held, instructions]
        (library := self._kernels[0].library).need(*parts_for(native))
        return Plan(library, native, code.buffers, self._module, self._layout.states)

    def _filled(self, node: Node) -> Tensor:
        named = arguments_of(node)
        value = named.get("fill_value", named.get("value", "ones" in packet_of(node).__name__))
        return torch.full(token_shape(node), value, dtype=type_of(node).dtype, device="cpu")

    def _place(self, node: Node) -> Tensor:
        """Find where a node's value lies. One that does not depend on the tokens becomes a constant, or a table."""
        if node in self._places:
            return self._places[node]
        if not is_tensor(node) or type_of(node).dtype.is_complex:
            _refuse(node, "is not a real tensor")
        shape = token_shape(node)
        if node is self._ids:
            place = self._code.compute(Code.TOKEN, [], shape, 1)
        elif node.target in VIEWS:  # each layer has its own views of one table
            place = self._translate(node)
        elif self._indices.get(node):
            (index,), width = self._indices[node], math.prod(shape)
            table = self._code.operand(self._code.place(Table(node, index), shape), width)
            place = self._code.compute(Code.LOOK_UP, [table], shape, width, index=index)
            self._largest[node] = 1 if node.op == "placeholder" and index is Index.MASK else _LARGEST_IN_TABLE
        else:
            place = self._code.constant(value := evaluate(self._module, node, self._sized))
            if not value.is_floating_point() and value.numel():
                self._bound(node, value.double().abs().max().item())
        self._places[node] = place
        return place

    def _translate(self, node: Node) -> Any:
        """Emit a node's instructions. Gives the place of its result, or of each of its results."""
        if is_tensor(node) and type_of(node).dtype not in (torch.float32, *_INTEGERS):
            _refuse(node, f"gives {type_of(node).dtype}, which the native step does not compute in")
        if node.op == "call_module":
            return self._kernel_call(node)
        if node.target is cached_attention:
            return self._attention(node)
        if node.target is cached_top_keys:
            return self._top_keys(node)
        if node.target in RECURRENCES:
            return self._recurrence(node)
        if node.target is cross_attention:
            return self._cross_attention(node)
        try:
            place = translate(self._code, node, self._argument)
        except NoInstructionError as error:
            _refuse(node, str(error))
        if is_tensor(node) and not type_of(node).dtype.is_floating_point:
            self._bound(node, largest_integer(node, self._largest))
        return place

    def _argument(self, source: Node) -> Any:
        if is_tensor(source) or source in self._places:
            return self._place(source)
        return evaluate(self._module, source, self._sized)

    def _bound(self, node: Node, largest: float) -> None:
        if largest > _EXACT:
            _refuse(node, "may give integers that are too large for float32")
        self._largest[node] = largest

    def _kernel_call(self, node: Node) -> Tensor:
        call = self._module.get_submodule(str(node.target))
        if not isinstance(call, KernelCall) or not isinstance(call.kernel, CppKernel):
            _refuse(node, "is not a generated C++ kernel")
        code, spec, shape, operands = self._code, call.spec, token_shape(node), call.operands()
        layer, width = call.kernel.layer(operands), shape[-1]
        self._kernels.append(call.kernel)
        code.held += [x for x in (*operands.weight, *operands[1:]) if x is not None]
        if operands.order is not None and len(operands.order) <= 1 << 16:
            code.held.append(short_order := operands.order.to(torch.uint16))
            layer.short_order = short_order.data_ptr()
        places = [self._place(source) for source in node.args if isinstance(source, Node)]
        if isinstance(spec, EmbeddingSpec):
            return code.compute(Code.EMBED, [code.operand(places[0], 1)], shape, width, layer=layer)
        if isinstance(spec, RowSpec):
            return code.compute(Code.TRANSFORM, [code.operand(places[0], width)], shape, width, layer=layer)
        if spec.experts:
            x, chosen = places
            rows = code.operand(x.expand(*shape[:-1], -1), spec.weight.columns)
            choices = code.operand(chosen.expand(shape[:-1]), math.prod(shape[:-1]))
            return code.compute(Code.EXPERTS, [rows, choices], shape, width, layer=layer)
        results = []  # a linear takes one row of each token at a time
        for row in zip(*(x.reshape(-1, x.shape[-1]) for x in places), strict=True):
            inputs = [code.operand(x, len(x)) for x in row]
            results.append(code.compute(Code.LINEAR, inputs, (width,), width, layer=layer))
        return torch.stack(results).view(shape)

    def _attention(self, node: Node) -> Tensor:
        q, k, v, layer, *terms = args_of(node)
        spec, code = self._step.layers[layer], self._code
        values = [x and evaluate(self._module, x, self._sized).float().contiguous() for x in terms]
        code.held += [x for x in values if x is not None]
        rounding = next((x for x in self._kernels if _rounds_inputs(x.spec)), None)
        heads = self._layout.heads(layer, values, with_shorts(spec, rounding.library.isa) if rounding else spec)
        queries = code.operand(self._place(q), spec.key_width)
        if self._step.owners[layer] == layer:
            new = [code.operand(self._place(x), shape_of(x)[-1]) for x in (k, v)]
            code.emit(Code.APPEND, new, count=spec.kv_heads, heads=heads)
            self._after_state()
        inputs = [queries]
        if isinstance(chosen := node.kwargs.get("chosen"), Node):
            inputs.append(code.operand(choice := self._place(chosen), len(choice)))
        return code.compute(Code.ATTEND, inputs, (1, spec.heads, 1, spec.value_width), spec.value_width, heads=heads)

    def _top_keys(self, node: Node) -> Tensor:
        q, k, weights, layer, count = args_of(node)
        code, heads = self._code, self._layout.heads(layer, (), self._step.layers[layer])
        code.emit(Code.APPEND, [code.operand(self._place(k), heads.key_width)], count=1, heads=heads)
        inputs = [code.operand(self._place(x), shape_of(x)[-1]) for x in (q, weights)]
        return code.compute(Code.TOP_KEYS, inputs, (1 + count,), 1 + count, heads=heads)

    def _recurrence(self, node: Node) -> Tensor:
        if any(x in self._varying or self._indices.get(x) for x in filter(None, constants_of(node))):
            _refuse(node, "has weights that depend on the tokens")
        values = [evaluate(self._module, x, self._sized) if x else None for x in constants_of(node)]
        place = emit_recurrence(self._code, node, self._layout.recurrence(node), values, self._place)
        self._after_state()
        return place

    def _cross_attention(self, node: Node) -> Tensor:
        q, number = args_of(node)
        heads = fixed_heads(self._step.crosses, self._step.cache_dtype)[0][number]
        queries = self._code.operand(self._place(q), heads.key_width)
        return self._code.compute(Code.CROSS_ATTEND, [queries], token_shape(node), heads.value_width, heads=heads)

    def _after_state(self) -> None:
        """Once every state has taken in the new tokens, only the last of them matters."""
        if self._layout.is_complete:
            self._code.tail = len(self._code.instructions)


def _rounds_inputs(spec: KernelSpec) -> bool:
    return isinstance(spec, LinearSpec) and rounds_activations(spec) and not spec.exact_activations


def _refuse(node: Node, reason: str) -> NoReturn:
    raise KernelBuildError(f"{describe(node)} {reason}")
