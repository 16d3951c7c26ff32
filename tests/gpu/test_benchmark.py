"""benchmarks/gpu.py at tiny sizes, on a real GPU if there is one, and else on the simulated one."""

import contextlib
import importlib
import json
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from gpu.simulated import simulated

from qcompile.codegen.triton import configs
from qcompile.codegen.triton.configs import Config, Regime
from qcompile.runtime.gpu import attention, target
from qcompile.runtime.gpu.launch import platform_of

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
SHIPPED = configs.SHIPPED


@pytest.fixture
def benchmark(monkeypatch, tmp_path):
    """Runs the script, and gives its exit status and the lines of its output file."""

    def run(*arguments):
        main = runpy.run_path(str(BENCHMARKS / "gpu.py"))["main"]
        return main(["--smoke", "--output", str(tmp_path / "results.jsonl"), *arguments]), run.written()

    run.written = lambda: list(map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines()))
    monkeypatch.setattr(sys, "path", [*sys.path, str(BENCHMARKS)])
    monkeypatch.setattr(configs, "SHIPPED", SHIPPED)  # which --configs replaces
    with contextlib.nullcontext() if torch.cuda.is_available() else simulated("sm_90"):
        yield run


def of_kind(kind, results):
    return [result for result in results if result["kind"] == kind]


def test_a_smoke_run_tunes_and_begins_with_the_headline_ratios(benchmark, monkeypatch, tmp_path):
    layers, models, sizes = map(importlib.import_module, ("gpu_layer", "gpu_model", "gpu_run"))
    compiled, quantized, shipped = [], models._quantized, SHIPPED.read_text()
    monkeypatch.setattr(models, "_quantized", lambda run: compiled.append(quantized(run)) or compiled[0])
    if not torch.backends.cuda.is_built():  # the simulated device has no op that a CPU lacks, and is slow
        monkeypatch.setattr(models, "time_hybrid", lambda run: None)
        monkeypatch.setattr(layers.Layer, "tinygemm", layers.Layer.cublas)
        monkeypatch.setattr(target.TritonKernel, "_check", lambda *_: None)  # the benchmark has checks of its own
        monkeypatch.setattr(attention, "check", lambda *_: None)
        monkeypatch.setattr(attention.PagedSpec, "splits", lambda *_: 1)
    status, results = benchmark("--tune", "--configs", str(tmp_path / "tiles.json"))
    assert (status, of_kind("failure", results)) == (0, [])

    ratios = [(ratio["peer"], ratio["bar"]) for ratio in of_kind("ratio", results)]
    assert ratios[:4] == [("cublas", 2.5), ("4 bits", 1), ("3 bits", 1), ("bf16 under torch.compile", 2.2)]
    others = {"one greedy row", "bf16", "nothing fused", "tinygemm", "groups of 128", "integer codes", "cublas"}
    assert {peer for peer, _ in ratios[4:]} - {"gemlite"} == others
    ours, theirs = of_kind("time", results)[:2]
    assert (ours["work"], ours["contender"]) == ("128 x 128, W4A16 g64, 1 row", "qcompile")
    assert of_kind("ratio", results)[0]["ratio"] == theirs["microseconds"] / ours["microseconds"]

    # The layers that are tuned are the model's, and each takes its winner.
    specs = [work.spec(torch.bfloat16) for work in layers.llama_layers(sizes.SMOKE)]
    built = [getattr(module, "spec", None) for module in compiled[0].graph_module.modules()]
    assert set(specs) <= {replace(x, logits=False) for x in built if hasattr(x, "logits")}  # a CPU's concern
    winner = Config(**of_kind("tuned", results)[1]["config"])
    assert configs.choose(specs[0], Regime.GEMV1, platform_of(torch.device("cuda"))) == winner
    assert SHIPPED.read_text() == shipped and json.loads((tmp_path / "tiles.json").read_text()) != json.loads(shipped)


def test_a_wrong_result_and_a_crash_are_recorded_at_once_and_the_rest_go_on(benchmark, monkeypatch):
    layer = importlib.import_module("gpu_layer").Layer
    right, seen = layer.qcompile, []

    def wrong_at_3_bits(self):
        seen.append([result["kind"] for result in benchmark.written()])
        return [lambda call=call: call() * (1.2 if self.work.bits == 3 else 1) for call in right(self)]

    monkeypatch.setattr(layer, "qcompile", wrong_at_3_bits)
    monkeypatch.setattr(layer, "cublas", lambda self: 1 / 0)
    monkeypatch.setattr(importlib.import_module("gpu_kernels"), "time_kernels", lambda run: None)
    status, results = benchmark("--only", "kernels")
    crash, wrong = of_kind("failure", results)
    assert status == 1 and "ZeroDivisionError" in crash["error"] and "disagrees" in wrong["error"]
    assert seen[-1] == ["start", "time", "failure", "failure"]
    assert "W2A16" in of_kind("time", results)[-1]["work"] and not of_kind("ratio", results)


def test_tuning_climbs_past_a_tile_that_fails_and_keeps_to_its_time(benchmark, monkeypatch, tmp_path):
    tuning, runs = importlib.import_module("gpu_tuning"), importlib.import_module("gpu_run")
    tried = []

    def timed(layer, config, planned):
        tried.append(config)
        return None if config == tried[0] else 100 - 10 * min(config.stages, tried[0].stages + 3)

    monkeypatch.setattr(tuning, "_time", timed)
    monkeypatch.setattr(tuning, "build", lambda run, plans: None)
    monkeypatch.setattr(configs, "SHIPPED", tmp_path / "tiles.json")
    configs.SHIPPED.write_text(SHIPPED.read_text())
    run = runs.Run(replace(runs.SMOKE, repeats=3, most_cases=4), tmp_path / "results.jsonl")
    tuning.tune(run, 0)
    assert not tried and len(benchmark.written()[0]["untuned"]) == 4
    tuning._climb(layer := tuning.Layer(run, tuning.Work(128, 128), 1), Regime.GEMV1, torch.inf)
    assert configs.choose(layer.spec, Regime.GEMV1, layer.target.platform).stages == tried[0].stages + 3


def test_tinygemm_is_given_the_same_weight(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [*sys.path, str(BENCHMARKS)])
    layers, runs = map(importlib.import_module, ("gpu_layer", "gpu_run"))
    layer = layers.Layer(runs.Run(runs.SMOKE, tmp_path / "results.jsonl"), layers.Work(128, 128), 1)
    torch.testing.assert_close(layer.tinygemm()[0]().float(), layer.expected, rtol=0.05, atol=0.05)


def test_each_published_encoding_has_a_layer_to_time(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [*sys.path, str(BENCHMARKS)])
    layers, runs = map(importlib.import_module, ("gpu_layer", "gpu_run"))
    run = runs.Run(runs.SMOKE, tmp_path / "results.jsonl")
    for name, (bits, _) in layers.PUBLISHED.items():
        layer = layers.Layer(run, layers.Work(4, 256, bits, encoding=name), 1)
        assert layer.measure(layer.qcompile()) > 0 and layer.spec.weight.bits == bits and layer.expected.all()


def test_a_slow_start_does_not_count_in_the_time_of_a_token(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(BENCHMARKS)])
    models, runs = map(importlib.import_module, ("gpu_model", "gpu_run"))
    monkeypatch.setattr(models, "_arrivals", lambda *args, **settings: [[0, 1, 50, 52, 54, 56, 58]])
    assert models._token(None, replace(runs.SMOKE, new_tokens=6)) == 2e6
