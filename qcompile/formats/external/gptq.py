"""Read and write GPTQ. Codes are packed down each column of the transposed weight. Version 1 stores `zero - 1`."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from qcompile.formats.external.checkpoint import Checkpoint, encoding_of, g_idx, packed_layer, unpack
from qcompile.formats.external.encoding_limits import IntLimits
from qcompile.formats.external.limits import Limits
from qcompile.formats.external.reading import Reader
from qcompile.formats.external.settings import Settings
from qcompile.formats.external.sites import Site
from qcompile.formats.external.skeleton import Skeleton
from qcompile.formats.external.words import from_words, in_float16, order_of, word_bytes
from qcompile.formats.external.writing import Writer
from qcompile.formats.pretrained.tensors import FLOATS, Tensors
from qcompile.ir.encodings import IntEncoding, Zero
from qcompile.ir.encodings.bits import to_words, word_count
from qcompile.ir.layers import QuantizedLayer

_BITS = (2, 3, 4, 8)


class GptqReader(Reader):
    marker, halves_experts = "qweight", True

    def check_settings(self) -> None:
        key = "checkpoint_format" if "checkpoint_format" in self.settings.data else "format"
        self.is_version_1 = self.settings.one_of(key, ("gptq", "gptq_v2"), "gptq") == "gptq"
        self.settings.one_of("is_marlin_format", (False,), False)
        self.settings.one_of("pack_dtype", ("int32",), "int32")
        self.settings.one_of("bits", _BITS)
        for key in ("adapter", "rotation"):
            self.settings.one_of(key, (None,))

    def _settings_of(self, name: str) -> Settings:
        """A layer's settings, as overridden by the first expression of `dynamic` that matches it."""
        settings, names = self.settings, self.skeleton.names_of(name)
        for pattern, changes in settings.parts("dynamic").items():
            if not pattern.startswith("-:") and any(settings.matches(pattern.removeprefix("+:"), x) for x in names):
                return Settings(settings.data | changes.data, changes.path)
        return settings

    def layer(self, name: str, site: Site) -> QuantizedLayer:
        bits = (settings := self._settings_of(name)).one_of("bits", _BITS)
        return gptq_layer(self.tensors, name, site, bits, settings, is_version_1=self.is_version_1)


def gptq_layer(
    tensors: Tensors, name: str, site: Site, bits: int, settings: Settings, *, is_version_1: bool
) -> QuantizedLayer:
    rows, columns, group_size = site.rows, site.columns, settings.group_size(site.columns, -1)
    groups = -(-columns // group_size)
    words = tensors.take(f"{name}.qweight", (word_count(columns, bits), rows), [torch.int32])
    scales = tensors.take(f"{name}.scales", (groups, rows), FLOATS)
    zeros = tensors.take(f"{name}.qzeros", (groups, word_count(rows, bits)), [torch.int32])
    order = None
    if f"{name}.g_idx" in tensors or settings.get("desc_act", bool, False):
        g_idx = tensors.take(f"{name}.g_idx", [columns], (torch.int32, torch.int64)).load()
        order = order_of(g_idx, group_size, f"{name}.g_idx")

    def zero_points() -> Tensor:
        if not is_version_1:
            return from_words(zeros.load(), bits, rows).T
        if 32 % bits:
            return (from_words(zeros.load(), bits, rows).T + 1) & 2**bits - 1
        # GPTQModel takes the ones from the whole word, so a zero point of 0 has borrowed from its neighbour.
        return from_words(zeros.load() + to_words(torch.ones(32 // bits), bits), bits, rows).T

    is_symmetric = settings.get("sym", bool, True) and bool((zero_points() == 2 ** (bits - 1)).all())
    zero = Zero.IMPLIED if is_symmetric else Zero.INTEGER
    stored = IntEncoding(rows, columns, bits, group_size, zero, scales.type.dtype)
    return packed_layer(
        stored, lambda: stored.with_codes(word_bytes(words.load().T), scales.load().T, zero_points()), order
    )


class GptqWriter(Writer):
    halves_experts = True
    limits = Limits(
        (IntLimits(bits=_BITS, whole_words=True, served_bits=(4, 8)),),
        one_scheme=True,
        transposed=True,
        g_idx=True,
        readers="GPTQModel, and transformers with it",
    )

    def layer_tensors(self, name: str, checkpoint: Checkpoint, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        layer = checkpoint.layers[name]
        (codes, scales, zeros), bits = unpack(layer), encoding_of(layer).bits
        yield "qweight", to_words(codes, bits).T
        yield "qzeros", to_words(zeros.T - int(not checkpoint.has_zero_points), bits)
        yield "scales", in_float16(scales, name).T
        yield "g_idx", g_idx(layer)

    def quantization_config(self, checkpoint: Checkpoint, skeleton: Skeleton) -> dict[str, Any]:
        # Version 1 cannot hold a zero point of 0 safely, and GPTQModel refuses such files from us.
        is_asymmetric, excluded = checkpoint.has_zero_points, exclusions(checkpoint, skeleton)
        blocks = {re.split(r"\.\d+\.", name)[0] for name in checkpoint.layers}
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
            **({"modules_in_block_to_quantize": [_listed(checkpoint, skeleton)]} if excluded else {}),
            **({"block_name_to_quantize": blocks.pop()} if len(blocks) == 1 else {}),  # for transformers
        }


def _listed(checkpoint: Checkpoint, skeleton: Skeleton) -> list[str]:
    """The quantized layers, for transformers and vLLM. Those of experts are named within their block, and only once."""
    names: list[str] = []
    for layer in checkpoint.layers:
        known = dict.fromkeys((layer, skeleton.stored_layer(layer)))
        names += [re.sub(r".*?\.\d+\.", "", x, count=1) for x in known] if checkpoint.sites[layer].stack else known
    # vLLM has its own names for some modules, such as "mixer" for "mamba", and looks for these within them.
    floats = skeleton.float_linears(checkpoint)
    lasts = {name.rpartition(".")[2] for name, site in checkpoint.sites.items() if name in names and not site.stack}
    names += [] if skeleton.has_towers else [last for last in sorted(lasts) if not any(last in x for x in floats)]
    return list(dict.fromkeys(names))


def exclusions(checkpoint: Checkpoint, skeleton: Skeleton) -> dict[str, Any]:
    """The setting that lists the float layers for GPTQModel, which would otherwise run them on empty codes."""
    heads = {known for name, site in checkpoint.sites.items() if site.is_table for known in skeleton.names_of(name)}
    floats = [f"{re.escape(name)}$" for name in skeleton.float_linears(checkpoint) if name not in heads]
    patterns = floats + skeleton.float_towers(checkpoint)
    return {"dynamic": {f"-:{pattern}": {} for pattern in patterns}} if patterns else {}
