"""An instruction set that has not been proven gives way to the next if one of its kernels is wrong or crashes."""

import os
import subprocess
from dataclasses import replace

import pytest
import torch
from models import language_model, relative_error, tokens
from torch import nn
from weights import published

import qcompile
from qcompile.codegen.cpu import toolchain
from qcompile.codegen.cpu.isa import Isa
from qcompile.codegen.cpu.search import search_library
from qcompile.codegen.spec import EmbeddingSpec, FloatFormat, LinearSpec, Norm, RowSpec, RowTransform
from qcompile.errors import QCompileWarning
from qcompile.ir.encodings import IntEncoding, TrellisEncoding
from qcompile.ir.ops import Activation
from qcompile.ir.patches import Patches
from qcompile.ir.rounding import Rounding
from qcompile.runtime.cpu import CppTarget, check

F32 = torch.float32
NEW = Isa.AVX512_VNNI
FAULTS = {  # each spoils only the kernels for weights in float16, and leaves the shared library as it is
    "differed from the portable kernel": "(lane_numbers() == 3 ? F{} : right_float16(from))",
    "crashed with SIG(ILL|TRAP)": "(__builtin_trap(), right_float16(from))",
}


@pytest.fixture
def new_set(monkeypatch, tmp_path_factory):
    """Makes the best instruction set an unproven copy of the portable one, whose `load_float16` gives `wrong`."""

    def install(wrong):
        folder = tmp_path_factory.getbasetemp() / f"set-{list(FAULTS.values()).index(wrong)}"
        (folder / "isa").mkdir(parents=True, exist_ok=True)
        (folder / "isa/new.h").write_text(
            '#define load_float16 right_float16\n#include "isa/portable.h"\n#undef load_float16\n'
            f"#define load_float16(from) {wrong}\n"
        )
        monkeypatch.delenv("QCOMPILE_CPU_ISA", raising=False)
        monkeypatch.setattr(NEW, "flags", ("-DQC_ISA=new", f"-I{folder}", "-O0"))
        monkeypatch.setattr(NEW, "is_proven", False)
        toolchain._first_working.cache_clear()
        monkeypatch.setattr(toolchain, "supported_isas", lambda: [NEW, Isa.PORTABLE])

    yield install
    toolchain._first_working.cache_clear()


@pytest.mark.parametrize(("fault", "wrong"), FAULTS.items(), ids=["wrong", "crashing"])
@torch.no_grad()
def test_a_faulty_set_gives_way_and_the_verdict_is_kept(new_set, monkeypatch, fault, wrong):
    new_set(wrong)
    model, x = nn.Linear(64, 100).eval(), torch.randn(5, 64)
    with pytest.warns(QCompileWarning, match=f"Running on portable and not on the avx512-vnni kernels.*{fault}"):
        q = qcompile.compile(model, "W8A16", (x,))
    assert relative_error(q(x), model(x)) < 0.02 and {layer.kernel for layer in q.report.layers} == {"cpp portable"}
    assert "the avx512-vnni kernels" in [skip.what for skip in q.report.skipped]

    monkeypatch.delattr(os, "fork")
    monkeypatch.delattr(subprocess, "run")
    with pytest.warns(QCompileWarning, match=fault):
        qcompile.compile(model, "W8A16", (x,))


def test_the_kernels_that_a_fault_does_not_touch_are_kept(new_set):
    new_set(next(iter(FAULTS.values())))
    spec = LinearSpec(IntEncoding(100, 64, 8, 64, scale_dtype=F32), F32)
    assert (built := CppTarget()).build([spec])[spec].name == "cpp avx512-vnni" and not built.refused


def test_a_check_that_does_not_finish_is_not_held_against_the_kernel(new_set, monkeypatch):
    new_set(next(iter(FAULTS.values())))
    spec = LinearSpec(FloatFormat(20, 12, F32), F32)
    with monkeypatch.context() as patch, pytest.warns(QCompileWarning, match="did not finish .status -9"):
        patch.setattr(check, "_disagreement", lambda *_: os.kill(os.getpid(), 9))
        assert CppTarget().build([spec])[spec].name == "cpp portable"
    assert CppTarget().build([spec])[spec].name == "cpp avx512-vnni"


def test_all_native_code_gives_way_when_the_compiler_does_not_know_the_set(monkeypatch):
    """As with GCC 10 on a processor that has AVX-VNNI."""
    usable = toolchain.chosen_isa()
    if usable is NEW:
        usable = toolchain.next_isa(NEW)
    monkeypatch.delenv("QCOMPILE_CPU_ISA", raising=False)
    monkeypatch.setattr(NEW, "flags", ("-mno-such-set",))
    monkeypatch.setattr(NEW, "is_proven", False)
    monkeypatch.setattr(toolchain, "supported_isas", lambda: [NEW, usable])
    monkeypatch.setattr(toolchain, "_first_working", toolchain._first_working.__wrapped__)
    with pytest.warns(QCompileWarning, match="not on the avx512-vnni kernels"):
        q = qcompile.compile(language_model("llama", num_hidden_layers=1))
    ids = q.generate(tokens(1, 4), max_new_tokens=1, do_sample=False)
    assert ids[0, -1] == q(ids[:, :-1]).logits[0, -1].argmax()
    assert not isinstance(search_library(), str)


def test_right_kernels_of_every_kind_pass(monkeypatch):
    everything = RowTransform(Norm.LAYER, 1e-5, gain=True, shift=True, hadamard=64, permute=True)
    forms, default = published(70, 256), IntEncoding(60, 192, 4, 64)
    specs = [
        LinearSpec(replace(default, rows=160), F32, everything, True, Activation.SILU, gated=True, residual=True),
        LinearSpec(default, F32, patches=Patches((3, 1), (2, 1), (1, 1), (1, 0), (1, 0))),
        LinearSpec(forms["iq4_xs"], F32, experts=3, fan=3),
        LinearSpec(forms["fp8_block"], F32),
        EmbeddingSpec(forms["mxfp4"], F32),
        EmbeddingSpec(TrellisEncoding(70, 100, 4, 38), F32),
        RowSpec(700, F32, RowTransform(Norm.RMS, 1e-6, rounding=Rounding.of(4, None, 700))),
    ]
    monkeypatch.setattr(isa := toolchain.chosen_isa(), "is_proven", isa is Isa.PORTABLE)
    assert all(kernel.name.startswith(f"cpp {isa.label}") for kernel in CppTarget().build(specs).values())
