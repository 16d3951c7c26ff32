"""Read and write AWQ's `gemm`: 4-bit codes packed along each row of the transposed weight, a word's even ones first."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.formats.external.checkpoint import Checkpoint, packed_layer, unpack
from qcompile.formats.external.encoding_limits import IntLimits
from qcompile.formats.external.gptq import exclusions
from qcompile.formats.external.limits import Limits
from qcompile.formats.external.reading import Reader
from qcompile.formats.external.sites import Site
from qcompile.formats.external.skeleton import Skeleton
from qcompile.formats.external.words import from_words, in_float16
from qcompile.formats.external.writing import Writer
from qcompile.formats.pretrained.tensors import FLOATS, Tensors
from qcompile.ir.encodings import IntEncoding, Zero
from qcompile.ir.encodings.bits import to_words
from qcompile.ir.layers import QuantizedLayer
from qcompile.ir.program import Constant
from qcompile.system.transformers_private import awq_scaled_activation

_BITS = 4


class AwqReader(Reader):
    marker, halves_experts = "qweight", True

    def check_settings(self) -> None:
        for key in ("version", "format", "checkpoint_format"):
            self.settings.one_of(key, ("gemm",), "gemm")
        self.settings.one_of("bits" if "bits" in self.settings.data else "w_bit", (_BITS,))
        self.settings.one_of("backend", ("autoawq", "auto", "auto_trainable"), "auto")  # llm-awq packs otherwise

    def layer(self, name: str, site: Site) -> QuantizedLayer:
        group_size = self.settings.group_size(site.columns, self.settings.data.get("q_group_size"))
        return awq_layer(self.tensors, name, site, _BITS, group_size)

    def layers(self) -> dict[str, QuantizedLayer]:
        layers = super().layers()
        for key, name in _activation_scales(self.skeleton, self.sites).items():
            if key in self.tensors:
                scales = self.tensors.take(key, [self.sites[name].columns], FLOATS)
                if not (values := scales.load()).isfinite().all() or not values.all():
                    raise QCompileError(f"{key} holds a value that is 0 or not finite")
                if (values != 1).any():
                    layers[name] = replace(layers.get(name) or self.float_layer(name), divisors=scales)
        return layers


def awq_layer(tensors: Tensors, name: str, site: Site, bits: int, group_size: int) -> QuantizedLayer:
    """Take one layer. AutoRound also packs other widths than 4 in this order."""
    rows, columns, groups = site.rows, site.columns, -(-site.columns // group_size)
    if rows % 8 or rows * bits % 32:
        raise QCompileError(f"{name} has {rows} outputs by its config, which do not fill its qweight's words")
    words = tensors.take(f"{name}.qweight", (columns, rows * bits // 32), [torch.int32])
    zeros = tensors.take(f"{name}.qzeros", (groups, rows * bits // 32), [torch.int32])
    scales = tensors.take(f"{name}.scales", (groups, rows), FLOATS)
    form = IntEncoding(rows, columns, bits, group_size, Zero.INTEGER, scales.type.dtype)

    def unpacked(stored: Constant) -> Tensor:
        return from_words(stored.load(), bits, rows).unflatten(1, (-1, 2, 4)).mT.flatten(1).T

    return packed_layer(form, lambda: form.pack(unpacked(words), scales.load().T, unpacked(zeros)))


class AwqWriter(Writer):
    halves_experts = True
    limits = Limits(
        (IntLimits(bits=(4,), whole_words=True, served_bits=(4,), served_zeros=(4,)),),
        one_scheme=True,
        divisors=True,
        readers="transformers and AutoAWQ",
    )

    def layer_tensors(self, name: str, checkpoint: Checkpoint, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        codes, scales, zeros = unpack(checkpoint.layers[name])
        yield "qweight", _packed(codes)
        yield "qzeros", _packed(zeros)
        yield "scales", in_float16(scales, name).T

    def other_tensors(self, checkpoint: Checkpoint, skeleton: Skeleton) -> dict[str, Tensor]:
        """The activation scales. They are written even if all are 1, or transformers leaves them uninitialized."""
        found = {}
        for key, name in _activation_scales(skeleton, checkpoint.sites).items():
            layer, ones = checkpoint.layers.get(name), torch.ones(checkpoint.sites[name].columns, dtype=skeleton.dtype)
            found[key] = layer.divisors.stored() if layer and layer.divisors else ones
        return found

    def quantization_config(self, checkpoint: Checkpoint, skeleton: Skeleton) -> dict[str, Any]:
        return {
            "quant_method": "awq",
            "version": "gemm",
            "bits": _BITS,
            "group_size": max(checkpoint.group_sizes().values()),
            "zero_point": True,
            "modules_to_not_convert": skeleton.float_linears(checkpoint),
            **exclusions(checkpoint, skeleton),
        }

    def unserved(self, checkpoint: Checkpoint, skeleton: Skeleton) -> Iterator[str]:
        yield from super().unserved(checkpoint, skeleton)
        if self.tensor_parallel > 1 and -1 in checkpoint.group_sizes().values():
            yield "vLLM cannot split AWQ with one group a row across GPUs: use group_size=32, 64 or 128"
        if _activation_scales(skeleton, checkpoint.sites):
            yield "vLLM has dropped the act.scales that AWQ has in this architecture: use 'compressed-tensors'"


def _activation_scales(skeleton: Skeleton, sites: Mapping[str, Site]) -> dict[str, str]:
    """Name the vectors that divide the output of an MLP's activation, each with the layer that reads that output."""
    if not (names := awq_scaled_activation(skeleton.model.config.model_type)):
        return {}
    last = {name.rpartition(".")[0]: name for name in sites}
    mlps = [mlp for mlp in last if f"{mlp}.{names['layer_before_act']}" in sites]
    return {f"{mlp}.{names['act']}.scales": last[mlp] for mlp in mlps}


def _packed(codes: Tensor) -> Tensor:
    return to_words(codes.T.unflatten(1, (-1, 4, 2)).mT.flatten(1), _BITS)
