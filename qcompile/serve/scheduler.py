"""The scheduler's thread and its queue: what other threads can ask of it."""

import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from qcompile.errors import QCompileError, suggest
from qcompile.model import CompiledModel
from qcompile.runtime.own_code.handover import digest_of
from qcompile.runtime.prompt import Prompt
from qcompile.serve.batching import Batcher
from qcompile.serve.job import Job, Ticket
from qcompile.serve.request import BusyError, Load, Request, TooLongError
from qcompile.system.threads import within_cpu_limits


class Scheduler:
    """Serves a causal language model to many requests at once, on a thread of its own.

    Args:
        cache_bytes: the most memory for the states of running and finished texts. By default, half of what is free.
        max_running: the most requests in the batch.
        max_waiting: the most that may wait for a place in it.
        speculation: `generate`'s arguments for it, such as `prompt_lookup_num_tokens` and `assistant_model`.
    """

    def __init__(
        self,
        model: CompiledModel,
        *,
        cache_bytes: int | None = None,
        max_running: int = 32,
        max_waiting: int = 256,
        **speculation: Any,
    ) -> None:
        self._batcher = batcher = Batcher(model, cache_bytes, max_running, model.speculation_options(**speculation))
        self.context, self.vocabulary = batcher.context, batcher.vocabulary
        self._adapters, self._room = list(model.lora_adapters.loaded), max_running + max_waiting
        self._arrived: deque[Job] = deque()
        self._open = 0  # the requests that have been submitted, and have no result yet
        self._changed, self._is_closing = threading.Condition(), False
        self._thread = threading.Thread(target=self._work, name="qcompile-scheduler", daemon=True)
        self._thread.start()

    def submit(self, requests: Sequence[Request]) -> list[Ticket]:
        """Queue all the requests or none. Raises `TooLongError`, `BusyError`, or `QCompileError` for bad input."""
        jobs = list(map(self._checked, requests))
        with self._changed:
            if self._is_closing:
                raise BusyError("The server is shutting down.")
            if self._open + len(jobs) > self._room:
                raise BusyError(f"The queue is full: {self._open} requests are running or waiting. Try again soon.")
            self._open += len(jobs)
            for job in jobs:
                job.ticket.result.add_done_callback(self._count_done)
            self._arrived += jobs
            self._changed.notify()
        return [job.ticket for job in jobs]

    @property
    def load(self) -> Load:
        batcher = self._batcher
        running = len(batcher.running)
        waiting, speculators = max(0, self._open - running), list(batcher.speculators.values())
        drafts = sum(x.drafted for x in speculators), sum(x.accepted for x in speculators)
        return Load(running, waiting, batcher.held, batcher.limit, batcher.preemptions, *drafts)

    def close(self) -> None:
        """Refuse new requests, and return when the others are done."""
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        self._thread.join()

    def _count_done(self, _: object) -> None:
        with self._changed:
            self._open -= 1

    def _checked(self, request: Request) -> Job:
        length, limits = len(request.prompt), self._batcher.limits
        for name in set(request.adapters).difference(self._adapters):
            raise QCompileError(f"No adapter is named {name!r:.60}. {suggest(name, self._adapters)}")
        if not length:
            raise QCompileError("The prompt is empty. Give it at least one token.")
        total = max(self.context, length + 1) if request.max_tokens is None else length + request.max_tokens
        if total > self.context:
            cause = "the model's context" if self.context == limits.context else "what the memory for caches holds"
            asked = f"{length} tokens" + (f", and {total - length} more are asked for" if request.max_tokens else "")
            raise TooLongError(
                f"The prompt has {asked}. That leaves no room in the maximum context length of {self.context} tokens, "
                f"which is {cause}. Shorten the prompt, or ask for fewer tokens."
            )
        if request.media and request.on_prompt:
            raise QCompileError("A prompt with pictures cannot be scored.")
        if not -(2**63) <= min(request.prompt) <= max(request.prompt) < 2**63:
            raise QCompileError(f"A token id is outside the model's vocabulary, 0 to {limits.vocabulary - 1}.")
        ids = torch.tensor([request.prompt], dtype=torch.int64, device="cpu")
        (limits.for_pictures() if request.media else limits).check_ids(ids)
        digest = digest_of(request.media, ids) if request.media else b""
        prompt = Prompt(ids, torch.ones_like(ids, dtype=torch.bool))
        return Job(request, prompt, total, digest, isa=self._batcher.isa)

    @within_cpu_limits
    @torch.no_grad()
    def _work(self) -> None:
        batcher = self._batcher
        while True:
            if self._arrived or not batcher.running:
                with self._changed:
                    self._changed.wait_for(lambda: self._arrived or batcher.is_busy or self._is_closing)
                    if not (self._arrived or batcher.is_busy):
                        return
                    batcher.waiting += self._arrived
                    self._arrived.clear()
            try:
                batcher.step()
            except BaseException as cause:  # noqa: BLE001  (if this thread ended, every request would wait forever)
                (error := RuntimeError(f"The scheduler failed with {type(cause).__name__}.")).__cause__ = cause
                batcher.abandon(error)
