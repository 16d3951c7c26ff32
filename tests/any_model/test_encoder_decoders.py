"""An encoder-decoder's own `generate`, with its encoder on the graph and its decoder in a session."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from gpu.simulated import simulated
from models import VOCABULARY, randomize, relative_error, tokens

import qcompile
from qcompile import QCompileError, Scheme
from qcompile.runtime.cpu import NativeSession
from qcompile.runtime.gpu import GraphSession
from qcompile.runtime.torch_session import TorchSession

pytestmark = pytest.mark.filterwarnings("error::qcompile.QCompileWarning")
STEPS = {"max_new_tokens": 9, "min_new_tokens": 9, "return_dict_in_generate": True, "output_logits": True}
SIDES = {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
} | {"vocab_size": VOCABULARY, "d_model": 32}
FRAMES, FIRST_TIME = 140, 80  # the encoder has 70 positions, which is more than a page


def whisper():
    ends = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 70) | {"decoder_start_token_id": 71}
    lengths = {"max_source_positions": FRAMES // 2, "max_target_positions": 40}
    config = transformers.WhisperConfig(**SIDES, **ends, **lengths, num_mel_bins=8, begin_suppress_tokens=None)
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        **ends,
        lang_to_id={"<|en|>": 72, "<|de|>": 73, "<|fr|>": 74},
        task_to_id={"transcribe": 75, "translate": 76},
        prev_sot_token_id=77,
        no_timestamps_token_id=FIRST_TIME - 1,
        is_multilingual=True,
        max_length=20,
    )
    return model


def t5():
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    buckets = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 6}
    config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes, **buckets)
    return transformers.T5ForConditionalGeneration(config)


def bart():
    return transformers.BartForConditionalGeneration(transformers.BartConfig(**SIDES, max_position_embeddings=80))


def m2m100():
    """Its positions skip padding."""
    return transformers.M2M100ForConditionalGeneration(transformers.M2M100Config(**SIDES, max_position_embeddings=80))


@functools.cache
def pair(make):
    torch.manual_seed(0)
    model = randomize(make())
    return model, qcompile.compile(model, "float")


def sound(batch, frames=FRAMES):
    return torch.randn(batch, 8, frames, generator=torch.Generator().manual_seed(frames))


def inputs(make):
    if make is whisper:
        return {
            "input_features": sound(3),
            "attention_mask": torch.ones(3, FRAMES).long(),
            "force_unique_generate_call": True,
        }
    mask = torch.ones(3, 70).long()
    mask[1, 5:] = mask[2, :66] = 0
    return {"input_ids": tokens(3, 70), "attention_mask": mask}


def fallbacks(compiled):
    found = dict(compiled._engine.slowed)
    compiled._engine.slowed.clear()
    return found


def assert_same(ours, theirs, tolerance=1e-4):
    assert torch.equal(ours.sequences.cpu(), theirs.sequences)
    assert relative_error(torch.stack(ours.logits).cpu(), torch.stack(theirs.logits)) < tolerance


@pytest.mark.parametrize("make", [whisper, t5, bart, m2m100])
def test_greedy_tokens_are_the_originals_one_position_at_a_time(make, steps, tmp_path):
    (model, compiled), given = pair(make), inputs(make)
    expected = model.generate(**given, **STEPS)
    compiled.save(tmp_path)
    for twin, session in ((compiled, NativeSession), (qcompile.load(tmp_path, kernels="reference"), TorchSession)):
        steps.clear()
        assert_same(twin.generate(**given, **STEPS), expected)
        assert steps[1:] == [(session, 1)] * 8 and not fallbacks(twin)
    assert not any(skip.what == "the graph, for generate" for skip in compiled.report.skipped)


@pytest.mark.parametrize("make", [t5, bart, m2m100])
@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 20, "num_return_sequences": 2},
        {"attention_mask": None, "use_cache": False},
        {"decoder_input_ids": tokens(3, 5).clamp(min=3), "decoder_attention_mask": torch.ones(3, 5).long().triu()},
    ],
    ids=["sampled", "no mask or cache", "a padded prompt"],
)
def test_options_are_served(make, options, steps):
    results = []
    for model in pair(make):
        torch.manual_seed(1)
        results.append(model.generate(**inputs(make) | options, **STEPS))
    assert_same(results[1], results[0])
    assert len(steps) == 9 and not fallbacks(model)


def test_forbidden_tokens_have_the_originals_scores():
    forbidden = {"suppress_tokens": [4, 9], "begin_suppress_tokens": [7], "min_new_tokens": 3, "output_scores": True}
    expected, found = (model.generate(**inputs(t5), **STEPS | forbidden) for model in pair(t5))
    assert_same(found, expected)
    assert torch.equal(torch.stack(found.scores).isinf(), torch.stack(expected.scores).isinf())


def test_positions_go_on_after_a_padding_token_as_in_the_originals_cache():
    forced = {"prefix_allowed_tokens_fn": lambda _, ids: [1] if len(ids) == 3 else list(range(3, VOCABULARY))}
    expected, found = (model.generate(**inputs(m2m100), **STEPS, **forced) for model in pair(m2m100))
    assert_same(found, expected)


@pytest.mark.parametrize(
    "options",
    [
        {"return_timestamps": True, "task": "translate"},
        {"language": "de", "prompt_ids": torch.tensor([77, 5, 6, 7])},
        {"frames": 330, "return_timestamps": True, "condition_on_prev_tokens": True},
        {"temperature": (0.0, 0.7), "logprob_threshold": -0.01, "no_speech_threshold": 0.9, "return_timestamps": True},
    ],
    ids=["timestamps", "prompt", "long sound", "temperatures"],
)
def test_whispers_own_logic_gives_the_originals_result(options, steps):
    options, results = dict(options), []
    frames = options.pop("frames", FRAMES)
    mask = (torch.arange(frames) < torch.tensor([[frames], [frames - 90]])).long()
    for model in pair(whisper):
        torch.manual_seed(1)
        results.append(model.generate(sound(2, frames), attention_mask=mask, max_new_tokens=12, **options))
    assert torch.equal(*results) and len(steps) > 3 and not fallbacks(model)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_beams": 3}, "beam_search"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"cache_implementation": "static"}, "cache|mask"),
    ],
)
def test_other_calls_run_the_own_code_and_are_reported(options, cause, steps):
    expected, found = (model.generate(**inputs(bart), **STEPS, **options) for model in pair(bart))
    assert_same(found, expected)
    assert not steps and found.keys() == expected.keys()
    (skip,) = (x for x in pair(bart)[1].report.skipped if x.what == "the decode step, for some calls")
    assert any(word in skip.why for word in cause.split("|")) and fallbacks(pair(bart)[1])


def test_a_callers_search_gets_the_logits_of_every_token():
    def search(model, input_ids, encoder_outputs, **_):
        return model(decoder_input_ids=input_ids, encoder_outputs=encoder_outputs).logits

    given = {"input_ids": tokens(1, 6), "decoder_input_ids": torch.tensor([[0, 5, 6]]), "custom_generate": search}
    torch.testing.assert_close(*(model.generate(**given) for model in pair(t5)), rtol=1e-4, atol=1e-4)
    assert "custom_generate" in fallbacks(pair(t5)[1])["the decode step, for some calls"]


def test_a_compiled_model_can_be_the_assistant():
    (model, compiled), ids = pair(t5), tokens(1, 6)
    found = compiled.generate(ids, assistant_model=copy.deepcopy(compiled), max_new_tokens=6)
    assert torch.equal(found, model.generate(ids, max_new_tokens=6)) and fallbacks(compiled)


def test_switches_in_the_config_act_as_arguments():
    (model, compiled), given = pair(t5), {"input_ids": tokens(1, 6), "decoder_input_ids": tokens(1, 3)}
    assert compiled.config.return_dict
    twin, expected = copy.deepcopy(compiled), model(**given, output_hidden_states=True)
    twin.config.return_dict = False
    assert type(twin(**given)) is tuple and relative_error(twin(**given)[0], expected.logits.detach()) < 1e-4
    twin.config.output_hidden_states = True
    found = twin(**given, return_dict=True, output_hidden_states=None).decoder_hidden_states
    torch.testing.assert_close(found, expected.decoder_hidden_states, rtol=1e-4, atol=1e-4)
    assert compiled(**given).decoder_hidden_states is None


def test_the_returned_cache_is_the_originals_and_can_be_continued():
    expected, found = (model.generate(**inputs(t5), **STEPS) for model in pair(t5))
    ours, theirs = (copy.deepcopy(x.past_key_values) for x in (found, expected))
    assert type(ours) is type(theirs) and ours.get_seq_length() == 9
    assert relative_error(ours.self_attention_cache.layers[1].keys, theirs.self_attention_cache.layers[1].keys) < 1e-4

    def continued(model):
        first = model.generate(**inputs(t5), **STEPS)
        text = {"decoder_input_ids": first.sequences, "decoder_attention_mask": torch.ones_like(first.sequences)}
        return model.generate(**inputs(t5), **text, past_key_values=first.past_key_values, **STEPS)

    assert_same(continued(pair(t5)[1]), continued(pair(t5)[0]))
    assert "gave a cache" in fallbacks(pair(t5)[1])["the decode step, for some calls"]


def test_lookup_gives_the_same_tokens():
    (model, compiled), ids = pair(t5), tokens(1, 6)
    for count in (0, 3):
        found = compiled.generate(ids, prompt_lookup_num_tokens=count, max_new_tokens=6)
        assert torch.equal(found, model.generate(ids, max_new_tokens=6))


def test_a_session_grows_and_the_own_code_takes_over_past_the_table_of_positions(monkeypatch, steps):
    monkeypatch.setattr("qcompile.runtime.encoder_decoder.text._FIRST_CAPACITY", 30)
    given = {"input_ids": tokens(1, 6)} | STEPS | {"max_new_tokens": 84, "min_new_tokens": 84}
    with pytest.raises(QCompileError, match="index"):  # as in the original
        pair(bart)[1].generate(**given)
    assert [count for _, count in steps] == [1] * 80
    assert "80 positions" in fallbacks(pair(bart)[1])["the decode step, for some calls"]
    given |= {"max_new_tokens": 80, "min_new_tokens": 80}
    assert_same(pair(bart)[1].generate(**given), pair(bart)[0].generate(**given))


def test_a_gpu_replays_one_graph_for_each_token(steps):
    (model, compiled), short = pair(t5), STEPS | {"max_new_tokens": 4, "min_new_tokens": 4}
    given = {name: x[1:] for name, x in inputs(t5).items()} | {"decoder_input_ids": torch.tensor([[0, 5], [0, 9]])}
    expected = model.generate(**given, **short)
    with simulated() as gpu:
        on_gpu = copy.deepcopy(compiled).cuda()
        assert_same(on_gpu.generate(**{name: x.cuda() for name, x in given.items()}, **short), expected, 1e-3)
        assert steps == [(GraphSession, 2), *[(GraphSession, 1)] * 3] and not fallbacks(on_gpu)
        assert gpu.replays == 2  # the first single token captures the graph


def test_threads_share_a_model():
    model, compiled = pair(t5)
    prompts = [tokens(1 + n % 2, 4 + n) for n in range(6)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda ids: compiled.generate(ids, **STEPS), prompts))
    for ids, found in zip(prompts, results, strict=True):
        assert_same(found, model.generate(ids, **STEPS))


def test_a_quantized_model_decodes_as_its_graph_does(steps):
    model, given = pair(whisper)[0], inputs(whisper)
    compiled = qcompile.compile(model, Scheme(8, 32))
    found = compiled.generate(**given, **STEPS)
    exact = model(given["input_features"], decoder_input_ids=found.sequences[:, :-1]).logits[:, -9:].detach()
    assert relative_error(torch.stack(found.logits, 1), exact) < 0.03 and steps[-1] == (NativeSession, 1)


def test_a_decoder_whose_cache_changes_its_result_keeps_its_own_code(steps):
    class Drifting(transformers.BartForConditionalGeneration):
        @functools.wraps(transformers.BartForConditionalGeneration.forward)
        def forward(self, *args, past_key_values=None, **kwargs):
            is_cached = past_key_values is not None and past_key_values.get_seq_length()
            result = super().forward(*args, past_key_values=past_key_values, **kwargs)
            result.logits = result.logits.roll(1, -1) if is_cached else result.logits
            return result

    model = randomize(Drifting(bart().config))
    compiled = qcompile.compile(model, "float", kernels="reference")
    assert_same(compiled.generate(**inputs(bart), **STEPS), model.generate(**inputs(bart), **STEPS))
    assert not steps and any(skip.what == "the graph, for generate" for skip in compiled.report.skipped)
