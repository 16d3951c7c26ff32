"""Streamers for `generate`: one that times the tokens, and one that also prints them."""

import time
from collections.abc import Callable
from typing import Any


def without_lookup(model: Any) -> dict[str, Any]:
    """The arguments of `generate` for one token a step, which differ between a compiled model and transformers."""
    from qcompile.model import CompiledModel

    return {"prompt_lookup_num_tokens": 0 if isinstance(model, CompiledModel) else None}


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
    """A streamer that feeds each new token to a `TextReader` or a `ReplyReader`, and writes what it gives."""

    def __init__(self, reader: Any, write: Callable[[Any], object]) -> None:
        super().__init__()
        self._reader, self._write = reader, write

    def put(self, tokens: Any) -> None:
        super().put(tokens)
        if self.steps and (piece := self._reader.feed(int(tokens))):
            self._write(piece)

    def end(self) -> None:
        self._write(self._reader.finish())
