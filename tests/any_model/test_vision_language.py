"""A vision-language model keeps its tower: text runs on the graph, and a call with a picture on its own code."""

import pytest
import torch
from models import relative_error
from vision import PICTURE, llava, llava_processor

import qcompile

GREEDY = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
QUESTION = [{"type": "image", "image": PICTURE}, {"type": "text", "text": "What is in this picture?"}]
CHAT = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "Nothing but noise."}]


@pytest.fixture(scope="module")
def model():
    return llava(width=64).requires_grad_(False)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    model.save_pretrained(folder := tmp_path_factory.mktemp("llava"))
    llava_processor().save_pretrained(folder)
    return folder


def asked(q):
    return q.processor(images=PICTURE, text="<image>What?", return_tensors="pt")


def tower_layers(q):
    return [layer for layer in q.report.layers if "vision_tower" in layer.name]


def test_a_folder_keeps_its_tower_through_save_and_load(model, folder, tmp_path):
    compiled = qcompile.compile(folder, "float", kernels="reference")
    compiled.save(tmp_path / "out")
    for q in (compiled, qcompile.load(tmp_path / "out", kernels="reference")):
        text = q.tokenizer("What?", return_tensors="pt")
        assert torch.equal(q.generate(**text, **GREEDY), model.generate(**text, **GREEDY))
        assert not any("own code ran" in skip.why for skip in q.report.skipped)
        assert relative_error(q(**asked(q)).logits, model(**asked(q)).logits) < 1e-4
        assert torch.equal(q.generate(**asked(q), **GREEDY), model.generate(**asked(q), **GREEDY))
        assert any("own code ran" in skip.why for skip in q.report.skipped)


def test_a_tower_that_stays_in_float_is_counted_and_named(model, folder):
    q = qcompile.compile(folder, "W8A16")
    tower = sum(x.numel() for name, x in model.named_parameters() if "vision_tower" in name)
    assert not tower_layers(q)
    assert q.report.quantized_fraction < 1 - tower / model.num_parameters()
    assert any("vision_tower" in skip.what and "float" in skip.why for skip in q.report.skipped)
    assert 0 < relative_error(q(**asked(q)).logits, model(**asked(q)).logits) < 0.03
    assert qcompile.api.plan(folder, "W8A16").quantized_fraction == q.report.quantized_fraction


def test_pictures_in_calibration_reach_the_tower(model, folder):
    q = qcompile.compile(folder, "W8A16", calibration=[CHAT, "Some words with no picture."], method="gptq")
    assert {layer.method for layer in tower_layers(q)} == {"gptq"}
    assert q.report.calibration_tokens > 60
    assert 0 < relative_error(q(**asked(q)).logits, model(**asked(q)).logits) < 0.03
