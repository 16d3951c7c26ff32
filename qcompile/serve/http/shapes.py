"""Write a choice as OpenAI does, for a chat and for a completion. A stream's pieces add up to the plain answer."""

import secrets
import string
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from qcompile.serve.http.answers import Update
from qcompile.serve.http.protocol import ChatBody, CompletionBody
from qcompile.serve.pieces import Span, TextReader, token_bytes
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
            logprobs = {"content": [self._scored(x, span) for x, span in update.tokens if x.id not in self._stop_ids]}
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

    def _scored(self, token: Token, span: Span) -> Json:
        def entry(other: int, logprob: float | None) -> Json:
            piece = span.piece if other == token.id else token_bytes(self._tokenizer, other)
            return {"token": _spelling(self._tokenizer, other, piece), "logprob": _finite(logprob), "bytes": [*piece]}

        return entry(token.id, token.logprob) | {"top_logprobs": [entry(*other) for other in token.top]}


class CompletionShape:
    prefix, whole, chunk = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, tokenizer: Any, prompts: Sequence[str | list[int]]) -> None:
        self._body, self._tokenizer, self._prompts = body, tokenizer, prompts
        self._echoed = [0] * (body.n * len(prompts))  # the characters before each choice's answer
        self.is_slow = body.echo if body.stream else body.echo or body.logprobs is not None

    def choice(self, update: Update) -> Json | None:
        """`None` if there is nothing to send."""
        choice, text, tokens = update.choice, "".join(update.pieces), list[tuple[Token, Span]]()
        if self._body.echo and update.is_first:
            prompt, spans = self._echo(self._prompts[choice.index // self._body.n], choice.prompt)
            text, self._echoed[choice.index] = prompt + text, len(prompt)
            tokens += zip(choice.scored_prompt, spans, strict=False)  # none are scored without `logprobs`
        logprobs, echoed = None, self._echoed[choice.index]
        if self._body.logprobs is not None:
            logprobs = self._scored(tokens + [(x, Span(piece, echoed + start)) for x, (piece, start) in update.tokens])
        if not (text or logprobs or update.is_first or update.finish):
            return None
        reason = update.finish and update.finish.value
        return {"index": choice.index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _echo(self, given: str | list[int], ids: Sequence[int]) -> tuple[str, list[Span]]:
        """The prompt's text, and each token's part of it. A token that the tokenizer added takes no room."""
        reader = TextReader(self._tokenizer, shown=given if isinstance(given, str) else True)
        steps = [(reader.feed(token), reader.span) for token in ids]
        text = given if isinstance(given, str) else "".join(piece for piece, _ in steps) + reader.finish()
        return text, [Span(piece, min(start, len(text))) for _, (piece, start) in steps]

    def _scored(self, tokens: Sequence[tuple[Token, Span]]) -> Json:
        def top(token: Token, span: Span) -> Json | None:
            found: Json = {}
            for other, logprob in (*token.top, (token.id, token.logprob)):
                spelling = _spelling(self._tokenizer, other, span.piece if other == token.id else b"")
                found.setdefault(spelling, _finite(logprob))  # of two that are spelt alike, the likelier
            return None if token.logprob is None else found

        return {
            "tokens": [_spelling(self._tokenizer, token.id, span.piece) for token, span in tokens],
            "token_logprobs": [_finite(token.logprob) for token, _ in tokens],
            "top_logprobs": [top(*pair) for pair in tokens],
            "text_offset": [span.start for _, span in tokens],
        }


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _IMPOSSIBLE)


def _spelling(tokenizer: Any, token: int, piece: bytes) -> str:
    """A token as its `piece` of the text, if it has one."""
    piece = piece or token_bytes(tokenizer, token)
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
