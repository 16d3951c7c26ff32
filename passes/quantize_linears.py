"""Replace each linear and table lookup by its `qcompile::` op on a packed weight.

With calibration data, weights are solved as one walk of the graph arrives at them, so each sees the inputs that the
quantized layers before it give. Under act-order "group" the stored columns are permuted, which is legal because
`x W' = x[order] W[:, order]'`; the `permute_channels` that this leaves is for `reorder_channels` to fold or fuse.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from qcompile.algorithms.gptq import ActOrder, gptq
from qcompile.algorithms.grid import Grid
from qcompile.algorithms.hqq import hqq
from qcompile.algorithms.rtn import rtn
from qcompile.calibration import statistics
from qcompile.calibration.walk import Walk, float_linears, siblings
from qcompile.errors import QCompileError
from qcompile.ir.interpreter import product
from qcompile.ir.nodes import (
    args_of,
    constant_of,
    insert,
    insert_constant,
    is_layer,
    layer_name,
    remove_dead,
    rewrite,
    type_of,
    weight_of,
)
from qcompile.ir.ops import aten, qc
from qcompile.ir.packed import PackedWeight
from qcompile.ir.program import Constant, Program
from qcompile.passes.layer_grids import Job, plan_jobs
from qcompile.passes.recipe import Method, Recipe
from qcompile.passes.round_activations import rounded, unrounded
from qcompile.progress import progress
from qcompile.report import Layer

_MEASURED_ROWS = 256  # a layer's error is measured on at most this many evenly spaced rows
_DOUBT = 0.1  # a sample's Hessian is off by about its width over its tokens, and is damped in proportion
_COARSE_BITS = 3  # from here down, the full range of a group is so poor a fit that it is always searched


@dataclass(frozen=True)
class Solved:
    """What became of one weight."""

    job: Job
    packed: Constant
    method: Method
    order: Constant | None = None  # siblings hold the same object
    error: float | None = None
    outliers: float | None = None
    fallback: str | None = None

    @property
    def stand_in(self) -> Constant:
        """A float weight that acts as the quantized layer does."""
        order = self.order.load() if self.order else None
        return Constant(self.job.weight.type, lambda: _restored(self.packed.load(), order))


def quantize_linears(program: Program, recipe: Recipe) -> None:
    jobs = plan_jobs(program, recipe)
    if recipe.batches:
        readers = readers_of(program, jobs)
        results = solve_in_turn(jobs, readers, Walk(program, recipe.batches, readers, recipe.device), recipe)
    else:
        results = (_solve([job], None, 0, recipe)[0] for job in jobs)
    solved = {}
    with progress("Quantizing", len(jobs)) as advance:
        for result in results:
            solved[result.job] = result
            advance()
    _install(program, [solved[job] for job in jobs], recipe)


def plan_linears(program: Program, recipe: Recipe) -> None:
    """The same rewrite for a dry run: each weight has its final format, and is neither read nor quantized."""
    planned = []
    for job in plan_jobs(program, recipe):
        method = recipe.method if job.linears and (recipe.batches or not job.is_table) else Method.RTN
        stored = job.grid.format(*job.weight.type.shape)
        packed = Constant(job.weight.type, lambda job=job: rtn(job.weight.float(), job.grid), stored)  # type: ignore[misc]
        planned.append(Solved(job, packed, method))
    _install(program, planned, recipe)


def check_weights(program: Program) -> None:
    """Refuse a model with a NaN in any constant or an infinity in a matrix, before a pass spreads it to others."""
    matrices = {constant_of(weight_of(node)) for node in program.graph.nodes if is_layer(node)}
    for constant, name in program.constants().items():
        if constant.format is None and constant.type.dtype.is_floating_point and constant.numel:
            _check(constant.load(), name, allow_infinity=constant not in matrices)


def readers_of(program: Program, jobs: Sequence[Job]) -> dict[Node, list[Job]]:
    """Where a walk must stop, and the weights to solve there. A shared weight is solved at its first linear."""
    first = {job.linears[0]: job for job in jobs if job.linears}
    found = siblings(linear for linear in float_linears(program) if linear in first)
    return {x: [first[linear] for linear in linears] for x, linears in found.items()}


def solve_in_turn(jobs: Sequence[Job], readers: dict[Node, list[Job]], walk: Walk, recipe: Recipe) -> Iterator[Solved]:
    """Solve each weight, and put the result in its place on `walk`."""
    for x, group in [*((None, [job]) for job in jobs if not job.linears), *readers.items()]:
        rows = [] if x is None else walk.read(x)
        hessian, tokens = statistics.hessian(rows) if rows else None, sum(map(len, rows))
        del rows
        alike: dict[tuple[Grid, bool, bool], list[Job]] = {}
        for job in group:
            alike.setdefault((job.grid, job.is_table, len(job.layers) > 1), []).append(job)
        for stack in alike.values():
            for result in _solve(stack, hessian, tokens, recipe):
                walk.substitute(result.job.weight, result.stand_in)
                yield result


def _solve(jobs: list[Job], hessian: Tensor | None, tokens: int, recipe: Recipe) -> list[Solved]:
    """Rows are independent, so siblings on one grid are solved as one matrix, with one factorisation."""
    weights = [_check(job.weight.load().detach().to(recipe.device), job.name) for job in jobs]
    stacked = torch.cat(weights) if len(weights) > 1 else weights[0]
    try:
        whole, order, method, fallback = _round(stacked, hessian, tokens, jobs[0], recipe)
    except QCompileError as error:
        raise QCompileError(f"{', '.join(job.name for job in jobs)}: {error}") from error

    shared_order = None if order is None else Constant.of(order.cpu())
    outliers = None if hessian is None else statistics.outlier_ratio(hessian.diagonal())
    results, start = [], 0
    for job, weight in zip(jobs, weights, strict=True):
        # Indexing by a tensor copies, so that no two stored weights share memory.
        part = whole[torch.arange(start, start + len(weight), device=weight.device)] if len(jobs) > 1 else whole
        start += len(weight)
        packed = Constant.of(part.to("cpu"), job.weight.type.dtype)
        error_size = _relative_error(weight, part, order, hessian)
        results.append(Solved(job, packed, method, shared_order, error_size, outliers, fallback))
    return results


def _round(
    weight: Tensor, hessian: Tensor | None, tokens: int, job: Job, recipe: Recipe
) -> tuple[PackedWeight, Tensor | None, Method, str | None]:
    """The packed weight, its column order, the method that made it, and the fallback if there was one."""
    grid, method = job.grid, recipe.method
    clip = (recipe.clip or method is Method.AWQ or grid.bits <= _COARSE_BITS) and grid.bits < 8
    if method is Method.GPTQ and hessian is not None:
        act_order = recipe.act_order
        if job.is_table and act_order is ActOrder.GROUP:  # a lookup gives its columns as they are stored
            act_order = ActOrder.STATIC
        # What was not seen is presumed to hear every direction alike: more tokens, and the weight's other uses.
        doubt = _DOUBT * len(hessian) / max(tokens, 1) + (len(job.layers) > 1)
        hessian = hessian.diagonal_scatter(hessian.diagonal() + doubt * hessian.diagonal().mean())
        solution = gptq(weight, hessian, grid, act_order, clip=clip)
        scarce = (
            f"damping raised: {tokens} tokens are too few for {len(hessian)} inputs" if tokens < len(hessian) else None
        )
        return solution.weight, solution.order, method if solution.solved else Method.RTN, solution.note or scarce
    if method is Method.HQQ and grid.float_zeros:
        return hqq(weight, grid), None, method, None
    if method is Method.HQQ and not job.is_table:
        why = "rounded to nearest with a clip search: HQQ moves fractional zero points, and this scheme has none"
        return rtn(weight, grid, clip=True), None, Method.RTN, why
    packed = rtn(weight, grid, clip=clip, importance=None if hessian is None else hessian.diagonal())
    return packed, None, method if method is Method.AWQ and hessian is not None else Method.RTN, None


def _check(value: Tensor, name: str, *, allow_infinity: bool = False) -> Tensor:
    extremes = torch.stack(value.aminmax())
    if extremes.isnan().any() or not (allow_infinity or extremes.isfinite().all()):
        kind = "NaN" if extremes.isnan().any() else "an infinity"
        raise QCompileError(f"The tensor {name} holds {kind}, and cannot be quantized. Check the source checkpoint.")
    return value


def _restored(packed: PackedWeight, order: Tensor | None) -> Tensor:
    """In float, with the columns where the source has them."""
    return packed.dequantize() if order is None else packed.dequantize()[:, order.argsort()]


def _relative_error(weight: Tensor, packed: PackedWeight, order: Tensor | None, hessian: Tensor | None) -> float | None:
    """Of the layer's output, or of its weight without a Hessian. `None` if the output is zero or overflows."""
    rows = slice(None, None, -(-len(weight) // _MEASURED_ROWS))
    exact = weight[rows].float()
    both = torch.stack([_restored(packed[rows], order) - exact, exact]) / exact.abs().max().clamp(min=1e-30)
    error, size = (both * (both if hessian is None else product(both, hessian))).sum((1, 2))
    ratio = (error.clamp(min=0) / size).sqrt()
    return ratio.item() if ratio.isfinite() else None


def _install(program: Program, results: Sequence[Solved], recipe: Recipe) -> None:
    """Rewrite the layers in the graph's order, and list them in the report."""
    result_of = {layer: result for result in results for layer in result.job.layers}
    permuted: dict[tuple[Node, Constant], Node] = {}
    listed = set()
    for layer in [node for node in program.graph.nodes if node in result_of]:
        result, name = result_of[layer], layer_name(layer)
        stored = result.packed.format
        assert stored is not None
        if name not in listed:
            listed.add(name)
            program.report.layers.append(_report_entry(layer, result, recipe))
        if result.fallback:
            program.report.skip(f"plain {recipe.method.value} for {name}", result.fallback)

        packed = insert_constant(layer, weight_of(layer).meta["name"], result.packed), stored.bits, stored.group_size
        if layer.target is aten.embedding.default:
            rewrite(layer, qc.embedding.default, layer.args[1], *packed, stored.columns, type_of(layer).dtype)
            continue
        x, _, bias = args_of(layer)
        if result.order is not None:
            x, rounding = unrounded(x)  # which comes last, so that its groups lie where the weight's do
            if (x, result.order) not in permuted:
                order = insert_constant(layer, f"{name}.order", result.order)
                permuted[x, result.order] = insert(layer, qc.permute_channels.default, x, order, type=type_of(x))
            x = rounded(layer, permuted[x, result.order], rounding)
        rewrite(layer, qc.linear.default, x, *packed, bias, None)
    remove_dead(program.graph)


def _report_entry(layer: Node, result: Solved, recipe: Recipe) -> Layer:
    name, (rows, columns) = layer_name(layer), result.job.weight.type.shape
    entry = Layer(name, (rows, columns), str(result.job.scheme), result.method.value, result.error)
    if layer.target is aten.embedding.default:
        return entry
    before = statistics.outlier_ratio(recipe.moments[name]) if name in recipe.moments else result.outliers
    return replace(entry, outliers_before=before, outliers_after=result.outliers)
