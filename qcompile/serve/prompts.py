"""Turn a chat or a text into the tokens that the model continues."""

import copy
import inspect
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from qcompile.calibration.chats import Chat, Message, whole_characters
from qcompile.errors import QCompileError, first_line
from qcompile.formats.quick_tokenizer import QuickTokenizer
from qcompile.serve.calls import Schemas
from qcompile.serve.escaping import Escaper, encode, for_core
from qcompile.serve.markup import Markup
from qcompile.serve.messages import checked_messages, schemas_of, with_tools_as_text
from qcompile.system.transformers_private import with_backend

# What a template is given besides the parameters of `apply_chat_template` and the special tokens.
_GIVEN = ("self", "messages", "conversations", "raise_exception", "strftime_now", "namespace", "range", "dict")


@dataclass(frozen=True, eq=False)
class ChatPrompt:
    ids: list[int]
    media: Mapping[str, Any] = field(default_factory=dict)  # the processor's other results, if there are pictures
    text: str = ""
    markup: Markup = field(default_factory=Markup)
    tools: Schemas = field(default_factory=dict)

    @property
    def opens_reasoning(self) -> bool:
        return self.text.rstrip().endswith(self.markup.reasoning[0])


class Prompter:
    """Makes the prompts of one model, on any thread. Nothing else may tokenize with its tokenizer meanwhile."""

    def __init__(self, tokenizer: Any, processor: Any = None) -> None:
        self.tokenizer = tokenizer
        self._processor: Any = processor if hasattr(processor, "tokenizer") else None
        self._owner = processor if getattr(self._processor, "chat_template", None) else tokenizer
        # A processor's call may change its tokenizer's settings. Text has copies of its own, since pictures are slow.
        self._locks = {has_pictures: threading.Lock() for has_pictures in (False, True)}
        self._copies: dict[tuple[bool, bool], Any] = {}
        if not isinstance(tokenizer, QuickTokenizer):
            tokenizer("", add_special_tokens=False)  # turns off any truncation or padding that was left on

    @property
    def has_template(self) -> bool:
        return bool(getattr(self._owner, "chat_template", None))

    @property
    def takes_pictures(self) -> bool:
        return hasattr(self._processor, "image_processor")

    @cached_property
    def markup(self) -> Markup:
        return Markup.of(self._owner, self.tokenizer)

    def stop_ids(self, configured: int | Sequence[int] | None) -> list[int]:
        """The tokens that end a chat's reply: a generation config's `eos_token_id`, and the template's end of turn."""
        ids = [configured] if isinstance(configured, int) else list(configured or [self.tokenizer.eos_token_id])
        return list(dict.fromkeys(x for x in (*ids, *sorted(self.markup.end_ids)) if x is not None))

    def text(self, text: str) -> list[int]:
        """A text to continue as it is. It may spell special tokens, and gets those that the tokenizer adds."""
        return encode(self.tokenizer, whole_characters(text), special_tokens=True)

    def chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message] | None = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> ChatPrompt:
        """Render messages and tools in OpenAI's shape. `arguments` are the template's own, such as `enable_thinking`.

        Text that spells a special token stays text. So does text that spells one of the template's other tags, such as
        `<think>`, except in messages of the system and the assistant, where the model knows them as tokens.
        """
        if not self.has_template:
            raise QCompileError("This model has no chat template, so it can only continue a plain text.")
        try:
            schemas = schemas_of(tools or ())
            chat = self._chat(messages, list(tools or ()), arguments or {})
            marked = Chat(list(map(self._marked, chat.messages)), self._escaper.marked(chat.settings))
            text = whole_characters(chat.text(self._owner, for_reply=True))
            marked_text = text if marked == chat else marked.text(self._owner, for_reply=True)
        except RecursionError as error:
            raise QCompileError("The messages or the tools are nested too deeply.") from error
        ids = encode(self.tokenizer, text)
        if is_escaped := not self._escaper.has_only_own_tokens(text, ids, marked_text):
            ids = self._escaper.encode(marked_text)
        pictures = [part["image"] for part in chat.parts() if part["type"] == "image"]
        media: dict[str, Any] = {}
        if pictures or self._owner is not self.tokenizer:
            ids, media = self._processed(for_core(marked_text) if is_escaped else text, pictures, is_escaped)
        return ChatPrompt(ids, media, text, self.markup, schemas)

    def _chat(self, messages: Sequence[Message], tools: list[Message], arguments: Mapping[str, Any]) -> Chat:
        if taken := [name for name in arguments if name in self._reserved or str(name).endswith("_token")]:
            raise QCompileError(f"{taken[0]!a:.60} cannot be set as an argument of the chat template.")
        checked = checked_messages(messages, takes_pictures=self.takes_pictures)
        if "developer" not in self._source:
            checked = [x | {"role": "system"} if x["role"] == "developer" else x for x in checked]
        settings = {name: value for name, value in arguments.items() if name in self._source}
        settings |= {"tools": tools} if tools and self.markup.lists_tools else {}
        return Chat(with_tools_as_text(checked, tools, self.markup), settings)

    def _marked(self, message: Message) -> Message:
        def marked(value: Any) -> Any:
            return self._escaper.marked(value, keeps_tags=message["role"] in ("system", "developer", "assistant"))

        fields = {name: value if name == "role" else marked(value) for name, value in message.items()}
        if isinstance(parts := message["content"], list):
            fields["content"] = [x | {"text": marked(x["text"])} if x["type"] == "text" else x for x in parts]
        return fields

    def _processed(self, text: str, pictures: list[Any], is_escaped: bool) -> tuple[list[int], dict[str, Any]]:
        """Call the processor as its `apply_chat_template` would."""
        first = self.tokenizer.bos_token
        settings = {"add_special_tokens": False} if first and text.startswith(first) else {}
        with self._locks[bool(pictures)]:
            if (processor := self._copies.get(kind := (bool(pictures), is_escaped))) is None:
                processor = self._copies[kind] = self._copy_of_processor(is_escaped)
            try:
                result = processor(text=text, images=[pictures] if pictures else None, return_tensors="pt", **settings)
            except (TypeError, ValueError, IndexError, StopIteration) as error:
                raise QCompileError(f"The model's processor refuses this chat: {first_line(error)}") from error
        media = {name: value for name, value in result.items() if name not in ("input_ids", "attention_mask")}
        return result["input_ids"][0].tolist(), media if pictures else {}

    def _copy_of_processor(self, is_escaped: bool) -> Any:
        processor = copy.copy(self._processor)
        if not is_escaped:
            processor.tokenizer = copy.deepcopy(processor.tokenizer)
        elif hasattr(self.tokenizer, "backend_tokenizer"):
            processor.tokenizer = with_backend(processor.tokenizer, copy.deepcopy(self._escaper.core))
        else:
            raise QCompileError("A message spells a special token, and this processor cannot read that as text.")
        return processor

    @cached_property
    def _source(self) -> str:
        template = self._owner.chat_template
        return "".join(template.values()) if isinstance(template, Mapping) else template

    @cached_property
    def _escaper(self) -> Escaper:
        fields = vars(self._processor) if self._processor else {}
        return Escaper(self.tokenizer, self._source, [str(x) for name, x in fields.items() if name.endswith("_token")])

    @cached_property
    def _reserved(self) -> set[str]:
        owner = self._owner
        is_quick = isinstance(owner, QuickTokenizer)
        own = owner.template_parameters if is_quick else inspect.signature(owner.apply_chat_template).parameters
        return {*own, *_GIVEN} - {"documents"}
