"""Continuous batching over the session interface, for any device.

Each step takes one token of every request that is decoding, and a chunk of the prompts that are being read. A step with
no prompt may also verify drafts. When the states would pass their limit, finished texts are dropped, then the
assistant's states, and then saved copies. If that is not enough, the latest request gives up its states, and waits for
another to end before it reads its text again.
"""

import bisect
import functools
import itertools
import traceback
from array import array
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from qcompile.errors import QCompileError
from qcompile.model import CompiledModel
from qcompile.runtime.options import GenerationOptions
from qcompile.runtime.sampling import best_tokens
from qcompile.runtime.session import LEAST_UNSAVED, SAVED_BEFORE_END, CachedSequence, Run, Session, Tokens
from qcompile.runtime.speculation.assistant import Assistant
from qcompile.runtime.speculation.speculator import Speculator
from qcompile.serve.job import Job
from qcompile.serve.prefixes import Prefix, Prefixes
from qcompile.serve.request import Token
from qcompile.system.memory import free_memory

_CHUNK = {"cpu": 128, "cuda": 1024}  # tokens in a step. A running request waits for all of them between two of its own
_SCORED_CHUNK = 128  # of a prompt whose every token gives logits
_STEADY_STEPS = 8
_FIRST_POSITIONS, _LONGEST_TEXT = 1024, 2**20


class Batcher:
    """The running and the waiting jobs, and the memory of their states. One thread calls `step`."""

    def __init__(
        self, model: CompiledModel, limit: int | None, max_running: int, speculation: GenerationOptions
    ) -> None:
        self._served, self._max_running = functools.cache(model.for_scheduler), max_running
        self._chunk = _CHUNK.get(model.device.type, _CHUNK["cpu"])
        self._sessions: dict[tuple[tuple[str, ...], bool], Session] = {}
        self._prefixes, self.limits = Prefixes(), self._served(()).decoder.limits
        self._first_positions = min(_FIRST_POSITIONS, self.limits.context or _FIRST_POSITIONS)
        self.isa = self._served(()).decoder.isa
        self.running: dict[Job, Session] = {}  # in the order of their arrival
        self.waiting: deque[Job] = deque()
        self.held = self.preemptions = 0
        self._planned: list[tuple[Session, dict[Job, int]]] = []
        self._steady = 0  # the steps for which that plan still holds
        self._is_full = False  # the first waiting job has found no memory, and no job has ended since

        self.vocabulary = _warm_up(self._served(()).decoder.session(self._first_positions))
        self._speculation, self.speculators = speculation, dict[Session, Speculator]()
        smaller, host = speculation.assistant_model, torch.device("cpu")
        self._assistant = Assistant(smaller, self.vocabulary, host, self._chunk) if smaller else None
        if self._assistant:
            _warm_up(self._assistant.session)
        session = self._session((), False)
        self.limit = free_memory(model.device) // 2 if limit is None else limit
        longest = min(self.limits.context or _LONGEST_TEXT, self.limits.longest_text or _LONGEST_TEXT)
        self.context = bisect.bisect_right(range(1, longest + 1), self.limit, key=session.bytes_for)
        if self.context < 2:
            raise QCompileError(
                f"{self.limit / 1e6:,.1f} MB for caches cannot hold even a short text, which needs "
                f"{session.bytes_for(2) / 1e6:,.1f} MB. Allow more."
            )

    @property
    def is_busy(self) -> bool:
        return bool(self.running or self.waiting)

    def step(self) -> None:
        """Advance the batch by one token. A failure of the model or of a request ends the jobs that it concerns."""
        for job in (*self.running, *self.waiting):
            if job.ticket.is_cancelled:
                self._end(job)
        if self.waiting and not self._is_full:
            self._admit()
        if not self._steady:
            self._plan()
        self._steady = max(0, self._steady - 1)
        for session, counts in self._planned:
            self._run(session, counts)

    def abandon(self, error: Exception) -> None:
        """End every job and drop every text, after a failure that no one job explains."""
        jobs = *self.running, *self.waiting
        self.running, self._prefixes, self._planned, self._steady, self.held = {}, Prefixes(), [], 0, 0
        self.waiting, self._is_full = deque(), False
        for job in jobs:
            job.sequence, job.group = CachedSequence(), None
            job.ticket.result.set_exception(error)

    def _plan(self) -> None:
        """Choose each job's tokens. While all are decoding and need no more memory, one plan serves several steps."""
        counts = self._fitted()
        sessions = dict.fromkeys(self.running[job] for job in counts)
        self._planned = [(x, {job: count for job, count in counts.items() if self.running[job] is x}) for x in sessions]
        is_steady = all(job.unread == 1 and not self._growth(job, _STEADY_STEPS) for job in self.running)
        self._steady = _STEADY_STEPS * is_steady

    def _session(self, adapters: tuple[str, ...], has_pictures: bool) -> Session:
        decoder = self._served(adapters).decoder
        first_phase = decoder.first_phase if has_pictures else None  # a later one would have to run those again
        if (key := (adapters, first_phase is not None)) not in self._sessions:
            self._sessions[key] = session = (first_phase or decoder).session(self._first_positions)
            if speculator := Speculator.of(decoder, session, self._speculation, self._assistant):
                self.speculators[session] = speculator
        return self._sessions[key]

    def _admit(self) -> None:
        """Start jobs while this step has room for their tokens. A later one can then reuse an earlier one's prompt."""
        while self.waiting and len(self.running) < self._max_running:
            if sum(job.unread for job in self.running if job.unread > 1) >= self._chunk:
                return
            job = self.waiting[0]
            with self._failing(job):
                if not self._start(job, self._session(job.request.adapters, bool(job.digest))):
                    return

    def _start(self, job: Job, session: Session) -> bool:
        """Give the first waiting job what it can reuse. False if it must wait for memory."""
        # A token that is run alone reads a rounded cache in another way. So of a prompt, at least two are run.
        reusable = job.ids[: -2 if job.scored is None else len(job.scored) - 1]
        others = (self._prefix(x) for x in self.running)
        prefix, length, shared = self._prefixes.match(session, reusable, job.digest, others)
        job.sequence = session.fork(prefix.sequence, length) if prefix else CachedSequence()
        job.pictures, prefix = prefix and prefix.pictures, None
        promised = sum(self._growth(x, x.unread + 1) for x in self.running)
        needed = session.bytes_for(job.length + 1) - session.bytes_for(length)
        if not self._make_room(promised + needed) and self.running:
            job.sequence, self._is_full = CachedSequence(), True
            return False
        self.running[self.waiting.popleft()], self._steady = session, 0
        job.cached_tokens = min(length, job.start) if job.cached_tokens is None else job.cached_tokens
        if job.digest and not job.pictures:
            self._read_pictures(job, session)
        elif session.forgets:  # where this prompt leaves another, and where the next turn may leave this one
            points = {shared, job.start - SAVED_BEFORE_END}
            job.save_at = sorted(x for x in points if x - length >= LEAST_UNSAVED)
        if job.pictures:
            end = self._served(job.request.adapters).end_position - int(job.pictures.shift)
            job.total = max(job.length, min(job.total, end))
        if not job.finish:
            self._follow(job, session)
        return True

    def _follow(self, job: Job, session: Session) -> None:
        """Give a job new drafters. The assistant reuses what it has read of earlier texts, as the model does."""
        if speculator := self.speculators.get(session):
            job.group = speculator.follow([job.text], job.sampler, job.request.options.stop_ids, job.total)
        if self._assistant and job.group and (assisted := job.group.assisted):
            prefix, length, _ = self._prefixes.match(self._assistant.session, job.ids[:-1], b"", ())
            assisted.sequences = [self._assistant.session.fork(prefix.sequence, length) if prefix else CachedSequence()]

    def _read_pictures(self, job: Job, session: Session) -> None:
        """Have the model's own code run the whole prompt, and take over its states."""
        prompt = self._served(job.request.adapters).read_pictures(job.prompt, job.request.media)
        (job.sequence,), job.pictures = session.restore(prompt.states, prompt.real), prompt.pictures
        session.save(job.sequence)
        if not job.unread:
            job.take(prompt.logits.cpu())
        if job.finish:
            self._end(job)

    def _fitted(self) -> dict[Job, int]:
        """How many tokens each job runs in this step, once there is memory for them."""
        while True:
            counts = {job: 1 for job in self.running if job.unread == 1}
            left = max(self._chunk - len(counts), self._chunk // 2)
            for job in self.running:
                if job not in counts and left > 1:
                    end = min(job.length, *job.save_at[:1] or [job.length])
                    count = max(2, min(end - job.sequence.length, left, _SCORED_CHUNK if job.scored else left))
                    counts[job] = count = count + (job.unread - count == 1)
                    left -= count
            if self._make_room(sum(self._growth(job, count) for job, count in counts.items())) or not counts:
                return counts
            if assisted := [x for job in self.running if (x := job.assisted) and x.sequences[0].length]:
                assisted[-1].forget()
            elif savers := [job for job in self.running if job.sequence.saved]:
                savers[-1].sequence.saved = ()
            elif len(self.running) > 1:
                job, _ = self.running.popitem()
                job.sequence, job.group, job.pictures, job.save_at = CachedSequence(), None, None, []
                self.waiting.appendleft(job)
                self.preemptions, self._is_full = self.preemptions + 1, True
            else:
                return counts  # `context` has made sure that a text fits alone

    def _growth(self, job: Job, count: int) -> int:
        session, length = self.running[job], job.sequence.length
        return session.bytes_for(length + count) - session.bytes_for(length)

    def _make_room(self, needed: int) -> bool:
        """Drop finished texts until so many more bytes fit. False if they still do not."""
        sessions = [*self._sessions.values(), *([self._assistant.session] if self._assistant else [])]
        while True:
            self.held = sum(x.bytes_held(self._sequences_of(x)) for x in sessions)
            if self.held + needed <= self.limit or not self._prefixes.drop_oldest():
                return self.held + needed <= self.limit

    def _sequences_of(self, session: Session) -> Iterator[CachedSequence]:
        yield from (prefix.sequence for prefix in self._prefixes.kept if prefix.session is session)
        yield from (job.sequence for job, own in self.running.items() if own is session)
        if self._assistant and session is self._assistant.session:
            yield from (job.assisted.sequences[0] for job in self.running if job.assisted)

    def _has_room_for_drafts(self, needed: int) -> bool:
        """There is none once the plan has been dropped. Drafts change the jobs' lengths, so it ends with this step."""
        self._steady = 0
        planned = (self._growth(job, min(n, job.unread)) for _, counts in self._planned for job, n in counts.items())
        return bool(self._planned) and self._make_room(needed + sum(planned))

    def _run(self, session: Session, counts: dict[Job, int]) -> None:
        speculator = self.speculators.get(session)
        groups = {job.group: [job.sequence] for job in counts if job.group and job.is_decoding}
        try:
            timed = speculator if speculator and len(groups) == len(counts) and not speculator.skips(groups) else None
            if timed:
                timed.propose(groups, self._has_room_for_drafts)
            runs, tokens = _joined(counts)
            logits = session.run(runs, tokens)
            if timed:
                timed.measure()
            best, ends = best_tokens(logits), itertools.accumulate(run.keep for run in runs)
            last_rows = {job: end - 1 for job, run, end in zip(counts, runs, ends, strict=True) if run.keep}
            chosen = Job.choose_together(logits, last_rows)
        except Exception as error:  # noqa: BLE001  (it is a job's result)
            return self._run_apart(session, counts, error)
        end = 0
        for job, run in zip(counts, runs, strict=True):
            try:
                end += run.keep
                if job.save_at and job.save_at[0] <= job.sequence.length:
                    job.save_at = [x for x in job.save_at if x > job.sequence.length]
                    if self._make_room(session.bytes_for(1)):
                        session.save(job.sequence)
                if speculator and job.group and job.group.drafts:
                    speculator.settle(job.group, job.verify(logits[end - run.keep : end], best[end - run.keep : end]))
                elif job in chosen:
                    job.append(Token(chosen[job]))
                elif run.keep and job.needs_scores:
                    job.take(logits[end - run.keep : end].cpu())
                elif run.keep:
                    job.append(Token(best[end - 1]))
                if job.finish:
                    self._end(job)
            except Exception as error:  # noqa: BLE001  (it is the job's result)
                self._end(job, error)

    def _run_apart(self, session: Session, counts: dict[Job, int], error: Exception) -> None:
        """After a step has failed, find out whose fault that was."""
        self._steady, self._planned = 0, []  # so that nothing is drafted
        first = next(iter(counts))
        if len(counts) == 1 and not (first.group and first.group.drafts):
            return self._end(first, error)
        for job, count in counts.items():
            with self._failing(job):
                job.sequence = session.fork(job.sequence, job.length - 1)  # from a saved copy, if the step spoiled it
                if job.pictures and job.sequence.length < job.pictures.length:
                    self._read_pictures(job, session)
                if not job.finish:
                    self._follow(job, session)
                    self._run(session, {job: min(count, job.unread)})

    def _prefix(self, job: Job) -> Prefix:
        return Prefix(self.running[job], job.sequence, job.ids[: job.sequence.length], job.pictures)

    @contextmanager
    def _failing(self, job: Job) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001  (it is the job's result)
            self._end(job, error)

    def _end(self, job: Job, error: Exception | None = None) -> None:
        if job not in self.running:
            self.waiting.remove(job)
        elif error is None:
            if self._assistant and job.assisted:
                (read,) = job.assisted.sequences
                self._prefixes.add(Prefix(self._assistant.session, read, job.ids[: read.length], None))
            self._prefixes.add(self._prefix(job))
        self.running.pop(job, None)
        job.sequence, job.group = CachedSequence(), None
        self._steady, self._planned, self._is_full = 0, [], False
        if error is not None:
            traceback.clear_frames(error.__traceback__)  # which would keep sequences alive
        try:
            self._make_room(0)
        finally:
            job.ticket.result.set_result(job.outcome) if error is None else job.ticket.result.set_exception(error)


@torch.no_grad()
def _warm_up(session: Session) -> int:
    """Build the kernels of a prompt and of decoding. Gives the width of the logits."""
    sequence = CachedSequence()
    for count in (2, 1):
        tokens = Tokens(*torch.arange(sequence.length, sequence.length + count, device="cpu").repeat(2, 1))
        logits = session.run([Run(sequence, count)], tokens)
    return logits.shape[1]


def _joined(counts: dict[Job, int]) -> tuple[list[Run], Tokens]:
    """So many of each job's unread tokens, and then its draft."""
    runs, ids, positions = list[Run](), array("q"), array("q")
    for job, count in counts.items():
        start, shift = job.sequence.length, int(job.pictures.shift) if job.pictures else 0
        draft = job.group.drafts[0] if job.group and job.group.drafts else ()
        runs.append(Run(job.sequence, count + len(draft), job.wanted(count) + len(draft), job.length - 1))
        ids += job.text[start : start + count]
        ids.extend(draft)
        positions.extend(range(start + shift, start + shift + count + len(draft)))
    return runs, Tokens(torch.frombuffer(ids, dtype=torch.int64), torch.frombuffer(positions, dtype=torch.int64))
