"""The kernels of the causal convolution and of the scan. Each serves prefill and decoding alike.

A state lies in a sequence's first page, in float32, with the shape that `ir/state/` gives it. A kernel updates it in
place, and takes it for zeros at slot 0. Only one program touches each element, so none waits for another.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import ClassVar, NamedTuple

import torch

from qcompile.codegen.triton.platform import INTERPRETER, Platform
from qcompile.codegen.triton.source import TYPE_NAMES, Source, power_of_two, render
from qcompile.codegen.triton.stage import warps_for
from qcompile.ir.ops import Activation

_CONV_ELEMENTS = 2048  # in a tile of tokens by channels
_SCAN_ELEMENTS = 1024  # of a state in one program. They fit one warp, whose sums need no shared memory


class Operand(NamedTuple):
    """The type of a constant, or of what one token has."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class _Recurrence:
    names: ClassVar[tuple[str, ...]]  # the op's operands, in its order
    streams: ClassVar[tuple[str, ...]]  # those that are `[B, L, ...]`

    @property
    def operands(self) -> dict[str, Operand]:
        return {name: x for name in self.names if (x := getattr(self, name))}


@dataclass(frozen=True)
class ConvSpec(_Recurrence):
    """`qcompile::causal_conv`, and then an activation."""

    names = ("x", "weight", "bias")
    streams = ("x",)

    x: Operand
    weight: Operand
    bias: Operand | None = None
    activation: Activation | None = None

    @property
    def result(self) -> Operand:
        return self.x

    @property
    def state_bytes(self) -> int:
        return _state_bytes(self.weight.shape[0], self.weight.shape[1] - 1)

    @property
    def tile(self) -> tuple[int, int]:
        """A program's tokens and channels. Only a text's first tile reaches back into the state."""
        tokens = power_of_two(max(16, self.weight.shape[1] - 1))
        return tokens, min(power_of_two(self.x.shape[0]), max(1, _CONV_ELEMENTS // tokens))

    def grid(self, batch: int, length: int) -> tuple[int, int]:
        return batch * -(-length // self.tile[0]), -(-self.x.shape[0] // self.tile[1])


@dataclass(frozen=True)
class ScanSpec(_Recurrence):
    """`qcompile::scan`."""

    names = ("q", "k", "v", "steps", "rates", "beta")
    streams = ("q", "k", "v", "steps", "beta")

    q: Operand
    k: Operand
    v: Operand
    steps: Operand
    rates: Operand | None = None
    beta: Operand | None = None

    @property
    def result(self) -> Operand:
        return self.v

    @property
    def state_bytes(self) -> int:
        return _state_bytes(self.k.shape[1], *self.v.shape)

    @property
    def tile(self) -> tuple[int, int]:
        """A program's rows and columns of a head's state. It has all the rows, since each column goes its own way."""
        rows = power_of_two(self.k.shape[1])
        return rows, min(power_of_two(self.v.shape[1]), 32, max(4, _SCAN_ELEMENTS // rows))

    def grid(self, batch: int, length: int) -> tuple[int, int]:
        return batch * self.v.shape[0], -(-self.v.shape[1] // self.tile[1])


RecurrenceSpec = ConvSpec | ScanSpec


@cache
def recurrence_source(spec: RecurrenceSpec, platform: Platform) -> Source:
    kind, each_thread = ("conv", 16) if isinstance(spec, ConvSpec) else ("scan", 32)
    sizes = spec.weight.shape if isinstance(spec, ConvSpec) else (spec.v.shape[0], spec.k.shape[1], spec.v.shape[1])
    operands = {name: x.dtype for name, x in spec.operands.items()}
    strides = [f"{name}_{axis}" for name in operands if name in spec.streams for axis in ("batch", "token")]
    return render(
        kind,
        f"{kind}_{'x'.join(map(str, sizes))}_{TYPE_NAMES[spec.result.dtype]}",
        platform,
        [spec],
        {"sequences": torch.int64, **operands, "out": spec.result.dtype},
        ["offset", "length", *strides],
        warps_for(math.prod(spec.tile), each_thread),
        spec=spec,
        is_interpreted=platform == INTERPRETER,
    )


def _state_bytes(*shape: int) -> int:
    """The bytes of a float32 state, rounded up so that the next is aligned, and so that there are some."""
    return 16 * max(1, -(-math.prod(shape) // 4))
