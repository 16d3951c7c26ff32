"""Other ways to write the example's call, and the classes of results, before and after saving."""

import sys
from dataclasses import dataclass

import pytest
import torch
from artifacts import edit
from encoders import assert_alike
from models import language_model, randomize, tokens
from torch import nn
from transformers.utils import ModelOutput

import qcompile
from qcompile import QCompileError
from qcompile.system.libraries import new_output


@dataclass
class Scores(ModelOutput):
    loss: torch.Tensor | None = None
    scores: torch.Tensor | None = None


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 4)

    def forward(self, x, step, mask=None, lengths=None, unused=None, shift=None, cap=50.0, gain=2.0, return_dict=True):
        if mask is None:
            mask = torch.ones_like(x) if lengths is None else torch.arange(8) < lengths[:, None]
        scores = self.layer(x * mask).clamp(max=cap) * gain + step + (0 if shift is None else shift)
        return Scores(scores=scores) if return_dict else (scores,)


X, STEP = torch.randn(3, 8), torch.tensor(3.0)


@pytest.fixture(scope="module")
def scorers(tmp_path_factory):
    model, example = randomize(Scorer()), {"mask": torch.ones(3, 8), "cap": 40.0, "gain": 2.0, "return_dict": False}
    q = qcompile.compile(model, "float", (X, STEP), example_kwargs=example, kernels="reference")
    q.save(folder := tmp_path_factory.mktemp("scorer"))
    return model, q, qcompile.load(folder, kernels="reference"), folder


@pytest.mark.parametrize("step", [STEP, 7, 0.5, torch.tensor(9)])
@pytest.mark.parametrize("given", [{}, {"return_dict": True}, {"return_dict": False, "unused": X, "gain": 2.0}])
def test_defaults_switches_numbers_and_ignored_tensors(scorers, step, given):
    model, q, loaded, _ = scorers
    expected = model(X, step, cap=40.0, **given)
    assert_alike(q(X, step, cap=40.0, **given), expected)
    actual = loaded(X, step, cap=40.0, **given)
    assert_alike(actual[:], expected[:])
    if isinstance(expected, Scores):  # loading imports no module of the user's
        assert type(actual) is ModelOutput and list(actual) == ["scores"] and actual.loss is None


@pytest.mark.parametrize(
    "given",
    [{"shift": X[0, 0]}, {"lengths": torch.tensor([1, 2, 3])}, {"gain": 3.0}, {"cap": 50.0}, {"unused": 1.0}],
    ids=["read", "read only with no mask", "no default", "alike on the example by chance", "no tensor"],
)
def test_an_argument_that_may_matter_is_refused(scorers, given):
    for q in scorers[1:3]:
        with pytest.raises(QCompileError, match=f"'{min(given)}'"):
            q(X, STEP, **{"cap": 40.0} | given)


class Truncating(nn.Linear):
    def forward(self, x, step):
        return super().forward(x) + (step if torch.is_tensor(step) else int(step))


def test_a_fraction_that_the_model_drops_is_refused(tmp_path):
    qcompile.compile(model := randomize(Truncating(8, 4)), "float", (X, STEP), kernels="reference").save(tmp_path)
    q = qcompile.load(tmp_path, kernels="reference")
    for step in (5, 5.0, torch.tensor(5), torch.tensor(5.5)):
        assert_alike(q(X, step), model(X, step))
    with pytest.raises(QCompileError, match="'step'"):
        q(X, 5.5)


def test_a_setting_cannot_name_an_output_that_is_not_there(scorers, tmp_path):
    scorers[1].save(tmp_path)
    edit(
        tmp_path,
        "graph.json",
        lambda graph: [x.update(outputs=[1]) for x in graph["signature"]["settings"] if "result" in x],
    )
    with pytest.raises(QCompileError, match="does not fit the graph's outputs"):
        qcompile.load(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "this.s",
        "transformers.cli.chat.Chat",
        "transformers.modeling_utils.PreTrainedModel",
        "transformers.modeling_outputs.Gone",
        "transformers.modeling_outputs.BaseModelOutput",
    ],
)
def test_a_saved_name_builds_only_an_output_that_has_those_fields(name, monkeypatch):
    monkeypatch.delitem(sys.modules, "transformers.cli.chat", raising=False)
    assert new_output(name, {"scores": X}) is None
    assert not {"this", "transformers.cli.chat"} & sys.modules.keys()


def test_a_language_model_keeps_the_class_of_its_output(tmp_path):
    model = language_model("gpt2", n_layer=1)
    qcompile.compile(model, "float", kernels="reference").save(tmp_path)
    assert type(qcompile.load(tmp_path, kernels="reference")(tokens())) is type(model(tokens()))


class Mixer(nn.Linear):
    def forward(self, x, y):
        return super().forward(x) + y.sum(0) * (2 if x.shape[0] == 1 and y.shape[0] > 1 else 1)


def test_a_batch_of_one_runs_the_graph_though_a_broadcast_cannot(tmp_path):
    model = randomize(Mixer(8, 8))
    qcompile.compile(model, "float", (X, X + 1), kernels="reference").save(tmp_path)
    graph_alone = qcompile.load(tmp_path, kernels="reference")
    assert_alike(graph_alone(X[:1], X[1:2]), model(X[:1], X[1:2]))
    with pytest.raises(QCompileError, match="cannot broadcast"):
        graph_alone(X[:1], X)
    assert_alike(qcompile.load(tmp_path, model=model, kernels="reference")(X[:1], X), model(X[:1], X))
