"""What every reader gives and every writer takes: a model's weights, under the names of its transformers class."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from qcompile.ir import ops
from qcompile.ir.packed import PackedWeight, WeightFormat, pack_bits
from qcompile.ir.program import Constant, TensorType
from qcompile.ir.rounding import Rounding
from qcompile.report import Skip

DIVISORS = ".divisors"  # after its layer's name, that of such a constant in a graph

Mixing = int | Tensor
"""A transform at run time: the block of `ops.hadamard`, or a matrix `M` that takes each block of a row to `x M`."""


@dataclass(frozen=True, eq=False)
class StoredLayer:
    """`after(rounding(before(x / divisors)[order]) W' + bias)`, for a packed or float `W [outputs, inputs]`."""

    weight: Constant
    order: Tensor | None = None  # int32
    before: tuple[Mixing, ...] = ()
    after: tuple[Mixing, ...] = ()
    rounding: Rounding | None = None
    divisors: Constant | None = None  # AWQ's scales after an activation, which fold into neither it nor the groups

    @classmethod
    def packed(
        cls, stored: WeightFormat, load: Callable[[], PackedWeight], order: Tensor | None = None
    ) -> "StoredLayer":
        """`load` gives the columns where the checkpoint has them, and `order` makes their groups contiguous."""
        weight = Constant(TensorType((stored.rows, stored.columns), torch.float32), load, stored)
        if order is not None:
            weight = replace(weight, load=lambda: _with_columns(load(), order))
        return cls(weight, order)

    @property
    def format(self) -> WeightFormat:
        assert self.weight.format is not None
        return self.weight.format

    def in_place(self) -> PackedWeight:
        """The inverse of `packed`: codes in the source's column order, which `g_idx` assigns to their groups."""
        return self.weight.load() if self.order is None else _with_columns(self.weight.load(), self.order.argsort())

    def g_idx(self) -> Tensor:
        places = torch.arange(self.format.columns) if self.order is None else self.order.argsort()
        return (places // self.format.group_size).int()

    def folded(self) -> Tensor:
        """The float32 weight that does alone what this layer does to its input."""
        weight = self.weight.float() if self.order is None else self.weight.float()[:, self.order.argsort()]
        for mixing in reversed(self.before):
            weight = mix(weight, mixing if isinstance(mixing, int) else mixing.T)
        return weight / self.divisors.float() if self.divisors else weight


def mix(x: Tensor, mixing: Mixing) -> Tensor:
    if isinstance(mixing, int):
        return ops.hadamard(x, mixing)
    return (x.unflatten(-1, (-1, len(mixing))) @ mixing.to(x)).flatten(-2)


def _with_columns(weight: PackedWeight, order: Tensor) -> PackedWeight:
    return replace(weight, codes=pack_bits(weight.unpacked_codes().index_select(1, order), weight.bits))


@dataclass(frozen=True)
class Site:
    """What the graph says of a linear or a table, whatever its weight."""

    rows: int
    columns: int
    source: str  # the same for siblings, which read one input
    is_table: bool  # a lookup or the output head
    is_transposed: bool  # its parameter is `[inputs, outputs]`
    is_inner: bool  # it reads attention or an activation, so tensor parallelism splits its columns
    has_bias: bool


@dataclass(frozen=True)
class Checkpoint:
    layers: Mapping[str, StoredLayer]  # the packed ones
    floats: Mapping[str, Constant]  # every other parameter. Tied ones are the same object
    sites: Mapping[str, Site] = field(default_factory=dict)
    carried: Mapping[str, Constant] = field(default_factory=dict)  # what the class does not load, by stored name
    left_out: tuple[Skip, ...] = ()

    def carried_linears(self) -> list[str]:
        """A reader that does load them must know that they are float. Some match a name anywhere in another."""
        matrices = [name for name, x in self.carried.items() if name.endswith(".weight") and len(x.type.shape) == 2]
        names = [name.removesuffix(".weight") for name in matrices]
        return [name for name in names if not any(name in layer for layer in self.layers)]

    def unpacked(self, names: Iterable[str], dtype: torch.dtype) -> "Checkpoint":
        """The same with these layers in float, rounded once to `dtype`, as any reader of their codes would do."""
        layers, floats = dict(self.layers), dict(self.floats)
        plain: dict[object, Constant] = {}
        for name in names:
            layer = layers.pop(name)
            is_bare = layer.order is None and not layer.before and not layer.divisors
            weight = Constant(replace(layer.weight.type, dtype=dtype), layer.folded)
            weight = plain.setdefault(layer.weight if is_bare else layer, weight)
            floats[f"{name}.weight"] = weight.transposed if self.sites[name].is_transposed else weight
        return replace(self, layers=layers, floats=floats)

    def group_sizes(self) -> dict[str, int]:
        """As configs state them: -1 is one group a row, unless the row is just as long as the others' groups."""
        sizes = Counter(layer.format.group_size for layer in self.layers.values() if layer.format.groups > 1)
        return {name: x.format.group_size if x.format.group_size in sizes else -1 for name, x in self.layers.items()}
