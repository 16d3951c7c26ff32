"""Strip the Python overhead between a bound graph's ops, which takes most of a small model's decode step."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from qcompile.codegen.spec import LinearSpec
from qcompile.ir import ops
from qcompile.ir.nodes import replace_node
from qcompile.ir.ops import aten, qc
from qcompile.ir.program import copy_graph, is_constant
from qcompile.runtime.cpu.kernel import CppKernel
from qcompile.runtime.kernel_call import KernelCall

# The same ops by a shorter way: `torch.ops` boxes its arguments, and for a composite then calls back into Python.
_DIRECT: dict[object, Callable[..., Any]] = {
    aten.reshape.default: torch.reshape,
    aten.permute.default: torch.permute,
    aten.cat.default: torch.cat,
    aten.mul.Tensor: torch.mul,
    aten.scaled_dot_product_attention.default: F.scaled_dot_product_attention,
    qc.rope.default: ops.rope,
    qc.attention.default: ops.attention,
}


def lean(module: fx.GraphModule) -> Callable[..., Sequence[Tensor]]:
    """Return a fast `forward` for `module`. Its buffers' addresses are read only now, so nobody may move them."""
    graph, held = copy_graph(module.graph), list[Any]()
    with graph.inserting_before(next(iter(graph.nodes))):
        table = graph.placeholder("held")
    for node in list(graph.nodes):
        if node.op == "call_module" or is_constant(node):
            found = operator.attrgetter(str(node.target))(module)
            with graph.inserting_before(node):
                entry = graph.call_function(operator.getitem, (table, len(held)))
                replace_node(node, entry if is_constant(node) else graph.call_method("__call__", (entry, *node.args)))
            held.append(_prepared(found) if isinstance(found, KernelCall) else found)
        else:
            node.target = _DIRECT.get(node.target, node.target)
    return partial(fx.GraphModule(nn.Module(), graph).forward, held)


def _prepared(call: KernelCall) -> Callable[..., Tensor]:
    if isinstance(call.kernel, CppKernel) and isinstance(call.spec, LinearSpec) and not call.spec.experts:
        return call.kernel.linear(call.operands())
    return call.forward
