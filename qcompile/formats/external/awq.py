"""AWQ, version `gemm`: 4-bit codes packed along each row of the transposed weight, the even columns of a word first."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.formats.external.checkpoint import Checkpoint, Site, packed_layer, unpack
from qcompile.formats.external.gptq import exclusions
from qcompile.formats.external.limits import Limits
from qcompile.formats.external.settings import Settings
from qcompile.formats.external.skeleton import Skeleton, Source
from qcompile.formats.external.words import from_words, in_float16
from qcompile.formats.pretrained.tensors import FLOATS
from qcompile.ir.encodings import IntEncoding, Zero
from qcompile.ir.encodings.bits import to_words
from qcompile.ir.layers import QuantizedLayer
from qcompile.ir.program import Constant
from qcompile.system.transformers_private import awq_scaled_activation

MARK = "qweight"
LIMITS = Limits(
    encodings=(IntEncoding,),
    bits=(4,),
    whole_words=True,
    one_scheme=True,
    divisors=True,
    served_bits=(4,),
    served_zeros=(4,),
    readers="transformers and AutoAWQ",
)

_BITS, _PER_WORD = 4, 8


def check(settings: Settings) -> str:
    for key in ("version", "format", "checkpoint_format"):
        settings.one_of(key, ("gemm",), "gemm")
    settings.one_of("bits" if "bits" in settings.data else "w_bit", (_BITS,))
    settings.one_of("backend", ("autoawq", "auto", "auto_trainable"), "auto")  # llm-awq packs otherwise
    return MARK


def read(source: Source) -> dict[str, QuantizedLayer]:
    layers = {name: _layer(source, name, site) for name, site in source.marked(MARK).items()}
    for key, name in _activation_scales(source.skeleton, source.sites).items():
        if key in source.tensors:
            scales = source.tensors.take(key, [source.sites[name].columns], FLOATS)
            if not (values := scales.load()).isfinite().all() or not values.all():
                raise QCompileError(f"{key} holds a value that is 0 or not finite")
            if (values != 1).any():
                layer = layers.get(name) or QuantizedLayer(Constant.of(source.skeleton.state[f"{name}.weight"]))
                layers[name] = replace(layer, divisors=scales)
    return layers


def _activation_scales(skeleton: Skeleton, sites: Mapping[str, Site]) -> dict[str, str]:
    """The vectors by which readers divide the output of an MLP's activation, each with the layer that follows."""
    if not (names := awq_scaled_activation(skeleton.model.config.model_type)):
        return {}
    last = {name.rpartition(".")[0]: name for name in sites}
    mlps = [mlp for mlp in last if f"{mlp}.{names['layer_before_act']}" in sites]
    return {f"{mlp}.{names['act']}.scales": last[mlp] for mlp in mlps}


def other_tensors(checkpoint: Checkpoint, skeleton: Skeleton) -> dict[str, Tensor]:
    """The activation scales. They are written even if all are 1, or transformers leaves them uninitialized."""
    found = {}
    for key, name in _activation_scales(skeleton, checkpoint.sites).items():
        divisors = layer.divisors if (layer := checkpoint.layers.get(name)) else None
        found[key] = divisors.stored() if divisors else torch.ones(checkpoint.sites[name].columns, dtype=skeleton.dtype)
    return found


def _unpacked(words: Tensor) -> Tensor:
    return from_words(words, _BITS, words.shape[1] * _PER_WORD).unflatten(1, (-1, 2, 4)).mT.flatten(1).T


def _packed(codes: Tensor) -> Tensor:
    return to_words(codes.T.unflatten(1, (-1, 4, 2)).mT.flatten(1), _BITS)


def _layer(source: Source, name: str, site: Site) -> QuantizedLayer:
    tensors, rows, columns = source.tensors, site.rows, site.columns
    if rows % _PER_WORD:
        raise QCompileError(f"{name} has {rows} outputs by its config, which do not fill the words of {name}.{MARK}")
    group_size = source.settings.group_size(columns, source.settings.data.get("q_group_size"))
    groups = -(-columns // group_size)
    words = tensors.take(f"{name}.{MARK}", (columns, rows // _PER_WORD), [torch.int32])
    zeros = tensors.take(f"{name}.qzeros", (groups, rows // _PER_WORD), [torch.int32])
    scales = tensors.take(f"{name}.scales", (groups, rows), FLOATS)
    stored = IntEncoding(rows, columns, _BITS, group_size, Zero.INTEGER, scales.type.dtype)
    return packed_layer(stored, lambda: stored.pack(_unpacked(words.load()), scales.load().T, _unpacked(zeros.load())))


def layer_tensors(name: str, checkpoint: Checkpoint, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    codes, scales, zeros = unpack(checkpoint.layers[name])
    yield MARK, _packed(codes)
    yield "qzeros", _packed(zeros)
    yield "scales", in_float16(scales, name).T


def config(checkpoint: Checkpoint, skeleton: Skeleton) -> dict[str, Any]:
    return {
        "quant_method": "awq",
        "version": "gemm",
        "bits": _BITS,
        "group_size": max(checkpoint.group_sizes().values()),
        "zero_point": True,
        "modules_to_not_convert": skeleton.float_linears(checkpoint),
        **exclusions(checkpoint, skeleton),
    }
