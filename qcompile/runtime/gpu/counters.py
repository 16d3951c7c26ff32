"""The counters by which a kernel's programs find which of them arrives last. A kernel leaves them at zero.

Two kernels that may run at once must not share counters, so each stream has its own, and so does each CUDA graph.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_COUNT = 4096  # more than a kernel needs, since it splits its work only when it has few tiles
_STREAMS = 8
_OWN: ContextVar[Tensor | None] = ContextVar("own_counters", default=None)


def counters(device: torch.device, count: int) -> Tensor:
    """Give at least `count` int32 zeros for one launch on the current stream. Making new ones costs a launch."""
    held = _OWN.get()
    if held is None and device.type == "cuda":
        with torch.cuda.device(device):
            if not torch.cuda.is_current_stream_capturing():
                held = _of_stream(device, torch.cuda.current_stream().cuda_stream)
    return held if held is not None and count <= _COUNT else _zeros(device, count)


@contextmanager
def own_counters(device: torch.device) -> Iterator[Tensor]:
    """Give the launches in this block counters of their own. A graph that is captured in it must keep them alive."""
    token = _OWN.set(held := _zeros(device, _COUNT))
    try:
        yield held
    finally:
        _OWN.reset(token)


@functools.cache
def reserve_counters(device: torch.device) -> list[Tensor]:
    """Allocate the streams' counters before any launch, which may happen in a memory pool of torch.compile's."""
    return list(_zeros(device, _STREAMS * _COUNT).split(_COUNT))


@functools.cache
def _of_stream(device: torch.device, stream: int) -> Tensor | None:
    spare = reserve_counters(device)
    return spare.pop() if spare else None


def _zeros(device: torch.device, count: int) -> Tensor:
    return torch.zeros(count, dtype=torch.int32, device=device)
