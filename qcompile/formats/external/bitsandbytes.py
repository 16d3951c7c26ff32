"""Read bitsandbytes NF4 and FP4: `w = table[code] * absmax` in blocks of the flat weight, even codes in high bits."""

import json
import math

import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.formats.external.checkpoint import packed_layer
from qcompile.formats.external.reading import Reader
from qcompile.formats.external.settings import Settings, UnsupportedError
from qcompile.formats.external.sites import Site
from qcompile.formats.external.words import by_group
from qcompile.formats.pretrained.tensors import FLOATS
from qcompile.ir.encodings import PackedWeight, TableEncoding, Zero
from qcompile.ir.encodings.bits import unpack_bits
from qcompile.ir.layers import QuantizedLayer

_BITS = 4


class BitsAndBytesReader(Reader):
    marker = "weight.absmax"

    def check_settings(self) -> None:
        if not (self.settings.data.get("load_in_4bit") or self.settings.data.get("_load_in_4bit")):
            raise UnsupportedError("it is in bitsandbytes' 8-bit format, LLM.int8, and qcompile reads only NF4 and FP4")
        self.settings.one_of("bnb_4bit_quant_type", ("nf4", "fp4"), "fp4")

    def _state(self, name: str) -> Settings:
        key = f"{name}.quant_state.bitsandbytes__{self.settings.get('bnb_4bit_quant_type', str, 'fp4')}"
        try:
            return Settings(dict(json.loads(self.tensors.take(key, None, [torch.uint8]).load().numpy().tobytes())), key)
        except (ValueError, TypeError, RecursionError) as error:
            raise QCompileError(f"{key} holds no JSON object") from error

    def layer(self, name: str, site: Site) -> QuantizedLayer:
        name += ".weight"
        tensors, state, rows, columns = self.tensors, self._state(name), site.rows, site.columns
        if (shape := state.get("shape", list)) != [rows, columns]:
            raise QCompileError(f"{state.path} gives the shape {shape!s:.60}, but the config implies {[rows, columns]}")
        block = min(_block(state, "blocksize"), rows * columns)
        blocks, group_size = math.ceil(rows * columns / block), math.gcd(columns, block)
        stored_as = tensors.take(name, None, (torch.uint8, *FLOATS)).type.dtype  # bytes may be viewed as floats
        packed = tensors.take(name, (math.ceil(rows * columns / 2) // stored_as.itemsize, 1))
        levels = tuple(tensors.take(f"{name}.quant_map", [2**_BITS], FLOATS).float().tolist())
        stored = TableEncoding(rows, columns, _BITS, group_size, Zero.IMPLIED, torch.float32, levels=levels)
        is_nested = f"{name}.nested_absmax" in tensors
        absmax = tensors.take(f"{name}.absmax", [blocks], [torch.uint8] if is_nested else FLOATS)
        if is_nested:
            outer, offset = _block(state, "nested_blocksize"), state.get("nested_offset", float)
            outer_absmax = tensors.take(f"{name}.nested_absmax", [math.ceil(blocks / outer)], FLOATS)
            outer_table = tensors.take(f"{name}.nested_quant_map", [256], FLOATS)

        def scales() -> Tensor:
            if not is_nested:
                return absmax.float()
            outer_scales = outer_absmax.float()[torch.arange(blocks) // outer]
            return outer_table.float()[absmax.load().int()] * outer_scales + offset

        def load() -> PackedWeight:
            pairs = packed.load().flatten().view(torch.uint8)
            codes = unpack_bits(pairs >> _BITS | pairs << _BITS, _BITS, rows * columns).view(rows, columns)
            return stored.pack(codes, by_group(scales(), rows, columns, block))

        return packed_layer(stored, load)


def _block(state: Settings, key: str) -> int:
    if (size := state.get(key, int)) < 1:
        raise QCompileError(f"{state.path}.{key} is {size}")
    return size
