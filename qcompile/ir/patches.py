"""The patches of a picture, which turn a dense convolution into a linear: `conv(x, W) = patches(x) as_matrix(W)'`.

A *picture* here is `[*batch, *sizes, channels]`, with one to three sizes, so it may also be a sound or a video. The
patch of an output position is all that the kernel sees there, one tap's channels after another's.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

_SLAB = 1 << 24  # elements of patches that `in_slabs` holds at a time


def as_matrix(weight: Tensor) -> Tensor:
    """Turn a convolution's weight `[outputs, channels, *kernel]` into the matrix that multiplies its patches."""
    return weight.movedim(1, -1).flatten(1)


def as_kernel(matrix: Tensor, kernel: Sequence[int]) -> Tensor:
    """The inverse of `as_matrix`."""
    return matrix.unflatten(1, (*kernel, -1)).movedim(-1, 1).contiguous()


@dataclass(frozen=True)
class Patches:
    """Where a convolution's patches lie. Each field has a number for each of the picture's sizes."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]  # zeros of padding
    after: tuple[int, ...]

    @classmethod
    def of(cls, *fields: Sequence[int]) -> Self:
        """Make them from the arguments of `qcompile::patches` that follow its input."""
        return cls(*map(tuple, fields))

    @classmethod
    def of_convolution(
        cls, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int] | str, dilation: Sequence[int]
    ) -> Self:
        """Make them from the arguments of torch's convolutions, in which one number may stand for every axis."""

        def each(values: Sequence[int]) -> list[int]:
            return list(values) * (len(kernel) // len(values))

        if isinstance(padding, str):
            both = [(size - 1) * step * (padding == "same") for size, step in zip(kernel, each(dilation), strict=True)]
        else:
            both = [2 * zeros for zeros in each(padding)]
        return cls.of(kernel, each(stride), each(dilation), [n // 2 for n in both], [n - n // 2 for n in both])

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def is_identity(self) -> bool:
        """Whether each patch is one pixel, and each pixel a patch."""
        return set(self.kernel + self.stride) == {1} and not any(self.before + self.after)

    @property
    def _extents(self) -> list[int]:
        return [(size - 1) * step + 1 for size, step in zip(self.kernel, self.dilation, strict=True)]

    def positions(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        """The leading axes of the patches of a picture of this shape: `[*batch, *output sizes]`."""
        first = len(shape) - len(self.kernel) - 1
        padded = [size + a + b for size, a, b in zip(shape[first:-1], self.before, self.after, strict=True)]
        axes = list(zip(padded, self._extents, self.stride, strict=True))
        if any(isinstance(size, int) and size < extent for size, extent, _ in axes):
            raise RuntimeError(f"a convolution's kernel covers {self._extents}, but its padded input is only {padded}")
        return (*shape[:first], *((size - extent) // stride + 1 for size, extent, stride in axes))

    def __call__(self, x: Tensor) -> Tensor:
        """`[*positions, taps * channels]`."""
        return self._rows(self._view(x))

    def in_slabs(self, x: Tensor, layer: Callable[[Tensor, tuple[Any, ...]], Tensor]) -> Tensor:
        """Run a row-wise `layer(patches, index)` on a bounded part of the patches at a time, and join the results.

        `index` selects that part's positions from a tensor whose leading axes are all of them.
        """
        view, positions = self._view(x), self.positions(x.shape)
        if view.numel() <= _SLAB:
            return layer(self._rows(view), ())
        inner = [math.prod(view.shape[axis + 1 :]) for axis in range(len(positions))]
        axis = next((axis for axis, size in enumerate(inner) if size <= _SLAB), len(positions) - 1)
        step, result = max(1, _SLAB // inner[axis]), None
        for *outer, start in itertools.product(*map(range, positions[:axis]), range(0, positions[axis], step)):
            index: tuple[Any, ...] = (*outer, slice(start, start + step))
            y = layer(self._rows(view[index]), index)
            result = y.new_empty(*positions, y.shape[-1]) if result is None else result
            result[index] = y
        assert result is not None
        return result

    def sample(self, x: Tensor, count: int) -> Tensor:
        """All the patches if there are at most `count`, and otherwise that many, in rows. The choice is repeatable."""
        view, positions = self._view(x), self.positions(x.shape)
        if math.prod(positions) > count:
            chosen = torch.randperm(math.prod(positions), generator=torch.Generator().manual_seed(0))[:count]
            view = view[torch.unravel_index(chosen.to(x.device), positions)]
        return self._rows(view)

    def _view(self, x: Tensor) -> Tensor:
        """`[*positions, *kernel, channels]`, in which patches share their memory."""
        first = x.ndim - len(self.kernel) - 1
        zeros = [n for pair in zip(self.before[::-1], self.after[::-1], strict=True) for n in pair]
        x = F.pad(x, (0, 0, *zeros)) if any(zeros) else x
        for axis, (extent, stride, step) in enumerate(zip(self._extents, self.stride, self.dilation, strict=True)):
            x = x.unfold(first + axis, extent, stride)[..., ::step]
        return x.movedim(first + len(self.kernel), -1)

    def _rows(self, view: Tensor) -> Tensor:
        return view.flatten(-len(self.kernel) - 1)


class Ungathered(NamedTuple):
    """Stands for `patches(x)` in the interpreter, since that is `taps` times the size of `x`."""

    patches: Patches
    x: Tensor
