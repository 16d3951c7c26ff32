"""bitsandbytes NF4 and FP4: `w = table[code] * absmax`, in blocks of the flattened weight, the even code high."""

import json
import math

import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.formats.external.checkpoint import Site, packed_layer
from qcompile.formats.external.settings import Settings, UnsupportedError
from qcompile.formats.external.skeleton import Source
from qcompile.formats.external.words import by_group, flat_group_size
from qcompile.formats.pretrained.tensors import FLOATS
from qcompile.ir.encodings import PackedWeight, TableEncoding, Zero
from qcompile.ir.encodings.bits import unpack_bits
from qcompile.ir.layers import QuantizedLayer

MARK = "weight.absmax"

_BITS = 4


def check(settings: Settings) -> str:
    if not (settings.data.get("load_in_4bit") or settings.data.get("_load_in_4bit")):
        raise UnsupportedError("it is in bitsandbytes' 8-bit format, LLM.int8, and qcompile reads only NF4 and FP4")
    settings.one_of("bnb_4bit_quant_type", ("nf4", "fp4"), "fp4")
    return MARK


def read(source: Source) -> dict[str, QuantizedLayer]:
    return {name: _layer(source, f"{name}.weight", site) for name, site in source.marked(MARK).items()}


def _state(source: Source, name: str) -> Settings:
    key = f"{name}.quant_state.bitsandbytes__{source.settings.get('bnb_4bit_quant_type', str, 'fp4')}"
    try:
        return Settings(dict(json.loads(source.tensors.take(key, None, [torch.uint8]).load().numpy().tobytes())), key)
    except (ValueError, TypeError, RecursionError) as error:
        raise QCompileError(f"{key} holds no JSON object") from error


def _block(state: Settings, key: str) -> int:
    if (size := state.get(key, int)) < 1:
        raise QCompileError(f"{state.path}.{key} is {size}")
    return size


def _layer(source: Source, name: str, site: Site) -> QuantizedLayer:
    tensors, state, rows, columns = source.tensors, _state(source, name), site.rows, site.columns
    if (shape := state.get("shape", list)) != [rows, columns]:
        raise QCompileError(f"{state.path} gives the shape {shape!s:.60}, but the config implies {[rows, columns]}")
    block = min(_block(state, "blocksize"), rows * columns)
    blocks, group_size = math.ceil(rows * columns / block), flat_group_size(columns, block)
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
        return outer_table.float()[absmax.load().int()] * outer_absmax.float()[torch.arange(blocks) // outer] + offset

    def load() -> PackedWeight:
        pairs = packed.load().flatten().view(torch.uint8)
        codes = unpack_bits(pairs >> _BITS | pairs << _BITS, _BITS, rows * columns).view(rows, columns)
        return stored.pack(codes, by_group(scales(), rows, columns, block))

    return packed_layer(stored, load)
