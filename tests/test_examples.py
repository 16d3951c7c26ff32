"""Every example runs, offline and on a tiny model, and shows what it says that it does."""

import runpy
import sys
from pathlib import Path

import pytest
import transformers
from encoders import assert_alike, saved_embedder, saved_encoder, saved_whisper
from models import language_model, relative_error
from tokenizer import tiny_tokenizer

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(tmp_path, monkeypatch):
    language_model(num_hidden_layers=1).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path)])
    return lambda name: runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.fixture
def example_on(monkeypatch):
    def run(name, source):
        monkeypatch.setattr(sys, "argv", ["example", source])
        return runpy.run_path(str(EXAMPLES / f"{name}.py"))

    return run


def test_each_example_has_a_test():
    assert [path.name for path in EXAMPLES.glob("*.py") if f"test_{path.stem}" not in globals()] == []


def test_language_model(example):
    names = example("language_model")
    assert names["model"].report.calibration_tokens > 0
    assert names["output"].shape[1] > names["inputs"]["input_ids"].shape[1]


def test_pictures(example, tmp_path, monkeypatch):
    from vision import llava, llava_processor

    for part in (llava(width=64), llava_processor()):
        part.save_pretrained(tmp_path / "llava")
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path / "llava")])
    names = example("pictures")
    assert "pixel_values" in names["inputs"] and names["output"].shape[1] > names["inputs"]["input_ids"].shape[1]
    assert {"W4 g64 asym", "W8 g64 sym"} == {layer.scheme for layer in names["model"].report.layers}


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


def test_adapters(example):
    pytest.importorskip("peft")
    names = example("adapters")
    assert max(names["errors"].values()) < names["without"] / 3


def test_torch_compile(example, capsys):
    names = example("torch_compile")
    assert names["output"].shape[1] == names["inputs"]["input_ids"].shape[1] + 8
    assert "kernels: cpp" in capsys.readouterr().out


def test_embeddings(example_on, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    names = example_on("embeddings", source := saved_embedder(tmp_path))
    assert names["model"].transformers_model.report.quantized_fraction > 0.5
    assert_alike(names["embeddings"], library.SentenceTransformer(source).encode(names["sentences"]), 0.02)


def test_reranking(example_on, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    source = saved_encoder(tmp_path, transformers.AutoModelForSequenceClassification, num_labels=1)
    names = example_on("reranking", source)
    assert names["model"].model.report.quantized_fraction > 0.5
    pairs = [(names["query"], passage) for passage in names["passages"]]
    assert_alike(names["model"].predict(pairs), library.CrossEncoder(source).predict(pairs), 0.005)


def test_sentiment(example_on, tmp_path):
    source = saved_encoder(tmp_path, transformers.AutoModelForSequenceClassification, "distilbert")
    names = example_on("sentiment", source)
    assert_alike(names["results"], transformers.pipeline("text-classification", source)(names["texts"]), 0.01)


def test_transcription(example_on, tmp_path):
    names = example_on("transcription", source := saved_whisper(tmp_path))
    expected = transformers.pipeline("automatic-speech-recognition", source)(
        names["sound"], num_beams=1, max_new_tokens=4
    )
    assert expected["text"] and names["result"]["text"].startswith(expected["text"])
