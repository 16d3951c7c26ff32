"""What to quantize to: the `Scheme` and its named presets."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Literal, get_args

from qcompile.errors import QCompileError, suggest

FLOAT_BITS = 16
"""As a bit width: leave the tensor in the model's own float type."""

TRELLIS_BITS = range(2, 7)

EncodingName = Literal["auto", "int", "trellis", "fp8", "nvfp4", "mxfp4", "k", "iq4"]

FIXED_GROUPS = {
    "nvfp4": {4: 16},
    "mxfp4": {4: 32},
    "k": {2: 16, 3: 16, 4: 32, 5: 32, 6: 16},
    "iq4": {4: 32},
}
"""The encodings that define their own groups: the bit widths of each, with their group sizes."""


class _Default(int):
    """Marks an argument that was not given, and that therefore follows the encoding."""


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
            "fp8", "nvfp4" and "mxfp4" are small floats. "k" is GGUF's K-quants, of 2 to 6 bits, and "iq4" its IQ4
            types. With these five, `bits` and `group_size` default to the encoding's own. With "fp8", 8-bit
            activations are FP8 too.
        group_rows: for "fp8", how many consecutive rows share their scales; `None` or -1 for all of them.
    """

    bits: int = _Default(4)
    group_size: int | None = _Default(64)
    _: KW_ONLY
    symmetric: bool = False
    activation_bits: int = FLOAT_BITS
    activation_group_size: int | None = None
    kv_bits: int = FLOAT_BITS
    head_bits: int | Literal["auto"] = "auto"
    encoding: EncodingName = "auto"
    group_rows: int | None = 1

    def __post_init__(self) -> None:
        names = get_args(EncodingName)
        self._require("encoding", self.encoding in names, f"one of {', '.join(map(repr, names))}")
        is_fp8, groups = self.encoding == "fp8", FIXED_GROUPS.get(self.encoding, {})
        if isinstance(self.bits, _Default):
            object.__setattr__(self, "bits", 8 if is_fp8 else int(self.bits))
        widths = (8,) if is_fp8 else TRELLIS_BITS if self.encoding == "trellis" else tuple(groups)
        if widths:
            span = f"from {widths[0]} to {widths[-1]}" if len(widths) > 1 else widths[0]
            self._require("bits", _one_of(self.bits, *widths), f"{span} for encoding={self.encoding!r}")
        if isinstance(self.group_size, _Default):
            usual = groups[self.bits] if groups else None if is_fp8 else int(self.group_size)
            object.__setattr__(self, "group_size", usual)
        for name in ("group_size", "activation_group_size", "group_rows"):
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
        if groups:
            self._require(
                "group_size", self.group_size == groups[self.bits], f"{groups[self.bits]} for {self._weights}"
            )
        has_rows = _one_of(self.group_rows, 1) or (is_fp8 and _is_group(self.group_rows))
        self._require("group_rows", has_rows, "positive or None for encoding='fp8', and otherwise 1")
        self._require("group_size", bool(self.group_rows or not self.group_size), "None if group_rows is")
        self._require("activation_bits", not is_fp8 or self.activation_bits != 4, "8 or 16 for encoding='fp8'")

    def with_bits(self, bits: int) -> "Scheme":
        """This scheme at another width. Where its encoding lacks that width, K-quants or integers take its place."""
        groups = FIXED_GROUPS.get(self.encoding, {})
        if bits in groups:
            return replace(self, bits=bits, group_size=groups[bits])
        if self.is_gguf and bits in FIXED_GROUPS["k"]:
            return replace(self, bits=bits, group_size=FIXED_GROUPS["k"][bits], encoding="k")
        if self.is_gguf:  # whose integers have a scale for each 32
            return replace(self, bits=bits, group_size=32, symmetric=True, encoding="int")
        if groups or (self.encoding == "fp8" and bits != self.bits):
            return replace(self, bits=bits, group_size=Scheme().group_size, encoding="int", group_rows=1)
        lacks = self.encoding == "trellis" and bits not in TRELLIS_BITS
        return replace(self, bits=bits, encoding="int" if lacks else self.encoding)

    def as_int8(self) -> "Scheme":
        """Symmetric 8-bit integers on float inputs, for a layer that must stay accurate under this scheme."""
        return Scheme(
            8, Scheme().group_size if self.encoding == "fp8" else self.with_bits(8).group_size, symmetric=True
        )

    @property
    def is_gguf(self) -> bool:
        return self.encoding in ("k", "iq4")

    def _require(self, field: str, holds: bool, expected: str) -> None:
        if not holds:
            raise QCompileError(f"{field}={getattr(self, field)!r} is not possible: {field} must be {expected}.")

    @property
    def _weights(self) -> str:
        if self.encoding in FIXED_GROUPS:
            return {"k": f"Q{self.bits}_K", "iq4": "IQ4_XS"}.get(self.encoding, self.encoding.upper())
        groups = f"g{self.group_size}" if self.group_size else "per-row" if self.group_rows else "per-tensor"
        if self.encoding == "fp8":
            return f"FP8 {groups if self.group_rows in (1, None) else f'{self.group_rows}x{self.group_size or -1}'}"
        return (
            f"W{self.bits} {groups} {'trellis' if self.encoding == 'trellis' else 'sym' if self.symmetric else 'asym'}"
        )

    def __str__(self) -> str:
        weights = self._weights
        inputs = f"g{self.activation_group_size}" if self.activation_group_size else "per-token"
        kind = "-FP8" if self.encoding == "fp8" else self.activation_bits
        return weights if self.activation_bits == FLOAT_BITS else f"{weights}, A{kind} {inputs}"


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
    "FP8_DYNAMIC": Scheme(encoding="fp8", activation_bits=8),
    "FP8_BLOCK": Scheme(8, 128, encoding="fp8", group_rows=128, activation_bits=8, activation_group_size=128),
    "NVFP4A16": Scheme(encoding="nvfp4"),
    "MXFP4A16": Scheme(encoding="mxfp4"),
    **{f"Q{bits}_K": Scheme(bits, encoding="k") for bits in FIXED_GROUPS["k"]},
    "IQ4_XS": Scheme(encoding="iq4"),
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
