"""The inline PTX that turns codes into 16-bit floats, two to a register, with no conversion instruction.

With `u` in the low bits, `0x6400 | u` is the fp16 `1024 + u`, and `0x4300 | u` is the bf16 `128 + u`. Every step is
exact. Sums are written as `fma`, the one bf16 instruction that sm_80 has.
"""

from dataclasses import dataclass

import torch

from qcompile.codegen.triton.layout import Plane

_AND_OR, _AND_XOR, _SELECT = 0xEA, 0x6A, 0xE4  # the truth tables of (a & b) | c, (a & b) ^ c and c ? a : b


@dataclass(frozen=True)
class Assembly:
    """The arguments of `tl.inline_asm_elementwise(..., pack=2)`."""

    lines: tuple[str, ...]
    constraints: str


TURN = Assembly(
    (
        ".reg .b32 other;",
        ".reg .pred differ;",
        "shf.r.wrap.b32 $0, $1, $1, $2;",
        "shf.r.wrap.b32 other, $1, $1, $3;",
        "setp.ne.b32 differ, $2, $3;",
        "@differ prmt.b32 $0, $0, other, 0x7610;",
    ),
    "=&r,r,r,r",
)
"""`(int16 word, int32 turn) -> word` rotated right, among junk from its neighbour.

A dot's layout pairs words with the same turn, and the assembler then keeps only the first instruction.
"""

FOURTH = Assembly(
    (
        ".reg .b32 low, middle, high;",
        "shf.r.wrap.b32 low, $1, $1, 0x3;",
        "shf.r.wrap.b32 middle, $2, $2, 0x2;",
        "shf.r.wrap.b32 high, $3, $3, 0x1;",
        f"lop3.b32 low, low, middle, 0x11111111, {_SELECT:#x};",
        f"lop3.b32 $0, low, high, 0x33333333, {_SELECT:#x};",
    ),
    "=r,r,r,r",
)
"""`(three int16 words of 3-bit codes) -> the fourth`, from their spare bits. Its own spare bits are junk."""

BYTE = Assembly(
    (
        ".reg .b32 selectors;",
        "prmt.b32 selectors, $3, $4, 0x40;",
        f"lop3.b32 selectors, selectors, 0xffff, 0x400, {_AND_OR:#x};",
        "prmt.b32 $0, $1, $2, selectors;",
    ),
    "=r,r,r,r,r",
)
"""`(int32 word, int32 index) -> int16`: that byte of the word, below junk. The assembler keeps one instruction."""

WEAVE = Assembly(
    (
        ".reg .b32 selectors, other;",
        ".reg .pred differ;",
        "prmt.b32 selectors, $5, $6, 0x40;",
        "prmt.b32 $0, $1, $3, selectors;",
        "prmt.b32 other, $2, $4, selectors;",
        "setp.ne.b32 differ, $0, other;",
        "@differ prmt.b32 $0, $0, other, 0x7610;",
    ),
    "=&r,r,r,r,r,r,r",
)
"""`(int32 low, int32 high, int32 selectors) -> 16 bits`: the two bytes of those words that the selectors name.

A dot's layout pairs levels from the same words, and the assembler then keeps one instruction.
"""


@dataclass(frozen=True)
class Conversion:
    """The PTX that converts the codes in `planes` to `dtype`, which is fp16 or bf16."""

    planes: tuple[Plane, ...]
    dtype: torch.dtype

    @property
    def magic(self) -> int:
        return 0x6400 if self.dtype == torch.float16 else 0x4300

    @property
    def fits(self) -> bool:
        """Whether a whole code fits in the mantissa."""
        return self.dtype == torch.float16 or self.planes[0].mask < 0xFF

    @property
    def offset(self) -> float:
        """What the trick adds to a code, and so what `centre` wants added to the zero."""
        return 1024.0 if self.dtype == torch.float16 else 128.0 if self.fits else -128.0

    @property
    def centre(self) -> Assembly:
        """`(offset + zero, fields, ...) -> code - zero`. Each plane's field is at its place in the code, among junk."""
        one = 0x3C00 if self.dtype == torch.float16 else 0x3F80
        lines = [".reg .b32 code, top, unit;", f"mov.b32 code, {_both(self.magic)};"]
        for index, plane in enumerate(self.planes):
            mask = plane.mask << plane.low if self.fits else 0x7F
            lines += [f"lop3.b32 code, ${2 + index}, {_both(mask)}, code, {_AND_OR:#x};"]
        if not self.fits:  # the eighth bit chooses between adding -256 and -128
            lines += [f"lop3.b32 top, $2, {_both(0x80)}, {_both(0xC380)}, {_AND_XOR:#x};"]
            lines += [f"mov.b32 unit, {_both(one)};", f"{self._fma} code, top, unit, code;"]
        lines += [f"mov.b32 unit, {_both(0x8000 | one)};", f"{self._fma} $0, $1, unit, code;"]
        return Assembly(tuple(lines), "=r,r" + ",r" * len(self.planes))

    @property
    def from_fp8(self) -> Assembly:
        """`(field) -> level`. Moved into a wider float, E4M3's bits lack only the difference of the biases."""
        place, factor = (7, 0x5C00) if self.dtype == torch.float16 else (4, 0x7B80)  # 2^8, and 2^120
        lines = (
            ".reg .b32 size, sign, factor, zero;",
            f"shf.r.wrap.b32 size, $1, $1, {32 - place:#x};",
            "shf.r.wrap.b32 sign, $1, $1, 0x18;",
            f"lop3.b32 size, size, {_both(0x7F << place)}, 0x0, {_AND_OR:#x};",
            f"lop3.b32 size, sign, {_both(0x8000)}, size, {_AND_OR:#x};",
            f"mov.b32 factor, {_both(factor)};",
            "mov.b32 zero, 0x0;",
            f"{self._fma} $0, size, factor, zero;",
        )
        return Assembly(lines, "=r,r")

    @property
    def rescale(self) -> Assembly:
        """`(a, b, c) -> a * b + c`, rounded once."""
        return Assembly((f"{self._fma} $0, $1, $2, $3;",), "=r,r,r,r")

    @property
    def _fma(self) -> str:
        return "fma.rn.f16x2" if self.dtype == torch.float16 else "fma.rn.bf16x2"


def _both(half: int) -> str:
    return f"{half * 0x10001:#010x}"
