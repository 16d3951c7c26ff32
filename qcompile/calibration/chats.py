"""Read a chat in OpenAI's or ShareGPT's format, and render it with the model's chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from qcompile.errors import QCompileError

Message = dict[str, Any]

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}
_SHAREGPT_ROLES |= {"observation": "tool", "function_response": "tool"}
_SURROGATE = re.compile("[\ud800-\udfff]")
_PROBE = "A probe of the template"


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    settings: Mapping[str, Any] = field(default_factory=dict)  # the template's other variables, such as `tools`

    @classmethod
    def of(cls, messages: Sequence[Any], record: Mapping[str, Any] | None = None) -> Self:
        """Check and normalize `messages`. `record` has the fields beside them, such as `system` and `tools`."""
        record, turns = record or {}, [_message(message) for message in messages]
        system = record.get("system") or record.get("system_prompt")
        if system and turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": system})
        settings = dict(decoded(record, "chat_template_kwargs", dict))
        functions = [{"type": "function", "function": x} for x in decoded(record, "functions", list)]
        lists = {"tools": decoded(record, "tools", list) or functions, "documents": decoded(record, "documents", list)}
        return cls(turns, settings | {name: value for name, value in lists.items() if value})

    def parts(self) -> list[Message]:
        return [part for x in self.messages if isinstance(x.get("content"), list) for part in x["content"]]

    @property
    def is_text(self) -> bool:
        return all(part["type"] == "text" for part in self.parts())

    def text(self, tokenizer: Any, *, for_reply: bool = False) -> str:
        """Render the chat, special tokens included. With `for_reply` it ends where the model's turn starts."""
        return self.apply_template(tokenizer, tokenize=False, **{"add_generation_prompt": True} if for_reply else {})

    def apply_template(self, tokenizer: Any, **options: Any) -> Any:
        """Call a tokenizer's or a processor's `apply_chat_template` on this chat."""
        if not getattr(tokenizer, "chat_template", None):
            raise QCompileError(
                "a chat needs a tokenizer with a chat template, and this model has none. Give plain text, or pass a "
                "tokenizer that has one."
            )
        from jinja2 import TemplateError

        try:
            return tokenizer.apply_chat_template(self._messages_for(tokenizer), **{**self.settings, **options})
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise QCompileError(f"the model's chat template refuses this chat: {error}") from error

    def _messages_for(self, tokenizer: Any) -> list[Message]:
        """The messages with content as strings or as lists of parts, since a template may misprint the other form."""
        takes_lists, takes_strings = _renders(tokenizer, [text_part(_PROBE)]), _renders(tokenizer, _PROBE)
        messages = [dict(message) for message in self.messages]
        for message in messages:
            if isinstance(content := message.get("content"), str) and takes_lists and not takes_strings:
                message["content"] = [text_part(content)]
            elif isinstance(content, list) and not takes_lists and all(x["type"] == "text" for x in content):
                message["content"] = "\n".join(part["text"] for part in content)
        return messages


def whole_characters(text: str) -> str:
    """Give `text` back, unless it has a lone surrogate, which a tokenizer cannot take."""
    if found := _SURROGATE.search(text):
        raise QCompileError(f"{found.group()!a} is half of a character. Remove it, or restore its other half.")
    return text


def text_part(text: str) -> Message:
    return {"type": "text", "text": text}


def decoded(record: Mapping[str, Any], name: str, kind: type[list] | type[dict]) -> Any:
    """Read a field that holds a list or a dict, or the JSON of one, as in a table's cell. It is empty if absent."""
    value = record.get(name)
    value = from_json(value.strip() or None) if isinstance(value, str) else value
    if not isinstance(value, (list | tuple if kind is list else Mapping) | None):
        raise QCompileError(f"{name!r} must be a {kind.__name__}, or the JSON of one, not {value!r:.60}.")
    return kind(value or ())


def from_json(value: Any) -> Any:
    """Parse a string as JSON. Any other value, or a string that is not JSON, is returned as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _renders(tokenizer: Any, content: object) -> bool:
    """Whether the template prints a user's `content` of this form as text, and not as its Python `repr`."""
    from jinja2 import TemplateError

    try:
        text = tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
    except (TemplateError, TypeError, ValueError):
        return False
    return _PROBE in text and repr(_PROBE) not in text


def _message(given: Any) -> Message:
    message = dict(given) if isinstance(given, Mapping) else {}
    if "role" not in message and message.keys() >= {"from", "value"}:
        role, content = str(message.pop("from")).lower(), message.pop("value")
        message |= {"role": _SHAREGPT_ROLES.get(role, role), "content": content}
    if message.get("role") == "function_call":
        calls = from_json(message.get("content"))
        message |= {"role": "assistant", "content": "", "tool_calls": calls if isinstance(calls, list) else [calls]}
    elif message.get("function_call"):
        message["tool_calls"] = [message.pop("function_call")]
    if "role" not in message or message.keys().isdisjoint({"content", "tool_calls"}):
        raise QCompileError(
            f"each message needs a 'role' and a 'content', or a 'from' and a 'value', but one is {given!r:.80}."
        )
    if calls := decoded(message, "tool_calls", list):
        message["tool_calls"] = list(map(_tool_call, calls))
    elif message.get("content") is None:
        message["content"] = ""
    if isinstance(message.get("content"), list | tuple) and (parts := _parts(message["content"])) is not None:
        message["content"] = parts
    elif message["role"] == "tool" and not isinstance(message.get("content"), str | None):
        message["content"] = json.dumps(message["content"], ensure_ascii=False, default=str)
    elif not isinstance(message.get("content"), str | None):
        raise QCompileError(f"a 'content' must be a string or a list of parts, not {message['content']!r:.60}.")
    # A template tests whether a field is defined, so a field that is None must go.
    return {key: x for key, x in message.items() if x is not None or key == "content"}


def _parts(content: Sequence[Any]) -> list[Message] | None:
    parts = [text_part(part) if isinstance(part, str) else part for part in content]
    if not all(isinstance(part, Mapping) and "type" in part for part in parts):
        return None
    if any(part["type"] == "text" and not isinstance(part.get("text"), str) for part in parts):
        return None
    return [{key: x for key, x in part.items() if x is not None} for part in parts]


def _tool_call(call: Any) -> Message:
    """Normalize a tool call. OpenAI gives its arguments as a string of JSON, but templates expect a dict."""
    if not isinstance(call, Mapping) or not isinstance(function := call.get("function", call), Mapping):
        raise QCompileError(f"a tool call needs a 'name' and 'arguments', but one is {call!r:.80}.")
    function = {key: from_json(x) if key == "arguments" else x for key, x in function.items()}
    # Some templates read `call.name`, and others `call.function.name`.
    return {**call, "function": function} if "function" in call else {**function, "function": function}
