"""Sampling in plain torch, for a GPU and for a CPU with no generated kernels. A GPU needs no read by the host."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from qcompile.runtime.options import GenerationOptions
from qcompile.runtime.session import DRAWING


@dataclass(frozen=True)
class Filters:
    """Samples with temperature, top-k, top-p and min-p, in that order."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float

    @classmethod
    def of(cls, options: GenerationOptions) -> Self:
        top_p = 1.0 if options.top_p is None else options.top_p
        return cls(options.temperature or 1.0, options.top_k or 0, top_p, options.min_p or 0.0)

    def draw(self, scores: Tensor, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor | None]:
        """Give random scores whose highest marks each row's sample, and their tokens as `_candidates` does.

        `torch.multinomial` draws in this way, so a seed gives transformers' tokens. A row with no token left is NaN.
        """
        ids, weights = self._candidates(scores)
        noise = scores.new_empty(scores.shape)
        with DRAWING:
            noise.exponential_(generator=generator)
        return (weights / (noise if ids is None else noise.gather(1, ids))).float(), ids

    def filtered(self, scores: Tensor) -> Tensor:
        """The scores that `draw` samples from."""
        ids, weights = self._candidates(scores)
        kept = weights > 0 if ids is None else torch.zeros_like(scores, dtype=torch.bool).scatter_(1, ids, weights > 0)
        is_filtered = 0 < self.top_k < scores.shape[1] or self.top_p < 1 or self.min_p > 0
        return (scores / self.temperature).masked_fill_(~kept & is_filtered, -math.inf)

    def _candidates(self, scores: Tensor) -> tuple[Tensor | None, Tensor]:
        """Return token ids, most likely first, and weights that are 0 where filtered out. No ids means every token.

        A CPU sorts only the tokens that can pass. Their number depends on the scores, so a GPU keeps every token.
        """
        vocabulary, ids = scores.shape[1], None
        if self.top_p < 1 and not scores.is_cpu:  # ties in transformers' order, since top-p may cut between them
            scores, ids = (x.flip(1) for x in scores.sort(stable=True))
        if 0 < self.top_k < vocabulary:  # all that tie with the k-th stay
            if scores.is_cpu:
                scores, ids = _best_with_ties(scores, self.top_k)
            ordered = scores.topk(self.top_k).values if ids is None else scores
            scores = scores.masked_fill(scores < ordered[:, self.top_k - 1, None], -math.inf)
        weights = (scores if self.temperature == 1 else scores / self.temperature).softmax(1)
        if self.top_p < 1:
            if ids is None:  # tokens below this floor hold at most 1 - top_p between them
                count = max(1, int((weights >= (1 - self.top_p) / vocabulary).sum(1).max()))
                ids = _best_with_ties(scores, count)[1]
                weights = weights.gather(1, ids)
            weights[:, 1:].mul_(weights.cumsum(1)[:, :-1] < self.top_p)
        if self.min_p:
            weights *= weights >= self.min_p * weights.amax(1, keepdim=True)
        return ids, weights


def _best_with_ties(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` highest scores and all that tie with the last, in order, and their ids. A later tie comes first."""
    values, ids = scores.topk(min(count + 1, scores.shape[1]))
    if ((values[:, 1:] == values[:, :-1]) & (values[:, 1:] > -math.inf)).any():
        last = values[:, count - 1, None]
        tied = int(((scores >= last) & (scores > -math.inf)).sum(1).max())
        ids = scores.topk(max(count, tied), sorted=False).indices.sort(descending=True).values
        values, order = scores.gather(1, ids).sort(descending=True, stable=True)
        return values, ids.gather(1, order)
    return values, ids
