"""Read HQQ. It makes each group a row, and packs slabs of those rows into shared words, the first slab highest."""

import math
from typing import Any

import torch

from qcompile.errors import QCompileError
from qcompile.formats.external.checkpoint import packed_layer
from qcompile.formats.external.reading import Reader
from qcompile.formats.external.settings import Settings
from qcompile.formats.external.sites import Site
from qcompile.formats.external.words import by_group
from qcompile.formats.pretrained.tensors import FLOATS
from qcompile.ir.encodings import IntEncoding, PackedWeight, Zero
from qcompile.ir.layers import QuantizedLayer

# By nbits: the bits that a code is given, and the word that holds it.
_PACKING = {
    bits: (bits if bits < 5 else 8, torch.int32 if bits == 3 else torch.uint8) for bits in (1, 2, 3, 4, 5, 6, 8)
}
_USED = ("nbits", "group_size", "axis", "shape", "quant_scale", "quant_zero", "channel_wise")
_UNUSED = (
    *("packing", "compute_dtype", "unpack_view_dtype", "view_as_float"),  # the tensors' own types and nbits tell
    *("optimize", "round_zero", "offload_meta", "encoded_state_dict", "stores_quant_config"),
)


class HqqReader(Reader):
    marker = "W_q"

    def check_settings(self) -> None:
        """Accept any config, since each layer states its own settings."""

    def layer(self, name: str, site: Site) -> QuantizedLayer:
        tensors, rows, columns = self.tensors, site.rows, site.columns
        present = [key for key in _USED + _UNUSED if f"{name}.{key}" in tensors]
        values: dict[str, Any] = {key: tensors.take(f"{name}.{key}").load().tolist() for key in present}
        if isinstance(values.get("nbits"), float) and 1 <= values["nbits"] <= 8:
            values["nbits"] = math.ceil(values["nbits"])  # three levels are called 1.58 bits
        settings = Settings({key: int(x) if isinstance(x, bool) else x for key, x in values.items()}, name)
        for key, supported in (("axis", 1), ("channel_wise", 1), ("quant_scale", 0), ("quant_zero", 0)):
            settings.one_of(key, (supported,), None if key == "axis" else supported)
        if values.get("shape") != [rows, columns]:
            raise QCompileError(
                f"{name}.shape is {values.get('shape')!s:.60}, but its config implies {[rows, columns]}"
            )
        bits, block = settings.one_of("nbits", _PACKING), settings.get("group_size", int, columns)
        if block < 1 or rows * columns % block:
            raise QCompileError(f"{name}.group_size is {block}, which does not divide its {rows * columns} weights")

        (width, word), blocks = _PACKING[bits], rows * columns // block
        slabs = 8 * word.itemsize // width
        stored_as = tensors.take(f"{name}.W_q", None, (word, *FLOATS)).type.dtype  # words may be viewed as floats
        shape = -(-blocks // slabs), block * word.itemsize // stored_as.itemsize
        words = tensors.take(f"{name}.W_q", shape)
        scales, zeros = (tensors.take(f"{name}.{key}", (blocks, 1), FLOATS) for key in ("scale", "zero"))
        dtype, group_size = torch.promote_types(scales.type.dtype, zeros.type.dtype), math.gcd(columns, block)
        stored = IntEncoding(rows, columns, bits, group_size, Zero.FLOAT, dtype)

        def load() -> PackedWeight:
            packed = words.load().contiguous().view(word)
            codes = torch.cat([(packed >> width * slab & (2**bits - 1)).byte() for slab in reversed(range(slabs))])
            scale, zero = (by_group(x.load(), rows, columns, block) for x in (scales, zeros))
            return stored.pack(codes[:blocks].view(rows, columns), scale, zero)

        return packed_layer(stored, load)
