"""Artifacts of format version 2 must load for good. Never write those in `version2/` again."""

import json
from pathlib import Path

import pytest
import torch
from artifacts import contents
from torch import nn

import qcompile

HERE = Path(__file__).with_name("version2")
X, IDS = torch.linspace(-1, 2, 32).view(2, 16), torch.tensor([[3, 1, 4, 1, 5]])


class Branching(nn.Module):
    """Its branch depends on the data, so it keeps its own code."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16))
        self.weight = nn.Parameter(torch.randn(4, 16))
        self.register_buffer("shift", torch.randn(4))

    def forward(self, x):
        return (self.first(x) if x.sum() > 0 else x) @ self.weight.T + self.shift


def outputs(assembly, encoder):
    """The encoder's mask and token types have defaults."""
    masked = encoder(input_ids=IDS, attention_mask=torch.tensor([[1, 1, 1, 0, 0]]))
    return [assembly(X), assembly(-X), encoder(input_ids=IDS).last_hidden_state[0, 0], masked.last_hidden_state[0, 0]]


@pytest.mark.parametrize("saved_again", [False, True])
def test_they_give_the_outputs_that_they_gave_when_they_were_written(saved_again, tmp_path):
    models = []
    for name, code in (("assembly", Branching()), ("defaults", None)):
        assert json.loads((HERE / name / "qcompile.json").read_text())["version"] == 2
        model = qcompile.load(HERE / name, kernels="reference", model=code)
        if saved_again:
            model.save(tmp_path / name)
            model = qcompile.load(tmp_path / name, kernels="reference", model=code)
        models.append(model)
    expected = json.loads((HERE / "expected.json").read_text())
    torch.testing.assert_close(outputs(*models), list(map(torch.tensor, expected)), rtol=0, atol=1e-4)


def test_the_fixtures_hold_no_file_that_loading_leaves_unchecked():
    """`load` checks each file that a manifest lists, and the test above loads both folders."""
    expected = {".gitattributes", "expected.json"}
    for name in ("assembly", "defaults"):
        listed = json.loads((HERE / name / "qcompile.json").read_text())["files"]
        expected |= {f"{name}/qcompile.json", *(f"{name}/{file['name']}" for file in listed)}
    assert contents(HERE).keys() == expected
    assert qcompile.load(HERE / "defaults", kernels="reference").config.model_type == "bert"
