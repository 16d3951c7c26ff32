"""`Checkpoint` holds a model's weights under the names of its transformers class. The functions convert its layers."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from qcompile.formats.external.sites import Site
from qcompile.ir.encodings import Encoding, GroupedEncoding, PackedWeight, Zero
from qcompile.ir.encodings.bits import pack_bits, unpack_bits
from qcompile.ir.layers import QuantizedLayer
from qcompile.ir.program import Constant, TensorType
from qcompile.report import Skip

Load = Callable[[], PackedWeight]
_BLOCK = 1 << 18  # codes that are unpacked at a time


def packed_layer(stored: Encoding, load: Load, order: Tensor | None = None) -> QuantizedLayer:
    """Make a layer from codes in the checkpoint's column order. `order` makes their groups contiguous."""
    weight = Constant(TensorType((stored.rows, stored.columns), torch.float32), load, stored)
    if order is None:
        return QuantizedLayer(weight)
    return QuantizedLayer(replace(weight, load=lambda: _with_columns(load(), order)), Constant.of(order))


def _with_columns(weight: PackedWeight, order: Tensor) -> PackedWeight:
    stored = weight.encoding
    assert isinstance(stored, GroupedEncoding)
    codes, rows = weight.tensors["codes"], max(1, _BLOCK // stored.columns)
    result = torch.empty(codes.shape, dtype=codes.dtype, device=codes.device)
    for block, place in zip(codes.split(rows), result.split(rows), strict=True):
        place.copy_(pack_bits(unpack_bits(block, stored.bits, stored.columns).index_select(1, order), stored.bits))
    return weight.with_tensors(codes=result)


def joined(layers: Sequence[QuantizedLayer], rows: Tensor | None = None) -> QuantizedLayer:
    """Put packed layers of one encoding under each other. `rows` then selects or reorders the result's rows.

    The result has the first one's transforms.
    """
    weights, stored = [layer.weight for layer in layers], encoding_of(layers[0])
    count = sum(weight.type.shape[0] for weight in weights) if rows is None else len(rows)
    widest = functools.reduce(torch.promote_types, (encoding_of(layer).scale_dtype for layer in layers))

    def load() -> PackedWeight:
        whole = stored.stack([weight.load() for weight in weights]) if weights[1:] else weights[0].load()
        return whole if rows is None else whole[rows]

    form = replace(stored, rows=count, scale_dtype=widest)
    return replace(layers[0], weight=Constant(replace(weights[0].type, shape=(count, stored.columns)), load, form))


def encoding_of(layer: QuantizedLayer) -> GroupedEncoding:
    """The encoding of a layer that has passed a format's `Limits`."""
    assert isinstance(layer.weight.format, GroupedEncoding)
    return layer.weight.format


def unpack(layer: QuantizedLayer) -> tuple[Tensor, Tensor, Tensor]:
    """Return a layer's codes in the source's column order, its scales and its zero points."""
    codes, scales, zeros = encoding_of(layer).unpack(layer.weight.load().tensors)
    return codes.index_select(1, layer.order.load().argsort()) if layer.order else codes, scales, zeros


def g_idx(layer: QuantizedLayer) -> Tensor:
    """The group of each of the source's columns."""
    stored = encoding_of(layer)
    places = layer.order.load().argsort() if layer.order else torch.arange(stored.columns)
    return (places // stored.group_size).int()


@dataclass(frozen=True)
class Checkpoint:
    """A stack of experts `[E, N, K]` is one layer of `E * N` rows, or one float in its parameter's shape."""

    layers: Mapping[str, QuantizedLayer]  # the packed ones, by their parameter's name without ".weight"
    floats: Mapping[str, Constant]  # every other parameter. Tied ones are the same object
    sites: Mapping[str, Site] = field(default_factory=dict)
    carried: Mapping[str, Constant] = field(default_factory=dict)  # what the class does not load, by stored name
    left_out: tuple[Skip, ...] = ()

    def with_skips(self, *left_out: Skip) -> "Checkpoint":
        return replace(self, left_out=self.left_out + left_out)

    @functools.cached_property
    def has_zero_points(self) -> bool:
        return any(encoding_of(layer).zero is not Zero.IMPLIED for layer in self.layers.values())

    def carried_linears(self) -> list[str]:
        """The carried matrices to list as float. Readers match substrings, so none is in a packed layer's name."""
        matrices = [name for name, x in self.carried.items() if name.endswith(".weight") and len(x.type.shape) == 2]
        names = [name.removesuffix(".weight") for name in matrices]
        return [name for name in names if not any(name in layer for layer in self.layers)]

    def unpacked(self, names: Iterable[str], dtype: torch.dtype) -> "Checkpoint":
        """Dequantize these layers, rounding once to `dtype` as any reader of their codes would."""
        layers, floats = dict(self.layers), dict(self.floats)
        plain: dict[object, Constant] = {}
        for name in names:
            layer, site = layers.pop(name), self.sites[name]
            shape = (site.experts, site.rows // site.experts) if site.experts else (site.rows,)
            weight = Constant(TensorType((*shape, site.columns), dtype), functools.partial(_folded, layer, shape))
            if not (layer.weight.format or layer.transforms_input) and layer.weight.type == weight.type:
                weight = layer.weight
            weight = plain.setdefault(layer if layer.transforms_input else layer.weight, weight)
            floats[site.parameter] = weight.transposed if site.is_transposed else weight
        return replace(self, layers=layers, floats=floats)

    def group_sizes(self) -> dict[str, int]:
        """Each layer's group size for a config. One group a row is -1, unless other layers have groups that long."""
        encodings = {name: encoding_of(layer) for name, layer in self.layers.items()}
        sizes = {x.group_size for x in encodings.values() if x.groups > 1}
        stacks = [name for name, site in self.sites.items() if name in encodings and (site.stack or site.experts)]
        widths = {encodings[name].group_size for name in stacks if not self.layers[name].rounding}
        sizes |= widths & {32, 64, 128} if len(widths) == 1 else set()  # vLLM wants experts' rows stated as groups
        return {name: x.group_size if x.group_size in sizes else -1 for name, x in encodings.items()}


def _folded(layer: QuantizedLayer, rows: tuple[int, ...]) -> Tensor:
    return layer.folded().reshape(*rows, -1)
