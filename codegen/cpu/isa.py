"""The instruction sets that the C++ is written for. Each is one header in native/isa/, and one line here."""

from enum import Enum

_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")


class Isa(Enum):
    """An instruction set, best first: its name, and the processor's features that it needs."""

    AVX512_VNNI = "avx512-vnni", (*_AVX512, "avx512vnni")
    AVX512 = "avx512", _AVX512
    AVX2 = "avx2", _AVX2
    PORTABLE = "portable", ()

    def __init__(self, label: str, features: tuple[str, ...]) -> None:
        self.label, self.features = label, features  # the features are spelt as the compiler spells them
        stem = label.replace("-", "_")
        self.header = f"isa/{stem}.h"
        self.flags = (f"-DQC_ISA={stem}", *(f"-m{feature}" for feature in features))
