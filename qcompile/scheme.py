"""What to quantize to: the `Scheme` and its named presets."""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Literal

from qcompile.errors import QCompileError, suggest

FLOAT_BITS = 16
"""As a bit width: leave the tensor in the model's own float type."""

TRELLIS_BITS = range(2, 7)


@dataclass(frozen=True)
class Scheme:
    """Bit widths and grouping.

    Args:
        bits: 1 to 8 for each weight of a linear.
        group_size: how many consecutive input channels share a scale; `None` or -1 for one group a row. A row's last
            group may be short.
        symmetric: store no zero points.
        activation_bits: 8 or 4 to round each linear's input as the model runs; 16 leaves it in float.
        activation_group_size: how many of those inputs share a scale; `None` or -1 for one scale a token.
        kv_bits: 8 or 4 for the KV cache of a language model; 16 keeps the model's own type.
        head_bits: for embedding tables and the output head. 16 leaves them in float. "auto" is 8, but given data it
            stores a large head and its token table in tiers, with about 1.5 bits more than `bits`.
        encoding: "int" for evenly spaced levels, or "trellis" for trellis codes, which have 2 to 6 bits, no zero points
            and less error. "auto" takes the trellis at 2 and 3 bits and under `size`, where nothing calls for integers.
    """

    bits: int = 4
    group_size: int | None = 64
    _: KW_ONLY
    symmetric: bool = False
    activation_bits: int = FLOAT_BITS
    activation_group_size: int | None = None
    kv_bits: int = FLOAT_BITS
    head_bits: int | Literal["auto"] = "auto"
    encoding: Literal["auto", "int", "trellis"] = "auto"

    def __post_init__(self) -> None:
        for name in ("group_size", "activation_group_size"):
            if type(size := getattr(self, name)) is int and size == -1:
                object.__setattr__(self, name, None)
        self._require("bits", _one_of(self.bits, *range(1, 9)), "from 1 to 8 (the preset 'float' quantizes nothing)")
        self._require("group_size", _is_group(self.group_size), "positive, or None or -1 for one group a row")
        self._require("symmetric", isinstance(self.symmetric, bool), "True or False")
        self._require("activation_bits", _one_of(self.activation_bits, 4, 8, FLOAT_BITS), "4, 8 or 16")
        self._require("activation_group_size", _is_group(self.activation_group_size), "positive, or None")
        self._require("kv_bits", _one_of(self.kv_bits, 4, 8, FLOAT_BITS), "4, 8 or 16")
        head_is_valid = self.head_bits == "auto" or _one_of(self.head_bits, *range(1, 9), FLOAT_BITS)
        self._require("head_bits", head_is_valid, "'auto', 1 to 8, or 16 for float")
        self._require("encoding", self.encoding in ("auto", "int", "trellis"), "'auto', 'int' or 'trellis'")
        self._require("bits", self.encoding != "trellis" or self.bits in TRELLIS_BITS, "from 2 to 6 for the trellis")

    def _require(self, field: str, holds: bool, expected: str) -> None:
        if not holds:
            raise QCompileError(f"{field}={getattr(self, field)!r} is not possible: {field} must be {expected}.")

    def __str__(self) -> str:
        groups = f"g{self.group_size}" if self.group_size else "per-row"
        levels = "trellis" if self.encoding == "trellis" else "sym" if self.symmetric else "asym"
        weights = f"W{self.bits} {groups} {levels}"
        inputs = f"g{self.activation_group_size}" if self.activation_group_size else "per-token"
        return weights if self.activation_bits == FLOAT_BITS else f"{weights}, A{self.activation_bits} {inputs}"


def _one_of(value: object, *allowed: int) -> bool:
    return type(value) is int and value in allowed


def _is_group(value: object) -> bool:
    return value is None or (type(value) is int and value > 0)


_integers = partial(Scheme, encoding="int")
PRESETS: dict[str, Scheme | None] = {
    **{f"W{bits}A16": _integers(bits, 128, symmetric=True) for bits in range(2, 9)},
    "W4A16_ASYM": _integers(4, 128),
    "W8A8": _integers(8, None, symmetric=True, activation_bits=8),
    "W4A8": _integers(4, 128, symmetric=True, activation_bits=8),
    "W4A4KV4": _integers(4, 128, symmetric=True, activation_bits=4, kv_bits=4),
    "float": None,
}


def resolve_scheme(scheme: Scheme | str) -> Scheme | None:
    """The scheme that a caller's argument stands for. `None` is the `float` preset, which quantizes nothing."""
    resolved: Scheme | None
    if isinstance(scheme, Scheme):
        resolved = scheme
    elif not isinstance(scheme, str):
        raise QCompileError(f"A scheme is a qcompile.Scheme or a preset's name, not {scheme!r}.")
    elif scheme in PRESETS:
        resolved = PRESETS[scheme]
    else:
        raise QCompileError(f"There is no preset {scheme!r}. {suggest(scheme.upper(), PRESETS)}")
    if resolved and resolved.activation_group_size and resolved.activation_bits == FLOAT_BITS:
        raise QCompileError("activation_group_size is for rounded activations. Set activation_bits to 8 or 4 with it.")
    return resolved
