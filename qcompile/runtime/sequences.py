"""The sequences that `generate` is writing: their tokens, and which of them have finished."""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from qcompile.runtime.options import GenerationOptions
from qcompile.runtime.prompt import Prompt
from qcompile.runtime.sampling import NOT_FINITE, Sampler
from qcompile.runtime.transfer import Download, upload

_MADE_AHEAD = 32


class Sequences(ABC):
    """A batch of texts with room for `total` tokens. A row finishes at a stop token, and is then padded.

    For each token, call `append`, then `finish` for each stopping criterion, then `read`.
    """

    tokens: Tensor  # [B, 1], on the device: the session's next input

    def __init__(self, prompt: Prompt, total: int, options: GenerationOptions, vocabulary: int) -> None:
        self.batch, self.length = prompt.ids.shape
        self.finished = 0  # how many rows had finished at the last `read`
        self._stop_ids, self._pad = frozenset(options.stop_ids), options.pad_id or 0
        self._pad_is_a_token = 0 <= self._pad < vocabulary  # if not, the session gets the token that was chosen
        self._host_ids = torch.empty(self.batch, total, dtype=torch.int64, device="cpu")
        self._host_ids[:, : self.length] = prompt.ids
        self._ids, self._written = self._host_ids, self._host_ids.numpy()
        self.positions = prompt.last_positions()  # [B, 1], on the host: those of `tokens`
        self._positions = self.positions.numpy()

    @property
    def ids(self) -> Tensor:
        """The tokens so far, `[B, length]`, on the device."""
        return self._ids[:, : self.length]

    def newest(self) -> Tensor:
        """A copy of the last token that was read, `[B]`, on the CPU."""
        return torch.from_numpy(self._written[:, self.length - 1].copy())

    def copy_to(self, device: torch.device) -> Tensor:
        """A copy of all that was read, which does not wait for the device."""
        ids = self._ids if device == self._ids.device else self._host_ids
        return ids[:, : self.length].to(device, copy=True, memory_format=torch.contiguous_format)

    @abstractmethod
    def append(self, sampler: Sampler, logits: Tensor, row: int = 0) -> None:
        """Choose and append a token for each text. Their logits start at `row`, and may be changed."""

    @abstractmethod
    def finish(self, rows: Tensor) -> None:
        """Finish the rows where `rows`, which broadcasts to `[B]`, is not zero."""

    @abstractmethod
    def read(self) -> bool:
        """Bring the newest tokens and `finished` to the host. Gives false if a row's scores held a NaN."""


class HostSequences(Sequences):
    """Sequences on a CPU. They are written through memory views: torch and numpy take long to run after a step."""

    def __init__(self, prompt: Prompt, total: int, options: GenerationOptions, vocabulary: int) -> None:
        super().__init__(prompt, total, options, vocabulary)
        self.tokens = prompt.ids.new_empty(self.batch, 1)
        self._cells = [x.numpy().reshape(-1).data for x in (self._host_ids, self.tokens, self.positions)]
        self._total = total
        self._unused: list[tuple[Tensor, memoryview]] = []  # for `newest`
        self._finished_rows: set[int] = set()
        self._has_nan = False

    def append(self, sampler: Sampler, logits: Tensor, row: int = 0) -> None:
        place, finished, (written, tokens, positions) = self.length, self._finished_rows, self._cells
        for text, token in enumerate(sampler.choose(logits, self._host_ids, place, row)):
            if token < 0:  # where every token is forbidden, greedy decoding takes the first, as in transformers
                self._has_nan, token = self._has_nan or token == NOT_FINITE, 0
            tokens[text] = written[place] = token
            if text in finished and self._stop_ids:
                written[place], tokens[text] = self._pad, self._pad if self._pad_is_a_token else token
            elif token in self._stop_ids:
                finished.add(text)
            positions[text] += 1
            place += self._total
        self.length += 1

    def newest(self) -> Tensor:
        if not self._unused:  # making one tensor takes as long as making many
            self._unused = [(torch.from_numpy(x), x.data) for x in np.empty((_MADE_AHEAD, self.batch), np.int64)]
        tensor, cells = self._unused.pop()
        cells[:] = self._cells[0][self.length - 1 :: self._total]
        return tensor

    def finish(self, rows: Tensor) -> None:
        self._finished_rows.update(rows.expand(self.batch).nonzero().flatten().tolist())

    def read(self) -> bool:
        self.finished = len(self._finished_rows)
        return not self._has_nan


class DeviceSequences(Sequences):
    """Sequences on a GPU. Only `read` waits for it, and only for the work that was queued before `send`."""

    def __init__(self, prompt: Prompt, total: int, options: GenerationOptions, vocabulary: int, logits: Tensor) -> None:
        super().__init__(prompt, total, options, vocabulary)
        device, width = logits.device, logits.shape[1]
        self._ids = upload(self._host_ids, device)
        self._is_stop = torch.zeros(width, dtype=torch.bool, device=device)
        for token in self._stop_ids:
            if 0 <= token < width:
                self._is_stop[token].fill_(True)

        # All that the host needs of a token lies in one buffer, so that one copy brings it.
        self._news = Download(self.batch * (8 + 4 + 1), device)
        self._newest, self._best, self._is_finished = self._fields(self._news.source)
        self._received = [field.numpy() for field in self._fields(self._news.copy)]

    def _fields(self, buffer: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """View bytes as each row's token, its score, and whether the row has finished."""
        tokens, scores, flags = buffer.split([8 * self.batch, 4 * self.batch, self.batch])
        return tokens.view(torch.int64), scores.view(torch.float32), flags.view(torch.bool)

    def append(self, sampler: Sampler, logits: Tensor, row: int = 0) -> None:
        newest, (scores, ids) = self._newest, sampler.draw(logits[row : row + self.batch], self.ids)
        torch.max(scores.float(), 1, out=(self._best, newest))  # a NaN wins, and its index is a token like any other
        if ids is not None:
            newest.copy_(ids.gather(1, newest[:, None])[:, 0])
        self.tokens = newest[:, None]
        if self._stop_ids:
            stops = self._is_stop.index_select(0, newest)
            if self.finished:
                self.tokens = self.tokens if self._pad_is_a_token else self.tokens.clone()
                newest.masked_fill_(self._is_finished, self._pad)
            self._is_finished |= stops
        self._ids[:, self.length] = newest
        self._positions += 1
        self.length += 1

    def finish(self, rows: Tensor) -> None:
        self._is_finished.logical_or_(upload(rows, self._ids.device))

    def send(self) -> None:
        """Queue the copy that `read` waits for."""
        self._news.start()

    def read(self) -> bool:
        self._news.wait()
        tokens, best, is_finished = self._received
        self._written[:, self.length - 1], self.finished = tokens, int(is_finished.sum())
        return not math.isnan(best.max())
