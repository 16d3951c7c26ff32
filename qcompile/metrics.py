"""How far a quantized language model is from its original."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.frontend.calls import is_language_model
from qcompile.frontend.example import is_encoder_decoder
from qcompile.frontend.media import word_mask
from qcompile.ir.signature import flatten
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


def has_logits(model: Any) -> bool:
    """Whether a model's output is logits over a vocabulary, from which it generates."""
    return is_language_model(model) or (is_encoder_decoder(model) and getattr(model, "can_generate", bool)())


def scored_outputs(model: Any, named: Mapping[str, Any], result: object) -> list[Tensor]:
    """The tensors of a call's `result` that say how good it is, without padding: the logits `[L, V]`, or else all."""
    tensors, mask = flatten(result, skip_objects=True)[1], named.get("attention_mask")
    if has_logits(model):
        logits = getattr(result, "logits", None)
        tensors = [next(y for y in tensors if y.ndim > 2) if logits is None else logits]
        if is_encoder_decoder(model):
            mask = named.get("decoder_attention_mask")
        elif isinstance(named.get("input_ids"), Tensor) and (mask is None or mask.shape == named["input_ids"].shape):
            mask = word_mask(model, named)
    if isinstance(mask, Tensor) and mask.ndim == 2:
        tensors = [y[mask.to(y.device) != 0] if y.ndim > 2 and y.shape[:2] == mask.shape else y for y in tensors]
    return [tensors[0].flatten(0, -2)] if has_logits(model) else tensors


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
