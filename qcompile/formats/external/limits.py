"""Check a checkpoint against a format's limits. Each refusal names the setting of `compile` that would work."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch

from qcompile.formats.external.checkpoint import Checkpoint, encoding_of
from qcompile.formats.external.encoding_limits import EncodingLimits, IntLimits, Share
from qcompile.formats.external.names import Names
from qcompile.formats.external.sites import Site
from qcompile.ir.encodings import Encoding, Fp8Encoding, GroupedEncoding, Iq4Encoding, Nvfp4Encoding
from qcompile.ir.layers import QuantizedLayer

_STORED_AS = {"iq4": Iq4Encoding.name}  # where `Scheme.encoding` differs from `Encoding.name`
_TRANSPOSED = "is stored transposed, which its readers cannot load packed. Use target='gptq', or export to 'dense'"
# Features that a format can hold but that some of its readers silently ignore, by the name that `allow=` takes.
HAZARDS = {
    "g_idx": "vLLM has dropped g_idx: it either refuses such a checkpoint, or loads it and gives wrong output",
    "hadamard": "transformers ignores a transform_config: it loads such a checkpoint and gives wrong output",
    "global_scales": "vLLM gives NVFP4 layers that it stacks one global scale: theirs differ, so its output is wrong",
    "interleaved": "vLLM skips experts whose gate and up alternate, except in 'mxfp4', and gives wrong output",
}


@dataclass(frozen=True)
class Limits:
    """What a format can hold, and which part of that vLLM runs."""

    encodings: tuple[EncodingLimits, ...]  # any other is refused by name
    scale_dtype: torch.dtype | None = torch.float16  # None is the model's own
    positive_scales: bool = False  # as its own quantizer makes them. Only `target=` keeps to this
    one_scheme: bool = False
    packs_tables: bool = False
    transposed: bool = False  # takes layers whose parameter is `[inputs, outputs]`
    served: bool = True  # by vLLM, which stacks siblings and splits layers across GPUs
    g_idx: bool = False  # holds an order of the input's channels
    hadamard: bool = False  # holds online rotations
    divisors: bool = False  # of an activation's output
    towers: bool = False  # its readers take a quantized tower
    symmetric_experts: bool = False  # transformers reads its experts, but not with zero points
    preset: str | None = None  # the default scheme, where the format holds no integers
    readers: str = ""  # who takes what vLLM does not

    @property
    def integers(self) -> IntLimits | None:
        return next((x for x in self.encodings if isinstance(x, IntLimits)), None)

    def with_all_widths(self) -> Self:
        """These limits, with no preference for the integer widths that vLLM runs."""
        held = (replace(x, served_bits=()) if isinstance(x, IntLimits) else x for x in self.encodings)
        return replace(self, encodings=tuple(held))

    def wants_symmetric(self, bits: int) -> bool:
        """Whether the format holds integers of this width, and its main reader takes them only without zero points."""
        if (held := self.integers) is None:
            return False
        return bits in held.symmetric_bits or (self.served and bits in held.bits and bits not in held.served_zeros)

    def holds(self, encoding: str) -> bool:
        """Whether the format holds a `Scheme`'s encoding."""
        return any(x.encoding.name == _STORED_AS.get(encoding, encoding) for x in self.encodings)

    def _covering(self, layer: QuantizedLayer) -> EncodingLimits:
        """The limits on the encoding of a layer that has passed `lacks`."""
        return next(x for x in self.encodings if x.covers(encoding_of(layer)))

    def unserved(self, checkpoint: Checkpoint, tensor_parallel: int) -> Iterator[str]:
        """Give each reason why vLLM would refuse a checkpoint that the format holds, with the setting that works."""
        groups = checkpoint.group_sizes()
        for name, share in _shares(checkpoint, tensor_parallel).items():
            yield from self._covering(layer := checkpoint.layers[name]).unserved(layer, share, groups[name])

    def unfit(self, sites: Mapping[str, Site]) -> Iterator[str]:
        """Give each reason why no recipe would fit a model with these layers."""
        body = {name: site for name, site in sites.items() if not (site.is_table or site.is_tower or site.experts)}
        if body and not self.transposed and all(site.is_transposed for site in body.values()):
            yield f"{next(iter(body))} {_TRANSPOSED}"

    def lacks(self, layers: Mapping[str, QuantizedLayer], target: str) -> Iterator[str]:
        """Give those `problems` that the layers alone show. `target` is the format's name."""
        for name, layer in layers.items():
            if (stored := layer.weight.format) and not any(x.covers(stored) for x in self.encodings):
                held = " or ".join(repr(x.encoding.name) for x in self.encodings)
                yield (
                    f"{name} has the encoding {stored.name!r}, and the format holds only {held}. Compile the float "
                    f"model with {self._settings_for(stored, target)}, or export to 'dense'"
                )
            if layer.scales:
                yield f"{name} scales its input as it runs. Compile the float model with target={target!r}"
            if layer.before and not self.hadamard:
                yield f"{name} follows an online Hadamard rotation. {_unrotated(target)}"

    def _settings_for(self, stored: Encoding, target: str) -> str:
        """The settings of `compile` that give weights like `stored` in a form that the format holds."""
        settings, widths = f"target={target!r}", self.integers.bits if self.integers else ()
        if widths and isinstance(stored, GroupedEncoding) and stored.bits not in widths:
            settings += f", bits={min((x for x in widths if x > stored.bits), default=max(widths))}"
        return f"{settings} and " + (f"the scheme {self.preset!r}" if self.preset else "encoding='auto'")

    def problems(self, checkpoint: Checkpoint, tensor_parallel: int, target: str) -> Iterator[str]:
        """Give each reason why the format cannot hold a checkpoint, with the setting that works."""
        if lacking := next(self.lacks(checkpoint.layers, target), None):
            yield lacking
            return
        for name, share in _shares(checkpoint, tensor_parallel).items():
            layer, site = checkpoint.layers[name], checkpoint.sites[name]
            yield from (f"{site.stack or name} {x}" for x in self._of_layer(layer, site, tensor_parallel, target))
            yield from (f"{site.stack or name} {x}" for x in self._covering(layer).problems(layer, share))
        groups = checkpoint.group_sizes()
        schemes = {name: _scheme(layer, groups[name]) for name, layer in checkpoint.layers.items()}
        if self.one_scheme and len({scheme[:2] for scheme in schemes.values()}) > 1:
            yield "its layers differ in bits or group size, and it has one scheme for all. Leave out overrides"
        first: dict[Hashable, str] = {}
        for name, site in checkpoint.sites.items() if self.served else ():
            stack = name if site.experts else site.stack
            other = first.setdefault(stack.rpartition(".")[0] if stack else _stacked_as(name, site), name)
            if not site.is_table and schemes.get(name) != schemes.get(other):
                why = (
                    "are experts of one layer, so vLLM runs them together"
                    if stack
                    else "read one input, so vLLM stacks them"
                )
                yield (
                    f"{checkpoint.sites[other].stack or other} and {stack or name} {why}, but they do not share a "
                    "scheme. Make ignore and overrides cover both, with a group_size that neither is narrower than"
                )

    def _of_layer(self, layer: QuantizedLayer, site: Site, tensor_parallel: int, target: str) -> Iterator[str]:
        stored = encoding_of(layer)
        if layer.divisors and not self.divisors:
            yield "divides its input by AWQ's act.scales, which only that format has. Export to 'awq' or 'dense'"
        if layer.rounding and layer.order is not None:
            yield "has both a g_idx and rounded inputs, which no reader runs together. Use act_order='static'"
        if site.is_transposed and not self.transposed:
            yield _TRANSPOSED
        block_rows = stored.group_rows if isinstance(stored, Fp8Encoding) and site.stack and not site.is_inner else 0
        if block_rows > 1 and (stored.rows % block_rows or site.has_bias):
            yield "has FP8 blocks that span an expert's gate and up, which are stored apart. Use 'FP8_DYNAMIC'"
        if layer.order is not None and not self.g_idx:
            yield "reads its input in another order, and the format has no g_idx. Use act_order='static'"
        for block in layer.before:
            if not isinstance(block, int) or stored.columns % block:
                yield f"has {stored.columns} inputs, which Hadamard blocks of {block} do not tile. {_unrotated(target)}"
            if site.has_bias or site.stack or tensor_parallel > 1:
                cause = "holds experts" if site.stack else "has a bias" if site.has_bias else "is split across GPUs"
                yield f"{cause}, and vLLM runs no online Hadamard rotation there. {_unrotated(target)}"
        if stored.columns % (shards := _shards(site, tensor_parallel)):
            yield f"has {stored.columns} inputs, which {shards} GPUs cannot share. Use another tensor_parallel"


def _scheme(layer: QuantizedLayer, group_size: int) -> tuple[object, ...]:
    """All that a config says of a layer: its bits and group size, and then the rest."""
    stored, rounding = encoding_of(layer), layer.rounding
    if rounding and rounding.group_size == stored.columns != group_size:
        rounding = rounding._replace(group_size=-1)
    return (
        stored.bits,
        group_size,
        replace(stored, rows=0, columns=0, group_size=0, scale_dtype=torch.float32),
        rounding,
    )


def _stacked_as(name: str, site: Site) -> Hashable:
    """A key that is equal for the linears that vLLM makes one: those of a module that read one input, gates apart."""
    return name.rpartition(".")[0], site.source, site.is_gate


def _shares(checkpoint: Checkpoint, tensor_parallel: int) -> dict[str, Share]:
    sites = {name: site for name, site in checkpoint.sites.items() if name in checkpoint.layers}
    common = math.gcd(*(site.columns // _shards(site, tensor_parallel) for site in sites.values()))
    last, shares = {_stacked_as(name, site): name for name, site in sites.items()}, {}
    for name, site in sites.items():
        shards, rows = _shards(site, tensor_parallel), site.rows // (1 if site.is_inner else tensor_parallel)
        is_stacked, setting = (
            last[_stacked_as(name, site)] != name or rows < site.rows,
            "head_bits" if site.is_table else "bits",
        )
        shares[name] = Share(rows, site.columns // shards, shards, common, is_stacked, bool(site.stack), setting)
    return shares


def _unrotated(target: str) -> str:
    return f"Use rotate=('R2',), or target={target!r} with rotate left at 'auto'"


def _shards(site: Site, tensor_parallel: int) -> int:
    """The number of parts into which tensor parallelism splits a layer's columns."""
    return tensor_parallel if site.is_inner else 1


def hazards_of(checkpoint: Checkpoint, names: Names) -> list[str]:
    layers = checkpoint.layers.values()
    found = {"g_idx": any(x.order is not None for x in layers), "hadamard": any(x.before for x in layers)}
    found["global_scales"] = _differ_in_units(checkpoint)
    found["interleaved"] = has_interleaved_pieces(checkpoint, names)
    return [hazard for hazard, is_present in found.items() if is_present]


def has_interleaved_pieces(checkpoint: Checkpoint, names: Names) -> bool:
    return any(site.stack and names.is_interleaved(site.stack) for site in checkpoint.sites.values())


def _differ_in_units(checkpoint: Checkpoint) -> bool:
    """Whether NVFP4 layers that read one input have different global scales."""
    units = defaultdict[Hashable, set[float]](set)
    for name, layer in checkpoint.layers.items():
        if isinstance(layer.weight.format, Nvfp4Encoding):
            units[_stacked_as(name, checkpoint.sites[name])].add(float(layer.weight.load().tensors["units"][0]))
    return any(len(values) > 1 for values in units.values())
