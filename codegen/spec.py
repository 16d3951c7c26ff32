"""The kernel spec: all that a generator must know to emit a kernel.

A spec holds numbers, flags and enums, and never a user's text, so all of it may be printed into source.
"""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from enum import Enum
from typing import ClassVar

import torch
from torch import Tensor

from qcompile.ir.encodings import Encoding, PackedWeight
from qcompile.ir.ops import Activation
from qcompile.ir.patches import Patches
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
    gain: bool = False  # the norm's. With no norm, the row is only multiplied by it
    shift: bool = False
    hadamard: int = 0  # the block of `ops.hadamard`, or 0
    permute: bool = False
    rounding: Rounding | None = None

    @property
    def integer_rounding(self) -> Rounding | None:
        """The rounding, if its codes are integers, which a kernel may multiply as they are."""
        return None if self.rounding and self.rounding.is_fp8 else self.rounding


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
    With `patches` it is a convolution: `x` is a picture, and the rows are its patches.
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
    residual_first: bool = False  # the residual is added before the activation, which is then not gated
    patches: Patches | None = None
    logits: bool = False  # y is a language model's logits, whose absolute error counts more than their relative one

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
    chunk: int = 0
    sinks: bool = False
    slopes: bool = False
    biases: int = 0  # how many each head has

    @property
    def reach(self) -> int:
        """The most slots that a query sees, or 0 for no limit."""
        return self.window or self.chunk


KernelSpec = LinearSpec | RowSpec | EmbeddingSpec


def on_rows(spec: KernelSpec) -> KernelSpec:
    """The spec for rows that have been gathered already."""
    return replace(spec, patches=None) if isinstance(spec, LinearSpec) else spec


def is_readable(weight: Format, encodings: Collection[type[Encoding]]) -> bool:
    """Whether a generator that has fragments for `encodings` can read `weight`. All of them read floats."""
    return isinstance(weight, FloatFormat) or type(weight) in encodings
