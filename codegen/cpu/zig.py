"""Build with the Clang inside Zig, which the `ziglang` package carries with the headers of every system.

Zig builds a C and a C++ runtime from source before it links to them, which takes minutes. Kernels need neither. So they
are compiled as C++ and linked as C with no runtime, and take the few functions that they call from the system.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

NAMES = ("zig", "ziglang", "python-zig")
WINDOWS_START = '#include "windows_start.h"\n'

_SYSTEMS = {"linux": "linux-gnu", "darwin": "macos.11.0", "win32": "windows-gnu"}
_FLAGS = ("-g0", "-fomit-frame-pointer", "-fno-sanitize=undefined", "-fno-stack-protector")  # Zig's defaults differ
_WINDOWS_LIBRARIES = ("-lkernel32", "-lucrtbase")


def target(processor: str, system: str) -> tuple[str, str]:
    """The flag for any such machine. Without one, Zig would use the system's headers and all of this processor."""
    return "-target", f"{processor}-{_SYSTEMS[system]}" if processor and system in _SYSTEMS else "native"


def settings(scratch: Path) -> dict[str, str]:
    """The environment that keeps Zig's own cache, which only grows, out of the user's home."""
    return dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(scratch))


def steps(
    command: Sequence[str], system: str, source: Path, output: Path, flags: Sequence[str]
) -> Iterator[tuple[list[str], Path]]:
    """The commands that build a shared library, each with the file that it makes. `flags` are as for Clang."""
    compiled, kept = output.with_suffix(".o"), [flag for flag in flags if flag != "-shared"]
    kept += ["-Werror=global-constructors"]  # which only a runtime would call
    yield [*command, "-c", str(source), "-o", str(compiled), *_FLAGS, *kept], compiled
    linker = ["cc" if word == "c++" else word for word in command]
    libraries = _WINDOWS_LIBRARIES if system == "win32" else ()
    yield [*linker, "-O2", "-g0", "-shared", "-nostdlib", str(compiled), "-o", str(output), *libraries], output
