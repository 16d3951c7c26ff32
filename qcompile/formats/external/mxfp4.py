"""Read and write transformers' "mxfp4", in which GPT-OSS is published. It quantizes only stacks of experts."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.formats.external.checkpoint import Checkpoint
from qcompile.formats.external.encoding_limits import EncodingLimits
from qcompile.formats.external.limits import Limits
from qcompile.formats.external.reading import Reader
from qcompile.formats.external.sites import Site
from qcompile.formats.external.skeleton import Skeleton
from qcompile.formats.external.small_floats import read_mxfp4
from qcompile.formats.external.writing import Writer
from qcompile.ir.encodings import Mxfp4Encoding
from qcompile.ir.layers import QuantizedLayer

_GROUP = 32


class Mxfp4Reader(Reader):
    marker = "blocks"

    def check_settings(self) -> None:
        """The format has no variants."""

    def is_packed(self, layer: str) -> bool:
        return f"{layer}_{self.marker}" in self.tensors

    def layer(self, name: str, site: Site) -> QuantizedLayer:
        return read_mxfp4(self.tensors, name, site, "_blocks", "_scales")


class Mxfp4Writer(Writer):
    limits = Limits((EncodingLimits(Mxfp4Encoding, block=_GROUP),), transposed=True, preset="MXFP4A16")
    separator = "_"

    def check_architecture(self, skeleton: Skeleton) -> None:
        if (kind := skeleton.model.config.model_type) != "gpt_oss":
            raise QCompileError(f"it is of type {kind!r}, and readers take only 'gpt_oss'. Use 'compressed-tensors'")

    def _why_float(self, name: str, site: Site, skeleton: Skeleton) -> str | None:
        return None if site.experts or site.is_table else "the format quantizes only experts"

    def as_stored(self, checkpoint: Checkpoint, skeleton: Skeleton) -> Checkpoint:
        for name in (name for name, site in checkpoint.sites.items() if site.experts and name not in checkpoint.layers):
            raise QCompileError(
                f"{name} is in float, and its readers take all experts as packed. Take it out of ignore"
            )
        return checkpoint

    def why_not_transformers(self, checkpoint: Checkpoint, skeleton: Skeleton) -> str | None:
        return None

    def layer_tensors(self, name: str, checkpoint: Checkpoint, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        tensors, stack = checkpoint.layers[name].weight.load().tensors, (checkpoint.sites[name].experts, -1)
        yield "blocks", tensors["codes"].unflatten(1, (-1, _GROUP // 2)).unflatten(0, stack)
        yield "scales", tensors["scale_codes"].unflatten(0, stack)

    def quantization_config(self, checkpoint: Checkpoint, skeleton: Skeleton) -> dict[str, Any]:
        return {"quant_method": "mxfp4", "modules_to_not_convert": skeleton.float_linears(checkpoint)}
