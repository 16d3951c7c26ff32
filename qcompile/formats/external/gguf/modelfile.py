"""Write the Modelfile that gives Ollama a model's chat template.

Ollama's templates are Go's. It swaps a file's Jinja template for one of its own if the two are spelt much alike, and
otherwise sends the bare prompt. So the model's template is rendered here, and the texts between its messages are kept.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from qcompile.errors import QCompileError, first_line
from qcompile.formats.pretrained.tokenizer_files import added_around

MODELFILE = "Modelfile"

_MARK = "QcompileMessage"
_TURNS = ("user", "assistant") * 2 + ("user",)
_TEMPLATE = (
    "{{ if .System }}{{ %(before_system)s }}{{ .System }}{{ %(after_system)s }}{{ else }}{{ %(start)s }}{{ end }}"
    "{{ $between := `` }}{{ $end := %(prompt)s }}{{ range .Messages }}"
    "{{ if eq .Role `assistant` }}{{ %(before_answer)s }}{{ .Content }}{{ $between = %(after_answer)s }}{{ $end = `` }}"
    '{{ else if ne .Role `system` }}{{ $between }}{{ .Content }}{{ $between = "\\n\\n" }}{{ $end = %(prompt)s }}'
    "{{ end }}{{ end }}{{ $end }}"
)
_SAMPLING = {"temperature": float, "top_k": int, "top_p": float, "min_p": float}


@dataclass(frozen=True)
class Frame:
    """The texts that a chat template puts around messages."""

    start: str  # before the first question, where there is no system message
    before_system: str
    after_system: str  # up to the first question
    before_answer: str  # of an earlier turn
    after_answer: str  # up to the next question
    prompt: str  # after the last question


def frame_of(tokenizer: Any) -> Frame:
    """Find the frame, or raise why the template has none."""
    (start, prompt), (*turns, last) = _between(tokenizer, _TURNS[:1]), _between(tokenizer, _TURNS)
    if [*turns, last] != [start, *turns[1:3] * 2, prompt]:
        raise QCompileError("it frames some turns otherwise than others")
    frame = Frame(start, start, "\n\n", turns[1], turns[2], prompt)
    # Where a system message has no fixed place of its own, it opens the first question.
    with suppress(QCompileError):
        before, after, *rest = _between(tokenizer, ("system", *_TURNS))
        if rest == [*turns[1:], last]:
            frame = replace(frame, before_system=before, after_system=after)
    first = added_around(tokenizer)[0]
    bos = tokenizer.decode(first) if len(first) == 1 else ""  # which Ollama adds itself
    return replace(frame, start=start.removeprefix(bos), before_system=frame.before_system.removeprefix(bos))


def _between(tokenizer: Any, roles: tuple[str, ...]) -> list[str]:
    messages = [{"role": role, "content": f"{_MARK}{index}"} for index, role in enumerate(roles)]
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except Exception as error:  # a template can raise any kind
        raise QCompileError(f"it fails on a plain chat ({first_line(error):.200})") from error
    parts = re.split(rf"{_MARK}(\d)", text)
    if parts[1::2] != [str(index) for index in range(len(roles))]:
        raise QCompileError("it does not give each message once and in order")
    return parts[::2]


def modelfile(weights: str, frame: Frame | None, generation: Mapping[str, Any]) -> bytes:
    """The Modelfile beside the GGUF file named `weights`. `generation` is the model's generation config."""
    lines = [f"FROM ./{weights}"]
    if frame:
        lines.append('TEMPLATE """' + _TEMPLATE % {name: _quoted(x) for name, x in asdict(frame).items()} + '"""')
    kinds = (_SAMPLING if generation.get("do_sample") else {}) | {"repetition_penalty": float}
    for name in (name for name in kinds if type(generation.get(name)) in (int, float)):
        lines.append(f"PARAMETER {name.replace('repetition', 'repeat')} {kinds[name](generation[name])}")
    return "".join(f"{line}\n" for line in lines).encode()


def _quoted(text: str) -> str:
    """A string of Go's, on one line and with no quotation mark within it, so that no text can end the template."""
    escaped = re.sub(r'[^ -~]|["\\]', lambda x: r"\n" if x[0] == "\n" else rf"\U{ord(x[0]):08x}", text)
    return f'"{escaped}"'
