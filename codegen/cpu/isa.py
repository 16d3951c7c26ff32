"""The instruction sets that the C++ is written for."""

from enum import Enum

_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")


class Isa(Enum):
    """An instruction set, best first: its name, its macros for native/simd.h, and the features that it needs."""

    AVX512_VNNI = "avx512-vnni", ("AVX512", "VNNI"), (*_AVX512, "avx512vnni")
    AVX512 = "avx512", ("AVX512",), _AVX512
    AVX2 = "avx2", ("AVX2",), _AVX2
    PORTABLE = "portable", (), ()

    def __init__(self, label: str, macros: tuple[str, ...], features: tuple[str, ...]) -> None:
        self.label, self.features = label, features  # the features are spelt as the compiler spells them
        self.flags = (*(f"-DQC_{macro}" for macro in macros), *(f"-m{feature}" for feature in features))
