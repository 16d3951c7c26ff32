"""`compile` as users call it, through the generated kernels."""

import copy
import gc
import itertools
import pickle
import random
import weakref

import numpy as np
import pytest
import torch
from graphs import Function
from models import Nameless, language_model, randomize, relative_error, tokens
from torch import nn

import qcompile
import qcompile.api
from qcompile import QCompileError, QCompileWarning, Scheme

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.traces]


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def llama():
    model = language_model("llama")
    return model, qcompile.compile(model, "float", rotate=("R1", "R2", "R4"))


def mlp(*widths, dtype=torch.float32):
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.GELU())]
    return randomize(nn.Sequential(*layers[:-1])).to(dtype)


def compiled(model, *args, **kwargs):
    first = next(model.parameters())
    return qcompile.compile(model, *args, example_inputs=(torch.randn(1, first.shape[1]).to(first),), **kwargs)


@pytest.mark.parametrize("shape", [(1, 1), (1, 30), (5, 7)])
def test_the_float_preset_matches_the_original_at_any_size(llama, shape):
    model, q = llama
    assert q.report.rotations == {"R1": 1, "R2": 2, "R3": 0, "R4": 2, "online": 0}
    assert relative_error(q(tokens(*shape)).logits, model(tokens(*shape)).logits) < 1e-5


def test_forward_takes_transformers_arguments(llama):
    model, q = llama
    ids = tokens()
    torch.testing.assert_close(q(ids, labels=ids).loss, model(ids, labels=ids).loss)
    assert q(ids, logits_to_keep=1, use_cache=False, return_dict=False)[0].shape == (2, 1, 101)
    positions = torch.arange(11)[None] * 2
    expected = model(ids, attention_mask=torch.ones_like(ids), position_ids=positions).logits
    assert relative_error(q(input_ids=ids, position_ids=positions).logits, expected) < 1e-5


@pytest.mark.parametrize("name", ["opt", "gpt2"])
def test_default_positions_treat_padding_as_the_original_does(name):
    model, ids = language_model(name, num_hidden_layers=1), tokens()
    mask = (torch.arange(11) >= torch.tensor([[4], [0]])).long()
    actual = qcompile.compile(model, "float")(ids, attention_mask=mask).logits
    assert relative_error(actual[mask == 1], model(ids, attention_mask=mask).logits[mask == 1]) < 1e-5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"past_key_values": ()}, "did not fill the tuple"),
        ({"output_hidden_states": True}, "'output_hidden_states' is not supported"),
        ({"input_ids": tokens()[0]}, r"\[batch, length\]"),
        ({"input_ids": tokens().float()}, "dtype"),
        ({"input_ids": tokens() + 101}, "outside"),
        ({"attention_mask": torch.ones(2, 5)}, "attention_mask"),
    ],
)
def test_a_bad_call_is_refused_by_name(llama, arguments, message):
    with pytest.raises(QCompileError, match=message):
        llama[1](**{"input_ids": tokens()} | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scheme": "W4A61"}, "W4A16"),
        ({"method": "gtpq"}, "'gptq'"),
        ({"method": "gptq"}, "needs calibration data"),
        ({"act_order": "group"}, "needs calibration data"),
        ({"rotate": ("R5",)}, "'R5' is not known"),
        ({"rotate": 3}, "list of strings"),
        ({"kernels": "cuda"}, "'triton'"),
        ({"device": "nowhere"}, "cannot be used"),
        ({"ignore": "re:("}, "regular expression"),
        ({"overrides": ["0"]}, "maps patterns"),
        ({"calibration": []}, "empty"),
        ({"calibration": "self"}, "causal language model"),
        ({"seed": -1}, "seed"),
        ({"calibraton": []}, "'calibration'"),
        ({}, "example_inputs"),
    ],
)
def test_a_bad_argument_is_refused_before_the_model_runs(arguments, message):
    with pytest.raises(QCompileError, match=message):
        qcompile.compile(Function(lambda m, x: pytest.fail("it ran")), **arguments)


def test_an_unknown_model_and_a_wrong_example_are_refused(tmp_path):
    with pytest.raises(QCompileError, match="cannot be loaded"):
        qcompile.compile(tmp_path)
    with pytest.raises(QCompileError, match=r"fails on the example \(input: \[2, 9\]"):
        qcompile.compile(mlp(8, 4), example_inputs=(torch.randn(2, 9),))
    with pytest.raises(QCompileError, match=r"has shape \[2, 9\]"):
        compiled(mlp(8, 4))(torch.randn(2, 9))


def test_a_nan_is_named():
    model = mlp(8, 8, 8)
    model[2].weight[1, 1] = torch.nan
    with pytest.raises(QCompileError, match=r"2\.weight holds NaN"):
        compiled(model)


@pytest.mark.parametrize(
    ("inputs", "outputs", "group", "bits"), [(192, 60, 128, 4.208), (12, 1, 64, 6), (2048, 7, 38, 4.527)]
)
def test_awkward_shapes_run_on_generated_kernels_and_report_their_true_size(inputs, outputs, group, bits):
    model, x = mlp(inputs, outputs), torch.randn(50, inputs)
    q = compiled(model, Scheme(4, group))
    assert q.report.layers[0].kernel.startswith("cpp")
    assert q.report.bits_per_weight == pytest.approx(bits, abs=1e-3)
    assert 0.01 < relative_error(q(x), model(x)) < 0.15


def test_bfloat16_keeps_its_range():
    model = mlp(64, 8, dtype=torch.bfloat16)
    x = (torch.randn(3, 64) * 1e6).bfloat16()
    y = compiled(model, Scheme(8))(x)
    assert y.dtype == torch.bfloat16 and y.abs().max() > 65504
    assert relative_error(y, model(x)) < 0.03


def test_ignore_and_overrides_mean_only_what_they_name():
    q = compiled(mlp(*[16] * 13), ignore="2", overrides={"re:^1.$": "W8A16"})
    schemes = {layer.name: layer.scheme[:2] for layer in q.report.layers}
    assert schemes == {str(i): "W8" if 10 <= i < 20 else "W4" for i in range(0, 24, 2) if i != 2}
    assert [skip.what for skip in q.report.skipped if "ignored" in skip.why] == ["2"]
    with pytest.raises(QCompileError, match="nearest names"):
        compiled(mlp(8, 8), ignore="fc")


def test_nothing_outside_is_changed_and_every_run_gives_the_same_bits():
    model = language_model("qwen2", num_hidden_layers=1, max_position_embeddings=24).train()
    before = copy.deepcopy(model.state_dict())

    def state():
        flags = torch.get_num_threads(), torch.get_float32_matmul_precision(), torch.is_grad_enabled()
        return flags, torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    outside = state()
    first, second = (qcompile.compile(model, calibration="self") for _ in range(2))
    assert state() == outside and model.training
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert first.report.calibration_tokens == 32 * 24
    expected = second(tokens()).logits
    assert all(torch.equal(first(tokens()).logits, expected) for _ in range(100))


def test_the_float_weights_are_not_kept_and_copies_agree(tmp_path):
    model, ids = randomize(Nameless()), tokens()
    q = qcompile.compile(
        model, calibration=[(tokens(4, 30),)], method="gptq", rotate="R4", act_order="group", ignore="e.0"
    )
    expected, watched = q(ids), [weakref.ref(parameter.untyped_storage()) for parameter in model.parameters()]
    del model
    gc.collect()
    assert not any(storage() for storage in watched)

    q.save(tmp_path / "saved")
    for twin in (copy.deepcopy(q), q.to("cpu"), qcompile.load(tmp_path / "saved")):
        assert torch.equal(twin(ids), expected)
    assert qcompile.load(tmp_path / "saved").report.to_dict() == q.report.to_dict()
    assert copy.deepcopy(q).half()(ids).dtype == torch.float16 and q(ids).dtype == torch.float32
    with pytest.raises(QCompileError, match="save method"):
        pickle.dumps(q)


def test_inplace_gives_up_the_original():
    model, x = mlp(32, 8), torch.randn(4, 32)
    expected = model(x)
    assert relative_error(compiled(model, Scheme(8), inplace=True)(x), expected) < 0.03
    assert all(parameter.is_meta for parameter in model.parameters())


def test_exact_activations_agree_with_the_reference():
    model, x = mlp(64, 32, 8), torch.randn(5, 64)
    exact, rounded, reference = (
        compiled(model, **k)(x) for k in ({"exact_activations": True}, {}, {"kernels": "reference"})
    )
    assert relative_error(exact, reference) < 1e-5 < relative_error(rounded, reference) < 0.03


def test_without_a_compiler_the_results_are_right_and_there_is_one_warning(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    monkeypatch.setenv("QCOMPILE_CACHE", str(tmp_path / "cache"))
    model, ids = language_model("llama", num_hidden_layers=1), tokens(1, 5)
    with pytest.warns(QCompileWarning, match="compiler") as caught:
        q = qcompile.compile(model, "float")
        generated = q.generate(ids, max_new_tokens=5)
    assert sum(warning.category is QCompileWarning for warning in caught) == 1
    assert torch.equal(generated, model.generate(ids, max_new_tokens=5))
    assert "generated kernels" in [skip.what for skip in q.report.skipped]


def test_a_model_with_no_step_generates_without_a_cache_and_says_so():
    model, ids = language_model("llama", num_hidden_layers=1), tokens(1, 5)
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, y: y.cummax(1).values)
    model.generation_config.use_cache = False
    q = qcompile.compile(model, "float", extra_passes=[lambda program, recipe: None])  # which keeps only the graph
    with pytest.warns(QCompileWarning, match="KV cache.*cummax.*may look across positions"):
        assert torch.equal(q.generate(ids, max_new_tokens=4), model.generate(ids, max_new_tokens=4))


def test_a_step_does_not_mix_tokens_through_a_flat_axis():
    def mix(module, args, y):
        return (y.flatten(0, 1).T.reshape(-1) * 2).reshape(y.shape)

    model, ids = language_model("llama", num_hidden_layers=1), tokens(1, 5)
    model.model.layers[0].mlp.register_forward_hook(mix)
    model.generation_config.use_cache = False
    q = qcompile.compile(model, "float")
    with pytest.warns(QCompileWarning, match="look across positions"):
        assert torch.equal(q.generate(ids, max_new_tokens=4), model.generate(ids, max_new_tokens=4, use_cache=False))


def test_every_pass_and_kernel_is_dumped(monkeypatch, tmp_path):
    monkeypatch.setenv("QCOMPILE_DUMP", str(tmp_path))
    compiled(mlp(24, 5))
    assert "qcompile.linear" in (tmp_path / "quantize_linears.txt").read_text()
    assert {"canonicalize.txt", "rotate_residual.txt", "fuse.txt"} <= {path.name for path in tmp_path.iterdir()}
    assert list(tmp_path.glob("kernel-*"))


def test_a_plan_gives_the_size_without_the_work():
    model, settings = language_model("gpt2", n_layer=1), {"rotate": ("R1", "R4"), "method": "rtn"}
    planned, made = qcompile.api.plan(model, **settings), qcompile.compile(model, **settings).report
    assert (planned.bytes, planned.rotations) == (made.bytes, made.rotations)


def test_torchs_own_encoder_layer_compiles():
    model, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), torch.randn(3, 7, 16)
    q = qcompile.compile(model, "W8A16", (torch.randn(2, 5, 16),))
    assert len(q.report.layers) == 4 and relative_error(q(x), model.eval()(x)) < 0.02


def test_a_warning_points_at_the_callers_line():
    with pytest.warns(qcompile.QCompileWarning, match="Nothing was quantized") as caught:
        qcompile.compile(torch.nn.Tanh(), example_inputs=(torch.ones(2, 3),), kernels="reference")
    assert {x.filename for x in caught if x.category is qcompile.QCompileWarning} == {__file__}
