"""Activations and caches rounded in float64, a group at a time, with none of the product's own code."""

import torch


def _codes(rounding, x):
    half = 2 ** (rounding.bits - 1)
    return x.to(torch.float8_e4m3fn).double() if rounding.reach == 448 else x.round().clamp(-half, half - 1)


def rounded(rounding, x):
    parts = []
    for group in x.double().split(rounding.group_size, -1):
        step = (group.abs().amax(-1, keepdim=True) / rounding.reach).clamp(min=1e-300)
        parts.append(_codes(rounding, group / step) * step)
    return torch.cat(parts, -1)


def clear_of_ties(rounding, transform, make, rows, margin=1e-3):
    """Rows from `make(count)` whose transformed values all lie well away from the middle of two codes."""
    kept = []
    for _ in range(8):
        x = make(8 * rows)
        groups = transform(x).double().split(rounding.group_size, -1)
        steps = torch.cat([g * rounding.reach / g.abs().amax(-1, keepdim=True) for g in groups], -1)
        near = _codes(rounding, steps - margin) != _codes(rounding, steps + margin)
        kept.append(x[~near.any(-1)])
    assert sum(map(len, kept)) >= rows
    return torch.cat(kept)[:rows]


def cached(x, bits):
    x, top = x.double(), 2**bits - 1
    low = x.amin(-1, keepdim=True).bfloat16().double()
    step = ((x.amax(-1, keepdim=True) - low) / top).clamp(min=1e-35).bfloat16().double()
    return low + ((x - low) / step).round().clamp(0, top) * step
