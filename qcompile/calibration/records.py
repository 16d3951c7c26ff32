"""The layouts of data sets: which fields of a record hold its text or its chat."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from qcompile.calibration.chats import Chat, decoded, from_json
from qcompile.calibration.pictures import PICTURE_FIELDS
from qcompile.errors import QCompileError

Record = Mapping[str, Any]

TARGET_FIELDS = ("label", "labels")
_CHATS = ("messages", "conversations", "conversation")
_ANSWERS = ("output", "response")
_NUMBER = re.compile(r"[\d\s.,:/%+-]+(e[+-]?\d+)?|true|false", re.IGNORECASE)  # or a date, in a table's cell
_CHAT_IN_JSON = re.compile(r'\[\s*{\s*"(role|from|content)"')
_NAME = re.compile(r"[\w.-]+")
_KNOWN = {"text", "instruction", "input", "context", "prompt", "completion", "system", "input_ids", "tools"}
_KNOWN |= {*_CHATS, *_ANSWERS, *TARGET_FIELDS, *PICTURE_FIELDS}


def normalized(record: Record) -> dict[str, Any]:
    """Undo the habits of tables and pandas: 'Text' for 'text', JSON for a chat, arrays for lists, NaN for nothing."""
    fields = {}
    for name, value in record.items():
        known = str(name).strip().lower()
        if getattr(getattr(value, "dtype", None), "kind", "") in ("O", "U"):
            value = value.tolist()
        elif known != "text" and isinstance(value, str) and _CHAT_IN_JSON.match(value):
            value = from_json(value)
        is_missing = isinstance(value, float) and value != value
        fields[known if known in _KNOWN and known not in record else name] = None if is_missing else value
    return fields


def without_nulls(record: Any, depth: int = 0) -> Any:
    """Drop the null keys that Arrow adds to nested dicts, which a chat template would print."""
    if isinstance(record, dict):
        kept = (key for key, x in record.items() if x is not None or not depth or (key == "content" and depth == 1))
        return {key: without_nulls(record[key], depth + 1) for key in kept}
    if isinstance(record, list) and record and isinstance(record[0], dict):
        return [without_nulls(x, depth) for x in record]
    return record


def unbatched(record: Record) -> Iterator[Record]:
    """Split a loader's batch, or a dict of columns, into rows. Any other record is yielded as it is."""
    leading = next((record[x] for x in ("text", "instruction", "prompt") if record.get(x) is not None), None)
    chats = next((record[x] for x in _CHATS if record.get(x) is not None), None)
    if _is_list_of(chats, list):
        leading = chats
    elif chats or not _is_list_of(leading, str | None):
        yield record
        return
    columns = {name: x for name, x in record.items() if isinstance(x, list | tuple) and len(x) == len(leading or ())}
    for row in zip(*columns.values(), strict=True):
        yield {**record, **dict(zip(columns, row, strict=True))}


def _is_list_of(value: object, kind: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], kind)


def content_of(record: Record, has_template: Callable[[], bool]) -> str | Chat | None:
    """A record's text or chat, or `None` for an unknown layout. An instruction is a chat if there is a template."""
    if any(hasattr(record.get(name), "shape") for name in ("text", "prompt", "instruction")):
        return None  # the arguments of a call
    for name in _CHATS:
        is_text = name != "messages" and isinstance(record.get(name), str) and not record[name].startswith("[")
        if not is_text and (messages := decoded(record, name, list)):
            return Chat.of(messages, record)
    if _string(record, "text"):
        return record["text"]
    if _is_list_of(record.get("prompt"), Mapping):
        replies = record.get("completion") or []
        replies = [{"role": "assistant", "content": replies}] if isinstance(replies, str) else replies
        return Chat.of([*record["prompt"], *replies], record)
    if record.keys() >= {"prompt", "completion"}:
        return _string(record, "prompt") + _string(record, "completion")
    if "instruction" in record or record.keys() >= {"prompt", "response"}:
        asked = ("instruction", "input", "context") if "instruction" in record else ("prompt",)
        answer = next(filter(None, (_string(record, name) for name in (*_ANSWERS, "completion"))), "")
        return _question_and_answer(record, _joined([_string(record, name) for name in asked]), answer, has_template)
    return "" if "text" in record or "messages" in record or not record else None


def _question_and_answer(record: Record, question: str, answer: str, has_template: Callable[[], bool]) -> str | Chat:
    history = decoded(record, "history", list)
    if not all(_is_list_of(pair, str) and len(pair) == 2 for pair in history):
        raise QCompileError(f"'history' must be a list of [question, answer] pairs, not {history!r:.60}.")
    turns = [x for pair in (*history, (question, answer)) for x in zip(("user", "assistant"), pair, strict=True)]
    if question and has_template():
        return Chat.of([{"role": role, "content": text} for role, text in turns if text], record)
    return _joined([_string(record, "system"), *(text for _, text in turns)])


def _string(record: Record, name: str) -> str:
    if not isinstance(value := record.get(name), str | None):
        raise QCompileError(f"{name!r} must be a string, not {value!r:.60}.")
    return value or ""


def _joined(texts: Sequence[str]) -> str:
    return "\n\n".join(filter(str.strip, texts))


def only_text_column(record: Record) -> str:
    """The one column that can hold the text of a record with no known layout."""
    others = (*TARGET_FIELDS, *PICTURE_FIELDS)
    found = [name for name, x in record.items() if name not in others and _may_be_text(x)]
    if len(found) == 1 and _NAME.fullmatch(str(found[0])):
        return found[0]
    example = max(found, key=lambda name: len(record[name]), default="NAME")
    problem = f"the text may be in any of {found}" if found else "no column holds text"
    if len(found) == 1:
        problem = f"{example!r:.80} may be a title or a text, and a table's first row must name its columns"
    raise QCompileError(
        f"{problem}. The columns are {list(record)}. Choose with calibration_column={example!r}, or the command's "
        f"--calibration-column {example!r}" + ("." if found else ", or pick one split of a data set.")
    )


def _may_be_text(value: object) -> bool:
    return (isinstance(value, str) and not _NUMBER.fullmatch(value)) or _is_list_of(value, str | Mapping)


def select_columns(record: Record, columns: Sequence[str]) -> Record:
    """Build a record of a known layout from the columns that the caller named. Several are joined as paragraphs."""
    names = [x if x in record else next((y for y in record if str(y).strip().lower() == x.lower()), x) for x in columns]
    if missing := [name for name in names if name not in record]:
        raise QCompileError(f"there is no column {missing[0]!r}. The columns are {list(record)}.")
    kept = {name: record[name] for name in names if name in PICTURE_FIELDS}
    values = [record[name] for name in names if name not in kept]
    if len(values) != 1:
        return kept | {"text": _joined([_string(record, name) for name in names if name not in kept])}
    if _is_list_of(values[0], Mapping) or (names[0] in _CHATS and str(values[0]).startswith("[")):
        beside = ("system", "system_prompt", "tools", "functions", "documents", "chat_template_kwargs")
        return kept | {name: record.get(name) for name in beside} | {"messages": values[0]}
    return kept | {"input_ids" if _is_list_of(values[0], int) else "text": values[0]}
