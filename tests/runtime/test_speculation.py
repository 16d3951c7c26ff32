"""Speculation must not be observable, so each test compares it with the loop that runs one token a step."""

import copy
import pickle
import random
from array import array
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
import transformers
from gpu.simulated import simulated
from models import language_model, tokens
from sessions import KINDS, pair
from tokenizer import tiny_tokenizer

import qcompile
from qcompile import QCompileError
from qcompile.runtime.cpu import NativeSession
from qcompile.runtime.gpu import attention, recurrence, rowwise, target
from qcompile.runtime.options import GenerationOptions
from qcompile.runtime.session import Session
from qcompile.runtime.speculation import speculator
from qcompile.runtime.speculation.assistant import Assistant
from qcompile.runtime.speculation.lookup import Match
from qcompile.serve.request import Request
from qcompile.serve.scheduler import Scheduler

OFF = {"prompt_lookup_num_tokens": 0}
ALL = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True, "eos_token_id": None}
SAMPLED = {"do_sample": True, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2}


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """A made-up clock, by which a step of `n` rows takes `cost(n)`. It records the model's and assistants' rows."""
    made = SimpleNamespace(now=0.0, cost=lambda rows: 1 + 0.02 * rows, share=0.02, rows=[], drafting=[], assistants=[])
    run, repeat, start, depth = Session.run, NativeSession.repeat, Assistant.__init__, []

    def count(session, rows):
        (made.drafting if session in made.assistants else made.rows).append(rows)
        made.now += made.cost(rows) * (made.share if session in made.assistants else 1)

    def repeated(self, sequences, *new):
        if (logits := repeat(self, sequences, *new)) is not None:
            count(self, len(sequences))
        return logits

    def timed(self, runs, new):
        if not depth:  # a session with phases calls another
            count(self, sum(x.count for x in runs))
        depth.append(self)
        try:
            return run(self, runs, new)
        finally:
            depth.pop()

    monkeypatch.setattr(Session, "run", timed)
    monkeypatch.setattr(NativeSession, "repeat", repeated)
    monkeypatch.setattr(Assistant, "__init__", lambda x, *args: start(x, *args) or made.assistants.append(x.session))
    monkeypatch.setattr(speculator, "perf_counter", lambda: made.now)
    monkeypatch.setattr(speculator, "_COSTS", {})
    return made


@pytest.fixture
def oracle(monkeypatch):
    """A list of texts. Lookup then guesses how one of them goes on at every step, with a mistake now and then."""
    known = []

    def following(self, count):
        rest = next(x for x in known if x[: len(self._ids)] == self._ids.tolist())[len(self._ids) :] + [7] * count
        return [x + 50 * (at % 13 == 7) for at, x in enumerate(rest[:count], len(self._ids))]  # it may be no token

    monkeypatch.setattr(Match, "update", lambda self: 1)
    monkeypatch.setattr(Match, "chance", lambda *_: 0.92)
    monkeypatch.setattr(Match, "following", following)
    return known


def generated(q, ids, mask=None, **options):
    torch.manual_seed(1)
    result = q.generate(ids, attention_mask=torch.ones_like(ids) if mask is None else mask, **ALL | options)
    result.next_draw = torch.rand(2, device=q.device).tolist()
    return result


def assert_same(found, expected, atol=0.0):
    assert torch.equal(found.sequences, expected.sequences) and found.next_draw == expected.next_draw
    for name in ("logits", "scores"):
        torch.testing.assert_close(torch.stack(found[name]), torch.stack(expected[name]), rtol=0, atol=atol)


@pytest.fixture
def compared(oracle, machine):
    """Generates without drafts and with them. They must save steps, and be wrong at times."""

    def compare(q, ids, mask=None, atol=0.0, asked=None, **options):
        mask, machine.rows[:] = torch.ones_like(ids) if mask is None else mask, []
        expected = generated(q, ids, mask, **options | OFF)
        for row, real in zip(expected.sequences.tolist(), mask.tolist(), strict=True):
            oracle.append([token for at, token in enumerate(row) if at >= len(real) or real[at]])
        plain, machine.rows[:] = machine.rows.copy(), []
        assert_same(found := generated(q, ids, mask, **options, prompt_lookup_num_tokens=asked), expected, atol)
        assert len(machine.rows) < 0.8 * len(plain) and sum(machine.rows) > sum(plain)
        return found

    return compare


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_state_gives_the_same_bits_and_a_cache_that_goes_on(kind, compared, machine):
    q, mask = pair(kind)[1], (torch.arange(50) >= torch.tensor([[0], [17]])).long()
    compared(q, tokens(2, 50) * mask, mask, max_new_tokens=90, **SAMPLED)
    first = compared(q, tokens(1, 120, 1), max_new_tokens=150)
    longer, machine.rows[:] = torch.cat([first.sequences, tokens(1, 4)], 1), []
    assert first.past_key_values.get_seq_length() == 269
    found = generated(q, longer, past_key_values=first.past_key_values, max_new_tokens=3, **OFF)
    assert sum(machine.rows) <= 7 + 32 * (kind == "hybrid")
    assert_same(found, generated(q, longer, max_new_tokens=3, **OFF))


def test_a_rounded_cache_gives_the_same_bits(compared):
    compared(
        qcompile.compile(pair("dense")[0], qcompile.Scheme(4, 16, kv_bits=4), rotate=()),
        tokens(1, 50),
        max_new_tokens=40,
    )


def test_callbacks_see_one_token_at_a_time_and_may_stop_within_a_draft(oracle, machine):
    def seen(**options):
        events = []

        def processor(text, scores):
            events.append((text.tolist(), scores.tolist()))
            return scores.roll(len(events), 1)

        streamer = SimpleNamespace(put=lambda new: events.append(new.tolist()), end=lambda: events.append("end"))
        criteria = [lambda text, _: events.append(text.shape) or text.shape[1] == 45]
        callbacks = {"streamer": streamer, "logits_processor": [processor], "stopping_criteria": criteria}
        result = generated(pair("window")[1], tokens(1, 9), max_new_tokens=60, **callbacks | options)
        return result.sequences.tolist(), events, result.past_key_values.batch.length

    oracle += (expected := seen(**OFF))[0]
    machine.rows.clear()
    assert seen() == expected and len(machine.rows) < 15


def test_a_draft_stops_at_a_phase_and_at_the_end_of_the_context(compared):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 6, "long_factor": [4.0] * 6}
    sizes = {"max_position_embeddings": 48, "original_max_position_embeddings": 16, "num_hidden_layers": 1}
    q = qcompile.compile(language_model("phi3", rope_parameters=rope, **sizes), "float", rotate=())
    mask = (torch.arange(9) >= torch.tensor([[3], [0]])).long()
    assert q._engine.decoder.first_phase and compared(q, tokens(2, 9), mask, max_new_tokens=39).sequences.shape[1] == 48


def test_a_session_that_may_change_a_bit_drafts_only_when_asked(compared, machine):
    q = qcompile.compile(pair("window")[0], "float", rotate=(), kernels="reference")
    compared(q, tokens(1, 9), atol=1e-4, asked=5, max_new_tokens=30)
    assert max(machine.rows[1:]) == 6
    generated(q, tokens(1, 9), max_new_tokens=6)
    assert machine.rows[-5:] == [1] * 5
    q.generation_config.prompt_lookup_num_tokens = 3
    generated(q, tokens(1, 9), max_new_tokens=6)
    assert 4 in machine.rows[-4:]


def test_on_a_gpu(compared, machine, monkeypatch):
    monkeypatch.setattr(attention.PagedSpec, "splits", lambda *_: 1)
    monkeypatch.setattr(target.TritonKernel, "_check", lambda *_: None)
    for module in (attention, recurrence, rowwise):
        monkeypatch.setattr(module, "check", lambda *_: None)
    model = language_model(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    with simulated("sm_90"):
        q, ids = qcompile.compile(model, "float", rotate=(), device="cuda"), tokens(1, 3).cuda()
        expected = compared(q, ids, atol=1e-4, asked=5, max_new_tokens=9, do_sample=True)
        machine.rows.clear()
        assert_same(generated(q, ids, max_new_tokens=9, do_sample=True, assistant_model=q), expected, 1e-4)
        assert len(machine.rows) <= 4


def test_the_index_finds_the_longest_match():
    generator = random.Random(0)
    ids = array("q", [generator.randrange(9) for _ in range(20)])
    match, longest = Match(ids, None), 0
    for _ in range(40):
        start = generator.randrange(len(ids))
        for token in [generator.randrange(30), *ids[start : start + generator.randrange(6)]]:
            ids.append(token)
            ends = range(1, len(ids))
            best = max(n for end in ends for n in range(end + 1) if ids[end - n : end] == ids[len(ids) - n :])
            length = match.update()
            assert length == best * (best > 1)
            assert ids[match.place - length : match.place] == ids[len(ids) - length :] or not length
            longest = max(longest, length)
    ids.extend([40, 41, 42, 40, 41])
    assert longest > 4 and match.update() == 2 and match.following(7) == [42, 40, 41, 42, 40, 41, 42]


def test_the_policy_follows_the_measured_costs_and_the_acceptance(machine):
    q, cycle = pair("dense")[1], tokens(1, 40)

    def rows_for(cost, text, **options):
        def forced(ids, scores):
            return scores.index_fill(1, text[0, ids.shape[1] % text.shape[1]], 1e9)

        machine.cost, machine.rows[:], machine.now = cost, [], 0
        speculator._COSTS.clear()
        generated(q, text[:, :40], max_new_tokens=700, logits_processor=[forced], **options)
        return machine.rows[1:], (machine.now - cost(40)) / cost(1) / 699

    rows, time = rows_for(lambda rows: 1 + 0.1 * rows, cycle)
    assert max(rows) >= 16 and time < 0.2
    rows, time = rows_for(lambda rows: 1.2 if rows <= 4 else 0.8 * rows, cycle)  # a kernel with strips of four rows
    assert rows[-20:].count(4) > 15
    rows, time = rows_for(lambda rows: 1.1 * rows - 0.1, cycle)  # where no draft can pay
    assert rows.count(1) > 0.6 * len(rows) and time < 1.1
    for cost in (lambda rows: 0.7 + 0.3 * rows, lambda rows: max(1, 0.5 * rows)):
        assert rows_for(cost, tokens(1, 740) % 7)[1] < 1.02  # many matches, which go on only by chance
    assert set(rows_for(lambda rows: 1 + 0.1 * rows, cycle, prompt_lookup_num_tokens=6)[0][:-1]) == {1, 7}


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_an_assistant_draws_with_the_models_noise_and_keeps_its_cache(kind, machine):
    (model, q), ids = pair(kind), tokens(1, 70)
    for parameter in (model := copy.deepcopy(model)).parameters():
        parameter *= 1 + 0.05 * torch.randn_like(parameter)
    assistant = qcompile.compile(model, qcompile.Scheme(4, 16) if kind == "dense" else "float", rotate=())
    options = {"max_new_tokens": 80, "do_sample": True, "top_k": 0} | OFF
    expected, machine.rows[:] = generated(q, ids, **options), []
    assert_same(found := generated(q, ids, **options, assistant_model=assistant, num_assistant_tokens=4), expected)
    assert len(machine.rows) < 60 and max(machine.rows[2:]) <= 5 and sum(machine.rows) > 149
    longer, machine.drafting[:] = torch.cat([found.sequences, tokens(1, 4)], 1), []
    options |= {"max_new_tokens": 12}
    again = generated(q, longer, **options, assistant_model=assistant, past_key_values=found.past_key_values)
    assert_same(again, generated(q, longer, **options))
    assert 0 < max(machine.drafting) < 20 and pickle.loads(pickle.dumps(again.past_key_values)).assistant is None


def test_an_assistant_may_be_padded_and_is_left_out_where_it_does_not_pay(machine):
    def compiled(vocabulary, tokenizer):
        model = language_model(vocab_size=vocabulary, num_hidden_layers=1)
        return qcompile.compile(model, "float", rotate=(), tokenizer=tokenizer)

    core = copy.deepcopy((tokenizer := tiny_tokenizer()).backend_tokenizer)
    core.model = type(core.model)({f"{x}!" if x == "a" else x: id for x, id in core.get_vocab().items()}, "<unk>")
    q, wide, ids = compiled(101, tokenizer), compiled(128, tokenizer), tokens(2, 5)
    for model, assistant in ((q, wide), (wide, q)):
        options, machine.drafting[:] = {"max_new_tokens": 60, "do_sample": True} | OFF, []
        assert_same(generated(model, ids, **options, assistant_model=assistant), generated(model, ids, **options))
        assert machine.drafting
    machine.share, machine.drafting[:] = 1.0, []
    q.generate(ids[:1], max_new_tokens=100, eos_token_id=None, assistant_model=q)
    assert 0 < len(machine.drafting) < 50

    other = compiled(101, transformers.PreTrainedTokenizerFast(tokenizer_object=core))
    for assistant, message in [
        (other, "another tokenizer: its token 71 is 'a!'"),
        (compiled(128, None), "128 tokens and the model 101"),
        (pair("dense")[0], "This LlamaForCausalLM is not"),
    ]:
        with pytest.raises(QCompileError, match=message):
            q.generate(ids, assistant_model=assistant)


def served(q, prompts, count, **settings):
    """Each prompt's tokens, with greedy, sampled and scored requests in one batch; and the loads along the way."""
    answers, loads = [[] for _ in prompts], []
    kinds = [{}, {"options": GenerationOptions(**SAMPLED), "seed": 3}, {"logprobs": 2}]

    def request(number, prompt):
        def on_token(token):
            answers[number].append(token), loads.append(scheduler.load)
            return number == 0 and len(answers[0]) == count - 7

        return Request(prompt, on_token, max_tokens=count, **kinds[number % 3])

    with closing(Scheduler(q, **settings)) as scheduler:
        for ticket in scheduler.submit([request(*x) for x in enumerate(prompts)]):
            ticket.result.result(120)
    return answers, [*loads, scheduler.load]


@pytest.mark.parametrize("kind", KINDS)
def test_the_server_answers_alike_with_lookup_and_with_an_assistant_in_little_memory(kind, oracle, machine):
    q, shared = pair(kind)[1], tokens(1, 130)[0].tolist()
    prompts = [[*shared, 4], [*shared, 5, 6], [9], shared[:60]]
    expected, loads = served(q, prompts, 70, **OFF)
    oracle += [prompt + [x.id for x in answer] for prompt, answer in zip(prompts, expected, strict=True)]
    assert not loads[-1].drafted_tokens
    limit = q._engine.decoder.session(1).bytes_for(640) * (2 if kind == "hybrid" else 1)
    assisted = {"assistant_model": q, "cache_bytes": limit * (4 if kind == "window" else 2), **OFF}
    for settings in ({}, {"cache_bytes": limit}, assisted):
        found, loads = served(q, prompts, 70, **settings)
        assert found == expected and 20 < loads[-1].accepted_tokens < loads[-1].drafted_tokens
        assert kind == "window" or max(x.cache_bytes for x in loads) <= loads[-1].cache_limit


def test_a_full_batch_drafts_only_what_pays_at_its_size(oracle, machine):
    q, prompts = pair("dense")[1], [[3 + number] for number in range(12)]
    machine.cost = lambda rows: max(rows, 4) ** 1.1  # from four rows on, nothing is left to share
    oracle += [
        prompt + [x.id for x in own] for prompt, own in zip(prompts, served(q, prompts, 90, **OFF)[0], strict=True)
    ]
    for _ in range(2):  # the first time, it tries each size
        machine.rows.clear()
        served(q, prompts, 90)
    assert machine.rows.count(12) > 50 and served(q, prompts[:1], 90)[1][-1].accepted_tokens > 40
