"""The kernel spec: all that a generator must know to emit a kernel, and the arithmetic that the kernel must match.

A spec holds numbers, flags and enums, and never a user's text, so all of it may be printed into source.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.ir import ops
from qcompile.ir.encodings import Encoding, PackedWeight
from qcompile.ir.ops import Activation
from qcompile.ir.rounding import Rounding

GATE_ALIGNMENT = 16
"""Each half of a gated weight has a multiple of this many rows, so that no tile of rows straddles the two."""


@dataclass(frozen=True)
class FloatFormat:
    """A weight that was left in float."""

    rows: int
    columns: int
    dtype: torch.dtype
    name: ClassVar[str] = "float"

    def stacking_key(self) -> Hashable:
        return replace(self, rows=0)


Weight = PackedWeight | Tensor
Format = Encoding | FloatFormat


def format_of(weight: Weight) -> Format:
    if isinstance(weight, PackedWeight):
        return weight.encoding
    return FloatFormat(weight.shape[0], weight.shape[1], weight.dtype)


class Norm(Enum):
    RMS = "rms"
    LAYER = "layer"


@dataclass(frozen=True)
class RowTransform:
    """What happens to each row of activations, in the order of the fields. The default does nothing."""

    norm: Norm | None = None
    eps: float = 0.0
    gain: bool = False
    shift: bool = False
    hadamard: int = 0  # the block of `ops.hadamard`, or 0
    permute: bool = False
    rounding: Rounding | None = None


@dataclass(frozen=True)
class RowSpec:
    """A norm, Hadamard, permutation or rounding that could not be fused into a linear."""

    width: int
    dtype: torch.dtype
    transform: RowTransform
    experts: ClassVar[int] = 0


@dataclass(frozen=True)
class LinearSpec:
    """`y = activation(prologue(x) @ w.T + bias) + residual`.

    When `gated`, the activation takes the first half of the outputs and is multiplied by the second half. With
    `experts`, there are that many weights of this format, and each row takes the one chosen for it, as in `ops.routed`.
    """

    weight: Format
    dtype: torch.dtype  # of x, y and the residual
    prologue: RowTransform = RowTransform()
    bias: bool = False
    activation: Activation | None = None
    gated: bool = False
    residual: bool = False
    exact_activations: bool = False  # forbids rounding x to int8 where the prologue does not
    experts: int = 0  # they have no bias and no residual
    fan: int = 1  # the choices for each row of x. If there are several, x has an axis of 1 for them

    @property
    def outputs(self) -> int:
        return self.weight.rows // 2 if self.gated else self.weight.rows


@dataclass(frozen=True)
class EmbeddingSpec:
    """A lookup of rows in a table, for int64 indices that the caller has checked."""

    weight: Format
    dtype: torch.dtype
    experts: ClassVar[int] = 0


@dataclass(frozen=True)
class AttentionSpec:
    """Causal `ops.attention` over a KV cache."""

    heads: int
    kv_heads: int
    key_width: int
    value_width: int
    scale: float
    window: int = 0
    softcap: float = 0.0
    cache_bits: int = 0  # 8 or 4 for a cache that holds what `ops.round_cache` gives, or 0


KernelSpec = LinearSpec | RowSpec | EmbeddingSpec


class Operands(NamedTuple):
    """A kernel's tensors other than its input. Each is present exactly when the spec asks for it."""

    weight: tuple[Tensor, ...] = ()  # in the layout of the generator that built the kernel
    bias: Tensor | None = None  # float32 [N]
    gain: Tensor | None = None  # float32 [K]
    shift: Tensor | None = None  # float32 [K]
    order: Tensor | None = None  # int32 [K]
    residual: Tensor | None = None  # shaped like the output
    chosen: Tensor | None = None  # int64: the expert for each row of the output


def is_readable(weight: Format, encodings: Collection[type[Encoding]]) -> bool:
    """Whether a generator that has fragments for `encodings` can read `weight`. All of them read floats."""
    return isinstance(weight, FloatFormat) or type(weight) in encodings


def output_type(spec: KernelSpec, x: Tensor) -> tuple[tuple[int, ...], torch.dtype]:
    """The shape and dtype of a kernel's result. It is always contiguous."""
    if isinstance(spec, EmbeddingSpec):
        return (*x.shape, spec.weight.columns), spec.dtype
    if isinstance(spec, LinearSpec) and spec.fan > 1:
        return (*x.shape[:-2], spec.fan, spec.outputs), spec.dtype
    return (*x.shape[:-1], spec.outputs if isinstance(spec, LinearSpec) else spec.width), spec.dtype


def oracle(spec: KernelSpec, x: Tensor, weight: Weight | None, operands: Operands) -> Tensor:
    """Compute what a kernel must, from the ops' plain-torch meaning. It reads `weight`, not `operands.weight`."""
    if isinstance(spec, RowSpec):
        return _transform(spec.transform, x, operands)
    assert weight is not None
    if isinstance(spec, EmbeddingSpec):
        if isinstance(weight, Tensor):
            return F.embedding(x, weight).to(spec.dtype)
        return ops.embedding(x, weight, spec.dtype)
    if spec.experts:
        return experts_oracle(spec, x, each_expert(weight, spec.experts).__getitem__, operands)

    x = _transform(spec.prologue, x, operands)
    y = F.linear(x, weight.to(x.dtype)).float() if isinstance(weight, Tensor) else ops.linear(x.float(), weight)
    if operands.bias is not None:
        y = y + operands.bias
    if spec.activation:
        y = spec.activation(y[..., : spec.outputs]) * y[..., spec.outputs :] if spec.gated else spec.activation(y)
    if operands.residual is not None:
        y = y + operands.residual
    return y.to(spec.dtype)


def each_expert(weight: Weight, count: int) -> Sequence[Weight]:
    return weight.unbind() if isinstance(weight, Tensor) else weight.chunks(count)


def experts_oracle(spec: LinearSpec, x: Tensor, weight: Callable[[int], Weight], operands: Operands) -> Tensor:
    assert operands.chosen is not None
    single = replace(spec, experts=0, fan=1)

    def expert(index: int, rows: Tensor) -> Tensor:
        return oracle(single, rows, weight(index), operands)

    return ops.routed(x.to(spec.dtype), operands.chosen, spec.experts, spec.outputs, expert)


def _transform(transform: RowTransform, x: Tensor, operands: Operands) -> Tensor:
    if transform == RowTransform():
        return x
    y = x.float()
    if transform.norm:
        y = ops.norm(y, operands.gain, operands.shift, transform.eps, transform.norm is Norm.LAYER)
    if transform.hadamard:
        y = ops.hadamard(y, transform.hadamard)
    if operands.order is not None:
        y = ops.permute_channels(y, operands.order)
    if transform.rounding:
        y = transform.rounding(y)
    return y.to(x.dtype)
