"""Read and write other tools' quantized checkpoints. A format is one module here, and one entry of `FORMATS`."""

import pkgutil
from typing import Any

# Each format's `Reader` and `Writer` classes. A reader is chosen by the `quant_method` in a checkpoint's config.
FORMATS = {
    "compressed-tensors": (
        "compressed_tensors.reader:CompressedTensorsReader",
        "compressed_tensors.writer:CompressedTensorsWriter",
    ),
    "gptq": ("gptq:GptqReader", "gptq:GptqWriter"),
    "awq": ("awq:AwqReader", "awq:AwqWriter"),
    "fp8": ("fp8:Fp8Reader", "fp8:Fp8Writer"),
    "mxfp4": ("mxfp4:Mxfp4Reader", "mxfp4:Mxfp4Writer"),
    "modelopt": ("modelopt:ModelOptReader", None),
    "auto-round": ("auto_round:AutoRoundReader", None),
    "hqq": ("hqq:HqqReader", None),
    "bitsandbytes": ("bitsandbytes:BitsAndBytesReader", None),
    "gguf": (None, "gguf.writer:GgufWriter"),
    "dense": (None, "writing:Writer"),
}
READERS = {name: reader for name, (reader, _) in FORMATS.items() if reader}
WRITERS = {name: writer for name, (_, writer) in FORMATS.items() if writer}


def import_class(entry: str) -> Any:
    """Import a class that `FORMATS` names. A format's module, and any package that it needs, loads only when used."""
    return pkgutil.resolve_name(f"{__name__}.{entry}")
