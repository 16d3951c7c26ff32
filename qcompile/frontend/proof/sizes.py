"""Trials at other sizes. Export takes every dynamic size to be 2 or more, and follows one side of a branch on sizes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from qcompile.frontend.proof.comparison import Comparison, disagreement
from qcompile.ir.interpreter import CPU
from qcompile.ir.ops import aten
from qcompile.ir.program import Program, shape_of
from qcompile.ir.signature import Axis

Sizes = dict[sympy.Symbol, int]
Place = tuple[int, int]  # an axis, and its size in the example. Inputs that share both are taken to vary together

_MAX_BRANCHES_TRIED = 12
_LONG = 130
_LARGEST_TRIED = 1 << 12
_LARGEST_REAL = 1 << 24  # a bound beyond this is the range of an index, and no branch


@dataclass
class SizeTrials:
    """Compares graph and model at other sizes. Where they differ, `program` is changed to refuse those sizes."""

    program: Program
    comparison: Comparison
    finds_gaps: bool  # whether to ask if the model takes sizes that the graph refuses anyway
    limits: Mapping[int, int] = field(default_factory=dict)  # by axis, the largest size that a caller can have
    gaps: list[Sizes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.example = self.comparison.example
        self._sizes: Sizes = {}
        self._groups: dict[Place, list[sympy.Symbol]] = {}
        for node, x in zip(self.program.inputs, self.example, strict=True):
            for axis, size in enumerate(shape_of(node)):
                if getattr(size, "is_Symbol", False) and size not in self._sizes:
                    self._sizes[size] = x.shape[axis]
                    self._groups.setdefault((axis, x.shape[axis]), []).append(size)

    def run(self) -> list[str]:
        """Run the trials, and describe each gap in words."""
        gaps = [*self._ones(), *self._branches(), *(self._fixed_axes() if self.finds_gaps else ())]
        others = {symbol: size - 1 if size > 2 else size + 1 for symbol, size in self._sizes.items()}
        if others and self._is_captured(others) and self._differs(others, counts_refusal=False):
            raise disagreement(self.comparison.model, f"for {self._described(others)}")
        return list(dict.fromkeys(gaps))

    def _ones(self) -> Iterator[str]:
        """Try sizes of 1: each group of equal sizes, each member alone as in a broadcast, then all groups at once."""
        groups = [[x for x in group if not self._axis(x).low] for group in self._groups.values()]
        alone = [[symbol] for group in groups if len(group) > 1 for symbol in group]
        together = [[symbol for group in groups for symbol in group]] * (len(groups) > 1)
        for symbols in filter(None, [*groups, *alone, *together]):
            if any(self._axis(symbol).low for symbol in symbols):
                continue
            ones = dict.fromkeys(symbols, 1)
            trials = [(self._sizes | ones, symbols not in alone)]
            if symbols in groups and (large := self._with_large_rows(symbols)) != self._sizes:
                trials.append((large | ones, False))
            if sizes := next((trial[0] for trial in trials if self._differs(*trial)), None):
                if symbols in alone:  # only the broadcast is refused, so that a batch of 1 still runs the graph
                    self._refuse_broadcast(next(group for group in groups if symbols[0] in group))
                    yield f"{self._gap(sizes)}, broadcast against larger inputs"
                else:
                    self._change_axes(symbols[:1] if symbols in together else symbols, low=2)
                    yield self._gap(sizes)

    def _with_large_rows(self, fixed: Sequence[sympy.Symbol]) -> Sizes:
        """Sizes with long rows, to try at a batch of 1. Export misses a test of the length that only it reaches."""
        rows = {x: size for (axis, size), group in self._groups.items() if axis == 1 for x in group}
        large = self._sizes | {x: max(size, min(_LONG, self.limits.get(1, _LONG))) for x, size in rows.items()}
        return large if rows.keys().isdisjoint(fixed) and self._is_captured(large) else self._sizes

    def _branches(self) -> Iterator[str]:
        """Try the other side of each condition on sizes that tracing met."""
        tried: dict[tuple[int, ...], bool] = {}
        for condition, node in self._conditions():
            is_assumed = node is not None and node.meta["is_assumed"]
            if not (is_assumed or self.finds_gaps) or (sizes := self._violating(condition)) is None:
                continue
            if any(size > _LARGEST_TRIED and size > self._sizes[symbol] for symbol, size in sizes.items()):
                is_gap = not (is_assumed and self._ends_a_table(max(sizes.values())))
            else:
                if (key := tuple(sizes.values())) not in tried and len(tried) < _MAX_BRANCHES_TRIED:
                    tried[key] = self._differs(sizes, counts_refusal=True)
                is_gap = tried.get(key, is_assumed)
            if is_gap:
                if node:
                    node.meta["is_assumed"] = False
                yield self._gap(sizes)

    def _ends_a_table(self, size: int) -> bool:
        """Whether `size` is a table's length, less up to two special rows. Export tests that for every slice of one."""
        return any(0 <= length - size <= 2 for x in self.program.constants() for length in x.type.shape)

    def _fixed_axes(self) -> Iterator[str]:
        specs = self.program.signature.inputs
        owners = {(axis, size): x for x in specs[::-1] for axis, size in enumerate(x.shape) if isinstance(size, int)}
        for (axis, size), spec in owners.items():
            if not size:  # an empty axis has nothing to cut or repeat
                continue
            for other in {size - 1, size + 1} if self._can_grow else {size - 1}:
                inputs = [_resized(x, {axis: other}) if size in x.shape[axis : axis + 1] else x for x in self.example]
                if other > 0 and self.comparison.expect(self.comparison.original, inputs) is not None:
                    self.gaps.append({})
                    yield f"another size than {size} on axis {axis} of {spec.name}"
                    break

    @property
    def _can_grow(self) -> bool:
        """Whether sizes above the example's are safe to try. On a GPU, an index past a table ends the process."""
        return self.comparison.device == CPU

    def _conditions(self) -> Iterator[tuple[Any, Node | None]]:
        for symbol in self._sizes:
            if (axis := self._axis(symbol)).low > 2:
                yield sympy.Ge(symbol, axis.low), None
            if axis.high is not None:
                yield sympy.Le(symbol, axis.high), None
        for node in self.program.find(aten._assert_scalar.default):
            if node.meta["condition"].free_symbols <= self._sizes.keys():
                yield node.meta["condition"], node

    def _violating(self, condition: Any) -> Sizes | None:
        """Sizes that break the condition, with one group changed by as little as will do."""
        numbers = {abs(int(number)) for number in condition.atoms(sympy.Integer)} | set(self._sizes.values())
        for (axis, size), group in self._groups.items():
            if condition.free_symbols.isdisjoint(group):
                continue
            largest = self.limits.get(axis, _LARGEST_REAL) if self._can_grow else size
            near = {number + step for number in numbers for step in (-1, 0, 1)} | set(range(size - 3, size + 4))
            for other in sorted((x for x in near if 1 < x <= largest), key=lambda x: abs(x - size)):
                if _holds(condition, sizes := self._sizes | dict.fromkeys(group, other)) is False:
                    return sizes
        return None

    def _is_captured(self, sizes: Sizes) -> bool:
        is_larger = any(size > self._sizes[symbol] for symbol, size in sizes.items())
        kept = (condition for condition, node in self._conditions() if not (node and node.meta["is_assumed"]))
        return (self._can_grow or not is_larger) and all(_holds(condition, sizes) for condition in kept)

    def _differs(self, sizes: Sizes, counts_refusal: bool) -> bool:
        shapes = zip(self.example, self._shapes(sizes), strict=True)
        inputs = [_resized(x, dict(enumerate(map(int, shape)))) for x, shape in shapes]
        if self.program.signature.language_model:
            # Each repeat has its tokens at other positions, or rounding would decide between equal keys in a top-k.
            slots = torch.arange(inputs[0].shape[1], device=inputs[0].device)
            inputs[0] = inputs[0][:, (slots + slots // (period := self.example[0].shape[1])) % period]
        if (actual := self.comparison.run(inputs)) is None and not counts_refusal:
            return False
        expected = self.comparison.expect(self.comparison.original, inputs)
        return expected is not None and not self.comparison.agree(actual, expected)

    def _shapes(self, sizes: Sizes) -> list[list[int]]:
        shapes = map(shape_of, self.program.inputs)
        return [[size if isinstance(size, int) else size.xreplace(sizes) for size in shape] for shape in shapes]

    def _axis(self, symbol: sympy.Symbol) -> Axis:
        axes = (size for spec in self.program.signature.inputs for size in spec.shape if isinstance(size, Axis))
        return next(axis for axis in axes if axis.name == str(symbol))

    def _change_axes(self, symbols: Sequence[sympy.Symbol], low: int) -> None:
        signature, axes = self.program.signature, list(map(self._axis, symbols))
        shapes = (tuple(replace(x, low=low) if x in axes else x for x in spec.shape) for spec in signature.inputs)  # type: ignore[type-var]
        inputs = tuple(replace(spec, shape=shape) for spec, shape in zip(signature.inputs, shapes, strict=True))
        self.program.signature = replace(signature, inputs=inputs)

    def _refuse_broadcast(self, symbols: Sequence[sympy.Symbol]) -> None:
        shapes, signature = map(shape_of, self.program.inputs), self.program.signature
        axes = tuple(
            (index, axis) for index, shape in enumerate(shapes) for axis, x in enumerate(shape) if x in symbols
        )
        self.program.signature = replace(signature, no_broadcast=tuple(dict.fromkeys([*signature.no_broadcast, axes])))

    def _gap(self, sizes: Sizes) -> str:
        self.gaps.append(sizes)
        return f"sizes such as {self._described(sizes)}"

    def _described(self, sizes: Sizes) -> str:
        pairs = zip(self.program.signature.inputs, self._shapes(sizes), self.example, strict=True)
        changed = [f"{spec.name} {shape}" for spec, shape, x in pairs if shape != list(x.shape)]
        return changed[0] if changed else "the example's"


def _holds(condition: Any, sizes: Sizes) -> bool | None:
    try:
        return bool(condition.xreplace({symbol: sympy.Integer(size) for symbol, size in sizes.items()}))
    except (ArithmeticError, AssertionError, TypeError):  # as where a size that it divides by comes to 0
        return None


def _resized(x: Tensor, sizes: Mapping[int, int]) -> Tensor:
    """Cut or repeat `x` to the given size along each given axis."""
    for axis, size in sizes.items():
        x = x.index_select(axis, torch.arange(size, device=x.device) % x.shape[axis]) if size != x.shape[axis] else x
    return x
