"""RoPE's settings in both directions. transformers computes the frequencies, and the file states what gives them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import gguf
import numpy
import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.formats.external.gguf.metadata import REQUIRED, Metadata, agree
from qcompile.formats.external.gguf.rules import FULL, SLIDING, Rule, Settings, head_size, of_kind, setting
from qcompile.formats.external.settings import UnsupportedError

_Keys, _Tensor = gguf.Keys.Rope, gguf.MODEL_TENSOR
FACTOR_TENSORS = _FACTORS, _SHORT, _LONG = tuple(
    f"{gguf.TENSOR_NAMES[x]}.weight"
    for x in (_Tensor.ROPE_FREQS, _Tensor.ROPE_FACTORS_SHORT, _Tensor.ROPE_FACTORS_LONG)
)
_THETA, _ORIGINAL, _PARTIAL = "rope_theta", "original_max_position_embeddings", "partial_rotary_factor"
_USUAL_THETA = 10000.0
_STILL = 1e30  # the factor of a pair of channels that is not rotated
# llama.cpp's converter notes these settings of YaRN, and its gain. llama.cpp applies the usual values all the same.
_NOTED = {
    "beta_fast": (_Keys.SCALING_YARN_BETA_FAST, 32.0),
    "beta_slow": (_Keys.SCALING_YARN_BETA_SLOW, 1.0),
    "truncate": ("{arch}.rope.scaling.yarn_truncate", True),
}


@dataclass(frozen=True)
class Rope(Rule):
    """The rule for `rope_parameters`. Every architecture of llama.cpp has linear scaling and YaRN."""

    factors: bool = False  # it takes a factor for each frequency
    needs_factors: bool = False
    long_rope: bool = False
    partial: bool = False  # it can rotate a part of each head
    sliding: Literal["own", "same"] | None = None  # the base of sliding layers, if they are not scaled
    sections: bool = False  # it divides the frequencies among a picture's three axes
    scales_scores: bool = False  # YaRN's factor goes on the whole of attention's scores
    more: Mapping[str, str] = field(default_factory=dict)  # the key of each further number

    def write(self, config: Any, metadata: Metadata) -> None:
        values, (config, kind, rope) = metadata.values, _of_kind(config, FULL)
        frequencies, gain = _frequencies(config, kind, rope, 1)
        values[_Keys.FREQ_BASE], values[_Keys.DIMENSION_COUNT] = float(rope[_THETA]), 2 * len(frequencies)
        values |= {key: float(rope[name]) for name, key in self.more.items() if name in rope}
        if self.sections:  # text has one position on all axes, so any sections that leave no frequency out will do
            values[_Keys.DIMENSION_SECTIONS] = [(len(frequencies) + x) // 3 for x in (2, 1, 0)] + [0]
        if self.sliding:
            values[_Keys.FREQ_BASE_SWA] = float(config.rope_parameters.get(SLIDING, rope)[_THETA])
        if (scaling := rope["rope_type"]) in ("linear", "yarn"):
            factor = float(rope["factor"] or config.max_position_embeddings / rope[_ORIGINAL])
            values[_Keys.SCALING_TYPE], values[_Keys.SCALING_FACTOR] = scaling, factor
        if scaling == "yarn":
            values[_Keys.SCALING_ORIG_CTX_LEN] = int(rope[_ORIGINAL])
            if self.scales_scores:
                values[_Keys.SCALING_YARN_LOG_MUL] = 0.1 * (rope.get("mscale_all_dim") or 1)
            elif not agree(gain, _yarn_gain(factor)):
                values[_Keys.SCALING_ATTN_FACTOR] = gain / _yarn_gain(factor)
        elif scaling == "longrope" and self.long_rope:
            values[_Keys.SCALING_TYPE], values[_Keys.SCALING_ORIG_CTX_LEN] = scaling, int(rope[_ORIGINAL])
            values[_SHORT], values[_LONG] = (list(map(float, rope[f"{x}_factor"])) for x in ("short", "long"))
            values[_Keys.SCALING_ATTN_FACTOR] = float(gain)
        elif scaling not in ("default", "linear") and self.factors:
            values[_FACTORS] = (_plain(rope[_THETA], len(frequencies)) / frequencies).clamp(max=_STILL).tolist()
        if self.needs_factors:
            values.setdefault(_FACTORS, [1.0] * len(frequencies))

    def read(self, metadata: Metadata, settings: Settings) -> None:
        size = settings.get("qk_rope_head_dim") or head_size(metadata)
        rotated = metadata.get(_Keys.DIMENSION_COUNT, int, size) if self.partial else size
        if not 0 < rotated <= size:
            raise QCompileError(f"its {metadata.name(_Keys.DIMENSION_COUNT)} is {rotated}, and its heads have {size}")
        theta = metadata.get(_Keys.FREQ_BASE, float, _USUAL_THETA)
        if theta <= 1:
            raise QCompileError(f"its {metadata.name(_Keys.FREQ_BASE)} is {theta}, which is not above 1")
        rope = {_THETA: theta} | self._scaling(metadata, theta, rotated // 2, settings["max_position_embeddings"])
        rope |= {name: metadata.get(key, float, 0.0) for name, key in self.more.items()}
        if self.partial:
            share = rotated / size
            rope[_PARTIAL] = share if int(size * share) == rotated else math.nextafter(share, 1)
        if self.sections:
            metadata.taken.add(_Keys.DIMENSION_SECTIONS)
            rope["mrope_section"] = [(rotated // 2 + x) // 3 for x in (2, 1, 0)]
        if self.sliding:
            base = metadata.get(_Keys.FREQ_BASE_SWA, float, _USUAL_THETA) if self.sliding == "own" else theta
            rope = {FULL: rope, SLIDING: {"rope_type": "default", _THETA: base}}
        settings["rope_parameters"] = rope

    def _scaling(self, metadata: Metadata, theta: float, pairs: int, context: int) -> Settings:
        scaling = metadata.get(_Keys.SCALING_TYPE, str, "linear")
        if scaling not in ("none", "linear", "yarn", "longrope"):
            raise UnsupportedError(f"its {metadata.name(_Keys.SCALING_TYPE)} is {scaling!r:.60}, which is not known")
        factor = metadata.get(_Keys.SCALING_FACTOR, float, metadata.get("{arch}.rope.scale_linear", float, 1.0))
        original = metadata.get(_Keys.SCALING_ORIG_CTX_LEN, int, 0) or context
        if scaling == "yarn":
            return {"rope_type": scaling, "factor": factor or 1.0, _ORIGINAL: original} | self._yarn(metadata, factor)
        if scaling != "none" and factor not in (0, 1):
            if self.scales_scores:
                raise UnsupportedError("its RoPE is scaled linearly, for which llama.cpp would scale its scores too")
            return {"rope_type": "linear", "factor": factor}
        if self.long_rope and _LONG in metadata.values:
            short, long = (_factors(metadata, name, pairs) for name in (_SHORT, _LONG))
            return _long_rope(short, long, original, context, metadata.get(_Keys.SCALING_ATTN_FACTOR, float, 1.0))
        if self.factors and _FACTORS in metadata.values:
            factors = _factors(metadata, _FACTORS, pairs)
            named = _proportional(factors) or _llama3(factors, theta)
            return named or _long_rope(factors, factors, context, context, 1.0)
        return {"rope_type": "default"}

    def _yarn(self, metadata: Metadata, factor: float) -> Settings:
        rope = {name: metadata.get(key, type(usual), usual) for name, (key, usual) in _NOTED.items()}
        if noted := metadata.get(_Keys.SCALING_YARN_ATTN_FACTOR, float, None):
            rope["attention_factor"] = noted
        multiplier = metadata.get(_Keys.SCALING_YARN_LOG_MUL, float, REQUIRED if self.scales_scores else 0.0)
        if self.scales_scores:
            return rope | dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * multiplier, 6))
        if multiplier:
            return rope | {"mscale": 1.0, "mscale_all_dim": multiplier}
        if self.sliding != "own" and (gain := metadata.get(_Keys.SCALING_ATTN_FACTOR, float, None)):
            return rope | {"attention_factor": gain * _yarn_gain(factor)}  # llama.cpp gives it to sliding layers too
        return rope


def rotates_alike(config: Any, other: Any) -> bool:
    """Whether two configs give the same frequencies and the same gain, in each kind of layer and at any length."""
    kinds = set(getattr(config, "layer_types", None) or ()) & config.rope_parameters.keys()
    for kind in kinds or [FULL]:
        sides = _of_kind(config, kind), _of_kind(other, kind)
        switch = sides[0][2].get(_ORIGINAL, 1)
        for length in (1, switch, switch + 1, 2 * config.max_position_embeddings):
            (own, own_gain), (theirs, their_gain) = (_frequencies(*side, length) for side in sides)
            if not agree([*own.tolist(), float(own_gain)], [*theirs.tolist(), float(their_gain)]):
                return False
    return True


def _of_kind(config: Any, kind: str) -> tuple[Any, str | None, Settings]:
    """The config and the parameters for one kind of layer, and that kind if RoPE differs by kind."""
    if kind not in config.rope_parameters:
        return config, None, config.rope_parameters
    return of_kind(config, kind), kind, config.rope_parameters[kind]


def _frequencies(config: Any, kind: str | None, rope: Settings, length: int) -> tuple[Tensor, float]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if rope["rope_type"] == "default":
        return _plain(rope[_THETA], int(setting(config, "head_dim") * rope.get(_PARTIAL, 1)) // 2), 1.0
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, seq_len=length, layer_type=kind)


def _plain(theta: float, pairs: int) -> Tensor:
    return 1.0 / theta ** (torch.arange(pairs) / pairs)  # rounded as in transformers, so that a factor of 1 is exact


def _yarn_gain(factor: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1))


def _factors(metadata: Metadata, name: str, pairs: int) -> list[float]:
    if len(metadata.values.get(name, ())) != pairs or not all(factors := metadata.each(name, float, pairs)):
        raise QCompileError(f"its {name} must hold {pairs} positive factors")
    return factors


def _long_rope(short: list[float], long: list[float], original: int, context: int, gain: float) -> Settings:
    factors = {"short_factor": short, "long_factor": long, "attention_factor": gain}
    return {"rope_type": "longrope", "factor": max(1.0, context / original), _ORIGINAL: original} | factors


def _proportional(factors: list[float]) -> Settings | None:
    """The parameters under which the first pairs of channels rotate as usual and the rest stand still, if they do."""
    moving = factors.count(1)
    if not agree(factors, [1.0] * moving + [_STILL] * (len(factors) - moving)):
        return None
    share = moving / len(factors)
    return {"rope_type": "default"} if share == 1 else {"rope_type": "proportional", _PARTIAL: share}


def _llama3(factors: list[float], theta: float) -> Settings | None:
    """Find the parameters of "llama3" that give these factors, if any do.

    Between its two limits, `1 / factor` is linear in the frequency. Two factors from there determine the line.
    """
    turns, inverses = _plain(theta, len(factors)).double().numpy() / (2 * math.pi), 1 / numpy.array(factors)
    least = inverses.min()
    if (between := (inverses > least * 1.0001) & (inverses < 0.9999)).sum() < 2:
        return None
    slope, start = numpy.polyfit(turns[between], inverses[between], 1)
    if slope <= 0 or start >= least or not numpy.allclose((start + slope * turns).clip(least, 1), inverses, 5e-6, 0):
        return None
    original = max(1, round(slope / (least - start)))
    low, high = (round(float(original * (x - start) / slope), 5) for x in (least, 1))
    limits = {"low_freq_factor": low, "high_freq_factor": high, _ORIGINAL: original}
    return {"rope_type": "llama3", "factor": round(float(1 / least), 5)} | limits
