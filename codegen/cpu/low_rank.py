"""Lay an adapter's factors out for native/low_rank.h, which describes each tensor."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.ir.adapter import LowRank

_TILE, _SPAN = 16, 64


def pack_low_rank(update: LowRank, *, in_int8: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Give `down [spans, blocks, ...]`, `up [tiles, reach, ...]`, `firsts` and `offsets`."""
    lengths = update.up.norm(dim=0)  # these move to `down`, so that ranks of any size can share a scale in `up`
    down = _patches(update.down * lengths[:, None], _SPAN).transpose(0, 1)
    up = _patches(update.up / lengths.where(lengths > 0, 1.0), _TILE)
    offsets = F.pad(update.offset * lengths, (0, -len(lengths) % _TILE))

    is_used = up.flatten(2).any(-1)  # a tile of one sibling uses only that sibling's blocks of ranks
    starts, ends = is_used.int().argmax(1), up.shape[1] - is_used.flip(1).int().argmax(1)
    reach = max(1, int(((ends - starts) * is_used.any(1)).max()))
    firsts = starts.clamp(max=up.shape[1] - reach)
    up = up.take_along_dim((firsts[:, None] + torch.arange(reach))[..., None, None], 1)
    encode = _in_int8 if in_int8 else _in_float
    return encode(down), encode(up), firsts.where(is_used.any(1), -1).int(), offsets


def _patches(matrix: Tensor, width: int) -> Tensor:
    """Cut a matrix into `[down, across, _TILE, width]`, padded with zeros."""
    padded = F.pad(matrix, (0, -matrix.shape[1] % width, 0, -len(matrix) % _TILE))
    return padded.unflatten(0, (-1, _TILE)).unflatten(2, (-1, width)).transpose(1, 2)


def _in_float(patches: Tensor) -> Tensor:
    return patches.mT.flatten(2).contiguous()


def _in_int8(patches: Tensor) -> Tensor:
    scales = (patches.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-20).bfloat16()
    codes = ((patches / scales).round().clamp(-127, 127) + 128).to(torch.uint8)
    quads = codes.unflatten(-1, (-1, 4)).transpose(2, 3)
    return torch.cat([scales.flatten(2).contiguous().view(torch.uint8), quads.flatten(2)], -1).contiguous()
