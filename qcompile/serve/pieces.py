"""Turn tokens into text as they come, with the same small work for each."""

import codecs
import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# A byte-level vocabulary spells a printable byte as itself, and the others as the characters from 256 on.
_BYTE_OF = {chr(x): x for x in range(256)} | {
    chr(256 + index): x for index, x in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class _Pieces(dict[int, bytes]):
    """The bytes that each token adds to a text, found when it is first seen."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._size = tokenizer, len(tokenizer)
        added = tokenizer.added_tokens_decoder
        self.special = {index: x.content for index, x in added.items() if x.special}
        self.special |= dict(zip(tokenizer.all_special_ids, map(str, tokenizer.all_special_tokens), strict=False))
        # A decoder treats the ends of a text apart, so a token is decoded beside this one.
        self._beside = tokenizer.convert_tokens_to_ids(tokenizer.tokenize("a")[-1:])
        self._marks_ends = "".join(tokenizer.convert_ids_to_tokens(self._beside)).endswith("</w>")
        self._skipped = len(self._decode(self._beside))

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def __missing__(self, token: int) -> bytes:
        name = self._tokenizer.convert_ids_to_tokens(token) if token < self._size or token in self.special else None
        if name is None:  # a model may have more logits than its tokenizer has tokens
            text = ""
        elif self._marks_ends:
            text = self._decode([token, *self._beside])[: -self._skipped]
        else:
            text = self._decode([*self._beside, token])[self._skipped :]
        piece = text.encode()
        if name and ("\ufffd" in text or not (text or name.isascii())):  # a part of a character
            if byte := re.fullmatch("<0x([0-9A-F]{2})>", name):
                piece = bytes.fromhex(byte[1])
            elif all(x in _BYTE_OF for x in name):
                piece = bytes(_BYTE_OF[x] for x in name)
        self[token] = piece
        return piece

    def first(self, token: int) -> bytes:
        """The bytes at the start of a text, where SentencePiece drops a space."""
        piece = self[token]
        is_dropped = piece[:1] == b" " and not self._decode([token]).startswith(piece.decode(errors="replace"))
        return piece[1:] if is_dropped else piece


_pieces_of = lru_cache(maxsize=4)(_Pieces)


def token_bytes(tokenizer: Any, token: int) -> bytes:
    """What a token adds in the middle of a text. That may be a part of a character."""
    return _pieces_of(tokenizer)[token]


class Span(NamedTuple):
    """A token's part of a text, before a stop string cuts that."""

    piece: bytes  # empty for a token that the text leaves out
    start: int  # in characters


class TextReader:
    """Gives the text that follows `prompt_ids`. It holds back a part of a character, or of one of the `stops`.

    The text has no stop string and no stop token. Of special tokens it has those that occur in the string `shown`, or
    all if `shown` is true. `span` is that of the last token.
    """

    def __init__(
        self,
        tokenizer: Any,
        prompt_ids: Sequence[int] = (),
        stops: Sequence[str] = (),
        stop_ids: Collection[int] = (),
        *,
        shown: str | bool = False,
    ) -> None:
        self._pieces = _pieces_of(tokenizer)
        self._stops, self._stop_ids, self._shown = [x for x in stops if x], frozenset(stop_ids), shown
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._is_first = all(token in self._pieces.special for token in prompt_ids)
        self._held, self._length = "", 0
        self.is_stopped, self.span = False, Span(b"", 0)

    def feed(self, token: int) -> str:
        if self.is_stopped:
            return ""
        self.span = Span(b"", self._length)
        if token in self._stop_ids:
            text, self.is_stopped = self.finish(), True
            return text
        name = self._pieces.special.get(token)
        if name is not None and not (name in self._shown if isinstance(self._shown, str) else self._shown):
            return ""
        piece = self._pieces.first(token) if self._is_first else self._pieces[token]
        # A character that this piece leaves unfinished becomes one replacement character.
        follows_broken = bool(piece and self._decoder.getstate()[0]) and piece[0] & 0xC0 != 0x80
        self._is_first, self.span = False, Span(piece, self._length + follows_broken)
        self._length += len(text := self._decoder.decode(piece))
        return self._release(text)

    def finish(self) -> str:
        """What was held back, now that no token follows."""
        if self.is_stopped:
            return ""
        text = self._release(self._decoder.decode(b"", final=True)) + self._held
        self._held = ""
        return text

    def _release(self, text: str) -> str:
        if not self._stops:
            return text
        text = self._held + text
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.is_stopped, self._held = True, ""
            return text[: min(starts)]
        cut = min(unfinished(text, stop) for stop in self._stops)
        self._held = text[cut:]
        return text[:cut]


def unfinished(text: str, word: str) -> int:
    """Where the longest end of `text` begins that more text could make into `word`, or else the length of `text`."""
    start = text.find(word[0], max(0, len(text) - len(word) + 1))
    while start >= 0 and not word.startswith(text[start:]):
        start = text.find(word[0], start + 1)
    return len(text) if start < 0 else start
