"""Ahead-of-time packages, against the models that they were exported from. An export is slow, so there are two."""

import copy
import ctypes
import gc
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import transformers.integrations.moe  # noqa: F401  (it defines the op of the experts)
from models import VOCABULARY, language_model, randomize, relative_error, tokens
from tokenizer import tiny_tokenizer
from torch import nn
from torch._inductor import config as inductor_config

import qcompile
from qcompile import QCompileError
from qcompile.codegen.cpu.isa import Isa
from qcompile.codegen.cpu.toolchain import chosen_isa
from qcompile.formats import artifact
from qcompile.formats.artifact.folder import is_package
from qcompile.formats.artifact.manifest import MANIFEST, write_manifest
from qcompile.runtime import aoti
from qcompile.runtime.aoti import build, writing
from qcompile.runtime.bind import Machine

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="packages are for Linux")
needs_vectors = pytest.mark.skipif(chosen_isa() is Isa.PORTABLE, reason="the package needs no special instructions")

ROOT = Path(__file__).parents[2]
EVERYTHING = {"return_dict_in_generate": True, "output_logits": True}
STRANGE = '*/ #error "'


def opened(folder, **options):
    return qcompile.load(folder, allow_native_code=True, **options)


def described_anew(folder, **changes):
    description = folder / "package.json"
    description.write_text(json.dumps(json.loads(description.read_text()) | changes))
    write_manifest(folder, {path.name for path in folder.iterdir()} - {MANIFEST})


def global_state():
    environment = {name: value for name, value in os.environ.items() if name.startswith(("TORCH", "TRITON", "CXX"))}
    return inductor_config.get_config_copy(), torch.get_rng_state().tolist(), environment, torch.get_num_threads()


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    """bfloat16, with a window, tied tables, rotations, trellis codes, FP4, and an outlier that the head ignores."""
    source = language_model("mistral", dtype=torch.bfloat16, tie_word_embeddings=True)
    source.model.norm.weight.data[7], source.lm_head.weight.data[:, 7] = 2000, 0
    overrides = {"down_proj": qcompile.Scheme(4, encoding="trellis"), "o_proj": "NVFP4A16"}
    settings = {"overrides": overrides, "tokenizer": tiny_tokenizer()}
    model = qcompile.compile(source, method="rtn", rotate=("online", "R4"), **settings)
    folder, before = tmp_path_factory.mktemp("aoti") / "it's a package", global_state()
    model.export(folder, format="aoti")
    return SimpleNamespace(model=model, folder=folder, states=(before, global_state()), package=opened(folder))


@pytest.fixture
def copied(lm, tmp_path):
    return shutil.copytree(lm.folder, tmp_path / "copy")


class Mixed(nn.Module):
    """A table, a convolution, a norm that no linear takes in, experts, scans, indexing, and a condition on a size."""

    def __init__(self):
        super().__init__()
        self.table, self.mix, self.norm = nn.Embedding(30, 32), nn.Conv1d(32, 32, 3, padding=1), nn.LayerNorm(24)
        self.experts = nn.Parameter(torch.zeros(3, 8, 24))
        self.add_module(STRANGE, nn.Linear(32, 24))

    def forward(self, x, *, ids):
        assert x.shape[1] % 2 == 0
        y = (self.mix((x + self.table(ids)).mT) + x.mT).relu().mT
        y = self.norm(getattr(self, STRANGE)(y))
        heads = y.unflatten(2, (3, 8)).tanh() / 4
        for rates, beta in ((None, heads[..., 0].sigmoid()), (self.experts[..., :1].abs(), None)):
            y = y + torch.ops.qcompile.scan(heads, heads, heads, -heads[..., :1, None].abs(), rates, beta).flatten(2)
        ends = torch.stack([(ids < bound).sum() for bound in (0, 7, 15)]).int()  # an empty group, and rows left over
        z = torch.ops.transformers.grouped_mm_fallback(y.flatten(0, 1), self.experts.mT, ends)
        varying = self.experts.mT * x.mean()  # no constant, so it stays a grouped product
        z = z + torch.ops.transformers.grouped_mm_fallback(y.flatten(0, 1), varying, ends)
        return {
            "mean": y.softmax(-1).mean(1),
            "rest": (z, self.experts.flatten(0, 1)[ids.long()].exp(), y.argmax(-1), 3),
            "cached": torch.ops.qcompile.round_cache(x, 4),
        }


def mixed_input(batch, length):
    return torch.randn(batch, 32, length).mT, torch.randint(20, (batch, length), dtype=torch.int32)


@pytest.fixture(scope="module")
def plain(tmp_path_factory, lm):
    """From an artifact on the reference kernels, for the portable instructions, over another package."""
    folder, (x, ids) = tmp_path_factory.mktemp("aoti"), mixed_input(3, 6)
    options = {"kernels": "reference", "exact_activations": True}
    asked = options | {"overrides": {"mix": "W8A16"}}
    model = qcompile.compile(randomize(Mixed()), example_inputs=(x,), example_kwargs={"ids": ids}, **asked)
    model.save(folder / "artifact")
    shutil.copytree(lm.folder, folder / "package")
    (folder / "package" / "notes.txt").write_text("mine")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QCOMPILE_CPU_ISA", "portable")
        qcompile.load(folder / "artifact", **options).export(folder / "package", format="aoti")
    return SimpleNamespace(model=model, folder=folder / "package", package=opened(folder / "package"))


@pytest.fixture(scope="module")
def example(tmp_path_factory, lm):
    folder = tmp_path_factory.mktemp("example")
    subprocess.run(["sh", ROOT / "examples/aoti/build.sh", torch.__path__[0]], cwd=folder, check=True)

    def run(*arguments, prefix=(), **environment):
        command = [*prefix, folder / "generate", lm.folder / "model.pt2", *map(str, arguments)]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (1, 9), (3, 1), (2, 128)])
def test_forward_at_any_size(lm, batch, length):
    ids = tokens(batch, length)
    mask = (torch.arange(length) >= torch.arange(batch)[:, None] * length // 4).long()
    actual, expected = (model(ids, attention_mask=mask, labels=ids).logits for model in (lm.package, lm.model))
    assert actual.dtype == torch.bfloat16 and relative_error(actual, expected) < 5e-3


@pytest.mark.parametrize(("batch", "length", "new"), [(1, 1, 127), (3, 9, 70), (7, 100, 3)])
def test_generate_gives_the_same_bits(lm, batch, length, new):
    ids = tokens(batch, length)
    mask = (torch.arange(length) >= torch.arange(batch)[:, None]).long()
    options = {"attention_mask": mask, "max_new_tokens": new, "min_new_tokens": new, **EVERYTHING}
    actual, expected = (model.generate(ids, **options) for model in (lm.package, lm.model))
    assert actual.sequences.shape == (batch, length + new) and torch.equal(actual.sequences, expected.sequences)
    assert torch.equal(torch.stack(actual.logits), torch.stack(expected.logits))


def test_the_rounding_is_guarded(lm, tmp_path):
    lm.model.save(tmp_path / "artifact")
    unrounded, ids = qcompile.load(tmp_path / "artifact", kernels="reference"), tokens(2, 20)
    assert relative_error(lm.package(ids).logits, unrounded(ids).logits) < 0.04


def test_sampling_from_text(lm):
    def sample(model):
        torch.manual_seed(1)
        prompt = model.tokenizer("The capital", return_tensors="pt")
        return model.generate(**prompt, max_new_tokens=20, do_sample=True, top_k=9, num_return_sequences=2)

    assert torch.equal(sample(lm.package), sample(lm.model))


def test_threads_share_a_package(lm):
    def generate(seed, model=lm.package):
        return model.generate(tokens(1, 5, seed), max_new_tokens=40).tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(generate, range(6))) == [generate(seed, lm.model) for seed in range(6)]


def test_a_child_that_was_forked_in_c_calls_the_package(lm):
    def results():
        return lm.package(ids).logits, lm.package.generate(ids, max_new_tokens=3)

    ids, threads = tokens(16, 64), torch.get_num_threads()
    torch.set_num_threads(2)
    expected = results()
    if not (child := ctypes.PyDLL(None).fork()):  # this runs none of Python's own hooks
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os._exit(not all(map(torch.equal, results(), expected)))
        finally:
            os._exit(2)
    torch.set_num_threads(threads)
    assert os.waitpid(child, 0)[1] == 0


def test_report_and_config_come_along(lm):
    assert lm.package.report.to_dict() == lm.model.report.to_dict()
    assert lm.package.config.sliding_window == 5


def test_export_leaves_global_state_alone(lm):
    from torch._inductor.cpu_vec_isa import valid_vec_isa_list

    assert lm.states[0] == lm.states[1]
    with inductor_config.patch({"cpp.vec_isa_ok": True}):  # a list that export had left would be empty
        assert bool(valid_vec_isa_list()) == bool(valid_vec_isa_list.__wrapped__())
    valid_vec_isa_list.cache_clear()


def test_runs_with_no_compiler_and_no_cache(lm, copied, tmp_path):
    script = """
import shutil, sys, torch, qcompile
model = qcompile.load(sys.argv[1], allow_native_code=True)
shutil.rmtree(sys.argv[1])
ids = torch.tensor([[5, 6, 7]])
print([model.generate(ids, max_new_tokens=9).tolist(), model(ids).logits.argmax(-1).tolist()])
"""
    cache, ids = tmp_path / "cache", torch.tensor([[5, 6, 7]])
    environment = {"PATH": "", "CXX": "missing", "QCOMPILE_CACHE": str(cache), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-W", "error::UserWarning", "-c", script, copied]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    expected = [lm.model.generate(ids, max_new_tokens=9).tolist(), lm.model(ids).logits.argmax(-1).tolist()]
    assert json.loads(printed) == expected and not cache.exists()


def test_weights_are_shared_and_freed(lm, plain):
    def resident():
        gc.collect()
        return sum("qcompile-weights" in x.path for x in psutil.Process().memory_maps(grouped=False))

    expected = lm.package.generate(tokens(), max_new_tokens=3)
    before, second = resident(), opened(lm.folder)
    assert torch.equal(second.generate(tokens(), max_new_tokens=3), expected) and resident() == before
    del second
    assert resident() == before - 1
    assert torch.equal(copy.deepcopy(lm.package).generate(tokens(), max_new_tokens=3), expected)


@pytest.mark.parametrize(("batch", "length"), [(1, 2), (5, 38), (0, 4)])
def test_plain_module(plain, batch, length):
    x, ids = mixed_input(batch, length)
    torch.testing.assert_close(plain.package(x, ids=ids), plain.model(x, ids=ids), atol=1e-4, rtol=1e-4)


def test_the_environment_picks_the_instructions(plain, monkeypatch):
    monkeypatch.setenv("QCOMPILE_CPU_ISA", "portable")
    assert {layer.kernel for layer in opened(plain.folder).report.layers} == {"cpp portable"}


def test_export_replaces_only_the_old_package(plain):
    names = {path.name for path in plain.folder.iterdir()}
    assert names == {MANIFEST, "model.pt2", "package.json", "report.json", "README.md", "notes.txt"}


def test_bad_input(lm, plain):
    x, ids = mixed_input(2, 4)
    for call, message in [
        (lambda: lm.package(torch.tensor([[3, VOCABULARY]])), "outside an embedding table of 101 rows"),
        (lambda: lm.package.generate(tokens(), max_new_tokens=500), "context of 128"),
        (lambda: plain.package(x, ids=ids - 20), "outside an embedding table of 30 rows"),
        (lambda: plain.package(x[..., :31], ids=ids), "has shape"),
        (lambda: plain.package(x[:, :3], ids=ids[:, :3]), "another path at these sizes"),
        (lambda: plain.package.generate(ids), "needs a causal language model"),
        (lambda: plain.package.to("meta"), "only on the CPU"),
        (lambda: plain.package.save(plain.folder), "cannot be saved"),
        (lambda: plain.package.export(plain.folder, format="aoti"), "cannot be saved or exported"),
    ]:
        with pytest.raises(QCompileError, match=message):
            call()


def test_a_bad_index_does_not_end_the_process(plain, capfd):
    x, ids = mixed_input(40, 200)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with pytest.raises(QCompileError, match="wrote why to stderr"):
            plain.package(x, ids=ids + 10)  # inside the table, and outside what is indexed
    finally:
        torch.set_num_threads(threads)
    assert "index out of bounds" in capfd.readouterr().err


def test_a_model_with_no_step_says_so_and_still_generates(lm, copied):
    source = language_model("llama", num_hidden_layers=1)
    source.model.layers[0].mlp.register_forward_hook(lambda module, args, y: y.cumsum(1))
    model = qcompile.compile(source, method="rtn", rotate=(), kernels="reference")
    report = model.report
    with pytest.warns(qcompile.QCompileWarning, match="without the KV cache"):
        assert writing._native_step(model._engine.bound, report) is None
    assert report.skipped[-1].what == "the KV cache"

    described_anew(copied, page=None)
    ids = tokens(1, 4)
    expected = lm.model(ids).logits[:, -1].float()
    actual = opened(copied).generate(ids, max_new_tokens=3, min_new_tokens=3, **EVERYTHING)
    assert actual.sequences.shape == (1, 7) and relative_error(actual.logits[0], expected) < 5e-3


def test_the_forward_program_checks_its_inputs(lm):
    package, ids = aoti.load(lm.folder, Machine(), True), tokens(2, 9)[:, :6]
    good = [ids, torch.ones_like(ids), torch.arange(6).expand(2, 6)]
    assert torch.equal(package.run("model", good)[0], package.run("model", [x.contiguous() for x in good])[0])
    for index, bad in [(0, ids.int()), (1, good[1].bool()), (1, good[1][:, :5]), (2, good[2][None])]:
        with pytest.raises(QCompileError, match=r"wrong type, shape or device|wrote why to stderr"):
            package.run("model", [*good[:index], bad, *good[index + 1 :]])


def test_the_step_checks_its_inputs_and_keeps_the_cache(lm):
    package, ids = aoti.load(lm.folder, Machine(), True), tokens(2, 60)
    cache = torch.zeros(package.page.shape(2, 64), dtype=torch.uint8)
    good = [ids, torch.ones_like(ids), torch.arange(60).expand(2, 60), cache]
    for index, bad, message in [
        (0, ids + VOCABULARY, "tokens from 0 to 100"),
        (0, ids.int(), "must be int64"),
        (1, good[1][:1], "must be int64"),
        (2, good[2] + 100, "positions from 0 to 127"),
        (3, cache[:1], "cache must be"),
        (3, cache[..., :-64].contiguous(), "cache must be"),
    ]:
        with pytest.raises(QCompileError, match=message):
            package.run("step", [*good[:index], bad, *good[index + 1 :]])
    expected = lm.model.generate(ids, attention_mask=good[1], max_new_tokens=1, **EVERYTHING).logits[0]
    assert torch.equal(package.run("step", good)[0], expected)
    with pytest.raises(QCompileError, match="holds only 64 tokens"):
        package.run("step", good)


def test_load_needs_permission_and_fitting_options(lm):
    for allowed in ({}, {"allow_native_code": "no"}):
        with pytest.raises(QCompileError, match=r"holds machine code.*allow_native_code=True"):
            qcompile.load(lm.folder, **allowed)
    with pytest.raises(QCompileError, match="not an artifact"):  # as the commands open a folder
        artifact.load(lm.folder)
    with pytest.raises(QCompileError, match="only its own kernels"):
        opened(lm.folder, kernels="reference")
    with pytest.raises(QCompileError, match="round activations"):
        opened(lm.folder, exact_activations=True)


@pytest.mark.parametrize("name", ["model.pt2", "package.json", "tokenizer.json", MANIFEST])
def test_a_changed_bit_is_caught(copied, name):
    content = bytearray((copied / name).read_bytes())
    content[len(content) // 2] ^= 1
    (copied / name).write_bytes(content)
    with pytest.raises(QCompileError, match=f"is damaged. {name}"):
        opened(copied)


@pytest.mark.parametrize(
    ("change", "message"), [({"torch": "12.1.0"}, "built with torch 12.1"), ({"platform": "linux-s390x"}, "s390x")]
)
def test_another_system_is_refused(copied, change, message):
    described_anew(copied, **change)
    with pytest.raises(QCompileError, match=message):
        opened(copied)


@needs_vectors
def test_lesser_instructions_are_refused(lm, monkeypatch):
    monkeypatch.setenv("QCOMPILE_CPU_ISA", "portable")
    with pytest.raises(QCompileError, match=r"built for \S+ instructions, but QCOMPILE_CPU_ISA allows only"):
        opened(lm.folder)


def test_other_folders_are_not_replaced(lm, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    lm.model.save(tmp_path / "artifact")
    for folder, message in [(tmp_path, "is not empty"), (tmp_path / "artifact", "holds an artifact")]:
        with pytest.raises(QCompileError, match=message):
            lm.model.export(folder, format="aoti")
    assert (tmp_path / "notes.txt").exists() and not is_package(tmp_path / "artifact")


def test_a_failed_export_leaves_the_old_package(lm, copied, monkeypatch):
    def fill_the_disk(self, path, *rest):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(build.Builder, "native_ops", lambda *_: "")
    monkeypatch.setattr(build.Builder, "archive", fill_the_disk)
    before = {path: path.read_bytes() for path in copied.iterdir()}
    with pytest.raises(QCompileError, match="No space left"):
        lm.model.export(copied, format="aoti")
    assert {path: path.read_bytes() for path in copied.iterdir()} == before


def test_what_cannot_be_exported_is_named(lm, tmp_path, monkeypatch):
    @torch.library.custom_op("aoti_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    twice.register_fake(torch.empty_like)

    class Custom(nn.Linear):
        def forward(self, x):
            return twice(super().forward(x))

    custom = qcompile.compile(Custom(16, 16), example_inputs=(torch.ones(2, 16),), kernels="reference")
    with pytest.raises(QCompileError, match="no code for aoti_test::twice"):
        custom.export(tmp_path, format="aoti")
    on_a_gpu = replace(lm.model._bound, machine=Machine(torch.device("cuda:0")))
    with pytest.raises(QCompileError, match="this model is on cuda:0"):
        aoti.export(on_a_gpu, lm.model._assets, tmp_path)
    monkeypatch.setenv("CXX", "missing")
    with pytest.raises(QCompileError, match=r"needs the C\+\+ kernels.*'missing'"):
        lm.model.export(tmp_path, format="aoti")
    assert not list(tmp_path.iterdir())


def test_the_example_generates_without_python(lm, example):
    expected = lm.model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=70)[0, 3:]
    assert list(map(int, example(70, 5, 6, 7).stdout.split())) == expected.tolist()


@needs_vectors
def test_the_example_is_refused_lesser_instructions(example):
    result = example(3, 5, QCOMPILE_CPU_ISA="portable")
    assert (result.returncode, result.stdout) == (1, "") and "QCOMPILE_CPU_ISA allows only portable" in result.stderr


@needs_vectors
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs QEMU to stand in for an old processor")
def test_the_example_is_refused_on_an_old_processor(example):
    result = example(3, 5, prefix=(shutil.which("qemu-x86_64"), "-cpu", "Nehalem"))
    assert (result.returncode, result.stdout) == (1, "") and "which this processor lacks" in result.stderr
