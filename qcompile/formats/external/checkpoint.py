"""What every reader gives and every writer takes: a model's weights, under the names of its transformers class."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from qcompile.ir.layers import QuantizedLayer
from qcompile.ir.packed import PackedWeight, WeightFormat, pack_bits
from qcompile.ir.program import Constant, TensorType
from qcompile.report import Skip


def packed_layer(stored: WeightFormat, load: Callable[[], PackedWeight], order: Tensor | None = None) -> QuantizedLayer:
    """Make a layer from codes in the checkpoint's column order. `order` makes their groups contiguous."""
    weight = Constant(TensorType((stored.rows, stored.columns), torch.float32), load, stored)
    if order is None:
        return QuantizedLayer(weight)
    return QuantizedLayer(replace(weight, load=lambda: _with_columns(load(), order)), Constant.of(order))


def in_source_order(layer: QuantizedLayer) -> PackedWeight:
    """The inverse of `packed_layer`: codes in the source's column order, which `g_idx` assigns to their groups."""
    return _with_columns(layer.weight.load(), layer.order.load().argsort()) if layer.order else layer.weight.load()


def g_idx(layer: QuantizedLayer) -> Tensor:
    places = layer.order.load().argsort() if layer.order else torch.arange(layer.format.columns)
    return (places // layer.format.group_size).int()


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
    layers: Mapping[str, QuantizedLayer]  # the packed ones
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
            weight = Constant(replace(layer.weight.type, dtype=dtype), layer.folded)
            weight = plain.setdefault(layer if layer.transforms_input else layer.weight, weight)
            floats[f"{name}.weight"] = weight.transposed if self.sites[name].is_transposed else weight
        return replace(self, layers=layers, floats=floats)

    def group_sizes(self) -> dict[str, int]:
        """As configs state them: -1 is one group a row, unless the row is just as long as the others' groups."""
        sizes = Counter(layer.format.group_size for layer in self.layers.values() if layer.format.groups > 1)
        return {name: x.format.group_size if x.format.group_size in sizes else -1 for name, x in self.layers.items()}
