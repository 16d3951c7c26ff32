"""Describe a tokenizer in GGUF's metadata. llama.cpp has its own tokenizers, so the model's must match one."""

import json
import re
from dataclasses import dataclass
from typing import Any, Self

import gguf
from tokenizers import Tokenizer

from qcompile.errors import QCompileError
from qcompile.formats.assets import TOKENIZER, Assets
from qcompile.formats.pretrained.tokenizer_files import added_around, stated_template

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_ENDINGS, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_SIGNS, _SIGNS_AND_SLASH = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _or_spaces(*pieces: str) -> tuple[str]:
    return ("|".join([*pieces, r"\s*[\r\n]+|\s+(?!\S)|\s+"]),)


# llama.cpp's names for each way to cut a text before merging.
_SPLITS: dict[tuple[str, ...], tuple[str, ...]] = {
    (_GPT2,): ("gpt-2",),
    (_DIGIT, _GPT2): ("smollm",),
    _or_spaces(_ENDINGS, _LEAD + r"\p{L}+", _DIGITS, _SIGNS): ("llama-bpe", "smaug-bpe"),
    _or_spaces(_ENDINGS, _LEAD + r"\p{L}+", _DIGIT, _SIGNS): ("qwen2",),
    _or_spaces(_ENDINGS, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"): ("qwen35",),
    _or_spaces(*_CASED, _DIGIT, _SIGNS_AND_SLASH): ("tekken",),
    _or_spaces(*(f"{word}{_ENDINGS}?" for word in _CASED), _DIGITS, _SIGNS_AND_SLASH): ("gpt-4o",),
}
_TAKE_WHOLE_WORDS = ("llama-bpe", "tekken")  # a piece that is a token is not merged: `ignore_merges`
_END_OF_MESSAGE = "<|eom_id|>"
_KNOWN_STOPS = (  # llama.cpp stops at these by their text
    *("<|eot_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>", "<EOT>"),
    _END_OF_MESSAGE,
)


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
        if TOKENIZER in assets.files:
            core = json.loads(Tokenizer.from_buffer(assets.files[TOKENIZER]).to_str())
        else:
            core = json.loads(tokenizer.backend_tokenizer.to_str()) if hasattr(tokenizer, "backend_tokenizer") else {}
        if (model := core.get("model", {})).get("type") != "BPE":
            raise QCompileError(f"its tokenizer is {model.get('type', type(tokenizer).__name__)}, and not BPE")
        is_sentencepiece = model["byte_fallback"] and _SPACE in model["vocab"]
        _check_normalizer(core["normalizer"], is_sentencepiece)
        split = None if is_sentencepiece else _split(core)

        config, generation = assets.config(), assets.json("generation_config.json")
        by_id = {index: text for text, index in tokenizer.get_vocab().items()}
        texts = [by_id.get(index) for index in range(config.vocab_size)]
        first, last = added_around(tokenizer)
        if len(first) > 1 or last not in ([], [tokenizer.eos_token_id]):
            raise QCompileError("its tokenizer adds more to a text than one token before it and its EOS after it")
        stops = _stops(tokenizer.eos_token_id, generation.get("eos_token_id", config.eos_token_id), texts)
        # Without one, llama.cpp takes token 11 for it, and starts an empty prompt with that.
        starts = (*first, tokenizer.bos_token_id, generation.get("bos_token_id"), config.bos_token_id, stops[0])
        bos = next(index for index in starts if index in range(len(texts)))
        return cls(tokenizer, texts, model["merges"], split, bos, stops)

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
            writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith(_SPACE))
        ids: dict[str, int | None] = dict(zip(("eos", "eot", "eom"), self.stops, strict=False))
        ids |= {"bos": self.bos, "unknown": tokenizer.unk_token_id, "padding": tokenizer.pad_token_id}
        for name, index in ids.items():
            if index is not None and 0 <= index < len(self.texts):
                writer.add_uint32(f"tokenizer.ggml.{name}_token_id", index)
        writer.add_array("tokenizer.ggml.eos_token_ids", self.stops)  # Ollama's
        first, last = added_around(tokenizer)
        writer.add_add_bos_token(bool(first))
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
        if step["type"] != "NFC" and not (is_sentencepiece and _SPACE in (step.get("prepend"), step.get("content"))):
            raise QCompileError(f"its tokenizer first applies {step['type']} to a text, and llama.cpp would not")


def _split(core: dict[str, Any]) -> str:
    """Find llama.cpp's name for the tokenizer's way to split a text before merging."""
    steps, model = _parts(core["pre_tokenizer"], "pretokenizers"), core["model"]
    patterns = tuple(filter(None, map(_pattern, steps)))
    if not any(step["type"] == "ByteLevel" for step in steps) or not (names := _SPLITS.get(patterns)):
        raise QCompileError(f"its tokenizer splits a text in a way that is not known there ({patterns!s:.300})")
    if (names[0] in _TAKE_WHOLE_WORDS) == model["ignore_merges"] or _merges_reach_all(core):
        return names[0]
    if len(names) == 1:
        raise QCompileError(f"its tokenizer has ignore_merges={model['ignore_merges']}, unlike {names[0]!r} there")
    return names[1]


def _pattern(step: dict[str, Any]) -> str | None:
    """The regular expression that a pre-tokenizer splits on, `None` if it splits nothing, or else its kind."""
    kind = step["type"]
    if kind == "ByteLevel" and not step["add_prefix_space"]:
        return _GPT2 if step["use_regex"] else None
    if kind == "Digits" and step["individual_digits"]:
        return _DIGIT
    if kind == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
        pattern = step["pattern"].get("Regex", kind)
        return pattern.replace("\r", r"\r").replace("\n", r"\n").replace(r"\p{N}{1}", _DIGIT)
    return f"{kind} with a space in front" if kind == "ByteLevel" else kind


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
    if added is not None:
        return gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED
    return gguf.TokenType.NORMAL


def _stops(eos: int | None, stated: int | list[int] | None, texts: list[str | None]) -> list[int]:
    """List the stop tokens: first the tokenizer's EOS, which templates write, and last those that llama.cpp knows."""
    found = [eos, *(stated if isinstance(stated, list) else [stated])]
    if not (stops := [index for index in dict.fromkeys(found) if index is not None and 0 <= index < len(texts)]):
        raise QCompileError("neither its tokenizer nor its generation config names a token that ends a reply")
    stops[1:] = sorted(stops[1:], key=lambda index: (texts[index] in _KNOWN_STOPS, texts[index] == _END_OF_MESSAGE))
    if lost := [texts[index] for index in stops[3:] if texts[index] not in _KNOWN_STOPS]:
        raise QCompileError(f"GGUF names three stop tokens, so it would not stop at {lost[0]!r}")
    return stops
