"""What the scheduler is asked, and what it answers. It knows tokens, and nothing of text or HTTP."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from qcompile.errors import QCompileError
from qcompile.runtime.options import GenerationOptions


class TooLongError(QCompileError):
    """A request would pass the model's context, or would not fit the memory for caches even alone."""


class BusyError(QCompileError):
    """The queue is full, or the scheduler is closing."""


class Token(NamedTuple):
    """A token, with log probabilities if they were asked for. They are the model's own, before any option acts."""

    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()  # the likeliest tokens in its place, best first


class Finish(Enum):
    STOP = "stop"  # at a stop token, or because `on_token` said so
    LENGTH = "length"
    CANCELLED = "cancelled"


@dataclass(frozen=True)
class Outcome:
    finish: Finish
    new_tokens: int  # a stop token counts
    cached_tokens: int  # of the prompt, which did not have to be run


@dataclass(frozen=True, eq=False)
class Request:
    """One text to continue. Its callbacks run on the scheduler's thread, between steps, so they must be quick.

    Of `options`, the scheduler reads those that choose a token: sampling, penalties, `logits_processor`,
    `min_new_tokens`, and `eos_token_id`. A processor is called once for each new token, with ids and scores on the CPU.
    """

    prompt: Sequence[int]
    on_token: Callable[[Token], bool]  # gets each new token, a stop token too. It returns true to stop there
    options: GenerationOptions = field(default_factory=GenerationOptions)
    max_tokens: int | None = None  # `None` is as many as fit, and 0 only reads the prompt
    seed: int | None = None
    logprobs: int | None = None  # unless `None`, each token has its log probability, and this many in `top`
    on_prompt: Callable[[list[Token]], None] | None = None  # gets the prompt's tokens, all scored but the first
    adapters: tuple[str, ...] = ()  # the names of the loaded adapters that run
    media: Mapping[str, Any] = field(default_factory=dict)  # a processor's results besides the tokens and their mask


@dataclass(frozen=True)
class Load:
    """The scheduler's state at one moment."""

    running: int
    waiting: int
    cache_bytes: int
    cache_limit: int
    preemptions: int  # so far: requests that gave up their states for lack of memory, and read their text again
    drafted_tokens: int  # so far: guesses that were run
    accepted_tokens: int  # those of them that were right
