"""How the Triton kernels store a packed weight.

Codes are split into planes of 1, 2, 4 or 8 bits, and rows into blocks of 128 columns. In one block, a row's plane of
`p` bits is `8 * p` 16-bit words of `16 / p` fields. They are in the order in which a tensor core wants them: it takes
columns `8 q + 2 t + e` from thread `t` of four, as the halves `e` of its register `q`. With `q = i * 16 / p + f`, that
column is field `f` of word `[t, i, e]`. So a thread's words are one wide load, and one shift and one mask of 32 bits
give a register. A plane's rows follow each other, which makes any tile of rows one run of memory.

Three bits would take two planes, and twice the instructions. So they are laid out as four, and then the fourth of a
thread's words is folded into the spare bits of the other three, which are stored where planes of 2 and 1 bits would be.

A trellis has a plane for each bit of its codes. Columns 8 apart are a chain of its code, so a 16-bit word is 16 steps
of one chain, and shifts give the parities of them all. The first steps also need the block before.

The codes of a table of 16 levels are *paired*: each byte holds the two of one register. One `prmt` then looks up the
four codes of two registers.

Scales, zeros, offsets and units each form a *grid*, which is read as 32-bit words, since Triton does not prefetch a
narrower load. A grid is `[G, N]`, but for groups of 16, 32 or 64 it is `[blocks, N, groups of a block]`, so that it
takes no more loads than for groups of 128. Scales that are codes stay codes, and those of 6 bits take a byte.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.codegen.spec import FloatFormat, Format
from qcompile.ir.encodings import (
    BlockEncoding,
    Fp8Encoding,
    GroupedEncoding,
    IntEncoding,
    Iq4Encoding,
    KQuantEncoding,
    Mxfp4Encoding,
    Nvfp4Encoding,
    PackedWeight,
    TableEncoding,
    TrellisEncoding,
)
from qcompile.ir.encodings.bits import pack_bits, unpack_bits

_TABLES = (TableEncoding, Nvfp4Encoding, Mxfp4Encoding, Iq4Encoding)
ENCODINGS = (IntEncoding, TrellisEncoding, Fp8Encoding, KQuantEncoding, *_TABLES)
"""The encodings that this file lays out and the templates decode. Any other runs on the reference kernel."""

BLOCK = 128
_SLAB_ELEMENTS = 1 << 24  # how many codes are held unpacked at a time
_PAIRED, _UNPAIRED = (0, 1, 3, 5, 4, 2), (0, 1, 5, 2, 4, 3)  # nibble `4 e + f` of a thread's word becomes `2 f + e`


@dataclass(frozen=True)
class Plane:
    """Bits `[low, low + bits)` of every code, but for the top `spare` of them."""

    bits: int
    low: int
    spare: int = 0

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
        return 2 ** (self.bits - self.spare) - 1


@dataclass(frozen=True)
class Grid:
    """A tensor that has `count` values for each row. They are floats, or codes if `dtype` is uint8."""

    dtype: torch.dtype
    count: int
    together: int  # how many of a row's values lie side by side
    code_bits: int  # of a code in the encoding's own tensor

    @property
    def bits(self) -> int:
        """The bits that a value takes here."""
        return 4 if (self.dtype, self.code_bits, self.together) == (torch.uint8, 4, 8) else 8 * self.dtype.itemsize

    @property
    def row_bits(self) -> int:
        return self.bits * self.together

    @property
    def lines(self) -> int:
        return -(-self.count // self.together)


def grouped(weight: Format) -> GroupedEncoding:
    assert isinstance(weight, ENCODINGS)
    return weight


def is_folded(weight: GroupedEncoding) -> bool:
    """Whether its codes of three bits are laid out as four."""
    return weight.bits == 3 and not isinstance(weight, TrellisEncoding)


def has_table(weight: GroupedEncoding) -> bool:
    """Whether its levels must be looked up."""
    return isinstance(weight, _TABLES)


def is_paired(weight: GroupedEncoding) -> bool:
    """Whether the two codes of a register share a byte."""
    return weight.bits == 4 and has_table(weight)


def planes(weight: GroupedEncoding) -> tuple[Plane, ...]:
    """The planes that a kernel turns into numbers. A trellis's are first decoded to one, with a byte for each level."""
    if isinstance(weight, TrellisEncoding):
        return (Plane(8, 0, spare=8 - weight.level_bits),)
    return (Plane(4, 0, spare=1),) if is_folded(weight) else stored_planes(weight)


def stored_planes(weight: GroupedEncoding) -> tuple[Plane, ...]:
    widths = [width for width in (8, 4, 2, 1) if weight.bits & width]
    if isinstance(weight, TrellisEncoding):
        widths = [1] * weight.bits
    return tuple(Plane(width, sum(widths[:index])) for index, width in enumerate(widths))


def blocks(weight: Format) -> int:
    return -(-weight.columns // BLOCK)


def padded_rows(weight: GroupedEncoding) -> int:
    """The `N` of a grid: whole 32-bit words, even at one byte each."""
    return -(-weight.rows // 4) * 4


def together(weight: GroupedEncoding) -> int:
    """How many of a row's scales, or zeros, lie side by side."""
    return BLOCK // weight.group_size if weight.group_size in (16, 32, 64) and weight.groups > 1 else 1


def grids(weight: GroupedEncoding) -> dict[str, Grid]:
    """The encoding's tensors other than its codes and its table, under their own names."""
    code_bits, found = weight.scale_bits if isinstance(weight, BlockEncoding) else weight.bits, {}
    for name, (shape, dtype) in weight.tensor_types().items():
        if name.endswith("units"):
            found[name] = Grid(dtype, shape[1], 1, code_bits)
        elif name != "codes" and name not in weight.shared:
            found[name] = Grid(dtype, weight.groups, together(weight), code_bits)
    return found


def tensor_types(weight: Format) -> dict[str, torch.dtype]:
    """The names and types of a weight's tensors, in order. A float weight is stored as it is."""
    if isinstance(weight, FloatFormat):
        return {"weight": weight.dtype}
    types = {"codes": torch.int16, **dict.fromkeys(grids(grouped(weight)), torch.int32)}
    if isinstance(weight, TableEncoding):
        types["table"] = torch.float32
    return types


def tensor_sizes(weight: Format) -> dict[str, int]:
    """The number of elements of each of a weight's tensors."""
    if isinstance(weight, FloatFormat):
        return {"weight": weight.rows * weight.columns}
    weight = grouped(weight)
    sizes = {
        "codes": blocks(weight) * weight.rows * BLOCK * weight.bits // 16,
        **{name: grid.lines * padded_rows(weight) * grid.row_bits // 32 for name, grid in grids(weight).items()},
        "table": 2**weight.bits,
    }
    return {name: sizes[name] for name in tensor_types(weight)}


def pack(weight: PackedWeight) -> tuple[Tensor, ...]:
    """Repack `weight` for the kernels, on its own device."""
    form, tensors = grouped(weight.encoding), weight.tensors
    codes = tensors["codes"].new_empty(blocks(form), form.rows * BLOCK * form.bits // 16, dtype=torch.int16)
    for rows in _slabs(form):
        slab = F.pad(unpack_bits(tensors["codes"][rows], form.bits, form.columns), (0, -form.columns % BLOCK))
        slab, parts = _reordered(slab, _PAIRED) if is_paired(form) else slab, []
        for plane in _code_planes(form):
            fields = (slab >> plane.low & plane.mask).reshape(len(slab), -1, plane.bits, plane.fields, 8)
            words = pack_bits(fields.permute(1, 0, 2, 4, 3), plane.bits).view(torch.int16)  # blocks, rows, i, (t e), 1
            parts.append(words.view(blocks(form), len(slab), plane.bits, 4, 2).transpose(2, 3))
        for plane, words in zip(stored_planes(form), _folded(*parts) if is_folded(form) else parts, strict=True):
            _words(codes, form, plane)[:, rows] = words

    lines = (_pack_grid(tensors[name], grid, form) for name, grid in grids(form).items())
    return (codes, *lines, *(tensors[name].contiguous() for name in form.shared))


def unpack(form: GroupedEncoding, stored: Sequence[Tensor]) -> PackedWeight:
    """The inverse of `pack`."""
    held = dict(zip(tensor_types(form), stored, strict=True))
    slabs = []
    for rows in _slabs(form):
        parts, each = [], [_words(held["codes"], form, plane)[:, rows] for plane in stored_planes(form)]
        for plane, words in zip(_code_planes(form), [_unfolded(*each)] if is_folded(form) else each, strict=True):
            fields = unpack_bits(words[..., None].contiguous().view(torch.uint8), plane.bits, plane.fields)
            parts.append(fields.permute(1, 0, 3, 5, 2, 4).flatten(1) << plane.low)  # from blocks, rows, t, i, e, f
        slab = sum(parts[1:], parts[0])
        slab = _reordered(slab, _UNPAIRED) if is_paired(form) else slab
        slabs.append(pack_bits(slab[:, : form.columns], form.bits))
    others = {name: _unpack_grid(held[name], grid, form) for name, grid in grids(form).items()}
    return PackedWeight(form, {**held, **others, "codes": torch.cat(slabs)})


def _pack_grid(values: Tensor, grid: Grid, form: GroupedEncoding) -> Tensor:
    values = unpack_bits(values, grid.code_bits, grid.count) if grid.dtype == torch.uint8 else values
    values = F.pad(values, (0, -grid.count % grid.together, 0, padded_rows(form) - form.rows))
    values = values.unflatten(1, (-1, grid.together)).transpose(0, 1).flatten()
    return (pack_bits(values, 4) if grid.bits == 4 else values).view(torch.int32)


def _unpack_grid(words: Tensor, grid: Grid, form: GroupedEncoding) -> Tensor:
    values = words.view(grid.dtype)
    values = unpack_bits(values, 4, 2 * len(values)) if grid.bits == 4 else values
    values = values.view(-1, padded_rows(form), grid.together).transpose(0, 1).flatten(1)[: form.rows, : grid.count]
    return pack_bits(values, grid.code_bits) if grid.dtype == torch.uint8 else values.contiguous()


def _reordered(codes: Tensor, axes: Sequence[int]) -> Tensor:
    """Move the codes within each 32 columns, which are `[f // 2, f % 2, t, e]`."""
    return codes.reshape(len(codes), -1, 2, 2, 4, 2).permute(*axes).flatten(1)


def _code_planes(form: GroupedEncoding) -> tuple[Plane, ...]:
    """The planes of the codes, before any folding."""
    return planes(form) if is_folded(form) else stored_planes(form)


def _folded(words: Tensor) -> list[Tensor]:
    """Put bit `i` of each field of word 3 at the top of that field in word `i`. Words are `[..., i, e]`."""
    three = [words[..., i, :] | (words[..., 3, :] >> i & 0x1111) << 3 for i in range(3)]
    return [torch.stack(three[:2], -2), three[2].unsqueeze(-2)]


def _unfolded(first_two: Tensor, third: Tensor) -> Tensor:
    three = [*first_two.unbind(-2), third.squeeze(-2)]
    low, middle, high = ((word >> 3 & 0x1111) << i for i, word in enumerate(three))
    return torch.stack([*(word & 0x7777 for word in three), low | middle | high], -2)


def _slabs(form: GroupedEncoding) -> list[slice]:
    step = max(1, _SLAB_ELEMENTS // form.columns)
    return [slice(start, start + step) for start in range(0, form.rows, step)]


def _words(codes: Tensor, form: GroupedEncoding, plane: Plane) -> Tensor:
    """One plane, as a view `[blocks, N, t, i, e]`."""
    return codes.narrow(1, plane.start * form.rows, plane.words * form.rows).unflatten(1, (form.rows, 4, plane.bits, 2))
