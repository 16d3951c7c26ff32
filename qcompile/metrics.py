"""How far a quantized language model is from its original."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.system.progress import track

LanguageModel = Callable[[Tensor], Any]
"""Maps token ids `[1, L]` to logits `[1, L, V]`, or to an output that has them as `.logits`."""

_POSITIONS = 64  # of logits, widened at a time


@dataclass(frozen=True)
class Accuracy:
    kl: float  # KL(original || quantized) over the whole vocabulary, in nats, averaged over all positions
    top1_agreement: float  # the share of positions where both put the same token first
    perplexity: float  # over every token of a row but its first
    original_perplexity: float
    tokens: int


@torch.no_grad()
def accuracy(original: LanguageModel, quantized: LanguageModel, rows: Sequence[Tensor]) -> Accuracy:
    """Score each row of token ids as a text of its own. Only one row's logits are held at a time."""
    tokens = sum(map(len, rows))
    if tokens <= len(rows):
        raise QCompileError("There is nothing to predict in a text of fewer than 2 tokens. Give a longer one.")
    sums = torch.zeros(4, dtype=torch.float64)
    for row in track(rows, "Scoring"):
        expected, actual = _logits(original, row), _logits(quantized, row)
        if expected.shape != actual.shape:
            raise QCompileError(
                f"The original has a vocabulary of {expected.shape[1]:,}, and the quantized model {actual.shape[1]:,}. "
                "Compare it with the model that it was made from."
            )
        for start in range(0, len(row), _POSITIONS):
            part = slice(start, start + _POSITIONS)
            sums += _sums(expected[part], actual[part].to(expected.device), row[1:][part].to(expected.device)).cpu()
    kl, agreed, loss, original_loss = sums.tolist()
    predicted = tokens - len(rows)
    return Accuracy(kl / tokens, agreed / tokens, _exp(loss / predicted), _exp(original_loss / predicted), tokens)


def _logits(model: LanguageModel, row: Tensor) -> Tensor:
    output = model(row[None].to(getattr(model, "device", row.device)))
    return (output if isinstance(output, Tensor) else output.logits)[0]


def _sums(expected: Tensor, actual: Tensor, following: Tensor) -> Tensor:
    """Sum KL, agreements and both losses over logits `[L, V]`. `following` are the L, or L - 1, next tokens."""
    p, q = expected.float().log_softmax(-1), actual.float().log_softmax(-1)
    kl = torch.where(p == -math.inf, 0.0, p.exp() * (p - q)).sum(-1)
    losses = (-log_probabilities.gather(1, following[:, None]) for log_probabilities in (q, p))
    return torch.stack([x.sum(dtype=torch.float64) for x in (kl, p.argmax(-1) == q.argmax(-1), *losses)])


def _exp(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)
