"""Describe a tokenizer in GGUF's metadata. llama.cpp has its own tokenizers, so the model's must match one."""

import json
import re
from dataclasses import dataclass
from typing import Any, Self

import gguf
from tokenizers import Tokenizer

from qcompile.errors import QCompileError, warn
from qcompile.formats.assets import TOKENIZER, Assets
from qcompile.formats.external.gguf.splits import SPLITS, names_for
from qcompile.formats.external.gguf.tokenizer import NEVER_STRIPPING, SPACE, known_stops
from qcompile.formats.pretrained.tokenizer_files import added_around, stated_template

_END_OF_MESSAGE = "<|eom_id|>"


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Any
    texts: list[str | None]  # for each row of the model's table
    merges: list[list[str]]
    split: str | None  # None for SentencePiece
    bos: int | None
    stops: list[int]  # the first three are named in the file

    @classmethod
    def of(cls, assets: Assets) -> Self:
        """Describe the model's tokenizer, or raise why llama.cpp would not tokenize or stop as transformers does."""
        if (tokenizer := assets.tokenizer()) is None:
            raise QCompileError("it has no tokenizer")
        # transformers' classes rebuild the steps in their own way, and some lose one that the model was trained with.
        stored = assets.files.get(TOKENIZER)
        backend: Any = Tokenizer.from_buffer(stored) if stored else getattr(tokenizer, "backend_tokenizer", None)
        core = json.loads(backend.to_str()) if backend else {}
        if (model := core.get("model", {})).get("type") != "BPE":
            raise QCompileError(f"its tokenizer is {model.get('type', type(tokenizer).__name__)}, and not BPE")
        is_sentencepiece = model["byte_fallback"] and SPACE in model["vocab"]
        _check_normalizer(core["normalizer"], is_sentencepiece)
        split = None if is_sentencepiece else _split(core, names_for(backend.pre_tokenizer))

        config, generation = assets.config().get_text_config(), assets.json("generation_config.json")
        by_id = {index: text for text, index in tokenizer.get_vocab().items()}
        texts = [by_id.get(index) for index in range(config.vocab_size)]
        first, last = added_around(tokenizer)
        if last not in ([], [tokenizer.eos_token_id]):
            raise QCompileError("its tokenizer adds other tokens than its EOS after a text")
        if len(first) > 1:  # as GLM's does
            if (start := tokenizer.decode(first)) not in str(tokenizer.chat_template):
                raise QCompileError("its tokenizer adds several tokens before a text, and llama.cpp can add one")
            warn(f"llama.cpp puts {start} only before a chat. Start any other prompt for this model with it.")
        stated = generation.get("eos_token_id", getattr(config, "eos_token_id", None))
        stops = _stops(tokenizer.eos_token_id, stated, texts)
        # Without one, llama.cpp takes token 11 for it, and starts an empty prompt with that.
        starts = (
            *first,
            tokenizer.bos_token_id,
            generation.get("bos_token_id"),
            getattr(config, "bos_token_id", None),
            stops[0],
        )
        bos = next(index for index in starts if index in range(len(texts)))
        return cls(tokenizer, texts, model["merges"], split, bos, stops)

    @property
    def strips_spaces(self) -> bool:
        """Whether the spaces after a special token are dropped, as in Phi-3, whose tokens llama.cpp then needs."""
        added = self.tokenizer.added_tokens_decoder.values()
        return any(x.rstrip for x in added) and {"</s>", *NEVER_STRIPPING} <= set(self.texts)

    def write(self, writer: gguf.GGUFWriter) -> None:
        tokenizer, added = self.tokenizer, self.tokenizer.added_tokens_decoder
        writer.add_token_list([f"[PAD{index}]" if x is None else x for index, x in enumerate(self.texts)])
        writer.add_token_types([_kind(x, added.get(index), not self.split) for index, x in enumerate(self.texts)])
        if self.split:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self.split)
            writer.add_token_merges([" ".join(pair) for pair in self.merges])
        else:  # it merges the pair with the highest score first
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(self.merges)))}
            writer.add_tokenizer_model("llama")
            writer.add_token_scores([-float(ranks.get(x or "", len(self.merges))) for x in self.texts])
            writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith(SPACE))
        ids: dict[str, int | None] = dict(zip(("eos", "eot", "eom"), self.stops, strict=False))
        ids |= {"bos": self.bos, "unknown": tokenizer.unk_token_id, "padding": tokenizer.pad_token_id}
        for name, index in ids.items():
            if index is not None and 0 <= index < len(self.texts):
                writer.add_uint32(f"tokenizer.ggml.{name}_token_id", index)
        writer.add_array("tokenizer.ggml.eos_token_ids", self.stops)  # Ollama's
        first, last = added_around(tokenizer)
        writer.add_add_bos_token(len(first) == 1)
        writer.add_add_eos_token(bool(last))
        if template := stated_template(tokenizer):
            writer.add_chat_template(template)


def _parts(step: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if step and step["type"] == "Sequence":
        return [part for inner in step[key] for part in _parts(inner, key)]
    return [step] if step else []


def _check_normalizer(normalizer: dict[str, Any] | None, is_sentencepiece: bool) -> None:
    """Refuse any normalizer but SentencePiece's for spaces, and NFC, which does not change ordinary typed text."""
    for step in _parts(normalizer, "normalizers"):
        if step["type"] != "NFC" and not (is_sentencepiece and SPACE in (step.get("prepend"), step.get("content"))):
            raise QCompileError(f"its tokenizer first applies {step['type']} to a text, and llama.cpp would not")


def _split(core: dict[str, Any], names: list[str]) -> str:
    """Choose among the `names` of the splits that cut a text as the tokenizer does."""
    if not names:
        steps = json.dumps(core["pre_tokenizer"])
        raise QCompileError(f"its tokenizer splits a text in a way that is not known there ({steps:.300})")
    fitting = [name for name in names if SPLITS[name].whole_words == core["model"]["ignore_merges"]]
    if names[0] in fitting or _merges_reach_all(core):
        return names[0]
    if not fitting:
        setting = f"ignore_merges={core['model']['ignore_merges']}"
        raise QCompileError(f"its tokenizer has {setting}, unlike {names[0]!r} there")
    return fitting[0]


def _merges_reach_all(core: dict[str, Any]) -> bool:
    """Whether merging gives each token from its own text. Then `ignore_merges` changes nothing."""
    model = Tokenizer.from_str(json.dumps(core | {"model": core["model"] | {"ignore_merges": False}})).model
    added = {token["content"] for token in core["added_tokens"]}
    return all(len(model.tokenize(text)) == 1 for text in core["model"]["vocab"] if text not in added)


def _kind(text: str | None, added: Any, has_bytes: bool) -> gguf.TokenType:
    if text is None:
        return gguf.TokenType.UNUSED
    if has_bytes and re.fullmatch("<0x[0-9A-F]{2}>", text):
        return gguf.TokenType.BYTE
    # llama.cpp would print a user's token as it is spelt, and Gemma's runs of spaces are spelt with the sign for one.
    if added is not None and (added.special or not (has_bytes and SPACE in text)):
        return gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED
    return gguf.TokenType.NORMAL


def _stops(eos: int | None, stated: int | list[int] | None, texts: list[str | None]) -> list[int]:
    """List the stop tokens: first the tokenizer's EOS, which templates write, and last those that llama.cpp knows."""
    found = [eos, *(stated if isinstance(stated, list) else [stated])]
    if not (stops := [index for index in dict.fromkeys(found) if index is not None and 0 <= index < len(texts)]):
        raise QCompileError("neither its tokenizer nor its generation config names a token that ends a reply")
    known = known_stops({text: index for index, text in enumerate(texts) if text})
    stops[1:] = sorted(stops[1:], key=lambda index: (texts[index] in known, texts[index] == _END_OF_MESSAGE))
    if lost := [texts[index] for index in stops[3:] if texts[index] not in known]:
        raise QCompileError(f"GGUF names three stop tokens, so it would not stop at {lost[0]!r}")
    return stops
