"""The native sampler, against transformers' processors with `torch.multinomial`, and against plain torch."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from models import language_model, tokens

import qcompile
from qcompile import QCompileError
from qcompile.codegen.cpu.toolchain import chosen_isa
from qcompile.runtime.filters import Filters
from qcompile.runtime.options import GenerationOptions
from qcompile.runtime.processors import Bias, Mask, Penalty
from qcompile.runtime.sampling import ALL_FORBIDDEN, NOT_FINITE, Sampler

FILTERS = [
    {},
    {"temperature": 0.3},
    {"top_k": 1},
    {"top_k": 40, "top_p": 0.9},
    {"top_k": 700, "temperature": 2.5},
    {"top_p": 0.9},
    {"top_p": 0.21, "temperature": 1.4},
    {"top_p": 0.0},
    {"min_p": 0.07},
    {"min_p": 1.0},
    {"top_p": 0.83, "min_p": 0.4},
    {"top_k": 9, "top_p": 0.77, "min_p": 0.1, "temperature": 0.8},
]


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def sampler(processors=(), generator=None, is_native=True, **filters):
    options = GenerationOptions(**{"do_sample": generator is not None, "top_k": 0} | filters)
    return Sampler(options, processors, isa=chosen_isa() if is_native else None, generator=generator)


def choose(chooser, logits):
    return chooser.choose(logits.clone(), torch.zeros(len(logits), 1, dtype=torch.int64), 1)


def rows(width, seed=0):
    """Flat, peaked, full of ties, all equal, mostly forbidden, rising, and far from zero."""
    x = torch.randn(7, width, generator=seeded(seed))
    sparse = x[4].where(torch.arange(width) % 97 == (width - 1) % 97, -math.inf)
    return torch.stack([x[0] / 2, x[1] * 5, (x[2] * 2).round(), x[3] * 0, sparse, x[5].sort().values, x[6] - 300])


def probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    scores = logits.double() / temperature
    scores = transformers.TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    with pytest.MonkeyPatch.context() as patch:  # torch leaves the order of ties open
        patch.setattr(torch, "sort", lambda x, descending: x.sort(stable=True))
        scores = transformers.TopPLogitsWarper(top_p)(None, scores) if top_p < 1 else scores
    return (transformers.MinPLogitsWarper(min_p)(None, scores) if min_p else scores).softmax(1).float()


@pytest.mark.parametrize("width", [1, 13, 313, 2503])
def test_a_seed_gives_transformers_tokens_and_leaves_its_state(target, width):
    for seed, filters in enumerate(FILTERS):
        logits, generators = rows(width, seed), [seeded(seed) for _ in range(3)]
        for generator in generators:
            torch.rand(seed * 311, generator=generator)  # to start anywhere in the twister's block, or at an odd word
        weights, native = probabilities(logits, **filters), sampler((), generators[1], **filters)
        plain = sampler((), generators[2], is_native=False, **filters)
        for _ in range(4):
            expected = torch.multinomial(weights, 1, generator=generators[0])[:, 0].tolist()
            assert choose(native, logits) == expected == choose(plain, logits), filters
            assert torch.equal(generators[1].get_state(), generators[0].get_state())


@pytest.mark.parametrize("filters", [{"top_p": 0.9}, {"top_k": 40, "top_p": 0.9}, {"temperature": 0.7}], ids=str)
@pytest.mark.parametrize(("kinds", "width"), [([0, 1, 2, 4, 6], 20000), ([0], 65601), ([2], 65601)], ids=str)
def test_threads_share_a_large_batch_or_a_wide_row_and_change_no_token(filters, kinds, width):
    logits, before, generator = rows(width)[kinds], torch.get_num_threads(), seeded()
    weights = probabilities(logits, **filters)
    expected = [torch.multinomial(weights, 1, generator=generator)[:, 0].tolist() for _ in range(4)]
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            chooser = sampler((), own := seeded(), **filters)
            assert [choose(chooser, logits) for _ in expected] == expected
            assert torch.equal(own.get_state(), generator.get_state())
            assert choose(sampler(), logits) == logits.numpy().argmax(1).tolist()
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_samples_pass_a_chi_square_test(filters):
    logits, draws = rows(60)[[2]] / 2 + rows(60)[[0]].round(), 6000
    expected = probabilities(logits, **filters)[0] * draws
    counts = torch.tensor(choose(sampler((), seeded(), **filters), logits.repeat(draws, 1))).bincount(minlength=60)
    assert not counts[expected == 0].any()
    counts, expected = counts[expected > 5], expected[expected > 5]
    statistic = ((counts - expected) ** 2 / expected).sum()
    assert torch.special.gammaincc(torch.tensor(len(counts) / 2), statistic / 2) > 1e-4


@pytest.mark.parametrize("is_native", [True, False])
def test_scores_that_give_no_token_fail_only_their_own_row(is_native):
    logits = rows(301)[[0] * 5]
    logits[0, 300], logits[1, 7], logits[2], logits[3, [9, 280]] = math.nan, math.inf, -math.inf, 90
    best = int(logits[4].argmax())
    assert choose(sampler(is_native=is_native), logits) == [NOT_FINITE, 7, ALL_FORBIDDEN, 9, best]
    for filters in FILTERS:
        *failures, tied, ordinary = choose(sampler((), seeded(), is_native, **filters), logits)
        assert failures == [NOT_FINITE] * 3 and tied in (9, 280) and ordinary >= 0


def test_extreme_temperatures_are_greedy_and_uniform():
    logits = rows(301)[[1, 4]]
    assert choose(sampler((), seeded(), temperature=1e-300, top_p=0.5), logits) == logits.argmax(1).tolist()
    assert set(choose(sampler((), seeded(), temperature=1e300), logits[[1] * 99])) == {9, 106, 203, 300}


@pytest.mark.parametrize("is_native", [True, False])
def test_edits_follow_their_definitions_around_a_users_processor(target, is_native):
    text, logits = torch.randint(0, 45, (3, 70), generator=seeded()), rows(45)[[0, 1, 2, 6]]
    text[:, :4], text[:, 60:], real = 44, 0, torch.arange(10) >= torch.tensor([[0], [4], [9]])
    edits = [Penalty(1.3, real=real), lambda ids, scores: scores.double() + ids[:, -1:], Bias.adding({3: -2.5, 44: 9})]
    edits += [
        Penalty(presence=0.5, frequency=-0.25, start=10),
        Bias.forbidding([-1, 5, 45], 31),
        Bias.forbidding([6], 30),
    ]
    expected = logits[1:].double()
    for row, ids in enumerate(text[:, :30]):
        seen = torch.cat([ids[:10][real[row]], ids[10:]])[None]
        scores = transformers.RepetitionPenaltyLogitsProcessor(1.3)(seen, expected[row, None])[0] + ids[-1]
        counts = ids[10:].bincount(minlength=45)
        expected[row] = scores - 0.5 * (counts > 0) + 0.25 * counts
    expected[:, [3, 44, 5]] += torch.tensor([-2.5, 9, -math.inf])

    chooser = sampler(edits, is_native=is_native)
    chooser.recorded = []
    assert chooser.choose(logits, text, 30, row=1) == expected.argmax(1).tolist()
    torch.testing.assert_close(chooser.recorded[0].float(), expected.float())
    assert torch.equal(logits[0], rows(45)[0])


@pytest.mark.parametrize("is_native", [True, False])
def test_a_mask_follows_the_last_token(target, is_native):
    allowed = torch.rand(5, 45, generator=seeded()) < 0.4
    chooser = sampler([Mask(lambda last: np.packbits(allowed[last], bitorder="little").tobytes())], is_native=is_native)
    chooser.recorded, text = [], torch.tensor([[4, 2, 0]])
    for length in (1, 2):
        chooser.choose(rows(45), text, length)
    assert torch.equal(torch.cat(chooser.recorded), rows(45)[0].where(allowed[[4, 2]], -math.inf))


def test_a_processor_that_drops_a_row_is_an_error():
    with pytest.raises(QCompileError, match=r"a row for each of 7 texts, but have the shape \[6, 20\]"):
        choose(sampler([lambda ids, scores: scores[1:]]), rows(20))


def test_a_preview_has_the_noise_of_the_next_draws_and_takes_none_of_it():
    chooser, logits = sampler((), seeded(), top_p=0.9), rows(301)
    twin = chooser.preview((), torch.device("cpu"))
    drafts = [choose(twin, logits) for _ in range(3)]
    assert drafts == [choose(chooser, logits) for _ in range(3)] and drafts[0] != drafts[1]


def test_threads_that_share_a_generator_never_draw_the_same_noise():
    def draws(generator, count):
        chooser = sampler((), generator)
        return [choose(chooser, torch.zeros(1, 20000))[0] for _ in range(count)]

    with ThreadPoolExecutor(3) as pool:
        together = itertools.chain(*pool.map(draws, [seeded()] * 3, [40] * 3))
    assert sorted(together) == sorted(draws(seeded(), 120))


def test_generate_samples_natively_as_transformers_does(monkeypatch):
    model, kept = language_model("llama"), []
    compiled = qcompile.compile(model, "float", rotate=(), kernels="cpp")
    monkeypatch.setattr(Filters, "draw", None)
    settings = {"do_sample": True, "top_k": 40, "top_p": 0.9, "temperature": 3.0, "repetition_penalty": 1.4}
    settings |= {"max_new_tokens": 70, "min_new_tokens": 5, "eos_token_id": 9, "output_scores": True}
    settings["logits_processor"] = [lambda ids, scores: kept.append(scores) or scores]
    results = []
    for each in (model, compiled):
        torch.manual_seed(3)
        results.append((each.generate(tokens(3, 5), **settings, return_dict_in_generate=True), torch.rand(1)))
    (expected, next_draw), (actual, own_next_draw) = results
    assert actual.sequences.tolist() == expected.sequences.tolist() and next_draw == own_next_draw
    torch.testing.assert_close(actual.scores, expected.scores, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(kept[len(kept) // 2 :], kept[: len(kept) // 2], rtol=1e-3, atol=1e-3)


def test_samplers_that_choose_together_give_the_tokens_that_they_give_alone():
    def samplers():
        return [sampler([Penalty(1.5)], seeded(seed) if seed else None, **FILTERS[seed]) for seed in range(5)]

    logits, text, together, alone = rows(20000)[[1, 0, 2, 4, 0, 1]], torch.arange(900)[None], samplers(), samplers()
    assert all(x.can_share for x in together) and not sampler([lambda ids, scores: scores]).can_share
    for length in (1, 900):
        expected = [x.choose(logits.clone(), text, length, 5 - row)[0] for row, x in enumerate(alone)]
        choices = [(x, text, length, 5 - row) for row, x in enumerate(together)]
        assert Sampler.choose_together(logits.clone(), choices) == expected
