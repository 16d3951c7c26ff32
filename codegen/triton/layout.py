"""How the Triton kernels store a packed weight.

Codes are split into planes of 1, 2, 4 or 8 bits, and rows into blocks of 128 columns. In one block, a row's plane of
`p` bits is `8 * p` 16-bit words of `16 / p` fields. They are in the order in which a tensor core wants them: it takes
columns `8 q + 2 t + e` from thread `t` of four, as the halves `e` of its register `q`. With `q = i * 16 / p + f`, that
column is field `f` of word `[t, i, e]`. So a thread's words are one wide load, and one shift and one mask of 32 bits
give a register. A plane's rows follow each other, which makes any tile of rows one run of memory.

Scales and zeros are `[G, N]`, and are read as 32-bit words: Triton does not prefetch a narrower load.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.codegen.spec import Format
from qcompile.ir.encodings import GroupedEncoding, IntEncoding, PackedWeight, TableEncoding, Zero
from qcompile.ir.encodings.bits import pack_bits, unpack_bits

ENCODINGS = (IntEncoding, TableEncoding)
"""The encodings that this file lays out and the templates decode. Any other runs on the reference kernel."""

BLOCK = 128
_SLAB_ELEMENTS = 1 << 24  # how many codes are held unpacked at a time


@dataclass(frozen=True)
class Plane:
    """Bits `[low, low + bits)` of every code."""

    bits: int
    low: int

    @property
    def words(self) -> int:
        """The 16-bit words of one row of one block."""
        return BLOCK * self.bits // 16

    @property
    def start(self) -> int:
        """The words that the earlier planes take, for one row of one block."""
        return BLOCK * self.low // 16

    @property
    def fields(self) -> int:
        """The fields in one word."""
        return 16 // self.bits

    @property
    def mask(self) -> int:
        return 2**self.bits - 1


def grouped(weight: Format) -> GroupedEncoding:
    assert isinstance(weight, ENCODINGS)
    return weight


def planes(bits: int) -> list[Plane]:
    widths = [width for width in (8, 4, 2, 1) if bits & width]
    return [Plane(width, sum(widths[:index])) for index, width in enumerate(widths)]


def blocks(weight: GroupedEncoding) -> int:
    return -(-weight.columns // BLOCK)


def padded_rows(weight: GroupedEncoding) -> int:
    """The `N` of the scales and zeros: whole 32-bit words, even at one byte each."""
    return -(-weight.rows // 4) * 4


def tensor_types(weight: GroupedEncoding) -> dict[str, torch.dtype]:
    """The names and types of what `pack` gives, in order."""
    types = {"codes": torch.int16, "scales": torch.int32}
    if weight.zero is not Zero.IMPLIED:
        types["zeros"] = torch.int32
    if isinstance(weight, TableEncoding):
        types["table"] = torch.float32
    return types


def tensor_sizes(weight: GroupedEncoding) -> dict[str, int]:
    """The number of elements of each tensor that `pack` gives."""
    grid, scale_bytes = weight.groups * padded_rows(weight), weight.scale_dtype.itemsize
    sizes = {
        "codes": blocks(weight) * weight.rows * BLOCK * weight.bits // 16,
        "scales": grid * scale_bytes // 4,
        "zeros": grid * (scale_bytes if weight.zero is Zero.FLOAT else 1) // 4,
        "table": 2**weight.bits,
    }
    return {name: sizes[name] for name in tensor_types(weight)}


def pack(weight: PackedWeight) -> tuple[Tensor, ...]:
    """Repack `weight` for the kernels, on its own device."""
    form, tensors = grouped(weight.encoding), weight.tensors
    codes = tensors["codes"].new_empty(blocks(form), form.rows * BLOCK * form.bits // 16, dtype=torch.int16)
    for rows in _slabs(form):
        slab = F.pad(unpack_bits(tensors["codes"][rows], form.bits, form.columns), (0, -form.columns % BLOCK))
        for plane in planes(form.bits):
            fields = (slab >> plane.low & plane.mask).reshape(len(slab), -1, plane.bits, plane.fields, 8)
            words = pack_bits(fields.permute(1, 0, 2, 4, 3), plane.bits).view(torch.int16)  # blocks, rows, i, (t e), 1
            words = words.view(blocks(form), len(slab), plane.bits, 4, 2).transpose(2, 3)
            _words(codes, form, plane)[:, rows] = words.flatten(2)

    grids = [tensors["scales"]]
    if (zeros := tensors.get("zeros")) is not None:
        grids.append(zeros if form.zero is Zero.FLOAT else unpack_bits(zeros, form.bits, form.groups))
    grids = [F.pad(grid.T, (0, padded_rows(form) - form.rows)).flatten().view(torch.int32) for grid in grids]
    return (codes, *grids, *(tensors[name].contiguous() for name in form.shared))


def unpack(form: GroupedEncoding, stored: Sequence[Tensor]) -> PackedWeight:
    """The inverse of `pack`."""
    held = dict(zip(tensor_types(form), stored, strict=True))
    slabs = []
    for rows in _slabs(form):
        parts = []
        for plane in planes(form.bits):
            words = _words(held["codes"], form, plane)[:, rows, :, None].contiguous().view(torch.uint8)
            fields = unpack_bits(words, plane.bits, plane.fields).unflatten(2, (4, plane.bits, 2))  # t, i, e, f
            parts.append(fields.permute(1, 0, 3, 5, 2, 4).flatten(1) << plane.low)
        slabs.append(pack_bits(sum(parts[1:], parts[0])[:, : form.columns], form.bits))

    def grid(name: str, dtype: torch.dtype) -> Tensor:
        return held[name].view(dtype).view(form.groups, -1)[:, : form.rows].T

    zeros = grid("zeros", form.scale_dtype if form.zero is Zero.FLOAT else torch.uint8) if "zeros" in held else None
    shared = {name: held[name] for name in form.shared}
    return form.with_codes(torch.cat(slabs), grid("scales", form.scale_dtype), zeros, **shared)


def _slabs(form: GroupedEncoding) -> list[slice]:
    step = max(1, _SLAB_ELEMENTS // form.columns)
    return [slice(start, start + step) for start in range(0, form.rows, step)]


def _words(codes: Tensor, form: GroupedEncoding, plane: Plane) -> Tensor:
    """One plane, as a view `[blocks, N, words]`."""
    return codes.narrow(1, plane.start * form.rows, plane.words * form.rows).unflatten(1, (form.rows, plane.words))
