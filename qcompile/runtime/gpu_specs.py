"""List the kernels that programs need on a GPU, for `qcompile inspect --arch`. None need be present."""

from collections.abc import Iterable
from contextlib import suppress

from torch import fx

from qcompile.codegen.spec import KernelSpec, on_rows
from qcompile.ir.interpreter import CPU, Placement
from qcompile.ir.nodes import args_of, remove_dead
from qcompile.ir.program import Program
from qcompile.ir.variants import with_last_position
from qcompile.passes.lower import launch
from qcompile.runtime.bind import NARROWED_ON_A_GPU, lowered
from qcompile.runtime.gpu import attention_nodes, recurrence
from qcompile.runtime.gpu.resources import StepSpec
from qcompile.runtime.gpu.rowwise_nodes import runs
from qcompile.runtime.step import NoStepError, to_step
from qcompile.runtime.step_graph import cached_attention, cached_top_keys


def gpu_specs(programs: Iterable[Program]) -> tuple[list[KernelSpec], list[StepSpec]]:
    """Give the specs of the layers' kernels, and those of attention, of recurrences and of a step's row-wise ops."""
    layers, others = list[KernelSpec](), list[StepSpec]()
    for program in programs:
        fused = lowered(program, Placement(CPU, NARROWED_ON_A_GPU))
        layers += [on_rows(args_of(node)[0]) for node in fused.find(launch)]
        others += [found.spec for kind in (attention_nodes, recurrence) for found in kind.matches(fused.graph).values()]
        if program.signature.language_model:
            with suppress(NoStepError):
                others += _of_step(fused.graph)
    return list(dict.fromkeys(layers)), list(dict.fromkeys(others))


def _of_step(graph: fx.Graph) -> list[StepSpec]:
    """Change a lowered graph to its step, less what the state ops' kernels take over, and list the step's specs."""
    (layers, owners, _), specs = to_step(graph, 0), list[StepSpec]()
    if graph.find_nodes(op="call_function", target=cached_top_keys):
        return []  # such a step runs in plain torch
    with_last_position(graph)
    for node in graph.find_nodes(op="call_function", target=cached_attention):
        q, k, v, number, *terms = args_of(node)
        found = attention_nodes.match(layers[number], q, k, v, terms, appends=owners[number] == number)
        node.args = found.q.x, found.k.x, found.v  # the angles come from a table
        specs.append(found.spec)
    for node, (_, result) in recurrence.matches(graph).items():
        if result is not node:
            result.replace_all_uses_with(node)
    remove_dead(graph)
    return specs + [run.spec for run in runs(graph)]
