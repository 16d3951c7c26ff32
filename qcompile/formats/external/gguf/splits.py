"""The ways in which llama.cpp cuts a text into pieces before merging, by their names in `tokenizer.ggml.pre`."""

import functools
import random
from dataclasses import dataclass, replace

from tokenizers import Regex, pre_tokenizers


@dataclass(frozen=True)
class Split:
    patterns: tuple[str, ...]  # each one's matches are cut out of the pieces that those before it have left
    whole_words: bool = False  # a piece that is a token is not merged: `ignore_merges`
    adds_bos: bool = False  # where the file does not say

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        return pre_tokenizers.Sequence([*cuts, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def _or_spaces(*pieces: str) -> str:
    return "|".join([*pieces, r"\s*[\r\n]+|\s+(?!\S)|\s+"])


_ENDINGS, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD, _CASED = _LEAD + r"\p{L}+", (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_DIGIT, _DIGITS, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}", "[0-9]{3}"
_SIGNS, _SIGNS_AND_SLASH = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = Split((_or_spaces(_ENDINGS, _WORD, _DIGITS, _SIGNS),))
_QWEN2 = _or_spaces(_ENDINGS, _WORD, _DIGIT, _SIGNS)
_QWEN35 = _or_spaces(_ENDINGS, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_GPT4O = _or_spaces(*(f"{word}{_ENDINGS}?" for word in _CASED), _DIGITS, _SIGNS_AND_SLASH)
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_EASTERN, _HAN_AND_KANA = "[\u0800-\u9fa5\uac00-\ud7ff]+", "[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK_WORD = (  # the letters that have a case, but for a few scripts
    "\\s?[\\p{Lu}\\p{Ll}\\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68"
    "\U00010570-\U000105bc\U00016e40-\U0001df2a]]+"
)
_DEEPSEEK_SIGNS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_DEEPSEEK3 = _or_spaces(r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r" ?[\p{P}\p{S}]+[\r\n]*")

# Of the names for one split, a writer takes the first. llama.cpp cuts Falcon's and DeepSeek's digits less finely than
# the models' own tokenizers do here, which gives the same tokens, since no merge crosses those cuts.
_NAMES = {
    "gpt-2 phi-2 mpt olmo jais trillion gigachat a.x-4.0 mellum exaone4 granite-docling": Split((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Split((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 midm-2.0": replace(_LLAMA3, whole_words=True, adds_bos=True),
    "smaug-bpe dbrx chatglm-bpe": _LLAMA3,
    "glm4 glm5": replace(_LLAMA3, whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open grok-2 megrez kormo": Split((_QWEN2,)),
    "qwen35": Split((_QWEN35,)),
    "tekken pixtral": Split((_or_spaces(*_CASED, _DIGIT, _SIGNS_AND_SLASH),), whole_words=True, adds_bos=True),
    "gpt-4o llama4 minimax-m2 kanana2": Split((_GPT4O,)),
    "tiny_aya cohere2moe": Split((r"\d{1,3}(?=(?:\d{3})*\b)", _GPT4O)),
    "falcon": Split((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]+", _THREE_DIGITS)),
    "bloom poro-chat gpt3-finnish": Split((_BLOOM,)),
    "viking": Split((_BLOOM, _DIGIT)),
    "deepseek-llm": Split((r"[\r\n]", _DEEPSEEK_WORD, _DEEPSEEK_SIGNS, r"\s+$", _EASTERN, _DIGIT)),
    "deepseek-coder": Split((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EASTERN, _DIGIT)),
    "deepseek-v3 hunyuan-dense joyai-llm": Split((_DIGITS, _HAN_AND_KANA, _DEEPSEEK3)),
    "seed-coder": Split((_or_spaces(_ENDINGS, _WORD, _DIGIT, r" ?[^\s\p{L}\p{N}\r\n]+"),)),
    "bailingmoe bailingmoe2 llada-moe": Split((_QWEN2,)),
    "laguna": Split((r"[^\n]+|\n+", _QWEN2)),
    "minicpm5": Split((_DIGITS, _or_spaces(_ENDINGS, _WORD, r"\p{N}+", _SIGNS)), whole_words=True),
    "default": Split((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", _THREE_DIGITS)),
}
SPLITS = {name: split for names, split in _NAMES.items() for name in names.split()}

# Something of each kind that a pattern tells apart. No character has a byte that `ByteLevel` spells as a numeral.
_PARTS = (
    *("a", "the", "Z", "ID", "'s", "'LL", "'re", "7", "42", "12345", " ", " ", "  ", " " * 9, "\n", "\n\n", "\r", "\t"),
    *"'.,!?/-_$+<=>^~|`()[{\"#@\\&*",
    *"\xe9\xc9\u01c5\u02b0\u0301\u0434\u03a9\u0628\u0915\u0940\u0e01\u4e2d\u3042\u30a2\uac00",  # letters and marks
    *"\u0663\u2167\xa0\u3000\u200d\u2026\u3002\u3001\u201c\u0964\u060c\xa9\U0001f600",
)


def names_for(steps: pre_tokenizers.PreTokenizer | None) -> list[str]:
    """The names of the splits that cut a long text of every kind of character just as a tokenizer's `steps` do."""
    pieces = steps and _pieces(steps)
    return [name for name, split in SPLITS.items() if _own_pieces(split.patterns) == pieces]


def _pieces(steps: pre_tokenizers.PreTokenizer) -> list[str]:
    text = "".join(["a", *random.Random(0).choices(_PARTS, k=6000), "a  "])
    return [piece for piece, _ in steps.pre_tokenize_str(text)]


@functools.cache
def _own_pieces(patterns: tuple[str, ...]) -> list[str]:
    return _pieces(Split(patterns).pre_tokenizer())
