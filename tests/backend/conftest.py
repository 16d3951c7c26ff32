import pytest
import torch

from qcompile.passes import quantize_linears


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def solved(monkeypatch):
    """The names of the weights that are quantized, each time that they are."""
    names, solve = [], quantize_linears.solve
    monkeypatch.setattr(
        quantize_linears, "solve", lambda jobs, *rest: names.extend(j.name for j in jobs) or solve(jobs, *rest)
    )
    return names
