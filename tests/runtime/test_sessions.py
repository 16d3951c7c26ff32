"""The contract of `Session`, which every kind must keep."""

import sys
from functools import partial

import pytest
import torch
from gpu.cases import DEVICE
from models import VOCABULARY, language_model, relative_error, tokens

import qcompile
from qcompile import QCompileError
from qcompile.codegen.triton.attention import PagedSpec
from qcompile.runtime.aoti.package import PackageSession
from qcompile.runtime.batch import Batch
from qcompile.runtime.cpu import NativeSession
from qcompile.runtime.gpu import GraphSession
from qcompile.runtime.session import CachedSequence, Run, Tokens
from qcompile.runtime.text_sessions import UncachedSession
from qcompile.runtime.torch_session import TorchSession

KINDS = {
    UncachedSession: {"kernels": "reference"},
    TorchSession: {"kernels": "reference"},
    NativeSession: {"kernels": "cpp"},
    GraphSession: {"kernels": "triton", "device": DEVICE},
    PackageSession: {"kernels": "cpp"},
}
IDS = tokens(2, 8)
MASK = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 1, 1, 1]], dtype=torch.bool)
POSITIONS = (MASK.cumsum(1) - 1).clamp(min=0)


@pytest.fixture(autouse=True)
def few_splits(monkeypatch):
    """The interpreter runs programs one by one, and a GPU's worth of idle ones would be most of the time."""
    monkeypatch.setattr(PagedSpec, "splits", lambda *_: 2)


@pytest.fixture(scope="module")
def original():
    return language_model("llama", num_hidden_layers=1)


@pytest.fixture(scope="module", params=KINDS, ids=lambda kind: kind.__name__)
def open_session(request, original, tmp_path_factory):
    kind = request.param
    model = qcompile.compile(original, "float", rotate=(), **KINDS[kind])
    if kind is UncachedSession:
        return partial(Batch, lambda _: kind(model._engine._logits, model.device))
    if kind is PackageSession:
        if sys.platform != "linux":
            pytest.skip("packages are for Linux")
        model.export(folder := tmp_path_factory.mktemp("package"), format="aoti")
        model = qcompile.load(folder, allow_native_code=True)
    assert type(model._engine.decoder.session(1)) is kind
    return model._engine.decoder.open


def advance(session, start, end, ids=IDS, mask=MASK):
    inputs = [x[:, start:end] for x in (ids, POSITIONS, mask)]
    return session.advance(*inputs[: 2 if inputs[2].all() else 3]).cpu().clone()


@pytest.mark.parametrize("cuts", [[8], [4, 5, 6, 8], [1, 3, 7, 8]])
def test_any_split_of_a_padded_batch_follows_the_original(open_session, original, cuts):
    with torch.no_grad():
        expected = original(IDS, attention_mask=MASK, position_ids=POSITIONS).logits
    session = open_session(2, 8)
    for start, end in zip([0, *cuts], cuts, strict=False):
        logits, real = advance(session, start, end), MASK[:, end - 1]
        assert (logits.dtype, logits.shape, session.length) == (torch.float32, (2, VOCABULARY), end)
        assert relative_error(logits[real], expected[real, end - 1]) < 1e-4


def test_sessions_share_no_state(open_session):
    first, second, alone = (open_session(2, 8) for _ in range(3))
    advance(first, 0, 4), advance(second, 0, 6, IDS.flip(1)), advance(alone, 0, 4)
    assert torch.equal(advance(first, 4, 8), advance(alone, 4, 8))


def test_a_refused_call_appends_nothing(open_session):
    session, clean = open_session(2, 8), open_session(2, 8)
    advance(session, 0, 5), advance(clean, 0, 5)
    ids, positions = IDS.to(session.session.device), POSITIONS
    for bad, message in [
        ((ids[:1, :2], positions[:1, :2]), r"\[2, length\]"),
        ((ids[:, :2], positions[:, :1]), r"\[2, length\]"),
        ((ids[:, :0], positions[:, :0]), "not empty"),
        ((ids[:, :2].int(), positions[:, :2]), "int64"),
        ((ids[:, :2].to("meta"), positions[:, :2]), "int64 on"),
    ]:
        with pytest.raises(ValueError, match=message):
            session.advance(*bad)
    if not ids.is_cuda:  # a GPU clamps such tokens, since a check would wait for it
        with pytest.raises(QCompileError, match=r"embedding table|out of range"):
            advance(session, 5, 8, IDS + VOCABULARY, MASK & False)
    assert session.length == 5 and torch.equal(advance(session, 5, 8), advance(clean, 5, 8))


def test_sequences_of_any_lengths_run_together_and_forks_go_their_own_ways(open_session, original):
    session, (first, second) = open_session(1, 8).session, IDS

    def run(*parts):
        """Each part is a sequence, its whole text, and the count of logits to keep."""
        new = [Tokens(text, torch.arange(len(text))).cut(sequence.length) for sequence, text, _ in parts]
        runs = [Run(sequence, len(text) - sequence.length, keep) for sequence, text, keep in parts]
        expected = [original(text[None]).logits.detach()[0, len(text) - keep :] for _, text, keep in parts]
        assert relative_error(session.run(runs, Tokens.joined(new)).cpu(), torch.cat(expected)) < 1e-4

    one, two = CachedSequence(), CachedSequence()
    run((one, first[:5], 0), (two, second[:2], 2))
    twin, shorter = session.fork(one), session.fork(one, 3)
    assert (twin.length, shorter.length) == (5, 3)
    run((one, first[:6], 1), (two, second[:3], 1), (shorter, torch.cat([first[:3], second[:3]]), 2))
    run((twin, torch.cat([first[:5], second[:1]]), 1), (one, first[:7], 1))


def test_a_cache_that_does_not_fit_is_refused(open_session):
    with pytest.raises(QCompileError, match="KV cache for 1000000 x 1,000,000 tokens needs"):
        open_session(10**6, 10**6)
