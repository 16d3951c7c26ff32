"""Convert the result of `torch.export` to a program's graph."""

import os
import re
from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from qcompile.frontend.state import constant_for, memory_of
from qcompile.ir.nodes import insert_constant, remove_dead
from qcompile.ir.ops import aten, qc
from qcompile.ir.program import Constant, Size, TensorType
from qcompile.ir.signature import Axis
from qcompile.system.transformers_private import GROUPED_MM_FALLBACK

_OWN_OPS = {GROUPED_MM_FALLBACK: qc.grouped_mm.default}  # an artifact names no other library
_TRACING_CHECKS = (aten._assert_tensor_metadata.default, aten.sym_constrain_range_for_size.default)
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parent.parent))


def import_graph(exported: ExportedProgram, model: nn.Module) -> fx.Graph:
    """Copy the graph with qcompile's own metadata, and with a node for each use of a constant, just ahead of it."""
    aliases: dict[Hashable, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases[memory_of(parameter)].append(name)
    stored = exported.state_dict | exported.constants
    shared: dict[Hashable, Constant] = {}
    constants: dict[str, tuple[Constant, list[str]]] = {}
    for spec in exported.graph_signature.input_specs:
        if spec.kind is not InputKind.USER_INPUT:
            tensor = stored[str(spec.target)]
            assert isinstance(tensor, Tensor)
            constant = shared.setdefault(memory_of(tensor), constant_for(tensor))
            names = aliases.get(memory_of(tensor)) or [str(spec.target).removeprefix("model.")]
            constants[spec.arg.name] = constant, names

    graph = fx.Graph()
    end = graph.output(())
    copies: dict[fx.Node, fx.Node] = {}

    def operand(source: fx.Node, user: fx.Node) -> fx.Node:
        if source.name not in constants:
            return copies[source]
        constant, names = constants[source.name]
        own = [name for name in names if name.rpartition(".")[0] == _module_path(user)]  # a tied weight has several
        return insert_constant(end, (own or names)[0], constant)

    for node in exported.graph.nodes:
        if node.name in constants or _is_tracing_check(node):
            continue
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: operand(source, node))  # noqa: B023
        if node.op == "output":
            specs = zip(exported.graph_signature.output_specs, args[0], strict=True)  # type: ignore[arg-type]
            end.args = (tuple(value for spec, value in specs if spec.kind is OutputKind.USER_OUTPUT),)
            continue
        with graph.inserting_before(end):
            is_input, target = node.op == "placeholder", _OWN_OPS.get(str(node.target), node.target)
            copy = graph.placeholder(f"x{len(copies)}") if is_input else graph.call_function(target, args, kwargs)
        copy.meta["origin"] = origin_of(node)
        if node.target is aten._assert_scalar.default:
            copy.meta.update(condition=condition_of(node), is_assumed=_is_assumed(condition_of(node)))
        value = node.meta.get("val")
        if isinstance(value, Tensor):
            copy.meta["type"] = TensorType(tuple(map(size_of, value.shape)), value.dtype)
        elif isinstance(value, torch.SymInt | torch.SymBool | int):
            copy.meta["size"] = size_of(value)
        copies[node] = copy
    remove_dead(graph)
    return graph


def condition_of(assertion: fx.Node) -> Any:
    return size_of(assertion.args[0].meta["val"]) if isinstance(assertion.args[0], fx.Node) else True


def _is_tracing_check(node: fx.Node) -> bool:
    """Whether a node asserts something that only tracing needed, or that the signature already checks."""
    if node.target is not aten._assert_scalar.default:
        return node.target in _TRACING_CHECKS
    condition = condition_of(node)
    if isinstance(condition, sympy.Equality):
        return condition.lhs.is_Symbol and condition.rhs.is_Symbol
    return not isinstance(condition, sympy.Basic) or not condition.free_symbols


def _is_assumed(condition: Any) -> bool:
    """Whether a condition most likely comes from tracing itself. If so it is dropped, unless the proof needs it.

    Export tests `size != n` to tell a view from a copy, which gives the same values either way. A test of whether a
    size is a multiple of some number comes from the model's code.
    """
    if isinstance(condition, sympy.Unequality):
        return not any(type(part).__name__.endswith("Mod") and part.args[1].is_Integer for part in condition.args)
    return not isinstance(condition, sympy.core.relational.Relational)


def size_of(size: Any) -> Size:
    expression = size if isinstance(size, int) else size.node.expr
    return int(expression) if getattr(expression, "is_Integer", False) else expression


def axis_of(size: Size, exported: ExportedProgram) -> int | Axis:
    if isinstance(size, int):
        return size
    bounds = exported.range_constraints.get(size)
    if bounds is None:
        return Axis(str(size))
    # Export assumes that a dynamic size is at least 2, which is not a condition of the model's.
    low = int(bounds.lower) if bounds.lower > 2 else 0
    return Axis(str(size), low, int(bounds.upper) if bounds.upper.is_Integer else None)


def _module_path(node: fx.Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return paths[-1].partition(".")[2] if paths else ""


def origin_of(node: fx.Node) -> str:
    frames = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
    lines = [f"{Path(file).name}:{line}" for file, line in frames if is_models_own(file)]
    return ", ".join(filter(None, [_module_path(node), *lines[-1:]]))


def is_models_own(file: str) -> bool:
    """Whether a source file is neither torch's nor qcompile's."""
    return not file.startswith(("<", *(place + os.sep for place in _LIBRARIES)))
