"""Carry a request's tokens from the scheduler's thread to the event loop, waking that as seldom as possible.

The kernels use every core, and wait for their slowest thread, so each wake-up costs the whole batch some time. A plain
request wakes the loop only when a choice ends. A stream wakes it for its first token, and then on a clock that all
streams share.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from qcompile.serve.http.monitoring import Metrics
from qcompile.serve.job import Ticket
from qcompile.serve.pieces import Span, TextReader
from qcompile.serve.replies import ReplyReader
from qcompile.serve.request import Finish, Outcome, Request, Token
from qcompile.serve.scheduler import Scheduler

_TICK_SECONDS = 0.025


@dataclass(eq=False)
class Choice:
    """One answer to one prompt. Only the scheduler's thread uses `reader`, until the choice ends."""

    index: int
    prompt: Sequence[int]
    request: Callable[..., Request]  # given its `on_token`
    reader: TextReader | ReplyReader
    is_copy: bool  # an earlier choice has the same prompt, which is counted there
    outcome: Outcome | None = None
    scored_prompt: list[Token] = field(default_factory=list)
    unsent: deque[tuple[Token, Any, Span]] = field(default_factory=deque)  # each with what the reader made of it


@dataclass(frozen=True)
class Update:
    """What a choice has gained. Without a stream, that is all of it."""

    choice: Choice
    tokens: list[tuple[Token, Span]]
    pieces: list[Any]  # from its reader
    is_first: bool
    finish: Finish | None


class Answers:
    """The choices of one request, from their submission to their end."""

    def __init__(self, is_stream: bool, metrics: Metrics, model: str, start: float) -> None:
        self._is_stream, self._metrics, self._model = is_stream, metrics, model
        self._choices: Sequence[Choice] = ()
        self._tickets: Sequence[Ticket] = ()
        self._start: float | None = start  # until the first token
        self._loop, self._woken = asyncio.get_running_loop(), asyncio.Event()
        self._wakes_at_token = is_stream
        self._ended: deque[tuple[Choice, Future[Outcome]]] = deque()
        self._is_ticking = self._is_cancelled = False

    def submit(self, scheduler: Scheduler, choices: Sequence[Choice]) -> None:
        """Call this off the event loop, since the scheduler checks each prompt and hashes its pictures."""
        self._choices = choices
        self._tickets = scheduler.submit([x.request(on_token=partial(self._on_token, x)) for x in choices])
        for choice, ticket in zip(choices, self._tickets, strict=True):
            ticket.result.add_done_callback(partial(self._on_end, choice))
        if self._is_cancelled:
            self.cancel()

    def cancel(self) -> None:
        """End whatever has not ended, even if `submit` is still to return."""
        self._is_cancelled = True
        for ticket in self._tickets:
            ticket.cancel()

    async def updates(self) -> AsyncGenerator[list[Update], None]:
        """Give the choices' updates until all have ended. Closing this cancels them."""
        try:
            running, begun = list(self._choices), set[Choice]()
            while running:
                await self._woken.wait()
                self._woken.clear()
                while self._ended:
                    choice, result = self._ended.popleft()
                    choice.outcome = result.result()
                changed = [x for x in running if x.outcome or (self._is_stream and x.unsent)]
                running = [x for x in running if not x.outcome]
                yield [_update(x, x not in begun) for x in changed]
                begun.update(changed)
                if self._is_stream and running and not self._is_ticking:
                    self._is_ticking = True
                    self._loop.call_later(_TICK_SECONDS - self._loop.time() % _TICK_SECONDS, self._on_tick)
        finally:
            self.cancel()

    def usage(self) -> dict[str, Any]:
        prompt = sum(len(x.prompt) for x in self._choices if not x.is_copy)
        cached = sum(x.outcome.cached_tokens for x in self._choices if x.outcome and not x.is_copy)
        new = sum(x.outcome.new_tokens for x in self._choices if x.outcome)
        counts = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}

    def _on_tick(self) -> None:
        self._is_ticking = False
        self._wakes_at_token = True  # set before looking, so that no token slips between the two
        if any(choice.unsent for choice in self._choices):
            self._wakes_at_token = False
            self._woken.set()

    def _on_token(self, choice: Choice, token: Token) -> bool:
        choice.unsent.append((token, choice.reader.feed(token.id), choice.reader.span))
        if self._start is not None:
            self._metrics.first_token.labels(self._model).observe(time.perf_counter() - self._start)
            self._start = None
        if self._wakes_at_token:
            self._wakes_at_token = False
            self._wake()
        return choice.reader.is_stopped

    def _on_end(self, choice: Choice, result: Future[Outcome]) -> None:
        if result.exception() is None:
            outcome, metrics = result.result(), self._metrics
            metrics.completion_tokens.labels(self._model).inc(outcome.new_tokens)
            if not choice.is_copy:
                metrics.prompt_tokens.labels(self._model).inc(len(choice.prompt))
                metrics.cached_tokens.labels(self._model).inc(outcome.cached_tokens)
        self._ended.append((choice, result))
        self._wake()

    def _wake(self) -> None:
        if not self._loop.is_closed():  # a forced exit closes it before the cancelled choices have ended
            self._loop.call_soon_threadsafe(self._woken.set)


def _update(choice: Choice, is_first: bool) -> Update:
    finish = choice.outcome.finish if choice.outcome else None
    steps = [choice.unsent.popleft() for _ in range(len(choice.unsent))]
    pieces = [piece for _, piece, _ in steps] + ([choice.reader.finish()] if finish else [])
    return Update(choice, [(token, span) for token, _, span in steps], pieces, is_first, finish)
