"""Find a parameter's value from a constant that was computed from it, such as `A_log` from `-exp(A_log)`.

Each element of the constant must be a monotonic function of at most one element of the parameter. That covers views,
casts, factors and `exp`. The function is only ever evaluated, so no op needs a rule.
"""

from collections.abc import Callable

import torch
from torch import Tensor

_LOW, _HIGH = 1.0, 2.0  # two values at which the function is tried
_INTEGERS = {2: torch.int16, 4: torch.int32}


def preimage(function: Callable[[Tensor], Tensor], wanted: Tensor, like: Tensor) -> Tensor | None:
    """A tensor of `like`'s shape that `function` maps to `wanted`, or `None`. It has `like`'s dtype if that will do."""
    if (places := _places(function, like)) is None:
        return None

    def own(x: Tensor) -> Tensor:
        """The result that each element of `x` gives."""
        return function(x.view(like.shape)).flatten()[places].float()

    target = wanted.flatten()[places].float()
    for dtype in dict.fromkeys((like.dtype, torch.float32)):
        x = target.to(dtype)
        if not torch.equal(own(x), target):
            x = _bisect(own, target, dtype)
        if torch.equal(function(x.view(like.shape)).to(wanted.dtype), wanted):
            return x.view(like.shape)
    # A pass has changed the constant, so no float32 value may give its last digit.
    is_close = torch.allclose(function(x.view(like.shape)).float(), wanted.float(), rtol=1e-6, atol=0)
    return x.view(like.shape) if is_close else None


def _places(function: Callable[[Tensor], Tensor], like: Tensor) -> Tensor | None:
    """For each element of the argument, the flat index of a result that it sets. Each call shows one bit of all."""
    index = torch.arange(like.numel()).view(like.shape)
    low = function(torch.full(like.shape, _LOW, dtype=like.dtype)).flatten()

    def moved(is_high: Tensor) -> Tensor:
        return function(torch.where(is_high, _HIGH, _LOW).to(like.dtype)).flatten() != low

    sources = torch.zeros(len(low), dtype=torch.int64)
    for bit in range((like.numel() - 1).bit_length()):
        sources |= moved((index >> bit & 1).bool()).long() << bit
    (results,) = (moved(index >= 0) & (sources < like.numel())).nonzero(as_tuple=True)
    places = torch.full((like.numel(),), -1).scatter_(0, sources[results], results)
    return None if (places < 0).any() else places


def _bisect(own: Callable[[Tensor], Tensor], target: Tensor, dtype: torch.dtype) -> Tensor:
    """The value of least magnitude at which each element's function reaches its target."""
    zero = torch.zeros(target.shape, dtype=dtype)
    slope = (own(zero + _HIGH) - own(zero + _LOW)).sign()
    sign = torch.where((target - own(zero)) * slope < 0, -1, 1).to(dtype)
    # Positive floats are in the order of their bits. This finds the largest that falls short, one bit at a time.
    integers = _INTEGERS[dtype.itemsize]
    short = torch.zeros(target.shape, dtype=integers)
    for bit in reversed(range(8 * dtype.itemsize - 1)):
        trial = short | 1 << bit
        short = torch.where((target - own(trial.view(dtype) * sign)) * slope * sign > 0, trial, short)
    return torch.where(own(zero) == target, zero, (short + 1).view(dtype) * sign)
