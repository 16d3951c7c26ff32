"""Weights that stand in for a model's own during the proof, which is about its code and not its values.

A surrogate matrix is `W[i, j] = v[(i + j) % PERIOD]` for a random `v`. It is an ordinary tensor whose rows overlap in
memory, so every op is right on it, and a product with it takes time in proportion to its width. So the proof costs
about the same for any width of model, reads no matrix from a file, and is not misled by weights that start at zero.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from qcompile.frontend.deferred import Deferred
from qcompile.frontend.state import attribute_tensors, substituting, tensors_of
from qcompile.ir.interpreter import Placement
from qcompile.ir.ops import aten
from qcompile.system.torch_private import CPU_ATTENTION, OpInterceptor

PERIOD = 61  # a prime, so that no two heads are alike
_LARGE = 1 << 16  # elements; a product with a smaller matrix is quick as it is
_MANY_SCORES = 512 * 512  # of one head; attention with fewer is too
_REMEMBERED_BYTES = 256 << 20
_PRODUCTS = frozenset((aten.mm.default, aten.addmm.default, aten.bmm.default))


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
    """Multiplies by a surrogate matrix through one period of it, and tiles the result. Remembers long attention."""

    def __init__(self, periodic: set[int]) -> None:
        super().__init__()
        self._periodic = periodic
        self._results: dict[object, tuple[Tensor, ...]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS and not kwargs:
            *bias, x, weight = args
            if _is_periodic(weight) and _storage(weight) in self._periodic:
                corner = weight.as_strided((*weight.shape[:-2], PERIOD, PERIOD), weight.stride())
                y = _tiled(_folded(x) @ corner, weight.shape[-1])
                return y.add_(bias[0]) if bias else y
        is_attention = func is CPU_ATTENTION and args[0].shape[-2] * args[1].shape[-2] >= _MANY_SCORES
        return self._remembered(func, args, kwargs or {}) if is_attention else func(*args, **kwargs or {})

    def _remembered(self, func: Any, args: Any, kwargs: Any) -> tuple[Tensor, ...]:
        """Most trials give a long encoder the same input, and its attention would take most of their time."""
        key = tuple(map(_digest, (*args, *kwargs, *kwargs.values())))
        results = self._results.get(key) or func(*args, **kwargs)
        if sum(y.nbytes for kept in self._results.values() for y in kept) < _REMEMBERED_BYTES:
            self._results[key] = results
        return tuple(y.clone() for y in results)


def _folded(x: Tensor) -> Tensor:
    """Sum the channels that lie a period apart."""
    sums, rest = x.unfold(-1, PERIOD, PERIOD).sum(-2), x.shape[-1] % PERIOD
    sums.narrow(-1, 0, rest).add_(x.narrow(-1, x.shape[-1] - rest, rest))
    return sums


def _tiled(period: Tensor, width: int) -> Tensor:
    y, rest = period.new_empty(*period.shape[:-1], width), width % PERIOD
    y.unfold(-1, PERIOD, PERIOD).copy_(period.unsqueeze(-2))
    y.narrow(-1, width - rest, rest).copy_(period.narrow(-1, 0, rest))
    return y


def _digest(x: object) -> object:
    if not isinstance(x, Tensor):
        return x
    return x.shape, x.dtype, hashlib.sha256(x.contiguous().view(torch.uint8).numpy().data).digest()
