"""Convert codes, groups and scales to and from the layouts that other tools' formats share."""

import math

import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.ir.encodings.bits import unpack_bits


def word_bytes(words: Tensor) -> Tensor:
    return words.flatten().view(torch.uint8).view(len(words), -1)


def from_words(words: Tensor, bits: int, count: int) -> Tensor:
    """The inverse of `to_words`, for a matrix."""
    return unpack_bits(word_bytes(words), bits, count)


def order_of(g_idx: Tensor, group_size: int, name: str) -> Tensor | None:
    """The order of columns that makes each group contiguous, or `None` if they already are."""
    groups = -(-len(g_idx) // group_size)
    if g_idx.min() < 0 or g_idx.max() >= groups:
        found = f"{int(g_idx.min())} to {int(g_idx.max())}"
        raise QCompileError(f"{name} runs from {found}, but the layer has groups 0 to {groups - 1}")
    ordered, order = g_idx.sort(stable=True)
    if not torch.equal(ordered.long(), torch.arange(len(g_idx)) // group_size):
        raise QCompileError(f"{name} does not give each group {group_size} columns")
    return None if torch.equal(ordered, g_idx) else order.int()


def by_group(values: Tensor, rows: int, columns: int, block: int) -> Tensor:
    """Spread one value for each block of the flattened weight over its `[rows, groups]`."""
    size = math.gcd(columns, block)  # the largest group that lies within one row and within one block
    return values.flatten().repeat_interleave(block // size)[: rows * columns // size].view(rows, -1)


def in_float16(scales: Tensor, name: str) -> Tensor:
    """Convert the scales of the layer `name` to float16, or refuse if that would change one."""
    if not torch.equal(narrow := scales.half(), scales):
        raise QCompileError(
            f"{name} has {str(scales.dtype).removeprefix('torch.')} scales that float16 cannot hold. Compile the "
            "float model with target= set to this format, or export to 'compressed-tensors' or 'dense'"
        )
    return narrow
