"""Run the causal convolution and the scan on native/recurrence.h: as a step's instructions, or in a forward call."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from qcompile.ir.nodes import args_of, tensor_inputs
from qcompile.ir.ops import qc
from qcompile.ir.program import copy_graph, shape_of, type_of
from qcompile.ir.state import scan
from qcompile.runtime.cpu.assembler import NO_OPERAND, Assembler
from qcompile.runtime.cpu.instructions import Code, Recurrence
from qcompile.runtime.cpu.library import SCAN, Library
from qcompile.runtime.positionwise import token_shape
from qcompile.system.threads import thread_count
from qcompile.system.torch_private import is_lazy, lazy_graph_module


def constants_of(node: Node) -> Sequence[Node | None]:
    """The operands that are the same for every token: a convolution's weight and bias, or a scan's rates."""
    return args_of(node)[1:] if node.target is qc.causal_conv.default else args_of(node)[4:5]


def emit_recurrence(
    code: Assembler, node: Node, offset: int, constants: Sequence[Tensor | None], place: Callable[[Node], Tensor]
) -> Tensor:
    """Emit a recurrence whose state is at `offset`, given the values of its `constants_of`. Gives its place."""

    def held(value: Tensor) -> int:
        code.held.append(value := value.float().contiguous())
        return value.data_ptr()

    weight, shape = constants[0], token_shape(node)
    if node.target is qc.causal_conv.default:
        assert weight is not None
        kind, sources, bias = Code.CONVOLVE, args_of(node)[:1], None if constants[1] is None else held(constants[1])
        fields = Recurrence(depth=weight.shape[1] - 1, width=len(weight), weight=held(weight.T), bias=bias)
    else:
        q, k, v, steps, _, beta = args_of(node)
        rates = _rates(weight, shape[2])
        kind, sources = Code.SCAN, (q, k, v, steps, beta)
        fields = _scan_fields(shape_of(k), shape_of(steps), shape, rates.shape, held(rates))
    fields.offset = offset
    inputs = [code.operand(found := place(x), found.numel()) if x else NO_OPERAND for x in sources]
    return code.compute(kind, inputs, shape, shape[-1], recurrence=fields)


def _rates(rates: Tensor | None, heads: int) -> Tensor:
    return torch.ones(heads, 1, 1, dtype=torch.float32, device="cpu") if rates is None else rates.contiguous()


def _scan_fields(k: Sequence[Any], steps: Sequence[Any], v: Sequence[Any], rates: Sequence[int], at: int) -> Recurrence:
    return Recurrence(v[2], k[2], k[3], v[3], *steps[3:], *rates[1:], weight=at)


@functools.cache
def native_scan(library: Library) -> Callable[..., Tensor]:
    """`qcompile::scan` for float32 tensors on the CPU, whose shapes the verifier has checked."""

    library.need(SCAN)

    def run_scan(q: Tensor, k: Tensor, v: Tensor, steps: Tensor, rates: Tensor | None, beta: Tensor | None) -> Tensor:
        if torch.compiler.is_compiling():
            return qc.scan(q, k, v, steps, rates, beta)
        rates, (state,), y = _rates(rates, v.shape[2]), scan.empty(q, k, v), v.new_empty(v.shape)
        fields = _scan_fields(k.shape, steps.shape, v.shape, rates.shape, rates.data_ptr())
        operands = [None if x is None else x.contiguous() for x in (q, k, v, steps, beta, y, state)]
        pointers = (None if x is None else x.data_ptr() for x in operands)
        library.qc_scan(ctypes.byref(fields), *pointers, *v.shape[:2], thread_count())
        return y

    return run_scan


def with_native_scans(module: fx.GraphModule, library: Library) -> fx.GraphModule:
    """The module with its scans on the native kernel, or the module itself if it has none."""
    if not module.graph.find_nodes(op="call_function", target=qc.scan.default):
        return module
    graph = copy_graph(module.graph)
    for node in graph.find_nodes(op="call_function", target=qc.scan.default):
        if all(type_of(x).dtype == torch.float32 for x in tensor_inputs(node)):
            node.target = native_scan(library)
    return lazy_graph_module(module, graph) if is_lazy(module) else fx.GraphModule(module, graph)
