"""Mixtures of experts, from the graph to the native step."""

import pytest
import torch
import torch.nn.functional as F
from graphs import canonical, capture_language_model, error_against
from models import language_model, randomize, relative_error, tokens
from torch import nn

import qcompile
from qcompile import Scheme
from qcompile.ir.nodes import weight_of
from qcompile.ir.ops import qc
from qcompile.ir.program import constant_of, shape_of
from qcompile.runtime.cpu import NativeSession

GREEDY = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
MIXTURES = pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])


def skipped(compiled):
    return {skip.what: skip.why for skip in compiled.report.skipped}


@MIXTURES
@pytest.mark.filterwarnings("error::qcompile.QCompileWarning")
def test_rotations_pass_through_router_and_experts(family):
    model, ids = language_model(family), tokens(3, 50)
    compiled = qcompile.compile(model, "float", rotate=("R1", "R2", "R4"))
    assert compiled.report.rotations == {"R1": 1, "R2": 2, "R3": 0, "R4": 2, "online": 0}
    assert relative_error(compiled(ids).logits, model(ids).logits.detach()) < 1e-5
    assert isinstance(compiled._engine.decoder.session(1), NativeSession)
    assert torch.equal(compiled.generate(ids, **GREEDY), model.generate(ids, **GREEDY))


@MIXTURES
@pytest.mark.filterwarnings("error::qcompile.QCompileWarning")
def test_experts_are_quantized_and_routers_are_not(family, tmp_path):
    model, ids = language_model(family), tokens(2, 20)
    compiled = qcompile.compile(model, Scheme(8, 16), rotate="R4")
    kernels = {layer.name: layer.kernel for layer in compiled.report.layers}
    assert kernels["model.layers.1.mlp.experts.down_proj"].startswith("cpp")
    assert "router" in skipped(compiled)["model.layers.0.mlp.gate"] and "model.layers.0.mlp.gate" not in kernels
    assert compiled.report.quantized_fraction > 0.98
    errors = (compiled(ids).logits - (exact := model(ids).logits)).norm(dim=-1) / exact.norm(dim=-1)
    assert errors.median() < 0.03  # a token near a tie may take another expert
    steps = compiled.generate(ids, **GREEDY, return_dict_in_generate=True, output_logits=True)
    assert relative_error(steps.logits[0], compiled(ids).logits[:, -1]) < 0.02
    compiled.save(tmp_path)
    assert torch.equal(qcompile.load(tmp_path)(ids).logits, compiled(ids).logits)


class Mixture(nn.Module):
    """Its last expert is never chosen."""

    def __init__(self, spelling):
        super().__init__()
        self.spelling, self.a, self.b = spelling, nn.Linear(32, 4), nn.Parameter(torch.zeros(5, 24, 32))

    def forward(self, x):
        weights, chosen = self.a(x).softmax(-1).topk(2)
        return (self.spelling(self.b, x, chosen) * weights[..., None]).sum(1)


def grouped(stack, x, chosen):
    experts, order = chosen.flatten().sort()
    ends = F.one_hot(experts, 5).sum(0).cumsum(0).int()
    y = torch.ops.transformers.grouped_mm_fallback(x[order // 2], stack.mT, ends)
    return y[order.argsort()].view(-1, 2, 24)


SPELLINGS = {
    "einsum": lambda stack, x, chosen: torch.einsum("ti,taoi->tao", x, stack[chosen]),
    "column": lambda stack, x, chosen: (stack[chosen] @ x[:, None, :, None])[..., 0],
    "row": lambda stack, x, chosen: (x[:, None, None] @ stack.mT[chosen - 5])[:, :, 0],
    "dense": lambda stack, x, chosen: (
        (x.expand(5, -1, -1) @ stack.mT).transpose(0, 1).gather(1, chosen[..., None].expand(-1, -1, 24))
    ),
    "grouped": grouped,
    "index_select": lambda stack, x, chosen: torch.bmm(
        stack.index_select(0, chosen.flatten()), x.repeat_interleave(2, 0)[..., None]
    ).view(-1, 2, 24),
    "dense einsum": lambda stack, x, chosen: torch.einsum("tei,eoi->teo", x[:, None].expand(-1, 5, -1), stack).gather(
        1, chosen[..., None].expand(-1, -1, 24)
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_is_found(spelling):
    import transformers.integrations.moe  # noqa: F401  (it defines the grouped op)

    model, x = randomize(Mixture(SPELLINGS[spelling])), torch.randn(300, 32)
    compiled = qcompile.compile(model, Scheme(8, 16), (x[:7],))
    assert [(layer.name, layer.shape, layer.kernel[:3]) for layer in compiled.report.layers] == [
        ("b", (120, 32), "cpp")
    ]
    assert relative_error(compiled(x), model(x).detach()) < 0.015


class Dense(nn.Module):
    """Runs every expert, and weighs their inputs or their outputs. The unchosen ones get the score `rest`."""

    def __init__(self, on_inputs, rest, has_bias):
        super().__init__()
        self.on_inputs, self.rest, self.router = on_inputs, rest, nn.Linear(32, 5)
        self.up, self.down = nn.Parameter(torch.zeros(5, 32, 48)), nn.Parameter(torch.zeros(5, 24, 32))
        self.bias = nn.Parameter(torch.zeros(5, 1, 32)) if has_bias else 0

    def forward(self, x):
        scores, chosen = (logits := self.router(x)).topk(2)
        weights = torch.full_like(logits, self.rest).scatter(1, chosen, scores).sigmoid().T
        rows = x.repeat(5, 1) * weights.reshape(-1, 1) if self.on_inputs else x.repeat(5, 1)
        gate, up = (rows.view(5, -1, 32) @ self.up).chunk(2, -1)
        y = (F.silu(gate) * up) @ self.down + self.bias
        return (y if self.on_inputs else y * weights[..., None]).sum(0)


@pytest.mark.parametrize(
    ("on_inputs", "rest", "has_bias", "runs"),
    [(True, -torch.inf, False, 2), (False, -torch.inf, True, 2), (True, -torch.inf, True, 5), (False, 0.0, False, 5)],
)
def test_experts_that_add_nothing_are_not_run(on_inputs, rest, has_bias, runs):
    model, x = randomize(Dense(on_inputs, rest, has_bias)), torch.randn(11, 32)
    program = canonical(model, x[:7])
    assert [runs in shape_of(node) for node in program.find(qc.float_experts.default)] == [True, True]
    assert error_against(model, program, x) < 1e-6


class Loop(nn.Module):
    def __init__(self, routes):
        super().__init__()
        self.a, self.routes = nn.Linear(32, 4), routes
        self.b = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        if not self.routes:
            scores = self.a(nn.Sequential(*self.b)(x))
            return scores, scores.topk(2).values
        weights, chosen = self.a(x).softmax(-1).topk(2)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.b):
            rows, slots = torch.where(chosen == index)
            y.index_add_(0, rows, expert(x[rows]) * weights[rows, slots, None])
        return y


@pytest.mark.parametrize("routes", [True, False])
def test_a_router_of_separate_linears_stays_in_float_and_a_classifier_does_not(routes):
    compiled = qcompile.compile(Loop(routes), Scheme(8, 16), (torch.randn(9, 32),), kernels="reference")
    assert compiled.graph_module is not None
    assert {layer.name for layer in compiled.report.layers} == {"b.0", "b.1", "b.2", "b.3", *([] if routes else ["a"])}


def test_each_expert_is_solved_on_its_own_tokens_and_an_idle_one_is_reported():
    model = randomize(Mixture(SPELLINGS["einsum"]))
    x = torch.randn(3000, 6) @ torch.randn(6, 32) + 0.02 * torch.randn(3000, 32)
    settings = {"rotate": (), "kernels": "reference", "calibration": [x[:2000]]}
    solved, nearest = (qcompile.compile(model, Scheme(3, 16), method=method, **settings) for method in ("gptq", "rtn"))
    exact = model(x[2000:]).detach()
    assert relative_error(solved(x[2000:]), exact) < 0.5 * relative_error(nearest(x[2000:]), exact)
    assert skipped(solved)["plain gptq for b"].startswith("the expert 4 saw no calibration token")
    (node,) = solved._bound.program.find(qc.experts.default)
    assert relative_error(constant_of(weight_of(node)).float()[-24:], model.b[4].detach()) < 0.25


@pytest.mark.parametrize(
    ("scheme", "settings"),
    [
        (Scheme(4, 16), {}),
        (Scheme(4, 16, activation_bits=8), {"method": "awq", "rotate": "online"}),
        (
            Scheme(4, 16),
            {"method": "gptq", "rotate": ("R1", "R4"), "act_order": "group", "learn": ("rotations", "scales")},
        ),
    ],
)
def test_calibrated_recipes_beat_rounding(scheme, settings):
    model, ids = language_model("mixtral", num_hidden_layers=1), tokens(8, 32, seed=1)
    compiled = qcompile.compile(model, scheme, calibration=tokens(16, 32), kernels="reference", **settings)
    nearest = qcompile.compile(model, scheme, method="rtn", rotate=(), kernels="reference")
    exact = model(ids).logits.detach()
    assert relative_error(compiled(ids).logits, exact) < relative_error(nearest(ids).logits, exact)


def test_the_callers_choice_of_spelling_is_left_alone():
    model = language_model("mixtral", num_hidden_layers=1, intermediate_size=32)
    model.set_experts_implementation("eager")
    capture_language_model(model)
    assert model.config._experts_implementation == "eager"


def test_the_backend_quantizes_experts():
    from qcompile.backend import report

    model, ids = language_model("mixtral", num_hidden_layers=1), tokens()
    options = {"scheme": "W8A16", "kernels": "reference"}
    with torch.no_grad():
        logits = torch.compile(model, backend="qcompile", options=options)(ids, use_cache=False).logits
        assert relative_error(logits, model(ids).logits) < 0.05
    assert "model.layers.0.mlp.experts.gate_up_proj" in [layer.name for layer in report(model).layers]


@pytest.mark.filterwarnings("error::qcompile.QCompileWarning")
def test_another_router_keeps_the_cache():
    model, ids = language_model("phimoe", num_hidden_layers=1), tokens(2, 12)
    mask = (torch.arange(12) >= torch.tensor([[0], [3]])).long()
    settings = GREEDY | {"attention_mask": mask, "return_dict_in_generate": True, "output_logits": True}
    actual, expected = (x.generate(ids, **settings).logits for x in (qcompile.compile(model, "float"), model))
    assert relative_error(torch.stack(actual), torch.stack(expected)) < 1e-5
