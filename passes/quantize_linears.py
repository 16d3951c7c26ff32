"""Replace each linear and table lookup by its `qcompile::` op on a packed weight.

With calibration data, weights are solved as one walk of the graph arrives at them, so each sees the inputs that the
quantized layers before it give. Under act-order "group" the stored columns are permuted, which is legal because
`x W' = x[order] W[:, order]'`; the `permute_channels` that this leaves is for `reorder_channels` to fold or fuse.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch.fx import Node

from qcompile.algorithms.grid import Grid
from qcompile.algorithms.rtn import rtn
from qcompile.calibration import statistics
from qcompile.calibration.split import share_of
from qcompile.calibration.walk import Walk, float_linears, siblings
from qcompile.ir.layers import rounded, unrounded
from qcompile.ir.nodes import (
    args_of,
    chosen_of,
    insert,
    insert_constant,
    layer_name,
    remove_dead,
    rewrite_packed,
    type_of,
)
from qcompile.ir.ops import aten, qc
from qcompile.ir.packed import PackedWeight
from qcompile.ir.program import Constant, Program, TensorType
from qcompile.passes.layer_grids import Job, plan_jobs
from qcompile.passes.recipe import Method, Recipe
from qcompile.passes.solve import Moments, Solved, solve, solve_experts
from qcompile.report import Layer
from qcompile.system.progress import progress


def quantize_linears(program: Program, recipe: Recipe) -> None:
    jobs = plan_jobs(program, recipe)
    results = _solve_in_turn(program, jobs, recipe) if recipe.batches else (_data_free(job, recipe) for job in jobs)
    solved = {}
    with progress("Quantizing", len(jobs)) as advance:
        for result in results:
            solved[result.job] = result
            advance()
    _install(program, [solved[job] for job in jobs], recipe)


def plan_linears(program: Program, recipe: Recipe) -> None:
    """The same rewrite with nothing read: each weight has its final format, and is rounded to nearest on demand."""
    planned = []
    for job in plan_jobs(program, recipe):
        method = recipe.method if job.linears and (recipe.batches or not job.is_table) else Method.RTN
        shape = TensorType((job.format.rows, job.format.columns), job.weight.type.dtype)
        planned.append(Solved(job, Constant(shape, functools.partial(_nearest, job), job.format), method))
    _install(program, planned, recipe)


def _nearest(job: Job) -> PackedWeight:
    return rtn(job.weight.load().flatten(0, -2), replace(job.grid, scale_dtype=job.format.scale_dtype))


def _data_free(job: Job, recipe: Recipe) -> Solved:
    return solve_experts(job, [], [], recipe) if job.is_experts else solve([job], Moments, recipe)[0]


def _solve_in_turn(program: Program, jobs: Sequence[Job], recipe: Recipe) -> Iterator[Solved]:
    """Solve each weight as the walk comes to its first linear, and put the result in its place there."""
    first = {job.linears[0]: job for job in jobs if job.linears}
    readers = siblings(linear for linear in float_linears(program) if linear in first)
    stops = [*readers, *(chosen_of(linear) for linear, job in first.items() if job.is_experts)]
    walk = Walk(program, share_of(recipe.batches, program.signature, recipe.journal.ranks), stops, recipe.device)

    def at(x: Node, group: list[Job]) -> Iterator[Solved]:
        rows, alike = walk.read(x), dict[tuple[Grid, bool, bool], list[Job]]()
        for job in group:
            if job.is_experts:
                yield solve_experts(job, rows, walk.read(chosen_of(job.linears[0]), has_width=False), recipe)
            else:
                alike.setdefault((job.grid, job.is_table, len(job.layers) > 1), []).append(job)
        moments = functools.cache(lambda: Moments.of(rows, recipe))
        for stack in alike.values():
            yield from solve(stack, moments, recipe)

    def results() -> Iterator[Solved]:
        yield from (_data_free(job, recipe) for job in jobs if not job.linears)
        for x, linears in readers.items():
            yield from at(x, [first[linear] for linear in linears])

    for result in results():
        walk.substitute(result.job.weight, result.dequantized)
        yield result


def _install(program: Program, results: Sequence[Solved], recipe: Recipe) -> None:
    """Rewrite the layers in the graph's order, and list them in the report."""
    result_of = {layer: result for result in results for layer in result.job.layers}
    permuted: dict[tuple[Node, Constant], Node] = {}
    listed = set()
    for layer in [node for node in program.graph.nodes if node in result_of]:
        result, name = result_of[layer], layer_name(layer)
        if name not in listed:
            listed.add(name)
            program.report.layers.append(_report_entry(layer, result, recipe))
        if result.fallback:
            program.report.skip(f"plain {recipe.method.value} for {name}", result.fallback)

        x = args_of(layer)[0]
        if result.order is not None:
            x, rounding = unrounded(x)  # which comes last, so that its groups lie where the weight's do
            if (x, result.order) not in permuted:
                order = insert_constant(layer, f"{name}.order", result.order)
                permuted[x, result.order] = insert(layer, qc.permute_channels.default, x, order, type=type_of(x))
            x = rounded(layer, permuted[x, result.order], rounding)
        rewrite_packed(layer, x, result.packed)
    remove_dead(program.graph)


def _report_entry(layer: Node, result: Solved, recipe: Recipe) -> Layer:
    name, (rows, columns) = layer_name(layer), result.packed.type.shape
    entry = Layer(name, (rows, columns), str(result.job.scheme), result.method.value, result.error)
    if layer.target is aten.embedding.default:
        return entry
    before = statistics.outlier_ratio(recipe.moments[name]) if name in recipe.moments else result.outliers
    return replace(entry, outliers_before=before, outliers_after=result.outliers)
