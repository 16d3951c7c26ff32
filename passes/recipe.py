"""The recipe: every decision that the passes follow. What the user asked for is `pipeline.options.Options`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Self

import torch
from torch import Tensor

from qcompile.algorithms.cayley import DenseRotation
from qcompile.algorithms.gptq import ActOrder
from qcompile.calibration.batch import Batch
from qcompile.calibration.distillation import Distillation
from qcompile.calibration.journal import Journal
from qcompile.ir.interpreter import CPU
from qcompile.passes.analysis import Space
from qcompile.scheme import FLOAT_BITS, Scheme


class Method(Enum):
    RTN = "rtn"
    HQQ = "hqq"
    GPTQ = "gptq"
    AWQ = "awq"  # channel scales, then rounding to nearest with a clip search


class Rotation(Enum):
    R1 = "R1"  # the residual stream, fused into the weights
    R2 = "R2"  # each head's values, fused into the weights
    R3 = "R3"  # queries and keys, at run time
    R4 = "R4"  # the input of a linear that follows a nonlinearity, at run time
    ONLINE = "online"  # each norm's output, at run time


FUSED_ROTATIONS = frozenset({Rotation.R1, Rotation.R2})


class Learn(Enum):
    ROTATIONS = "rotations"  # R1 and R2
    SCALES = "scales"  # the weights' scales and the norms' gains


@dataclass(frozen=True)
class Requirements:
    """The settings that "auto" never changes, which options and recipes therefore share."""

    scheme: Scheme | None = field(default_factory=Scheme)  # None quantizes nothing
    exceptions: Mapping[str, Scheme | None] = field(default_factory=dict)  # `overrides` and `ignore`, by layer name
    # The bits a weight of some tables and heads, by layer name, from `layer_grids.TABLE_BITS`. They take the place of
    # `head_bits`, and yield to `exceptions`. Layers that share a weight get the most bits that any of them is given.
    table_bits: Mapping[str, float] = field(default_factory=dict)
    # The convolutions that got 8 bits by default. No rotation, scaling or permutation is worth their time.
    safe_convolutions: frozenset[str] = frozenset()
    learn: frozenset[Learn] = frozenset()
    seed: int = 0
    # Fold no scale and no R2 into another layer, but apply them to a linear's own input. Its weight is then right in
    # any graph, whatever that graph shares with the outside.
    self_contained: bool = False
    # What an export format may require:
    adds_gains: bool = True  # scaling may give a gain to a norm that has none
    positive_scales: bool = False
    scale_dtype: torch.dtype | None = None  # None is float16 wherever its range will do

    @property
    def schemes(self) -> list[Scheme]:
        return [scheme for scheme in (self.scheme, *self.exceptions.values()) if scheme]

    @property
    def activation_bits(self) -> int:
        """The fewest that any layer has."""
        return min((scheme.activation_bits for scheme in self.schemes), default=FLOAT_BITS)

    @property
    def kv_bits(self) -> int:
        return self.scheme.kv_bits if self.scheme else FLOAT_BITS

    def scheme_for(self, layer: str) -> Scheme | None:
        """The scheme of the layer that the source checkpoint calls `layer`. `None` leaves it in float."""
        return self.exceptions.get(layer, self.scheme)


@dataclass(frozen=True)
class Context:
    """The data and the resources that the passes work with."""

    batches: Sequence[Batch] = ()
    device: torch.device = CPU  # where calibration and the solvers run
    journal: Journal = field(default_factory=Journal)  # keeps the results of the long steps
    moments: Mapping[str, Tensor] = field(default_factory=dict)  # E[x^2] of each linear's input before any pass
    made_up_damping: float = 0.0  # set if the batches are made up: GPTQ's further damping, for what real data would add
    distillation: Distillation | None = None  # set if anything is learned
    is_dry: bool = False  # only the places of channel scales matter, so no weight is read to choose them
    foreign_tokens: Callable[[], Sequence[Sequence[int]]] = tuple  # as `Assets.foreign_tokens`


@dataclass(frozen=True)
class Recipe(Requirements):
    """The decided settings, which a pass takes as its second argument. Nothing in it is left to "auto"."""

    method: Method = Method.RTN
    scale: bool = False  # run scale_channels
    trellis: bool = False  # whether `encoding="auto"` may take it
    corrects_drift: bool = False  # aim GPTQ at the original model's values, and not at each layer's own
    clip: bool = False  # search for each group's best range
    rotations: frozenset[Rotation] = frozenset()
    hadamard_block: int = 64  # of the rotations that run online
    act_order: ActOrder = ActOrder.NONE
    # Dense matrices for R1 and R2, by their kind and number, in place of the random ones. A pass adds those it lacks.
    matrices: dict[tuple[Rotation, int], DenseRotation] | None = None
    spaces: dict[DenseRotation, Space] | None = None  # where a pass notes the space that it rotated with each
    context: Context = field(default_factory=Context)

    @property
    def has_data(self) -> bool:
        """Whether the passes get calibration data. A dry run has read none, but its method tells."""
        return bool(self.context.batches) or self.method in (Method.GPTQ, Method.AWQ)

    def with_context(self, **changes: Any) -> Self:
        return replace(self, context=replace(self.context, **changes))
