"""Write a choice as OpenAI does, for a chat and for a completion. A stream's pieces add up to the plain answer."""

import secrets
import string
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate
from typing import Any

from qcompile.serve.http.answers import Update
from qcompile.serve.http.protocol import ChatBody, CompletionBody
from qcompile.serve.pieces import TextReader, token_bytes
from qcompile.serve.replies import Delta
from qcompile.serve.request import Finish, Token

_IMPOSSIBLE = -9999.0  # OpenAI's log probability for it, since JSON has no infinity

Json = dict[str, Any]


class ChatShape:
    prefix, whole, chunk = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, tokenizer: Any, stop_ids: Collection[int]) -> None:
        self._body, self._tokenizer, self._stop_ids = body, tokenizer, stop_ids
        self._calls = [0] * body.n  # of each choice, so far
        self.is_slow = body.logprobs and not body.stream

    def choice(self, update: Update) -> Json | None:
        """`None` if there is nothing to send."""
        index, pieces = update.choice.index, update.pieces
        content, reasoning = "".join(x.content for x in pieces), "".join(x.reasoning for x in pieces)
        message: Json = {"role": "assistant", "content": ""} if update.is_first else {}
        if calls := list(self._tool_calls(index, pieces)):
            message |= {"content": None, "tool_calls": calls}
        message |= {name: text for name, text in (("content", content), ("reasoning_content", reasoning)) if text}
        logprobs = None
        if self._body.logprobs:
            logprobs = {"content": [self._scored(x) for x in update.tokens if x.id not in self._stop_ids]}
        if not (message or logprobs or update.finish):
            return None
        has_called = update.finish is Finish.STOP and self._calls[index]
        reason = "tool_calls" if has_called else update.finish and update.finish.value
        key = "delta" if self._body.stream else "message"
        return {"index": index, key: message, "logprobs": logprobs, "finish_reason": reason}

    def _tool_calls(self, index: int, pieces: Sequence[Delta]) -> Iterator[Json]:
        for call in (call for piece in pieces for call in piece.tool_calls):
            if self._body.parallel_tool_calls or not self._calls[index]:
                place = {"index": self._calls[index]} if self._body.stream else {}
                self._calls[index] += 1
                # Some chat templates insist on nine letters or digits.
                name = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
                function = {"name": call.name, "arguments": call.arguments}
                yield place | {"id": name, "type": "function", "function": function}

    def _scored(self, token: Token) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            piece = token_bytes(self._tokenizer, token)
            return {"token": _spelling(piece), "logprob": _finite(logprob), "bytes": list(piece)}

        return entry(token.id, token.logprob) | {"top_logprobs": [entry(*other) for other in token.top]}


class CompletionShape:
    prefix, whole, chunk = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, tokenizer: Any, prompts: Sequence[str | list[int]]) -> None:
        self._body, self._tokenizer, self._prompts = body, tokenizer, prompts
        self._offsets = [0] * (body.n * len(prompts))  # of each choice's next token in its text
        self.is_slow = body.echo if body.stream else body.echo or body.logprobs is not None

    def choice(self, update: Update) -> Json | None:
        """`None` if there is nothing to send."""
        choice, text, logprobs = update.choice, "".join(update.pieces), None
        tokens, offsets = list[Token](), list[int]()
        if self._body.echo and update.is_first:
            prompt, offsets = self._echo(self._prompts[choice.index // self._body.n], choice.prompt)
            text, tokens, self._offsets[choice.index] = prompt + text, choice.scored_prompt, len(prompt)
        if self._body.logprobs is not None:
            lengths = (_characters(token_bytes(self._tokenizer, token.id)) for token in update.tokens)
            *starts, self._offsets[choice.index] = accumulate(lengths, initial=self._offsets[choice.index])
            logprobs = self._scored(tokens + update.tokens) | {"text_offset": offsets + starts}
        if not (text or logprobs or update.is_first or update.finish):
            return None
        reason = update.finish and update.finish.value
        return {"index": choice.index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _echo(self, given: str | list[int], ids: Sequence[int]) -> tuple[str, list[int]]:
        """The prompt's text, and where each token starts in it. A token that the tokenizer added takes no room."""
        reader = TextReader(self._tokenizer, shown=given if isinstance(given, str) else True)
        pieces = [*map(reader.feed, ids), reader.finish()]
        text = given if isinstance(given, str) else "".join(pieces)
        return text, [min(start, len(text)) for start in accumulate(map(len, pieces[:-2]), initial=0)]

    def _scored(self, tokens: Sequence[Token]) -> Json:
        def spelling(token: int) -> str:
            return _spelling(token_bytes(self._tokenizer, token))

        def top(token: Token) -> Json | None:
            found: Json = {}
            for other, logprob in (*token.top, (token.id, token.logprob)):
                found.setdefault(spelling(other), _finite(logprob))  # of two that are spelt alike, the likelier
            return None if token.logprob is None else found

        return {
            "tokens": [spelling(token.id) for token in tokens],
            "token_logprobs": [_finite(token.logprob) for token in tokens],
            "top_logprobs": list(map(top, tokens)),
        }


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _IMPOSSIBLE)


def _spelling(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _characters(piece: bytes) -> int:
    """How many characters of UTF-8 begin in `piece`."""
    return sum(byte & 0xC0 != 0x80 for byte in piece)
