"""A tokenizer as GGUF's metadata. llama.cpp has its own tokenizers, so only those that it has can be described."""

import json
import re
import warnings
from typing import Any

import gguf

from qcompile.companions import Companions
from qcompile.errors import QCompileWarning

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's name for each way to cut a text before merging.
_SPLITS: dict[tuple[str, ...], str] = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS.replace("DIGITS", r"\p{N}{1,3}"),): "llama-bpe",
    (_WORDS.replace("DIGITS", r"\p{N}"),): "qwen2",
}


def add_vocabulary(writer: gguf.GGUFWriter, companions: Companions, size: int) -> None:
    tokenizer = companions.tokenizer()
    core = json.loads(tokenizer.backend_tokenizer.to_str()) if hasattr(tokenizer, "backend_tokenizer") else {}
    model = core.get("model", {})
    split = _SPLITS.get(tuple(_steps(core.get("pre_tokenizer"))))
    is_sentencepiece = bool(model.get("byte_fallback")) and _SPACE in model.get("vocab", ())
    if model.get("type") != "BPE" or not (split or is_sentencepiece):
        cause = (
            "llama.cpp has no tokenizer like this model's" if tokenizer is not None else "The model has no tokenizer"
        )
        message = f"{cause}, so the GGUF file has no vocabulary: it takes token ids, and no text."
        warnings.warn(message, QCompileWarning, stacklevel=5)
        writer.add_tokenizer_model("none")
        return

    texts = {index: text for text, index in tokenizer.get_vocab().items()}
    added = tokenizer.added_tokens_decoder
    writer.add_token_list([texts.get(index, f"[PAD{index}]") for index in range(size)])
    writer.add_token_types([_kind(texts.get(index), added.get(index), is_sentencepiece) for index in range(size)])
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    if is_sentencepiece:  # it merges the pair with the highest score first
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(texts.get(index, ""), len(merges))) for index in range(size)])
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith(_SPACE))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(str(split))
        writer.add_token_merges([" ".join(pair) for pair in merges])
    _add_special_tokens(writer, tokenizer, companions.json("generation_config.json"))
    if isinstance(template := tokenizer.chat_template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    if template:
        writer.add_chat_template(template)


def _steps(pre_tokenizer: dict[str, Any] | None) -> list[str]:
    if not pre_tokenizer:
        return []
    kind = pre_tokenizer["type"]
    if kind == "Sequence":
        return [step for part in pre_tokenizer["pretokenizers"] for step in _steps(part)]
    if kind == "Split":
        return [pre_tokenizer["pattern"].get("Regex", "")]
    if kind == "ByteLevel" and not pre_tokenizer["add_prefix_space"]:
        return [kind] if pre_tokenizer["use_regex"] else []
    return [kind if kind == "Digits" and pre_tokenizer["individual_digits"] else "unknown"]


def _kind(text: str | None, added: Any, has_bytes: bool) -> gguf.TokenType:
    if text is None:
        return gguf.TokenType.UNUSED
    if has_bytes and re.fullmatch("<0x[0-9A-F]{2}>", text):
        return gguf.TokenType.BYTE
    if added is not None:
        return gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED
    return gguf.TokenType.NORMAL


def _add_special_tokens(writer: gguf.GGUFWriter, tokenizer: Any, generation: dict[str, Any]) -> None:
    stops = generation.get("eos_token_id")
    other_stops = [stop for stop in (stops if isinstance(stops, list) else [stops]) if stop != tokenizer.eos_token_id]
    ids = {
        writer.add_bos_token_id: tokenizer.bos_token_id,
        writer.add_eos_token_id: tokenizer.eos_token_id,
        writer.add_eot_token_id: other_stops[-1] if other_stops else None,
        writer.add_unk_token_id: tokenizer.unk_token_id,
        writer.add_pad_token_id: tokenizer.pad_token_id,
    }
    for add, index in ids.items():
        if index is not None:
            add(index)
    marked, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    writer.add_add_bos_token(marked[0] != bare[0])
    writer.add_add_eos_token(marked[-1] != bare[-1])
