"""Weights that stand in for a model's own during the proof, which is about its code and not its values.

A surrogate matrix is `W[i, j] = v[(i + j) % PERIOD]` for a random `v`. It is an ordinary tensor whose rows overlap in
memory, so every op is right on it, and a product with it takes time in proportion to its width. So the proof costs
about the same for any width of model, reads no matrix from a file, and is not misled by weights that start at zero.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qcompile.frontend.deferred import Deferred
from qcompile.frontend.state import attribute_tensors, substituting, tensors_of
from qcompile.ir.interpreter import Placement
from qcompile.ir.ops import aten
from qcompile.system.torch_private import OpInterceptor

PERIOD = 61  # a prime, so that no two heads are alike
_LARGE = 1 << 16  # elements; a product with a smaller matrix is quick as it is


@contextmanager
def surrogate_weights(model: nn.Module) -> Iterator[None]:
    """Within the block the model is on the CPU, in float32 or wider, with a surrogate for each large matrix."""
    generator, tensors = torch.Generator().manual_seed(0), tensors_of(model) | attribute_tensors(model)
    with substituting(model, tensors, lambda own: _surrogate(own, generator), "eager") as surrogates:
        periodic = {_storage(x) for x in surrogates if _is_periodic(x)}
        with _PeriodicProducts(periodic) if periodic else nullcontext():
            yield


def _surrogate(own: Tensor, generator: torch.Generator) -> Tensor:
    dtype = Placement().dtype(own.dtype)
    is_empty = own.numel() > 1 and not any(own.stride())  # as in a model that is built only for its graph
    if isinstance(own, nn.Parameter) and own.is_floating_point():
        if own.ndim in (2, 3) and (own.numel() >= _LARGE or is_empty or isinstance(own, Deferred)):
            scale = own.shape[-1] ** -0.5 * min(1.0, PERIOD / max(own.shape[-1], 1)) ** 0.25  # periodic inputs add up
            values = (torch.randn(PERIOD, generator=generator) * scale).to(dtype)
            return values.repeat(sum(own.shape) // PERIOD + 1).as_strided(own.shape, [1] * own.ndim)
        if is_empty:
            return (torch.rand(own.shape, generator=generator) * 0.75 + 0.25).to(dtype)
    return (own.load() if isinstance(own, Deferred) else own.detach()).to("cpu", dtype)


def _is_periodic(x: Tensor) -> bool:
    return x.ndim > 1 and x.stride()[-2:] == (1, 1) and min(x.shape[-2:]) > PERIOD


def _storage(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


class _PeriodicProducts(OpInterceptor):
    """Multiplies by a surrogate matrix through one period of it, and tiles the result."""

    def __init__(self, periodic: set[int]) -> None:
        super().__init__()
        self._periodic = periodic

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (aten.mm.default, aten.addmm.default, aten.bmm.default) and not kwargs:
            *bias, x, weight = args
            if _is_periodic(weight) and _storage(weight) in self._periodic:
                folded = F.pad(x, (0, -x.shape[-1] % PERIOD)).unflatten(-1, (-1, PERIOD)).sum(-2)
                y = (folded @ weight[..., :PERIOD, :PERIOD]).tile(weight.shape[-1] // PERIOD + 1)
                return (y[..., : weight.shape[-1]] + (bias[0] if bias else 0)).contiguous()
        return func(*args, **kwargs or {})
