"""Collect a step's instructions, and allocate the buffers that they read and write.

A *place* says where one token's share of a tensor lies. It is an int64 tensor of that shape, with batch and length at
1, and each element is an address: a buffer's number in the high half, and an offset into its row in the low half. So
torch itself works out any view, by applying it to the place, and views cost nothing when the step runs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from qcompile.runtime.cpu.instructions import Code, Index, Instruction, Operand

_OFFSET_BITS = 32
NO_OPERAND = Operand(-1, 0, 0)


@dataclass(frozen=True)
class Rows:
    """A buffer of activations."""

    width: int
    tall: bool


@dataclass(frozen=True)
class Table:
    """A buffer with a node's value for each value of one of the step's inputs."""

    node: Node
    index: Index


Storage = Rows | Tensor | Table
"""What a buffer is: activations, a constant row, or a table."""


def evenly_spaced(place: Tensor, width: int) -> Operand | None:
    """Describe a place as pieces of `width` floats, if one step leads to each piece and one stride to each float."""
    pieces = place.numpy().reshape(-1, width)
    first, step = int(pieces[0, 0]), int(pieces[-1, 0] - pieces[0, 0]) // max(1, len(pieces) - 1)
    stride = int(pieces[0, 1]) - first if width > 1 else 1
    buffer, offset = divmod(first, 1 << _OFFSET_BITS)
    starts, last = first + step * np.arange(len(pieces))[:, None], stride * (width - 1)
    corners = first + last, first + step * (len(pieces) - 1), first + step * (len(pieces) - 1) + last
    is_even = all(x >> _OFFSET_BITS == buffer for x in corners) and (
        (starts + stride * np.arange(width)).tobytes() == pieces.tobytes()
    )
    return Operand(buffer, offset, step, stride) if is_even else None


class Assembler:
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.buffers: list[Storage] = []
        self.held: list[Tensor] = []  # what the instructions point to
        self.tail: int | None = None  # the first instruction that only the last position needs

    def place(self, storage: Storage, shape: Sequence[int]) -> Tensor:
        """Add a buffer that holds a contiguous tensor of `shape`, and return its place."""
        start = len(self.buffers) << _OFFSET_BITS
        self.buffers.append(storage)
        return torch.from_numpy(np.arange(start, start + math.prod(shape), dtype=np.int64).reshape(shape))

    def constant(self, value: Tensor | float) -> Tensor:
        value = torch.as_tensor(value, dtype=torch.float32, device="cpu").detach().contiguous()
        return self.place(value, value.shape)

    def rows(self, shape: Sequence[int]) -> Tensor:
        return self.place(Rows(math.prod(shape), self.tail is None), shape)

    def emit(self, code: Code, inputs: Sequence[Operand], out: Operand = NO_OPERAND, **fields: Any) -> None:
        operands = (*inputs, *[NO_OPERAND] * (5 - len(inputs)))
        self.instructions.append(Instruction(code, out=out, inputs=operands, **fields))

    def compute(self, code: Code, inputs: Sequence[Operand], shape: Sequence[int], width: int, **fields: Any) -> Tensor:
        """Emit an instruction that fills a new buffer, in pieces of `width`."""
        place = self.rows(shape)
        out = Operand(len(self.buffers) - 1, 0, width)
        self.emit(code, inputs, out, count=place.numel() // width, width=width, **fields)
        return place

    def operand(self, place: Tensor, width: int, *, is_strided: bool = False) -> Operand:
        """Describe a place as evenly spaced pieces of `width` floats. One that lies otherwise is copied first.

        A piece's floats are neighbours, unless the instruction takes an operand that `is_strided`.
        """
        found = evenly_spaced(place, width)
        return found if found and (is_strided or found.stride == 1) else self.copied(place, width)

    def contiguous(self, place: Tensor) -> Tensor:
        """The same values, end to end in one buffer."""
        found = self.operand(place, place.numel())
        start = (found.buffer << _OFFSET_BITS) + found.offset
        return torch.arange(start, start + place.numel(), device="cpu").view(place.shape)

    def copied(self, place: Tensor, width: int) -> Operand:
        """Lay a place out in a new buffer. That is done now if all its values are constants."""
        addresses = place.numpy().reshape(-1)
        storage = self.buffers[first := int(addresses[0] >> _OFFSET_BITS)]
        if isinstance(storage, Tensor) and (addresses >> _OFFSET_BITS == first).all():
            self.constant(storage.flatten()[place - (first << _OFFSET_BITS)])
            return Operand(len(self.buffers) - 1, 0, width, 1)
        self.rows(place.shape)
        out = Operand(len(self.buffers) - 1, 0, width, 1)
        starts = np.flatnonzero(np.diff(addresses, prepend=-2) != 1)
        sources, offsets = np.divmod(addresses[starts], 1 << _OFFSET_BITS)
        runs = np.stack([starts, offsets, np.diff(starts, append=len(addresses))], 1).astype(np.int32)
        for source in np.unique(sources):
            self.held.append(own := torch.from_numpy(runs[sources == source]))
            self.emit(Code.COPY, [Operand(source, 0, 0)], out, count=len(own), runs=own.data_ptr())
        return out

    def share_buffers(self, result: int) -> int:
        """Reuse dead buffers for later ones of their size, so that a step's memory does not grow with its depth.

        Gives the new number of the buffer `result`, which stays alive. Rows of one size lie alike, so threads that
        work on different rows never meet in a shared buffer.
        """
        used = [[operand for operand in (op.out, *op.inputs) if operand.buffer >= 0] for op in self.instructions]
        last = {operand.buffer: index for index, operands in enumerate(used) for operand in operands} | {result: -1}
        buffers: list[Storage] = []
        numbers: dict[int, int] = {}
        free: dict[Rows, list[int]] = {}
        for index, operands in enumerate(used):
            olds = dict.fromkeys(operand.buffer for operand in operands)
            for old in (old for old in olds if old not in numbers):
                storage = self.buffers[old]
                if isinstance(storage, Rows) and free.get(storage):
                    numbers[old] = free[storage].pop()
                else:
                    numbers[old] = len(buffers)
                    buffers.append(storage)
            for operand in operands:
                operand.buffer = numbers[operand.buffer]
            for old in olds:
                if last[old] == index and isinstance(storage := self.buffers[old], Rows):
                    free.setdefault(storage, []).append(numbers[old])
        self.buffers = buffers
        return numbers[result]
