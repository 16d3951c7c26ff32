"""The ways to store a quantized weight, one class for each. Defining a class registers it in `ENCODINGS`."""

from qcompile.ir.encodings.base import ENCODINGS, Encoding, EncodingError, PackedWeight
from qcompile.ir.encodings.grouped import GroupedEncoding, ScalarEncoding, Zero
from qcompile.ir.encodings.integer import IntEncoding
from qcompile.ir.encodings.table import TableEncoding
from qcompile.ir.encodings.tiered import TieredEncoding
from qcompile.ir.encodings.trellis import TrellisEncoding

__all__ = [
    "ENCODINGS",
    "Encoding",
    "EncodingError",
    "GroupedEncoding",
    "IntEncoding",
    "PackedWeight",
    "ScalarEncoding",
    "TableEncoding",
    "TieredEncoding",
    "TrellisEncoding",
    "Zero",
]
