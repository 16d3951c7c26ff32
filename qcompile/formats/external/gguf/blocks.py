"""GGUF's block types, and the conversion between their bytes and a `PackedWeight`. No code changes either way.

A row is a sequence of blocks, and a block is a sequence of fields. The fields have the names of `BlockEncoding`'s
tensors. A code that is cut into two fields has its low bits in one and its high bits in the other.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.formats.external.words import in_float16
from qcompile.ir.encodings import (
    BlockEncoding,
    Encoding,
    IntEncoding,
    Iq4Encoding,
    KQuantEncoding,
    Mxfp4Encoding,
    Nvfp4Encoding,
    PackedWeight,
    ScalarEncoding,
    TableEncoding,
    Zero,
)
from qcompile.ir.encodings.levels import IQ4

FLOAT_TYPES = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
BLOCK = 32  # the columns of a block that has one float scale
_STEP = 2**20  # weights that are converted at a time, so that the intermediate arrays stay in the cache
_FP8_NAN = 127


@dataclass(frozen=True)
class _Field:
    """Whole bytes. `read` takes them as `[blocks, size]` and gives `[blocks, values]`, and `write` is its inverse."""

    name: str
    size: int  # in bytes
    flip: int = 0  # 128 turns a signed byte into a code that counts from the lowest level

    def read(self, data: np.ndarray) -> np.ndarray:
        return data ^ self.flip

    def write(self, values: np.ndarray) -> np.ndarray:
        return values ^ self.flip


@dataclass(frozen=True)
class _Half(_Field):
    size: int = 2

    def read(self, data: np.ndarray) -> np.ndarray:
        return data.view(np.float16)

    def write(self, values: np.ndarray) -> np.ndarray:
        return values.view(np.uint8)


@dataclass(frozen=True, kw_only=True)
class _Bits(_Field):
    """Each `run` bytes hold `run` values in their lowest `bits` bits, the next `run` values above those, and so on."""

    bits: int
    run: int
    above: int = 0  # how many of each value's lower bits are in another field

    def read(self, data: np.ndarray) -> np.ndarray:
        lanes = ((data >> shift & 2**self.bits - 1) << self.above for shift in range(0, 8, self.bits))
        # numpy copies a run much faster as one item than as an axis of bytes.
        return np.stack([x.view(f"V{self.run}") for x in lanes], -1).reshape(len(data), -1).view(np.uint8)

    def write(self, values: np.ndarray) -> np.ndarray:
        runs = (values >> self.above & 2**self.bits - 1).view(f"V{self.run}").reshape(len(values), -1, 8 // self.bits)
        lanes = (runs[..., lane].copy().view(np.uint8) << lane * self.bits for lane in range(8 // self.bits))
        return sum(lanes, np.zeros((), np.uint8))


@dataclass(frozen=True)
class _SixBits(_Field):
    """Eight scale codes and eight offset codes in 12 bytes.

    The first four of each kind have a byte each. The last four have their high bits above those, and their low bits
    in the last four bytes.
    """

    size: int = 12

    def read(self, data: np.ndarray) -> np.ndarray:
        s, t, low = np.split(data, 3, 1)
        return np.hstack([s & 63, low & 15 | s >> 6 << 4, t & 63, low >> 4 | t >> 6 << 4])

    def write(self, values: np.ndarray) -> np.ndarray:
        s, last_s, t, last_t = np.split(values, 4, 1)
        return np.hstack([s | last_s >> 4 << 6, t | last_t >> 4 << 6, last_s & 15 | last_t << 4])


@dataclass(frozen=True)
class _Layout:
    encoding: Callable[[int, int], ScalarEncoding]  # of a matrix with these rows and columns
    fields: tuple[_Field, ...]  # in the file's order. "scale_codes" holds any offset codes after the scale codes


def _layout(encoding: Callable[..., ScalarEncoding], *fields: _Field, **settings: object) -> _Layout:
    return _Layout(partial(encoding, **settings), fields)


_codes, _scales = partial(_Bits, "codes"), partial(_Bits, "scale_codes")
_D, _DMIN, _S = _Half("units"), _Half("offset_units"), _SixBits("scale_codes")
_NIBBLES, _FIFTH_BITS = _codes(16, bits=4, run=16), _codes(4, bits=1, run=1, above=4)
_plain = partial(IntEncoding, group_size=BLOCK, zero=Zero.IMPLIED)
_offset = partial(IntEncoding, group_size=BLOCK, zero=Zero.OFFSET)
_LAYOUTS = {
    Type.Q4_0: _layout(_plain, _D, _NIBBLES, bits=4),
    Type.Q4_1: _layout(_offset, _D, _DMIN, _NIBBLES, bits=4),
    Type.Q5_0: _layout(_plain, _D, _FIFTH_BITS, _NIBBLES, bits=5),
    Type.Q5_1: _layout(_offset, _D, _DMIN, _FIFTH_BITS, _NIBBLES, bits=5),
    Type.Q8_0: _layout(_plain, _D, _Field("codes", 32, flip=128), bits=8),
    Type.Q2_K: _layout(KQuantEncoding.of, _scales(16, bits=4, run=16), _codes(64, bits=2, run=32), _D, _DMIN, bits=2),
    Type.Q3_K: _layout(
        KQuantEncoding.of,
        *(_codes(32, bits=1, run=32, above=2), _codes(64, bits=2, run=32)),
        *(_scales(8, bits=4, run=8), _scales(4, bits=2, run=4, above=4), _D),
        bits=3,
    ),
    Type.Q4_K: _layout(KQuantEncoding.of, _D, _DMIN, _S, _codes(128, bits=4, run=32), bits=4),
    Type.Q5_K: _layout(
        KQuantEncoding.of, _D, _DMIN, _S, _codes(32, bits=1, run=32, above=4), _codes(128, bits=4, run=32), bits=5
    ),
    Type.Q6_K: _layout(
        KQuantEncoding.of,
        *(_codes(128, bits=4, run=64), _codes(64, bits=2, run=32, above=4), _Field("scale_codes", 16, flip=128), _D),
        bits=6,
    ),
    Type.IQ4_NL: _layout(TableEncoding, _D, _NIBBLES, bits=4, group_size=BLOCK, zero=Zero.IMPLIED, levels=IQ4),
    Type.IQ4_XS: _layout(
        Iq4Encoding.of, _D, _scales(2, bits=2, run=1, above=4), _scales(4, bits=4, run=1), _codes(128, bits=4, run=16)
    ),
    Type.MXFP4: _layout(Mxfp4Encoding.of, _Field("scale_codes", 1), _NIBBLES),
    Type.NVFP4: _layout(Nvfp4Encoding.of, _Field("scale_codes", 4), _codes(32, bits=4, run=8)),
}
BLOCK_TYPES = tuple(_LAYOUTS)


def encoding_for(kind: Type, rows: int, columns: int) -> ScalarEncoding:
    """The encoding of the weight that `from_blocks` gives."""
    return _LAYOUTS[kind].encoding(rows, columns)


def type_for(stored: Encoding) -> Type | None:
    """The block type that holds this encoding's codes, or `None`.

    A group of several blocks repeats its scale in each, and zero points become offsets, which are rounded to float16.
    """
    if not isinstance(stored, ScalarEncoding):
        return None
    for kind in (kind for kind in _LAYOUTS if stored.columns % GGML_QUANT_SIZES[kind][0] == 0):
        own = encoding_for(kind, stored.rows, stored.columns)
        if _family(own) == _family(stored) and stored.group_size % own.group_size == 0:
            return kind
    return None


def _family(stored: ScalarEncoding) -> tuple[object, ...]:
    return stored.name, stored.bits, stored.zero is Zero.IMPLIED, getattr(stored, "levels", None)


def from_blocks(kind: Type, data: np.ndarray) -> PackedWeight:
    """Make a weight from the bytes `[rows, bytes of a row]` of a tensor.

    NVFP4's blocks have no unit, so its `units` are 1. A file may hold them in a tensor of their own.
    """
    block, size = GGML_QUANT_SIZES[kind]
    stored = encoding_for(kind, len(data), data.shape[1] // size * block)
    tensors = {name: torch.empty(shape, dtype=dtype) for name, (shape, dtype) in stored.tensor_types().items()}
    for rows in _steps(stored):
        part = data[rows]
        weight = _weight(encoding_for(kind, len(part), stored.columns), _read_fields(kind, part))
        for name, x in weight.tensors.items():
            tensors[name][slice(None) if name in stored.shared else rows] = x
    return PackedWeight(stored, tensors)


def to_blocks(weight: PackedWeight, name: str) -> Tensor:
    """The bytes `[rows, bytes of a row]` of a weight, in the type that `type_for` gives. Errors call it `name`."""
    stored, kind = weight.encoding, type_for(weight.encoding)
    assert kind is not None
    block, size = GGML_QUANT_SIZES[kind]
    data = np.empty((stored.rows, stored.columns // block * size), np.uint8)
    for rows in _steps(stored):
        part = weight[rows].to("cpu")
        blocks = part.encoding.rows * stored.columns // block
        fields = {key: x.contiguous().view(blocks, -1).numpy() for key, x in _fields(part, name).items()}
        if "offset_codes" in fields:
            fields["scale_codes"] = np.hstack([fields["scale_codes"], fields["offset_codes"]])
        data[rows] = np.hstack([x.write(fields[x.name]) for x in _LAYOUTS[kind].fields]).reshape(-1, data.shape[1])
    return torch.from_numpy(data)


def _steps(stored: Encoding) -> list[slice]:
    rows = max(_STEP // stored.columns, 1)
    return [slice(start, start + rows) for start in range(0, stored.rows, rows)]


def _read_fields(kind: Type, data: np.ndarray) -> dict[str, Tensor]:
    blocks, start = data.reshape(-1, GGML_QUANT_SIZES[kind][1]), 0
    fields: dict[str, np.ndarray] = {}
    for field in _LAYOUTS[kind].fields:
        values = field.read(blocks[:, start : (start := start + field.size)].copy())
        fields[field.name] = fields[field.name] | values if field.name in fields else values
    if {"scale_codes", "offset_units"} <= fields.keys():
        fields["scale_codes"], fields["offset_codes"] = np.split(fields["scale_codes"], 2, 1)
    return {name: torch.from_numpy(x).reshape(len(data), -1) for name, x in fields.items()}


def _weight(stored: ScalarEncoding, fields: dict[str, Tensor]) -> PackedWeight:
    if isinstance(stored, Nvfp4Encoding):  # GGUF reads a scale without its sign, and takes NaN for 0
        codes = fields["scale_codes"]
        fields |= {"scale_codes": (codes & 127) * (codes != _FP8_NAN), "units": torch.ones(stored.rows, 1)}
    if isinstance(stored, BlockEncoding):
        return stored.from_fields(fields)
    offsets = -fields["offset_units"] if stored.zero is Zero.OFFSET else None  # Q4_1 and Q5_1 add theirs
    return stored.pack(fields["codes"], fields["units"], offsets)


def _fields(weight: PackedWeight, name: str) -> dict[str, Tensor]:
    """The inverse of `_weight`, which also takes longer groups and zero points."""
    stored = weight.encoding
    if isinstance(stored, Nvfp4Encoding):
        if (weight.tensors["units"] != 1).any() or (weight.tensors["scale_codes"] >= _FP8_NAN).any():
            raise QCompileError(f"{name} has a scale for the whole tensor, or negative ones. GGUF's NVFP4 has neither")
        return {key: x for key, x in stored.fields(weight.tensors).items() if key != "units"}
    if isinstance(stored, BlockEncoding):
        return stored.fields(weight.tensors)
    assert isinstance(stored, ScalarEncoding)
    codes, scales, zeros = stored.unpack(weight.tensors)
    group = torch.arange(0, stored.columns, BLOCK) // stored.group_size
    offsets = zeros if stored.zero is Zero.OFFSET else zeros * scales.float()
    return {"codes": codes, "units": in_float16(scales, name)[:, group], "offset_units": -offsets.half()[:, group]}
