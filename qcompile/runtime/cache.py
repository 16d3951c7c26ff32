"""Keys or values that `ops.round_cache` has rounded, as torch tensors of packed codes."""

import torch
from torch import Tensor

from qcompile.ir.encodings.bits import to_words, unpack_bits
from qcompile.ir.rounding import cache_codes


def packed(x: Tensor, bits: int) -> Tensor:
    """Turn each row into int32 words: its codes, and then a word with its low and its step, as two bfloat16."""
    codes, low, step = cache_codes(x.float(), bits)
    return torch.cat([to_words(codes, bits), torch.cat([low, step], -1).bfloat16().view(torch.int32)], -1)


def unpacked(words: Tensor, bits: int, width: int) -> Tensor:
    low, step = words.view(torch.bfloat16)[..., -2:].float().chunk(2, -1)
    return low + unpack_bits(words.view(torch.uint8)[..., :-4], bits, width) * step
