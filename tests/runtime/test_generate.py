"""`generate` against transformers' own, on models that are compiled without quantizing."""

import threading
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import transformers
from models import VOCABULARY, language_model, tokens
from tokenizer import tiny_tokenizer

import qcompile
from qcompile import QCompileError, QCompileWarning


@cache
def pair(family="llama"):
    model = language_model(family, attention="eager")  # the only kind that applies Gemma 2's soft cap
    with torch.no_grad():  # a tied table this large would make every token predict itself
        model.get_input_embeddings().weight.mul_(0.3)
    return model, qcompile.compile(model, "float", rotate=(), kernels="reference")


def both(*args, family="llama", **kwargs):
    results = []
    for model in pair(family):
        torch.manual_seed(7)
        results.append(model.generate(*args, **kwargs))
    return results


def assert_same(*args, **kwargs):
    expected, actual = both(*args, **kwargs)
    assert actual.tolist() == expected.tolist()
    return actual


def padded(lengths, side="left"):
    ids = tokens(len(lengths), max(lengths))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt2"])
def test_greedy_tokens_and_logits_match_on_a_padded_batch_past_any_window(family):
    settings = {"max_new_tokens": 14, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    expected, actual = both(**padded([9, 1, 4]), family=family, **settings)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_row_continues_as_it_would_alone(family, side):
    model, compiled = pair(family)
    batch, settings = padded([8, 3], side), {"max_new_tokens": 8, "eos_token_id": None, "repetition_penalty": 1.3}
    together = compiled.generate(**batch, **settings)
    assert torch.equal(together[:, :8], batch["input_ids"])
    for row, ids, mask in zip(together, *batch.values(), strict=True):
        assert row[8:].tolist() == model.generate(ids[mask.bool()][None], **settings)[0, -8:].tolist()


def test_with_no_mask_the_pad_token_is_padding():
    assert_same(padded([7, 2])["input_ids"], max_new_tokens=6)


SAMPLING = [
    {},
    {"temperature": 0.6, "top_k": 0},
    {"top_k": 1},
    {"top_k": 7, "temperature": 1.7},
    {"top_k": 500},
    {"top_p": 0.6, "top_k": 0},
    {"top_p": 0.0},
    {"top_p": 0.9, "top_k": 20, "min_p": 0.3},
    {"min_p": 0.2, "top_k": None},
    {"num_return_sequences": 3, "repetition_penalty": 1.5},
]


@pytest.mark.parametrize("settings", SAMPLING, ids=str)
def test_a_seed_samples_transformers_tokens_from_its_scores(settings):
    outputs = {"return_dict_in_generate": True, "output_scores": True}
    expected, actual = both(tokens(2, 5), do_sample=True, max_new_tokens=10, **outputs, **settings)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(actual.scores, expected.scores, rtol=1e-4, atol=1e-4)


def greedy():
    """The continuations of `tokens(2, 5)`."""
    return pair()[0].generate(tokens(2, 5), max_new_tokens=12, eos_token_id=None)[:, 5:].tolist()


PROMPT_AGAIN = [[[int(tokens(2, 5)[0, 1]) or 1], 30.0]]
STEERING = {
    "repetition_penalty": lambda a, b: {"repetition_penalty": 3.0},
    "no_repeat_ngram_size": lambda a, b: {"no_repeat_ngram_size": 1},
    "encoder_no_repeat_ngram_size": lambda a, b: {"encoder_no_repeat_ngram_size": 1, "sequence_bias": PROMPT_AGAIN},
    "forced_eos_token_id": lambda a, b: {"forced_eos_token_id": [50, 51]},
    "bad_words_ids": lambda a, b: {"bad_words_ids": [a[:2], b[:1]]},
    "sequence_bias": lambda a, b: {"sequence_bias": [[[a[0], 51], 30.0]]},
    "suppress_tokens": lambda a, b: {"suppress_tokens": [a[1], b[2]]},
    "begin_suppress_tokens": lambda a, b: {"begin_suppress_tokens": [a[0]]},
    "prefix_allowed_tokens_fn": lambda a, b: {"prefix_allowed_tokens_fn": lambda row, ids: [10 + row, len(ids) + 20]},
    "logits_processor": lambda a, b: {"logits_processor": [lambda ids, scores: -scores]},
    "one row stops": lambda a, b: {"eos_token_id": a[2]},
    "both rows stop": lambda a, b: {"eos_token_id": [a[1], b[4]]},
    "stop token as a tensor": lambda a, b: {"eos_token_id": torch.tensor([a[1], b[4]])},
    "stop token pads": lambda a, b: {"eos_token_id": a[2], "pad_token_id": None},
    "min_new_tokens": lambda a, b: {"eos_token_id": a[0], "min_new_tokens": 4},
    "min_length": lambda a, b: {"eos_token_id": a[0], "min_length": 8},
    "stopping_criteria": lambda a, b: {
        "stopping_criteria": [lambda ids, _, **__: ids[:, -1] == a[2]],
        "eos_token_id": 2,
    },
    "stop_strings": lambda a, b: {
        "stop_strings": [tiny_tokenizer().decode(a[1:3])],
        "tokenizer": tiny_tokenizer(),
        "eos_token_id": 2,
    },
}


@pytest.mark.parametrize("name", STEERING)
def test_each_argument_changes_the_tokens_as_in_transformers(name):
    plain = greedy()
    settings = {"max_new_tokens": 12, "eos_token_id": None} | STEERING[name](*plain)
    assert assert_same(tokens(2, 5), **settings)[:, 5:].tolist() != plain


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
def test_lengths_and_prompts_default_as_in_transformers():
    assert assert_same(tokens(1, 5), eos_token_id=None).shape == (1, 25)
    assert assert_same(inputs=tokens(1, 5), max_length=9, eos_token_id=None).shape == (1, 9)
    assert assert_same(max_new_tokens=3)[0, 0] == 1
    assert_same(tokens(1, 5), transformers.GenerationConfig(max_new_tokens=4, do_sample=True, top_k=3))


def test_the_models_generation_config_gives_the_defaults():
    model = language_model(num_hidden_layers=1)
    model.generation_config.update(do_sample=True, top_k=4, max_new_tokens=6, eos_token_id=None, num_beams=2)
    compiled = qcompile.compile(model, "float", rotate=(), kernels="reference")
    with pytest.raises(QCompileError, match=r"num_beams=2\. It is in the generation config"):
        compiled.generate(tokens())
    for settings in ({"num_beams": 1}, {"num_beams": 1, "do_sample": False, "max_new_tokens": 3}):
        torch.manual_seed(1)
        expected = model.generate(tokens(), **settings)
        torch.manual_seed(1)
        assert torch.equal(compiled.generate(tokens(), **settings), expected)


def test_a_streamer_gets_what_transformers_would_give_it():
    def record(model):
        events = []
        streamer = SimpleNamespace(put=lambda ids: events.append(ids.tolist()), end=lambda: events.append("end"))
        model.generate(tokens(2, 5), max_new_tokens=6, eos_token_id=greedy()[0][2], streamer=streamer)
        return events

    assert record(pair()[1]) == record(pair()[0])


def test_text_streams_to_another_thread():
    tokenizer = tiny_tokenizer()
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    settings = {"max_new_tokens": 12, "eos_token_id": None, "streamer": streamer}
    thread = threading.Thread(target=pair()[1].generate, args=(tokens(2, 5)[:1],), kwargs=settings)
    thread.start()
    assert "".join(streamer) == tokenizer.decode(greedy()[0])
    thread.join()


@pytest.mark.parametrize("settings", [{"num_beams": 2}, {"logits_processor": [lambda ids, x: x * torch.nan]}])
def test_a_streamer_is_ended_by_a_failure_too(settings):
    events = []
    streamer = SimpleNamespace(put=lambda ids: None, end=lambda: events.append("end"))
    with pytest.raises(QCompileError):
        pair()[1].generate(tokens(), do_sample=True, streamer=streamer, **settings)
    assert events == ["end"]


def test_greedy_decoding_leaves_the_random_state_and_the_prompt_alone():
    compiled, ids, state = pair()[1], tokens(), torch.get_rng_state()
    first = compiled.generate(ids, max_new_tokens=5)
    assert torch.equal(state, torch.get_rng_state()) and torch.equal(ids, tokens())
    assert torch.equal(first, compiled.generate(ids.int(), max_new_tokens=5))


def test_max_time_stops_early():
    assert pair()[1].generate(tokens(1, 5), max_new_tokens=50, max_time=1e-9).shape == (1, 6)


def test_the_context_can_be_filled_and_a_default_length_stops_there():
    assert_same(tokens(1, 125), max_new_tokens=3, eos_token_id=None)
    with pytest.warns(QCompileWarning, match="stopped at the model's context of 128"):
        assert pair()[1].generate(tokens(1, 125), eos_token_id=None).shape == (1, 128)


def test_a_cache_too_large_for_memory_is_refused(monkeypatch):
    compiled = pair()[1]
    monkeypatch.setenv("QCOMPILE_MEMORY", "0.00002")
    assert compiled.generate(tokens(1, 5), max_new_tokens=2).shape == (1, 7)
    with pytest.raises(QCompileError, match=r"KV cache for 2 x 111 tokens needs .* free"):
        compiled.generate(tokens(), max_new_tokens=100)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_beams": 4}, "does not support num_beams=4"),
        ({"typical_p": 0.5}, "does not support typical_p=0.5"),
        ({"length_penalty": 2.0}, "length_penalty"),
        ({"past_key_values": object()}, "'past_key_values'"),
        ({"inputs_embeds": torch.zeros(1, 2, 48)}, "'inputs_embeds'"),
        ({"output_attentions": True}, "output_attentions"),
        ({"max_new_token": 3}, "'max_new_token'.*'max_new_tokens'"),
        ({"generation_config": transformers.GenerationConfig(num_beams=3)}, "num_beams=3"),
        ({"generation_config": {}}, "GenerationConfig"),
        ({"max_new_tokens": 0}, "max_new_tokens=0"),
        ({"max_new_tokens": 2.5}, "max_new_tokens=2.5"),
        ({"max_new_tokens": 118}, "context of 128.*max_new_tokens=117"),
        ({"generation_config": transformers.GenerationConfig(max_new_tokens=118)}, "context of 128"),
        ({"max_length": 11}, "max_length=11 counts them too"),
        ({"do_sample": True, "temperature": 0}, "do_sample=False is greedy"),
        ({"do_sample": True, "top_p": 1.5}, "top_p=1.5"),
        ({"num_return_sequences": 2}, "unless do_sample=True"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"suppress_tokens": "abc"}, "suppress_tokens"),
        ({"stop_strings": [3], "tokenizer": object()}, "stop_strings"),
        ({"bad_words_ids": [3]}, "bad_words_ids"),
        ({"bad_words_ids": [[500]]}, "bad_words_ids"),
        ({"streamer": print}, "streamer"),
        ({"prompt_lookup_num_tokens": -1}, "prompt_lookup_num_tokens=-1"),
        ({"num_assistant_tokens": 0}, "num_assistant_tokens=0"),
        ({"logits_processor": [lambda ids, scores: scores * torch.nan]}, "NaN"),
        ({"input_ids": "Hello"}, "tensor of token ids"),
        ({"input_ids": tokens()[0]}, r"\[batch, length\]"),
        ({"input_ids": tokens()[:, :0]}, "not empty"),
        ({"input_ids": tokens().float()}, "integers"),
        ({"input_ids": torch.tensor([[5, VOCABULARY]])}, "token id 101 is outside"),
        ({"input_ids": tokens(1, 128)}, "128 tokens.*context of 128"),
        ({"attention_mask": torch.ones(2, 3)}, "shaped like input_ids"),
        ({"attention_mask": torch.tensor([[1], [0]]).expand(2, 11)}, "Row 1 of the prompt is all padding"),
    ],
)
def test_bad_and_unsupported_arguments_are_refused_by_name(settings, message):
    with pytest.raises(QCompileError, match=message):
        pair()[1].generate(**{"input_ids": tokens()} | settings)


def test_arguments_that_ask_for_nothing_are_accepted():
    neutral = {"num_beams": 1, "use_cache": True, "assistant_model": None, "output_attentions": False}
    assert_same(tokens(), max_new_tokens=3, **neutral)
