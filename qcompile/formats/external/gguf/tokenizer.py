"""Make a transformers tokenizer from a GGUF file's metadata, which tokenizes and stops as llama.cpp does."""

from collections.abc import Mapping
from typing import Any

import msgspec
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from qcompile.errors import QCompileError, warn
from qcompile.formats.assets import FROM_GGUF, TOKENIZER, TOKENIZER_CONFIG, Assets, json_bytes
from qcompile.formats.external.gguf.splits import SPLITS
from qcompile.report import Skip

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
STRIPPING_NAMES = ("phi-3", "phi3")  # with one in `general.name`, llama.cpp drops the spaces after most special tokens
NEVER_STRIPPING = ("<unk>", "<s>", "<|endoftext|>")

_STOPS = (  # llama.cpp stops at these by their text
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>", "</s>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>"),
    *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<end_of_utterance>", f"<\uff5cend{SPACE}of{SPACE}sentence\uff5c>", "[e~["),
)
_FILL_STOPS = {  # and at one of each of these, which are for filling in code
    "fim_pad_token_id": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep_token_id": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep_token_id": ("<|file_sep|>",),
}
_GOING_ON = {"<|end|>": ("<|call|>", "<|calls|>"), "</s>": ("<|tool_response>",)}  # no stop beside one of those tokens
_SENTENCEPIECE_IDS = {"bos_token_id": 1, "eos_token_id": 2, "unknown_token_id": 0}  # where a file states none
_FALCON_END = 11  # what llama.cpp takes for the start and the end in any other file. In most it is a comma
_NO_VOCABULARY = ("none", "no_vocab")
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_TEMPLATE = "tokenizer.chat_template"


def known_stops(vocabulary: Mapping[str, int]) -> list[str]:
    """The tokens at which llama.cpp stops whatever a file says."""
    fills = (next((x for x in texts if x in vocabulary), None) for texts in _FILL_STOPS.values())
    found = [x for x in (*_STOPS, *fills) if x and x in vocabulary]
    return [x for x in found if not any(other in vocabulary for other in _GOING_ON.get(x, ()))]


class _Fields(msgspec.Struct):
    """The keys that start with "tokenizer.ggml.", but for the ids of single tokens."""

    model: str = "none"
    tokens: list[str] = []
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] | None = None
    pre: str | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True
    eos_token_ids: list[int] = []
    suppress_tokens: list[int] = []
    prepend_scheme: str = msgspec.field(default="never", name="metaspace.prepend_scheme")


def with_vocabulary(assets: Assets, metadata: Mapping[str, Any], *, builds_tokenizer: bool) -> Assets:
    """Add the special tokens' ids to the configs, and the tokenizer's files if llama.cpp's can be reproduced."""
    try:
        stored = _Stored(metadata, assets.json("config.json")["vocab_size"])
        assets = assets.updated({name: json_bytes(assets.json(name) | x) for name, x in stored.configs().items()})
        return assets.updated(stored.files()) if builds_tokenizer and stored.is_described else assets
    except (QCompileError, msgspec.ValidationError) as error:
        if not builds_tokenizer:
            return assets
        why = f"{error!s:.200}. Pass the original model's as tokenizer= or --tokenizer"
        warn(f"The GGUF file's tokenizer is left out: {why}.")
        return assets.with_skips(Skip("the file's tokenizer", why))


def with_a_stop(assets: Assets) -> Assets:
    """Where the file names no token that ends a reply, take the tokenizer's."""
    generation = assets.json("generation_config.json")
    if generation.get("eos_token_id") or (stop := getattr(assets.tokenizer(), "eos_token_id", None)) is None:
        return assets
    return assets.updated({"generation_config.json": json_bytes(generation | {"eos_token_id": [stop]})})


class _Stored:
    """The tokenizer that a file describes, for a table of so many `rows`. A file may give only the special ids."""

    def __init__(self, metadata: Mapping[str, Any], rows: int) -> None:
        keys = {key.removeprefix("tokenizer.ggml."): x for key, x in metadata.items() if key.startswith("tokenizer.")}
        self.metadata, self.fields, self.rows = metadata, msgspec.convert(keys, _Fields), rows
        self.is_described = self.fields.model not in _NO_VOCABULARY
        self.tokens = tokens = [text or f"[EMPTY_{index}]" for index, text in enumerate(self.fields.tokens)]
        self.kinds = self.fields.token_type[: len(tokens)] or [TokenType.NORMAL] * len(tokens)
        if len(self.kinds) < len(tokens) or 0 < len(self.fields.scores) < len(tokens):
            raise QCompileError("it has more tokens than types or scores")
        self.vocabulary = {text: index for index, text in enumerate(tokens)}
        stated = {key: x for key, x in keys.items() if key.endswith("_token_id") and type(x) is int}
        self.by_text = [self.vocabulary[text] for text in known_stops(self.vocabulary)]
        usual = dict.fromkeys(("bos_token_id", "eos_token_id"), _FALCON_END) if _FALCON_END in self.by_text else {}
        defaults = _SENTENCEPIECE_IDS if self.fields.model == "llama" else usual
        self.valid = range(min(len(tokens) or rows, rows))
        self.ids = {key: x for key, x in (*defaults.items(), *stated.items()) if x in self.valid}

    def configs(self) -> dict[str, dict[str, Any]]:
        named = [self.ids.get(key) for key in ("eos_token_id", "eot_token_id", "eom_token_id", *_FILL_STOPS)]
        found = dict.fromkeys([*named, *self.fields.eos_token_ids, *sorted(self.by_text)])
        stops = [index for index in found if index is not None and index in self.valid]
        ids = {"bos_token_id": self.ids.get("bos_token_id"), "pad_token_id": self.ids.get("padding_token_id")}
        suppressed = [index for index in self.fields.suppress_tokens if index in self.valid]
        generation = {"eos_token_id": stops or None} | ({"suppress_tokens": suppressed} if suppressed else {})
        return {
            "config.json": ids | {"eos_token_id": self.ids.get("eos_token_id")},
            "generation_config.json": ids | generation,
        }

    def files(self) -> dict[str, bytes]:
        # A table is padded with unused rows, which no text gives.
        end = max((i + 1 for i, kind in enumerate(self.kinds) if kind != TokenType.UNUSED), default=0)
        end = max(end, *(index + 1 for index in (0, *self.ids.values(), *self.by_text)))
        if not self.tokens or end > self.rows:
            raise QCompileError(f"it lists {len(self.tokens)} tokens, and the model's table has {self.rows} rows")
        vocabulary = {text: index for text, index in self.vocabulary.items() if index < end}
        builders = {"gpt2": self._byte_level, "llama": self._sentencepiece, "gemma4": self._gemma4}
        if (model := "gemma4" if self.fields.pre == "gemma4" else self.fields.model) not in builders:
            raise QCompileError(f"it is of the kind {model!r:.40}, and only {', '.join(builders)} are read")
        core, adds_bos = builders[model](vocabulary)
        self._add_whole_tokens(core)

        names = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
        special = {name: index for name, key in names.items() if (index := self.ids.get(f"{key}_token_id")) is not None}
        around = {"bos": adds_bos and "bos" in special, "eos": self.fields.add_eos_token and "eos" in special}
        template = {"single": ["bos"] * around["bos"] + ["$A"] + ["eos"] * around["eos"]}
        template["pair"] = template["single"] + [x.replace("$A", "$B") + ":1" for x in template["single"]]
        added = [{"id": x, "ids": [special[x]], "tokens": [self.tokens[special[x]]]} for x in around if around[x]]
        core.post_processor = processors.TemplateProcessing(**template, special_tokens=added)
        # Naming a token here makes transformers match it whole, which llama.cpp does not for a normal one.
        whole = core.get_added_tokens_decoder()
        settings: dict[str, Any] = {f"{name}_token": self.tokens[i] for name, i in special.items() if i in whole}
        settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
        settings |= {"model_input_names": ["input_ids", "attention_mask"], FROM_GGUF: True, **self._templates()}
        return {TOKENIZER: core.to_str().encode(), TOKENIZER_CONFIG: json_bytes(settings)}

    def _byte_level(self, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
        if (split := SPLITS.get(self.fields.pre or "default")) is None:
            raise QCompileError(f"it splits a text in the way {self.fields.pre!r:.40}, which is not known")
        if not self.fields.pre:
            warn("The GGUF file does not say how to split a text. llama.cpp's default is used, which may not suit it.")
        core = Tokenizer(BPE(vocabulary, self._merges(vocabulary), ignore_merges=split.whole_words))
        core.pre_tokenizer, core.decoder = split.pre_tokenizer(), decoders.ByteLevel()
        return core, split.adds_bos if self.fields.add_bos_token is None else self.fields.add_bos_token

    def _sentencepiece(self, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
        """It joins any two neighbours that make a token, the best score first, and among equal ones the leftmost."""
        scores = self.fields.scores or [0.0] * len(self.tokens)
        ranked = sorted(
            (-scores[index], -cut, text)
            for text, index in vocabulary.items()
            for cut in range(1, min(len(text), 256))
            if text[:cut] in vocabulary and text[cut:] in vocabulary
        )
        merges = [(text[:-cut], text[-cut:]) for _, cut, text in ranked]
        core = self._of_characters(vocabulary, merges, prefix=self.fields.add_space_prefix)
        return core, self.fields.add_bos_token is not False

    def _gemma4(self, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
        core = self._of_characters(vocabulary, self._merges(vocabulary), prefix=False)
        core.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
        return core, True

    def _of_characters(self, vocabulary: dict[str, int], merges: list[tuple[str, str]], *, prefix: bool) -> Tokenizer:
        core = Tokenizer(BPE(vocabulary, merges, byte_fallback=True))
        core.normalizer = normalizers.Sequence(
            [normalizers.Prepend(SPACE)] * prefix + [normalizers.Replace(" ", SPACE)]
        )
        steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        core.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * prefix)
        return core

    def _merges(self, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
        """Each is two tokens with a space between them. The first token may itself be a space."""
        if self.fields.merges is None:
            raise QCompileError("it lists no merges")
        if self.fields.prepend_scheme != "never":
            raise QCompileError(f"its prepend_scheme is {self.fields.prepend_scheme!r:.40}, which is not read")
        pairs = ((x[:cut], x[cut + 1 :]) for x in self.fields.merges if (cut := x.find(" ", 1)) > 0)
        return [(a, b) for a, b in pairs if a in vocabulary and b in vocabulary and a + b in vocabulary]

    def _add_whole_tokens(self, core: Tokenizer) -> None:
        """Add the tokens that are found in a text before it is split."""
        strips = any(name in str(self.metadata.get("general.name")).lower() for name in STRIPPING_NAMES)
        special = {index for index, kind in enumerate(self.kinds) if kind in _SPECIAL} | set(self.by_text)
        whole = special | {index for index, kind in enumerate(self.kinds) if kind == TokenType.USER_DEFINED}
        core.add_tokens(
            [
                AddedToken(text, rstrip=strips and text not in NEVER_STRIPPING, normalized=False, special=i in special)
                for i in sorted(whole)
                if (text := self.tokens[i])
            ]
        )

    def _templates(self) -> dict[str, Any]:
        keys = (key for key in self.metadata if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}."))
        found = {key[len(_TEMPLATE) + 1 :] or "default": x for key in keys if isinstance(x := self.metadata[key], str)}
        # transformers saves a named template in a file of that name.
        listed = [{"name": name, "template": x} for name, x in found.items() if name.replace("-", "_").isidentifier()]
        return {"chat_template": found["default"] if found.keys() == {"default"} else listed} if listed else {}
