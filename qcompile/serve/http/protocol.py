"""The bodies of requests: their fields, and the limits on them. A null is the same as a field left out."""

import re
from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
from msgspec import Meta, Struct

from qcompile.serve.http.failures import ApiError
from qcompile.serve.request import TooLongError

MAX_CHOICES = 128  # `n` times the number of prompts
MAX_INPUTS = 2048  # to embed
MAX_VALUES = 2**19  # in a body. Parsing them holds the interpreter's lock, and so halts every answer
CHARACTERS_PER_TOKEN = 16  # about four times what text has

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Positive = Annotated[int, Meta(ge=1, lt=2**31)]
Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Stop = Annotated[str, Meta(max_length=256)]
Texts = str | list[int | str | list[Count]]


class Body(Struct, kw_only=True, forbid_unknown_fields=True):
    model: str | None = None

    ignored: ClassVar[frozenset[str]] = frozenset(  # these say nothing about the answer
        ("user", "metadata", "service_tier", "safety_identifier")  # noqa: RUF005
        + ("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options")
    )
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {}  # unsupported fields, with the values that ask for nothing

    @classmethod
    def parse(cls, content: bytes) -> Self:
        if sum(map(content.count, b",[{")) > MAX_VALUES:
            message = f"The body has over {MAX_VALUES:,} commas and opening brackets. Send fewer values at once."
            raise ApiError(message, status=413, code="body_too_large")
        try:
            given = msgspec.json.decode(content, type=dict[str, Any])
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise ApiError(f"The body is not a valid JSON object: {error}.") from error
        fields = {name: value for name, value in given.items() if value is not None and name not in cls.ignored}
        for name in [name for name in fields if name not in cls.__struct_fields__]:
            if fields.pop(name) not in cls.neutral.get(name, ()):
                message = f"The field {name!r:.80} is not supported. Leave it out."
                raise ApiError(message, name[:80], code="unsupported_parameter")
        try:
            return msgspec.convert(fields, cls, str_keys=True)
        except msgspec.ValidationError as error:
            place = re.search(r"`\$\.([^`]+)`$", str(error)) or re.search(r"field `(\w+)`$", str(error))
            raise ApiError(f"The body is not valid: {error}.", place and place[1]) from error


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None
    continuous_usage_stats: Literal[False] | None = None


class JsonSchema(Struct, forbid_unknown_fields=True):
    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # the answer fits either way


class ResponseFormat(Struct, forbid_unknown_fields=True, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def __post_init__(self) -> None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("The field `json_schema` and the type 'json_schema' need each other")


class Generation(Body, kw_only=True):
    """The fields that chats and completions share."""

    max_tokens: Count | None = None
    min_tokens: Count = 0
    ignore_eos: bool = False
    stop: Stop | Annotated[list[Stop], Meta(max_length=16)] = []
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[Count, Annotated[float, Meta(ge=-100, le=100)]] = {}
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None

    @property
    def stops(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))


class CompletionBody(Generation, kw_only=True):
    prompt: Texts
    echo: bool = False
    logprobs: Alternatives | None = None

    neutral: ClassVar = {"best_of": (1,), "suffix": ("",)}


class FunctionCall(Struct):  # the client adds fields of its own, such as `parsed_arguments`
    name: str
    arguments: str


class ToolCall(Struct, omit_defaults=True):
    function: FunctionCall
    type: Literal["function"] | None = None
    id: str | None = None


class Message(Struct, forbid_unknown_fields=True, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    # The rest are what a client leaves on an answer that it sends back.
    refusal: str | None = None
    annotations: Any = None
    parsed: Any = None
    provider_specific_fields: Any = None
    audio: None = None
    function_call: None = None

    def plain(self) -> dict[str, Any]:
        """The message as the chat template is to see it."""
        kept = (self.name, self.reasoning_content, self.tool_calls or None, self.tool_call_id)
        content = self.refusal if self.content is None else self.content
        return {"content": content} | msgspec.to_builtins(Message(self.role, None, *kept))


class ChatBody(Generation, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=10_000)]
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Annotated[list[dict[str, Any]], Meta(max_length=128)] = []  # a template prints them with keys in this order
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    neutral: ClassVar = {
        "store": (False,),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "functions": ([],),
        "function_call": ("none",),
    }


class EmbeddingBody(Body, kw_only=True):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None


def prompts_of(given: Texts, field: str, most: int) -> list[Any]:
    """One text, one list of token ids, or several of either, as a list of prompts."""
    is_one = isinstance(given, str) or all(isinstance(item, int) for item in given)
    prompts: list[Any] = [given] if is_one else list(given)
    if len(prompts) > most:
        raise ApiError(f"{field} has {len(prompts)} entries, and the limit is {most}. Send fewer at once.", field)
    if any(isinstance(prompt, int) for prompt in prompts):
        raise ApiError(f"{field} mixes token ids with texts or lists. Put each prompt's ids in a list.", field)
    return prompts


def check_characters(count: int, context: int) -> None:
    """Refuse a text that is far too long, without the seconds that tokenizing it would take."""
    if count > context * CHARACTERS_PER_TOKEN:
        raise TooLongError(
            f"The text has {count} characters, and the context of {context} tokens allows "
            f"{context * CHARACTERS_PER_TOKEN} at most. Shorten it."
        )


def check_length(tokens: int, context: int) -> None:
    if tokens > context:
        raise TooLongError(f"The text has {tokens} tokens, and the context holds {context}. Shorten it.")


def check_ids(ids: Collection[int], vocabulary: int, field: str) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < vocabulary:
        raise ApiError(f"{field} has a token id outside the model's vocabulary, 0 to {vocabulary - 1}.", field)
