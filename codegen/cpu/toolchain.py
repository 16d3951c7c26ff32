"""The choice of instruction set, and a C++ compiler behind the disk cache. Building needs no torch."""

import ctypes
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

from qcompile.codegen.cpu import NATIVE, zig
from qcompile.codegen.cpu.compiler import REMEDY, Command, Compiler, identify, installed_commands, named_command, run
from qcompile.codegen.cpu.isa import Isa
from qcompile.errors import KernelBuildError, QCompileError
from qcompile.system.code_cache import cached_file, cached_source

_FLAGS = (
    *("-std=c++17", "-O2", "-pipe", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti"),
    *("-fno-strict-aliasing", "-fno-math-errno", "-ffp-contract=fast", "-fno-tree-vectorize"),
)
_TRIAL = """#include "simd.h"
QC_EXPORT float qc_trial(const void* x) { return qc::load_floats<qc::Type::F16>(x)[0]; }
"""


def supported_isas() -> list[Isa]:
    """The instruction sets that this processor can run, best first."""
    import torch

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


def next_isa(refused: Isa) -> Isa:
    """The instruction set that one gives way to."""
    return next(isa for isa in supported_isas() if list(Isa).index(isa) > list(Isa).index(refused))


@dataclass(frozen=True)
class Toolchain:
    """A C++ compiler, and the flags that build kernels for one instruction set."""

    compiler: Compiler
    flags: tuple[str, ...]
    isa: Isa

    @classmethod
    def find(cls, isa: Isa) -> "Toolchain":
        """Take the compiler that `$CXX` names, or else the first one that works."""
        if named := named_command():
            return cls.of(named, isa)
        return _first_working(tuple(installed_commands()), isa)

    @classmethod
    def best(cls) -> "Toolchain":
        """Take the chosen instruction set, or the next one that the compiler knows. It is for code with no kernels."""
        isa = chosen_isa()
        while not isa.is_proven:
            with suppress(KernelBuildError):
                (toolchain := cls.find(isa)).build(_TRIAL)
                return toolchain
            isa = next_isa(isa)
        return cls.find(isa)

    @classmethod
    def of(cls, command: Command, isa: Isa) -> Self:
        compiler, flags = identify(command), isa.flags
        if compiler.is_clang and not command.is_zig and "dot" in isa.features:  # an older Clang ignores `.arch`
            flags += ("-march=armv8.2-a+dotprod" + "+i8mm" * ("i8mm" in isa.features),)
        return cls(compiler, (*_FLAGS, *compiler.flags, *flags), isa)

    def build(self, source: str) -> Path:
        """Build a source into a shared library, unless the cache has it, and return its path."""
        if self.compiler.command.is_zig and self.compiler.system == "win32":
            source = zig.WINDOWS_START + source
        path = cached_source(source, ".cpp")
        headers = sorted(_includes(f'#include "{self.isa.header}"\n{source}'))
        flags = [x for x in self.flags if x != "-fno-tree-vrp" or "weight.h" not in headers]  # whose loops gain 3%
        key = "\n".join([repr(self.compiler.command), *flags, source, *map(_header, headers)])
        return cached_file(key, self.compiler.suffix, lambda output: self.compile(path, output, flags))

    def compile(self, source: Path, output: Path, flags: Sequence[str]) -> None:
        """Run the compiler on one file, which may include the kernels' headers. It may leave files beside `output`."""
        command, flags = self.compiler.command, [f"-I{NATIVE}", *flags]
        if not command.is_zig:
            return run([*command.words, str(source), "-o", str(output), *flags], source, output, {})
        for arguments, made in zig.steps(command.words, self.compiler.system, source, output, flags):
            run(arguments, source, made, zig.settings(output.parent))


@cache
def _first_working(commands: tuple[Command, ...], isa: Isa) -> Toolchain:
    reasons = []
    for command in commands:
        try:
            toolchain = Toolchain.of(command, isa)
            if not toolchain.compiler.is_native:
                raise KernelBuildError(f"{command.words[0]} builds for another system")
            if command != commands[-1]:  # the last has no rival, and its first kernel will show whether it works
                toolchain.build(_TRIAL)
            return toolchain
        except KernelBuildError as error:
            reasons.append(str(error).removesuffix(f"; {REMEDY}"))
    raise KernelBuildError("; ".join([*(reasons or ["no C++ compiler was found"]), REMEDY]))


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
    from qcompile.system import openmp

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
