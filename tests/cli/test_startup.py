"""What a start leaves out: heavy imports, and repacking that it has done before."""

import json
import math
import os
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from models import language_model, tokens
from tokenizer import tiny_tokenizer

import qcompile
from qcompile.cli import measure
from qcompile.cli.flags import RunFlags
from qcompile.codegen.cpu.isa import Isa
from qcompile.codegen.cpu.toolchain import chosen_isa
from qcompile.errors import QCompileError
from qcompile.formats import artifact
from qcompile.runtime.cpu import CppTarget
from qcompile.system import digests, weight_cache

HEAVY = {
    *("transformers", "huggingface_hub", "sympy", "networkx", "rich", "jinja2", "filelock", "triton"),
    *("torch._dynamo", "torch._inductor", "torch.fx.experimental.symbolic_shapes"),
    *("qcompile.api", "qcompile.pipeline", "qcompile.algorithms", "qcompile.frontend.capture", "qcompile.runtime.gpu"),
}
START = """
import sys
import qcompile.cli

def generate(*flags):
    try:
        qcompile.cli.main(["generate", sys.argv[1], "Hello", "-n", "3", "--device", "cpu", *flags])
    except SystemExit as stop:
        assert not stop.code
    print("\\nmodules", *sys.modules)

generate("--raw", "--temperature", "0.7", "--top-p", "0.9")
generate()
import torch
qcompile.load(sys.argv[1]).generate(torch.tensor([[1, 5]]), max_new_tokens=2)
print("\\nmodules", *sys.modules)
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A mixture of experts with a chat template, and its logits."""
    model, folder = language_model("mixtral", num_hidden_layers=1), tmp_path_factory.mktemp("start") / "artifact"
    (compiled := qcompile.compile(model, "W4A16", tokenizer=tiny_tokenizer())).save(folder)
    compiled.generate(tokens(1, 3), max_new_tokens=1, do_sample=True)  # which builds the rest of the library
    return SimpleNamespace(folder=folder, logits=compiled(tokens()).logits)


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """An empty cache that takes weights of any size, and a list that grows with each weight that is repacked."""
    repacked, pack = [], CppTarget._pack_into
    monkeypatch.setattr(weight_cache, "LEAST_BYTES", 1)
    for module in (weight_cache, digests):
        monkeypatch.setattr(module, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1e12))
    monkeypatch.setattr(CppTarget, "_pack_into", lambda *args: repacked.append(1) or pack(*args))

    def load(folder):
        repacked.clear()
        model = qcompile.load(folder)
        weight_cache.finish_writing()
        return model, bool(repacked)

    return SimpleNamespace(load=load, files=lambda: sorted((tmp_path / "weights").glob("*.bin")))


def test_a_warm_start_imports_nothing_heavy(saved):
    for _ in range(1 if chosen_isa() is Isa.AVX2 else 2):  # other sets pass their check in the first run
        result = subprocess.run([sys.executable, "-c", START, saved.folder], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
    raw, chat, loaded = (set(x.split()) for x in result.stdout.splitlines() if x.startswith("modules "))
    assert raw & HEAVY == set()
    assert chat & HEAVY == loaded & HEAVY == {"jinja2"}


def test_a_loaded_model_can_be_traced_before_its_first_call(saved):
    model = torch.compile(qcompile.load(saved.folder), fullgraph=True, backend="eager")
    assert torch.equal(model(tokens(), use_cache=False).logits, saved.logits)


def test_a_second_load_repacks_nothing_and_saves_the_same_files(saved, cache, tmp_path):
    assert cache.load(saved.folder)[1]
    model, has_repacked = cache.load(saved.folder)
    assert not has_repacked and torch.equal(model(tokens()).logits, saved.logits)
    model.save(tmp_path / "again")
    for path in (*saved.folder.glob("*.safetensors"), saved.folder / "tokenizer_state.json"):
        assert (tmp_path / "again" / path.name).read_bytes() == path.read_bytes()
    (file,) = cache.files()
    assert os.name != "posix" or file.stat().st_mode & 0o077 == file.parent.stat().st_mode & 0o077 == 0


def test_a_damaged_file_of_the_cache_is_made_again(saved, cache):
    cache.load(saved.folder)
    (file,), (model, _) = cache.files(), cache.load(saved.folder)
    whole = file.read_bytes()
    flipped = (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (0, 39, 40, len(whole) // 2))
    for content in (b"", whole[:-64], whole + b"0", *flipped):
        file.write_bytes(content)
        assert torch.equal(model(tokens()).logits, saved.logits)
        assert cache.load(saved.folder)[1] and file.read_bytes() == whole


def test_a_changed_artifact_never_meets_old_weights(saved, cache, tmp_path):
    shutil.copytree(saved.folder, folder := tmp_path / "artifact")
    cache.load(folder)
    (shard,), (program, assets) = folder.glob("weights-*"), artifact.load(saved.folder)
    before = shard.stat()
    weight = next(x for x in program.constants() if x.format)
    (changed := weight.load()).tensors["codes"].bitwise_not_()
    program.replace_constants({weight: type(weight).of(changed, weight.type.dtype)})
    artifact.save(program, assets, folder)
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    model, has_repacked = cache.load(folder)
    assert has_repacked and not torch.equal(model(tokens()).logits, saved.logits)


@pytest.mark.skipif(os.name != "posix", reason="needs a ctime")
def test_a_shard_is_hashed_again_only_if_it_has_changed(saved, cache, monkeypatch, tmp_path):
    shutil.copytree(saved.folder, folder := tmp_path / "artifact")
    (shard,), hashed, digest = folder.glob("weights-*"), [], digests._digest
    monkeypatch.setattr(digests, "_digest", lambda path, size: hashed.append(path) or digest(path, size))
    time.sleep(0.06 if (before := shard.stat()).st_ctime_ns % 10**9 else 2)
    cache.load(folder), cache.load(folder)
    assert hashed.count(shard) == 1

    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    time.sleep(0.06)
    with pytest.raises(QCompileError, match="checksum is wrong"):
        cache.load(folder)


@pytest.mark.skipif(os.name != "posix", reason="needs a ctime")
@pytest.mark.parametrize("is_vector", [True, False])
def test_no_byte_that_a_disk_has_spoiled_is_used(saved, cache, monkeypatch, tmp_path, is_vector):
    shutil.copytree(saved.folder, folder := tmp_path / "artifact")
    (shard,), task = folder.glob("weights-*"), digests.digest_task
    monkeypatch.setattr(digests, "digest_task", lambda path: (path, task(path)[1]))  # as if its times never changed
    monkeypatch.setattr(digests, "time", SimpleNamespace(time=lambda: time.time() + 2))
    cache.load(folder)
    start = 8 + int.from_bytes((whole := shard.read_bytes())[:8], "little")
    tensors = [x for x in json.loads(whole[8:start]).values() if (len(x["shape"]) == 1) == is_vector]
    at = start + max(tensors, key=lambda x: math.prod(x["shape"]))["data_offsets"][0]
    shard.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
    if not is_vector:
        cache.load(folder)[0].save(tmp_path / "again")
        assert (tmp_path / "again" / shard.name).read_bytes() == whole
        cache.files()[0].write_bytes(b"")
    with pytest.raises(QCompileError, match="checksum is wrong"):
        cache.load(folder)


def test_the_cache_keeps_to_its_limit_and_to_the_disk(saved, cache, monkeypatch):
    weights = [memoryview(bytes(1000))]
    monkeypatch.setenv("QCOMPILE_WEIGHT_CACHE", "2.5e-6")
    for age, name in enumerate("abc"):
        assert weight_cache.write_later(name, "key", weights) is None
        weight_cache.finish_writing()
        os.utime(weight_cache._path(name), (age, age))
        assert weight_cache.read("a", "key")  # so that "b" is the one that was used longest ago
    assert [bool(weight_cache.read(name, "key")) for name in "abc"] == [True, False, True]
    assert weight_cache.read("a", "another key") is None

    assert "QCOMPILE_WEIGHT_CACHE allows" in str(cache.load(saved.folder)[0].report.skipped)
    monkeypatch.delenv("QCOMPILE_WEIGHT_CACHE")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1e6))
    assert "nearly full" in str(cache.load(saved.folder)[0].report.skipped) and len(cache.files()) == 2
    monkeypatch.setenv("QCOMPILE_WEIGHT_CACHE", "much")
    with pytest.raises(QCompileError, match="a number of GB"):
        cache.load(saved.folder)


def test_what_a_killed_writer_left_is_deleted(cache):
    (folder := weight_cache._path("a").parent).mkdir()
    for name in ("killed", "running"):
        (folder / f"{name}.partial").write_bytes(b"weights")
    os.utime(folder / "killed.partial", (time.time() - 3600,) * 2)
    weight_cache.write_later("a", "key", [memoryview(bytes(1000))])
    weight_cache.finish_writing()
    assert [x.stem for x in folder.glob("*.partial")] == ["running"] and cache.files()


def test_bench_writes_no_weights_while_it_times(saved, cache):
    measure.quantized(saved.folder, measure.Work(2, 2, 1, 1, 50), RunFlags(device="cpu"))
    weight_cache.finish_writing()
    assert not cache.files()
