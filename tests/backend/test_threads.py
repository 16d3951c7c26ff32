"""Threads that bring new shapes to one compiled model, while Dynamo and export are at work for the others."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from graphs import Function
from models import randomize, relative_error
from torch import nn

import qcompile
from qcompile.backend import backend, report


def broken(m, x):
    y = m.a(x).relu()
    torch._dynamo.graph_break()
    return m.b(y)


@pytest.mark.parametrize("calibration", [None, [(torch.randn(80, 32),)]], ids=["no data", "calibrated"])
def test_every_thread_gets_the_quantized_answer(calibration, solved):
    model = randomize(Function(broken, a=nn.Linear(32, 32), b=nn.Linear(32, 8)))
    inputs = [[torch.randn(1 + (thread + step) % 4, 32) for step in range(4)] for thread in range(3)]
    expected = [list(map(model, row)) for row in inputs]
    options = {"calibration": calibration, "method": "gptq" if calibration else "rtn", "rotate": ()}
    options |= {"kernels": "reference"} if calibration else {}
    model.forward, start = torch.compile(model.forward, backend=backend, options=options), threading.Barrier(3)

    @torch.no_grad()
    def work(row):
        start.wait()
        return list(map(model, row))

    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(work, inputs))
    for row, actual, floats in zip(inputs, outputs, expected, strict=True):
        assert all(1e-3 < relative_error(y, z) < 0.5 for y, z in zip(actual, floats, strict=True))
        torch.testing.assert_close(actual, list(map(model, row)))
    assert sorted(solved) == ["a.weight", "b.weight"]
    assert {layer.method for layer in report(model).layers} == {options["method"]}


def test_many_kinds_of_call_all_stay_quantized():
    model = randomize(Function(lambda m, x: m.a(x), a=nn.Linear(32, 8)))
    options = {"rotate": (), "kernels": "reference"}
    fast, x = torch.compile(model, backend=backend, dynamic=False, options=options), torch.randn(9, 32)
    assert all(relative_error(fast(x[:rows]), model(x[:rows])) > 1e-5 for rows in range(1, 10))


def test_it_stays_quantized_while_another_thread_runs_a_models_own_code():
    model, x = randomize(Function(lambda m, x: m.a(x), a=nn.Linear(32, 8))), torch.randn(4, 32)
    fast = torch.no_grad()(torch.compile(model, backend=backend, options={"rotate": (), "kernels": "reference"}))
    expected, example = fast(x), x.clone()

    def untraceable(m, x):
        is_positive = bool(x.sum() > 0)
        with ThreadPoolExecutor(1) as pool:
            beside = pool.submit(fast, example).result()
        return m.a(x) if is_positive else -m.a(x), beside

    with pytest.warns(qcompile.QCompileWarning, match="own code"):
        other = qcompile.compile(Function(untraceable, a=nn.Linear(32, 8)), example_inputs=(x,), kernels="reference")
    assert torch.equal(other(x)[1], expected) and not torch.equal(expected, model(x))
