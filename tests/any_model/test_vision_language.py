"""A vision-language model: its own code runs a prompt with pictures or sound, and the graph decodes after it."""

import copy
import importlib
import warnings
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from gpu.simulated import simulated
from models import language_model, randomize, relative_error, tokens
from sessions import assert_drafts_change_nothing
from torch import nn
from vision import PICTURE, llava, llava_processor

import qcompile
import qcompile.api
from qcompile import QCompileError, QCompileWarning, Scheme
from qcompile.runtime.cpu import NativeSession, session
from qcompile.runtime.cpu.memory import zeroed_pages
from qcompile.runtime.gpu import GraphSession

NEW = 10
GREEDY = {"max_new_tokens": NEW, "min_new_tokens": NEW, "do_sample": False}
LOGITS = GREEDY | {"return_dict_in_generate": True, "output_logits": True}
QUESTION = [{"type": "image", "image": PICTURE}, {"type": "text", "text": "What is in this picture?"}]
CHAT = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "Nothing but noise."}]


@pytest.fixture(scope="module")
def tiny():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
        return importlib.import_module("tiny_models")


@pytest.fixture(scope="module")
def model():
    return llava(width=64).requires_grad_(False)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    model.save_pretrained(folder := tmp_path_factory.mktemp("llava"))
    llava_processor().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def exact(folder, tmp_path_factory):
    qcompile.compile(folder, "float", kernels="reference").save(saved := tmp_path_factory.mktemp("saved") / "out")
    return qcompile.load(saved)


def asked(count=1):
    return llava_processor()(images=[PICTURE] * count, text="<image>What?" * count, return_tensors="pt")


def padded(call):
    ids, mask = call["input_ids"].clone(), call["attention_mask"].clone()
    ids[1:, :3] = mask[1:, :3] = 0
    return call | {"input_ids": ids, "attention_mask": mask}


def assert_generates_alike(q, model, call, steps, kind=NativeSession):
    """The original's tokens and logits, with no warning, and with each step on one position of a fast session."""
    expected, steps[:] = model.generate(**call, **LOGITS), []
    with warnings.catch_warnings(action="error", category=QCompileWarning):
        found = q.generate(**call, **LOGITS)
    assert torch.equal(found.sequences.cpu(), expected.sequences)
    assert relative_error(torch.stack(found.logits).cpu(), torch.stack(expected.logits)) < 1e-4
    assert steps[1 - NEW :] == [(kind, 1)] * (NEW - 1)
    assert not any("own code ran" in skip.why for skip in q.report.skipped)


def test_a_later_turn_goes_on_from_the_pictures_in_the_cache(exact, model, steps):
    first = exact.generate(**(call := asked()), **LOGITS)
    ids = torch.cat([first.sequences, call["input_ids"][:, -3:]], 1)
    text, picture = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, call["pixel_values"]
    for given, seen, count in [(None, picture, 4), (picture, picture, 4), (-picture, -picture, 1)]:
        expected, steps[:] = model.generate(**text, pixel_values=seen, **LOGITS), []
        found = exact.generate(**text, pixel_values=given, past_key_values=deepcopy(first.past_key_values), **LOGITS)
        assert relative_error(torch.stack(found.logits), torch.stack(expected.logits)) < 1e-4 and steps[0][1] == count
    for other in (ids[:, : -NEW - 4], torch.cat([ids[:, -1:], ids[:, 1:]], 1)):
        with pytest.raises(QCompileError, match="Pass the pictures or the sound again"):
            exact.generate(other, past_key_values=first.past_key_values, **LOGITS)


def test_the_own_code_takes_over_the_graphs_cache(exact, model):
    q, ids, picture = copy.deepcopy(exact), tokens(1, 9), asked()
    cache = q(ids[:, :6]).past_key_values
    with pytest.raises(QCompileError, match="fails on these inputs"):
        q(ids + 1000, past_key_values=cache)
    assert type(cache) is not transformers.DynamicCache and cache.get_seq_length() == 6
    found = q(**picture | {"attention_mask": None}, past_key_values=cache)
    expected = model(torch.cat([ids[:, :6], picture["input_ids"]], 1), pixel_values=picture["pixel_values"]).logits
    assert found.past_key_values is cache and relative_error(found.logits, expected[:, 6:]) < 1e-4

    options = GREEDY | {"attention_mask": torch.ones_like(ids), "renormalize_logits": True}
    for start in (0, 6):
        cache = q(ids[:, :6]).past_key_values
        found = q.generate(ids[:, start:], past_key_values=cache, **options)
        assert torch.equal(found, model.generate(ids, **options)[:, start:]) and cache.get_seq_length() == 8 + NEW


def tower_layers(q):
    return [layer for layer in q.report.layers if "vision_tower" in layer.name or "projector" in layer.name]


# RoPE with several axes, and pictures that join later layers too; windows, and inputs for each layer; a recurrence.
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4", "qwen3_5"])
def test_the_originals_tokens_with_and_without_pictures(family, tiny, steps, monkeypatch):
    # Pages hold NaNs, as they may after another text.
    monkeypatch.setattr(session, "zeroed_pages", lambda size, huge: zeroed_pages(size, huge=huge).fill_(255 * huge))
    model = tiny.tiny_model("image-text", family)
    pictures, q = tiny.with_pictures(copy.deepcopy(model)), qcompile.compile(model, "float")
    text = padded(tiny.Inputs(model).call(2, 11))
    text["mm_token_type_ids"] = torch.zeros_like(text["input_ids"])  # as a processor gives them for text alone
    for call in (pictures.call(1, 7), padded(pictures.call(2, 11, scale=2)), text):
        assert_generates_alike(q, model, call, steps)
        real = call["attention_mask"].bool()
        assert relative_error(q(**call).logits[real], model(**call).logits[real].detach()) < 1e-4
    assert steps[0] == (NativeSession, 11)  # the text's prompt ran on the graph too

    # A later turn marks the pictures' tokens, and leaves the pictures to the cache.
    whole = q.generate(**(call := pictures.call(2, 7)), **LOGITS)
    ids, cache = whole.sequences[:, :-1], whole.past_key_values
    marks = nn.functional.pad(call["mm_token_type_ids"], (0, NEW - 1))
    copies = LOGITS | {"do_sample": True, "num_return_sequences": 2, "attention_mask": torch.ones_like(ids)}
    found = q.generate(ids, mm_token_type_ids=marks, past_key_values=cache, **copies)
    assert relative_error(found.logits[0][1::2], whole.logits[-1]) < 1e-4


def test_sound(steps):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    audio = {"d_model": 32, "encoder_ffn_dim": 32, "encoder_layers": 1, "encoder_attention_heads": 2}
    config = transformers.Qwen2AudioConfig(
        audio_config=audio | {"num_mel_bins": 8, "max_source_positions": 8},
        text_config=sizes | {"vocab_size": 102, "num_key_value_heads": 2},
        audio_token_index=101,
    )
    model, ids = randomize(transformers.Qwen2AudioForConditionalGeneration(config)), tokens(2, 11)
    ids[:, 4:8] = 101
    sound = {"input_features": torch.randn(2, 8, 16), "feature_attention_mask": torch.ones(2, 16, dtype=torch.int64)}
    call = padded({"input_ids": ids, "attention_mask": torch.ones_like(ids)}) | sound
    assert_generates_alike(qcompile.compile(model, "float"), model, call, steps)


def test_an_artifact_has_its_processor_and_takes_any_count_of_pictures(model, exact, steps):
    call = exact.processor(images=[PICTURE] * 2, text="<image>or<image>?", return_tensors="pt")
    for inputs in (call, asked(), exact.processor(text="What?", return_tensors="pt")):
        assert_generates_alike(exact, model, inputs, steps)
        assert relative_error(exact(**inputs).logits, model(**inputs).logits) < 1e-4


def test_under_a_cuda_graph(model, steps):
    with simulated("sm_90"):
        assert_generates_alike(qcompile.compile(model, "float", device="cuda"), model, asked(), steps, GraphSession)


def test_options_work_after_a_picture(model, exact, steps):
    options = GREEDY | {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2}
    expected, pieces = model.generate(**asked(), **options), []
    streamer = SimpleNamespace(put=lambda x: pieces.append(x.flatten()), end=lambda: pieces.append(None))
    copies = options | {"do_sample": True, "top_k": 1, "num_return_sequences": 2}
    assert torch.equal(exact.generate(**asked(), **copies), expected.repeat(2, 1))
    assert torch.equal(exact.generate(**asked(), **options, streamer=streamer), expected)
    assert pieces.pop() is None and torch.equal(torch.cat(pieces), expected[0])
    assert len(steps) >= 2 * (NEW - 1)
    assert_drafts_change_nothing(exact, steps, **asked())
    assert torch.equal(exact.generate(**asked(), **options, assistant_model=exact), expected)

    with pytest.raises(QCompileError, match="do not match"):  # two pictures, and a place for one
        exact.generate(**asked() | {"pixel_values": asked(2)["pixel_values"]}, streamer=streamer)
    assert pieces[-1] is None
    q, beams = copy.deepcopy(exact), GREEDY | {"num_beams": 2}
    assert torch.equal(q.generate(**asked(), **beams), model.generate(**asked(), **beams))
    assert any("own code ran" in skip.why and "num_beams" in skip.why for skip in q.report.skipped)


def test_pictures_with_no_prompt_get_the_models_own(model, exact):
    class Captioning(transformers.LlavaForConditionalGeneration):
        def generate(self, input_ids=None, pixel_values=None, **kwargs):
            ids = asked()["input_ids"] if input_ids is None else input_ids
            return super().generate(ids, pixel_values=pixel_values, **kwargs)

    (other := copy.deepcopy(model)).__class__ = Captioning
    q, call = copy.deepcopy(exact), GREEDY | {"pixel_values": asked()["pixel_values"]}
    q._own.model.__class__ = Captioning
    with pytest.warns(QCompileWarning, match="no input_ids"):
        assert torch.equal(q.generate(**call), other.generate(**call))


class Remembering(transformers.LlavaForConditionalGeneration):
    """Keeps something of the picture on itself, and not in the cache."""

    def forward(self, input_ids=None, pixel_values=None, attention_mask=None, position_ids=None, **kwargs):
        if pixel_values is not None or kwargs.get("mm_encoder_outputs"):
            self.model.seen = torch.linspace(0, 1, 102)
        result = super().forward(input_ids, pixel_values, attention_mask, position_ids, **kwargs)
        result.logits = result.logits + getattr(self.model, "seen", 0)
        return result


def test_a_picture_that_acts_outside_the_cache_is_left_to_the_models_generate(model):
    (other := copy.deepcopy(model)).__class__ = Remembering
    q = qcompile.compile(other, "float", kernels="reference")
    with pytest.warns(QCompileWarning, match="reads the pictures or sound again"):
        found = q.generate(**asked(), **LOGITS)
    assert relative_error(torch.stack(found.logits), torch.stack(other.generate(**asked(), **LOGITS).logits)) < 1e-4


def test_cross_attention_is_left_to_the_models_generate(tiny):
    model = tiny.tiny_model("image-text", "mllama")
    call, q = tiny.with_pictures(model).call(1, 7), qcompile.compile(model, "float", kernels="reference")
    with pytest.warns(QCompileWarning, match=r"cache\.layers\.1\.keys.*cross-attention"):
        assert torch.equal(q.generate(**call, **GREEDY), model.generate(**call, **GREEDY))
    assert any("cross-attention" in skip.why for skip in q.report.skipped)


def test_rotated_and_rounded_keys_follow_from_the_cache(folder, steps):
    q = qcompile.compile(folder, Scheme(4, 32, kv_bits=8), rotate=("R2", "R3", "R4", "online"), exact_activations=True)
    assert q.report.rotations["R3"] and q.report.scaled_spaces and q.report.kv_bits == 8
    found = q.generate(**asked(), **LOGITS)
    assert steps[1 - NEW :] == [(NativeSession, 1)] * (NEW - 1)
    whole = q(found.sequences[:, :-1], pixel_values=asked()["pixel_values"]).logits[:, -NEW:]
    assert 0 < relative_error(torch.stack(found.logits, 1), whole) < 0.02

    # The scales are within the kernels, and the own code has no second copy of a stacked weight.
    products = q.graph_module.graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor)
    assert not any(x.meta["type"].shape[-1] == 64 for x in products)
    graph, *others = ({x.weight0.data_ptr() for x in y.calls.values()} for y in q._own.bound[::-1])
    assert len(set().union(*others) - graph) == len(tower_layers(q))


def test_reading_one_row_of_a_table_leaves_it_packed(model):
    q = qcompile.compile(model, "W8A16", kernels="reference")
    with warnings.catch_warnings(action="error", category=QCompileWarning):
        found, expected = (x.get_input_embeddings().weight[-3, :] for x in (q, model))  # as Gemma 4 does
    assert 0 < relative_error(found, expected) < 0.01


def test_a_tower_that_no_sample_runs_gets_8_bits(model, folder):
    settings = {"overrides": {"linear_2": Scheme(6)}, "ignore": "fc1", "kernels": "reference"}
    q = qcompile.compile(folder, Scheme(4), calibration=["Some words with no picture."], method="gptq", **settings)
    count = sum(isinstance(x, nn.Linear) and "language_model" not in name for name, x in model.model.named_modules())
    schemes = [layer.scheme for layer in tower_layers(q)]
    assert schemes == ["W8 g64 sym"] * (count - 2) + ["W6 g64 asym"]
    assert [skip.what for skip in q.report.skipped if "no sample" in skip.why] == [
        f"W4 g64 asym for the layers {tower_layers(q)[0].name} and {count - 3} more"
    ]
    found, expected = (x.model.vision_tower(asked()["pixel_values"])[0] for x in (q, model))
    assert 0 < relative_error(found, expected) < 0.02
    assert qcompile.api.plan(folder, Scheme(4), **settings).quantized_fraction == pytest.approx(
        q.report.quantized_fraction, abs=0.01
    )


def test_pictures_in_calibration_reach_the_tower(model, folder):
    q = qcompile.compile(folder, "W8A16", calibration=[CHAT, "Some words with no picture."], method="gptq")
    assert {layer.method for layer in tower_layers(q)} == {"gptq"}
    assert q.report.calibration_tokens > 60
    assert 0 < relative_error(q(**asked()).logits, model(**asked()).logits) < 0.03


def test_inputs_that_the_model_does_not_take_are_refused(model, exact):
    text = qcompile.compile(language_model(num_hidden_layers=1), "float", kernels="reference")
    graph_alone = qcompile.compile(model, "float", kernels="reference", extra_passes=[lambda *_: None])
    sound = {"input_ids": tokens(), "input_features": torch.ones(2, 8, 16)}
    for q, call, cause in (
        (text, asked(), "pixel_values holds pictures or sound, but this model takes only text"),
        (exact, sound, "input_features .* takes another kind of input"),
        (graph_alone, asked(), "only the language model was kept"),
    ):
        for function in (q, q.generate):
            with pytest.raises(QCompileError, match=cause):
                function(**call)
