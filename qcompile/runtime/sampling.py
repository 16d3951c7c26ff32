"""The choice of each new token from its logits, for `generate` and for the server."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from qcompile.codegen.cpu.isa import Isa
from qcompile.errors import QCompileError
from qcompile.runtime.cpu.sampler import NativeSampler, Texts
from qcompile.runtime.filters import Filters
from qcompile.runtime.options import GenerationOptions
from qcompile.runtime.processors import Bias, Edit, Penalty, Processor
from qcompile.runtime.session import DRAWING

NOT_FINITE, ALL_FORBIDDEN = -1, -2
"""In place of a token: the scores hold a NaN or cannot be sampled, or greedy decoding finds all of them at -inf."""


class Sampler:
    """Runs the logits processors, and then takes the best token or draws one, for texts that advance together.

    It keeps nothing of the texts. Each sampled choice takes the same numbers from the generator as transformers does,
    whatever the logits, so choosing at several positions in turn gives the tokens of as many separate steps.
    With an `isa` it chooses in generated C++, and gives the tokens that plain torch does.
    """

    def __init__(
        self,
        options: GenerationOptions,
        processors: Sequence[Processor],
        *,
        isa: Isa | None,
        generator: torch.Generator | None = None,
    ) -> None:
        self.processors, self.filters = processors, Filters.of(options) if options.do_sample else None
        self.recorded: list[Tensor] | None = None  # set it to a list to get the scores that each choice was made from
        self._generator, self._isa = generator, isa
        self._native: NativeSampler | None = None
        self._last: tuple[Any, ...] = (None,) * 6  # the tensors and the row of the last native choice, and their places

    def choose(self, logits: Tensor, text: Tensor, length: int, row: int = 0) -> list[int]:
        """Choose the token that follows each row of `text[:, :length]`, on the CPU. A failure is a negative token.

        The texts' logits start at `row` of `logits [N, V]`, and may be changed. `text` is contiguous int64.
        """
        if not self._isa:
            scores, ids = self.draw(logits[row : row + len(text)], text[:, :length])
            best = best_tokens(scores)
            return best if ids is None else [x if x < 0 else int(ids[text_row, x]) for text_row, x in enumerate(best)]
        native, address, _alive = self._processed(logits, text, length, row)
        return native.choose(address, (self._generator or torch.default_generator) if self.filters else None)

    @property
    def can_share(self) -> bool:
        """Whether it can be in `choose_together`: it is native, has its own noise, and runs no code that may fail."""
        is_plain = all(isinstance(processor, Penalty | Bias) for processor in self.processors)
        return bool(self._isa) and is_plain and not (self.filters and self._generator is None)

    @staticmethod
    def choose_together(logits: Tensor, choices: Sequence[tuple["Sampler", Tensor, int, int]]) -> list[int]:
        """`choose` on all the threads, for several samplers, each with one text, its length and its row."""
        processed = [(x, *x._processed(logits, text, length, row)) for x, text, length, row in choices]
        calls = [(native, address, x._generator if x.filters else None) for x, native, address, _ in processed]
        return NativeSampler.choose_each(calls)

    def _processed(self, logits: Tensor, text: Tensor, length: int, row: int) -> tuple[NativeSampler, int, Tensor]:
        """Run the processors. Gives the code for their scores, the address of those, and the tensor that holds them."""
        last_logits, last_text, last_row, address, native, texts = self._last
        if logits is not last_logits or text is not last_text or row != last_row:  # torch is slow to run after a step
            if text.dtype is not torch.int64 or not (text.is_cpu and text.is_contiguous()):
                raise ValueError("the text must be contiguous int64 on the CPU")
            texts = Texts(text.data_ptr(), *text.shape)
            logits, address, native = self._placed(logits, row, texts.rows)
            self._last = logits, text, row, address, native, texts
        for processor in self.processors:
            if isinstance(processor, Edit):
                native.edit(processor, address, texts, length)
            else:  # it may keep what it is given, and a session reuses its logits
                scores, row = processor(text[:, :length], logits[row : row + texts.rows].clone()), 0
                logits, address, native = self._placed(scores, row, texts.rows)
        if self.recorded is not None:
            self._record(logits[row : row + texts.rows])
        return native, address, logits

    def _placed(self, logits: Tensor, row: int, count: int) -> tuple[Tensor, int, NativeSampler]:
        """The logits as native code can read them, the address of `count` rows from `row` on, and that code."""
        if logits.dtype is not torch.float32 or not (logits.is_cpu and logits.is_contiguous()):
            logits = logits.to("cpu", torch.float32).contiguous()
        shape = logits.shape
        if len(shape) != 2 or not (0 <= row <= shape[0] - count and shape[1]):
            raise QCompileError(f"The scores need a row for each of {count} texts, but have the shape {list(shape)}.")
        if self._native is None or self._native.shape != (count, shape[1]):
            assert self._isa
            self._native = NativeSampler(self._isa, self.filters, (count, shape[1]))
        return logits, logits.data_ptr() + 4 * row * shape[1], self._native

    def draw(self, scores: Tensor, text: Tensor) -> tuple[Tensor, Tensor | None]:
        """`choose` in torch, on any device. Gives scores whose highest marks each token, as `Filters.draw` does."""
        for processor in self.processors:
            scores = processor(text, scores)
        self._record(scores)
        return self.filters.draw(scores, self._generator) if self.filters else (scores, None)

    def preview(self, processors: Sequence[Processor], device: torch.device) -> Self:
        """A sampler with other processors, whose draws have the noise that this one's next draws on `device` will have.

        A draft that is sampled with it, from logits of the same shape, agrees with the model's sample far more often.
        """
        twin = copy.copy(self)
        twin.processors, twin.recorded = processors, None
        default = torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]
        with DRAWING:
            twin._generator = (self._generator or default).clone_state() if self.filters else None
        return twin

    def _record(self, scores: Tensor) -> None:
        if self.recorded is not None:
            self.recorded.append(self.filters.filtered(scores) if self.filters else scores.clone())


def best_tokens(scores: Tensor) -> list[int]:
    """Each row's token with the highest score, or a failure. That is all that a GPU need send for greedy decoding."""
    if scores.is_cpu:
        rows = scores.numpy()
        tokens = rows.argmax(1).tolist()  # it stops at a NaN, and torch's takes some twenty times as long
        best = [rows.item(*place) for place in enumerate(tokens)]
    else:
        best, tokens = (x.tolist() for x in scores.max(1))
    return [
        NOT_FINITE if math.isnan(score) else ALL_FORBIDDEN if score == -math.inf else token
        for token, score in zip(tokens, best, strict=True)
    ]
