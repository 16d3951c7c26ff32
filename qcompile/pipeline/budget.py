"""`size=`: choose each layer's and each table's bits, so that the model fits and its output moves the least."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

import networkx
import torch

from qcompile.algorithms import tiers
from qcompile.algorithms.allocation import Option, Sensitivity, allocate
from qcompile.algorithms.gptq import ActOrder
from qcompile.algorithms.grid import Grid
from qcompile.algorithms.rtn import rtn
from qcompile.errors import QCompileError
from qcompile.formats.external.limits import Limits
from qcompile.ir.encodings import Encoding, GroupedEncoding, LookupEncoding, TieredEncoding, TrellisEncoding
from qcompile.ir.nodes import args_of, layer_name
from qcompile.ir.ops import qc
from qcompile.ir.program import Program, shape_of
from qcompile.passes.layer_grids import TABLE_BITS, WeightPlan, can_be_tiered, may_take_trellis, plan_weights
from qcompile.passes.order import FLOAT_PASSES
from qcompile.passes.recipe import Method, Recipe, Requirements, Rotation
from qcompile.report import Choice, Report, megabytes
from qcompile.scheme import FLOAT_BITS, Scheme

_Settings = TypeVar("_Settings", bound=Requirements)
Level = Scheme | float  # a float is a table's bits, from `TABLE_BITS`

_TRELLIS_ERROR, _INTEGER_ERROR = 1.6, 2.0  # squared and relative, on a Gaussian, over `4^-bits`
_QUICK_BITS = 5  # a wider trellis decodes at half the speed of integers
_LONG_GROUP = 512  # rotated rows are so even that shorter groups do not pay for their scales


@dataclass(frozen=True)
class _Group:
    """Layers that get one level: those that share a weight, and siblings, which one kernel runs."""

    names: tuple[str, ...]
    levels: Sequence[Level]
    formats: list[dict[WeightPlan, Encoding]] = field(default_factory=list)  # at each level

    def sizes(self) -> list[int]:
        return [sum(x.nbytes for x in formats.values()) for formats in self.formats]


@dataclass(frozen=True)
class Budget:
    """The levels that are open to a model's layers, and what they take."""

    groups: Sequence[_Group]
    recipe: Recipe
    fixed: int = 0  # the bytes of all else

    @classmethod
    def of(
        cls, programs: Sequence[Program], recipe: Recipe, limits: Limits | None, measure: Callable[[Recipe], int]
    ) -> Self:
        """List the choices within a target's `limits`. `measure` gives the bytes of the whole model in a dry run."""
        programs = [program.copy() for program in programs]
        for program in programs:
            for step in FLOAT_PASSES:  # R1 may untie a table
                step(program, replace(recipe, scale=False))
        chosen = recipe.exceptions.keys() - recipe.safe_convolutions
        plans = [x for x in _plans(programs, recipe) if chosen.isdisjoint(map(layer_name, x.layers))]
        groups = [_Group(names, _levels(some, recipe, limits)) for names, some in _linked(plans, limits)]
        budget, owners = cls(groups, recipe), {name: group for group in groups for name in group.names}
        for index in range(max((len(group.levels) for group in groups), default=0)):
            for group in (group for group in groups if index < len(group.levels)):
                group.formats.append({})
            for plan in _plans(programs, budget.applied(recipe, [min(index, len(x.levels) - 1) for x in groups])):
                if (owner := owners.get(layer_name(plan.layers[0]))) and index < len(owner.levels):
                    owner.formats[index][plan] = plan.format
        whole = measure(budget.applied(recipe, [0] * len(groups))) + sum(_vectors(x, recipe) for x in programs)
        return replace(budget, fixed=whole - sum(group.sizes()[0] for group in groups))

    @property
    def reach(self) -> tuple[int, int]:
        """The smallest size and the largest."""
        low, high = (self.fixed + sum(extreme(group.sizes()) for group in self.groups) for extreme in (min, max))
        return low, high

    @property
    def names(self) -> set[str]:
        return {name for group in self.groups for name in group.names}

    @property
    def tables(self) -> set[str]:
        return {name for x in self.groups if any(plan.is_table for plan in x.formats[0]) for name in x.names}

    def check(self, size: int) -> None:
        if size < (least := self.reach[0]):
            raise QCompileError(
                f"size={size:,} bytes is too small: the least for this model and these options is {least:,} bytes "
                f"({megabytes(least):,.2f} MB). Raise size"
                + (", or leave out ignore and overrides." if self.recipe.exceptions.keys() - self.names else ".")
            )

    def losses(self, found: Mapping[str, Sensitivity], *, is_guess: bool = False) -> list[list[float]]:
        """Each group's loss at each level. A group that no gradient reached gets the median for each of its weights.

        With `is_guess`, the inputs were not real ones. Those vary more, so GPTQ's gain and any loss below the median
        count only half, in their logarithms.
        """
        measured = [[self._loss(x, i, found, is_guess) for i in range(len(x.levels))] for x in self.groups]
        even = [[self._loss(group, i, None) for i in range(len(group.levels))] for group in self.groups]
        ratios = [x[-1] / y[-1] for x, y in zip(measured, even, strict=True) if x[-1] > 0]
        typical = sorted(ratios)[len(ratios) // 2] if ratios else 1.0
        for own, usual in zip(measured, even, strict=True) if is_guess else ():
            if 0 < (ratio := own[-1] / usual[-1] / typical) < 1:
                own[:] = [loss / ratio**0.5 for loss in own]
        return [x if x[-1] > 0 else [typical * loss for loss in y] for x, y in zip(measured, even, strict=True)]

    def choose(self, size: int, losses: Sequence[Sequence[float]]) -> list[int]:
        """The index of each group's level."""
        pairs = zip(self.groups, losses, strict=True)
        return allocate([list(map(Option, group.sizes(), each)) for group, each in pairs], size - self.fixed)

    def size_of(self, indices: Sequence[int]) -> int:
        return self.fixed + sum(group.sizes()[index] for group, index in zip(self.groups, indices, strict=True))

    def applied(self, settings: _Settings, indices: Sequence[int]) -> _Settings:
        levels = {name: x.levels[index] for x, index in zip(self.groups, indices, strict=True) for name in x.names}
        schemes = {name: level for name, level in levels.items() if isinstance(level, Scheme)}
        tables = {name: level for name, level in levels.items() if not isinstance(level, Scheme)}
        return replace(settings, exceptions={**settings.exceptions, **schemes}, table_bits=tables)

    def explain(self, size: int, indices: Sequence[int], basis: str, report: Report) -> None:
        """Say what was chosen. `basis` is what the choice rests on."""
        weights: Counter[str] = Counter()
        for group, index in zip(self.groups, indices, strict=True):
            for plan, stored in group.formats[index].items():
                bits = 8 * stored.nbytes / plan.weight.numel
                level = f"{bits:.1f} bits in tiers" if plan.tiers else f"{plan.grid.bits} bits"
                level = stored.describe() if isinstance(stored, LookupEncoding) else level
                weights[level] += plan.weight.numel
        shares = ", ".join(f"{count / weights.total():.0%} at {level}" for level, count in sorted(weights.items()))
        report.choices.append(
            Choice(f"the bits for {size / 1e6:,.2f} MB", True, f"{shares or 'none to choose'}, {basis}")
        )

    def _loss(
        self, group: _Group, index: int, found: Mapping[str, Sensitivity] | None, is_guess: bool = False
    ) -> float:
        """A group's loss at one level. With no sensitivities, every weight counts alike."""
        total = 0.0
        for plan, stored in group.formats[index].items():
            assert isinstance(stored, GroupedEncoding | TieredEncoding)
            error = (_TRELLIS_ERROR if isinstance(stored, TrellisEncoding) else _INTEGER_ERROR) / 4**stored.bits
            error = _gaussian_error(plan.grid) if isinstance(stored, LookupEncoding) else error
            if found is None:
                total += plan.weight.numel * _INTEGER_ERROR / 4 ** (8 * stored.nbytes / plan.weight.numel)
                continue
            for known in (found[name] for name in dict.fromkeys(map(layer_name, plan.layers)) if name in found):
                if isinstance(stored, TieredEncoding) and len(known.rows) == stored.rows:
                    # The rows are ranked without these tokens, since other text has others.
                    ranked = tiers.prior(stored.rows, self.recipe.context.foreign_tokens(), known.rows.device)
                    likely = tiers.likely_rows(ranked, stored.likely_rows)
                    total += error * float(torch.where(likely, known.rows / 4**stored.low_bits, known.rows).sum())
                else:
                    is_solved = self.recipe.method is Method.GPTQ and not plan.is_table
                    left = float(known.rows.sum()) if is_solved else known.plain
                    total += error * ((left * known.plain) ** 0.5 if is_guess else left)
        return total


@functools.cache
def _gaussian_error(grid: Grid) -> float:
    """The squared and relative error of rounding a Gaussian."""
    noise = torch.randn(32, 1024, generator=torch.Generator().manual_seed(0), device="cpu")
    return float((rtn(noise, grid, clip=True).dequantize() - noise).square().mean())


def _plans(programs: Sequence[Program], recipe: Recipe) -> list[WeightPlan]:
    return [plan for program in programs for plan in plan_weights(program, recipe)]


def _linked(plans: Sequence[WeightPlan], limits: Limits | None) -> list[tuple[tuple[str, ...], list[WeightPlan]]]:
    """Group the plans that must have one level, with their layers' names."""
    sets = networkx.utils.UnionFind()
    for plan in plans:
        is_apart = plan.is_table or plan.is_experts or (limits and not limits.served)  # llama.cpp stacks no siblings
        inputs: list[Hashable] = [] if is_apart else [args_of(linear)[0] for linear in plan.linears]
        if plan.is_experts and limits and limits.served:  # vLLM has one scheme for all the matrices of a mixture
            inputs = [layer_name(plan.layers[0]).rpartition(".")[0]]
        sets.union(
            plan, plan.weight, *map(layer_name, plan.layers), *inputs, *[limits] * bool(limits and limits.one_scheme)
        )
    found: dict[Hashable, list[WeightPlan]] = {}
    for plan in plans:
        found.setdefault(sets[plan], []).append(plan)
    return [(tuple({layer_name(x): None for plan in some for x in plan.layers}), some) for some in found.values()]


def _levels(plans: Sequence[WeightPlan], recipe: Recipe, limits: Limits | None) -> Sequence[Level]:
    scheme, has_table = recipe.scheme, any(plan.is_table for plan in plans)
    assert scheme
    shapes = [(plan.format.rows, plan.format.columns) for plan in plans]
    if scheme.is_gguf:
        k, iq4 = (replace(scheme, bits=4, group_size=32, encoding=name) for name in ("k", "iq4"))
        return [k.with_bits(2), k.with_bits(3), iq4, k, k.with_bits(5), k.with_bits(6), k.with_bits(8)]
    if scheme.encoding in ("fp8", "nvfp4", "mxfp4") and not has_table:
        # vLLM runs no FP8 experts on float inputs.
        takes_fp8 = not limits or (limits.holds("fp8") and not any(plan.is_experts for plan in plans))
        return [scheme, Scheme(encoding="fp8")] if takes_fp8 and scheme.encoding != "fp8" else [scheme]
    if limits and (held := limits.integers):
        widths = sorted(held.served_bits or held.widths)
        if held.whole_words:
            widths = [bits for bits in widths if not any(size * bits % 32 for shape in shapes for size in shape)]
        if scheme.activation_bits < FLOAT_BITS:  # which the formats take only at these widths
            return [replace(scheme, bits=4, encoding="int"), replace(scheme, bits=8, group_size=None, encoding="int")]
        symmetric = {bits: scheme.symmetric or limits.wants_symmetric(bits) for bits in widths}
        return [replace(scheme, bits=bits, symmetric=symmetric[bits], encoding="int") for bits in widths]
    if has_table and all(can_be_tiered(*shape) for shape in shapes):
        return TABLE_BITS
    is_plain = has_table or not recipe.safe_convolutions.isdisjoint(map(layer_name, plans[0].layers))
    scheme = Scheme(group_size=scheme.as_int8().group_size, symmetric=scheme.symmetric) if is_plain else scheme
    levels = [
        replace(scheme, bits=bits, symmetric=scheme.symmetric or bits == 8, encoding="int") for bits in range(2, 9)
    ]
    if not is_plain and (scheme.encoding == "trellis" or may_take_trellis(scheme, recipe)):
        group_size = scheme.group_size
        if group_size == Scheme().group_size and {Rotation.R4, Rotation.ONLINE} <= recipe.rotations:
            group_size = _LONG_GROUP if shapes[0][1] >= 2 * _LONG_GROUP else None
        widest = TrellisEncoding.BITS[-1] if scheme.encoding == "trellis" else _QUICK_BITS
        coded = [replace(scheme, bits=bits, group_size=group_size, encoding="trellis") for bits in range(2, widest + 1)]
        levels[: len(coded)] = coded
    return levels


def _vectors(program: Program, recipe: Recipe) -> int:
    """A bound on the bytes that a dry run leaves out: channel scales that no gain takes in, and act-order's orders."""
    plans = plan_weights(program, recipe)
    inputs = sum(shape_of(x)[-1] for x in {args_of(linear)[0] for plan in plans for linear in plan.linears})
    bare = sum(shape_of(norm)[-1] for norm in program.find(qc.norm.default) if args_of(norm)[1] is None)
    scales = program.dtype.itemsize * (inputs if recipe.self_contained else bare)
    return scales * recipe.scale + 4 * inputs * (recipe.act_order is ActOrder.GROUP)
