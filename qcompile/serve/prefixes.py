"""Find the earlier text that a prompt begins like, and keep finished texts for that."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from qcompile.runtime.batch import PicturesRead
from qcompile.runtime.session import CachedSequence, Session, shared_length

_KEPT_TEXTS = 64


class Prefix(NamedTuple):
    """A sequence, and the tokens that it holds."""

    session: Session
    sequence: CachedSequence
    ids: np.ndarray
    pictures: PicturesRead | None


class Match(NamedTuple):
    prefix: Prefix | None
    resumable: int  # the tokens that a fork of it gives
    shared: int  # the most that any text has in common with the prompt, which a window or a recurrence may have lost


class Prefixes:
    """The sequences of finished requests, from the least recently used to the most."""

    def __init__(self) -> None:
        self.kept: list[Prefix] = []

    def add(self, new: Prefix) -> None:
        """Keep a text, in place of those that it goes on from."""

        def is_covered(old: Prefix) -> bool:
            is_start = old.session is new.session and shared_length(old.ids, new.ids) == len(old.ids)
            return is_start and _digest(old) == _digest(new)

        if len(new.ids):
            self.kept = [*(x for x in self.kept if not is_covered(x)), new][-_KEPT_TEXTS:]

    def drop_oldest(self) -> bool:
        """False if there is none."""
        return bool(self.kept and self.kept.pop(0))

    def match(self, session: Session, ids: np.ndarray, digest: bytes, others: Iterable[Prefix]) -> Match:
        """Find the best start for `ids`, with the pictures `digest`, among the kept texts and `others`."""
        best, resumable, most = None, 0, 0
        for prefix in (*others, *reversed(self.kept)):
            if prefix.session is not session or _digest(prefix) != digest:
                continue
            most = max(most, shared := shared_length(prefix.ids, ids))
            reached = session.resumable(prefix.sequence, shared) if shared > resumable else 0
            if reached > resumable and reached >= (prefix.pictures.length if prefix.pictures else 0):
                best, resumable = prefix, reached
        if best and 2 * resumable > len(best.ids):  # a short common start, as of a template, is no use of that text
            self.kept.sort(key=lambda prefix: prefix is best)
        return Match(best, resumable, most)


def _digest(prefix: Prefix) -> bytes:
    return prefix.pictures.digest if prefix.pictures else b""
