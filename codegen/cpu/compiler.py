"""The C++ compilers that this machine has, and what each needs to build a shared library for its system."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from qcompile.codegen.cpu import zig
from qcompile.errors import KernelBuildError
from qcompile.system.code_cache import cached_file

REMEDY = (
    'get one with the extra qcompile[compiler] (in qcompile\'s folder, `pip install ".[compiler]"`), or install g++ or '
    "clang++, or name a C++17 compiler in $CXX"
)
_SYSTEMS = {"__linux__": "linux", "__APPLE__": "darwin", "_WIN32": "win32"}  # as `sys.platform` spells them
_PROCESSORS = {"__x86_64__": "x86_64", "__aarch64__": "aarch64"}
# Passes of -O2 that take a quarter of GCC's time, and gain little on loops that are written in vectors. ARM keeps them,
# as it has not been timed. gemm.h needs `rerun-cse-after-loop` and `cse-follow-jumps`, or it spills its sums.
_IDLE_PASSES = (
    *("schedule-insns2", "gcse", "dse", "crossjumping", "thread-jumps", "lra-remat", "code-hoisting", "store-merging"),
    *("tree-pre", "tree-vrp", "tree-pta", "tree-bit-ccp", "tree-tail-merge", "tree-loop-distribute-patterns"),
    *("ipa-icf", "ipa-vrp", "ipa-bit-cp", "partial-inlining", "optimize-strlen", "isolate-erroneous-paths-dereference"),
)
_QUESTION = """
#if !__has_include(<algorithm>) || !__has_include(<stdlib.h>)
#error the headers of C++ are not installed
#endif
"""


@dataclass(frozen=True)
class Command:
    """A program and its first arguments."""

    words: tuple[str, ...]
    identity: str  # tells this compiler and machine from others that share a cache

    @property
    def is_zig(self) -> bool:
        return "c++" in self.words[1:] and any(Path(word).stem in zig.NAMES for word in self.words)


@dataclass(frozen=True)
class Compiler:
    """A command, and what it says that it is and builds for."""

    command: Command
    system: str
    processor: str
    is_clang: bool
    is_mingw: bool

    @property
    def suffix(self) -> str:
        return {"win32": ".dll", "darwin": ".dylib"}.get(self.system, ".so")

    @property
    def is_native(self) -> bool:
        """Whether this process can load what it builds. Cygwin's compilers and 32-bit ones often lie in the path."""
        own = sys.platform if sys.platform in _SYSTEMS.values() else ""
        return (self.system, self.processor) == (own, _own_processor())

    @property
    def flags(self) -> tuple[str, ...]:
        """Those that differ between compilers and systems."""
        flags = ["-shared"] if self.system == "win32" else ["-shared", "-fPIC"]
        if self.is_clang:
            flags += ["-fno-slp-vectorize"]
        elif self.processor == "x86_64":
            flags += [f"-fno-{name}" for name in _IDLE_PASSES]
        if self.processor == "aarch64":  # their first schedulers would load far ahead, and spill what they had loaded
            flags += ["-mllvm", "-enable-misched=false"] if self.is_clang else ["-fno-schedule-insns"]
        if self.is_mingw and not self.command.is_zig:
            flags += ["-static"]  # Python does not look for MinGW's own libraries in the path
        if self.is_mingw and not self.is_clang:  # GCC spills wide vectors to a stack that it has not aligned for them
            flags += ["-Wa,-muse-unaligned-vector-move"]
        return tuple(flags)


def named_command() -> Command | None:
    """The compiler in `$CXX`. Microsoft's is passed over: it lacks vector extensions, and other tools need it named."""
    if not (text := os.environ.get("CXX", "").strip()):
        return None
    name, *arguments = [text] if os.path.isfile(text) and os.path.dirname(text) else _words(text)
    if Path(name).stem.lower() in ("cl", "clang-cl"):
        return None
    if name == "ziglang":
        if path := _ziglang():
            return _command(path, "c++", *arguments)
    elif path := shutil.which(name) if os.path.dirname(name) else _in_path(name):
        return _command(path, *arguments)
    raise KernelBuildError(f"$CXX names {name!r}, which is not a program; {REMEDY}")


def installed_commands() -> Iterator[Command]:
    """The system's compilers, best first, and then the one from pip."""
    names = ("clang++", "c++", "g++") if sys.platform == "win32" else ("c++", "g++", "clang++")
    seen = set()
    for path in filter(None, map(_in_path, names)):
        if (real := os.path.realpath(path)) not in seen and not _is_apples_stub(path):
            seen.add(real)
            yield _command(path)
    if from_pip := _ziglang():
        yield _command(from_pip, "c++")


@cache
def identify(command: Command) -> Compiler:
    """Ask a compiler for its predefined macros, unless the cache has its answer."""

    def ask(output: Path) -> None:
        (source := output.with_name("probe.cpp")).write_text(_QUESTION, encoding="utf-8")
        arguments = [*command.words, "-std=c++17", "-dM", "-E", str(source), "-o", str(output)]
        run(arguments, source, output, zig.settings(output.parent) if command.is_zig else {})

    answer = cached_file(repr((command, _QUESTION)), ".macros", ask).read_text(encoding="utf-8", errors="replace")
    macros = set(re.findall(r"^#define (\w+)", answer, re.MULTILINE))
    system, processor = (next((x[name] for name in x if name in macros), "") for x in (_SYSTEMS, _PROCESSORS))
    return Compiler(command, system, processor, "__clang__" in macros, "__MINGW32__" in macros)


def run(arguments: Sequence[str], source: Path, output: Path, settings: Mapping[str, str]) -> None:
    """Run a compiler with more environment variables, and check that it has made `output`."""
    try:
        result = subprocess.run(
            arguments, stdin=subprocess.DEVNULL, capture_output=True, env={**os.environ, **settings}
        )
    except OSError as error:
        raise KernelBuildError(f"{arguments[0]} cannot be run ({error}); {REMEDY}") from error
    if result.returncode or not output.exists():
        text = result.stderr.decode(errors="replace").strip()
        said = next((line for line in text.splitlines() if "error" in line), text[-300:])
        raise KernelBuildError(f"{arguments[0]} could not build {source} ({said or 'it gave no reason'}); {REMEDY}")


def _command(path: str, *arguments: str) -> Command:
    status = os.stat(path)
    identity = os.path.realpath(path), status.st_size, status.st_mtime_ns, platform.machine(), sys.platform
    command = Command((os.path.abspath(path), *arguments), repr(identity))
    if command.is_zig and not any(word.startswith(("-target", "--target")) for word in arguments):
        return _command(path, *arguments, *zig.target(_own_processor(), sys.platform))
    return command


def _words(text: str) -> list[str]:
    """Split a command as a shell would. On Windows a backslash is part of a path."""
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.commenters, words.escape = True, "", "" if sys.platform == "win32" else "\\"
    try:
        return list(words)
    except ValueError as error:
        raise KernelBuildError(f"$CXX is not a command ({error}); {REMEDY}") from error


def _in_path(name: str, folders: Sequence[str] | None = None) -> str | None:
    """Find a program. `shutil.which` alone would look in the current folder first on Windows."""
    name += ".exe" if sys.platform == "win32" and not Path(name).suffix else ""
    found = (shutil.which(os.path.join(folder, name)) for folder in folders or os.get_exec_path() if folder)
    return next(filter(None, found), None)


def _ziglang() -> str | None:
    package = find_spec("ziglang")
    return _in_path("zig", [os.path.dirname(package.origin)]) if package and package.origin else None


def _is_apples_stub(path: str) -> bool:
    """Without Apple's command line tools, the compilers in /usr/bin only open a window that offers to install them."""
    return sys.platform == "darwin" and os.path.dirname(path) == "/usr/bin" and not _has_apples_tools()


@cache
def _has_apples_tools() -> bool:
    answer = subprocess.run(["/usr/bin/xcode-select", "--print-path"], capture_output=True)
    return answer.returncode == 0 and os.path.isdir(answer.stdout.strip())


def _own_processor() -> str:
    """That of this process. `platform.machine` gives the hardware's, even where Windows emulates another."""
    import torch

    name = torch.cpu.get_capabilities()["architecture"].replace("arm64", "aarch64")
    return name if name in _PROCESSORS.values() else ""
