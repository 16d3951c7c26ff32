"""Row transforms (norm, Hadamard, permutation, rounding), as kernels of their own or as part of a matmul."""

import struct
from dataclasses import dataclass, replace

import torch

from qcompile.codegen.spec import Norm, RowSpec, RowTransform
from qcompile.codegen.triton.layout import BLOCK
from qcompile.codegen.triton.platform import Platform
from qcompile.codegen.triton.source import TYPE_NAMES, power_of_two, render
from qcompile.codegen.triton.stage import Stage, warps_for
from qcompile.ir.rounding import LEAST

_MOST_REPEATED = 4096  # elements of whole rows that every program of a matmul may transform: about a launch's time
_EACH_THREAD = 32  # elements that a matmul's thread transforms at a time
_MOST_ROWS = 8  # that it transforms at a time, so that a half-empty tile takes half the time


@dataclass(frozen=True)
class RowWork:
    """What one program transforms: `share` columns of `rows` rows, `chunk` columns at a time."""

    transform: RowTransform
    width: int
    integer: bool  # it writes int8 codes, and their steps to `x_steps`
    share: int
    chunk: int
    rows: int = 1
    norm_splits: int = 0  # if the norm is finished after a split product, the splits. Each writes to `squares`

    least_bits = hex(struct.unpack("i", struct.pack("f", LEAST))[0])

    @property
    def pointers(self) -> dict[str, torch.dtype]:
        """The tensors that the generated `transform` takes, between its input and its result."""
        uses = {
            "gain": (self.transform.gain, torch.float32),
            "shift": (self.transform.shift, torch.float32),
            "order": (self.transform.permute, torch.int32),
        }
        inputs = {name: dtype for name, (is_used, dtype) in uses.items() if is_used}
        return inputs | dict.fromkeys(self.scratch, torch.float32)

    @property
    def scratch(self) -> dict[str, int]:
        sizes = {"x_steps": self.all_groups if self.integer else 0, "squares": self.norm_splits}
        return {name: size for name, size in sizes.items() if size}

    @property
    def out_width(self) -> int:
        return padded(self.width) if self.integer else self.width

    @property
    def strides(self) -> list[int]:
        """The distances of the Hadamard transform's butterflies."""
        return [1 << bit for bit in range(min(self.transform.hadamard, self.width).bit_length() - 1)]

    @property
    def all_groups(self) -> int:
        return -(-self.width // _group(self.transform))

    @property
    def groups(self) -> int:
        """The rounding's groups in one chunk."""
        return 1 if self.all_groups == 1 else self.chunk // power_of_two(_group(self.transform))

    @property
    def group_spans_chunks(self) -> bool:
        return _group(self.transform) > min(self.chunk, self.share)

    @property
    def split_eps(self) -> float:
        """The `eps` of a split's own norm. A split may be all zeros where the row is not."""
        return max(self.transform.eps, LEAST)


def padded(width: int) -> int:
    """Round a row of int8 codes up to whole loads of 16 bytes."""
    return width + -width % 16


def in_passes(transform: RowTransform, width: int) -> list[RowTransform]:
    """Cut a transform where its next step needs the results of other programs: before a gather, or ragged groups."""
    is_ragged = _is_ragged(transform, width)
    if (transform.hadamard and transform.permute) or (
        is_ragged and (transform.norm or transform.gain or transform.hadamard)
    ):
        then = RowTransform(permute=transform.permute, rounding=transform.rounding)
        return [replace(transform, permute=False, rounding=None), then]
    return [] if transform == RowTransform() else [transform]


def can_join(transform: RowTransform, width: int, rows: int) -> bool:
    """Whether a matmul with tiles of `rows` rows can do this pass itself, for less than a launch costs."""
    is_small = rows * power_of_two(width) <= _MOST_REPEATED
    return not _is_ragged(transform, width) and (is_small or _is_local(transform, width))


def joined(transform: RowTransform, width: int, integer: bool, rows: int, share: int, threads: int) -> RowWork:
    """The work of a matmul's program that multiplies `share` columns of `rows` rows, in `threads` threads."""
    if not _is_local(transform, width):
        return RowWork(transform, width, integer, power_of_two(max(16, width)), power_of_two(max(16, width)))
    share, rows = min(share, width + -width % BLOCK), min(rows, _MOST_ROWS)
    chunk = max(BLOCK, min(power_of_two(share), threads * _EACH_THREAD // rows))
    # Reading whole rows for a norm would take each split longer than its weights do.
    finishes_late = share < width and transform.norm is Norm.RMS and not (transform.shift or transform.rounding)
    return RowWork(transform, width, integer, share, chunk, rows, -(-width // share) if finishes_late else 0)


def row_kernel(spec: RowSpec, platform: Platform, result: torch.dtype) -> Stage:
    """The kernel of one pass, which reads `spec.dtype`. A `result` of int8 is codes, with their steps."""
    transform, width, rounding = spec.transform, spec.width, spec.transform.rounding
    group, integer = _group(transform), result == torch.int8
    if _is_ragged(transform, width):  # such groups tile no tensor, so each has a program
        share = group
    else:
        share = width if transform.norm else min(width, max(1024, transform.hadamard, group))
        share = power_of_two(max(share, 16))
    # A chunk may pass through shared memory as floats, so a long row takes several. A Hadamard block or a group cannot.
    longest = max(power_of_two(platform.shared_bytes // 16), transform.hadamard, group if group < width else 0)
    chunk = power_of_two(min(share, longest))
    share = min(share, width + -width % chunk)
    work, tiles = RowWork(transform, width, integer, share, chunk), -(-width // share)
    steps = [
        transform.norm.value if transform.norm else transform.gain and "scale",
        transform.hadamard and "hadamard",
        transform.permute and "permute",
        rounding and ("round_fp8" if rounding.is_fp8 else f"round{rounding.bits}"),
    ]
    source = render(
        "row",
        "_".join(["row", *(step for step in steps if step), str(width), TYPE_NAMES[spec.dtype]]),
        platform,
        [spec],
        {"x": spec.dtype, **work.pointers, "out": result},
        [],
        warps_for(work.chunk, 8),
        row=work,
        tiles=tiles,
    )
    return Stage(source, work.out_width, tiles, scratch=tuple(work.scratch.items()))


def _group(transform: RowTransform) -> int:
    return transform.rounding.group_size if transform.rounding else 1


def _is_ragged(transform: RowTransform, width: int) -> bool:
    return power_of_two(group := _group(transform)) != group < width


def _is_local(transform: RowTransform, width: int) -> bool:
    """Whether a block's results follow from that block, and from sums or maxima that take no Hadamard of the row."""
    group = _group(transform)
    return min(transform.hadamard, width) <= BLOCK and (group <= BLOCK or (group == width and not transform.hadamard))
