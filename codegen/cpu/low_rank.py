"""Lay an adapter's factors out for native/low_rank.h, which describes each tensor."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.ir.adapter import LowRank

TILE = 16
_TURNS = 4  # the ranks that a tile's loop takes at a time


def pack_low_rank(update: LowRank, *, in_int8: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Give `down [blocks, chunks, bytes]`, `up [tiles, bytes]` and `affine [2, ranks]`.

    Each rank's vectors are brought to length 1, so that ranks of any size can share a scale.
    """
    reads, writes = _lengths(update.down), _lengths(update.up.T)
    down, up = _padded(update.down / reads[:, None]), _padded(update.up / writes)
    affine = F.pad(torch.stack([reads * writes, update.offset * writes]), (0, len(down) - len(reads)))

    chunks = down.view(len(down) // TILE, TILE, -1, TILE).permute(0, 2, 3, 1)  # [block, chunk, column, rank]
    scales, codes = _coded(chunks, -1, in_int8)
    packed_down = _records(2, scales, codes)

    tiles = up.view(-1, TILE, up.shape[1]).mT  # [tile, rank, output]. That of one sibling uses only its own ranks
    is_used = tiles.reshape(len(tiles), -1, _TURNS * TILE).any(-1)
    first = is_used.int().argmax(1) * _TURNS
    count = (tiles.shape[1] - is_used.flip(1).int().argmax(1) * _TURNS - first) * is_used.any(1)
    ranks = (first[:, None] + torch.arange(max(int(count.max()), 1))).clamp(max=tiles.shape[1] - 1)
    scales, codes = _coded(tiles.take_along_dim(ranks[..., None], 1), -2, in_int8)
    return packed_down, _records(1, torch.stack([first, count], 1).int(), scales, codes), affine


def _lengths(rows: Tensor) -> Tensor:
    lengths = rows.norm(dim=1)
    return lengths.where(lengths > 0, 1.0)


def _padded(matrix: Tensor) -> Tensor:
    return F.pad(matrix, (0, -matrix.shape[1] % TILE, 0, -len(matrix) % TILE)).contiguous()


def _coded(values: Tensor, axis: int, in_int8: bool) -> tuple[Tensor, Tensor]:
    """A bfloat16 scale for each run along `axis`, and the codes. Floats are their own codes."""
    largest = values.abs().amax(axis, keepdim=True)
    if not in_int8:
        return torch.ones_like(largest, dtype=torch.bfloat16), values
    scales = (largest / 127).clamp(min=1e-20).bfloat16()
    return scales, (values / scales).round().clamp(-127, 127).to(torch.int8)


def _records(leading: int, *fields: Tensor) -> Tensor:
    """The fields' bytes end to end, for each place along their `leading` axes."""
    return torch.cat([x.flatten(leading).contiguous().view(torch.uint8) for x in fields], -1)
