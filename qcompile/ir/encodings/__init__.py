"""The ways to store a quantized weight, one class for each. Defining a class registers it in `ENCODINGS`."""

from qcompile.ir.encodings.base import ENCODINGS, Encoding, EncodingError, PackedWeight
from qcompile.ir.encodings.blocks import BlockEncoding, Iq4Encoding, KQuantEncoding, Mxfp4Encoding, Nvfp4Encoding
from qcompile.ir.encodings.fp8 import Fp8Encoding
from qcompile.ir.encodings.grouped import GroupedEncoding, LookupEncoding, ScalarEncoding, Zero
from qcompile.ir.encodings.integer import IntEncoding
from qcompile.ir.encodings.table import TableEncoding
from qcompile.ir.encodings.tiered import TieredEncoding
from qcompile.ir.encodings.trellis import TrellisEncoding

__all__ = [
    "ENCODINGS",
    "BlockEncoding",
    "Encoding",
    "EncodingError",
    "Fp8Encoding",
    "GroupedEncoding",
    "IntEncoding",
    "Iq4Encoding",
    "KQuantEncoding",
    "LookupEncoding",
    "Mxfp4Encoding",
    "Nvfp4Encoding",
    "PackedWeight",
    "ScalarEncoding",
    "TableEncoding",
    "TieredEncoding",
    "TrellisEncoding",
    "Zero",
]
