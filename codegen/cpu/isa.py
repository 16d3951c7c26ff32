"""The instruction sets that the C++ is written for. Each is one header in native/isa/, and one line here."""

from enum import Enum

_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")


class Isa(Enum):
    """An instruction set, best first: its name, and the processor's features that it needs.

    x86's features are spelt as the compiler spells them, and ARM's as torch does. ARM's need no flag.
    """

    AVX512_VNNI = "avx512-vnni", (*_AVX512, "avx512vnni")
    AVX512 = "avx512", _AVX512
    AVX_VNNI = "avx-vnni", (*_AVX2, "avxvnni")
    AVX2 = "avx2", _AVX2
    NEON_I8MM = "neon-i8mm", ("neon", "dot", "i8mm")
    NEON_DOTPROD = "neon-dotprod", ("neon", "dot")
    NEON = "neon", ("neon",)
    PORTABLE = "portable", ()

    def __init__(self, label: str, features: tuple[str, ...]) -> None:
        self.label, self.features, self.is_arm = label, features, "neon" in features
        self.is_proven = label in ("avx2", "portable")  # on real hardware. See runtime/cpu/check.py for the others
        stem = label.replace("-", "_")
        self.header = f"isa/{stem}.h"
        self.flags = (f"-DQC_ISA={stem}", *(f"-m{name}" for name in features if not self.is_arm))
