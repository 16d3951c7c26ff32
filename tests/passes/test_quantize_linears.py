from dataclasses import replace

import pytest
import torch
from models import relative_error
from torch import nn

from qcompile.algorithms.gptq import ActOrder
from qcompile.calibration.batch import Batch
from qcompile.errors import QCompileError
from qcompile.frontend.capture import capture_module
from qcompile.ir.encodings import Zero
from qcompile.ir.interpreter import run
from qcompile.ir.nodes import layer_name, weight_of
from qcompile.ir.ops import qc
from qcompile.ir.program import constant_of
from qcompile.ir.verify import verify
from qcompile.ir.weights import check_weights
from qcompile.passes.canonicalize import canonicalize
from qcompile.passes.quantize_linears import plan_linears, quantize_linears
from qcompile.passes.recipe import Context, Method, Recipe
from qcompile.scheme import Scheme

IDS = torch.randint(50, (8, 40), generator=torch.Generator().manual_seed(0))
CALIBRATED = Recipe(Scheme(4, 16), method=Method.GPTQ, context=Context([Batch([ids]) for ids in IDS.split(3)]))


class Tiny(nn.Module):
    """A tied table, two siblings, a weight used twice, and a hidden layer that is as wide as the table is long."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 32), nn.Linear(32, 50, bias=False)
        self.gate, self.up, self.down, self.twice = (
            nn.Linear(32, 50),
            nn.Linear(32, 50),
            nn.Linear(50, 32),
            nn.Linear(32, 32),
        )
        self.head.weight = self.table.weight
        self.table.weight.data = torch.randn(50, 6) @ torch.randn(6, 32) * 0.3 + 0.1 * torch.randn(50, 32)

    def forward(self, ids):
        x = self.table(ids)
        return self.head(self.twice(self.twice(self.down(self.gate(x).relu() * self.up(x))).tanh()))


@pytest.fixture(scope="module")
def source():
    torch.manual_seed(0)
    model = Tiny()
    return model, capture_module(model, (IDS,), {}).program


def quantized(program, recipe, step=quantize_linears):
    program = program.copy()
    step(program, recipe)
    verify(program, "quantize_linears")
    return program


def formats(program):
    layers = program.find(qc.linear.default, qc.embedding.default)
    return {layer_name(layer): constant_of(weight_of(layer)).format for layer in layers}


@pytest.mark.parametrize("method", Method)
def test_each_method_keeps_the_function_and_is_reported(source, method):
    model, program = source
    result = quantized(program, replace(CALIBRATED, method=method))
    assert relative_error(run(result, [IDS])[0], model(IDS).detach()) < 0.1
    layers = {layer.name: layer for layer in result.report.layers}
    assert list(layers) == ["table", "gate", "up", "down", "twice", "head"]
    assert (layers["down"].method, layers["down"].shape) == (method.value, (32, 50))
    assert (formats(result)["down"].zero is Zero.FLOAT) == (method is Method.HQQ)


def test_the_reported_error_is_that_of_the_layer_s_output(source):
    model, program = source
    result = quantized(program, CALIBRATED)
    weight = constant_of(weight_of(result.find(qc.linear.default)[0])).float()
    x = model.table(IDS).detach()
    expected = relative_error(x @ weight.T, x @ model.gate.weight.detach().T)
    assert result.report.layers[1].error == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("act_order", ActOrder)
def test_gptq_beats_rounding_and_siblings_share_one_permutation(source, act_order):
    model, program = source
    rounded, solved = (quantized(program, r) for r in (Recipe(Scheme(4, 16)), replace(CALIBRATED, act_order=act_order)))
    errors = [relative_error(run(result, [IDS])[0], model(IDS).detach()) for result in (rounded, solved)]
    assert errors[1] < 0.9 * errors[0]
    readers = [len(node.users) for node in solved.find(qc.permute_channels.default)]
    assert readers == ([2, 1, 1, 1] if act_order is ActOrder.GROUP else [])


@pytest.mark.parametrize("recipe", [Recipe(), replace(CALIBRATED, act_order=ActOrder.GROUP)], ids=["rtn", "gptq"])
def test_shared_weights_stay_shared(source, recipe):
    result = quantized(source[1], recipe)
    assert sorted(name for constant, name in result.constants().items() if constant.format) == [
        f"{name}.weight" for name in ("down", "gate", "table", "twice", "up")
    ]


@pytest.mark.parametrize(("head_bits", "expected"), [("auto", 8), (3, 3), (16, None)])
def test_head_bits_cover_the_table_and_only_a_final_linear(source, head_bits, expected):
    found = formats(quantized(source[1], Recipe(Scheme(head_bits=head_bits))))
    bits = {name: found[name].bits if name in found else None for name in ("table", "head", "gate")}
    assert bits == {"table": expected, "head": expected, "gate": 4}


def test_exceptions_reach_one_sibling_and_both_ends_of_a_tie(source):
    recipe = replace(CALIBRATED, exceptions={"up": Scheme(2, 8), "head": None}, act_order=ActOrder.GROUP)
    result = quantized(source[1], recipe)
    assert {name: found.bits for name, found in formats(result).items()} == {"gate": 4, "up": 2, "down": 4, "twice": 4}
    assert [skip.what for skip in result.report.skipped] == ["table", "head"]


def test_a_dry_run_gives_the_same_formats_and_reads_no_weight(source):
    program = source[1].copy()
    expected = formats(quantized(program, CALIBRATED))
    for node in program.graph.find_nodes(op="get_attr"):
        node.meta["constant"] = replace(constant_of(node), load=None)
    assert formats(quantized(program, CALIBRATED, plan_linears)) == expected


def test_a_layer_that_sees_only_zeros_falls_back_in_the_report():
    model = nn.Sequential(nn.ReLU(), nn.Linear(16, 4))
    x = -torch.rand(6, 16)
    result = quantized(capture_module(model, (x,), {}).program, CALIBRATED.with_context(batches=[Batch([x])]))
    assert result.report.layers[0].method == "rtn"
    assert "all zero" in result.report.skipped[0].why


def test_half_precision_inputs_near_their_limit():
    model = nn.Sequential(nn.Linear(64, 8)).half()
    x = (torch.rand(200, 64) * 60000).half()
    result = quantized(capture_module(model, (x,), {}).program, CALIBRATED.with_context(batches=[Batch([x])]))
    assert relative_error(run(result, [x])[0], model.float()(x.float()).detach()) < 0.06
    assert not result.report.skipped


@pytest.mark.parametrize("step", [lambda program: quantize_linears(program, CALIBRATED), check_weights])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_weight_is_named(step, bad):
    model = Tiny()
    model.up.weight.data[3, 4] = bad
    with pytest.raises(QCompileError, match=r"The tensor up\.weight holds"):
        step(capture_module(model, (IDS,), {}).program)


def test_four_tokens_do_no_harm_and_are_reported():
    model, x = nn.Sequential(nn.Linear(64, 64)), torch.randn(500, 64)
    program = capture_module(model, (x,), {}).program
    canonicalize(program)
    solved, rounded = (
        quantized(program, r) for r in (replace(CALIBRATED, context=Context([Batch([x[:4]])])), Recipe(Scheme(4, 16)))
    )
    errors = [relative_error(run(result, [x])[0], model(x).detach()) for result in (solved, rounded)]
    assert errors[0] < 1.1 * errors[1]
    assert "4 tokens are too few" in solved.report.skipped[0].why


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(32, 96), nn.GELU(), nn.Linear(96, 32)) for _ in range(4))

    def forward(self, x):
        for block in self.blocks:
            x = x + 3 * block(x)
        return x


def test_correcting_drift_brings_the_output_nearer_on_new_inputs():
    model, (x, held_out) = Deep(), (torch.randn(8000, 12) @ torch.randn(12, 32) / 3).chunk(2)
    program = capture_module(model, (x[:4],), {}).program
    recipe = Recipe(Scheme(3, 16), method=Method.GPTQ, context=Context([Batch([part]) for part in x.split(1500)]))
    plain, corrected = (
        relative_error(run(quantized(program, replace(recipe, corrects_drift=flag)), [held_out])[0], model(held_out))
        for flag in (False, True)
    )
    assert corrected < 0.9 * plain
