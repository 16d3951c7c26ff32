"""Pack codes of 1 to 8 bits densely into bytes or 32-bit words."""

import torch
import torch.nn.functional as F
from torch import Tensor


def packed_bytes(count: int, bits: int) -> int:
    """The bytes that `count` densely packed codes take."""
    return (count * bits + 7) // 8


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Pack codes `[..., count]` into bytes. Code `i` starts at bit `i * bits` of a low-bit-first stream."""
    count = codes.shape[-1]
    # Eight codes fill exactly `bits` bytes, so each of the eight has a fixed byte and shift.
    octets = F.pad(codes.to(torch.uint8), (0, -count % 8)).unflatten(-1, (-1, 8))
    if bits == 4:  # the commonest width, without strides, which is several times faster
        pairs = octets.contiguous().flatten(-2).view(torch.int16)
        return (pairs | pairs >> 4).to(torch.uint8)[..., : packed_bytes(count, bits)].contiguous()
    packed = octets.new_zeros(*octets.shape[:-1], bits)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        packed[..., byte] |= octets[..., index] << shift
        if shift + bits > 8:
            packed[..., byte + 1] |= octets[..., index] >> (8 - shift)
    return packed.flatten(-2)[..., : packed_bytes(count, bits)].contiguous()


def unpack_bits(packed: Tensor, bits: int, count: int) -> Tensor:
    """The inverse of `pack_bits`: uint8 codes `[..., count]`."""
    if bits == 8:
        return packed[..., :count]
    runs = F.pad(packed, (0, -packed.shape[-1] % bits)).unflatten(-1, (-1, bits))
    codes = []
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        code = runs[..., byte] >> shift
        if shift + bits > 8:
            code = code | (runs[..., byte + 1] << (8 - shift))
        codes.append(code)
    return torch.stack(codes, -1).flatten(-2)[..., :count] & (2**bits - 1)


def word_count(count: int, bits: int) -> int:
    """The 32-bit words that `count` densely packed codes take."""
    return -(-count * bits // 32)


def to_words(codes: Tensor, bits: int) -> Tensor:
    """Pack the last axis into int32. A low-bit-first stream is the same in bytes and in little-endian words."""
    packed = pack_bits(codes, bits)
    return F.pad(packed, (0, -packed.shape[-1] % 4)).contiguous().view(torch.int32)
