"""Hold a reply to a JSON schema or to a tool call, by masking the logits with llguidance."""

import json
import re
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from qcompile.errors import QCompileError, suggest
from qcompile.runtime.processors import Mask
from qcompile.serve.calls import BARE_JSON, CALL_ID, CallForm, Schemas
from qcompile.serve.escaping import any_of
from qcompile.serve.pieces import token_bytes
from qcompile.serve.prompts import ChatPrompt

# One space at most after a comma or a colon, and none elsewhere: a small model may fill free space without end.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_MAX_CALLS = 8  # in one reply that must call
# Of a request's schemas together. llguidance's time grows with the square of an object's or a pattern's length.
_MAX_VALUES, _MAX_CHARACTERS, _MAX_PATTERN = 10_000, 250_000, 2_000
# llguidance recurses along a chain of `$ref`s, at about 5 KB a level, and an overflow would end the process.
STACK_BYTES = 128 * 2**20


@dataclass(frozen=True, eq=False)
class Grammar:
    calls: CallForm | None  # the form of the calls that it allows
    _matcher: Any
    _stop_ids: list[int]

    def processor(self) -> Mask:
        """A logits processor for one reply. It must be called once for each new token."""
        matcher, is_first = self._matcher.deep_copy(), True

        def allowed(last: int) -> bytes:
            nonlocal is_first
            if not is_first:
                matcher.consume_token(last)
            is_first, bits = False, bytearray(matcher.compute_bitmask())
            if matcher.is_error():
                raise QCompileError(f"The reply cannot be held to its schema: {_cause(matcher)}")
            for token in () if matcher.is_accepting() else self._stop_ids:  # one may also spell text
                bits[token // 8] &= ~(1 << token % 8)
            return bytes(bits)

        return Mask(allowed)


class Grammars:
    """Compiles the grammars of one model, on any thread with a stack of `STACK_BYTES`.

    `vocabulary` is the width of the model's logits.
    """

    def __init__(self, tokenizer: Any, vocabulary: int, stop_ids: Sequence[int]) -> None:
        self._tokenizer, self._vocabulary, self._stop_ids = tokenizer, vocabulary, list(stop_ids)
        self._lock = threading.Lock()

    def compile(
        self,
        prompt: ChatPrompt | None,
        response_format: Mapping[str, Any] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
    ) -> Grammar | None:
        """The grammar that OpenAI's fields ask for, or `None` for free text. `prompt` is `None` unless it is a chat."""
        prompt = prompt or ChatPrompt([])
        schema, (tools, must_call) = _schema(response_format), _choice(tool_choice, prompt.tools)
        if schema is None and not must_call:
            return None
        _check_size([schema, *tools.values()])
        with self._lock:
            vocabulary = self._tokens
        rules, form = {}, None
        if schema is not None and not must_call:
            rules["answer"] = self._json(schema, "The schema of response_format")
        if tools:
            form = prompt.markup.calls
            if form.pairs or CALL_ID in form.text:
                form = BARE_JSON
            is_one = not parallel_tool_calls or isinstance(tool_choice, Mapping) or form.again is None
            rules |= self._call_rules(form, tools, is_one)
        start = "(" + " | ".join(name for name in ("answer", "calls") if name in rules) + ")"
        if prompt.opens_reasoning:
            closer = self._literal(prompt.markup.reasoning[1])
            if closer.startswith("<"):
                start = rf"/(?s:.*)/ {closer} /\s{{0,2}}/ {start}"
            else:
                rules["thought[lazy]"] = f"/(?s:.*)/ {json.dumps(prompt.markup.reasoning[1], ensure_ascii=False)}"
                start = rf"thought /\s{{0,2}}/ {start}"
        lark = "\n".join(f"{name}: {rule}" for name, rule in {"start": start, **rules}.items())
        matcher = _matcher(vocabulary, lark)
        matcher.compute_bitmask()
        if matcher.is_error():
            for name, parameters in tools.items():
                self._check(self._json(_of_arguments(parameters), name), f"The schema of the tool {name!a}")
            raise _unsupported("The schema of response_format" if "answer" in rules else "The tools' schema", matcher)
        return Grammar(form, matcher, self._stop_ids)

    def _call_rules(self, form: CallForm, tools: Schemas, is_one: bool) -> dict[str, str]:
        more = "" if is_one else f"({self._literal(form.again or '')} call){{0,{_MAX_CALLS - 1}}}"
        rules = {
            f"arguments{index}": self._json(_of_arguments(schema), f"The schema of the tool {name!a}")
            for index, (name, schema) in enumerate(tools.items())
        }
        heads = [self._literal(name + form.middle) for name in tools]
        return rules | {
            "call": " | ".join(f"{head} {rule}" for head, rule in zip(heads, rules, strict=True)),
            "calls": f"{self._literal(form.start)} call {more} {self._literal(form.end)}",
        }

    def _check(self, rule: str, what: str) -> None:
        if (matcher := _matcher(self._tokens, f"start: {rule}")).is_error():
            raise _unsupported(what, matcher)

    @staticmethod
    def _json(schema: Mapping[str, Any], what: str) -> str:
        try:
            return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT}, allow_nan=False)
        except (ValueError, RecursionError) as error:
            raise QCompileError(f"{what} is not JSON, or is nested too deeply.") from error

    def _literal(self, text: str) -> str:
        """`text` in a grammar. No string matches a special token, which is named by its id."""
        pieces = re.split(f"({any_of(x for x in self._special if x in text)})", text)
        return " ".join(
            f"<[{self._special[x]}]>" if x in self._special else json.dumps(x, ensure_ascii=False) for x in pieces if x
        )

    @cached_property
    def _special(self) -> dict[str, int]:
        added = self._tokenizer.added_tokens_decoder
        return {x.content: index for index, x in added.items() if self._tokens.is_special_token(index)}

    @cached_property
    def _tokens(self) -> Any:
        """llguidance's index of the vocabulary, which is slow to build."""
        try:
            from llguidance import LLTokenizer, TokenizerWrapper
        except ImportError as error:
            raise QCompileError("A schema needs llguidance: pip install 'qcompile[serve]'.") from error
        if not self._stop_ids:
            raise QCompileError("A schema needs a model with a stop token, and this one has none.")
        size = max(self._vocabulary, len(self._tokenizer))
        if core := getattr(self._tokenizer, "backend_tokenizer", None):
            with suppress(ValueError):  # llguidance reads only byte-level and byte-fallback vocabularies itself
                return LLTokenizer(core.to_str(), n_vocab=size, eos_token=self._stop_ids)
        listed = _ListedTokens(self._tokenizer, size, self._stop_ids)
        return LLTokenizer(TokenizerWrapper(listed), eos_token=self._stop_ids)


class _ListedTokens:
    """Any tokenizer, as llguidance's `TokenizerWrapper` takes it."""

    def __init__(self, tokenizer: Any, size: int, stop_ids: list[int]) -> None:
        self.eos_token_id, self.bos_token_id = stop_ids[0], None
        self.tokens = [token_bytes(tokenizer, token) for token in range(size)]
        special = {token for token, x in tokenizer.added_tokens_decoder.items() if x.special}
        self.special_token_ids = sorted(special := special.union(stop_ids))
        self._ids = {piece: token for token, piece in enumerate(self.tokens) if token not in special}
        self._longest = max(map(len, self._ids))

    def __call__(self, text: bytes) -> list[int]:
        """The longest tokens that spell `text`, as far as any do. The tokenizer itself might add a space."""
        ids = []
        while size := next((n for n in range(min(len(text), self._longest), 0, -1) if text[:n] in self._ids), 0):
            ids.append(self._ids[text[:size]])
            text = text[size:]
        return ids


def _check_size(schemas: list[Any]) -> None:
    values, characters = list(schemas), 0
    for value in values:  # which grows
        if isinstance(value, str):
            characters += len(value)
        elif isinstance(value, list):
            values += value
        elif isinstance(value, Mapping):
            values += value.values()
            characters += sum(map(len, value))
            if any(isinstance(x, str) and len(x) > _MAX_PATTERN for x in (value.get("pattern"), *value)):
                raise QCompileError(f"A schema's key or pattern may have at most {_MAX_PATTERN:,} characters.")
        if len(values) > _MAX_VALUES or characters > _MAX_CHARACTERS:
            raise QCompileError(
                f"A request's schemas may have at most {_MAX_VALUES:,} values and {_MAX_CHARACTERS:,} characters in "
                "all. Make them smaller."
            )


def _matcher(vocabulary: Any, lark: str) -> Any:
    from llguidance import LLMatcher, LLParserLimits

    return LLMatcher(vocabulary, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))


def _cause(matcher: Any) -> str:
    lines = [line for line in matcher.get_error().splitlines() if not re.match(r"\s*\d* \|", line)]
    text = re.sub(r"^at \d+\(\d+\): |<non-verbose/>", "", " ".join(lines)).replace("NoExtensionBias", "nothing fits it")
    return " ".join(word for word in text.split() if word.strip("^"))[:300]


def _unsupported(what: str, matcher: Any) -> QCompileError:
    return QCompileError(f"{what} is not valid, or not supported: {_cause(matcher)}")


def _of_arguments(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """A plain list of parameters allows no others, since the function would not take them."""
    listed, required = parameters.get("properties"), parameters.get("required", [])
    is_plain = parameters.keys() <= {"type", "title", "description", "properties", "required", "$defs", "$schema"}
    is_closed = (
        is_plain and isinstance(listed, dict) and isinstance(required, list) and set(map(str, required)) <= set(listed)
    )
    return {"type": "object", **parameters} | ({"additionalProperties": False} if is_closed else {})


def _schema(response_format: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": Mapping() as schema}}:
            return schema
        case {"type": "json_schema"}:
            raise QCompileError("response_format needs a JSON schema, as an object in json_schema.schema.")
    raise QCompileError("The type of response_format must be 'text', 'json_object' or 'json_schema'.")


def _choice(tool_choice: str | Mapping[str, Any] | None, tools: Schemas) -> tuple[Schemas, bool]:
    """The tools that the reply may call, and whether it must."""
    match tool_choice:
        case None | "auto":
            return tools, False
        case "none":
            return {}, False
        case "required" | {"type": "function"} if not tools:
            raise QCompileError("tool_choice asks for a call, but there are no tools.")
        case "required":
            return tools, True
        case {"type": "function", "function": {"name": str(name)}}:
            if name not in tools:
                raise QCompileError(f"tool_choice names {name!a:.60}, which is no tool. {suggest(name[:128], tools)}")
            return {name: tools[name]}, True
    raise QCompileError("tool_choice must be 'none', 'auto', 'required', or a function by its name.")
