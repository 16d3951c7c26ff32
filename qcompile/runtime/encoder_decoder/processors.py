"""Quicker forms of two of transformers' logits processors, with the same results.

Both search the whole vocabulary for their tokens at every step, which takes half as long as whisper-small's decoder.
"""

import math
from typing import Any

from torch import Tensor
from transformers import SuppressTokensAtBeginLogitsProcessor, SuppressTokensLogitsProcessor


def quicker(processor: Any) -> Any:
    """Give a processor to use in place of this one, for one search."""
    if type(processor) is SuppressTokensLogitsProcessor:
        return _Suppressing(processor)
    return _AtBegin(processor) if type(processor) is SuppressTokensAtBeginLogitsProcessor else processor


class _Suppressing:
    def __init__(self, processor: SuppressTokensLogitsProcessor) -> None:
        self._processor = processor
        self._tokens: Tensor | None = None

    def __call__(self, input_ids: Any, scores: Any) -> Tensor:
        if self._tokens is None:
            self._tokens = self._processor(input_ids, scores.new_zeros(1, scores.shape[1]))[0].nonzero()[:, 0]
        return scores.index_fill(1, self._tokens, -math.inf)


class _AtBegin:
    def __init__(self, processor: SuppressTokensAtBeginLogitsProcessor) -> None:
        self._processor = processor

    def __call__(self, input_ids: Any, scores: Any) -> Tensor:
        return self._processor(input_ids, scores) if input_ids.shape[1] == self._processor.begin_index else scores
