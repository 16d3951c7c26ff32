"""Choosing a compiler, and a cache that cannot be written."""

import multiprocessing
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from cpu.cases import check, random_operands, random_weight

from qcompile.codegen.cpu import compiler
from qcompile.codegen.cpu.isa import Isa
from qcompile.codegen.cpu.toolchain import Toolchain, chosen_isa
from qcompile.codegen.spec import LinearSpec
from qcompile.errors import KernelBuildError, QCompileWarning
from qcompile.ir.encodings import IntEncoding
from qcompile.runtime.cpu import CppTarget
from qcompile.system import code_cache
from qcompile.system.code_cache import cached_file, cached_path, cached_source
from qcompile.system.private_folder import PrivateFolder

needs_zig = pytest.mark.skipif(not find_spec("ziglang"), reason="needs the extra qcompile[compiler]")
needs_gcc = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


def program(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o700)
    return path


def gcc(arguments=""):
    return f'PATH={shlex.quote(os.environ["PATH"])} exec g++ {arguments} "$@"'


@pytest.fixture
def only_in_path(monkeypatch, tmp_path):
    """Makes these scripts the only programs that can be found."""

    def install(scripts):
        for name, body in scripts.items():
            program(tmp_path / "bin" / name, body)
        monkeypatch.setenv("PATH", str(tmp_path / "bin"))
        monkeypatch.delenv("CXX", raising=False)

    return install


def chosen():
    return Path(Toolchain.find(chosen_isa()).compiler.command.words[0]).name


@needs_zig
@needs_gcc
@pytest.mark.parametrize(
    ("scripts", "expected"),
    [
        ({}, "zig"),
        ({"c++": "exit 1", "g++": gcc()}, "g++"),
        ({"c++": gcc("-nostdinc++")}, "zig"),
        ({"c++": gcc("-lno-such-library")}, "zig"),
        ({"c++": gcc("-U__linux__")}, "zig"),
    ],
    ids=["none", "one is broken", "no headers", "cannot link", "another system's"],
)
def test_the_first_compiler_that_works_is_taken(only_in_path, scripts, expected):
    only_in_path(scripts)
    assert chosen() == expected


@pytest.mark.parametrize("scripts", [{}, {"g++": "echo error: no licence >&2; exit 1"}], ids=["none", "broken"])
def test_with_no_compiler_the_message_names_the_extra(only_in_path, monkeypatch, scripts):
    only_in_path(scripts)
    monkeypatch.setitem(sys.modules, "ziglang", None)
    cause = "no licence" if scripts else r"no C\+\+ compiler"
    with pytest.raises(KernelBuildError, match=rf"{cause}.*qcompile\[compiler\]"):
        chosen()


@pytest.mark.parametrize("has_tools", [False, True])
def test_apples_stubs_are_not_run_without_the_tools(monkeypatch, has_tools):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(compiler, "_in_path", lambda name, *_: "/usr/bin/env" if name == "c++" else None)
    monkeypatch.setattr(compiler, "_has_apples_tools", lambda: has_tools)
    assert len(list(compiler.installed_commands())) == has_tools


def test_cxx_may_have_spaces_and_on_windows_backslashes(monkeypatch, tmp_path):
    def words(text):
        monkeypatch.setenv("CXX", text)
        return (command := compiler.named_command()) and command.words

    spaced, slashed = (str(program(tmp_path / x / "c++", "")) for x in ("Program Files", "LLVM\\bin"))
    assert words(spaced) == (spaced,) and words(f'"{spaced}" -DA=#') == (spaced, "-DA=#")
    assert words("cl.exe") is None
    with pytest.raises(KernelBuildError, match="not a command"):
        words(f'"{spaced}')
    monkeypatch.setattr(shutil, "which", lambda path: path)
    monkeypatch.setattr(sys, "platform", "win32")
    assert words(rf"{slashed} -IC:\include") == (slashed, r"-IC:\include")


@pytest.mark.parametrize(
    ("macros", "flags"),
    [
        ("__clang__ _WIN32 _MSC_VER", set()),
        ("__clang__ _WIN32 __MINGW32__", {"-static"}),
        ("_WIN32 __MINGW32__", {"-static", "-Wa,-muse-unaligned-vector-move"}),
        ("__clang__ __APPLE__", {"-fPIC"}),
    ],
)
def test_each_system_gets_the_flags_that_it_accepts(monkeypatch, tmp_path, macros, flags):
    answer = f'for last; do :; done; printf "#define %s 1\\n" {macros} > "$last"'
    monkeypatch.setenv("CXX", str(program(tmp_path / "c++", answer)))
    toolchain = Toolchain.find(chosen_isa())
    assert {"-static", "-fPIC", "-Wa,-muse-unaligned-vector-move"}.intersection(toolchain.flags) == flags
    assert ("-march=armv8.2-a+dotprod+i8mm" in Toolchain.find(Isa.NEON_I8MM).flags) == ("__clang__" in macros)
    assert toolchain.compiler.suffix == (".dll" if "_WIN32" in macros else ".dylib")


@pytest.fixture
def spare(monkeypatch, tmp_path):
    """The place of temporary folders, for a process that has made none yet."""
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(code_cache, "_SPARE", PrivateFolder())
    return folder


def test_a_read_only_cache_is_read_and_the_rest_is_built_in_private(spare, monkeypatch):
    def run(form):
        target, spec, (weight, values) = CppTarget(), LinearSpec(form, torch.float32), random_weight(form)
        kernel, operands = target.build([spec])[spec], random_operands(spec, target.pack(weight))
        check(kernel, torch.randn(3, 64), values, operands)

    run(IntEncoding(16, 64, 4, 64))
    cache, mkdir = code_cache.cache_folder(), os.mkdir

    def refusing(path, *arguments):
        if Path(path).parent == cache:
            raise OSError(30, "Read-only file system")
        mkdir(path, *arguments)

    monkeypatch.setattr(os, "mkdir", refusing)
    run(IntEncoding(16, 64, 4, 64))
    assert not any(spare.iterdir())
    with pytest.warns(QCompileWarning, match="temporary folder.*cannot be written.*QCOMPILE_CACHE") as caught:
        run(IntEncoding(1234, 64, 4, 64))
        cached_source("new = True", ".py")
    (folder,) = spare.iterdir()
    assert len(caught) == 1 and folder.stat().st_mode & 0o777 == 0o700
    assert len(list(folder.glob("*.so"))) == 1 and cached_path("new = True", ".py").read_text() == "new = True"


def test_a_user_with_no_home(spare, monkeypatch):
    monkeypatch.setenv("QCOMPILE_CACHE", "~nobody-has-this-name/cache")
    with pytest.warns(QCompileWarning, match="no home"):
        assert cached_source("text", ".py").parent.parent == spare


@pytest.fixture
def no_cache(spare, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("QCOMPILE_CACHE", str(tmp_path / "file" / "cache"))


@pytest.mark.filterwarnings("ignore")
def test_a_folder_that_takes_the_temporary_ones_name_is_not_trusted(no_cache, spare):
    first = cached_source("text", ".py")
    shutil.copytree(first.parent.rename(spare / "moved"), first.parent)
    assert cached_source("text", ".py").parent not in (first.parent, spare / "moved")


@pytest.mark.filterwarnings("ignore")
def test_each_process_removes_its_own_temporary_folder(no_cache, spare):
    own = cached_source("text", ".py")
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(cached_source("text", ".py") == own))
    child.start()
    child.join()
    assert child.exitcode == 0 and list(spare.iterdir()) == [own.parent]
    script = "from qcompile.system.code_cache import *; print(cached_source('', '.py').parent)"
    settings = os.environ | {"TMPDIR": str(spare), "PYTHONPATH": str(Path(__file__).parents[2])}
    made = Path(subprocess.check_output([sys.executable, "-c", script], env=settings, text=True).strip())
    assert made.parent == spare and not made.exists()


def test_another_process_removes_what_windows_holds_until_the_exit(spare, monkeypatch):
    started, start, private = [], subprocess.Popen, PrivateFolder()
    (private.get()[0] / "kernel.dll").touch()
    monkeypatch.setattr(shutil, "rmtree", lambda *_, **__: None)
    monkeypatch.setattr(subprocess, "Popen", lambda *args, **kwargs: started.append(start(*args, **kwargs)))
    private._remove()
    assert started[0].wait() == 0 and not any(spare.iterdir())


def test_with_nowhere_to_write_the_error_says_so(no_cache, spare):
    spare.rmdir()
    with pytest.raises(KernelBuildError, match=r"no temporary folder.*QCOMPILE_CACHE"):
        cached_file("key", ".txt", Path.touch)


def test_a_damaged_library_that_windows_will_not_replace(spare, monkeypatch, tmp_path):
    monkeypatch.setenv("QCOMPILE_CACHE", str(tmp_path / "cache"))
    (loaded := cached_source("whole", ".dll")).write_text("damaged")
    replace = Path.replace

    def refusing(self, target):
        if target == loaded:
            raise PermissionError(13, "Access is denied")
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", refusing)
    with pytest.warns(QCompileWarning, match="Access is denied"):
        assert cached_source("whole", ".dll").read_text() == "whole"
