"""Pointwise ops as Triton expressions. A field stands for the op's argument of that name."""

from qcompile.ir.ops import aten

ARITHMETIC = {
    aten.add: "{self} + {other}",
    aten.sub: "{self} - {other}",
    aten.rsub: "{other} - {self}",
    aten.mul: "{self} * {other}",
    aten.neg: "-{self}",
    aten.abs: "tl.abs({self})",
    aten.square: "{self} * {self}",
    aten.maximum: "tl.where(({self} > {other}) | ({self} != {self}), {self}, {other})",
    aten.minimum: "tl.where(({self} < {other}) | ({self} != {self}), {self}, {other})",
    aten.clamp_min: "tl.where({self} < {min}, {min}, {self})",
    aten.clamp_max: "tl.where({self} > {max}, {max}, {self})",
    aten.clamp: "tl.where(({self} > {max}) | ({min} > {max}), {max}, tl.where({self} < {min}, {min}, {self}))",
}
"""For floats and integers. The operands have the result's type."""

CURVES = {
    aten.div: "{self} / {other}",
    aten.reciprocal: "1.0 / {self}",
    aten.sqrt: "tl.sqrt({self})",
    aten.rsqrt: "tl.rsqrt({self})",
    aten.floor: "tl.floor({self})",
    aten.exp: "tl.exp({self})",
    aten.log: "tl.log({self})",
    aten.log1p: "log1p({self})",
    aten.erf: "tl.erf({self})",
    aten.sigmoid: "sigmoid({self})",
    aten.tanh: "2.0 * sigmoid(2.0 * {self}) - 1.0",
    aten.softplus: "tl.where({self} * {beta} > {threshold}, {self}, softplus({self} * {beta}) / {beta})",
}
"""For floats."""

POWERS = {
    2: "{self} * {self}",
    3: "{self} * {self} * {self}",
    0.5: "tl.sqrt({self})",
    -0.5: "tl.rsqrt({self})",
    -1: "1.0 / {self}",
}
"""`aten.pow` of floats, by its exponent."""

COMPARISONS = {
    aten.eq: "{self} == {other}",
    aten.ne: "{self} != {other}",
    aten.lt: "{self} < {other}",
    aten.le: "{self} <= {other}",
    aten.gt: "{self} > {other}",
    aten.ge: "{self} >= {other}",
}

LOGIC = {
    **dict.fromkeys((aten.logical_not, aten.bitwise_not), "~{self}"),
    **dict.fromkeys((aten.logical_and, aten.bitwise_and, aten.__and__), "{self} & {other}"),
    **dict.fromkeys((aten.logical_or, aten.bitwise_or, aten.__or__), "{self} | {other}"),
}
"""For booleans."""

CHOICES = {
    aten.where: "tl.where({condition}, {self}, {other})",
    aten.masked_fill: "tl.where({mask}, {value}, {self})",
    aten._to_copy: "{self}",
    aten.clone: "{self}",
}
"""For any type. `condition` and `mask` are boolean."""
