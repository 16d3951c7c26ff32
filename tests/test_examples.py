"""Every example runs, offline and on a tiny model, and shows what it says that it does."""

import runpy
import sys
from pathlib import Path

import pytest
from models import language_model, relative_error
from tokenizer import tiny_tokenizer

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(tmp_path, monkeypatch):
    language_model(num_hidden_layers=1).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path)])
    return lambda name: runpy.run_path(str(EXAMPLES / f"{name}.py"))


def test_each_example_has_a_test():
    assert [path.name for path in EXAMPLES.glob("*.py") if f"test_{path.stem}" not in globals()] == []


def test_language_model(example):
    names = example("language_model")
    assert names["model"].report.calibration_tokens > 0
    assert names["output"].shape[1] > names["inputs"]["input_ids"].shape[1]


def test_plain_module(example):
    names = example("plain_module")
    blind, calibrated = (relative_error(names[name](names["x"]), names["expected"]) for name in ("blind", "calibrated"))
    assert calibrated < 0.7 * blind


def test_custom_pass(example):
    names = example("custom_pass")
    plain, folded = ([node.op for node in names[name].graph_module.graph.nodes] for name in ("plain", "folded"))
    assert "call_function" in plain and folded == ["placeholder", "call_module", "call_module", "output"]
    assert relative_error(names["folded"](names["x"]), names["plain"](names["x"])) < 1e-3


def test_save_and_load(example, capsys):
    example("save_and_load")
    assert "the same bits: True\n<s>The capital of France is" in capsys.readouterr().out


def test_torch_compile(example, capsys):
    names = example("torch_compile")
    assert names["output"].shape[1] == names["inputs"]["input_ids"].shape[1] + 8
    assert "kernels: cpp" in capsys.readouterr().out
