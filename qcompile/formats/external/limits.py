"""Check a checkpoint against a format's limits. Each refusal names the setting of `compile` that would work."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from qcompile.formats.external.checkpoint import Checkpoint, Site, encoding_of
from qcompile.ir.encodings import Encoding, GroupedEncoding, Zero
from qcompile.ir.layers import QuantizedLayer
from qcompile.ir.rounding import Rounding

_SERVED_GROUPS = (32, 64, 128, -1)
# Features that a format can hold but that some of its readers silently ignore, by the name that `allow=` takes.
HAZARDS = {
    "g_idx": "vLLM has dropped g_idx: it either refuses such a checkpoint, or loads it and gives wrong output",
    "hadamard": "transformers ignores a transform_config: it loads such a checkpoint and gives wrong output",
}


@dataclass(frozen=True)
class Limits:
    """What a format can hold, and which part of that vLLM runs."""

    encodings: tuple[type[Encoding], ...]  # any other is refused by name
    bits: tuple[int, ...]
    symmetric_bits: tuple[int, ...] = ()  # further widths, which take no zero points
    scale_dtype: torch.dtype | None = torch.float16  # None is the model's own
    positive_scales: bool = False  # as its own quantizer makes them. Only `target=` keeps to this
    float_zeros: bool = False
    block: int = 1  # groups are multiples of this
    whole_words: bool = False  # rows and columns must fill int32 words
    one_scheme: bool = False
    packs_tables: bool = False
    int8_inputs: bool = False  # with one step a token
    transposed: bool = False  # takes layers whose parameter is `[inputs, outputs]`
    served: bool = True  # by vLLM, which stacks siblings and splits layers across GPUs
    g_idx: bool = False  # holds an order of the input's channels
    hadamard: bool = False  # holds online rotations
    divisors: bool = False  # of an activation's output
    # Of all that the format holds, vLLM on CUDA takes:
    served_bits: tuple[int, ...] = ()
    served_zeros: tuple[int, ...] = ()  # the widths at which it takes zero points
    humming: bool = False  # other widths too, and packed weights with int8 inputs, if it has those kernels
    readers: str = ""  # who takes the rest

    def wants_symmetric(self, bits: int) -> bool:
        """Whether the format holds this width, and its main reader takes it only without zero points."""
        return bits in self.symmetric_bits or (self.served and bits in self.bits and bits not in self.served_zeros)

    def unserved(self, checkpoint: Checkpoint) -> Iterator[str]:
        """Give each reason why vLLM would refuse a checkpoint that the format holds, with the setting that works."""
        widths, groups = " or ".join(map(str, self.served_bits)), checkpoint.group_sizes()
        verb, only = ("runs", "only with its Humming kernels") if self.humming else ("does not run", "in this format")
        for name, layer in checkpoint.layers.items():
            stored = encoding_of(layer)
            if stored.bits not in self.served_bits:
                yield f"vLLM {verb} {stored.bits} bits {only}: use bits={widths}"
            elif layer.rounding and stored.bits < 8:
                yield f"vLLM {verb} {stored.bits} bits with int8 inputs {only}: use 'W8A8' or 'W4A16'"
            if stored.zero is not Zero.IMPLIED and stored.bits not in self.served_zeros:
                yield f"vLLM takes no zero points at {stored.bits} bits in this format: use symmetric=True"
            if groups[name] not in _SERVED_GROUPS:
                yield f"vLLM's kernels have no groups of {groups[name]}: use group_size=32, 64 or 128"

    def holds(self, encoding: str) -> bool:
        return any(kind.name == encoding for kind in self.encodings)

    def lacks(self, layers: Mapping[str, QuantizedLayer], target: str) -> Iterator[str]:
        """Give those `problems` that the layers alone show. `target` is the format's name."""
        for name, layer in layers.items():
            if (stored := layer.weight.format) and not self.holds(stored.name):
                held = " or ".join(repr(encoding.name) for encoding in self.encodings)
                yield (
                    f"{name} has the encoding {stored.name!r}, and the format holds only {held}. Compile the float "
                    f"model with {self._settings_for(stored, target)}, or export to 'dense'"
                )
            if layer.before and not self.hadamard:
                yield f"{name} follows an online Hadamard rotation. {_unrotated(target)}"

    def _settings_for(self, stored: Encoding, target: str) -> str:
        """The settings of `compile` that give weights like `stored` in a form that the format holds."""
        settings = f"target={target!r}"
        if isinstance(stored, GroupedEncoding) and stored.bits not in self.bits:
            settings += f", bits={min((x for x in self.bits if x > stored.bits), default=max(self.bits))}"
        return f"{settings} and encoding='auto'"

    def problems(self, checkpoint: Checkpoint, tensor_parallel: int, target: str) -> Iterator[str]:
        """Give each reason why the format cannot hold a checkpoint, with the setting that works."""
        if lacking := next(self.lacks(checkpoint.layers, target), None):
            yield lacking
            return
        sites = {name: checkpoint.sites[name] for name in checkpoint.layers}
        common = math.gcd(*(site.columns // _shards(site, tensor_parallel) for site in sites.values()))
        for name, layer in checkpoint.layers.items():
            yield from (f"{name} {x}" for x in self._of_layer(layer, sites[name], tensor_parallel, target))
            yield from (f"{name} {x}" for x in self._of_groups(layer, _shards(sites[name], tensor_parallel), common))
        groups = checkpoint.group_sizes()
        schemes = {
            name: (encoding_of(x).bits, groups[name], encoding_of(x).zero, x.rounding)
            for name, x in checkpoint.layers.items()
        }
        if self.one_scheme and len({scheme[:2] for scheme in schemes.values()}) > 1:
            yield "its layers differ in bits or group size, and it has one scheme for all. Leave out overrides"
        first: dict[str, str] = {}
        for name, site in checkpoint.sites.items() if self.served else ():
            if not site.is_table and schemes.get(name) != schemes.get(sibling := first.setdefault(site.source, name)):
                yield (
                    f"{sibling} and {name} read one input, so vLLM stacks them, but they do not share a scheme. Make "
                    "ignore and overrides cover both"
                )

    def _of_layer(self, layer: QuantizedLayer, site: Site, tensor_parallel: int, target: str) -> Iterator[str]:
        stored, setting = encoding_of(layer), "head_bits" if site.is_table else "bits"
        if layer.divisors and not self.divisors:
            yield "divides its input by AWQ's act.scales, which only that format has. Export to 'awq' or 'dense'"
        if stored.bits not in self.bits + self.symmetric_bits:
            widths = " or ".join(map(str, sorted(self.bits + self.symmetric_bits)))
            yield f"has {stored.bits} bits. Use {setting}={widths}"
        if stored.bits in self.symmetric_bits and stored.zero is not Zero.IMPLIED:
            yield f"has zero points, which it lacks at {stored.bits} bits. Use symmetric=True"
        if stored.zero is Zero.FLOAT and not self.float_zeros:
            yield "has fractional zero points, as HQQ gives. Use method='gptq', 'awq' or 'rtn', or export to 'dense'"
        if layer.rounding and not self.int8_inputs:
            yield "rounds its input, which the format cannot. Use activation_bits=16, or 'compressed-tensors'"
        if layer.rounding not in (None, Rounding.of(8, None, stored.columns)):
            yield "rounds its input other than to 8 bits a token. Use activation_bits=8 with no activation_group_size"
        is_served = stored.zero is Zero.IMPLIED and (stored.bits == 4 or (stored.bits, stored.groups) == (8, 1))
        if layer.rounding and not is_served:
            yield (
                "rounds its input, which vLLM does only for symmetric weights of 4 bits, or of 8 with one group a row. "
                "Use the scheme 'W4A8' or 'W8A8'"
            )
        if layer.rounding and layer.order is not None:
            yield "has both a g_idx and rounded inputs, which no reader runs together. Use act_order='static'"
        if site.is_transposed and not self.transposed:
            yield "is stored transposed, which its readers cannot load packed. Use the format 'gptq' or 'dense'"
        if layer.order is not None and not self.g_idx:
            yield "reads its input in another order, and the format has no g_idx. Use act_order='static'"
        for block in layer.before:
            if not isinstance(block, int) or stored.columns % block:
                yield f"has {stored.columns} inputs, which Hadamard blocks of {block} do not tile. {_unrotated(target)}"
            if site.has_bias or tensor_parallel > 1:
                cause = "has a bias" if site.has_bias else "is split across GPUs"
                yield f"{cause}, and vLLM runs no online Hadamard rotation there. {_unrotated(target)}"
        rows = stored.rows // (1 if site.is_inner else tensor_parallel)
        if self.whole_words and (rows * stored.bits % 32 or stored.columns * stored.bits % 32):
            yield f"has {rows} x {stored.columns} weights a GPU, which do not fill 32-bit words. Add it to ignore"

    def _of_groups(self, layer: QuantizedLayer, shards: int, common: int) -> Iterator[str]:
        """The problems with a layer's groups. `common` divides every layer's width on one GPU."""
        stored = encoding_of(layer)
        if stored.columns % self.block:
            yield f"has {stored.columns} inputs, which blocks of {self.block} do not tile. Add it to ignore"
        if stored.columns % shards:
            yield f"has {stored.columns} inputs, which {shards} GPUs cannot share. Use another tensor_parallel"
        fitting = next((size for size in (128, 64, 32, 16) if common % size == 0 and size % self.block == 0), None)
        remedy = f"Use group_size={fitting}"
        if stored.group_size % self.block:
            yield f"has groups of {stored.group_size}, which are no multiple of its blocks of {self.block}. {remedy}"
        if self.served and stored.groups > 1 and (width := stored.columns // shards) % stored.group_size:
            inputs = f"{width} inputs" + (f" on each of {shards} GPUs" if shards > 1 else "")
            yield f"has {inputs}, so groups of {stored.group_size} would leave a short last group. {remedy}"


def _unrotated(target: str) -> str:
    return f"Use rotate=('R2',), or target={target!r} with rotate left at 'auto'"


def _shards(site: Site, tensor_parallel: int) -> int:
    """The number of parts into which tensor parallelism splits a layer's columns."""
    return tensor_parallel if site.is_inner else 1


def hazards_of(checkpoint: Checkpoint) -> list[str]:
    layers = checkpoint.layers.values()
    found = {"g_idx": any(x.order is not None for x in layers), "hadamard": any(x.before for x in layers)}
    return [hazard for hazard, is_present in found.items() if is_present]
