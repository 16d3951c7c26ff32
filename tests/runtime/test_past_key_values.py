"""`past_key_values`, in the ways that transformers' docs use it."""

import copy
import pickle

import pytest
import torch
from models import language_model, relative_error, tokens
from sessions import KINDS, pair
from transformers import Cache, DynamicCache

import qcompile
from qcompile import QCompileError

GREEDY = {"max_new_tokens": 5, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
EXACT = ["window", "hybrid"]


def generates_as_if_new(q, ids, cache, **more):
    found, expected = (q.generate(ids, past_key_values=x, **GREEDY | more) for x in (cache, None))
    assert found.past_key_values is cache and cache.get_seq_length() == found.sequences.shape[1] - 1
    assert torch.equal(found.sequences, expected.sequences)
    assert torch.equal(torch.stack(found.logits), torch.stack(expected.logits))
    return found.sequences


@pytest.mark.parametrize("kind", KINDS)
def test_a_later_turn_runs_only_its_new_tokens(kind, steps):
    q, mask = pair(kind)[1], (torch.arange(150) >= torch.tensor([[0], [70]])).long()
    first = q.generate(tokens(2, 150), attention_mask=mask, **GREEDY)
    assert isinstance(first.past_key_values, Cache)
    mask = torch.cat([mask, torch.ones(2, 15, dtype=torch.int64)], 1)
    mask[0, 155:158], steps[:] = 0, []
    generates_as_if_new(
        q, torch.cat([first.sequences, tokens(2, 10, 1)], 1), first.past_key_values, attention_mask=mask
    )
    assert [count for _, count in steps[:2]] == [11, 1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompts_cache_is_copied_cropped_and_checked_against_the_text(kind, steps):
    q, start, given = pair(kind)[1], tokens(1, 200), DynamicCache()
    assert q(start, past_key_values=given).past_key_values is given and given.get_seq_length() == 200
    for seed in (1, 2):
        steps.clear()
        generates_as_if_new(q, torch.cat([start, tokens(1, 6, seed)], 1), cache := copy.deepcopy(given))
        assert steps[0][1] == 6
    cache.crop(-10)
    assert cache.get_seq_length() == given.get_seq_length()
    steps.clear()
    generates_as_if_new(q, torch.cat([start, tokens(1, 3, 3)], 1), cache)
    assert steps[0][1] <= 3 + 8  # from a saved copy
    for other in (start, start[:, :50], tokens(1, 9, 4), start.repeat(2, 1), tokens(3, 4)):
        generates_as_if_new(q, other, cache)
    generates_as_if_new(q, tokens(3, 4), pickle.loads(pickle.dumps(cache)))


@pytest.mark.parametrize("kind", EXACT)
@pytest.mark.parametrize("settings", [{}, {"use_cache": True}], ids=["default", "asked for"])
def test_the_forward_call_goes_on_from_its_cache_as_the_original_does(kind, settings):
    (model, q), ids, mask = pair(kind), tokens(2, 60), (torch.arange(60) >= torch.tensor([[0], [3]])).long()
    expected = model(ids, attention_mask=mask).logits
    cache = q(ids[:, :50], attention_mask=mask[:, :50], **settings).past_key_values
    for start, end in [(50, 51), (51, 58), (53, 60)]:
        cache.crop(start)
        logits, cache = q(ids[:, start:end], attention_mask=mask[:, :end], past_key_values=cache, return_dict=False)
        assert relative_error(logits, expected[:, start:end]) < 1e-4 and cache.get_seq_length() == end
    cache.crop(-1)
    cache.reorder_cache(torch.tensor([1, 1, 0]))
    logits = q(ids[[1, 1, 0], -1:], past_key_values=cache, logits_to_keep=1).logits
    assert relative_error(logits, expected[[1, 1, 0], -1:]) < 1e-4


@pytest.mark.parametrize("name", ["cache", "cache_params"])
def test_a_cache_goes_by_its_other_names_in_transformers_too(name):
    (model, q), ids, cache = pair("window"), tokens(1, 6), DynamicCache()
    assert q(ids, **{name: cache}).keys() == model(ids).keys() and cache.get_seq_length() == 6
    q.generate(tokens(1, 9), **{name: cache}, **GREEDY)
    assert cache.get_seq_length() == 13


def test_generate_takes_the_new_tokens_alone_with_a_mask_of_all():
    q, ids = pair("dense")[1], tokens(1, 12)
    cache = q(ids[:, :9], use_cache=True).past_key_values
    found = q.generate(ids[:, 9:], attention_mask=torch.ones_like(ids), past_key_values=cache, max_new_tokens=4)
    assert torch.equal(found, q.generate(ids, max_new_tokens=4)[:, 9:])


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_a_cache_is_right_after_an_interrupt_and_in_another_model(kind, monkeypatch, no_drafts):
    q, ids, cache = pair(kind)[1], tokens(1, 70), DynamicCache()
    opened, calls = q._engine.decoder.session(1), []
    session, advance = type(opened), opened._library.qc_advance

    def interrupted(*arguments):
        calls.append(advance(*arguments))
        if len(calls) == 4:  # once steps repeat
            raise KeyboardInterrupt
        return calls[-1]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(opened._library, "qc_advance", interrupted)
        q.generate(ids, past_key_values=cache, **GREEDY)
    longer = generates_as_if_new(q, q.generate(ids, **GREEDY).sequences, cache)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(session, "_run", lambda *_: 1 / 0)
        q(longer[:, -1:], past_key_values=cache)
    assert cache.get_seq_length() == longer.shape[1] - 1  # so the call can be repeated
    generates_as_if_new(pair("window")[1], longer, cache)


def test_longrope_runs_a_cache_again_where_the_text_crosses_into_another_phase():
    rope = {"short_factor": [1.0] * 6, "long_factor": [4.0] * 6, "rope_type": "longrope", "rope_theta": 100.0}
    settings = {"rope_parameters": rope, "original_max_position_embeddings": 16, "num_hidden_layers": 1}
    model = language_model("phi3", **settings, max_position_embeddings=1024)
    q, ids, cache = qcompile.compile(model, "float", kernels="cpp"), tokens(1, 24), DynamicCache()
    for length in (8, 24, 9):
        generates_as_if_new(q, ids[:, :length], cache)


def test_what_cannot_go_on_from_a_cache_is_refused():
    (model, q), ids = pair("window"), tokens(1, 6)
    cache = q(ids).past_key_values
    for call, message in [
        (lambda: q(ids, past_key_values=model(ids).past_key_values), "did not fill"),
        (lambda: q.generate(ids, past_key_values=model(ids).past_key_values), "did not fill"),
        (lambda: model(ids, past_key_values=cache), "own code cannot read"),
        (lambda: q(ids, attention_mask=torch.ones_like(ids), past_key_values=cache), "cached and the new tokens"),
        (lambda: q(tokens(2, 1), past_key_values=cache), "holds 1 rows"),
        (lambda: q(ids + 1000, past_key_values=cache), "outside the model's vocabulary"),
        (lambda: q(tokens(1, 2043), past_key_values=cache), "context of 2048"),
    ]:
        with pytest.raises(QCompileError, match=message):
            call()
    assert cache.get_seq_length() == 6 and q(ids, use_cache=False).past_key_values is None


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_loop_may_test_its_cache_and_pass_cache_position(is_compiled):
    (model, q), ids, cache = pair("window"), tokens(1, 8), None
    call = torch.compile(q, backend="eager") if is_compiled else q
    for end in (6, 7, 8):
        slots = torch.arange(end - 1 if cache else 0, end)
        logits, cache = call(ids[:, slots], past_key_values=cache, cache_position=slots, return_dict=False)
    assert cache.get_seq_length() == 8 and relative_error(logits, model(ids).logits[:, -1:]) < 1e-4
    with pytest.raises(QCompileError, match="count the new tokens from 8"):
        q(ids[:, :1], past_key_values=cache, cache_position=torch.tensor([3]))


def test_new_tokens_alone_cannot_follow_padding_that_generate_has_moved():
    q, mask = pair("window")[1], torch.ones(2, 11, dtype=torch.int64)
    mask[1, 4:6] = 0
    first = q.generate(tokens(2, 6), attention_mask=mask[:, :6], **GREEDY)
    for call in (q, q.generate):
        with pytest.raises(QCompileError, match="holds padding"):
            call(first.sequences[:, -1:], attention_mask=mask, past_key_values=first.past_key_values)
    generates_as_if_new(q, first.sequences, first.past_key_values, attention_mask=mask)
