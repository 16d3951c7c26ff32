import gc
import tomllib
import weakref
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
from graphs import Function
from models import Nameless, language_model, randomize, relative_error, tokens
from torch import nn

import qcompile
from qcompile import QCompileError, Scheme
from qcompile.backend import backend, report


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend=backend, options=options, dynamic=dynamic)


def mlp(seed=0):
    return randomize(nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8)), seed)


def test_the_entry_point_is_this_backend():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert resolve_name(project["entry-points"]["torch_dynamo_backends"]["qcompile"]) is backend


def test_many_shapes_quantize_each_weight_once_and_agree_with_compile(solved, monkeypatch):
    model, builds, bind = mlp(), [], qcompile.backend.runner.bind
    monkeypatch.setattr(qcompile.backend.runner, "bind", lambda *args: builds.append(bind(*args)) or builds[-1])
    fast = compiled(model, method="rtn", rotate=())
    inputs = [torch.randn(1 + length % 3, length, 32) for length in range(1, 21)]
    outputs = list(map(fast, inputs))
    assert sorted(solved) == ["0.weight", "2.weight"] and 1 < len(builds) <= 5
    assert len({bound.calls["0"].weight0.data_ptr() for bound in builds}) == 1
    made = report(fast)
    q = qcompile.compile(model, example_inputs=(inputs[4],), method="rtn", rotate=())
    assert all(torch.equal(y, q(x)) for x, y in zip(inputs, outputs, strict=True))
    assert made.layers == q.report.layers and made.bytes == q.report.bytes


def test_two_instances_have_their_own_weights_and_changes_are_noticed():
    models, x = [mlp(1), mlp(2)], torch.randn(4, 32)
    fast = [compiled(model, scheme="W8A16") for model in models]
    changes = [
        lambda w: None,
        lambda w: w[3, 5].add_(50),
        lambda w: w.data.neg_(),
        lambda w: setattr(w, "data", w.flip(0)),
    ]
    for change in changes:
        change(models[1][0].weight)
        assert all(0 < relative_error(f(x), model(x)) < 0.1 for f, model in zip(fast, models, strict=True))


def test_a_dropped_model_is_freed():
    fast = compiled(model := mlp())
    fast(torch.randn(4, 32))
    watched = weakref.ref(model[0].weight.untyped_storage())
    del fast, model
    gc.collect()  # the model, which lets go of what was kept for it
    gc.collect()
    assert watched() is None


def test_gradients_are_refused_when_they_are_asked_for():
    with torch.enable_grad():
        y = compiled(mlp())(torch.randn(4, 32))
        with pytest.raises(QCompileError, match="no gradients"):
            y.sum().backward()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"bits": 4}, "no argument 'bits'"), ({"inplace": True}, "no meaning"), ({"ignore": "7"}, "matches no layer")],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(QCompileError, match=message):
        compiled(mlp(), **options)(torch.randn(4, 32))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_transformers_generate_runs_on_a_rotated_model(cache):
    model, ids = language_model("llama", num_hidden_layers=1), tokens(2, 6)
    settings = {"max_new_tokens": 6, "min_new_tokens": 6, "cache_implementation": cache, "disable_compile": True}
    expected = model.generate(ids, **settings)
    model.forward = compiled(model.forward, scheme="float", rotate=("R1", "R2", "R4"))
    assert torch.equal(model.generate(ids, **settings), expected)
    assert report(model).rotations == {"R1": 1, "R2": 1, "R3": 0, "R4": 1, "online": 0}


def test_calibration_is_done_once_and_is_as_good_as_compiles(solved):
    model, ids = language_model("qwen2", num_hidden_layers=1, dtype=torch.bfloat16), tokens(4, 30, seed=3)
    options = {"scheme": Scheme(3, 16), "method": "gptq", "rotate": ("R1", "R2", "R4"), "act_order": "group"}
    fast = compiled(model, True, calibration=iter([tokens(8, 64)]), **options)
    actual = fast(ids).logits
    fast(ids[:1, :1], use_cache=False)
    assert len(solved) == len(set(solved)) == 9
    assert report(model).output_error.on == "32 tokens held out from the calibration data"
    assert report(model).calibration_tokens == 512 and {x.method for x in report(model).layers[1:]} == {"gptq"}
    direct, expected = qcompile.compile(model, calibration=[tokens(8, 64)], **options)(ids).logits, model(ids).logits
    assert actual.dtype == torch.bfloat16
    assert relative_error(actual, expected) < 1.2 * relative_error(direct, expected)


def test_r1_is_skipped_and_reported_across_a_graph_break():
    class Broken(Nameless):
        def forward(self, ids):
            x = self.a(ids)
            x = x + self.e[0](self.u(x, self.c[0]))
            torch._dynamo.graph_break()
            return self.f[0](self.u(x + self.e[1](self.u(x, self.c[1])), self.c[2]))

    model = randomize(Broken())
    assert relative_error(compiled(model, scheme="float", rotate=("R1", "online"))(tokens()), model(tokens())) < 1e-5
    made = report(model)
    assert (made.rotations["R1"], made.rotations["online"]) == (0, 3)
    assert [skip.what[:2] for skip in made.skipped if "graph break" in skip.why] == ["R1", "R1"]


def test_both_branches_of_untraceable_code_are_calibrated():
    def branching(m, x):
        y = m.a(x)
        return m.b(y) if y.sum() > 0 else m.c(y) @ m.w

    model = Function(branching, a=nn.Linear(32, 32, bias=False), b=nn.Linear(32, 8), c=nn.Linear(32, 8), w=(8, 8))
    x = torch.randn(200, 32)
    fast = compiled(model, scheme="W6A16", calibration=[(x,), (-x,)], method="gptq", rotate=())
    assert all(0 < relative_error(fast(y), model(y)) < 0.1 for y in (x, -x))
    assert {layer.name: layer.method for layer in report(model).layers} == dict.fromkeys("abcw", "gptq")
    assert [x.what for x in report(model).skipped if "calibrating" in x.what] == ["calibrating the model as a whole"]


def test_untraceable_code_is_calibrated_beside_torchscript_a_nan_and_a_branch_that_only_later_samples_take():
    def branching(m, x):
        y = m.a(x)
        return m.b(y) if x.sum() > 0 else m.c(y, y, y)[0]

    def normalized(m, x):
        y = branching(m, x)
        return m.norm(y)

    layers = {"a": nn.Linear(32, 32), "b": nn.Linear(32, 32), "c": nn.MultiheadAttention(32, 2)}
    model, x = Function(normalized, norm=torch.jit.script(nn.LayerNorm(32)), **layers), torch.randn(100, 32) + 1
    model.register_buffer("best", torch.tensor(torch.nan))
    fast = compiled(model, scheme="W6A16", calibration=[(x,), (-x,)])
    errors = [relative_error(fast(y), model(y)) for y in (x, -x)]
    assert min(errors) > 0 and max(errors) < 0.1, errors
    found = report(model)
    assert len(found.layers) == 4 and {layer.method for layer in found.layers} == {"gptq"}
    assert not [skip for skip in found.skipped if found.rotations.get(skip.what) or "float" in skip.why]
    assert [choice.step for choice in found.choices] == ["the starting recipe"]


def test_writes_to_inputs_and_numbers_in_and_out_are_kept():
    def function(m, x, total, count, factor):
        total += (y := m.a(x)).sum(0)
        return y[:count] * factor, x.clone(), x.shape[0] + count

    model = Function(function, a=nn.Linear(8, 4))
    fast, totals = compiled(model, True, scheme="float"), torch.zeros(2, 4)
    for rows, count, factor in ((5, 3, 0.5), (7, 2, 0.25), (6, 4, 0.5)):
        x = torch.randn(rows, 8)
        actual, expected = (f(x, total, count, factor) for f, total in zip((fast, model), totals, strict=True))
        torch.testing.assert_close(actual, expected)
        assert actual[1].data_ptr() != x.data_ptr()
    torch.testing.assert_close(totals[0], totals[1])


def test_a_compiled_model_can_itself_be_compiled_and_exported():
    x = torch.randn(5, 32)
    q = qcompile.compile(mlp(), example_inputs=(x,), rotate=("R4",))
    assert torch.equal(torch.compile(q, fullgraph=True, backend="aot_eager")(x), q(x))
    assert torch.equal(torch.export.export(q, (x,)).module()(x), q(x))
    language, ids = qcompile.compile(language_model("llama", num_hidden_layers=1)), tokens()
    expected = language(ids).logits
    torch.testing.assert_close(torch.compile(language, fullgraph=True, backend="aot_eager")(ids).logits, expected)
    torch.testing.assert_close(torch.export.export(language, (ids,)).module()(ids).logits, expected)


def test_each_instance_has_its_own_calibration_and_edited_options_count():
    x, options = torch.randn(4, 32), {"method": "gptq", "rotate": ()}
    for bits in (3, 6):
        fast = compiled(mlp(), scheme=Scheme(bits), calibration=[(torch.randn(80, 32),)], **options)
        fast(x)
        assert report(fast).layers[0].scheme.startswith(f"W{bits}")
    for bits, model in ((2, mlp()), (8, Function(lambda m, x: m.a(x), a=nn.Linear(32, 4)))):
        options.update(scheme=Scheme(bits), method="rtn")
        torch.compile(model, backend=backend, options=options)(x)
        assert report(model).layers[0].scheme.startswith(f"W{bits}")


def test_ignoring_a_tied_head_leaves_its_table_in_float():
    parts = {"table": nn.Embedding(101, 16), "a": nn.Linear(16, 16), "head": nn.Linear(16, 101)}
    model = Function(lambda m, ids: m.head(m.a(m.table(ids))), **parts)
    model.head.weight = model.table.weight
    compiled(model, ignore="head")(tokens())
    assert [layer.name for layer in report(model).layers] == ["a"]


def test_a_view_stays_one_across_a_graph_break():
    def function(m, x):
        part = (whole := m.a(x))[:, :4]
        torch._dynamo.graph_break()
        part.mul_(0)
        return m.b(whole)

    model, x = Function(function, a=nn.Linear(8, 8), b=nn.Linear(8, 8)), torch.randn(3, 8)
    torch.testing.assert_close(compiled(model, scheme="float")(x), model(x))
