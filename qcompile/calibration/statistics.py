"""Statistics of a linear's inputs, which come as batches `[tokens, K]` of float32.

A few tokens are hundreds of times the size of the rest, and would dominate any mean of squares. So each is first scaled
down to at most `TOKEN_CAP` median norms. No result depends on how the tokens are split into batches or among
ranks. A rank with no tokens gives one batch of no rows.

Those tokens, and the first of each sequence, are *attention sinks*: all later tokens read them, so their error can be a
third of the whole model's. `sinks` gives them back their weight, apart from the rest.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from qcompile.calibration.ranks import ALONE, Ranks
from qcompile.ir.interpreter import product

TOKEN_CAP = 3.0

# The sinks lie in very few directions, so too much weight costs almost nothing. These caps keep float32 sound.
_SINK_CAP = 30.0  # in median norms
_FIRST_CAP = 10.0
_FIRST_WEIGHT = 0.25  # of the mean first token, where all the tokens together have 1

_TOKENS = 1024  # in one matrix product
_PANEL = 192  # the Hessian is symmetric: only the panels on and below its diagonal are multiplied out


def token_count(batches: Sequence[Tensor], ranks: Ranks = ALONE) -> int:
    return int(ranks.summed(torch.tensor(sum(map(len, batches)))))


def hessian(batches: Sequence[Tensor], ranks: Ranks = ALONE) -> Tensor:
    """`[K, K]`: the mean of `x' x` over the tokens."""
    width = batches[0].shape[1]
    lower = batches[0].new_zeros(width, width)
    panel = max(_PANEL, width // 8)
    for chunk in _capped(batches, ranks):
        channels = chunk.T.contiguous()
        for start in range(0, width, panel):
            stop = start + panel
            lower[start:stop, :stop] += product(channels[start:stop], channels[:stop])
    lower = ranks.summed(lower)
    return lower.tril().add_(lower.tril_(-1).T).div_(max(1, token_count(batches, ranks)))


def cross_moments(others: Sequence[Tensor], batches: Sequence[Tensor], ranks: Ranks = ALONE) -> Tensor:
    """`[N, K]`: the mean of `y' x`, where `others` has a `y [N]` for each token."""
    total = batches[0].new_zeros(others[0].shape[1], batches[0].shape[1])
    for y, x in zip(_capped(others, ranks), _capped(batches, ranks), strict=True):
        total += product(y.T.contiguous(), x.T)
    return ranks.summed(total) / max(1, token_count(batches, ranks))


def second_moments(batches: Sequence[Tensor], ranks: Ranks = ALONE) -> Tensor:
    """`[K]`: the Hessian's diagonal, at far less cost."""
    total = batches[0].new_zeros(batches[0].shape[1])
    for chunk in _capped(batches, ranks):
        total += chunk.square().sum(0)
    return ranks.summed(total) / max(1, token_count(batches, ranks))


def sinks(batches: Sequence[Tensor], firsts: Tensor, ranks: Ranks = ALONE) -> Tensor:
    """`[S, K]`: rows whose `x' x` is to be added to the `hessian`. `firsts` are the sequences' first tokens."""
    norms = [torch.linalg.vector_norm(batch, dim=1, keepdim=True) for batch in batches]
    median, outsized = _median(norms, ranks), []
    for batch, norm in zip(batches, norms, strict=True):
        over = norm[:, 0] > TOKEN_CAP * median
        lost = ((norm[over] / median).clamp(max=_SINK_CAP).square() - TOKEN_CAP**2).clamp(min=0).sqrt()
        outsized.append(batch[over] * (lost * median / norm[over]))
    rows = ranks.joined(torch.cat(outsized).flatten()).view(-1, firsts.shape[1])
    first = ranks.summed(firsts.sum(0)) / max(1, token_count([firsts], ranks))
    first = first * (_FIRST_CAP * median / first.norm()).nan_to_num(1.0).clamp(max=1)
    return torch.cat([rows / max(1, token_count(batches, ranks)) ** 0.5, first[None] * _FIRST_WEIGHT**0.5])


def outlier_ratio(moments: Tensor) -> float | None:
    """The largest channel's RMS over that of all channels, from their second moments; `None` if all are zero."""
    ratio = (moments.max() / moments.mean()).sqrt()
    return ratio.item() if ratio.isfinite() else None


def _median(norms: Sequence[Tensor], ranks: Ranks) -> Tensor:
    """The median of the norms that are not zero. NaN if there is none, which caps nothing."""
    every = ranks.joined(torch.cat(list(norms)).flatten())
    return every[every > 0].median()


def _capped(batches: Sequence[Tensor], ranks: Ranks) -> Iterator[Tensor]:
    chunks = [chunk for batch in batches for chunk in batch.split(_TOKENS)]
    norms = [torch.linalg.vector_norm(chunk, dim=1, keepdim=True) for chunk in chunks]
    limit = TOKEN_CAP * _median(norms, ranks)
    for chunk, norm in zip(chunks, norms, strict=True):
        over = norm > limit
        yield chunk * torch.where(over, limit / norm, 1.0) if over.any() else chunk
