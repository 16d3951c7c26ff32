"""Building, caching, tuning and threads."""

import copy
import dataclasses
import multiprocessing
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from cpu.cases import check, random_operands, random_weight
from models import language_model, tokens

import qcompile
from qcompile.codegen.cpu.source import in_groups, kernel_source
from qcompile.codegen.cpu.tiling import alternatives
from qcompile.codegen.cpu.toolchain import Toolchain, chosen_isa
from qcompile.codegen.oracle import Operands
from qcompile.codegen.spec import EmbeddingSpec, LinearSpec
from qcompile.errors import KernelBuildError, QCompileError
from qcompile.ir.encodings import IntEncoding
from qcompile.runtime.cpu import CppTarget, tuner
from qcompile.runtime.cpu.library import CORE
from qcompile.system import openmp
from qcompile.system.code_cache import cache_folder

SPEC = LinearSpec(IntEncoding(1000, 1100, 4, 64), torch.float32)


def bound(spec=SPEC):
    target, (weight, values) = CppTarget(), random_weight(spec.weight)
    return target.build([spec])[spec], values, random_operands(spec, target.pack(weight))


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("exact", [False, True])
def test_threads_and_tilings_change_no_bit(threads, exact):
    kernel, values, operands = bound(spec := dataclasses.replace(SPEC, exact_activations=exact))
    for x in (torch.randn(rows, 1100) for rows in (1, 3, 150)):
        threads(1)
        first = check(kernel, x, values, operands)
        for count in (2, 3, 7):
            threads(count)
            assert torch.equal(kernel(x, operands), first)
        threads(2)
        for field, options in alternatives(spec).items():
            for tiling in (dataclasses.replace(kernel.tiling, **{field: option}) for option in options):
                assert torch.equal(dataclasses.replace(kernel, tiling=tiling)(x, operands), first)


def test_the_own_pool_gives_the_bits_of_openmp(threads, request, monkeypatch):
    threads(3)
    kernel, _, operands = bound()
    inputs = [torch.randn(rows, 1100) for rows in (1, 150)]
    expected = [kernel(x, operands) for x in inputs]
    request.addfinalizer(lambda: openmp.give_threads(kernel.library[CORE]))
    with monkeypatch.context() as patch:
        patch.setattr(openmp, "RUNTIME", None)
        openmp.give_threads(kernel.library[CORE])
    with ThreadPoolExecutor(1, initializer=threads, initargs=[3]) as caller:  # whose team no earlier stall has cut
        assert all(map(torch.equal, caller.map(lambda x: kernel(x, operands), inputs), expected))
    assert openmp._POOLS.value  # it has made one


def test_several_python_threads(threads):
    threads(2)
    kernel, _, operands = bound()
    inputs = [torch.randn(1 + index % 9, 1100) for index in range(60)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda x: kernel(x, operands), inputs))
    assert all(torch.equal(y, kernel(x, operands)) for x, y in zip(inputs, together, strict=True))


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
@pytest.mark.parametrize("kernels", ["cpp", "reference"])
def test_a_forked_child_calls_the_model(threads, kernels):
    threads(2)
    model, ids = qcompile.compile(language_model("llama", num_hidden_layers=1), kernels=kernels), tokens(16, 64)

    def results():
        return model(ids).logits, model.generate(ids, max_new_tokens=3)

    def agrees():
        return all(map(torch.equal, results(), expected)) and torch.get_num_threads() == 2

    expected = results()
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(not agrees()))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0 and agrees()


DAMAGE = {
    "empty": lambda content: b"",
    "cut short": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
}


def test_damaged_files_of_the_cache_are_made_again(monkeypatch, tmp_path):
    spec = LinearSpec(IntEncoding(16, 32, 4, 32), torch.float32, exact_activations=True)
    toolchain, source = Toolchain.find(chosen_isa()), kernel_source(spec)
    monkeypatch.setenv("QCOMPILE_CACHE", str(tmp_path))
    toolchain.build(source)
    whole = {path: path.read_bytes() for path in tmp_path.iterdir() if path.suffix in (".so", ".cpp")}
    assert len(whole) == 2
    for name, damage in DAMAGE.items():
        for path, content in whole.items():
            path.write_bytes(damage(content))
        toolchain.build(source)
        assert all(path.read_bytes() == content for path, content in whole.items()), name


def test_linears_that_differ_only_in_rows_share_their_loops():
    specs = [SPEC, replace(SPEC, weight=replace(SPEC.weight, rows=37), bias=not SPEC.bias)]
    other = replace(SPEC, weight=replace(SPEC.weight, bits=3))
    assert in_groups([*specs, other]) == [specs, [other]]
    for spec, kernel in CppTarget().build(specs).items():
        weight, values = random_weight(spec.weight)
        for rows in (1, 3, 20):
            check(kernel, torch.randn(rows, 1100), values, random_operands(spec, CppTarget().pack(weight)))


def test_a_warm_build_runs_no_compiler(monkeypatch):
    kernel, _, _ = bound()
    monkeypatch.delattr(subprocess, "run")
    assert CppTarget().build([SPEC])[SPEC] == kernel == copy.deepcopy(kernel)


@pytest.mark.parametrize(("compiler", "cause"), [("no-such-compiler", "not a program"), ("false", "could not build")])
def test_a_missing_or_broken_compiler(monkeypatch, compiler, cause):
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(KernelBuildError, match=rf"{cause}.*install g\+\+"):
        CppTarget().build([SPEC])


def test_an_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv("QCOMPILE_CPU_ISA", "sse9")
    with pytest.raises(QCompileError, match=r"sse9.*portable"):
        CppTarget()


def test_wrong_tensors_never_reach_native_code():
    kernel, _, operands = bound()
    for x in (torch.randn(2, 1099), torch.randn(2, 1100).double()):
        with pytest.raises(QCompileError, match=r"takes torch.float32 \[2, 1100\]"):
            kernel(x, operands)
    with pytest.raises(QCompileError, match="its weight"):
        kernel(torch.randn(2, 1100), Operands((operands.weight[0][:-1],)))
    table = EmbeddingSpec(SPEC.weight, torch.float32)
    for index in (-1, 1000):
        with pytest.raises(QCompileError, match="0 to 999"):
            CppTarget().build([table])[table](torch.tensor([index]), operands)


def test_the_tuners_result_is_kept_and_found_again_if_damaged(monkeypatch):
    spec = LinearSpec(IntEncoding(40, 700, 4, 64), torch.float32, bias=True, residual=True)
    modelled, fastest = bound(spec)[0].tiling, tuner._fastest
    others = set(cache_folder().glob("*.json"))
    with monkeypatch.context() as tuning:
        tuning.setenv("QCOMPILE_TUNE", "1")
        tuning.setattr(tuner, "_fastest", lambda *args: dataclasses.replace(fastest(*args), block_rows=24))
        kernel, values, operands = bound(spec)
    check(kernel, torch.randn(70, 700), values, operands)
    assert bound(spec)[0].tiling == kernel.tiling != modelled
    (result,) = set(cache_folder().glob("*.json")) - others
    monkeypatch.setattr(tuner, "_fastest", lambda *args: kernel.tiling)
    for damage in DAMAGE.values():
        result.write_bytes(damage(result.read_bytes()))
        assert bound(spec)[0].tiling == kernel.tiling
    result.unlink()


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")
def test_clang(monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    kernel, values, operands = bound()
    for rows in (1, 7):
        check(kernel, torch.randn(rows, 1100), values, operands)
