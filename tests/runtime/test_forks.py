"""Forks, saved copies and shared pages, and that no bit depends on how tokens are batched."""

import functools
import random

import pytest
import torch
from models import relative_error, tokens
from sessions import KINDS, pair

from qcompile.runtime.bind import Machine, bind
from qcompile.runtime.cpu import NativeSession
from qcompile.runtime.session import CachedSequence, Run, Tokens
from qcompile.runtime.step import derive_step
from qcompile.runtime.torch_session import TorchSession


def run(session, *parts):
    new = [Tokens(text, torch.arange(len(text))).cut(sequence.length) for sequence, text, _ in parts]
    runs = [Run(sequence, len(text) - sequence.length, keep) for sequence, text, keep in parts]
    return session.run(runs, Tokens.joined(new)).split([keep for *_, keep in parts])


@pytest.mark.parametrize("kind", [*KINDS, "exact activations"])
def test_logits_have_the_same_bits_however_texts_are_cut_batched_and_forked(kind, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    bound = pair(kind if kind in KINDS else "dense")[1]._engine.bound
    step = derive_step(bound if kind in KINDS else bind(bound.program, Machine(exact_activations=True)))
    session, texts, chance = NativeSession(step, 8), tokens(3, 1200), random.Random(0)
    texts[1, :700] = texts[0, :700]
    expected = [run(session, (CachedSequence(), text, len(text)))[0] for text in texts]
    sequences = [CachedSequence() for _ in texts]
    for turn in range(40):
        torch.set_num_threads(1 + 2 * (turn % 8 == 7))
        parts = {}
        for row in chance.sample(range(3), chance.randint(1, 3)):
            if count := min(chance.choice([1, 1, 1, 2, 7, 64, 300]), 1200 - sequences[row].length):
                parts[row] = sequences[row], texts[row, : sequences[row].length + count], chance.randint(0, count)
        for (row, (_, text, keep)), logits in zip(
            parts.items(), run(session, *parts.values()) if parts else (), strict=True
        ):
            assert torch.equal(logits, expected[row][len(text) - keep : len(text)])
        if chance.random() < 0.3:
            session.save(sequences[0])
            sequences[1] = session.fork(sequences[0], chance.randint(0, 700))
    assert sequences[0].length > 1024  # from where attention's segments grow


@pytest.mark.parametrize("session", [lambda step: NativeSession(step, 8), TorchSession], ids=["native", "torch"])
@pytest.mark.parametrize("kind", ["window", "hybrid"])
def test_going_back_takes_the_latest_saved_copy(kind, session):
    (model, compiled), text, sequence = pair(kind), tokens(1, 400)[0], CachedSequence()
    session = session(compiled._engine.decoder.step)
    for end in (10, 100, 400):
        run(session, (sequence, text[:end], 0))
        session.save(sequence)
    assert [session.resumable(sequence, at) for at in (400, 250, 100, 99)] in ([400, 100, 100, 10], [400, 100, 100, 99])
    other = torch.cat([text[:250], text[:9]])
    (logits,) = run(session, (session.fork(sequence, 250), other, 1))
    assert relative_error(logits, model(other[None]).logits[:, -1]) < 1e-4


def test_forks_share_full_pages_and_memory_goes_with_the_last_of_them():
    session, sequence = pair("dense")[1]._engine.decoder.session(8), CachedSequence()
    run(session, (sequence, tokens(1, 200)[0], 0))
    page, forks = session.bytes_for(1), [session.fork(sequence, at) for at in (200, 128)]
    assert session.bytes_held([]) == 5 * page
    del sequence, forks[0]
    assert session.bytes_held([]) == 2 * page
    forks.clear()
    assert session.bytes_held([]) == 0
