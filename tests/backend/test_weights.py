"""A compiled model follows its weights, however they are changed, and seldom reads them to find out."""

import copy
import io
import pickle

import pytest
import torch
from graphs import Function
from models import randomize, relative_error
from torch import nn

from qcompile import QCompileWarning
from qcompile.backend import backend, report, watch
from qcompile.backend.watch import values_of

X = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))


def compiled(model):
    return torch.compile(model, backend=backend, options={"scheme": "W8A16", "rotate": (), "kernels": "reference"})


def model():
    return randomize(nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64)))


@pytest.fixture
def reads(monkeypatch):
    """The sizes of the tensors that are read whole, each time that they are."""
    sizes, checksum = [], watch._checksum
    monkeypatch.setattr(watch, "_checksum", lambda x: sizes.append(x.numel()) or checksum(x))
    return sizes


def bump(x):
    x[33, 5] += 30


def swap_rows(w):
    w.data[[20, 40]] = w.data[[40, 20]]


def fused_step(w):
    w.grad = torch.ones_like(w)
    torch.optim.SGD([w], lr=1, fused=True).step()


CHANGES = {
    "an element": bump,
    "through data": lambda w: bump(w.data),
    "through the data of a detached one": lambda w: bump(w.detach().data),
    "through the data of a row": lambda w: w[50].data.zero_(),
    "through the data of its transpose": lambda w: bump(w.T.data),
    "through the data of a view": lambda w: bump(w.view(128, 32).data),
    "through NumPy": lambda w: bump(w.detach().numpy()),
    "through NumPy, frozen": lambda w: bump(w.requires_grad_(False).numpy()),
    "a copy into a row": lambda w: w.data[50].copy_(w[51]),
    "two rows swapped": swap_rows,
    "new data": lambda w: setattr(w, "data", w.flip(0)),
    "its own transpose": lambda w: setattr(w, "data", w.data.T),
    "a fused optimizer": fused_step,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed_and_then_nothing_more_is_read(change, dtype, reads):
    weight = nn.Parameter(torch.randn(64, 64, dtype=dtype))
    before = values_of(weight)
    assert values_of(weight) is before
    CHANGES[change](weight)
    assert (after := values_of(weight)) is not before and torch.equal(after, weight)
    reads.clear()
    assert values_of(weight) is after and not reads


@pytest.mark.parametrize("alias", [lambda w: w.data, lambda w: w.detach().numpy(), lambda w: w.view(64, 64).data])
@pytest.mark.parametrize("is_early", [True, False])
def test_an_alias_is_followed_for_as_long_as_it_lives(alias, is_early, reads):
    weight = nn.Parameter(torch.randn(64, 64))
    if not is_early:
        values_of(weight)
    held, first = alias(weight), values_of(weight)
    bump(held)
    assert (second := values_of(weight)) is not first and values_of(weight) is second
    bump(held)
    del held
    assert (third := values_of(weight)) is not second
    reads.clear()
    assert values_of(weight) is third and not reads


def test_parameters_that_share_a_buffer_or_have_no_version(reads):
    halves = [nn.Parameter(x) for x in torch.randn(2, 64, 63, dtype=torch.bfloat16)]
    with torch.inference_mode():
        seen = values_of(frozen := nn.Parameter(torch.randn(64, 64)))
        bump(frozen)
    assert values_of(frozen) is not seen
    first, second = map(values_of, halves)
    bump(halves[1].data)
    assert values_of(halves[0]) is first and values_of(halves[1]) is not second


def test_the_compiled_model_follows_weights_biases_and_gains(solved, reads):
    fast = compiled(original := model())
    norm, linear = original
    early = linear.weight.data
    changes = [
        lambda: None,
        lambda x=[early]: bump(x.pop()),
        lambda: bump(linear.weight.data),
        lambda: linear.bias.data[41].add_(30),
        lambda: norm.weight.data[41].add_(30),
        lambda: original.load_state_dict(model().state_dict()),
    ]
    del early
    for change in changes:
        change()
        assert 0 < relative_error(fast(X), original(X)) < 0.02
    assert len(solved) == 4
    reads.clear()
    fast(X)
    assert not reads and [skip.what for skip in report(fast).skipped] == ["output_error"]
    kept = original.state_dict()
    assert f"{len(kept)} parameters" in report(fast).skipped[0].what


def test_the_model_stays_an_ordinary_one(solved):
    (fast := compiled(original := model()))(X)
    torch.save(original, saved := io.BytesIO())
    saved.seek(0)
    for other in (copy.deepcopy(original), pickle.loads(pickle.dumps(original)), torch.load(saved, weights_only=False)):
        assert {type(x) for x in other.parameters()} == {nn.Parameter} and torch.equal(other(X), original(X))
    assert b"qcompile" not in pickle.dumps(original) and original[1].weight.untyped_storage().resizable()
    fast(X)
    assert len(solved) == 1

    def aliases(w):
        return w.data * w.detach() + w.T[1:].t().view(64, 63).sum()

    weight = original[1].weight
    assert torch.equal(torch.compile(aliases, backend="eager", fullgraph=True)(weight), aliases(weight))


def test_a_model_that_writes_to_its_parameter_does_so_once_a_call():
    def counting(m, x):
        m.a.bias.data.add_(1)
        return m.a(x)

    fast = compiled(original := Function(counting, a=nn.Linear(64, 8)))
    other = copy.deepcopy(original)
    with pytest.warns(QCompileWarning, match=r"writes to the parameter a\.bias"):
        assert all(torch.equal(fast(X), other(X)) for _ in range(2))
