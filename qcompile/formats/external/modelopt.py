"""Read NVIDIA ModelOpt's NVFP4 and FP8. A layer's tensors show which of them it is in."""

import torch

from qcompile.formats.external.reading import Reader
from qcompile.formats.external.sites import Site
from qcompile.formats.external.small_floats import PER_ROW, PER_TENSOR, Block, read_fp8, read_nvfp4
from qcompile.ir.layers import QuantizedLayer

_ALGORITHMS = ("nvfp4", "w4a16_nvfp4", "fp8", "w8a16_fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "mxfp8")
_BLOCK, _MX_BLOCK = Block(128, 128), Block(1, 32)


class ModelOptReader(Reader):
    marker = "weight_scale"

    def check_settings(self) -> None:
        # `hf_quant_config.json` nests the settings, and `config.json` does not.
        settings = self.settings.part("quantization") if "quantization" in self.settings.data else self.settings
        algorithms = {settings.one_of("quant_algo", (*_ALGORITHMS, "mixed_precision", None))}
        algorithms |= {x.one_of("quant_algo", _ALGORITHMS) for x in settings.parts("quantized_layers").values()}
        if not algorithms.isdisjoint(("fp8_per_channel_per_token", "mxfp8")):
            self.leave_in_float("the inputs of FP8 layers", "ModelOpt rounds them to FP8")

    def layer(self, name: str, site: Site) -> QuantizedLayer:
        if self.tensors.take(f"{name}.weight").type.dtype == torch.uint8:
            return read_nvfp4(self.tensors, name, site, ".weight", ".weight_scale_2", divides=False)
        scales = self.tensors.take(f"{name}.weight_scale").type
        if scales.dtype == torch.uint8:
            block = _MX_BLOCK
        elif len(scales.shape) > 2:
            block = _BLOCK
        else:
            block = PER_TENSOR if set(scales.shape) <= {1} else PER_ROW
        return read_fp8(self.tensors, name, site, ".weight_scale", block)
