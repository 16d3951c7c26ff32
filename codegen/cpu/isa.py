"""The instruction sets that the C++ is written for."""

from enum import Enum


class Isa(Enum):
    """In order of preference."""

    AVX512_VNNI = "avx512-vnni"
    AVX2 = "avx2"
    PORTABLE = "portable"

    @property
    def features(self) -> tuple[str, ...]:
        """What it needs of the processor, as the compiler spells it."""
        avx2 = ("avx2", "fma", "f16c")
        avx512 = (*avx2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
        return {Isa.AVX512_VNNI: avx512, Isa.AVX2: avx2, Isa.PORTABLE: ()}[self]

    @property
    def flags(self) -> tuple[str, ...]:
        macro = {Isa.AVX512_VNNI: ("-DQC_AVX512",), Isa.AVX2: ("-DQC_AVX2",), Isa.PORTABLE: ()}[self]
        return (*macro, *(f"-m{feature}" for feature in self.features))
