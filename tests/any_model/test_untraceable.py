"""Code that torch.export cannot trace."""

import copy
import inspect
import threading

import pytest
import torch
import torch.nn.functional as F
from models import randomize, relative_error
from torch import nn
from transformers.pytorch_utils import Conv1D

import qcompile
from qcompile import QCompileError, QCompileWarning, Scheme

pytestmark = pytest.mark.filterwarnings("ignore:The model runs its own code")
FINE = Scheme(8, 16)


def block():
    return nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.body, self.high, self.low = nn.Linear(32, 32), block(), nn.Linear(32, 16), Conv1D(16, 32)

    def forward(self, x):
        y = self.body(self.first(x))
        if x.mean() > 0:
            return self.high(y.to(self.high.weight.dtype))
        return -self.low(y)


def compiled(model, x, scheme=FINE, **settings):
    return qcompile.compile(model, scheme, (x,), **{"kernels": "reference"} | settings)


def skipped(model):
    return {skip.what: skip.why for skip in model.report.skipped}


def agrees(model, original, *inputs, within=0.02):
    with torch.no_grad():
        return relative_error(model(*inputs), original(*inputs)) < within


def test_both_branches_are_right_and_the_line_is_reported(tmp_path):
    model, x = randomize(Branching()), torch.randn(4, 9, 32) + 1
    before = copy.deepcopy(model.state_dict())
    with pytest.warns(QCompileWarning, match="runs its own code"):
        result = compiled(model, x, kernels="auto", rotate=("R1", "R4"))
    for inputs in (x, -x, x[0], x[:1, :1]):
        assert agrees(result, model, inputs)
    lines, first = inspect.getsourcelines(Branching.forward)
    line = first + next(index for index, text in enumerate(lines) if "if x.mean()" in text)
    assert f"test_untraceable.py:{line}, `if x.mean() > 0:`" in skipped(result)["one graph for the whole model"]
    assert any(what.startswith("R1") for what in skipped(result)) and result.report.rotations["R4"] == 1
    assert {x.name for x in result.report.layers} == {"first", "body.1", "body.3", "high", "low"}
    assert all(x.kernel.startswith("cpp") for x in result.report.layers) and result.report.quantized_fraction > 0.95
    assert list(result._own.parts) == ["body"]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    result.save(tmp_path)
    with pytest.raises(QCompileError, match=r"Branching is not one graph.*model="):
        qcompile.load(tmp_path)
    with pytest.raises(QCompileError, match="differs from the Branching"):
        qcompile.load(tmp_path, model=block())
    with torch.device("meta"):
        empty = Branching()
    with torch.inference_mode():
        for twin in (qcompile.load(tmp_path, model=empty), copy.deepcopy(result)):
            assert all(torch.equal(twin(inputs), result(inputs)) for inputs in (x.clone(), -x))
    with pytest.raises(QCompileError, match="needs one graph"):
        result.export(tmp_path / "package", "aoti")
    with pytest.raises(QCompileError, match="fails on these inputs"):
        result(torch.ones(3, 5))


def test_calibration_follows_the_branches():
    model, basis, threads = randomize(Branching()), torch.randn(5, 32), threading.active_count()
    data = [(torch.randn(200, 5) @ basis).add(0.5 * sign) for sign in (1, -1) * 4]
    solved = compiled(model, data[0], Scheme(3, 16), calibration=data[:6])
    nearest = compiled(model, data[0], Scheme(3, 16), method="rtn")
    for x in data[6:]:
        assert relative_error(solved(x), model(x).detach()) < 0.6 * relative_error(nearest(x), model(x).detach())
    assert {layer.method for layer in solved.report.layers} == {"gptq"} and threading.active_count() == threads
    one_sided = compiled(model, data[0], calibration=data[::2], method="gptq")
    assert "no sample reached it" in skipped(one_sided)["calibrating low"]
    with pytest.raises(QCompileError, match="The model itself fails"):
        compiled(model, data[0], calibration=[data[0], torch.ones(4, 7)])
    assert threading.active_count() == threads


class Attending(nn.Module):
    def __init__(self, is_traceable):
        super().__init__()
        self.is_traceable, self.own = is_traceable, nn.MultiheadAttention(32, 4, batch_first=True)
        self.layer = nn.TransformerDecoderLayer(32, 4, 64, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)

    def forward(self, x):
        memory = self.encoder(x[:, :3])
        x = self.own(x, x, x)[0] if self.is_traceable or x.mean() > 0 else self.own(x, memory, memory)[0]
        hidden = None if self.is_traceable or x.sum() > 0 else torch.arange(3).expand(x.shape[1], 3) > 1
        return self.layer(x, memory, memory_mask=hidden)


@pytest.mark.parametrize("is_traceable", [True, False])
@pytest.mark.filterwarnings("error:Running without")
def test_multihead_attention(is_traceable):
    model, x = randomize(Attending(is_traceable)), torch.randn(2, 7, 32) + 1
    result = compiled(model, x)
    assert result.report.quantized_fraction > 0.95
    assert all(agrees(result, model, inputs) for inputs in (x, -x, x[:1, :5]))


def test_a_width_that_only_a_count_of_elements_fixes(tmp_path):
    model = randomize(nn.TransformerDecoderLayer(32, 4, 64, batch_first=True))
    inputs = torch.randn(2, 7, 32), torch.randn(2, 3, 32)
    qcompile.compile(model, FINE, inputs, kernels="reference").save(tmp_path)
    loaded = qcompile.load(tmp_path, kernels="reference")
    assert loaded.report.quantized_fraction > 0.95 and agrees(loaded, model, *inputs)


class Meddling(nn.Module):
    """It does to its children what no graph of theirs would show."""

    class Noting(nn.Sequential):
        def forward(self, x):
            self.size = x.norm()
            return super().forward(x)

    class Writing(nn.Sequential):
        def forward(self, x):
            return super().forward(x.mul_(2))

    class Switched(nn.Sequential):
        factor = 1.0

        def forward(self, x):
            return super().forward(x) * self.factor

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = self.Noting(*block()), self.Writing(*block()), self.Switched(*block())

    def forward(self, x):
        if x.mean() < 0:
            self.c.factor = -3.0
        y = self.a(x) / self.a.size
        return self.c(self.b(y) + y) + self.c[3].weight.square().sum(1)


def test_side_effects_are_kept_and_a_weight_can_be_read():
    model, x = randomize(Meddling()), torch.randn(5, 32) + 1
    result = compiled(model, x, rotate="online", method="auto")
    with pytest.warns(QCompileWarning, match=r"kernel for c\.3\.weight"):
        assert all(agrees(result, model, inputs, within=0.03) for inputs in (x, 3 * x, -x))
    assert "attributes has changed" in skipped(result)["the graph of c, for some calls"]


class Quirky(nn.Module):
    """Each of its habits is one that a copy of the code could lose."""

    class Scaled(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * self.gain * self.settings["factor"]

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = self.Scaled(*block()), *(nn.Linear(32, 32) for _ in range(3))
        self.a.register_buffer("gain", torch.ones(32))
        self.register_buffer("calls", torch.zeros(()))
        self.a.settings, self.offset = {"factor": 1.0}, torch.randn(32)
        self.through_b = lambda x: self.b(x)

    def forward(self, x, notes=None):
        self.d.weight.detach().clamp_(-0.1, 0.1)
        if x.mean() < -2:
            self.a.settings["factor"] = 3.0
        elif x.mean() < 0:
            self.a.gain.fill_(-2)
        self.calls += 1
        self.rows = len(x)
        y = self.d(self.through_b(self.a(x) + self.offset)).view(self.rows, 32)
        y = torch.cond(y.sum() > 0, self.c, lambda y: -self.c(y), (y,)) * y.sum().sign()
        if notes is not None:
            y = y + notes.get("last", 0)
            notes["last"] = y
        return torch.distributions.Normal(y * self.calls, 1.0)


def graphs_across_a_break():
    """Fewer than two, if Dynamo has been left in another state."""

    def broken(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2

    graphs = []
    torch.compiler.reset()
    torch.compile(broken, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(2))
    return len(graphs)


@pytest.mark.parametrize("shift", [-1, -4])
def test_a_copy_of_the_code_has_the_originals_habits(shift, tmp_path):
    def make():
        torch.manual_seed(0)
        return randomize(Quirky())

    x = torch.randn(6, 32, generator=torch.Generator().manual_seed(1))
    result = compiled(make(), x + 1, calibration=[x + 1, x[:4] + 1], method="gptq", rotate=())
    assert "writes to it" in skipped(result)["d.weight"] and list(result._own.parts) == ["a"]
    assert {layer.method for layer in result.report.layers} == {"gptq"} and graphs_across_a_break() == 2
    result.save(tmp_path)
    with torch.device("meta"):
        empty = Quirky()
    for twin in (result, copy.deepcopy(result), qcompile.load(tmp_path, model=empty, kernels="reference")):
        original, ours, theirs = make(), {}, {}
        for inputs in (x + 1, x + shift):
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                expected = original(inputs, theirs).mean
            with torch.inference_mode():
                ours |= {"last": ours["last"].clone()} if ours else {}
                assert relative_error(twin(inputs, ours).mean, expected) < 0.03
        assert relative_error(ours["last"], theirs["last"]) < 0.03


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 32), nn.Linear(32, 50, bias=False)
        self.choose, self.stack = nn.Linear(32, 4), nn.Parameter(torch.zeros(4, 32, 32))

    def forward(self, ids):
        x = self.table(ids).flatten(0, 1)
        chosen, y = self.choose(x).softmax(-1).argmax(-1), torch.zeros_like(x)
        for expert in chosen.unique():
            y[chosen == expert] = F.linear(x[chosen == expert], self.stack[expert])
        return self.head(y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.filterwarnings("error:Running without")
def test_a_loop_over_experts_with_a_router_and_a_head(dtype):
    model, ids = randomize(Looping()).to(dtype), torch.randint(50, (4, 60))
    result = compiled(model, ids, Scheme(6, 16, head_bits=8), calibration=[ids], ignore="table")
    assert {x.name: x.scheme[:2] for x in result.report.layers} == {"stack": str(Scheme(6))[:2], "head": str(FINE)[:2]}
    assert "router" in skipped(result)["choose"]
    assert agrees(result, model, ids, within=0.05) and result(ids).dtype == dtype


@pytest.mark.parametrize(
    "settings",
    [{"learn": "scales", "calibration": [torch.ones(9, 32)] * 2}, {"extra_passes": [print]}],
)
def test_what_needs_one_graph_is_refused(settings):
    message = rf"{next(iter(settings))} needs the whole model as one graph.*test_untraceable\.py"
    with pytest.raises(QCompileError, match=message):
        compiled(Branching(), torch.ones(2, 32), **settings)


def test_an_edit_within_the_own_code_is_not_lost_in_a_copy_or_a_move():
    model, x = randomize(Branching()), torch.randn(4, 32) + 1
    result = compiled(model, x)
    result.note = "mine"
    assert result.high.out_features == 16 and agrees(result, model, x)  # reading and running are no edits
    twin = copy.deepcopy(result)
    assert twin.note == "mine"

    result.high.bias = model.high.bias = None
    with pytest.raises(QCompileError, match=r"another device would lose that\. Move the model first"):
        result.to("meta")
    assert agrees(edited := copy.deepcopy(result), model, x) and edited.high is not result.high
    assert result.device.type == "cpu" and agrees(result, model, x)
    assert twin.high.bias is not None and result.half()(x.half()).dtype == torch.float16


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.kept, self.changed = (nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32)) for _ in range(2))
        self.calls = 0

    def count(self):
        self.calls += 1

    def forward(self, x):
        return self.changed(self.kept(x if x.sum() > 0 else -x))


def test_a_copy_keeps_what_a_method_changed_and_the_graphs_of_unchanged_parts():
    model, x = randomize(Counting()), torch.randn(4, 32) + 1
    result = compiled(model, x)
    result.count()
    result.changed[2].bias = model.changed[2].bias = None
    twin = copy.deepcopy(result)
    twin.count()
    assert (result.calls, twin.calls) == (1, 2) and agrees(twin, model, x)
    assert [type(part.forward).__name__ for part in (twin.kept, twin.changed)] == ["PartForward", "method"]
