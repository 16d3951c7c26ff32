"""The compiler from pip: its kernels run here, and link for Windows and macOS."""

import re
import struct
from importlib.util import find_spec

import pytest
import torch
from cpu.cases import check, random_operands, random_weight
from models import language_model, relative_error, tokens
from weights import published, random_published

import qcompile
from qcompile.codegen.cpu import NATIVE
from qcompile.codegen.cpu.isa import Isa
from qcompile.codegen.cpu.search import search_library
from qcompile.codegen.cpu.toolchain import Toolchain
from qcompile.codegen.oracle import Operands
from qcompile.codegen.spec import LinearSpec
from qcompile.ir.encodings import IntEncoding, TrellisEncoding
from qcompile.runtime.cpu import CppTarget
from qcompile.runtime.cpu.library import CORE

pytestmark = pytest.mark.skipif(not find_spec("ziglang"), reason="needs the extra qcompile[compiler]")

FORMS = published(40, 512)
LARGEST_FRAME = 256 << 10  # half the stack of a thread on macOS, and a quarter of one on Windows


@pytest.fixture(scope="module")
def sources():
    """Has the module's kernels built by Zig, and gathers their sources. The tests that use it run in order."""
    seen, build = {}, Toolchain.build

    def recording(self, source):
        seen[source] = None
        return build(self, source)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", "ziglang")
        patch.setattr(Toolchain, "build", recording)
        yield seen


@pytest.mark.parametrize("form", [IntEncoding(40, 300, 4, 64), TrellisEncoding(40, 128, 2, 64)], ids=["int", "trellis"])
def test_a_linear_agrees_with_float64_in_any_batch(sources, form):
    target, spec, (weight, values) = CppTarget(), LinearSpec(form, torch.float32), random_weight(form)
    kernel, operands, x = (
        target.build([spec])[spec],
        random_operands(spec, target.pack(weight)),
        torch.randn(19, form.columns),
    )
    assert torch.equal(check(kernel, x, values, operands)[:1], check(kernel, x[:1], values, operands))


@pytest.mark.parametrize("name", ["fp8_block", "q6_k", "iq4_xs"])
def test_published_encodings(sources, name):
    target, spec, weight = CppTarget(), LinearSpec(FORMS[name], torch.float32), random_published(FORMS[name])
    kernel, operands = target.build([spec])[spec], Operands(target.pack(weight))
    for x in (torch.randn(1, 512), torch.randn(19, 512)):
        assert relative_error(kernel(x, operands), x.double() @ weight.dequantize().double().T) < 0.02


def test_a_model_generates_the_originals_tokens_but_makes_no_package(sources, tmp_path):
    model, ids = language_model("llama", num_hidden_layers=1), tokens(1, 5)
    q = qcompile.compile(model, "float", kernels="cpp")
    assert torch.equal(q.generate(ids, max_new_tokens=5), model.generate(ids, max_new_tokens=5))
    assert not q.report.skipped
    with pytest.raises(qcompile.QCompileError, match=r"ziglang.*Install g\+\+"):
        q.export(tmp_path / "package", format="aoti")


def built_for(target, isa, sources, monkeypatch):
    """Each source, with the bytes of its library. Zig refuses to link one that needs what the system lacks."""
    monkeypatch.setenv("CXX", f"ziglang -target {target} -Werror=frame-larger-than -Wframe-larger-than={LARGEST_FRAME}")
    toolchain = Toolchain.find(isa)
    return {source: toolchain.build(source).read_bytes() for source in list(sources)}


def library_files(sources):
    """One source for each file of the library: the first variant that has been built, or else the plain one."""
    names = sorted(path.relative_to(NATIVE).as_posix() for path in NATIVE.rglob("*.cpp"))
    if not any("parts/product.cpp" in source for source in sources):
        test_published_encodings(sources, "q6_k")
    return [next((x for x in sources if f'"{name}"' in x), f'#include "{name}"\n') for name in names]


def kernels(sources):
    return [source for source in sources if source.startswith("// Generated")]


def declared_exports(source):
    """The names that a source, and the files of the library that it includes, mark for export."""
    text = source + "".join((NATIVE / x).read_text() for x in re.findall(r'#include "(.+\.cpp)"', source))
    return set(re.findall(r"^QC_EXPORT [^(=]*?(qc_\w+) ?[(=]", text, re.MULTILINE))


def windows_tables(dll):
    """The machine of a PE file, the names that it exports, and the libraries that it imports."""
    (header,) = struct.unpack_from("<I", dll, 0x3C)
    machine, count, optional_size = struct.unpack_from("<4xHH12xH", dll, header)
    sections = [struct.unpack_from("<12xIII", dll, header + 24 + optional_size + 40 * i) for i in range(count)]

    def at(address):
        return next(dll[start + address - base :] for base, size, start in sections if base <= address < base + size)

    def name(address):
        return at(address).partition(b"\0")[0].decode()

    exports, imports = struct.unpack_from("<I4xI", dll, header + 24 + 112)
    count, table = struct.unpack_from("<24xI4xI", at(exports))
    libraries = set()
    while imports and (address := struct.unpack_from("<12xI", at(imports + 20 * len(libraries)))[0]):
        libraries.add(name(address).lower())
    return machine, set(map(name, struct.unpack_from(f"<{count}I", at(table)))), libraries


def test_everything_links_for_windows_and_needs_only_the_systems_own_libraries(sources, monkeypatch):
    assert not isinstance(search_library(), str)
    wanted = [*library_files(sources), *kernels(sources)[:5], *(x for x in sources if "search.h" in x)]
    imported = set()
    for source, dll in built_for("x86_64-windows-gnu", Isa.AVX2, wanted, monkeypatch).items():
        machine, exports, libraries = windows_tables(dll)
        assert machine == 0x8664 and exports >= declared_exports(source) != set()
        assert all(name.startswith("qc_") for name in exports)
        imported |= libraries
    assert imported == {"kernel32.dll", "ucrtbase.dll"}


def test_the_core_links_for_windows_on_arm(sources, monkeypatch):
    (dll,) = built_for("aarch64-windows-gnu", Isa.NEON_DOTPROD, [CORE.source], monkeypatch).values()
    machine, exports, _ = windows_tables(dll)
    assert machine == 0xAA64 and "qc_advance" in exports


@pytest.mark.parametrize("processor", ["aarch64", "x86_64"])
def test_it_links_for_macos(sources, monkeypatch, processor):
    """Intel's Macs share their system with Apple's and their instructions with Windows, so a sample does for them."""
    is_arm, wanted = processor == "aarch64", library_files(sources)
    isa = Isa.NEON_DOTPROD if is_arm else Isa.AVX2
    wanted = [*(wanted if is_arm else wanted[:1]), *kernels(sources)[: 3 if is_arm else 1]]
    for source, dylib in built_for(f"{processor}-macos.11.0", isa, wanted, monkeypatch).items():
        assert struct.unpack_from("<II4xI", dylib) == (0xFEEDFACF, 0x0100000C if is_arm else 0x01000007, 6)  # a dylib
        assert set(re.findall(rb"/usr/lib/[\w.+]+dylib", dylib)) == {b"/usr/lib/libSystem.B.dylib"}
        assert all(f"_{name}\0".encode() in dylib for name in declared_exports(source))
