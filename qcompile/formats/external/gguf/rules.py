"""The kinds of relation between a transformers config and GGUF's metadata. Each rule works in both directions.

`write` states whatever the keys can hold, and refuses nothing. `read` gives the settings that llama.cpp then applies.
Whether those are the model's own is checked afterwards, in `configs.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gguf import Keys

from qcompile.errors import QCompileError
from qcompile.formats.external.gguf.metadata import REQUIRED, Metadata, layer_of, role_of
from qcompile.formats.external.settings import UnsupportedError

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
Settings = dict[str, Any]  # the arguments of a config class


def setting(config: Any, name: str) -> Any:
    """Read a config's field. Where it leaves out the size of a head or the count of key heads, derive that."""
    config = of_kind(config, FULL)
    value, heads = getattr(config, name, None), getattr(config, "num_attention_heads", None)
    if value is None and heads:
        return {"head_dim": config.hidden_size // heads, "num_key_value_heads": heads}.get(name)
    return value


def of_kind(config: Any, kind: str) -> Any:
    """The config of one kind of layer, where they differ."""
    is_split = getattr(config, "is_heterogeneous", False) and kind in config.layer_types
    return config.per_layer_config[kind] if is_split else config


def head_size(metadata: Metadata) -> int:
    """The size of a head, as llama.cpp finds it."""
    usual = metadata.get(Keys.LLM.EMBEDDING_LENGTH, int) // max(1, metadata.get(Keys.Attention.HEAD_COUNT, int))
    is_stated = Keys.Attention.KEY_LENGTH in metadata.taken
    return metadata.get(Keys.Attention.KEY_LENGTH, int, usual) if is_stated else usual


class Rule:
    def write(self, config: Any, metadata: Metadata) -> None:
        """Add the rule's keys to `metadata`, which has the tensors' shapes."""

    def read(self, metadata: Metadata, settings: Settings) -> None:
        """Add the rule's fields to `settings`, which has those of earlier rules."""


@dataclass(frozen=True)
class Repeats(Rule):
    """The key states a field that follows from others, so a file with another value is refused."""

    key: str
    name: str
    kind: type = int

    def write(self, config: Any, metadata: Metadata) -> None:
        if (value := setting(config, self.name)) is not None:
            metadata.values[self.key] = self.kind(value)


@dataclass(frozen=True)
class Same(Repeats):
    """The key holds a field. `default` is what llama.cpp takes without the key, or with a number of 0."""

    default: Any = REQUIRED

    def read(self, metadata: Metadata, settings: Settings) -> None:
        value = metadata.get(self.key, self.kind, self.default)
        if not value and self.kind is not bool and (value := self.default) is REQUIRED:
            raise QCompileError(f"its {metadata.name(self.key)} is 0")
        settings[self.name] = value


@dataclass(frozen=True)
class Noted(Same):
    """llama.cpp's converter notes a field that llama.cpp does not apply. So it is read, and never written."""

    def write(self, config: Any, metadata: Metadata) -> None:
        pass


@dataclass(frozen=True)
class OrZero(Same):
    """A required key, which is 0 for a field of `None`."""

    def write(self, config: Any, metadata: Metadata) -> None:
        metadata.values[self.key] = setting(config, self.name) or 0


@dataclass(frozen=True)
class Inputs(Repeats):
    """The key repeats the width that a tensor reads. Some configs state that only indirectly, and some files not."""

    tensor: str = "ffn_down.weight"

    def write(self, config: Any, metadata: Metadata) -> None:
        metadata.values[self.key] = (metadata.shape(self.tensor) or (setting(config, self.name),))[-1]

    def read(self, metadata: Metadata, settings: Settings) -> None:
        settings[self.name] = (metadata.shape(self.tensor) or (metadata.get(self.key, int),))[-1]


@dataclass(frozen=True)
class Product(Rule):
    """The key holds the product of two fields, of which an earlier rule reads the second."""

    key: str
    name: str
    other: str

    def write(self, config: Any, metadata: Metadata) -> None:
        metadata.values[self.key] = int(setting(config, self.name) * setting(config, self.other))

    def read(self, metadata: Metadata, settings: Settings) -> None:
        settings[self.name] = metadata.get(self.key, int) // max(1, settings[self.other])


@dataclass(frozen=True)
class Always(Rule):
    """The key has one value for this class. Without it, llama.cpp takes `default`."""

    key: str
    value: Any
    default: Any = REQUIRED

    def write(self, config: Any, metadata: Metadata) -> None:
        if self.value != self.default:
            metadata.values[self.key] = self.value

    def read(self, metadata: Metadata, settings: Settings) -> None:
        if (found := metadata.get(self.key, type(self.value), self.default)) != self.value:
            raise UnsupportedError(f"its {metadata.name(self.key)} is {found}, and qcompile reads only {self.value}")


@dataclass(frozen=True)
class Unused(Rule):
    """The key changes no logit. `value` is for one that llama.cpp requires all the same."""

    key: str
    value: int | None = None

    def write(self, config: Any, metadata: Metadata) -> None:
        if self.value is not None:
            metadata.values[self.key] = self.value

    def read(self, metadata: Metadata, settings: Settings) -> None:
        metadata.taken.add(self.key)


@dataclass(frozen=True)
class Fixed(Rule):
    """What llama.cpp always applies, where the config class has another default."""

    settings: Mapping[str, Any]

    def read(self, metadata: Metadata, settings: Settings) -> None:
        settings |= self.settings


@dataclass(frozen=True)
class Equal(Rule):
    """llama.cpp has one number for two fields, of which an earlier rule reads the second."""

    name: str
    other: str

    def read(self, metadata: Metadata, settings: Settings) -> None:
        settings[self.name] = settings[self.other]


@dataclass(frozen=True)
class Has(Rule):
    """A field says whether the model has a tensor."""

    name: str
    tensor: str
    values: tuple[Any, Any] = (False, True)  # without it, and with it

    def read(self, metadata: Metadata, settings: Settings) -> None:
        settings[self.name] = self.values[metadata.shape(self.tensor) is not None]


@dataclass(frozen=True)
class Switch(Rule):
    """A key that is true by default chooses between two values of a field."""

    key: str
    name: str
    values: tuple[Any, Any]  # if false, and if true

    def write(self, config: Any, metadata: Metadata) -> None:
        metadata.values[self.key] = setting(config, self.name) == self.values[True]

    def read(self, metadata: Metadata, settings: Settings) -> None:
        settings[self.name] = self.values[metadata.get(self.key, bool, True)]


class Depth(Rule):
    """The count of layers. A file's count includes those that draft further tokens, which no class runs."""

    def write(self, config: Any, metadata: Metadata) -> None:
        metadata.values[Keys.LLM.BLOCK_COUNT] = config.num_hidden_layers

    def read(self, metadata: Metadata, settings: Settings) -> None:
        count = metadata.get(Keys.LLM.BLOCK_COUNT, int) - metadata.get(Keys.LLM.NEXTN_PREDICT_LAYERS, int, 0)
        held = {layer_of(name) for name in metadata.shapes} - {None}
        if not 0 < count <= len(held):
            raise QCompileError(
                f"its {metadata.name(Keys.LLM.BLOCK_COUNT)} gives {count} layers, and it has {len(held)}"
            )
        settings["num_hidden_layers"] = count
        drafting = range(count, metadata.get(Keys.LLM.BLOCK_COUNT, int))
        metadata.taken.update(name for name in metadata.shapes if layer_of(name) in drafting)


@dataclass(frozen=True)
class KeyHeads(Rule):
    """The count of key heads. With `other`, each layer has its own, and those with none are of that kind."""

    name: str = "num_key_value_heads"
    other: str | None = None

    def write(self, config: Any, metadata: Metadata) -> None:
        count = setting(config, self.name)
        by_layer = self.other and [count * (kind == FULL) for kind in config.layer_types]
        metadata.values[Keys.Attention.HEAD_COUNT_KV] = by_layer or count

    def read(self, metadata: Metadata, settings: Settings) -> None:
        key, heads = Keys.Attention.HEAD_COUNT_KV, settings["num_attention_heads"]
        if self.other:
            counts = metadata.each(key, int, settings["num_hidden_layers"])
            settings["layer_types"] = [FULL if count else self.other for count in counts]
        settings[self.name] = count = (max(counts) or heads) if self.other else metadata.get(key, int, heads)
        if not count or heads % count:
            raise QCompileError(f"its {metadata.name(key)} is {count}, which does not divide its {heads} heads")


@dataclass(frozen=True)
class Pattern(Rule):
    """The key flags each layer of one `kind`. Without flags, one layer in each `period` has full attention.

    A `period` of 0 is for an architecture that needs the flags.
    """

    period: int
    kind: str = SLIDING
    key: str = Keys.Attention.SLIDING_WINDOW_PATTERN
    period_key: str = Keys.Attention.SLIDING_WINDOW_PATTERN

    def write(self, config: Any, metadata: Metadata) -> None:
        flags = [kind == self.kind for kind in config.layer_types]
        period = (*flags, False).index(False) + 1
        if flags != _periodic(period, len(flags)) or not self.period:
            metadata.values[self.key] = flags
        elif period != self.period or self.key != self.period_key:  # older builds of llama.cpp read only a period
            metadata.values[self.period_key] = period

    def read(self, metadata: Metadata, settings: Settings) -> None:
        count = settings["num_hidden_layers"]
        metadata.taken.add(self.period_key)
        if isinstance(metadata.values.get(self.key), list):
            flags = metadata.each(self.key, bool, count)
        else:
            flags = _periodic(metadata.get(self.period_key, int, self.period), count)
        settings["layer_types"] = [self.kind if flag else FULL for flag in flags]


def _periodic(period: int, count: int) -> list[bool]:
    return [not period or (layer + 1) % period != 0 for layer in range(count)]


@dataclass(frozen=True)
class QueryScale(Rule):
    """No key holds the number whose root divides queries. It is a head's size, except in the model of one depth."""

    name: str
    depth: int  # at which it is the width over the count of heads

    def read(self, metadata: Metadata, settings: Settings) -> None:
        share = settings["hidden_size"] // settings["num_attention_heads"]
        settings[self.name] = share if settings["num_hidden_layers"] == self.depth else settings["head_dim"]


class HeadSize(Rule):
    """Heads may have any size. Without this rule, llama.cpp needs them to add up to the model's width."""

    def read(self, metadata: Metadata, settings: Settings) -> None:
        metadata.taken.add(Keys.Attention.KEY_LENGTH)
        settings["head_dim"] = head_size(metadata)


class Latents(Rule):
    """The sizes of latent attention's heads. They have keys of their own if the file splits `attn_kv_b` by head."""

    def write(self, config: Any, metadata: Metadata) -> None:
        metadata.values[Keys.Attention.HEAD_COUNT_KV] = config.num_attention_heads
        metadata.values[Keys.Attention.KEY_LENGTH] = config.qk_nope_head_dim + config.qk_rope_head_dim
        metadata.values[Keys.Attention.VALUE_LENGTH] = config.v_head_dim

    def read(self, metadata: Metadata, settings: Settings) -> None:
        keys, heads = Keys.Attention, settings["num_attention_heads"]
        rotated = metadata.get(Keys.Rope.DIMENSION_COUNT, int)
        whole = metadata.get(keys.KEY_LENGTH_MLA, int, metadata.get(keys.KEY_LENGTH, int))
        values = metadata.get(keys.VALUE_LENGTH_MLA, int, metadata.get(keys.VALUE_LENGTH, int))
        metadata.taken.add(keys.HEAD_COUNT_KV)
        settings |= {"qk_rope_head_dim": rotated, "qk_nope_head_dim": whole - rotated, "v_head_dim": values}
        settings["num_key_value_heads"] = heads


class HeadsByKind(Rule):
    """Sliding and full layers each have their own size of head and count of key heads. Full ones may lack values."""

    def write(self, config: Any, metadata: Metadata) -> None:
        keys = Keys.Attention.KEY_LENGTH_SWA, Keys.Attention.VALUE_LENGTH_SWA, Keys.Rope.DIMENSION_COUNT_SWA
        metadata.values.update(dict.fromkeys(keys, of_kind(config, SLIDING).head_dim))
        counts = [of_kind(config, kind).num_key_value_heads for kind in config.layer_types]
        metadata.values[Keys.Attention.HEAD_COUNT_KV] = counts

    def read(self, metadata: Metadata, settings: Settings) -> None:
        keys, kinds = Keys.Attention, settings["layer_types"]
        counts = dict(zip(kinds, metadata.each(keys.HEAD_COUNT_KV, int, len(kinds)), strict=True))
        full = {"head_dim": metadata.get(keys.KEY_LENGTH, int), "num_key_value_heads": counts.get(FULL)}
        settings["per_layer_config"] = {layer: full for layer, kind in enumerate(kinds) if kind == FULL}
        settings["head_dim"] = metadata.get(keys.KEY_LENGTH_SWA, int)
        settings["num_key_value_heads"] = counts.get(SLIDING, counts.get(FULL))
        roles = [role_of(name) for name in metadata.shapes]
        settings["attention_k_eq_v"] = roles.count("attn_v.weight") < roles.count("attn_k.weight")


class SharedKeys(Rule):
    """The last layers may use earlier layers' keys and values, and then may have MLPs of twice the width."""

    def write(self, config: Any, metadata: Metadata) -> None:
        metadata.values[Keys.Attention.SHARED_KV_LAYERS] = config.num_kv_shared_layers
        wide = config.num_kv_shared_layers * config.use_double_wide_mlp
        factors = [1] * (config.num_hidden_layers - wide) + [2] * wide
        metadata.values[Keys.LLM.FEED_FORWARD_LENGTH] = [factor * config.intermediate_size for factor in factors]

    def read(self, metadata: Metadata, settings: Settings) -> None:
        kinds, shared = settings["layer_types"], metadata.get(Keys.Attention.SHARED_KV_LAYERS, int, 0)
        own = len(kinds) - shared
        if own < 2 or (shared and kinds[own - 2 : own] != [SLIDING, FULL]):
            raise UnsupportedError("the last two layers with keys of their own are not a sliding and then a full one")
        widths = metadata.each(Keys.LLM.FEED_FORWARD_LENGTH, int, len(kinds))
        settings |= {"num_kv_shared_layers": shared, "intermediate_size": widths[0]}
        settings["use_double_wide_mlp"] = widths[-1] != widths[0]
        spare = (f"blk.{layer}.attn_{x}.weight" for layer in range(own, len(kinds)) for x in ("k", "k_norm", "v"))
        metadata.taken.update(spare)
