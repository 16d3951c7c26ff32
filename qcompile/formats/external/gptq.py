"""GPTQ: codes packed down each column of the transposed weight. Version 1 stores each zero point less one."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from qcompile.formats.external.checkpoint import Checkpoint, Site, encoding_of, g_idx, packed_layer, unpack
from qcompile.formats.external.limits import Hazard, Limits
from qcompile.formats.external.settings import Settings
from qcompile.formats.external.skeleton import Skeleton, Source
from qcompile.formats.external.words import from_words, in_float16, order_of, word_bytes
from qcompile.formats.pretrained.tensors import FLOATS
from qcompile.ir.encodings import IntEncoding, Zero
from qcompile.ir.encodings.bits import to_words, word_count
from qcompile.ir.layers import QuantizedLayer

MARK = "qweight"
LIMITS = Limits(
    encodings=(IntEncoding,),
    bits=(2, 3, 4, 8),
    whole_words=True,
    one_scheme=True,
    transposed=True,
    hazards=frozenset({Hazard.G_IDX}),
    served_bits=(4, 8),
    readers="GPTQModel, and transformers with it",
)


def check(settings: Settings) -> str:
    _is_version_1(settings)
    settings.one_of("is_marlin_format", (False,), False)
    settings.one_of("pack_dtype", ("int32",), "int32")
    settings.one_of("bits", LIMITS.bits)
    for key in ("adapter", "rotation"):
        settings.one_of(key, (None,))
    return MARK


def _is_version_1(settings: Settings) -> bool:
    key = "checkpoint_format" if "checkpoint_format" in settings.data else "format"
    return settings.one_of(key, ("gptq", "gptq_v2"), "gptq") == "gptq"


def read(source: Source) -> dict[str, QuantizedLayer]:
    return {name: _layer(source, name, site) for name, site in source.marked(MARK).items()}


def _settings_of(source: Source, name: str) -> Settings:
    """A layer's settings, as overridden by the first expression of `dynamic` that matches it."""
    settings = source.settings
    for pattern, changes in settings.parts("dynamic").items():
        if not pattern.startswith("-:") and any(
            settings.matches(pattern.removeprefix("+:"), x) for x in source.skeleton.names_of(name)
        ):
            return Settings(settings.data | changes.data, changes.path)
    return settings


def _layer(source: Source, name: str, site: Site) -> QuantizedLayer:
    settings, tensors, rows, columns = _settings_of(source, name), source.tensors, site.rows, site.columns
    bits, group_size = settings.one_of("bits", LIMITS.bits), settings.group_size(columns, -1)
    groups = -(-columns // group_size)
    words = tensors.take(f"{name}.{MARK}", (word_count(columns, bits), rows), [torch.int32])
    scales = tensors.take(f"{name}.scales", (groups, rows), FLOATS)
    zeros = tensors.take(f"{name}.qzeros", (groups, word_count(rows, bits)), [torch.int32])
    order = None
    if f"{name}.g_idx" in tensors or settings.get("desc_act", bool, False):
        g_idx = tensors.take(f"{name}.g_idx", [columns], (torch.int32, torch.int64)).load()
        order = order_of(g_idx, group_size, f"{name}.g_idx")
    is_version_1 = _is_version_1(source.settings)

    def zero_points() -> Tensor:
        if not is_version_1:
            return from_words(zeros.load(), bits, rows).T
        if bits == 3:
            return (from_words(zeros.load(), bits, rows).T + 1) & 7
        # GPTQModel takes the ones from the whole word, so a zero point of 0 has borrowed from its neighbour.
        return from_words(zeros.load() + to_words(torch.ones(32 // bits), bits), bits, rows).T

    is_symmetric = settings.get("sym", bool, True) and bool((zero_points() == 2 ** (bits - 1)).all())
    zero = Zero.IMPLIED if is_symmetric else Zero.INTEGER
    stored = IntEncoding(rows, columns, bits, group_size, zero, scales.type.dtype)
    return packed_layer(
        stored, lambda: stored.with_codes(word_bytes(words.load().T), scales.load().T, zero_points()), order
    )


def _needs_version_2(checkpoint: Checkpoint) -> bool:
    """Whether there are zero points. Version 1 cannot hold 0 safely, and GPTQModel refuses such files from us."""
    return any(encoding_of(layer).zero is not Zero.IMPLIED for layer in checkpoint.layers.values())


def layer_tensors(name: str, checkpoint: Checkpoint, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    layer = checkpoint.layers[name]
    (codes, scales, zeros), bits = unpack(layer), encoding_of(layer).bits
    yield MARK, to_words(codes, bits).T
    yield "qzeros", to_words(zeros.T - int(not _needs_version_2(checkpoint)), bits)
    yield "scales", in_float16(scales, name).T
    yield "g_idx", g_idx(layer)


def exclusions(checkpoint: Checkpoint, skeleton: Skeleton) -> dict[str, Any]:
    """The setting by which GPTQModel knows the layers in float. Without it, it would run them on empty codes."""
    floats = [name for name, site in checkpoint.sites.items() if name not in checkpoint.layers and not site.is_table]
    unused = [name.removesuffix(".weight") for name in skeleton.unused() if skeleton.state[name].ndim == 2]
    floats += [known for name in unused for known in skeleton.names_of(name)] + checkpoint.carried_linears()
    return {"dynamic": {f"-:{re.escape(name)}$": {} for name in floats}} if floats else {}


def config(checkpoint: Checkpoint, skeleton: Skeleton) -> dict[str, Any]:
    is_asymmetric, excluded = _needs_version_2(checkpoint), exclusions(checkpoint, skeleton)
    return {
        "quant_method": "gptq",
        "checkpoint_format": "gptq_v2" if is_asymmetric else "gptq",
        "bits": encoding_of(next(iter(checkpoint.layers.values()))).bits,
        "group_size": max(checkpoint.group_sizes().values()),
        "sym": not is_asymmetric,
        "desc_act": any(layer.order is not None for layer in checkpoint.layers.values()),
        "lm_head": False,
        "pack_dtype": "int32",
        **excluded,
        **({"modules_in_block_to_quantize": [list(checkpoint.layers)]} if excluded else {}),  # for transformers
    }
