"""Quantize to trellis codes: a Viterbi search along each chain of a row, inside GPTQ's error feedback.

A chain crosses many groups, so the scales are chosen first, from each group's size. The chains are solved one after
another, and each makes up for those before it. Within a chain every survivor path carries its own feedback.

Short chains gain little from the search, but a short row's error varies much by chance. So such rows are solved with
several sets of scales, and each keeps its best.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.algorithms.feedback import Feedback
from qcompile.algorithms.grid import Grid
from qcompile.algorithms.search import Search
from qcompile.ir.encodings import PackedWeight, TrellisEncoding

_LENGTH = 96  # of a search. At its end the best path is fixed, which costs under 1% of the squared error
WORK = 1024  # columns for each row, over all its sets of scales
_MOST_SETS = 32
_DISTORTION = 1.5  # the squared error on a Gaussian, over Shannon's limit `4^-bits`


def chain_order(columns: int, device: torch.device) -> Tensor:
    """A row's columns, chain by chain."""
    return (torch.arange(columns, device=device) % TrellisEncoding.STRIDE).argsort(stable=True)


def viterbi(weight: Tensor, grid: Grid, root: Tensor) -> PackedWeight:
    """Quantize `weight [N, K]`, given the `root` of `Feedback` for the columns in `chain_order`."""
    encoding, search = grid.encoding(*weight.shape), Search.on(weight.device)
    assert isinstance(encoding, TrellisEncoding)
    sequence = chain_order(encoding.columns, weight.device)
    count = min(max(WORK // encoding.columns, 1), _MOST_SETS)
    sets = _factors(count, encoding.groups).to(weight.device) * _scales(weight, encoding, root).T[:, None]
    scales = grid.stored(sets.flatten(1).contiguous(), sets)[0]  # [G, count * N]
    weight = weight.repeat(count, 1) if count > 1 else weight
    feedback = Feedback(weight, sequence, root)
    codes = torch.empty(weight.T.shape, dtype=torch.uint8, device=weight.device)
    for first in range(min(encoding.STRIDE, encoding.columns)):
        chain = torch.arange(first, encoding.columns, encoding.STRIDE, device=weight.device)
        states = torch.zeros(len(weight), dtype=torch.int32, device=weight.device)
        for columns in chain.tensor_split(-(-len(chain) // _LENGTH)):
            steps = scales[columns // encoding.group_size]
            found, levels = search.best_path(feedback.next(len(columns))[0], steps, encoding, states)
            feedback.settle(levels, steps)
            codes[columns] = found.to(torch.uint8)
    if count > 1:
        best = feedback.costs().view(1, count, -1).argmin(1, keepdim=True)
        codes, scales = (x.unflatten(1, (count, -1)).take_along_dim(best, 1)[:, 0] for x in (codes, scales))
    return encoding.pack(codes.T, scales.T)


def _factors(count: int, groups: int) -> Tensor:
    """`[G, count, 1]`: 1 for the first set, and for the others a random sign and a size from 0.9 to 1.2."""
    sizes, signs = torch.rand(2, groups, count, 1, generator=torch.Generator().manual_seed(0), device="cpu").float()
    return (0.9 + 0.3 * sizes).copysign(signs - 0.5).index_fill(1, torch.tensor(0, device="cpu"), 1.0)


def _scales(weight: Tensor, encoding: TrellisEncoding, root: Tensor) -> Tensor:
    """`[N, G]`: the scales for Gaussian groups, raised where a group's peak would be clipped by too much."""
    size, noise = encoding.group_size, _DISTORTION / 4**encoding.bits
    groups = F.pad(weight.float(), (0, -encoding.columns % size)).unflatten(1, (-1, size))
    lengths = (encoding.columns - size * torch.arange(encoding.groups, device=weight.device)).clamp(max=size)
    peaks = torch.maximum(groups.amax(2), -groups.amin(2)).clamp(min=1e-37)
    rms = torch.linalg.vector_norm(groups / peaks[..., None], dim=2) * peaks / lengths.sqrt()
    if root.ndim == 2:  # the errors that are fed back widen what is rounded
        fed = (torch.linalg.vector_norm(root, dim=0) / root.diagonal()).square() - 1
        rms = rms * (1 + noise * fed.mean()).sqrt().clamp(max=1.5)
    # This scale minimises `noise * length * (spread * scale)^2 + (peak - top * scale)^2`.
    top = encoding.levels[-1] - encoding.implied_zero
    return torch.maximum(rms / encoding.spread, peaks * (top / (top**2 + noise * lengths * encoding.spread**2)))
