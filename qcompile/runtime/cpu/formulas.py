"""ATen's pointwise ops and reductions, as formulas in the few functions of native/pointwise.h."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qcompile.ir.ops import aten, qc
from qcompile.runtime.cpu.assembler import Assembler, evenly_spaced
from qcompile.runtime.cpu.instructions import Code
from qcompile.runtime.cpu.instructions import Function as F

_MOST_TERMS = 64  # of a reduction across rows, each of which is an instruction
LARGEST = torch.finfo(torch.float32).max


class NoInstructionError(Exception):
    """The native step cannot compute an op. The message follows the node's name."""


@dataclass(frozen=True, eq=False)
class Value:
    """One token's share of a tensor. Arithmetic on it emits instructions."""

    code: Assembler
    place: Tensor

    def at(self, place: Tensor) -> "Value":
        return Value(self.code, place)

    def like(self, other: "Value | float") -> "Value":
        return other if isinstance(other, Value) else self.at(self.code.constant(float(other)))

    def apply(self, function: F, *others: "Value | float") -> "Value":
        """Emit `function` of this and the `others`, in the longest pieces that need no copy."""
        places = torch.broadcast_tensors(self.place, *(self.like(x).place for x in others))
        shape = places[0].shape
        widths = [math.prod(shape[axis:]) for axis in range(max(1, len(shape)))]
        widths = [width for width in widths if width > 1] or [1]
        width = max(widths, key=lambda width: (sum(bool(evenly_spaced(x, width)) for x in places), width))
        inputs = [self.code.operand(x, width, is_strided=True) for x in places]
        return self.at(self.code.compute(Code.POINTWISE, inputs, shape, width, function=function))

    def reduce(self, function: F, axes: int | Sequence[int] | None) -> "Value":
        """Combine the values along `axes`, which keep a size of 1. No axes stand for all."""
        x, count = self.place, self.place.ndim
        chosen = sorted({axis % count for axis in ([axes] if isinstance(axes, int) else axes or range(count)) if count})
        shape = [1 if axis in chosen else size for axis, size in enumerate(x.shape)]
        rows = x.movedim(chosen, list(range(count - len(chosen), count))).reshape(math.prod(shape), -1)
        if (size := rows.shape[1]) <= min(_MOST_TERMS, len(rows)):
            terms = (self.at(column.reshape(shape)) for column in rows.T)
            return functools.reduce(lambda a, b: a.apply(function, b), terms)
        inputs = [self.code.operand(rows, size)]
        return self.at(self.code.compute(Code.REDUCE, inputs, shape, 1, function=function, size=size))

    def where(self, then: "Value | float", otherwise: "Value | float") -> "Value":
        return self.apply(F.WHERE, then, otherwise)

    def is_true(self) -> "Value":
        return self.apply(F.UNEQUAL, 0)

    def __add__(self, other: "Value | float") -> "Value":
        return self.apply(F.ADD, other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self.apply(F.SUBTRACT, other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self if other == 1 else self.apply(F.MULTIPLY, other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self if other == 1 else self.apply(F.DIVIDE, other)

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    def __neg__(self) -> "Value":
        return self * -1

    def __lt__(self, other: "Value | float") -> "Value":
        return self.apply(F.LESS, other)

    def __gt__(self, other: "Value | float") -> "Value":
        return self.like(other) < self


def _of(function: F) -> Callable[..., Value]:
    return lambda x, *others: x.apply(function, *others)


def truncated(x: Value) -> Value:
    return (x < 0).where(-(-x).apply(F.FLOOR), x.apply(F.FLOOR))


def _divide(x: Value, y: Value, rounding: str | None = None) -> Value:
    return x / y if rounding is None else (x / y).apply(F.FLOOR) if rounding == "floor" else truncated(x / y)


def _clamp(x: Value, low: Value | float | None = None, high: Value | float | None = None) -> Value:
    x = x if low is None else x.apply(F.MAXIMUM, low)
    return x if high is None else x.apply(F.MINIMUM, high)


def _power(x: Value, exponent: Value | float) -> Value:
    if exponent in (2, 3):
        return x * x if exponent == 2 else x * x * x
    if exponent in (0.5, -0.5):
        return x.apply(F.SQRT) if exponent == 0.5 else 1 / x.apply(F.SQRT)
    return x.apply(F.POWER, exponent)


def _softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    scaled = x * beta
    return (scaled > threshold).where(x, scaled.apply(F.EXP).apply(F.LOG1P) / beta)


def _nan_to_num(x: Value, nan: float | None, high: float | None, low: float | None) -> Value:
    x = x.apply(F.UNEQUAL, x).where(nan or 0, x)
    x = (x > LARGEST).where(LARGEST if high is None else high, x)
    return (x < -LARGEST).where(-LARGEST if low is None else low, x)


POINTWISE: dict[object, Callable[..., Value]] = {
    **{getattr(aten, x.name.lower()): _of(x) for x in F if F.TANH <= x <= F.FLOOR or x in (F.MAXIMUM, F.MINIMUM)},
    qc.activation: lambda x, kind: x.apply(F[kind.upper()]),
    aten.add: lambda x, y, alpha=1: x + y * alpha,
    aten.sub: lambda x, y, alpha=1: x - y * alpha,
    aten.rsub: lambda x, y, alpha=1: x.like(y) - x * alpha,
    aten.mul: lambda x, y: x * y,
    aten.div: _divide,
    aten.neg: lambda x: -x,
    aten.reciprocal: lambda x: 1 / x,
    aten.pow: _power,
    aten.square: lambda x: x * x,
    aten.rsqrt: lambda x: 1 / x.apply(F.SQRT),
    aten.addcmul: lambda x, y, z, value: x + y * value * z,
    aten.lerp: lambda x, y, weight: x + (y - x) * weight,
    aten.sign: lambda x: (x > 0) - (x < 0),
    aten.ceil: lambda x: -(-x).apply(F.FLOOR),
    aten.trunc: truncated,
    aten.round.default: _of(F.ROUND),
    **dict.fromkeys((aten.clamp, aten.clamp_min, aten.hardtanh), _clamp),
    aten.clamp_max: _of(F.MINIMUM),
    aten.max.other: _of(F.MAXIMUM),
    aten.min.other: _of(F.MINIMUM),
    aten.relu6: lambda x: _clamp(x, 0, 6),
    aten.softplus: _softplus,
    aten.log_sigmoid: lambda x: -_softplus(-x),
    aten.mish: lambda x: x * _softplus(x).apply(F.TANH),
    aten.leaky_relu: lambda x, slope: (x > 0).where(x, x * slope),
    aten.elu: lambda x, alpha, scale, inner: (x > 0).where(x, (x * inner).apply(F.EXPM1) * alpha) * scale,
    aten.hardsigmoid: lambda x: _clamp(x + 3, 0, 6) / 6,
    aten.hardswish: lambda x: x * _clamp(x + 3, 0, 6) / 6,
    aten.nan_to_num: _nan_to_num,
    aten.lt: _of(F.LESS),
    aten.le: _of(F.LESS_OR_EQUAL),
    aten.gt: lambda x, y: x > y,
    aten.ge: lambda x, y: x.like(y).apply(F.LESS_OR_EQUAL, x),
    aten.eq: _of(F.EQUAL),
    aten.ne: _of(F.UNEQUAL),
    aten.isnan: lambda x: x.apply(F.UNEQUAL, x),
    aten.isinf: lambda x: x.apply(F.ABS) > LARGEST,
    aten.isfinite: lambda x: x.apply(F.ABS) < math.inf,
    aten.logical_not: lambda x: x.apply(F.EQUAL, 0),
    aten.logical_and: lambda x, y: x.where(x.like(y).is_true(), 0),
    aten.logical_or: lambda x, y, alpha=1: x.where(1, x.like(y).is_true()),
    aten.logical_xor: lambda x, y: x.is_true().apply(F.UNEQUAL, x.like(y).is_true()),
    aten.where: _of(F.WHERE),
    aten.masked_fill: lambda x, mask, value: mask.where(value, x),
}
"""By op or by overload. Each takes the op's arguments, of which the first is a `Value` even if it was a number."""

ON_BOOLEANS = {
    aten.bitwise_not: POINTWISE[aten.logical_not],
    **dict.fromkeys((aten.bitwise_and, aten.__and__), POINTWISE[aten.logical_and]),
    **dict.fromkeys((aten.bitwise_or, aten.__or__, aten.add), POINTWISE[aten.logical_or]),
    **dict.fromkeys((aten.bitwise_xor, aten.__xor__), POINTWISE[aten.logical_xor]),
}
ON_INTEGERS: dict[object, Callable[..., Value]] = {
    aten.floor_divide: lambda x, y: _divide(x, y, "floor"),
    aten.remainder: lambda x, y: x - _divide(x, y, "floor") * y,
}


def _mean(x: Value, axes: Any, correction: float = 0, **_: Any) -> Value:
    total = x.reduce(F.ADD, axes)
    return total / max(0, x.place.numel() // total.place.numel() - correction)


def _variance(x: Value, axes: Any, correction: float | None = None, unbiased: bool = True, **_: Any) -> Value:
    centred = x - _mean(x, axes)
    return _mean(centred * centred, axes, unbiased if correction is None else correction)


def _vector_norm(x: Value, axes: Any, **named: Any) -> Value:
    if (order := named.get("ord", named.get("p"))) in (2, None):
        return (x * x).reduce(F.ADD, axes).apply(F.SQRT)
    if order not in (1, math.inf):
        raise NoInstructionError("has no native instruction for a norm of this order")
    return x.apply(F.ABS).reduce(F.ADD if order == 1 else F.MAXIMUM, axes)


def _log_sum_exp(x: Value, axes: Any, **_: Any) -> Value:
    top = x.reduce(F.MAXIMUM, axes)
    top = (top.apply(F.ABS) > LARGEST).where(0, top)
    return (x - top).apply(F.EXP).reduce(F.ADD, axes).apply(F.LOG) + top


def _log_softmax(x: Value, axes: Any, **_: Any) -> Value:
    below = x - x.reduce(F.MAXIMUM, axes)
    return below - below.apply(F.EXP).reduce(F.ADD, axes).apply(F.LOG)


def _reduction(function: F) -> Callable[..., Value]:
    return lambda x, axes, **_: x.reduce(function, axes)


REDUCTIONS: dict[object, Callable[..., Value]] = {
    aten.sum: _reduction(F.ADD),
    aten.prod: _reduction(F.MULTIPLY),
    aten.amax: _reduction(F.MAXIMUM),
    aten.amin: _reduction(F.MINIMUM),
    aten.any: lambda x, axes, **_: x.is_true().reduce(F.MAXIMUM, axes),
    aten.all: lambda x, axes, **_: x.is_true().reduce(F.MINIMUM, axes),
    aten.mean: _mean,
    aten.var: _variance,
    aten.std: lambda x, axes, **named: _variance(x, axes, **named).apply(F.SQRT),
    aten.linalg_vector_norm: _vector_norm,
    aten.norm: _vector_norm,
    aten.logsumexp: _log_sum_exp,
    aten.log_softmax: _log_softmax,
}
"""Each takes a `Value`, the axes, and the op's other arguments by name. The axes stay, with a size of 1."""
