"""A model's tokenizer without transformers, which takes seconds to import.

transformers' classes rebuild parts of tokenizer.json, so that file alone may give other ids. A `TokenizerState` records
what `AutoTokenizer` made of the files. An artifact holds one, and the disk cache holds one where the artifact's does
not fit. A state is data, and is only used with the same files and the same versions of the code.
"""

import hashlib
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
import tokenizers
from msgspec import Raw

from qcompile.errors import KernelBuildError, QCompileError
from qcompile.formats.assets import CARD, TOKENIZER, TOKENIZER_CONFIG, Assets
from qcompile.system.code_cache import cached_file
from qcompile.system.transformers_private import is_plain_tokenizer

_THOUGHTS = ("reasoning_content", "thinking", "reasoning")  # the names that a message's reasoning may have
_Fields = dict[str, Raw]  # a JSON object whose values are left as text


class TokenizerState(msgspec.Struct, forbid_unknown_fields=True):
    key: str
    is_plain: bool = False  # without this, only transformers' own class does as it does, and nothing more is recorded
    changes: _Fields = {}  # the fields of tokenizer.json that the class has replaced
    model_changes: _Fields = {}  # and those of its "model"
    splits_special_tokens: bool = False
    special_tokens: dict[str, str] = {}  # by role, such as "bos_token"
    all_special: list[tuple[str, int | None]] = []
    chat_template: str | dict[str, str] | None = None
    response_template: Any = None
    template_parameters: list[str] = []  # of `apply_chat_template`
    copies_thoughts: bool = False  # whether transformers gives a message's reasoning to templates under two names


class QuickTokenizer:
    """Has what prompts and replies need of a tokenizer. For all else it loads transformers' own with `load`."""

    def __init__(self, state: TokenizerState, content: bytes, load: Callable[[], Any]) -> None:
        self._state, self._load = state, load
        if state.changes or state.model_changes:
            fields = _fields(content) | state.changes
            fields["model"] = Raw(msgspec.json.encode(_fields(fields["model"]) | state.model_changes))
            content = msgspec.json.encode(fields)
        self.backend_tokenizer = core = tokenizers.Tokenizer.from_buffer(content)
        core.encode_special_tokens = state.splits_special_tokens
        self.chat_template, self.response_template = state.chat_template, state.response_template
        self.template_parameters = state.template_parameters
        self.all_special_tokens, self.all_special_ids = ([x[part] for x in state.all_special] for part in (0, 1))
        self.bos_token, self.eos_token = map(state.special_tokens.get, ("bos_token", "eos_token"))
        self.eos_token_id = dict(state.all_special).get(self.eos_token or "")
        self.added_tokens_decoder = core.get_added_tokens_decoder()

    @cached_property
    def _whole(self) -> Any:
        return self._load()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._whole, name)

    def __len__(self) -> int:
        return self.backend_tokenizer.get_vocab_size()

    def tokenize(self, text: str) -> list[str]:
        return self.backend_tokenizer.encode(text, add_special_tokens=False).tokens

    def convert_tokens_to_ids(self, tokens: Sequence[str]) -> list[int | None]:
        unknown = dict(self._state.all_special).get(self._state.special_tokens.get("unk_token", ""))
        return [unknown if x is None else x for x in map(self.backend_tokenizer.token_to_id, tokens)]

    def convert_ids_to_tokens(self, ids: int | Sequence[int]) -> Any:
        name = self.backend_tokenizer.id_to_token
        return name(ids) if isinstance(ids, int) else list(map(name, ids))

    def decode(self, ids: Sequence[int], **options: Any) -> str:
        if options != {"clean_up_tokenization_spaces": False}:
            return self._whole.decode(ids, **options)
        return self.backend_tokenizer.decode(ids, skip_special_tokens=False)

    def apply_chat_template(self, conversation: Sequence[Any], **options: Any) -> Any:
        from qcompile.formats.chat_template import compiled_template

        template = options.get("chat_template", self.chat_template)
        if isinstance(template, dict):
            template = template.get("tool_use" if options.get("tools") and "tool_use" in template else "default")
        lists = [conversation, *(x for name in ("tools", "documents") if (x := options.get(name)) is not None)]
        is_usual = all(isinstance(x, list) and x and all(isinstance(item, dict) for item in x) for x in lists)
        others = set(self.template_parameters) - {"tools", "documents", "add_generation_prompt", "chat_template"}
        if not (template and is_usual and options.get("tokenize") is False and others & options.keys() == {"tokenize"}):
            return self._whole.apply_chat_template(conversation, **options)
        values = {"tools": None, "documents": None, "add_generation_prompt": False, **self._state.special_tokens}
        values |= {name: x for name, x in options.items() if name not in ("tokenize", "chat_template")}
        return compiled_template(template).render(messages=list(map(self._message, conversation)), **values)

    def _message(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        thoughts = [message[name] for name in _THOUGHTS if message.get(name) is not None]
        if not (thoughts and self._state.copies_thoughts):
            return message
        return {"thinking": thoughts[0]} | dict(message) | {"reasoning_content": thoughts[0]}


def quick_tokenizer(assets: Assets) -> Any:
    """A `QuickTokenizer`, or transformers' own where that behaves otherwise, or `None` if the model has none."""
    if not _has_tokenizer(assets):
        return None
    key, load = _key(assets), cache(assets.tokenizer)
    state = _decoded(assets.tokenizer_state, key)
    with suppress(KernelBuildError, OSError):  # with no place for a cache, transformers serves
        if state is None:
            path = cached_file(key, ".json", lambda path: path.write_bytes(_recorded(assets, key, load())))
            state = _decoded(path.read_bytes(), key)
    if state and state.is_plain:
        with suppress(Exception):  # tokenizers raises the base class itself, for a state that someone has edited
            return QuickTokenizer(state, assets.files.get(TOKENIZER, b"{}"), load)
    return load()


def tokenizer_state(assets: Assets) -> bytes | None:
    """What an artifact should record of its tokenizer, if it has one that transformers can load."""
    if not _has_tokenizer(assets):
        return None
    if _decoded(assets.tokenizer_state, key := _key(assets)):
        return assets.tokenizer_state
    try:
        return _recorded(assets, key, assets.tokenizer())
    except QCompileError:  # whoever asks for the tokenizer gets this error
        return None


def _has_tokenizer(assets: Assets) -> bool:
    return TOKENIZER in assets.files or TOKENIZER_CONFIG in assets.files


def _key(assets: Assets) -> str:
    digest = hashlib.sha256(_code_digest())
    for name in sorted(assets.files.keys() - {CARD, "generation_config.json"}):
        digest.update(f"{name!a} {len(assets.files[name])}\n".encode())
        digest.update(assets.files[name])
    return digest.hexdigest()


@cache
def _code_digest() -> bytes:
    package = find_spec("transformers")
    assert package and package.origin
    versions = re.findall(rb"^__version__ = .*", Path(package.origin).read_bytes(), re.MULTILINE)
    own = [
        Path(__file__).with_name(f"{name}.py").read_bytes() for name in ("quick_tokenizer", "chat_template", "assets")
    ]
    return hashlib.sha256(b"\n".join([*versions, tokenizers.__version__.encode(), *own])).digest()


def _decoded(content: bytes | None, key: str) -> TokenizerState | None:
    with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
        if content and (state := msgspec.json.decode(content, type=TokenizerState)).key == key:
            return state
    return None


def _fields(content: Any) -> _Fields:
    return msgspec.json.decode(content, type=_Fields)


def _recorded(assets: Assets, key: str, tokenizer: Any) -> bytes:
    """The state of transformers' `tokenizer`. It is plain only if a `QuickTokenizer` is then seen to do the same."""
    if is_plain_tokenizer(tokenizer):
        tokenizer("", add_special_tokens=False)  # which settles the Rust tokenizer's settings, as any call does
        content, made = assets.files.get(TOKENIZER, b"{}"), tokenizer.backend_tokenizer.to_str()
        with suppress(Exception):  # as where the class has mended a file that tokenizers cannot read
            state = _state_of(tokenizer, key, content, made)
            for state.copies_thoughts in (False, True):
                copy = msgspec.json.decode(recorded := msgspec.json.encode(state), type=TokenizerState)
                if _renders_alike(quick := QuickTokenizer(copy, content, lambda: None), tokenizer):
                    if quick.backend_tokenizer.to_str() == made:
                        return recorded
                    break
    return msgspec.json.encode(TokenizerState(key))


def _state_of(tokenizer: Any, key: str, content: bytes, made: str) -> TokenizerState:
    def changed(old: _Fields, new: _Fields) -> _Fields:
        return {name: x for name, x in new.items() if old.get(name) != x}

    old = {} if content == b"{}" else _fields(tokenizers.Tokenizer.from_buffer(content).to_str())
    changes, model_changes = changed(old, _fields(made)), {}
    if "model" in changes and old and (own := _fields(old["model"])).keys() == _fields(changes["model"]).keys():
        model_changes = changed(own, _fields(changes.pop("model")))
    return TokenizerState(
        key,
        True,
        changes,
        model_changes,
        tokenizer.backend_tokenizer.encode_special_tokens,
        tokenizer.special_tokens_map,
        list(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True)),
        tokenizer.chat_template,
        getattr(tokenizer, "response_template", None),
        list(inspect.signature(tokenizer.apply_chat_template).parameters),
    )


def _renders_alike(quick: QuickTokenizer, tokenizer: Any) -> bool:
    """Compare the model's template, and one that shows all that it is given, on chats with each kind of message."""
    from jinja2 import TemplateError

    def rendered(owner: Any, messages: list[Any], **options: Any) -> str | None:
        with suppress(TemplateError, TypeError, ValueError, LookupError):
            return owner.apply_chat_template(messages, tokenize=False, **options)
        return None

    user, tools = {"role": "user", "content": "a <é>"}, [{"type": "function", "function": {"name": "f"}}]
    call = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    answers = [{"role": "assistant", "content": "b", name: "c"} for name in _THOUGHTS]
    rest = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "d"}, user]
    chats: list[Any] = [
        [user],
        [{"role": "system", "content": "e"}, *(x for answer in answers for x in (user, answer)), user, *rest],
    ]
    shows_all = "{{ messages | tojson }}{{ (tools, documents, add_generation_prompt, bos_token, eos_token) }}"
    templates = [{}, {"chat_template": shows_all}] if tokenizer.chat_template else []
    settings = [x | y for x in templates for y in ({}, {"add_generation_prompt": True, "tools": tools})]
    return all(rendered(quick, chat, **x) == rendered(tokenizer, chat, **x) for chat in chats for x in settings)
