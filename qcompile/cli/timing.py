"""Streamers for `generate`: one that times the tokens, and one that also prints them."""

import time
from collections.abc import Callable
from typing import Any

_CONTEXT = 4  # tokens of the prompt that decoding starts from, since a text's first token may lose its space


class Stopwatch:
    """A streamer that records when each step ends. `generate` passes it the prompt just before the prefill."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    @property
    def steps(self) -> int:
        return len(self.times) - 1

    @property
    def prefill_seconds(self) -> float:
        return self.times[1] - self.times[0]

    @property
    def decode_rate(self) -> float | None:
        """Steps a second, not counting the first, which is the prefill."""
        return (self.steps - 1) / (self.times[-1] - self.times[1]) if self.steps > 1 else None


class TextStream(Stopwatch):
    """A streamer that passes one sequence's text to `write`, as soon as its tokens make whole characters."""

    def __init__(self, tokenizer: Any, write: Callable[[str], object]) -> None:
        super().__init__()
        self._tokenizer, self._write = tokenizer, write
        self._written: list[int] = []  # the last tokens whose text is out
        self._held: list[int] = []

    def put(self, tokens: Any) -> None:
        super().put(tokens)
        if not self.steps:
            self._written = tokens[0, -_CONTEXT:].tolist()
            return
        self._held += tokens.tolist()
        if (text := self._pending()) and not text.endswith("\ufffd"):
            self._write(text)
            self._written, self._held = self._held, []

    def end(self) -> None:
        self._write(self._pending())

    def _pending(self) -> str:
        before, after = (
            self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for ids in (self._written, self._written + self._held)
        )
        return after[len(before) :]
