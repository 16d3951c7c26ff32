"""Check a request's messages and tools, and fit them to what the model's template can write."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from qcompile.calibration.chats import Chat, Message, text_part
from qcompile.calibration.pictures import is_picture
from qcompile.errors import QCompileError, located_at
from qcompile.serve.calls import BARE_JSON, TAGGED_JSON, Schemas, ToolCall, tool_call
from qcompile.serve.data_urls import PictureReader
from qcompile.serve.markup import Markup

_ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_FIELDS = ("name", "tool_call_id", "reasoning_content")
_TOOL_NAME = re.compile(r"[\w.-]{1,128}")


def checked_messages(messages: Sequence[Any], *, takes_pictures: bool) -> list[Message]:
    """Messages in OpenAI's shape, as templates read them: with pictures decoded, and with arguments as dicts."""
    if not isinstance(messages, list | tuple) or not messages:
        raise QCompileError("A chat needs a list of at least one message.")
    reader = PictureReader() if takes_pictures else None
    checked = []
    for index, message in enumerate(messages):
        with located_at(f"messages[{index}]"):
            checked.append(_message(message, reader))
    for part in (x for x in Chat(checked).parts() if x["type"] == "image"):  # now that all are within the limits
        part["image"] = PictureReader.decode(part["image"])
    return Chat.of(checked).messages


def _message(given: Any, reader: PictureReader | None) -> Message:
    if not isinstance(given, Mapping) or given.get("role") not in _ROLES:
        raise QCompileError(f"a message needs a 'role', which is one of {', '.join(_ROLES)}.")
    message = {name: given[name] for name in ("role", *_TEXT_FIELDS) if given.get(name) is not None}
    if wrong := [name for name, value in message.items() if not isinstance(value, str)]:
        raise QCompileError(f"{wrong[0]!r} must be a string.")
    if not isinstance(content := given.get("content"), str | list | tuple | None):
        raise QCompileError(f"'content' must be a string or a list of parts, not {content!a:.60}.")
    if content is None and message["role"] != "assistant":
        raise QCompileError(f"a message of the role {message['role']!r} needs a 'content'.")
    message["content"] = content if isinstance(content, str) else [_part(x, reader) for x in content or ()] or ""
    if calls := given.get("tool_calls"):
        if message["role"] != "assistant" or not isinstance(calls, list | tuple):
            raise QCompileError("'tool_calls' must be a list, in a message of the assistant.")
        for call in calls:
            _function(call)
        message["tool_calls"] = [x | {"function": _with_arguments(x["function"])} for x in calls]
    return message


def _with_arguments(function: Message) -> Message:
    return function | {"arguments": function.get("arguments") or {}}


def _part(part: Any, reader: PictureReader | None) -> Message:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return text_part(part["text"])
    is_loaded = kind == "image" and is_picture(part.get("image"))  # by Python code: no request's JSON can hold one
    if kind != "image_url" and not is_loaded:
        found = "it has no string in 'text'" if kind == "text" else f"its type is {kind!a:.40}"
        raise QCompileError(f"a part must be a 'text' or an 'image_url', but {found}.")
    if reader is None:
        raise QCompileError("this model takes no pictures. Leave the picture out, or use a vision-language model.")
    if is_loaded:
        return {"type": "image", "image": part["image"]}
    source = part.get("image_url")
    return {"type": "image", "image": reader.open(source.get("url") if isinstance(source, Mapping) else source)}


def _function(item: Any) -> Mapping[str, Any]:
    """The function of a tool or of a call."""
    function = item.get("function") if isinstance(item, dict) else None
    if not isinstance(function, dict) or item.get("type", "function") != "function":
        raise QCompileError(f"a tool or a call must be {{'type': 'function', 'function': {{...}}}}, not {item!a:.60}.")
    if not (isinstance(name := function.get("name"), str) and _TOOL_NAME.fullmatch(name)):
        raise QCompileError(f"a function's name has 1 to 128 letters, digits, '_', '.' or '-', unlike {name!a:.60}.")
    return function


def schemas_of(tools: Sequence[Any]) -> Schemas:
    """Check `tools`, and give the schema of each one's parameters."""
    schemas = {}
    for index, tool in enumerate(tools):
        with located_at(f"tools[{index}]"):
            function = _function(tool)
            if not isinstance(schema := function.get("parameters") or {"additionalProperties": False}, dict):
                raise QCompileError("'parameters' must be a JSON schema.")
            if function["name"] in schemas:
                raise QCompileError(f"another tool is also named {function['name']!a}.")
            schemas[function["name"]] = schema
    return schemas


def with_tools_as_text(messages: list[Message], tools: Sequence[Message], markup: Markup) -> list[Message]:
    """Write into the messages whatever the template would drop: the tools, or their calls and results."""
    if not markup.writes_calls:
        messages = _with_calls_as_text(messages)
    if not tools or markup.lists_tools:
        return messages
    form = BARE_JSON if markup.calls.pairs else markup.calls
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = form.write([ToolCall("NAME", '{"PARAMETER": "VALUE"}')])
    text = f"You can call these functions:\n{listing}\n\nTo call one, answer in this form:\n{example}"
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": _joined(first["content"], "\n\n", text)}, *rest]
    if markup.takes_system:
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": _joined(text, "\n\n", first["content"])}, *rest]


def _with_calls_as_text(messages: list[Message]) -> list[Message]:
    written: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            content = _joined("<tool_response>\n", message["content"], "\n</tool_response>")
            if index and messages[index - 1]["role"] == "tool":  # many templates insist that the roles alternate
                content = _joined(written.pop()["content"], "\n", content)
            message = {"role": "user", "content": content}
        elif calls := message.get("tool_calls"):
            text = TAGGED_JSON.write([tool_call(x["function"]["name"], x["function"]["arguments"]) for x in calls])
            content = _joined(message["content"], "\n", text) if message["content"] else text
            message = {key: x for key, x in message.items() if key != "tool_calls"} | {"content": content}
        written.append(message)
    return written


def _joined(*contents: str | list[Message]) -> str | list[Message]:
    parts: list[Message] = []
    for part in (x for content in contents for x in ([text_part(content)] if isinstance(content, str) else content)):
        if parts and parts[-1]["type"] == part["type"] == "text":
            part = text_part(parts.pop()["text"] + part["text"])
        parts.append(part)
    return parts[0]["text"] if len(parts) == 1 and parts[0]["type"] == "text" else parts
