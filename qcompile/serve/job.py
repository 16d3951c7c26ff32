"""A request while it is being served: its text, its sequence, and how it chooses each token."""

import secrets
from array import array
from collections.abc import Mapping
from concurrent.futures import Future

import numpy as np
import torch
from torch import Tensor

from qcompile.codegen.cpu.isa import Isa
from qcompile.errors import QCompileError
from qcompile.runtime.batch import PicturesRead
from qcompile.runtime.processors import processors
from qcompile.runtime.prompt import Prompt
from qcompile.runtime.sampling import Sampler
from qcompile.runtime.session import CachedSequence
from qcompile.runtime.speculation.assistant import Assisted
from qcompile.runtime.speculation.speculator import Group
from qcompile.serve.request import Finish, Outcome, Request, Token


class Ticket:
    """A submitted request. `result` gets its `Outcome`, or the exception that ended it."""

    def __init__(self) -> None:
        self.result: Future[Outcome] = Future()
        self.result.set_running_or_notify_cancel()  # so that only the scheduler ends it
        self.is_cancelled = False

    def cancel(self) -> None:
        """Free its place before the next step. Any thread may call this."""
        self.is_cancelled = True


class Job:
    """Only the scheduler's thread uses a job once it is queued. `total` is the longest that its text may get."""

    def __init__(self, request: Request, prompt: Prompt, total: int, digest: bytes, *, isa: Isa | None) -> None:
        self.request, self.prompt, self.total, self.ticket = request, prompt, total, Ticket()
        self.digest = digest  # of its pictures, or empty
        self.start = self.length = prompt.ids.shape[1]  # of the prompt, and of the text so far
        self.text = array("q", request.prompt)
        self.sequence = CachedSequence()
        self.group: Group | None = None  # its drafters and its draft, while it runs on a session that speculates
        self.pictures: PicturesRead | None = None
        self.save_at: list[int] = []  # the lengths at which its states are to be saved, in order
        self.cached_tokens: int | None = None  # set when it is first admitted
        self.scored = None if request.on_prompt is None else [Token(self.text[0])]  # until the prompt is read
        self.finish: Finish | None = None

        options = request.options
        self._stop_ids = frozenset(options.stop_ids)
        seed = secrets.randbits(63) if request.seed is None else request.seed % 2**64
        generator = torch.Generator("cpu").manual_seed(seed) if options.do_sample else None
        steps = processors(options, prompt, total, prompt.ids.device)
        self.sampler = Sampler(options, steps, isa=isa, generator=generator)
        is_scored = request.logprobs is not None or request.on_prompt is not None
        self.needs_scores = bool(steps or options.do_sample or is_scored or total == self.start)  # all of them
        self._can_share = self.needs_scores and not is_scored and self.sampler.can_share

    @property
    def ids(self) -> np.ndarray:
        return np.array(self.text)

    @property
    def unread(self) -> int:
        """Count the tokens that its sequence lacks. That is 1 while it decodes."""
        return self.length - self.sequence.length

    @property
    def is_decoding(self) -> bool:
        return self.length > self.start and self.unread == 1 and not self.save_at

    @property
    def assisted(self) -> Assisted | None:
        return self.group.assisted if self.group else None

    @property
    def outcome(self) -> Outcome:
        return Outcome(self.finish or Finish.CANCELLED, self.length - self.start, self.cached_tokens or 0)

    def wanted(self, count: int) -> int:
        """Of its next `count` tokens, how many of the last ones must give logits."""
        if self.scored is not None:
            return max(0, min(count, self.sequence.length + count + 1 - len(self.scored)))
        return int(count == self.unread)

    def take(self, logits: Tensor) -> None:
        """Use the `wanted` logits, which are on the CPU, once its sequence has advanced."""
        if self.scored is not None and self.request.on_prompt:
            following = self.text[len(self.scored) : min(self.start, len(self.scored) + len(logits))].tolist()
            self.scored += self._scores(logits[: len(following)], following)
            if self.unread:
                return
            self.request.on_prompt(self.scored)
            self.scored = None
        if self.length >= self.total:
            self.finish = Finish.LENGTH
            return
        self.choose(logits, len(logits) - 1)

    def verify(self, logits: Tensor, best: list[int]) -> int:
        """Choose tokens from the logits of a step with a draft, for as long as they are the draft's. Counts those."""
        assert self.group is not None
        logits, row = logits.cpu() if self.needs_scores else logits, 0
        while True:
            self.choose(logits, row) if self.needs_scores else self.append(Token(best[row]))
            if self.finish or self.ticket.is_cancelled or not self.group.has_guessed(row):
                return row
            row += 1

    def choose(self, logits: Tensor, row: int) -> None:
        """Add the token that follows its text, from one row of logits on the CPU, which may be changed."""
        own = None if self.request.logprobs is None else logits[row : row + 1].clone()
        (token,) = self.sampler.choose(logits, self._sampled_text(), self.length, row)
        self.append(Token(token) if own is None or token < 0 else self._scores(own, [token])[0])

    @staticmethod
    def choose_together(logits: Tensor, rows: Mapping["Job", int]) -> dict["Job", int]:
        """Choose on all the threads for the jobs that need only a token of their row. Gives what they must `append`."""
        jobs = [x for x in rows if x._can_share and x.length < x.total and not (x.group and x.group.drafts)]
        if len(jobs) < 2:
            return {}
        choices = [(job.sampler, job._sampled_text(), job.length, rows[job]) for job in jobs]
        return dict(zip(jobs, Sampler.choose_together(logits, choices), strict=True))

    def _sampled_text(self) -> Tensor:
        return torch.from_numpy(self.ids[None]) if self.sampler.processors else self.prompt.ids  # only those read it

    def append(self, token: Token) -> None:
        """Add a token. A negative one says that none could be chosen."""
        if token.id < 0:
            raise QCompileError("No token can be chosen: the options forbid every one, or the logits are not finite.")
        self.text.append(token.id)
        self.length += 1
        if self.request.on_token(token) or token.id in self._stop_ids:
            self.finish = Finish.STOP
        elif self.length >= self.total:
            self.finish = Finish.LENGTH

    def _scores(self, logits: Tensor, tokens: list[int]) -> list[Token]:
        logprobs = logits.log_softmax(1)
        values, ids = (x.tolist() for x in logprobs.topk(min(self.request.logprobs or 0, logits.shape[1])))
        own = logprobs.numpy()[range(len(tokens)), tokens].tolist()
        tops = (tuple(zip(*pair, strict=True)) for pair in zip(ids, values, strict=True))
        return list(map(Token, tokens, own, tops))
