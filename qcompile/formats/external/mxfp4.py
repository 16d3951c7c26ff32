"""Read transformers' "mxfp4", in which GPT-OSS is published. Only its stacks of experts are quantized."""

from qcompile.formats.external.reading import Reader
from qcompile.formats.external.sites import Site
from qcompile.formats.external.small_floats import read_mxfp4
from qcompile.ir.layers import QuantizedLayer


class Mxfp4Reader(Reader):
    marker = "blocks"

    def check_settings(self) -> None:
        """The format has no variants."""

    def is_packed(self, layer: str) -> bool:
        return f"{layer}_{self.marker}" in self.tensors

    def layer(self, name: str, site: Site) -> QuantizedLayer:
        return read_mxfp4(self.tensors, name, site, "_blocks", "_scales")
