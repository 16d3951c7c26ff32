"""The scheduler, against `generate` and the original model."""

import math
import sys
import threading
from contextlib import closing

import pytest
import torch
from gpu.simulated import simulated
from models import language_model, tokens
from sessions import KINDS, pair

import qcompile
from qcompile import QCompileError
from qcompile.runtime.cpu import NativeSession
from qcompile.runtime.gpu import attention, recurrence, rowwise, target
from qcompile.runtime.options import GenerationOptions
from qcompile.serve.request import BusyError, Finish, Request, TooLongError
from qcompile.serve.scheduler import Scheduler


class Asked:
    """A request that collects its tokens. `then` is called with how many it has."""

    def __init__(self, prompt, count=6, then=lambda _: None, **settings):
        self.tokens, self.prompt, self.count = [], list(map(int, prompt)), count

        def on_token(token):
            self.tokens.append(token)
            return then(len(self.tokens))

        self.request = Request(self.prompt, on_token, max_tokens=count, **settings)

    @property
    def ids(self):
        return [token.id for token in self.tokens]

    def is_as_generated_by(self, model):
        ids = torch.tensor([self.prompt])
        found = model.generate(ids, attention_mask=ids * 0 + 1, max_new_tokens=self.count, eos_token_id=None)
        return self.ids == found[0, ids.shape[1] :].tolist()


def served(scheduler, *asked):
    return [ticket.result.result(120) for ticket in scheduler.submit([x.request for x in asked])]


@pytest.mark.parametrize("kind", KINDS)
def test_requests_join_and_leave_and_each_gets_what_generate_gives(kind, steps):
    q, lengths = pair(kind)[1], [(3, 40), (400, 3), (1, 9), (130, 20), (64, 1), (129, 5)]
    asked = [Asked(tokens(1, length, seed)[0], count) for seed, (length, count) in enumerate(lengths)]
    with closing(Scheduler(q, max_running=4)) as scheduler:
        outcomes = served(scheduler, *asked)
    assert [(x.finish, x.new_tokens) for x in outcomes] == [(Finish.LENGTH, count) for _, count in lengths]
    assert len(steps) < 50 and max(count for _, count in steps) <= 129
    assert all(x.is_as_generated_by(q) for x in asked)


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_that_begins_like_an_earlier_one_reuses_it(kind, no_drafts):
    q, system = pair(kind)[1], tokens(1, 300)[0].tolist()
    with closing(Scheduler(q)) as scheduler:

        def reused(prompt):
            (outcome,) = served(scheduler, asked := Asked(prompt))
            assert asked.is_as_generated_by(q)
            return outcome.cached_tokens, [*prompt, *asked.ids]

        none, text = reused(system + [5] * 200)
        assert none == 0 and reused([*text, 7, 8])[0] == 505
        assert reused(system + [5] * 200)[0] == (492 if kind == "hybrid" else 498)
        assert reused(system + [6] * 200)[0] == (300 if kind == "dense" else 0)  # and it saves a copy there
        assert reused(system + [7] * 200)[0] == 300


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_requests_wait_for_memory_and_give_it_up_with_no_change_to_their_answers(kind, no_drafts):
    q, loads = pair(kind)[1], []
    limit = q._engine.decoder.session(1).bytes_for(5 * 64)
    with closing(Scheduler(q, cache_bytes=limit)) as scheduler:
        asked = [Asked(tokens(1, 60, seed)[0], 140, lambda _: loads.append(scheduler.load)) for seed in range(4)]
        served(scheduler, *asked)
        assert scheduler.load.preemptions and scheduler.context == 5 * 64
        with pytest.raises(TooLongError, match="memory for caches"):
            served(scheduler, Asked([3] * 300, 21))
        assert served(scheduler, Asked([3] * 300, None))[0].new_tokens == 20
    assert max(x.cache_bytes for x in loads) <= limit and max(x.running for x in loads) > 1
    assert all(x.is_as_generated_by(q) for x in asked)


def test_scores_are_the_originals_and_a_seed_gives_the_same_samples_in_any_company():
    (model, q), prompt, scored = pair("window"), tokens(1, 300)[0], []
    sampling = {"options": GenerationOptions(do_sample=True, top_p=0.9, repetition_penalty=1.3), "seed": 7}
    alone, again, other = (Asked(prompt[:9], 20, **sampling | x) for x in ({}, {}, {"seed": None}))
    echoed = Asked(prompt, 2, logprobs=3, on_prompt=scored.extend)
    with closing(Scheduler(q)) as scheduler:
        served(scheduler, alone)
        served(scheduler, other, echoed, again)
        assert served(scheduler, Asked(prompt, 0))[0].new_tokens == 0
    assert alone.ids == again.ids != other.ids
    text = torch.tensor([[*prompt, *echoed.ids]])
    expected, found = model(text).logits[0, :-1].log_softmax(1), [*scored, *echoed.tokens]
    assert [x.id for x in found] == text[0].tolist() and found[0].logprob is None
    own = expected.gather(1, text[0, 1:, None])[:, 0]
    assert [x.logprob for x in found[1:]] == pytest.approx(own.tolist(), abs=1e-3)
    assert [[token for token, _ in x.top] for x in found[1:]] == expected.topk(3).indices.tolist()


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_one_requests_failure_touches_no_other(kind, monkeypatch):
    q, run = pair(kind)[1], NativeSession._run

    def failing(self, runs, new):
        logits = run(self, runs, new)
        return logits if not (new.ids[1:] == 0).any() else 1 / 0

    monkeypatch.setattr(NativeSession, "_run", failing)
    forbidding = GenerationOptions(logits_processor=[lambda _, scores: scores.fill_(-math.inf)])
    good = Asked(tokens(1, 50)[0], 9, options=GenerationOptions(suppress_tokens=[0]))
    bad = [Asked([4], then=lambda _: [][0]), Asked([4], options=forbidding), Asked([4] * 150 + [0])]
    with closing(Scheduler(q)) as scheduler:
        tickets = scheduler.submit([x.request for x in (good, *bad)])
        errors = [type(ticket.result.exception(60)) for ticket in tickets]
    assert errors == [type(None), IndexError, QCompileError, ZeroDivisionError] and good.is_as_generated_by(q)


def test_a_failure_that_is_no_requests_ends_them_all_but_not_the_scheduler():
    q = pair("dense")[1]
    with closing(Scheduler(q)) as scheduler:
        tickets = scheduler.submit([Asked([3]).request, Asked([4], then=sys.exit).request])
        assert all("SystemExit" in str(ticket.result.exception(60)) for ticket in tickets)
        served(scheduler, later := Asked([5]))
    assert later.is_as_generated_by(q)


def test_saved_copies_give_way_to_requests(no_drafts):
    q = pair("window")[1]
    with closing(Scheduler(q, cache_bytes=2 * q._engine.decoder.session(1).bytes_for(128))) as scheduler:
        served(scheduler, *(asked := [Asked(tokens(1, 50, seed)[0], 70) for seed in range(2)]))
        assert not scheduler.load.preemptions and all(x.is_as_generated_by(q) for x in asked)


def test_a_cancelled_request_frees_its_place_and_the_queue_has_a_limit():
    is_running, may_go_on = threading.Event(), threading.Event()
    first, second = Asked([3], 1000, lambda _: is_running.set() or not may_go_on.wait(60)), Asked([4])
    scheduler = Scheduler(pair("dense")[1], max_running=1, max_waiting=2)
    tickets = scheduler.submit([first.request, second.request, Asked([5], then=lambda count: count == 2).request])
    assert is_running.wait(60) and (scheduler.load.running, scheduler.load.waiting) == (1, 2)
    for prompt, error in [([3], BusyError), ([3] * 2048, TooLongError), ([], QCompileError), ([2**70], QCompileError)]:
        with pytest.raises(error):
            scheduler.submit([Asked(prompt).request])
    tickets[0].cancel(), tickets[1].cancel(), may_go_on.set()
    scheduler.close()
    outcomes = [(x.finish, x.new_tokens) for x in (ticket.result.result(0) for ticket in tickets)]
    assert outcomes == [(Finish.CANCELLED, 1), (Finish.CANCELLED, 0), (Finish.STOP, 2)]
    with pytest.raises(BusyError, match="shutting down"):
        scheduler.submit([second.request])


def test_on_a_gpu_sequences_of_different_lengths_decode_under_one_graph(monkeypatch):
    monkeypatch.setattr(attention.PagedSpec, "splits", lambda *_: 1)
    monkeypatch.setattr(target.TritonKernel, "_check", lambda *_: None)
    for module in (attention, recurrence, rowwise):
        monkeypatch.setattr(module, "check", lambda *_: None)
    model = language_model(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    prompt = tokens(1, 66)[0].tolist()
    with (
        simulated("sm_90") as gpu,
        closing(Scheduler(qcompile.compile(model, "float", rotate=(), device="cuda"))) as scheduler,
    ):
        served(scheduler, *(asked := [Asked(prompt[:63], 4), Asked([9, 8], 4, logprobs=0)]))
        assert (gpu.captures, gpu.replays) == (2, 2)  # the first capture is the warm-up's
        assert served(scheduler, later := Asked([*prompt[:63], *asked[0].ids, 5], 1))[0].cached_tokens == 66
    assert all(x.is_as_generated_by(model) for x in (*asked, later))
