"""Quantize float weights by the recipe's method, given their inputs, and store each result in the journal.

This is the numerical half of `quantize_linears`. It does not change the graph.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qcompile.algorithms.drift import corrected
from qcompile.algorithms.gptq import ActOrder, gptq
from qcompile.algorithms.hqq import hqq
from qcompile.algorithms.rtn import rtn
from qcompile.calibration import statistics
from qcompile.calibration.journal import Kept, Result
from qcompile.calibration.ranks import Ranks
from qcompile.errors import located_at
from qcompile.ir.encodings import PackedWeight
from qcompile.ir.interpreter import CPU, product
from qcompile.ir.nodes import layer_name
from qcompile.ir.program import Constant, TensorType
from qcompile.ir.weights import finite
from qcompile.passes.layer_grids import WeightPlan
from qcompile.passes.recipe import Method, Recipe
from qcompile.passes.solve_tables import tiered_table

_MEASURED_ROWS = 256  # a layer's error is measured on at most this many evenly spaced rows
_SAMPLING_DAMPING = 0.1  # times width / tokens, which is about the error of a Hessian estimated from a sample
_COARSE_BITS = 3  # at this many bits or fewer, a group's full range fits so badly that clipping is always searched
_SLAB = 1 << 22  # elements that are dequantized at a time
_LISTED = 8  # experts that a note names


@dataclass(frozen=True)
class Solved:
    """One quantized weight, with the figures that the report shows for it."""

    plan: WeightPlan
    packed: Constant
    method: Method
    order: Constant | None = None  # siblings hold the same object
    error: float | None = None
    outliers: float | None = None
    fallback: str | None = None

    @property
    def dequantized(self) -> Constant:
        """The quantized weight in float, with the source's shape and column order."""
        order, shape = self.order.load() if self.order else None, self.plan.weight.type.shape
        return Constant(self.plan.weight.type, lambda: _restored(self.packed.load(), order).view(shape))


class Moments(NamedTuple):
    """The Hessian of a layer's inputs, the number of tokens that it was averaged over, and their sinks."""

    hessian: Tensor | None = None
    tokens: int = 0
    sinks: Tensor | None = None

    @classmethod
    def of(cls, rows: Sequence[Tensor], recipe: Recipe, firsts: Tensor | None = None) -> "Moments":
        if not (tokens := statistics.token_count(rows, ranks := recipe.context.journal.ranks)):
            return cls()
        sinks = statistics.sinks(rows, rows[0][:0] if firsts is None else firsts, ranks)
        return cls(statistics.hessian(rows, ranks), tokens, sinks)


class Drift(NamedTuple):
    """Some linears' inputs in the quantized model, and how the original's values differ, for each batch."""

    rows: Sequence[Tensor]
    of_inputs: Sequence[Tensor]
    of_residual: Sequence[Tensor] | None  # to which the one linear's output is added

    def corrected(self, weight: Tensor, moments: Moments, ranks: Ranks) -> Tensor:
        if moments.hessian is None or moments.sinks is None:
            return weight
        weight = weight.float()
        if self.of_residual is None and len(weight) > weight.shape[1]:  # the cheaper order of the same product
            cross = product(weight, statistics.cross_moments(self.of_inputs, self.rows, ranks).T)
        else:
            drifts = [product(x, weight) for x in self.of_inputs]
            for drift, more in zip(drifts, self.of_residual or (), strict=False):
                drift += more
            cross = statistics.cross_moments(drifts, self.rows, ranks)
        return corrected(weight, cross, moments.hessian, moments.sinks, moments.tokens)


def solve(
    plans: list[WeightPlan], moments: Callable[[], Moments], recipe: Recipe, drift: Drift | None = None
) -> list[Solved]:
    """Quantize siblings that share a grid. Rows are independent, so they are stacked and share one factorisation."""

    def step() -> Result:
        hessian, weights = (measured := moments()).hessian, [_loaded(plan, recipe.context.device) for plan in plans]
        stacked = torch.cat(weights) if len(weights) > 1 else weights[0]
        stacked = drift.corrected(stacked, measured, recipe.context.journal.ranks) if drift else stacked
        weights = list(stacked.split([len(weight) for weight in weights]))
        with located_at(", ".join(plan.name for plan in plans)):
            whole, order, method, fallback = _round(stacked, measured, plans[0], recipe)
        outliers = None if hessian is None else statistics.outlier_ratio(hessian.diagonal())
        outcomes, sets, start = [], [], 0
        for weight in weights:
            # Indexing by a tensor copies, so that no two stored weights share memory.
            part = whole[torch.arange(start, start + len(weight), device=weight.device)] if len(plans) > 1 else whole
            start += len(weight)
            outcomes.append((method.value, _relative_error(weight, part, order, hessian), outliers, fallback))
            sets.append(part.tensors)
        return outcomes, [*sets, {} if order is None else {"order": order}]

    kept = recipe.context.journal.keep(step, plans[0].name)
    order = kept.tensors(len(plans)).get("order")
    shared_order = None if order is None else Constant.of(order)
    return [_solved(plan, kept, index, shared_order) for index, plan in enumerate(plans)]


def solve_table(plan: WeightPlan, rows: Sequence[Tensor], recipe: Recipe) -> Solved:
    """Quantize a tiered table. `rows` has its head's inputs for each batch, if it has a head and there is data."""

    def step() -> Result:
        weight = _loaded(plan, recipe.context.device)
        with located_at(plan.name):
            packed, hessian = tiered_table(plan, weight, rows, recipe)
        method = Method.RTN if hessian is None else Method.GPTQ
        outliers = None if hessian is None else statistics.outlier_ratio(hessian.diagonal())
        return [(method.value, _relative_error(weight, packed, None, hessian), outliers, None)], [packed.tensors]

    return _solved(plan, recipe.context.journal.keep(step, plan.name), 0, None)


def solve_experts(plan: WeightPlan, rows: Sequence[Tensor], chosen: Sequence[Tensor], recipe: Recipe) -> Solved:
    """Quantize each expert on the tokens routed to it. `rows` and `chosen` have one entry for each batch."""

    def step() -> Result:
        parts, errors, idle, scarce, methods = [], [], [], [], []
        for index, weight in enumerate(_loaded(plan, CPU)):
            weight = weight.to(recipe.context.device)
            own = [_sent_to(index, x, indices) for x, indices in zip(rows, chosen, strict=True)]
            hessian, tokens, _ = measured = Moments.of(own, recipe) if own else Moments()
            with located_at(plan.name):
                packed, _, method, fallback = _round(weight, measured, plan, recipe)
            parts.append(packed.to("cpu"))
            errors.append(_relative_error(weight, packed, None, hessian))
            methods.append(method)
            if own and not tokens:
                idle.append(index)
            elif fallback:
                scarce.append((index, fallback))
        notes = [f"{_experts(idle)} saw no calibration token, so each was rounded to nearest"] if idle else []
        notes += [f"for {_experts([index for index, _ in scarce])}, {scarce[0][1]}"] if scarce else []
        if recipe.act_order is ActOrder.GROUP:
            notes.append("its act-order is static, since all the experts read their inputs in one order")
        method = recipe.method if recipe.method in methods else methods[0]
        error = max((error for error in errors if error is not None), default=None)
        return [(method.value, error, None, "; ".join(notes) or None)], [parts[0].encoding.stack(parts).tensors]

    return _solved(plan, recipe.context.journal.keep(step, plan.name), 0, None)


def _sent_to(expert: int, rows: Tensor, chosen: Tensor) -> Tensor:
    """The rows that are routed to `expert`. Each row may have several entries in `chosen`."""
    return rows[(chosen.flatten() == expert).nonzero()[:, 0] // max(1, len(chosen) // max(1, len(rows)))]


def _experts(indices: list[int]) -> str:
    more = f" and {len(indices) - _LISTED} more" if len(indices) > _LISTED else ""
    return f"the expert{'s' * (len(indices) > 1)} {', '.join(map(str, indices[:_LISTED]))}{more}"


def _loaded(plan: WeightPlan, device: torch.device) -> Tensor:
    return finite(plan.weight.load().detach().to(device), plan.name)


def _solved(plan: WeightPlan, kept: Kept, index: int, order: Constant | None) -> Solved:
    planned = plan.format

    def load() -> PackedWeight:
        return planned.holding(kept.tensors(index))

    packed = Constant(TensorType((planned.rows, planned.columns), plan.weight.type.dtype), load, load().encoding)
    method, error, outliers, fallback = kept.data[index]
    return Solved(plan, packed, Method(method), order, error, outliers, fallback)


def _round(
    weight: Tensor, moments: Moments, plan: WeightPlan, recipe: Recipe
) -> tuple[PackedWeight, Tensor | None, Method, str | None]:
    """Run the recipe's method. Returns the packed weight, its column order, the method used and any fallback."""
    grid, method, (hessian, tokens, sinks) = plan.grid, recipe.method, moments
    clip = (recipe.clip or method in (Method.AWQ, Method.GPTQ) or grid.bits <= _COARSE_BITS) and grid.bits < 8
    if method is Method.GPTQ and hessian is not None:
        act_order = recipe.act_order
        is_safe = layer_name(plan.layers[0]) in recipe.safe_convolutions
        if (plan.is_table or plan.is_experts or is_safe) and act_order is ActOrder.GROUP:  # their columns stay put
            act_order = ActOrder.STATIC
        # Damping stands in for the inputs that were not sampled: other tokens, and a shared weight's other layers.
        scarcity, made_up = len(hessian) / max(tokens, 1), recipe.context.made_up_damping
        damping = _SAMPLING_DAMPING * scarcity + made_up * (1 + scarcity) + (len(plan.layers) > 1)
        hessian = hessian.diagonal_scatter(hessian.diagonal() + damping * hessian.diagonal().mean())
        solution = gptq(weight, hessian, grid, act_order, clip=clip, sinks=sinks)
        few = f"damping raised: {tokens} tokens are too few for {len(hessian)} inputs"
        scarce = few if scarcity > 1 and not made_up else None
        return solution.weight, solution.order, method if solution.solved else Method.RTN, solution.note or scarce
    if method is Method.HQQ and grid.float_zeros:
        return hqq(weight, grid), None, method, None
    if method is Method.HQQ and not plan.is_table:
        why = "rounded to nearest with a clip search: HQQ moves fractional zero points, and this scheme has none"
        return rtn(weight, grid, clip=True), None, Method.RTN, why
    packed = rtn(weight, grid, clip=clip, importance=None if hessian is None else hessian.diagonal())
    return packed, None, method if method is Method.AWQ and hessian is not None else Method.RTN, None


def _restored(packed: PackedWeight, order: Tensor | None) -> Tensor:
    """Dequantize a weight, and put its columns back in the source's order."""
    rows, columns = packed.encoding.rows, packed.encoding.columns
    result = next(iter(packed.tensors.values())).new_empty(rows, columns, dtype=torch.float32)
    places, step = slice(None) if order is None else order.argsort(), -(-_SLAB // columns)
    for start in range(0, len(result), step):
        result[start : start + step] = packed[start : start + step].dequantize()[:, places]
    return result


def _relative_error(weight: Tensor, packed: PackedWeight, order: Tensor | None, hessian: Tensor | None) -> float | None:
    """The output's relative error, or the weight's without a Hessian. `None` if the output is zero or overflows."""
    rows = slice(None, None, -(-len(weight) // _MEASURED_ROWS))
    exact = weight[rows].float()
    both = torch.stack([_restored(packed[rows], order) - exact, exact]) / exact.abs().max().clamp(min=1e-30)
    error, size = (both * (both if hessian is None else product(both, hessian))).sum((1, 2))
    ratio = (error.clamp(min=0) / size).sqrt()
    return ratio.item() if ratio.isfinite() else None
