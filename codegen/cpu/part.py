"""The source of one part of the native library."""

from typing import NamedTuple


class Part(NamedTuple):
    """A file of native/ that is built on its own, as native/parts.h describes."""

    file: str
    macro: str = ""  # that picks one variant of it

    @property
    def source(self) -> str:
        return f"#define {self.macro}\n" * bool(self.macro) + f'#include "{self.file}"\n'


CORE = Part("library.cpp")
REPACK = Part("parts/repack.cpp")
PLAIN_REPACK = Part(REPACK.file, "QC_PLAIN")
