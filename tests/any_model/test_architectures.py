"""`benchmarks/architectures.py` on a seeded handful of transformers' types, and on faults that it must find."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import qcompile
from qcompile.report import Report

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def sweep(*arguments):
    command = [sys.executable, BENCHMARKS / "architectures.py", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_one_type_of_each_kind_is_right(tmp_path):
    result = sweep("--sample", 1, "--seed", 2, "--output", output := tmp_path / "sweep.jsonl")
    assert result.returncode == 0, result.stdout + result.stderr
    lines = [json.loads(row) for row in output.read_text().splitlines()]
    assert [x["kind"] for x in lines] == ["causal", "image-text", "sequence", "seq2seq", "image"]
    assert all(x["verdict"].startswith("right") and "reloaded" in x["errors"] for x in lines), result.stdout


class Planted:
    """Stands for a compiled model. It is the original, but for what `fault` does to each call's arguments."""

    graph_module, report = object(), Report()

    def __init__(self, model, fault):
        self.model, self.fault = model, fault

    def __call__(self, **call):
        return self.model(**self.fault(call))

    def generate(self, **call):
        return self.model.generate(**self.fault(call))

    def save(self, folder):
        pass


@pytest.fixture
def judged(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    architectures = importlib.import_module("architectures")

    def judge(kind, model_type, fault):
        planted = Planted(architectures.tiny_model(kind, model_type), fault)
        monkeypatch.setattr(qcompile, "compile", lambda *args, **kwargs: planted)
        monkeypatch.setattr(qcompile, "load", lambda *args, **kwargs: planted)
        return list(architectures.judge(kind, model_type))[-1]

    return judge


def changing(name, change):
    return lambda call: call | {name: change(call[name])} if name in call else call


def raising(error):
    def fault(call):
        if call["input_ids"].numel() == 1:
            raise error
        return call

    return fault


@pytest.mark.parametrize(
    ("kind", "model_type", "fault", "found_by"),
    [
        ("causal", "llama", changing("attention_mask", torch.ones_like), {"left padding", "generate, padded"}),
        ("causal", "llama", changing("position_ids", lambda x: None), {"restarted, no mask or cache"}),
        ("causal", "llama", changing("labels", lambda x: x.clamp(min=0)), {"labels"}),
        ("sequence", "bert", changing("token_type_ids", torch.zeros_like), {"token types"}),
        ("seq2seq", "t5", changing("attention_mask", torch.ones_like), {"right padding", "generate, padded"}),
        ("image-text", "qwen2_vl", changing("pixel_values", torch.zeros_like), {"taller picture", "generate, picture"}),
        ("image", "resnet", changing("pixel_values", lambda x: x.flip(-1)), {"picture", "reloaded"}),
    ],
)
def test_a_planted_fault_is_called_wrong(judged, kind, model_type, fault, found_by):
    line = judged(kind, model_type, fault)
    assert line.verdict == "WRONG"
    assert line.failures.keys() >= found_by
    assert "plain" not in line.failures


@pytest.mark.parametrize(
    ("fault", "verdict", "why"),
    [
        (dict, "right and fast", ""),
        (raising(qcompile.QCompileError("Too short.")), "refused", "one token: Too short."),
        (raising(KeyError(1)), "traceback", "one token: KeyError: 1"),
    ],
)
def test_the_other_verdicts(judged, fault, verdict, why):
    line = judged("causal", "llama", fault)
    assert (line.verdict, line.why, line.left_out) == (verdict, why, {})
