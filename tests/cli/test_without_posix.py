"""What Windows or macOS lacks is taken away here, one kind at a time."""

import io
import mmap
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
import torch
from models import language_model, tokens

import qcompile
from qcompile.cli import main, measure
from qcompile.formats.artifact.shards import Shard


def test_a_model_compiles_saves_over_its_open_files_and_generates(monkeypatch, tmp_path):
    model, ids = language_model("llama", num_hidden_layers=1), tokens(1, 5)
    qcompile.compile(model, "float").save(tmp_path)
    for module, starts in ((mmap, ("MAP_", "MADV_", "PROT_")), (os, ("fork", "sched_", "sysconf", "posix_", "getuid"))):
        for name in (name for name in dir(module) if name.startswith(starts)):
            monkeypatch.delattr(module, name)
    for name in ("resource", "triton"):
        monkeypatch.setitem(sys.modules, name, None)
    known = {name: x for name, x in torch.cpu.get_capabilities().items() if "cache" not in name and name != "cpu_name"}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: known)
    monkeypatch.setattr(psutil, "swap_memory", Mock(side_effect=RuntimeError("Performance counters may be disabled")))
    opened, open_shard, replace = set(), Shard.__init__, Path.replace

    def refusing(self, target):
        if target.exists() and target.stat().st_ino in opened:
            raise PermissionError(13, "Access is denied")
        return replace(self, target)

    def noting(self, path, *rest):
        opened.add(path.stat().st_ino)
        open_shard(self, path, *rest)

    monkeypatch.setattr(Shard, "__init__", noting)
    monkeypatch.setattr(Path, "replace", refusing)
    before, loaded = sorted(tmp_path.iterdir()), qcompile.load(tmp_path)
    loaded.save(tmp_path)
    assert opened and sorted(tmp_path.iterdir()) == before
    for q in (loaded, qcompile.load(tmp_path)):
        assert torch.equal(q.generate(ids, max_new_tokens=5), model.generate(ids, max_new_tokens=5))
        assert not q.report.skipped


def test_bench_needs_no_fork_server_and_no_resource_module(monkeypatch):
    asked = []
    monkeypatch.setitem(sys.modules, "resource", None)
    monkeypatch.setattr(measure, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: SimpleNamespace(peak_wset=123))
    monkeypatch.setattr(
        measure, "ProcessPoolExecutor", lambda _, context: asked.append(context) or ThreadPoolExecutor()
    )
    assert measure.isolated("Timing", measure._peak, torch.device("cpu")) == 123
    assert asked[0].get_start_method() == "spawn"


@pytest.mark.parametrize(("system", "read", "written"), [("win32", "é", "é世".encode()), ("linux", "Ã©", b"\xe9?")])
def test_pipes_in_a_narrow_encoding_take_any_text(monkeypatch, system, read, written):
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    for name, content in (("stdin", "é".encode()), ("stdout", b""), ("stderr", b"")):
        monkeypatch.setattr(sys, name, io.TextIOWrapper(io.BytesIO(content), "cp1252"))
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    monkeypatch.setattr("qcompile.cli._app", lambda _: lambda *_, **__: print("é世", end="", flush=True))
    monkeypatch.setattr(sys, "platform", system)
    main([])
    assert (sys.stdin.read(), sys.stdout.buffer.getvalue()) == (read, written)
