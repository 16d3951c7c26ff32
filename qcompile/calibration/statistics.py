"""What the algorithms need to know of a linear's inputs."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

TOKEN_CAP = 3.0
"""The usual cap, in median norms. A few tokens are hundreds of times the rest, and would own the Hessian."""

_TOKENS = 2048  # a product's worth
_PANEL = 192  # the Hessian is symmetric: only the panels on and below its diagonal are multiplied out


class Statistics:
    """Moments of inputs `[tokens, K]`, in float32. They do not depend on how the tokens are split into batches.

    A token whose norm is above `max_norm` is scaled down to it before it enters the moments, but not the maxima.
    """

    def __init__(self, width: int, *, max_norm: float | None = None, device: torch.device | str = "cpu") -> None:
        self.tokens = 0
        self.maxima = torch.zeros(width, dtype=torch.float32, device=device)  # of each channel's magnitude
        self._lower = self.maxima.new_zeros(width, width)
        self._max_norm = max_norm

    @classmethod
    def of(cls, batches: Sequence[Tensor], *, cap: float | None = None) -> Self:
        """The statistics of all `batches [..., K]`, with tokens capped at `cap` times their median norm."""
        max_norm = None
        if cap is not None:
            norms = torch.cat([torch.linalg.vector_norm(batch.float(), dim=-1).flatten() for batch in batches])
            norms = norms[norms > 0]
            max_norm = cap * norms.median().item() if norms.numel() else None
        statistics = cls(batches[0].shape[-1], max_norm=max_norm, device=batches[0].device)
        for batch in batches:
            statistics.add(batch)
        return statistics

    def add(self, x: Tensor) -> None:
        """Count the tokens of `x [..., K]`."""
        if not x.numel():
            return
        width = len(self.maxima)
        for chunk in x.detach().reshape(-1, width).split(_TOKENS):
            chunk = chunk.to(self.maxima)
            self.tokens += len(chunk)
            self.maxima = torch.maximum(self.maxima, torch.maximum(chunk.amax(0), -chunk.amin(0)))
            if self._max_norm is not None:
                chunk = chunk * (self._max_norm / torch.linalg.vector_norm(chunk, dim=1, keepdim=True)).clamp_(max=1)
            panel = max(_PANEL, width // 8)
            for start in range(0, width, panel):
                stop = start + panel
                self._lower[start:stop, :stop].addmm_(chunk[:, start:stop].T, chunk[:, :stop])

    @property
    def hessian(self) -> Tensor:
        """`[K, K]`: the mean of `x' x` over the tokens."""
        return self._lower.tril().add_(self._lower.tril(-1).T).div_(max(self.tokens, 1))

    @property
    def second_moments(self) -> Tensor:
        """`[K]`: the Hessian's diagonal."""
        return self._lower.diagonal() / max(self.tokens, 1)
