"""Learn how a model marks its reasoning, its tool calls and the end of its turn, by probing its chat template."""

import json
import re
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Self

from qcompile.calibration.chats import Chat, Message
from qcompile.errors import QCompileError
from qcompile.serve.calls import CALL_ID, TAGGED_JSON, UNIT, CallForm, Pairs
from qcompile.serve.escaping import any_of

_SYSTEM, _QUESTION, _ANSWER, _THOUGHT, _NAME = "ProbeSystem", "ProbeQuestion", "ProbeAnswer", "ProbeThought", "probe_f"
_ARGUMENTS = {"probe_a": "ProbeFirst", "probe_b": "ProbeSecond"}
_PARAMETERS = {name: {"type": "string", "description": "A text."} for name in _ARGUMENTS}
_SCHEMA = {"type": "object", "properties": _PARAMETERS, "required": list(_ARGUMENTS)}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "A tool.", "parameters": _SCHEMA}}]
_CALL = {"id": CALL_ID, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
_USER = {"role": "user", "content": _QUESTION}
_ASSISTANT = {"role": "assistant", "content": _ANSWER}


@dataclass(frozen=True)
class Markup:
    """The defaults are the most common forms, for a template that shows none."""

    reasoning: tuple[str, str] = ("<think>", "</think>")
    calls: CallForm = TAGGED_JSON
    end_ids: frozenset[int] = frozenset()  # the tokens that end the model's turn
    takes_system: bool = True
    lists_tools: bool = False
    writes_calls: bool = False

    @classmethod
    def of(cls, owner: Any, tokenizer: Any) -> Self:
        """`owner` is the tokenizer or the processor that has the template."""

        def render(*messages: Message, for_reply: bool = False, **settings: Any) -> str:
            try:
                return Chat(list(messages), settings).text(owner, for_reply=for_reply)
            except QCompileError:  # a template may refuse what it does not support
                return ""

        def turn(message: Message, **settings: Any) -> str:
            return render(_USER, message, **settings).partition(_QUESTION)[2]

        added = {x.content: index for index, x in tokenizer.added_tokens_decoder.items() if x.content.strip()}
        head, _, tail = turn(_ASSISTANT).partition(_ANSWER)
        tokens = any_of(added)
        ends = re.findall(rf"^\s*({tokens})", tail)
        calls = []
        for count in (1, 2):
            text = _after_common(turn(_ASSISTANT | {"content": "", "tool_calls": [_CALL] * count}, tools=_TOOLS), head)
            if ends and ends[0] in text.rpartition(_NAME)[2]:
                text = text.rpartition(ends[0])[0]
            elif ends and (last := re.search(rf"({tokens})\s*$", text)):  # a turn that calls may end in its own way
                text = text[: last.start()]
                ends.append(last[1])
            calls.append(text)
        opening = render(_USER, for_reply=True).partition(_QUESTION)[2]
        thought = turn(_ASSISTANT | {"reasoning_content": _THOUGHT, "thinking": _THOUGHT})
        return cls(
            reasoning=_reasoning_tags(thought, opening) or cls.reasoning,
            calls=_call_form(*calls) or cls.calls,
            end_ids=frozenset(added[text] for text in ends),
            takes_system=_SYSTEM in render({"role": "system", "content": _SYSTEM}, _USER),
            lists_tools=_NAME in render(_USER, for_reply=True, tools=_TOOLS),
            writes_calls=_NAME in calls[0],
        )


def _after_common(text: str, other: str) -> str:
    """`text` without the start that it shares with `other`. No tag is cut in two."""
    same = takewhile(lambda pair: pair[0] == pair[1], zip(UNIT.findall(text), UNIT.findall(other), strict=False))
    return text[sum(len(unit) for unit, _ in same) :]


def _reasoning_tags(turn: str, opening: str) -> tuple[str, str] | None:
    if not (found := re.match(f"(.*){_THOUGHT}(.*){_ANSWER}", turn, re.DOTALL)):
        return None
    # The prompt for a reply may open the reasoning itself. Then the opener is the last tag before the thought.
    opener = _after_common(found[1], opening).strip() or re.sub(r"(?s)^.*(?=[<\[])", "", found[1]).strip()
    return (opener, found[2].strip()) if opener and found[2].strip() else None


def _call_form(one: str, two: str) -> CallForm | None:
    """The form that fits a turn with one call, and a turn with two."""
    (key, value), (next_key, next_value) = _ARGUMENTS.items()
    as_json = r"\s*".join(map(re.escape, UNIT.findall(json.dumps(_ARGUMENTS, separators=(",", ":")))))
    as_pairs = f"{key}(?P<value>.+?){value}(?P<key>.+?){next_key}(?P=value){next_value}"
    for arguments, last in ((as_json, rf'{next_value}"\s*\}}'), (as_pairs, next_value)):
        found = re.fullmatch(f"(?P<start>.*?){_NAME}(?P<middle>.*?){arguments}(?P<end>.*)", one.strip(), re.DOTALL)
        if found and found["start"]:
            again = re.search(f"{last}(.*?){_NAME}", two, re.DOTALL)
            pairs = Pairs(found["value"], found["key"]) if arguments is as_pairs else None
            return CallForm(found["start"], found["middle"], found["end"], again and again[1], pairs)
    return None
