"""Quantize the weights: replace each linear and table lookup by its `qcompile::` op on a packed weight.

With calibration data, one walk of the graph solves the weights in order, so each is fitted to the outputs of the
quantized layers before it. To correct drift, a second walk runs the float model beside it.

Under act-order "group" the stored columns are permuted, which is legal because `x W' = x[order] W[:, order]'`.
`reorder_channels` then folds or fuses the `permute_channels` that this leaves.
"""

import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from torch.fx import Node

from qcompile.algorithms.rtn import rtn
from qcompile.algorithms.search import Search
from qcompile.calibration import statistics
from qcompile.calibration.split import share_of
from qcompile.calibration.walk import Walk, float_linears, siblings
from qcompile.ir.basis import BasisStep, Kind
from qcompile.ir.encodings import PackedWeight, TableEncoding
from qcompile.ir.interpreter import draws
from qcompile.ir.layers import rounded, unrounded
from qcompile.ir.nodes import (
    args_of,
    chosen_of,
    insert,
    insert_constant,
    is_call,
    layer_name,
    only_user,
    remove_dead,
    rewrite_packed,
)
from qcompile.ir.ops import aten, qc
from qcompile.ir.program import Constant, Program, TensorType, is_constant, is_tensor, shape_of, type_of
from qcompile.passes.layer_grids import WeightPlan, plan_weights
from qcompile.passes.recipe import Method, Recipe
from qcompile.passes.solve import Drift, Moments, Solved, solve, solve_experts, solve_table
from qcompile.passes.solve_tables import tiered_table
from qcompile.report import Layer
from qcompile.system.progress import progress


def quantize_linears(program: Program, recipe: Recipe) -> None:
    plans = plan_weights(program, recipe)
    solved = {}
    with progress("Quantizing", len(plans)) as advance:
        for result in _solve_in_order(program, plans, recipe):
            solved[result.plan] = result
            advance()
    _install(program, [solved[plan] for plan in plans], recipe)
    searches = any(result.method is Method.GPTQ or plan.grid.trellis for plan, result in solved.items())
    if searches and (why := Search.obstacle(recipe.context.device)):
        program.report.skip("the native solver", f"plain torch took its place, and is much slower: {why}")


def plan_linears(program: Program, recipe: Recipe) -> None:
    """A dry run of `quantize_linears`: each weight gets its final encoding, and is read and rounded only on demand."""
    planned = []
    for plan in plan_weights(program, recipe):
        method = recipe.method if plan.linears and (recipe.context.batches or not plan.is_table) else Method.RTN
        if plan.tiers and plan.linears and recipe.has_data:
            method = Method.GPTQ
        shape = TensorType((plan.format.rows, plan.format.columns), plan.weight.type.dtype)
        planned.append(Solved(plan, Constant(shape, functools.partial(_nearest, plan, recipe), plan.format), method))
    _install(program, planned, recipe)


def _nearest(plan: WeightPlan, recipe: Recipe) -> PackedWeight:
    if plan.tiers:
        return tiered_table(plan, plan.weight.load().detach(), [], recipe)[0]
    return rtn(plan.weight.load().flatten(0, -2), plan.grid.as_planned())


def _solve_in_order(program: Program, plans: Sequence[WeightPlan], recipe: Recipe) -> Iterator[Solved]:
    """Solve each weight when the walk reaches its first linear, and let the walk go on with the quantized weight."""
    context = recipe.context
    if not context.batches:
        stacks: dict[Hashable, list[WeightPlan]] = {}
        for plan in plans:
            is_stacked = plan.grid.has_tensor_scale and not (plan.is_table or plan.is_experts)
            stacks.setdefault((args_of(plan.layers[0])[0], plan.grid) if is_stacked else plan, []).append(plan)
        for stack in stacks.values():
            yield from solve(stack, Moments, recipe) if len(stack) > 1 else [_data_free(stack[0], recipe)]
        return
    first = {plan.linears[0]: plan for plan in plans if plan.linears}
    readers = siblings(linear for linear in float_linears(program) if linear in first)
    stops = [*readers, *(chosen_of(linear) for linear, plan in first.items() if plan.is_experts)]
    follows = recipe.corrects_drift and recipe.method is Method.GPTQ and len(readers) > 1 and not draws(program)
    followed = {x: _drifting(x, linears, first) for x, linears in readers.items()} if follows else {}
    watched = [node for nodes in followed.values() for node in nodes]
    batches = share_of(context.batches, program.signature, context.journal.ranks)
    walk = Walk(program, batches, [*stops, *watched], context.device)
    original = Walk(program, batches, watched, context.device) if watched else None

    def drift_at(x: Node) -> Drift | None:
        if not (original and (nodes := followed[x])):
            return None
        pairs = [(original.read(node), walk.read(node)) for node in nodes]
        inputs, *residual = ([exact - own for exact, own in zip(*pair, strict=True)] for pair in pairs)
        return Drift(pairs[0][1], inputs, next(iter(residual), None))

    lookups = (_data_free(plan, recipe) for plan in plans if not plan.linears)
    groups = (
        _solve_siblings(walk, x, [first[y] for y in linears], recipe, drift_at(x)) for x, linears in readers.items()
    )
    for result in chain(lookups, chain.from_iterable(groups)):
        walk.substitute(result.plan.weight, result.dequantized)
        yield result


def _drifting(x: Node, linears: list[Node], plans: Mapping[Node, WeightPlan]) -> list[Node]:
    """The values whose drift the linears on `x` can undo: `x`, and a residual that a lone linear is added to."""
    is_plain = not any(plans[y].is_table or plans[y].is_experts or len(plans[y].layers) > 1 for y in linears)
    if not is_plain or x.target is qc.patches.default or not _keeps_tokens(x):
        return []
    if len(linears) == 1 and is_call(user := only_user(linear := linears[0]), aten.add.Tensor) and not user.kwargs:
        others = [y for y in user.all_input_nodes if y < linear and not is_constant(y)]
        return [x, *(y for y in others if type_of(y) == type_of(linear))]
    return [x]


def _keeps_tokens(x: Node) -> bool:
    """Whether its rows are the same in both models. Those that a router picks are not."""
    inputs = (y for y in x.graph.find_nodes(op="placeholder") if is_tensor(y))
    known = {symbol for y in inputs for size in shape_of(y) for symbol in getattr(size, "free_symbols", ())}
    return all(getattr(size, "free_symbols", set()) <= known for size in shape_of(x))


def _data_free(plan: WeightPlan, recipe: Recipe) -> Solved:
    if plan.tiers:
        return solve_table(plan, [], recipe)
    return solve_experts(plan, [], [], recipe) if plan.is_experts else solve([plan], Moments, recipe)[0]


def _solve_siblings(
    walk: Walk, x: Node, plans: list[WeightPlan], recipe: Recipe, drift: Drift | None
) -> Iterator[Solved]:
    """Solve the weights whose linears read `x`. They share one Hessian."""
    rows, alike = walk.read(x), dict[Hashable, list[WeightPlan]]()
    for plan in plans:
        if plan.is_experts:
            yield solve_experts(plan, rows, walk.read(chosen_of(plan.linears[0]), has_width=False), recipe)
        elif plan.tiers:
            yield solve_table(plan, rows, recipe)
        else:
            key = (plan.grid, plan.is_table, len(plan.layers) > 1) if plan.grid.stacks else plan
            alike.setdefault(key, []).append(plan)
    moments = functools.cache(
        lambda: Moments.of(rows, recipe, None if x.target is qc.patches.default else walk.firsts(rows))
    )
    for stack in alike.values():
        yield from solve(stack, moments, recipe, drift)


def _install(program: Program, results: Sequence[Solved], recipe: Recipe) -> None:
    """Rewrite the layers in the graph's order, and list them in the report."""
    result_of = {layer: result for result in results for layer in result.plan.layers}
    weights = {result.plan: _with_basis(result) for result in results}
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
            x, rounding = unrounded(x)  # round after the permutation, so that the groups match the weight's
            if (x, result.order) not in permuted:
                order = insert_constant(layer, f"{name}.order", result.order)
                permuted[x, result.order] = insert(layer, qc.permute_channels.default, x, order, type=type_of(x))
            x = rounded(layer, permuted[x, result.order], rounding)
        rewrite_packed(layer, x, weights[result.plan])
    remove_dead(program.graph)


def _with_basis(result: Solved) -> Constant:
    """The packed weight, in its float weight's basis and then in act-order's."""
    basis, steps = result.plan.weight.basis, (BasisStep(Kind.PERMUTE, result.order.load()),) if result.order else ()
    return replace(result.packed, basis=basis and basis.then(inputs=steps))


def _report_entry(layer: Node, result: Solved, recipe: Recipe) -> Layer:
    name, (rows, columns) = layer_name(layer), result.packed.type.shape
    is_described = result.plan.tiers or isinstance(result.plan.format, TableEncoding)
    scheme = result.plan.format.describe() if is_described else str(result.plan.scheme)
    entry = Layer(
        name,
        (rows, columns),
        scheme,
        result.method.value,
        result.error,
        bits=8 * result.packed.nbytes / (rows * columns),
    )
    if layer.target is aten.embedding.default:
        return entry
    moments = recipe.context.moments.get(name)
    before = result.outliers if moments is None else statistics.outlier_ratio(moments)
    return replace(entry, outliers_before=before, outliers_after=result.outliers)
