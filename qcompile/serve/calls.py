"""The form in which a model writes its tool calls, and how to read them back."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

CALL_ID = "probe0id0"  # stands for a call's id in a form. Some templates insist on nine letters or digits
UNIT = re.compile(r"<[^<>\s]*>|\[[\w/]+\]|\w+|.", re.DOTALL)  # a tag, a word, or any other character

Schemas = Mapping[str, Mapping[str, Any]]  # of each tool's parameters, by the tool's name


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


class Pairs(NamedTuple):
    """Arguments that are not JSON, such as `<parameter=KEY>VALUE</parameter>`."""

    before_value: str
    before_next_key: str


@dataclass(frozen=True)
class CallForm:
    """The text around calls: `start NAME middle ARGUMENTS`, `again NAME middle ARGUMENTS` for each other, `end`."""

    start: str
    middle: str
    end: str
    again: str | None = None  # `None` if the model makes one call at a time
    pairs: Pairs | None = None

    @cached_property
    def _brace(self) -> int | None:
        """Where JSON begins in `start`, if a call is one JSON object with the name in it."""
        found = re.search(r"(\[\s*)?\{\s*\"", self.start)
        return found and found.start()

    @property
    def opener(self) -> str:
        """The first tag of a call. It is empty for bare JSON, which is a call only as the whole reply."""
        text = self.start[: self._brace].strip()
        return tag.group() if (tag := UNIT.match(text)) and text[0] in "<[" and len(tag.group()) > 1 else text

    @property
    def text(self) -> str:
        """All that is fixed in the form."""
        return f"{self.start}{self.middle}{self.end}{self.again or ''}" + "".join(self.pairs or ())

    def write(self, calls: list[ToolCall]) -> str:
        return self.start + (self.again or "").join(x.name + self.middle + x.arguments for x in calls) + self.end

    def read(self, text: str, tools: Schemas) -> tuple[list[ToolCall], str]:
        """The whole calls of `tools` in `text`, and all the rest of it."""
        read_at = self._named_at if self._brace is None else self._objects_at
        calls: list[ToolCall] = []
        rest, done, start = "", 0, text.find(self.opener)
        while start >= 0:
            found, end = read_at(text, start, tools)
            if found:
                calls, rest, done = calls + found, rest + text[done:start], end
            elif not self.opener:
                break
            start = text.find(self.opener, end if found else start + 1)
        return calls, rest + text[done:]

    def _objects_at(self, text: str, at: int, tools: Schemas) -> tuple[list[ToolCall], int]:
        opened = re.compile(_loosely(self.start[: self._brace]) + r"[\s,;]*").match(text, at)
        value, end = _json_at(text, opened.end()) if opened else (None, at)
        keys = [re.findall(r'"(\w+)"', part)[-1:] for part in (self.start, self.middle)]
        calls = []
        for item in value if isinstance(value, list) else [value]:
            fields = item if isinstance(item, dict) else {}
            name = next((fields[key] for key in (*keys[0], "name") if key in fields), None)
            arguments: Any = next((fields[key] for key in (*keys[1], "arguments", "parameters") if key in fields), {})
            arguments = _json_at(arguments, 0)[0] if isinstance(arguments, str) else arguments
            if not (isinstance(name, str) and name in tools and isinstance(arguments, dict)):
                return [], at
            calls.append(tool_call(name, arguments))
        return calls, _after(re.sub(r"(?s)^.*\}\s*\]?", "", self.end), text, end)

    def _named_at(self, text: str, at: int, tools: Schemas) -> tuple[list[ToolCall], int]:
        calls: list[ToolCall] = []
        before: str | None = self.start
        while before is not None and (head := re.compile(_loosely(before) + r"\s*([\w.-]+)").match(text, at)):
            if (name := head[1]) not in tools:
                break
            if self.pairs:
                arguments, end = self._pairs_at(self.pairs, text, head.end(), tools[name])
            else:
                arguments, end = _json_at(text, _after(self.middle, text, head.end()))
            if not isinstance(arguments, dict):
                break
            calls.append(tool_call(name, arguments))
            at, before = end, self.again
        return calls, _after(self.end, text, at)

    def _pairs_at(self, pairs: Pairs, text: str, at: int, schema: Mapping[str, Any]) -> tuple[Any, int]:
        """The arguments that follow a name at `at`, and where the last value ends."""
        ends = "|".join(_loosely(x) for x in (pairs.before_next_key, self.again, self.end) if x and x.strip())
        # Of the space before a value, only the template's own is dropped: the rest may be the value's indentation.
        space = re.escape(pairs.before_value[len(pairs.before_value.rstrip()) :])
        pair = rf"\s*([\w.$-]+){_loosely(pairs.before_value)}(?:{space})?(.*?)(?={ends})"
        arguments, before = {}, self.middle
        while found := re.compile(_loosely(before) + pair, re.DOTALL).match(text, at):
            arguments[found[1]] = _typed(found[2], schema, found[1])
            at, before = found.end(), pairs.before_next_key
        if arguments:
            return (arguments if _after(before, text, at) == at else None), at
        # With no arguments, `middle` lacks its last tag, which opens a key, and `end` its first, which closes a value.
        opening, closing = re.sub(r"[<\[][^<\[]*$", "", self.middle), re.sub(r"^\s*<[^<>]*>", "", self.end)
        empty = re.compile(_loosely(opening + closing)).match(text, at)
        return ({}, empty.end()) if empty else (None, at)


TAGGED_JSON = CallForm(
    '<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", '}\n</tool_call>\n<tool_call>\n{"name": "'
)
BARE_JSON = CallForm('{"name": "', '", "arguments": ', "}", '}\n{"name": "')


def tool_call(name: str, arguments: Any) -> ToolCall:
    text = json.dumps(arguments, ensure_ascii=False)
    return ToolCall(name, json.dumps(arguments) if re.search("[\ud800-\udfff]", text) else text)


def _loosely(text: str) -> str:
    """A regular expression for `text` with any space between its units, and any id."""
    units = [unit for unit in UNIT.findall(text) if not unit.isspace()]
    return "".join(r"\s*" + (r"\w+" if unit == CALL_ID else re.escape(unit)) for unit in units)


def _after(expected: str, text: str, at: int) -> int:
    found = re.compile(_loosely(expected)).match(text, at)
    return found.end() if found else at


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{number} is not JSON")
    return number


def _json_at(text: str, at: int) -> tuple[Any, int]:
    """The JSON value at `at` and where it ends, or `None` and `at`."""
    try:
        start = len(text) - len(text[at:].lstrip())
        return json.JSONDecoder(strict=False, parse_float=_finite, parse_constant=_finite).raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, at


def _typed(text: str, schema: Mapping[str, Any], key: str) -> Any:
    """A value that was written as text: JSON, unless its parameter may be a string."""
    properties = schema.get("properties")
    own = properties.get(key) if isinstance(properties, Mapping) else None
    choices = own.get("anyOf") if isinstance(own, Mapping) else None
    choices = choices if isinstance(choices, list) else [own]
    if any(isinstance(x, Mapping) and "string" in str(x.get("type")) for x in choices):
        return text
    spelled = {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text.strip())
    value, end = _json_at(spelled, 0)
    return value if spelled and end == len(spelled) else text
