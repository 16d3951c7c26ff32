"""Read and write transformers' "fp8", which DeepSeek, Qwen and Mistral publish. `weight_scale_inv` multiplies."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qcompile.formats.external.checkpoint import Checkpoint, encoding_of
from qcompile.formats.external.encoding_limits import Fp8Limits, Share
from qcompile.formats.external.limits import Limits
from qcompile.formats.external.reading import Reader
from qcompile.formats.external.sites import Site
from qcompile.formats.external.skeleton import Skeleton
from qcompile.formats.external.small_floats import PER_TENSOR, Block, fp8_tensors, read_fp8, read_mxfp4
from qcompile.formats.external.writing import Writer
from qcompile.ir.encodings import Fp8Encoding
from qcompile.ir.layers import QuantizedLayer
from qcompile.ir.rounding import Rounding

_SCALE = "weight_scale_inv"
# What follows a layer's name in that of its scales: in transformers, for a stack, and in AutoFP8, Mistral and DeepSeek.
_SUFFIXES = (f".{_SCALE}", "_scale_inv", ".weight_scale", ".qscale_weight", ".scale")
_BLOCK = Block(128, 128)


class Fp8Reader(Reader):
    marker = _SCALE

    def check_settings(self) -> None:
        self.settings.one_of("fmt", ("e4m3",), "e4m3")
        self.settings.one_of("scale_fmt", ("float", "ue8m0"), "float")
        self.settings.one_of("activation_scheme", ("dynamic", "static"), "dynamic")
        self.has_fp4_experts = self.settings.one_of("expert_dtype", ("fp8", "fp4"), "fp8") == "fp4"
        sizes = self.settings.sizes("weight_block_size")
        self.block = Block(*sizes) if sizes else None
        self.leave_in_float("the inputs of FP8 layers", "transformers rounds them to FP8, but only on a GPU")

    def _suffix(self, layer: str) -> str:
        return next((x for x in _SUFFIXES if layer + x in self.tensors and layer + x not in self.skeleton.state), "")

    def is_packed(self, layer: str) -> bool:
        return bool(self._suffix(layer))

    def layer(self, name: str, site: Site) -> QuantizedLayer:
        scale, codes = self._suffix(name), "" if site.experts else ".weight"
        if self.has_fp4_experts and self.tensors.take(name + codes).type.dtype == torch.int8:
            return read_mxfp4(self.tensors, name, site, codes, scale)
        grid = self.tensors.take(name + scale).type.shape[bool(site.experts) :]
        is_whole = set(grid) <= {1} and (self.block is None or len(grid) < 2)
        return read_fp8(self.tensors, name, site, scale, PER_TENSOR if is_whole else self.block or _BLOCK)


@dataclass(frozen=True)
class _WholeBlocks(Fp8Limits):
    """On a CPU, transformers infers the block from the shapes. So it misreads blocks that do not tile."""

    def problems(self, layer: QuantizedLayer, share: Share) -> Iterator[str]:
        stored, other = encoding_of(layer), "Use the scheme 'FP8_BLOCK', or the format 'compressed-tensors'"
        assert isinstance(stored, Fp8Encoding)
        if Block.of(stored) != _BLOCK:
            yield f"is {stored.describe()}, and the format is written with blocks of 128 x 128. {other}"
        if layer.rounding not in (None, Rounding.fp8(_BLOCK.columns, stored.columns)):
            yield f"rounds its input other than to FP8 in groups of 128. {other}"
        if share.rows % _BLOCK.rows or share.columns % _BLOCK.columns:
            yield f"has {share.rows} x {share.columns} weights a GPU, which blocks do not tile. Add it to ignore"

    def unserved(self, layer: QuantizedLayer, share: Share, group_size: int) -> Iterator[str]:
        """vLLM runs all that the format holds, since its config declares FP8 inputs whatever the layer does."""
        yield from ()


class Fp8Writer(Writer):
    limits = Limits(
        (_WholeBlocks(),), scale_dtype=torch.float32, positive_scales=True, preset="FP8_BLOCK", readers="transformers"
    )

    def why_not_transformers(self, checkpoint: Checkpoint, skeleton: Skeleton) -> str | None:
        if all(skeleton.is_mapped(name) for name in checkpoint.layers if checkpoint.sites[name].experts):
            return None
        return "it has no rule to join the experts of this architecture"

    def other_reader(self, checkpoint: Checkpoint, skeleton: Skeleton) -> str | None:
        return None

    def layer_tensors(self, name: str, checkpoint: Checkpoint, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        codes, scales = fp8_tensors(checkpoint.layers[name], name)
        yield "weight", codes
        yield _SCALE, scales.float()

    def quantization_config(self, checkpoint: Checkpoint, skeleton: Skeleton) -> dict[str, Any]:
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(_BLOCK),
            "modules_to_not_convert": skeleton.float_linears(checkpoint),
        }
