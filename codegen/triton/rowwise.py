"""Generate one kernel for a run of ATen ops that keep within a token: a router, a clamped gate, the gates of a scan.

The spec is those ops for one token, so every shape in it is static. A value is never stored: its element at a flat
index is an expression of its operands' elements, and a view only changes the index. A reduction cannot be written so.
It is a *pass* of its own, which leaves its few results in scratch memory for the later passes of the same program.
"""

import itertools
import math
import re
import string
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

from qcompile.codegen.triton import formulas
from qcompile.codegen.triton.platform import Platform
from qcompile.codegen.triton.source import Source, power_of_two, render
from qcompile.codegen.triton.stage import warps_for
from qcompile.ir.ops import Activation, aten, qc

_FLOAT, _INTEGER, _BOOLEAN = "tl.float32", "tl.int64", "tl.int1"
_KINDS = {
    **dict.fromkeys((torch.float32, torch.float16, torch.bfloat16), _FLOAT),
    **dict.fromkeys((torch.int64, torch.int32), _INTEGER),
    torch.bool: _BOOLEAN,
}
_SHARED_CHUNK = 1024  # elements for each program, where no pass keeps a token in one
_CHUNK = 4096  # elements at a time, in a program that has a whole token
_LONGEST_ROW = 16384  # of a reduction, which holds it in registers
_MOST_TERMS = 16  # of a sum or a scatter that is written out
_MOST_PICKS = 64  # of a top-k
_FEW_SUMS = 256  # are better made by a pass


class NoKernelError(Exception):
    """The generator has no rule for an op, or for its arguments."""


@dataclass(frozen=True)
class Ref:
    """An op of the same spec, by its number."""

    number: int


class Op(NamedTuple):
    """One value of one token. Every view is an `as_strided` of its operand's contiguous elements."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    target: Any = None  # `None` for an input
    arguments: tuple[tuple[str, Any], ...] = ()  # by name, with a `Ref` for each tensor and a tuple for each list
    result: int | None = None  # which, if the target has several
    is_shared: bool = False  # an input that is the same for all tokens

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class RowwiseSpec:
    """Ops in order, and those that the kernel stores. Inputs and outputs have a contiguous row for each token."""

    ops: tuple[Op, ...]
    outputs: tuple[Ref, ...]

    @property
    def inputs(self) -> list[Op]:
        return [op for op in self.ops if op.target is None]


class RowwiseKernel(NamedTuple):
    """A kernel whose pointers are the spec's inputs, then its outputs, then any float32 scratch."""

    source: Source
    programs: int  # for each token
    scratch: int  # elements for each token


@cache
def can_generate(spec: RowwiseSpec) -> bool:
    try:
        _Writer(spec)
    except NoKernelError:
        return False
    return True


@cache
def rowwise_kernel(spec: RowwiseSpec, platform: Platform) -> RowwiseKernel:
    writer = _Writer(spec)
    names = [op.target.overloadpacket.__name__.strip("_") for op in spec.ops if op.target]
    telling = [name for name in dict.fromkeys(names) if name not in ("as_strided", "to_copy")]
    source = render(
        "rowwise",
        "_".join(["rowwise", *telling[:4], str(max(spec.ops[x.number].size for x in spec.outputs))]),
        platform,
        [names],
        {name: torch.uint8 if dtype == torch.bool else dtype for name, (dtype, _) in writer.pointers.items()},
        [],
        warps_for(writer.largest_tile, 8),
        rows={name: size for name, (_, size) in writer.pointers.items() if size},
        lines=writer.lines,
        called=set(re.findall(r"(\w+)\(", "\n".join(writer.lines))),
        activations=[kind.value for kind in Activation],
    )
    return RowwiseKernel(source, writer.programs, writer.scratch)


class _At(NamedTuple):
    """Flat indices into a value, and which of them are in bounds: the names of two tensors of one shape."""

    flat: str
    live: str


class _Writer:
    """Writes the body of a spec's kernel. May raise `NoKernelError`."""

    def __init__(self, spec: RowwiseSpec) -> None:
        if not all(op.dtype in _KINDS and 0 < op.size < 2**31 for op in spec.ops):
            raise NoKernelError
        self._ops, self._names = spec.ops, itertools.count()
        self._body: list[str] = []  # of the pass being written
        self._known: dict[object, str] = {}  # the names of what it has computed
        self._passes: dict[object, int] = {}  # where in the scratch memory each reduction's results begin
        self.lines: list[str] = []
        self.scratch, self.programs, self.largest_tile = 0, 1, 1
        self.pointers = {  # each one's type, and its elements for each token
            f"x{number}": (op.dtype, 0 if op.is_shared else op.size)
            for number, op in enumerate(spec.ops)
            if op.target is None
        }
        outputs = {f"out{number}": ref for number, ref in enumerate(spec.outputs)}
        self.pointers |= {name: (self._op(ref).dtype, self._op(ref).size) for name, ref in outputs.items()}
        for size in dict.fromkeys(self._op(ref).size for ref in spec.outputs):
            self._store({name: ref for name, ref in outputs.items() if self._op(ref).size == size}, size)
        if self.scratch:
            self.pointers["scratch"] = torch.float32, self.scratch

    def _op(self, ref: Ref) -> Op:
        return self._ops[ref.number]

    def _let(self, expression: str, prefix: str = "v") -> str:
        """Give an expression a name in the current pass."""
        if not expression.isidentifier() and expression not in self._known:
            self._known[expression] = name = f"{prefix}{next(self._names)}"
            self._body.append(f"{name} = {expression}")
        return self._known.get(expression, expression)

    @contextmanager
    def _apart(self) -> Iterator[list[str]]:
        """Write another pass, which comes before the current one."""
        outer, (self._body, self._known) = (self._body, self._known), ([], {})
        yield self._body
        self._body, self._known = outer

    def _store(self, outputs: dict[str, Ref], size: int) -> None:
        is_whole = any(map(self._is_pass, self._ops))  # programs cannot share a token, or each would repeat the passes
        chunk, start = min(power_of_two(size), _CHUNK if is_whole else _SHARED_CHUNK), f"start{next(self._names)}"
        with self._apart() as body:
            index = self._let(f"{start} + tl.arange(0, {chunk})", "i")
            at = _At(index, self._let(f"{index} < {size}", "live"))
            for name, ref in outputs.items():
                body.append(f"tl.store({name} + {index}, {self._at(ref, at)}.to({name}.dtype.element_ty), {at.live})")
        if is_whole:
            self._add_pass([f"for {start} in range(0, {size}, {chunk}):"], body, chunk)
        else:
            self._add_pass([f"{start} = tl.program_id(1) * {chunk}", f"if {start} < {size}:"], body, chunk)
            self.programs = max(self.programs, -(-size // chunk))

    def _add_pass(self, opening: list[str], body: list[str], tile: int) -> None:
        self.lines += ["", *opening, *(f"    {line}" for line in body)]
        self.largest_tile = max(self.largest_tile, tile)

    def _is_pass(self, op: Op) -> bool:
        rule = _RULES.get(getattr(op.target, "overloadpacket", None))
        return rule in (_Writer._softmax, _Writer._norm, _Writer._top) or (
            rule is _Writer._total and not self._is_written_out(op)
        )

    def _at(self, ref: Ref, at: _At, kind: str | None = None) -> str:
        """Name the elements of a value, in the widest type of its kind, or in `kind`."""
        op = self._op(ref)
        if (ref, at) not in self._known:
            if op.target is None:
                loaded = f"tl.load(x{ref.number} + {at.flat}, {at.live}, 0)"
                name = self._let(f"{loaded} != 0" if op.dtype == torch.bool else f"{loaded}.to({_KINDS[op.dtype]})")
            else:
                rule = _RULES.get(op.target.overloadpacket, _Writer._pointwise)
                name = self._let(rule(self, op, at, dict(op.arguments)))
                if op.dtype.itemsize == 2 and rule not in _MOVES:  # as torch rounds each op's result
                    name = self._let(f"{name}.to({str(op.dtype).replace('torch.', 'tl.')}).to({_FLOAT})")
            self._known[ref, at] = name
        name = self._known[ref, at]
        if kind in (None, _KINDS[op.dtype]):
            return name
        return self._let(f"{name} != 0" if kind == _BOOLEAN else f"{name}.to({kind})")

    def _strided(self, at: _At, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> _At:
        """Turn flat indices into `shape` into those that `strides` give."""
        axes: list[tuple[int, int]] = []  # from the last, with neighbours merged where their strides allow
        for size, stride in zip(reversed(shape), reversed(strides), strict=True):
            if axes and stride == math.prod(axes[-1]):
                axes[-1] = axes[-1][0] * size, axes[-1][1]
            elif size > 1:
                axes.append((size, stride))
        terms, below = [str(offset)] * bool(offset), 1
        for number, (size, stride) in enumerate(axes, 1):
            steps = f" // {below}" * (below > 1), f" % {size}" * (number < len(axes)), f" * {stride}" * (stride > 1)
            terms[:0] = [at.flat + "".join(steps)] * bool(stride)
            below *= size
        is_constant = not any(stride for _, stride in axes)
        return _At(self._let(" + ".join([f"{at.flat} * 0"] * is_constant + terms), "i"), at.live)

    def _along(self, at: _At, shape: Sequence[int], axis: int) -> str:
        """The place along `axis` of flat indices into `shape`."""
        return self._strided(at, shape, [int(i == axis % len(shape)) for i in range(len(shape))]).flat

    def _moved(self, at: _At, shape: Sequence[int], source: Sequence[int], axis: int, place: str | int) -> _At:
        """Indices into the shape `source` that lie where those into `shape` do, but at `place` along `axis`."""
        strides = _contiguous(source)
        stride, strides[axis] = strides[axis], 0
        start = self._strided(at, shape, strides)
        return start._replace(flat=self._let(f"{start.flat} + {place} * {stride}", "i")) if place else start

    def _operand(self, x: Any, op: Op, at: _At, kind: str) -> str:
        """A number, or a value that broadcasts to the shape of `op`."""
        if isinstance(x, Ref):
            shape = (1,) * (len(op.shape) - len(self._op(x).shape)) + self._op(x).shape
            strides = [stride * (size > 1) for size, stride in zip(shape, _contiguous(shape), strict=True)]
            return self._at(x, self._strided(at, op.shape, strides), kind)
        if not isinstance(x, int | float) or (kind == _INTEGER and not math.isfinite(x)):
            raise NoKernelError
        number = {_FLOAT: float, _INTEGER: int, _BOOLEAN: bool}[kind](x)
        return repr(number) if math.isfinite(number) else f'float("{number}")'

    def _pointwise(self, op: Op, at: _At, named: dict[str, Any]) -> str:
        packet, kind = op.target.overloadpacket, _KINDS[op.dtype]
        if packet is aten.clamp and None in (named["min"], named["max"]):
            packet = aten.clamp_max if named["min"] is None else aten.clamp_min
        if packet in formulas.COMPARISONS:
            operands = named["self"], named["other"]
            is_float = any(
                self._op(x).dtype.is_floating_point if isinstance(x, Ref) else type(x) is float for x in operands
            )
            formula, kind = formulas.COMPARISONS.get(packet), _FLOAT if is_float else _INTEGER
        elif packet is aten.pow and kind == _FLOAT:
            formula = formulas.POWERS.get(named["exponent"])
        elif packet is qc.activation:
            formula = f"{Activation(named['kind']).value}({{x}})" if kind == _FLOAT else None
        else:
            own = formulas.LOGIC if kind == _BOOLEAN else formulas.ARITHMETIC
            formula = (own | formulas.CHOICES | (formulas.CURVES if kind == _FLOAT else {})).get(packet)
        if formula is None or named.get("alpha", 1) != 1 or named.get("rounding_mode"):
            raise NoKernelError
        fields = dict.fromkeys(field for _, field, _, _ in string.Formatter().parse(formula) if field)
        kinds = {name: _BOOLEAN if name in ("condition", "mask") else kind for name in fields}
        return formula.format_map({name: self._operand(named.get(name), op, at, x) for name, x in kinds.items()})

    def _fill(self, op: Op, at: _At, named: dict[str, Any]) -> str:
        number = named.get("fill_value", op.target.overloadpacket is aten.ones_like)
        return f"tl.full({at.flat}.shape, {self._operand(number, op, at, _KINDS[op.dtype])}, {_KINDS[op.dtype]})"

    def _view(self, op: Op, at: _At, named: dict[str, Any]) -> str:
        return self._at(named["self"], self._strided(at, op.shape, named["stride"], named["storage_offset"]))

    def _join(self, op: Op, at: _At, named: dict[str, Any]) -> str:
        """`cat`, or `stack`."""
        axis, start, result = named["dim"] % len(op.shape), 0, ""
        place = self._along(at, op.shape, axis)
        for part in named["tensors"]:
            shape = list(op.shape)
            shape[axis] = self._op(part).size * op.shape[axis] // op.size
            is_here = self._let(f"{at.live} & ({place} >= {start}) & ({place} < {start + shape[axis]})", "live")
            inside = self._moved(at, op.shape, shape, axis, f"({place} - {start})")._replace(live=is_here)
            value = self._at(part, inside, _KINDS[op.dtype])
            result, start = (
                self._let(f"tl.where({is_here}, {value}, {result})") if result else value,
                start + shape[axis],
            )
        return result

    def _repeat(self, op: Op, at: _At, named: dict[str, Any]) -> str:
        if op.target is not aten.repeat_interleave.self_int or (axis := named["dim"]) is None:
            raise NoKernelError
        place = f"{self._along(at, op.shape, axis)} // {int(named['repeats'])}"
        return self._at(named["self"], self._moved(at, op.shape, self._op(named["self"]).shape, axis, place))

    def _within(self, place: str, size: int) -> str:
        """Clamp an index that was read from memory, so that no load leaves its tensor."""
        return self._let(f"tl.minimum(tl.maximum({place}, 0), {size - 1}).to(tl.int32)", "i")

    def _gather(self, op: Op, at: _At, named: dict[str, Any]) -> str:
        x, axis = named["self"], named["dim"]
        place = self._within(self._at(named["index"], at), self._op(x).shape[axis])
        return self._at(x, self._moved(at, op.shape, self._op(x).shape, axis, place))

    def _lookup(self, op: Op, at: _At, named: dict[str, Any]) -> str:
        """`table[indices]`, as experts' biases are chosen."""
        table, indices = (named["self"], named["indices"]) if "self" in named else (named["weight"], [named["indices"]])
        if len(indices) != 1 or _KINDS[self._op(indices[0]).dtype] != _INTEGER or not self._op(table).is_shared:
            raise NoKernelError
        rows = self._op(table).shape[0]
        shape = self._op(indices[0]).size, self._op(table).size // rows
        row = self._at(indices[0], self._strided(at, shape, (1, 0)))
        row = self._within(f"tl.where({row} < 0, {row} + {rows}, {row})", rows)
        return self._at(table, self._moved(at, shape, (rows, shape[1]), 0, row))

    def _scatter(self, op: Op, at: _At, named: dict[str, Any]) -> str:
        axis, shape, kind = named["dim"] % len(op.shape), self._op(named["index"]).shape, _KINDS[op.dtype]
        is_whole = all(a == b for i, (a, b) in enumerate(zip(shape, op.shape, strict=True)) if i != axis)
        if "reduce" in named or shape[axis] > _MOST_TERMS or not is_whole:
            raise NoKernelError
        result, place = self._at(named["self"], at), self._along(at, op.shape, axis)
        for term in range(shape[axis]):
            index = self._at(named["index"], self._moved(at, op.shape, shape, axis, term))
            if source := named.get("src"):
                value = self._at(source, self._moved(at, op.shape, self._op(source).shape, axis, term))
            else:
                value = self._operand(named["value"], op, at, kind)
            result = self._let(f"tl.where({index} == {place}, {value}, {result})")
        return result

    def _rope(self, op: Op, at: _At, named: dict[str, Any]) -> str:
        x, width = named["x"], op.shape[-1]
        if self._op(x).shape != op.shape or _KINDS[op.dtype] != _FLOAT:
            raise NoKernelError
        place = self._along(at, op.shape, -1)
        partner = self._at(x, self._moved(at, op.shape, op.shape, -1, f"({place} + {width // 2}) % {width}"), _FLOAT)
        own, cos, sin = (self._operand(named[name], op, at, _FLOAT) for name in ("x", "cos", "sin"))
        return f"{own} * {cos} + tl.where({place} < {width // 2}, -{partner}, {partner}) * {sin}"

    def _reduced(
        self, key: object, x: Ref, axis: int, formula: Callable[[str, _At], Iterator[str]], count: int = 1
    ) -> int:
        """Write the pass that gives `count` results for each row of `x` along `axis`. Returns their place in scratch.

        `formula` takes the name of the rows' values and their indices, and yields each result as `[rows, 1]`.
        """
        shape = self._op(x).shape
        if not shape or (width := shape[axis]) > _LONGEST_ROW or not self._op(x).dtype.is_floating_point:
            raise NoKernelError
        if (key := (key, x, axis % len(shape), count)) not in self._passes:
            rows, inner, columns = self._op(x).size // width, _contiguous(shape)[axis], power_of_two(width)
            height, start = min(power_of_two(rows), max(1, _CHUNK // columns)), f"start{next(self._names)}"
            self._passes[key], self.scratch = self.scratch, self.scratch + rows * count
            with self._apart() as body:
                row = self._let(f"{start} + tl.arange(0, {height})[:, None]", "i")
                column = self._let(f"tl.arange(0, {columns})[None, :]", "i")
                first = self._strided(_At(row, ""), (rows // inner, inner), (width * inner, 1)).flat
                index = self._let(f"{first} + {column} * {inner}", "i")
                at = _At(index, self._let(f"({row} < {rows}) & ({column} < {width})", "live"))
                for number, result in enumerate(formula(self._at(x, at), at)):
                    body.append(
                        f"tl.store(scratch + {self._passes[key] + number} + {row} * {count}, {result}, {row} < {rows})"
                    )
            self._add_pass([f"for {start} in range(0, {rows}, {height}):"], body, height * columns)
            self.lines.append("tl.debug_barrier()")
        return self._passes[key]

    def _result(
        self, start: int, at: _At, shape: Sequence[int], axis: int, place: str | int = 0, count: int = 1
    ) -> str:
        """Load a pass's result at `place`, for the rows along `axis` in which flat indices into `shape` lie."""
        rows = [1 if i == axis % len(shape) else size for i, size in enumerate(shape)]
        strides = [stride * count * (size > 1) for size, stride in zip(rows, _contiguous(rows), strict=True)]
        index = self._strided(at, shape, strides, start).flat
        return self._let(f"tl.load(scratch + {index}{f' + {place}' if place else ''}, {at.live}, 1.0)")

    def _is_written_out(self, op: Op) -> bool:
        terms = self._op(dict(op.arguments)["self"]).size // op.size
        return terms <= _MOST_TERMS and op.size > _FEW_SUMS and op.target.overloadpacket is not aten.amax

    def _total(self, op: Op, at: _At, named: dict[str, Any]) -> str:
        """A sum, mean or maximum along one axis."""
        x, packet = named["self"], op.target.overloadpacket
        if len(named.get("dim") or ()) != 1 or _KINDS[op.dtype] != _FLOAT:
            raise NoKernelError
        (axis,), shape = named["dim"], list(whole := self._op(x).shape)
        shape[axis] = 1

        def formula(values: str, inside: _At) -> Iterator[str]:
            yield _largest(values, inside) if packet is aten.amax else _sum(values, inside)

        if self._is_written_out(op):
            total = " + ".join(self._at(x, self._moved(at, shape, whole, axis, i), _FLOAT) for i in range(whole[axis]))
        else:
            total = self._result(self._reduced(packet, x, axis, formula), at, shape, axis)
        return f"({total}) / {whole[axis]}" if packet is aten.mean else total

    def _softmax(self, op: Op, at: _At, named: dict[str, Any]) -> str:
        def formula(values: str, inside: _At) -> Iterator[str]:
            yield (top := self._let(_largest(values, inside)))
            yield _sum(f"tl.exp({values} - {top})", inside)

        x, axis = named["self"], named["dim"]
        start = self._reduced(aten.softmax, x, axis, formula, 2)
        top, total = (self._result(start, at, op.shape, axis, place, 2) for place in range(2))
        return f"tl.exp({self._at(x, at)} - {top}) / {total}"

    def _norm(self, op: Op, at: _At, named: dict[str, Any]) -> str:
        x, width, eps, centre = named["x"], op.shape[-1], float(named["eps"]), bool(named["centre"])

        def formula(values: str, inside: _At) -> Iterator[str]:
            if centre:
                yield (mean := self._let(f"{_sum(values, inside)} / {width}"))
                values = self._let(f"{values} - {mean}")
            yield f"tl.rsqrt({_sum(f'{values} * {values}', inside)} / {width} + {eps})"

        start, y = self._reduced((qc.norm, eps), x, -1, formula, 1 + centre), self._at(x, at)
        *mean, shrink = (self._result(start, at, op.shape, -1, place, 1 + centre) for place in range(1 + centre))
        y = f"({y} - {mean[0]}) * {shrink}" if centre else f"{y} * {shrink}"
        operands = [(sign, named[name]) for sign, name in (("*", "gain"), ("+", "shift")) if named[name]]
        return y + "".join(f" {sign} {self._operand(operand, op, at, _FLOAT)}" for sign, operand in operands)

    def _top(self, op: Op, at: _At, named: dict[str, Any]) -> str:
        """`topk`, `argmax` or `max`. The results are sorted, and the first of equal values comes first."""
        x, axis, count = named["self"], named.get("dim"), int(named.get("k", 1))
        if axis is None or count > _MOST_PICKS or not named.get("largest", True):
            raise NoKernelError

        def formula(values: str, inside: _At) -> Iterator[str]:
            keys = self._let(f"ranked({values}, {inside.live})")
            for _ in range(count):
                top = self._let(f"tl.max({keys}, 1, keep_dims=True)")
                keys = self._let(f"tl.where({keys} < {top}, {keys}, -(2**62))")
                yield f"(~{top} & 0xFFFF).to(tl.float32)"

        start, shape = self._reduced(aten.topk, x, axis, formula, count), list(self._op(x).shape)
        shape[axis] = count
        place = self._let(
            f"{self._result(start, at, shape, axis, self._along(at, shape, axis), count)}.to(tl.int32)", "i"
        )
        if op.dtype.is_floating_point:
            return self._at(x, self._moved(at, shape, self._op(x).shape, axis, place))
        return f"{place}.to({_INTEGER})"


def _contiguous(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _sum(values: str, at: _At) -> str:
    return f"tl.sum(tl.where({at.live}, {values}, 0.0), 1, keep_dims=True)"


def _largest(values: str, at: _At) -> str:
    return f'tl.max(tl.where({at.live}, {values}, float("-inf")), 1, keep_dims=True)'


_RULES: dict[object, Callable[[_Writer, Op, _At, dict[str, Any]], str]] = {
    aten.as_strided: _Writer._view,
    **dict.fromkeys((aten.zeros_like, aten.ones_like, aten.full_like), _Writer._fill),
    **dict.fromkeys((aten.cat, aten.stack), _Writer._join),
    aten.repeat_interleave: _Writer._repeat,
    aten.gather: _Writer._gather,
    **dict.fromkeys((aten.index, aten.embedding), _Writer._lookup),
    aten.scatter: _Writer._scatter,
    qc.rope: _Writer._rope,
    **dict.fromkeys((aten.sum, aten.mean, aten.amax), _Writer._total),
    aten.softmax: _Writer._softmax,
    qc.norm: _Writer._norm,
    **dict.fromkeys((aten.topk, aten.argmax, aten.max), _Writer._top),
}
_MOVES = (_Writer._view, _Writer._join, _Writer._repeat, _Writer._gather, _Writer._lookup, _Writer._top)
