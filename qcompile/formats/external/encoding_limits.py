"""What a format holds of each encoding, and which part of that vLLM runs. `Limits` has one of these for each."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from qcompile.formats.external.checkpoint import encoding_of
from qcompile.formats.external.small_floats import Block
from qcompile.ir.encodings import Encoding, Fp8Encoding, GroupedEncoding, IntEncoding, TableEncoding, Zero
from qcompile.ir.encodings.levels import Table
from qcompile.ir.layers import QuantizedLayer
from qcompile.ir.rounding import Rounding

_SERVED_GROUPS = (32, 64, 128, -1)
_BY_ROW = "Use 'FP8_DYNAMIC', which has a scale for each row and token"
_ZEROS = {
    Zero.FLOAT: "has fractional zero points, as HQQ gives. Use method='gptq', 'awq' or 'rtn', or export to 'dense'",
    Zero.OFFSET: "has offsets in place of zero points, as GGUF's Q4_1 does. Export to 'gguf' or 'dense'",
}


class Share(NamedTuple):
    """The part of a layer that one GPU holds under tensor parallelism."""

    rows: int
    columns: int
    shards: int  # the number of parts into which the layer's columns are split
    common: int  # divides the columns of every layer's share
    is_stacked: bool  # vLLM puts more rows after these: a sibling's, or another GPU's
    is_expert: bool
    bits_setting: str  # the field of `Scheme` that sets the layer's bits

    @property
    def inputs(self) -> str:
        return f"{self.columns} inputs" + (f" on each of {self.shards} GPUs" if self.shards > 1 else "")

    def fitting(self, block: int = 1) -> int | None:
        """The largest usual group size that tiles every layer, and is a multiple of `block`."""
        return next((size for size in (128, 64, 32, 16) if self.common % size == 0 and size % block == 0), None)


@dataclass(frozen=True)
class EncodingLimits:
    """The format holds this encoding at all of its widths, with float inputs. A subclass narrows or widens that."""

    encoding: type[GroupedEncoding]
    _: KW_ONLY
    block: int = 1  # a row's length is a multiple of this

    def covers(self, stored: Encoding) -> bool:
        return type(stored) is self.encoding

    def problems(self, layer: QuantizedLayer, share: Share) -> Iterator[str]:
        """Give each reason why the format cannot hold a layer that this covers, with the setting that works."""
        if share.columns % self.block:
            yield f"has {share.inputs}, which blocks of {self.block} do not tile. Add it to ignore"
        if layer.order is not None and self.encoding is not IntEncoding:
            yield "reads its input in another order, which only integer layers can. Use act_order='static'"
        if layer.rounding:
            yield from self._of_rounding(layer, layer.rounding, share)

    def _of_rounding(self, layer: QuantizedLayer, rounding: Rounding, share: Share) -> Iterator[str]:
        yield f"rounds its input, which the format cannot for {self.encoding.name!r}. Use activation_bits=16"

    def unserved(self, layer: QuantizedLayer, share: Share, group_size: int) -> Iterator[str]:
        """Give each reason why vLLM would refuse a layer that the format holds. `group_size` is the config's."""
        yield from ()


@dataclass(frozen=True, kw_only=True)
class TableLimits(EncodingLimits):
    """The format holds one table of levels, with no zero points."""

    encoding: type[GroupedEncoding] = TableEncoding
    levels: Table

    def covers(self, stored: Encoding) -> bool:
        if not isinstance(stored, TableEncoding):
            return False
        return stored.levels == self.levels and stored.zero is Zero.IMPLIED and stored.group_size % self.block == 0


@dataclass(frozen=True, kw_only=True)
class IntLimits(EncodingLimits):
    encoding: type[GroupedEncoding] = IntEncoding
    bits: tuple[int, ...]
    symmetric_bits: tuple[int, ...] = ()  # further widths, which take no zero points
    zeros: tuple[Zero, ...] = (Zero.INTEGER,)  # the kinds that it stores
    short_groups: bool = False  # a row's last group may be short
    whole_words: bool = False  # rows and columns must fill int32 words
    int8_inputs: bool = False  # with one step a token
    # Of all that, vLLM on CUDA takes:
    served_bits: tuple[int, ...] = ()
    served_zeros: tuple[int, ...] = ()  # the widths at which it takes zero points
    humming: bool = False  # all the rest too, with those kernels, which only NVIDIA's GPUs have

    @property
    def widths(self) -> list[int]:
        return sorted(self.bits + self.symmetric_bits)

    def problems(self, layer: QuantizedLayer, share: Share) -> Iterator[str]:
        stored = encoding_of(layer)
        if stored.bits not in self.widths:
            yield f"has {stored.bits} bits. Use {share.bits_setting}={' or '.join(map(str, self.widths))}"
        if stored.bits in self.symmetric_bits and stored.zero is not Zero.IMPLIED:
            yield f"has zero points, which it lacks at {stored.bits} bits. Use symmetric=True"
        if stored.zero not in (Zero.IMPLIED, *self.zeros):
            yield _ZEROS.get(stored.zero, "has zero points, which it lacks. Use symmetric=True")
        yield from super().problems(layer, share)
        if self.whole_words and (share.rows * stored.bits % 32 or stored.columns * stored.bits % 32):
            shape = f"{share.rows} x {stored.columns}"
            yield f"has {shape} weights a GPU, which do not fill 32-bit words. Add it to ignore"
        remedy = f"Use group_size={share.fitting(self.block)}"
        if stored.group_size % self.block:
            yield f"has groups of {stored.group_size}, which are no multiple of its blocks of {self.block}. {remedy}"
        if not self.short_groups and stored.groups > 1 and share.columns % stored.group_size:
            yield f"has {share.inputs}, so groups of {stored.group_size} would leave a short last group. {remedy}"

    def _of_rounding(self, layer: QuantizedLayer, rounding: Rounding, share: Share) -> Iterator[str]:
        stored = encoding_of(layer)
        if not self.int8_inputs:
            yield "rounds its input, which the format cannot. Use activation_bits=16, or 'compressed-tensors'"
        if rounding != Rounding.of(8, None, stored.columns):
            yield "rounds its input other than to 8 bits a token. Use activation_bits=8 with no activation_group_size"
        if stored.zero is not Zero.IMPLIED or not (stored.bits == 4 or (stored.bits, stored.groups) == (8, 1)):
            yield (
                "rounds its input, which vLLM does only for symmetric weights of 4 bits, or of 8 with one group a row. "
                "Use the scheme 'W4A8' or 'W8A8'"
            )

    def unserved(self, layer: QuantizedLayer, share: Share, group_size: int) -> Iterator[str]:
        stored, widths = encoding_of(layer), " or ".join(map(str, self.served_bits))
        verb, only = ("runs", "only with its Humming kernels") if self.humming else ("does not run", "in this format")
        if stored.bits not in self.served_bits:
            yield f"vLLM {verb} {stored.bits} bits {only}: use bits={widths}"
        elif layer.rounding and stored.bits < 8 and share.is_expert:
            yield f"vLLM runs experts of {stored.bits} bits with int8 inputs only on a CPU: use 'W8A8' or 'W4A16'"
        elif layer.rounding and stored.bits < 8:
            yield f"vLLM {verb} {stored.bits} bits with int8 inputs {only}: use 'W8A8' or 'W4A16'"
        if stored.zero is not Zero.IMPLIED and stored.bits not in self.served_zeros:
            takes = f"{verb} zero points" if self.humming else "takes no zero points"
            yield f"vLLM {takes} at {stored.bits} bits {only}: use symmetric=True"
        if group_size == -1 and share.is_expert and not layer.rounding:
            yield "vLLM takes experts with one group a row only on some GPUs: use group_size=32, 64 or 128"
        if group_size not in _SERVED_GROUPS:
            kernels = "kernels, bar Humming," if self.humming else "kernels"
            yield f"vLLM's {kernels} have no groups of {group_size}: use group_size=32, 64 or 128"


@dataclass(frozen=True)
class Fp8Limits(EncodingLimits):
    """Scales for each tensor, row, group or block, and inputs in float or FP8. Blocks need not tile a layer."""

    encoding: type[GroupedEncoding] = Fp8Encoding

    def problems(self, layer: QuantizedLayer, share: Share) -> Iterator[str]:
        yield from super().problems(layer, share)
        stored, block = encoding_of(layer), _block_of(layer)
        if block.columns and (block.rows == 1 or share.shards > 1) and share.columns % block.columns:
            yield f"has {share.inputs}, so groups of {block.columns} would leave a short last group. {_BY_ROW}"
        if block.rows and share.rows < stored.rows and share.rows % block.rows:
            yield f"has {share.rows} rows a GPU, which blocks of {block.rows} do not tile. {_BY_ROW}"

    def _of_rounding(self, layer: QuantizedLayer, rounding: Rounding, share: Share) -> Iterator[str]:
        if not rounding.is_fp8:
            yield "rounds its input to integers, which no reader does for FP8 weights. Use activation_bits=16"
        if (columns := encoding_of(layer).columns) % rounding.group_size:
            yield f"has {columns} inputs, which its readers cannot round in groups of {rounding.group_size}. {_BY_ROW}"

    def unserved(self, layer: QuantizedLayer, share: Share, group_size: int) -> Iterator[str]:
        height, width = _block_of(layer)
        if share.is_expert and not (height and layer.rounding):
            yield "vLLM runs FP8 experts only with FP8 inputs, and a scale for each row or block: use 'FP8_DYNAMIC'"
        if width and height != width:
            yield "vLLM's FP8 kernels have a scale for each tensor, row or square block: use 'FP8_DYNAMIC'"
        elif width and (share.columns % width or (share.is_stacked and share.rows % height)):
            yield "vLLM needs FP8 blocks to tile each layer's inputs, and the layers that it stacks: use 'FP8_DYNAMIC'"


def _block_of(layer: QuantizedLayer) -> Block:
    assert isinstance(layer.weight.format, Fp8Encoding)
    return Block.of(layer.weight.format)
