"""The Hadamard transform that runs with a model, which is both an op and a part of an encoding."""

import math

import torch
from torch import Tensor


def hadamard_blocks(width: int, block: int) -> list[tuple[int, int]]:
    """Tile `width` with `(size, count)` runs: as many of `block` as fit, then descending powers of two."""
    whole, rest = divmod(width, block)
    runs = [(block, whole)] if whole else []
    return runs + [(1 << bit, 1) for bit in reversed(range(rest.bit_length())) if rest >> bit & 1]


def _sylvester(size: int, like: Tensor) -> Tensor:
    matrix = like.new_ones(1, 1)
    while matrix.shape[0] < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix / math.sqrt(size)


def hadamard(x: Tensor, block: int) -> Tensor:
    """Multiply the last axis by a block-diagonal orthonormal Hadamard matrix, with the blocks of `hadamard_blocks`.

    `block` is a power of two. The blocks are Sylvester's, which are symmetric, so the transform is its own inverse.
    """
    runs = hadamard_blocks(int(x.shape[-1]), int(block))
    wide, parts = x.to(torch.promote_types(x.dtype, torch.float32)), []
    for (size, count), part in zip(runs, wide.split([size * count for size, count in runs], -1), strict=True):
        inner = min(size, 64)  # H(size) = H(size / inner) (x) H(inner): two small products instead of one large
        part = part.unflatten(-1, (count, size // inner, inner)) @ _sylvester(inner, part)
        if size > inner:
            part = _sylvester(size // inner, part) @ part
        parts.append(part.flatten(-3))
    return (torch.cat(parts, -1) if len(parts) > 1 else parts[0]).to(x.dtype)
