"""Keep a request's text from becoming the tokens that structure a chat.

A mark goes after each character of the request that could begin such a token. So no token can begin there, however the
template cuts and joins the strings. A copy of the tokenizer drops the marks after it has looked for those tokens. The
mark is a random number, since digits pass unchanged through a template's `tojson`, `upper` and the like.
"""

import json
import random
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from qcompile.errors import QCompileError

_MARK = "9" + "".join(random.SystemRandom().choices("012345678", k=20))  # it cannot overlap itself
_SHORT_MARK = "\ufdd0"  # which Unicode keeps for a program's own use. A tokenizer needs much memory for each byte
_UNKNOWN = "\U0010fffd"  # a character that no vocabulary has
_NEVER = -1e9  # a score that keeps a Unigram model from choosing a piece


def any_of(texts: Iterable[str]) -> str:
    """A regular expression for the longest of `texts` that matches."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def encode(tokenizer: Any, text: str, *, special_tokens: bool = False) -> list[int]:
    """Tokenize on any thread. transformers' own call may change the Rust tokenizer's settings, so it is not used."""
    if core := getattr(tokenizer, "backend_tokenizer", None):
        return core.encode_batch_fast([text], add_special_tokens=special_tokens)[0].ids
    return tokenizer(text, add_special_tokens=special_tokens, verbose=False)["input_ids"]


def for_core(marked: str) -> str:
    """A rendered chat as `Escaper.core` takes it."""
    return marked.replace(_MARK, _SHORT_MARK)


class Escaper:
    """Escapes the special tokens, and the *tags*: other added tokens that `template` writes, such as `<tool_call>`."""

    def __init__(self, tokenizer: Any, template: str, placeholders: Iterable[str] = ()) -> None:
        self._tokenizer = tokenizer
        added = {x.content: (index, x.special) for index, x in tokenizer.added_tokens_decoder.items()}
        named = {*tokenizer.all_special_tokens, *placeholders}
        special = {text for text, (_, is_special) in added.items() if is_special or text in named}
        tags = {text for text in added.keys() - special if text in template and not text.strip().isalnum()}
        self._ids = {text: added[text][0] for text in special | tags if len(text.strip()) > 1}
        self._counted = set(self._ids.values()) - set(encode(tokenizer, _UNKNOWN))
        self._tokens = re.compile(f"({any_of(self._ids)})")

        def start(text: str) -> str:  # most strings have letters and spaces, and templates compare some of them
            is_common = text[0].isalnum() or text[0].isspace()
            return re.escape(text[0]) + f"(?={re.escape(text[1:])})" * is_common

        starts = "|".join(sorted(set(map(start, self._ids)))) or "(?!)"
        self._starts = re.compile(starts)
        self._starts_but_tags = re.compile(f"(?!{any_of(tags)})(?:{starts})")
        # A template may put brackets of its own around a string, as in `<{{ key }}>`. It must still find its own keys.
        words = set(re.findall(r"(?<![<\[/|\w])\w+", template))
        self._insides = {text[1:-1] for text in self._ids if not text[0].isalnum() and len(text) > 2} - words
        self._ends = tuple(text[1:] for text in self._ids)
        self._seconds = {text[1] for text in self._ids}

    def marked(self, value: Any, *, keeps_tags: bool = False) -> Any:
        """A copy of JSON-like data, with marks in its strings and keys."""
        if isinstance(value, str):
            text = (self._starts_but_tags if keeps_tags else self._starts).sub(rf"\g<0>{_MARK}", value)
            if value in self._insides:
                return text + _MARK
            return _MARK + text if value[:1] in self._seconds and value.startswith(self._ends) else text
        if isinstance(value, Mapping):
            return {self.marked(key): self.marked(x, keeps_tags=keeps_tags) for key, x in value.items()}
        if isinstance(value, list | tuple):
            return [self.marked(x, keeps_tags=keeps_tags) for x in value]
        return value

    def has_only_own_tokens(self, text: str, ids: list[int], marked: str) -> bool:
        """Whether the template wrote every such token of `text` and its `ids`. `marked` is the same chat with marks."""
        own = self._tokens.findall(marked)
        return (text is marked or self._tokens.findall(text) == own) and self._count(ids) <= len(own)

    def encode(self, marked: str) -> list[int]:
        """Tokenize a chat that was rendered with marks."""
        if hasattr(self._tokenizer, "backend_tokenizer"):
            ids = self.core.encode_batch_fast([for_core(marked)], add_special_tokens=False)[0].ids
        else:
            ids = [token for piece in self._tokens.split(marked) for token in self._encode_piece(piece)]
        if self._count(ids) > len(self._tokens.findall(marked)):
            raise QCompileError("A message spells a special token, and this tokenizer cannot read that as text.")
        return ids

    @cached_property
    def core(self) -> Tokenizer:
        """A copy of the Rust tokenizer that drops the marks."""
        data = json.loads(self._tokenizer.backend_tokenizer.to_str())
        unmark = {"type": "Replace", "pattern": {"String": _SHORT_MARK}, "content": ""}
        data["normalizer"] = {"type": "Sequence", "normalizers": [unmark, *filter(None, [data["normalizer"]])]}
        for token in data["added_tokens"]:
            token["normalized"] &= token["content"] not in self._ids
        if data["model"]["type"] == "Unigram":
            data["model"]["vocab"] = [[x, _NEVER if x in self._ids else score] for x, score in data["model"]["vocab"]]
        return Tokenizer.from_str(json.dumps(data))

    def _encode_piece(self, piece: str) -> list[int]:
        if piece in self._ids:
            return [self._ids[piece]]
        return self._tokenizer.encode(piece.replace(_MARK, ""), add_special_tokens=False, split_special_tokens=True)

    def _count(self, ids: list[int]) -> int:
        return sum(map(self._counted.__contains__, ids))
