"""Schemes that round activations and the KV cache, from `compile` to the artifact, the exports and the backend."""

import copy
import json

import pytest
import torch
import transformers
from checkpoints import DOWN, QUERY, edited, saved, small_model
from models import language_model, relative_error, tokens
from roundings import cached, rounded
from safetensors.torch import load_file
from tokenizer import tiny_tokenizer

import qcompile
from qcompile import QCompileError, Scheme
from qcompile.backend import report
from qcompile.cli import main
from qcompile.ir.nodes import layer_name, weight_of
from qcompile.ir.ops import qc
from qcompile.ir.program import constant_of
from qcompile.ir.rounding import Rounding

CT, IDS, CALIBRATION = "compressed-tensors", tokens(), tokens(8, 32, seed=1)


def by_hooks(model, compiled, scheme):
    """The original with the compiled model's weights, and hooks that round each linear's input."""
    model = copy.deepcopy(model).requires_grad_(False)
    for node in compiled._bound.program.find(qc.linear.default):
        layer = model.get_submodule(layer_name(node))
        layer.weight.data = constant_of(weight_of(node)).float()
        rounding = Rounding.of(scheme.activation_bits, scheme.activation_group_size, layer.in_features)
        rounding = rounding._replace(reach=448) if scheme.encoding == "fp8" else rounding
        layer.register_forward_pre_hook(lambda _, args, rounding=rounding: rounded(rounding, args[0]).float())
    return model


@pytest.mark.parametrize(
    ("encoding", "bits", "group"), [("int", 8, None), ("int", 4, None), ("int", 4, 32), ("fp8", 8, 32)]
)
def test_each_linear_rounds_its_input_inside_its_kernel(encoding, bits, group):
    model, inputs = small_model(), {"activation_bits": bits, "activation_group_size": group}
    scheme = Scheme(group_size=32, encoding=encoding, head_bits=16, **inputs)
    compiled = qcompile.compile(model, scheme, method="rtn", rotate=())
    assert relative_error(compiled(IDS).logits, by_hooks(model, compiled, scheme)(IDS).logits) < 1e-3
    assert len(list(compiled.graph_module.children())) == 6  # the table, q/k/v, o, gate/up, down and the head
    assert {layer.scheme for layer in compiled.report.layers} == {str(scheme)}
    assert ("A-FP8" if encoding == "fp8" else f"A{bits}") in str(scheme)


@pytest.mark.parametrize("bits", [4, 8])
def test_forward_and_decoding_both_see_the_rounded_cache(bits):
    class Rounded(transformers.DynamicCache):
        def update(self, k, v, *args, **kwargs):
            return super().update(cached(k, bits).float(), cached(v, bits).float(), *args, **kwargs)

    model = small_model().requires_grad_(False)
    compiled = qcompile.compile(model, Scheme(kv_bits=bits, head_bits=16), ignore="*_proj", method="rtn", rotate=())
    options = {"max_new_tokens": 4, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    result = compiled.generate(IDS, **options)
    expected = model(result.sequences, past_key_values=Rounded()).logits
    room = 0.1 * relative_error(model(result.sequences).logits, expected)
    assert relative_error(compiled(result.sequences).logits, expected) < room
    assert relative_error(torch.stack(result.logits, 1), expected[:, 10:-1]) < room
    assert compiled.report.kv_bits == bits


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "phi3"])  # the last has a head width of 12
def test_r3_keeps_the_function(family):
    model = language_model(family)
    compiled = qcompile.compile(model, "float", rotate="R3", kernels="reference")
    assert compiled.report.rotations["R3"] == 2
    assert relative_error(compiled(IDS).logits, model(IDS).logits.detach()) < 1e-5


def test_rotations_take_in_planted_outliers():
    model = small_model("qwen3", head_dim=32).requires_grad_(False)
    attention = model.model.layers[0].self_attn
    attention.k_norm.weight[[15, 31]] *= 10
    attention.q_norm.weight[[15, 31]] /= 10
    model.get_submodule(DOWN).weight[:, 5] /= 50
    model.model.layers[0].mlp.up_proj.weight[5] *= 50

    def error(scheme, rotate):
        compiled = qcompile.compile(model, scheme, method="rtn", rotate=rotate, kernels="reference")
        return relative_error(compiled(IDS).logits, model(IDS).logits)

    assert error(Scheme(8, kv_bits=4), "R3") < 0.9 * error(Scheme(8, kv_bits=4), ())
    assert error(Scheme(8, activation_bits=4), "R4") < 0.9 * error(Scheme(8, activation_bits=4), ())


@pytest.mark.parametrize(
    ("scheme", "settings"),
    [
        ("W8A8", {}),
        ("FP8_DYNAMIC", {}),
        ("W4A4KV4", {"calibration": CALIBRATION}),
        (
            Scheme(4, 32, activation_bits=4, activation_group_size=32),
            {"calibration": CALIBRATION, "act_order": "group"},
        ),
    ],
)
def test_an_artifact_gives_the_same_bits_on_the_native_step(scheme, settings, tmp_path, recwarn):
    compiled = qcompile.compile(small_model(), scheme, **settings)
    assert not compiled.report.permutations["standalone"]
    assert not any("float products" in layer.kernel for layer in compiled.report.layers)
    compiled.save(tmp_path)
    loaded = qcompile.load(tmp_path)
    assert torch.equal(loaded(IDS).logits, compiled(IDS).logits) and loaded.report == compiled.report
    assert torch.equal(loaded.generate(IDS, max_new_tokens=3), compiled.generate(IDS, max_new_tokens=3))
    assert not [warning for warning in recwarn if warning.category is qcompile.QCompileWarning]
    assert relative_error(qcompile.load(tmp_path, kernels="reference")(IDS).logits, compiled(IDS).logits) < 0.05


def test_what_is_slow_or_has_no_effect_warns():
    scheme = Scheme(4, 64, activation_bits=4, activation_group_size=32)
    with pytest.warns(qcompile.QCompileWarning, match="as floats"):
        qcompile.compile(torch.nn.Linear(128, 16), scheme, (torch.ones(2, 128),), rotate=())
    with pytest.warns(qcompile.QCompileWarning, match="kv_bits=4 has no effect"):
        qcompile.compile(language_model("mamba2", num_hidden_layers=1), Scheme(kv_bits=4), kernels="reference")


def test_a_hadamard_block_wider_than_its_layer_is_exported_as_it_runs(tmp_path):
    compiled = qcompile.compile(small_model(), "W8A8", rotate="R4", kernels="reference")
    with pytest.warns(qcompile.QCompileWarning, match="hadamard"):
        compiled.export(tmp_path, CT, allow="hadamard")
    assert relative_error(qcompile.load(tmp_path, kernels="reference")(IDS).logits, compiled(IDS).logits) < 0.02


def test_a_plain_module_gives_zeros_for_zeros_and_has_no_cache():
    compiled = qcompile.compile(torch.nn.Linear(64, 8, bias=False), "W4A4KV4", (torch.ones(2, 64),))
    assert torch.equal(compiled(torch.zeros(3, 64)), torch.zeros(3, 8))
    assert compiled.report.kv_bits == 16 and "kv_bits=4" in [skip.what for skip in compiled.report.skipped]


@pytest.mark.parametrize(
    ("scheme", "overrides"),
    [("W8A8", None), ("W4A8", None), (Scheme(4, 32, symmetric=True, activation_bits=8), {DOWN: Scheme(4, 32)})],
)
def test_compressed_tensors_runs_the_export(scheme, overrides, tmp_path):
    pytest.importorskip("compressed_tensors")
    compiled = qcompile.compile(small_model(), scheme, calibration=CALIBRATION, overrides=overrides, target=CT)
    compiled.export(tmp_path, CT)
    name, dtype = ("weight", torch.int8) if scheme == "W8A8" else ("weight_packed", torch.int32)
    assert load_file(tmp_path / "model.safetensors")[f"{QUERY}.{name}"].dtype == dtype
    theirs, loading = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    assert theirs.get_submodule(QUERY).quantization_scheme.input_activations.dynamic
    # Its step is the largest size over 127.5, where ours and vLLM's is that over 127.
    assert relative_error(theirs(IDS).logits.detach(), compiled(IDS).logits) < 0.03
    assert relative_error(qcompile.load(tmp_path)(IDS).logits, compiled(IDS).logits) < 1e-3


def test_llmcompressors_w8a8_is_read(tmp_path):
    llmcompressor = pytest.importorskip("llmcompressor")
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = transformers.AutoModelForCausalLM.from_pretrained(saved(small_model(), tmp_path / "float"))
    recipe = QuantizationModifier(targets="Linear", scheme="W8A8", ignore=["lm_head"])
    llmcompressor.oneshot(model=model, recipe=recipe, processor=tiny_tokenizer(), pipeline="datafree")
    expected = model(IDS).logits.detach()
    loaded = qcompile.load(folder := saved(model, tmp_path / "packed", save_compressed=True))
    assert relative_error(loaded(IDS).logits, expected) < 0.03
    assert all(layer.scheme.endswith("A8 per-token") for layer in loaded.report.layers)

    def static(config):
        config["config_groups"]["group_0"]["input_activations"]["dynamic"] = False

    report = qcompile.load(edited(folder, tmp_path / "static", config=static)).report
    assert not any("A8" in layer.scheme for layer in report.layers)
    assert any(skip.what.startswith("rounding the inputs") for skip in report.skipped)


@pytest.mark.parametrize(
    ("scheme", "settings", "message"),
    [
        ("W4A8", {"target": "gptq"}, "activation_bits=16"),
        ("W4A8", {"target": "dense"}, "cannot round activations"),
        (Scheme(activation_bits=4), {"target": CT}, "activation_bits=8"),
        (Scheme(activation_bits=8), {"target": CT}, "only for symmetric"),
        (Scheme(8, 32, symmetric=True, activation_bits=8), {"target": CT}, "one group a row"),
        ("W4A8", {"target": CT, "calibration": CALIBRATION, "act_order": "group"}, "g_idx with rounded"),
        (Scheme(kv_bits=8), {"target": CT}, "kv_bits=16"),
        (Scheme(activation_group_size=32), {}, "Set activation_bits"),
        ("W4A8", {"overrides": {DOWN: "W4A4KV4"}}, "whole model's"),
    ],
)
def test_refusals(scheme, settings, message):
    with pytest.raises(QCompileError, match=message):
        qcompile.compile(small_model(), scheme, **settings)


def test_the_backend_rounds_as_compile_does():
    torch.compiler.reset()
    model, x = (
        torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 8)),
        torch.randn(40, 64),
    )
    options = {"scheme": Scheme(4, 32, activation_bits=4, activation_group_size=32), "calibration": [x]}
    options |= {"method": "gptq", "rotate": ("online", "R4"), "act_order": "group"}
    with torch.no_grad():
        actual = torch.compile(model, backend="qcompile", options=dict(options))(x)
        assert relative_error(actual, qcompile.compile(model, **options)(x)) < 1e-3
        assert all("A4 g32" in layer.scheme for layer in report(model).layers)
        with pytest.raises(QCompileError, match="own KV cache"):
            torch.compile(model, backend="qcompile", options={"scheme": "W4A4KV4"})(x)


def test_the_command_has_the_flags(tmp_path, capsys):
    flags = "--activation-bits 8 --activation-group-size 32 --kv-bits 4 --learn rotations,scales --dry-run --json"
    with pytest.raises(SystemExit, match="0"):
        main(["quantize", str(saved(small_model(), tmp_path)), "-o", str(tmp_path / "out"), *flags.split()])
    plan = json.loads(capsys.readouterr().out)
    assert plan["kv_bits"] == 4 and plan["rotations"]["R3"] == 1 and plan["layers"][1]["scheme"].endswith("A8 g32")
