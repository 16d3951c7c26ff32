"""The instruction sets that the C++ is written for."""

from enum import Enum


class Isa(Enum):
    """In order of preference."""

    AVX512_VNNI = "avx512-vnni"
    AVX512 = "avx512"
    AVX2 = "avx2"
    PORTABLE = "portable"

    @property
    def features(self) -> tuple[str, ...]:
        """What it needs of the processor, as the compiler spells it."""
        avx2 = ("avx2", "fma", "f16c")
        avx512 = (*avx2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
        return {Isa.AVX512_VNNI: (*avx512, "avx512vnni"), Isa.AVX512: avx512, Isa.AVX2: avx2}.get(self, ())

    @property
    def flags(self) -> tuple[str, ...]:
        macros = {Isa.AVX512_VNNI: ("AVX512", "VNNI"), Isa.AVX512: ("AVX512",), Isa.AVX2: ("AVX2",)}.get(self, ())
        return (*(f"-DQC_{macro}" for macro in macros), *(f"-m{feature}" for feature in self.features))
