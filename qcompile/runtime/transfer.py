"""Copies between the host and a GPU that leave its queue running. A plain `to` or `tolist` first drains the queue."""

import time

import torch
from torch import Tensor

_POLL_SECONDS = 2e-5


def upload(x: Tensor, device: torch.device) -> Tensor:
    """Put `x` on `device` without waiting for the work that is queued there. The caller may then change `x`."""
    if x.is_cpu and device.type == "cuda":
        pinned = torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True).copy_(x)
        return pinned.to(device, non_blocking=True)  # torch keeps the pinned block until the copy has run
    return x.to(device)


class Download:
    """`source`, a buffer of zeroed bytes on a device, and `copy`, into which the host fetches it again and again."""

    def __init__(self, size: int, device: torch.device) -> None:
        is_cuda = device.type == "cuda"
        self.source = torch.zeros(size, dtype=torch.uint8, device=device)
        self.copy = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=is_cuda)
        self._arrived = torch.cuda.Event() if is_cuda else None  # any other kind of device copies at once

    def start(self) -> None:
        """Queue a copy of what `source` will hold once the work that is queued now has run."""
        self.copy.copy_(self.source, non_blocking=self._arrived is not None)
        if self._arrived is not None:
            self._arrived.record(torch.cuda.current_stream(self.source.device))

    def wait(self) -> None:
        """Return when `copy` is filled, whatever was queued after `start`.

        It sleeps between looks. `Event.synchronize` would spin on a core, and could not be interrupted.
        """
        while self._arrived is not None and not self._arrived.query():
            time.sleep(_POLL_SECONDS)
