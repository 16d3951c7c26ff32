"""A quicker form of the logits processors of transformers that forbid a fixed set of tokens, with the same results.

They search the whole vocabulary for those tokens at every step, which takes half as long as whisper-small's decoder.
"""

import math
from collections.abc import Callable
from typing import Any

import transformers
from torch import Tensor

_APPLIES: dict[type, Callable[[Any, int], bool]] = {  # whether each forbids its tokens after a text of `n`
    transformers.SuppressTokensLogitsProcessor: lambda x, n: True,
    transformers.SuppressTokensAtBeginLogitsProcessor: lambda x, n: n == x.begin_index,
    transformers.MinLengthLogitsProcessor: lambda x, n: n < x.min_length,
    transformers.MinNewTokensLengthLogitsProcessor: lambda x, n: n < x.prompt_length_to_skip + x.min_new_tokens,
}


def quicker(processor: Any) -> Any:
    """Give a processor to use in place of this one, for one search."""
    return _Forbidding(processor) if type(processor) in _APPLIES else processor


class _Forbidding:
    """Asks a processor once for its tokens."""

    def __init__(self, processor: Any) -> None:
        self._processor, self._applies = processor, _APPLIES[type(processor)]
        self._tokens: Tensor | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not self._applies(self._processor, input_ids.shape[1]):
            return scores.clone()  # a later processor may write to it, and `generate` keeps the raw logits
        if self._tokens is None:
            self._tokens = self._processor(input_ids, scores.new_zeros(1, scores.shape[1]))[0].nonzero()[:, 0]
        return scores.index_fill(1, self._tokens, -math.inf)
