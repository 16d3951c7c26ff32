"""The choice of instruction set, and the system's C++ compiler behind the disk cache."""

import ctypes
import os
import platform
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

import torch

from qcompile.codegen.cpu.isa import Isa
from qcompile.codegen.cpu.source import NATIVE
from qcompile.errors import KernelBuildError, QCompileError
from qcompile.system import openmp
from qcompile.system.code_cache import cached_file, cached_source

_FLAGS = (
    *("-std=c++17", "-O2", "-shared", "-fPIC", "-pipe", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti"),
    *("-fno-strict-aliasing", "-fno-math-errno", "-ffp-contract=fast", "-fno-tree-vectorize"),
)
_REMEDY = "install g++ or clang++ (on Debian and Ubuntu, `apt install g++`), or name a C++17 compiler in $CXX"


def supported_isas() -> list[Isa]:
    """The instruction sets that this processor can run, best first."""
    has = {name.replace("_", "") for name, value in torch.cpu.get_capabilities().items() if value is True}
    has |= {"fma"} if "fma3" in has else set()
    return [isa for isa in Isa if has.issuperset(isa.features)]


def chosen_isa() -> Isa:
    """The best instruction set, or the one that `$QCOMPILE_CPU_ISA` names."""
    supported = {isa.label: isa for isa in supported_isas()}
    name = os.environ.get("QCOMPILE_CPU_ISA") or next(iter(supported))
    if name not in supported:
        raise QCompileError(
            f"QCOMPILE_CPU_ISA is {name!r}, but this processor runs only {', '.join(map(repr, supported))}. "
            "Name one of those, or unset it."
        )
    return supported[name]


@dataclass(frozen=True)
class Toolchain:
    """A C++ compiler, and the flags that build kernels for one instruction set."""

    compiler: tuple[str, ...]
    flags: tuple[str, ...]
    identity: str  # tells this compiler and machine from others that share a cache
    isa: Isa

    @classmethod
    def find(cls, isa: Isa) -> Self:
        named = shlex.split(os.environ.get("CXX", ""))
        path = next(filter(None, map(shutil.which, named[:1] or ("c++", "g++", "clang++"))), None)
        if path is None:
            missing = f"$CXX names {named[0]!r}, which is not a program" if named else "no C++ compiler was found"
            raise KernelBuildError(f"{missing}; {_REMEDY}")
        status = os.stat(path)
        identity = (os.path.realpath(path), status.st_size, status.st_mtime_ns, platform.machine(), platform.system())
        return cls((path, *named[1:]), (*_FLAGS, *isa.flags), repr(identity), isa)

    def build(self, source: str) -> Path:
        """Build a source into a shared library, unless the cache has it, and return its path."""
        path = cached_source(source, ".cpp")
        headers = sorted(_includes(f'#include "{self.isa.header}"\n{source}'))
        key = "\n".join([self.identity, *self.compiler, *self.flags, source, *map(_header, headers)])
        return cached_file(key, ".so", lambda output: self.compile(path, output, self.flags))

    def compile(self, source: Path, output: Path, flags: Sequence[str]) -> None:
        """Run the compiler on one file, which may include the kernels' headers."""
        command = [*self.compiler, f"-I{NATIVE}", str(source), "-o", str(output), *flags]
        try:
            result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        except OSError as error:
            raise KernelBuildError(f"{command[0]} cannot be run ({error}); {_REMEDY}") from error
        if result.returncode or not output.exists():
            said = next((line for line in result.stderr.splitlines() if "error" in line), result.stderr.strip()[-300:])
            raise KernelBuildError(f"{command[0]} could not build {source} ({said or 'it gave no reason'}); {_REMEDY}")


@cache
def load(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise KernelBuildError(
            f"a built kernel cannot be loaded ({error}); set QCOMPILE_CACHE to a folder that programs may run from"
        ) from error


def load_threaded(path: Path) -> ctypes.CDLL:
    """Load a library that includes native/openmp.h, and give it torch's threads."""
    library = load(path)
    openmp.give_threads(library)
    return library


@cache
def _header(name: str) -> str:
    return (NATIVE / name).read_text(encoding="utf-8")


@cache
def _includes(source: str) -> set[str]:
    """The project's headers that a source includes, directly or not."""
    direct = re.findall(r'^#include "(.+)"', source, re.MULTILINE)
    return set(direct).union(*(_includes(_header(name)) for name in direct))
