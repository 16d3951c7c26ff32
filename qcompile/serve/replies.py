"""Split a chat's reply into its reasoning, its content and its tool calls, as the tokens come."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Self

import regex  # the dialect of a response template's patterns

from qcompile.serve.calls import CallForm, ToolCall, tool_call
from qcompile.serve.escaping import any_of
from qcompile.serve.grammar import Grammar
from qcompile.serve.pieces import Span, TextReader, unfinished
from qcompile.serve.prompts import ChatPrompt

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class Delta:
    """A piece of a reply. Pieces add up to the whole."""

    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    def __add__(self, other: Self) -> "Delta":
        return Delta(self.content + other.content, self.reasoning + other.reasoning, self.tool_calls + other.tool_calls)

    def __bool__(self) -> bool:
        return bool(self.content or self.reasoning or self.tool_calls)


class ReplyReader:
    """Reads the reply to `prompt`. A call that is malformed, cut off, or of no known tool stays content.

    `grammar` is the one that the reply is held to, if any.
    """

    def __init__(
        self,
        tokenizer: Any,
        prompt: ChatPrompt,
        stops: Sequence[str] = (),
        stop_ids: Collection[int] = (),
        grammar: Grammar | None = None,
    ) -> None:
        self._splitter: _Splitter | _TemplateSplitter
        shown: str | bool
        if getattr(tokenizer, "response_template", None) and grammar is None:
            self._splitter, shown = _TemplateSplitter(tokenizer, prompt), True
        else:
            form = grammar.calls if grammar else prompt.markup.calls if prompt.tools else None
            self._splitter, shown = (
                _Splitter(prompt, form),
                "".join(prompt.markup.reasoning) + (form.text if form else ""),
            )
        self._text = TextReader(tokenizer, (), stops, stop_ids, shown=shown)

    @property
    def is_stopped(self) -> bool:
        return self._text.is_stopped

    @property
    def span(self) -> Span:
        return self._text.span

    def feed(self, token: int) -> Delta:
        return self._splitter.feed(self._text.feed(token))

    def finish(self) -> Delta:
        """The rest of the reply. Call it once after the last token, whatever ended the reply."""
        return self._splitter.feed(self._text.finish()) + self._splitter.finish(self.is_stopped)


class _Place(Enum):
    START = auto()
    REASONING = auto()
    CONTENT = auto()
    CALLS = auto()  # from the first call on, the text is read only once it is whole


class _Splitter:
    """Splits at the tags that the chat template writes. The space beside a tag belongs to the tag."""

    def __init__(self, prompt: ChatPrompt, form: CallForm | None) -> None:
        self._tags, self._tools, self._form = prompt.markup.reasoning, prompt.tools, form
        self._opener = form.opener if form else ""
        self._bare_start = form.start.lstrip()[0] if form and not self._opener else None
        self._place = _Place.REASONING if prompt.opens_reasoning else _Place.START
        self._follows_tag, self._has_content, self._held = prompt.opens_reasoning, False, ""

    def feed(self, text: str) -> Delta:
        self._held += text
        if self._place is _Place.START:
            start, opener = self._held.lstrip(), self._tags[0]
            if start.startswith(opener):
                self._place, self._held, self._follows_tag = _Place.REASONING, start[len(opener) :], True
            elif not opener.startswith(start):
                self._place = _Place.CONTENT
        reasoning = content = ""
        if self._place is _Place.REASONING:
            reasoning, is_closed = self._take_until(self._tags[1])
            if is_closed:
                self._place, self._follows_tag = _Place.CONTENT, True
                self._held = self._held.lstrip()[len(self._tags[1]) :]
        if self._place is _Place.CONTENT:
            content = self._take_content()
        return Delta(content, reasoning)

    def _take_content(self) -> str:
        if self._bare_start and not self._has_content and self._held.lstrip()[:1] in ("", self._bare_start):
            content, is_call = "", bool(self._held.strip())
        else:
            content, is_call = self._take_until(self._opener)
        self._has_content |= bool(content)
        self._place = _Place.CALLS if is_call else _Place.CONTENT
        return content

    def _take_until(self, tag: str) -> tuple[str, bool]:
        """Take the text that surely comes before `tag`, and say whether the tag has come."""
        text = self._held.lstrip() if self._follows_tag else self._held
        self._follows_tag &= not text
        start = text.find(tag) if tag else -1
        taken = text[: start if start >= 0 else unfinished(text, tag)].rstrip() if tag else text
        self._held = text[len(taken) :]
        return taken, start >= 0

    def finish(self, is_stopped: bool) -> Delta:
        text, self._held = self._held, ""
        if self._place is _Place.REASONING:
            return Delta(reasoning=text)
        if self._place is not _Place.CALLS or self._form is None:
            return Delta(text)
        calls, rest = self._form.read(text, self._tools)
        if calls:
            rest = rest.rstrip() if self._has_content else rest.strip()
        return Delta(rest, tool_calls=tuple(calls))


class _TemplateSplitter:
    """Splits with transformers' parser, for a tokenizer that has a `response_template`."""

    def __init__(self, tokenizer: Any, prompt: ChatPrompt) -> None:
        tools = [{"function": {"name": name, "parameters": schema}} for name, schema in prompt.tools.items()]
        self._parser = tokenizer.get_response_parser(prefix=prompt.text, tools=tools)
        self._tools, self._fields = prompt.tools, tokenizer.response_template["fields"]
        self._unread = ""  # the text since the last piece that was passed on. It is content if it cannot be parsed
        self._has_failed = False
        self._spaces: dict[str, str] = {}  # for each field that has begun, the space at its end so far

    def feed(self, text: str) -> Delta:
        self._unread += text
        return self._read(lambda: self._parser.feed(text), is_whole=True)

    def finish(self, is_stopped: bool) -> Delta:
        return self._read(lambda: self._parser.finalize()[1], is_whole=is_stopped)

    def _read(self, parse: Callable[[], list[dict[str, Any]]], is_whole: bool) -> Delta:
        delta = Delta()
        try:
            for event in () if self._has_failed else parse():
                if event["type"] == "region_close":
                    if event["field"] == "tool_calls":
                        delta += Delta(tool_calls=self._calls(event["value"], is_whole))
                    self._pass_closer(self._fields[event["field"]])
                elif event["type"] == "region_chunk" and event["field"] in ("content", *_REASONING_FIELDS):
                    self._unread = self._unread.partition(event["text"])[2]
                    text = self._stripped(event["field"], event["text"])
                    delta += Delta(text) if event["field"] == "content" else Delta(reasoning=text)
        except (ValueError, KeyError, TypeError, RecursionError):
            self._has_failed = True
            self._unread = self._spaces.get("content", "") + self._unread
        if self._has_failed:
            delta, self._unread = delta + Delta(self._unread), ""
        return delta

    def _pass_closer(self, field: Mapping[str, Any]) -> None:
        tags = field.get("close", ())
        closer = field.get("close_pattern") or any_of([tags] if isinstance(tags, str) else tags)
        if "open" in field or "open_pattern" in field:  # the field without one ends where another starts
            found = regex.search(closer, self._unread, regex.DOTALL)
            self._unread = self._unread[found.end() :] if found else ""

    def _stripped(self, field: str, text: str) -> str:
        """A field's next piece, such that the whole has no space at either end, as the parser's own result."""
        text = self._spaces[field] + text if field in self._spaces else text.lstrip()
        kept = text.rstrip()
        if text:
            self._spaces[field] = text[len(kept) :]
        return kept

    def _calls(self, value: Any, is_whole: bool) -> tuple[ToolCall, ...]:
        functions = [x["function"] for x in (value if isinstance(value, list) else [value])]
        if not is_whole or not all(x["name"] in self._tools and isinstance(x["arguments"], dict) for x in functions):
            raise ValueError("not a whole call of a known tool")
        return tuple(tool_call(x["name"], x["arguments"]) for x in functions)
