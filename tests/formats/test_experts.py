"""Mixtures of experts and hybrids in other tools' formats. `benchmarks/format_families.py` has many more families."""

import json
import warnings

import pytest
import torch
from checkpoints import as_gptq, edited, gptq_tensors, in_transformers, saved, small_model
from models import relative_error, tokens
from safetensors.torch import load_file

import qcompile
import qcompile.api
from qcompile import QCompileError, QCompileWarning, Scheme
from qcompile.formats.external.inverse import preimage

IDS, CT = tokens(), "compressed-tensors"
pytestmark = pytest.mark.filterwarnings("ignore:(transformers cannot load|This model in)")


def skipped(model):
    return " ".join(f"{skip.what}: {skip.why}" for skip in model.report.skipped)


def test_each_expert_has_its_own_g_idx_and_zero_points(tmp_path):
    source = small_model("mixtral", intermediate_size=32).requires_grad_(False)
    tensors, experts = (
        load_file(saved(source, tmp_path / "in") / "model.safetensors"),
        source.model.layers[0].mlp.experts,
    )
    for index in range(4):
        (gate, up), down = experts.gate_up_proj[index].chunk(2), experts.down_proj[index]
        for role, place in {"w1": gate, "w3": up, "w2": down}.items():
            del tensors[(name := f"model.layers.0.block_sparse_moe.experts.{index}.{role}") + ".weight"]
            packed, place[:] = gptq_tensors(name, *place.shape, order_seed=index or None)
            tensors |= packed
    model = qcompile.load(as_gptq(tmp_path / "in", tensors), exact_activations=True)
    assert "fusing the g_idx of model.layers.0.mlp.experts.down_proj" in skipped(model)
    assert relative_error(model(IDS).logits, source(IDS).logits) < 1e-5
    with warnings.catch_warnings(action="error", category=QCompileWarning):  # as from a step that is not native
        assert torch.equal(model.generate(IDS, max_new_tokens=4), source.generate(IDS, max_new_tokens=4))

    model.save(tmp_path / "artifact")
    with pytest.warns(QCompileWarning, match="g_idx"):
        qcompile.load(tmp_path / "artifact", kernels="reference").export(tmp_path / "out", "gptq", allow="g_idx")
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), tensors, rtol=0, atol=0)

    lost = edited(tmp_path / "in", tmp_path / "lost", lambda x: x.pop(f"{name}.scales"))
    with pytest.raises(QCompileError, match=r"lacks the tensor .*experts\.3\.w2\.scales"):
        qcompile.load(lost)


def test_interleaved_experts_with_biases_and_several_schemes(tmp_path):
    settings = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "intermediate_size": 64}
    source = small_model("gpt_oss", **settings).requires_grad_(False)
    tensors, experts = load_file(saved(source, tmp_path) / "model.safetensors"), source.model.layers[0].mlp.experts
    tensors = {name: x for name, x in tensors.items() if ".experts." not in name}
    for index in range(4):
        both, biases = experts.gate_up_proj[index].T, experts.gate_up_proj_bias[index]
        roles = {"gate": (both[::2], biases[::2]), "up": (both[1::2], biases[1::2])}
        roles["down"] = experts.down_proj[index].T, experts.down_proj_bias[index]
        for seed, (role, (place, bias)) in enumerate(roles.items()):
            name = f"model.layers.0.mlp.experts.{index}.{role}_proj"
            packed = {f"{name}.weight": place.clone()}
            if index != 2:
                packed, place[:] = gptq_tensors(name, *place.shape, 8 if index == 1 else 4, order_seed=seed + index)
            tensors |= packed | {f"{name}.bias": bias.clone()}
    config = json.loads((tmp_path / "config.json").read_text())  # since version 5, GPTQ's tools cut them in halves
    (tmp_path / "config.json").write_text(json.dumps(config | {"transformers_version": "4.57.0"}))
    model = qcompile.load(as_gptq(tmp_path, tensors, dynamic={r".*experts\.1\.": {"bits": 8}}), exact_activations=True)
    assert "runs as 6 stacks" in skipped(model)
    assert relative_error(model(IDS).logits, source(IDS).logits) < 1e-5
    assert torch.equal(model.generate(IDS, max_new_tokens=4), source.generate(IDS, max_new_tokens=4))


def stack_as_llm_compressor_does(tensors):
    for name in [name for name in tensors if ".experts.0.down_proj." in name]:
        module, part = name.split(".0.down_proj.")
        gate, up, down = (
            torch.stack([tensors.pop(f"{module}.{index}.{role}_proj.{part}") for index in range(4)])
            for role in ("gate", "up", "down")
        )
        tensors |= {f"{module}.gate_up_proj.{part}": torch.cat([gate, up], 1), f"{module}.down_proj.{part}": down}


def test_a_hybrid_mixture_loads_in_transformers(tmp_path):
    pytest.importorskip("compressed_tensors")
    sizes = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 64, "linear_value_head_dim": 16}
    source = small_model("qwen3_next", layer_types=["linear_attention"], **sizes)
    settings = {"calibration": tokens(4, 16), "method": "awq", "rotate": (), "overrides": {"shared_expert": "W8A16"}}
    with warnings.catch_warnings(action="error", category=QCompileWarning):
        model = qcompile.compile(source, target=CT, kernels="reference", **settings)
        model.export(folder := tmp_path / "out", CT)
    theirs, expected = in_transformers(folder), model(IDS).logits
    assert relative_error(theirs(IDS, use_cache=False).logits, expected) < 1e-4
    torch.testing.assert_close(theirs.model.layers[0].linear_attn.A_log, source.model.layers[0].linear_attn.A_log)
    ignored = json.loads((folder / "config.json").read_text())["quantization_config"]["ignore"]
    floats = ("linear_attn.in_proj_ba", "mlp.gate", "mlp.shared_expert_gate")
    assert set(ignored) == {"lm_head", *(f"model.layers.0.{name}" for name in floats)}

    stacked = edited(folder, tmp_path / "stacked", stack_as_llm_compressor_does)
    assert relative_error(qcompile.load(stacked, kernels="reference")(IDS).logits, expected) < 1e-5


def test_the_matrices_of_a_mixture_share_a_scheme():
    source = small_model("mixtral")
    with pytest.raises(QCompileError, match=r"down_proj and .*gate_up_proj are experts of one layer"):
        qcompile.compile(source, target=CT, ignore="experts.down_proj")
    plan = qcompile.api.plan(source, Scheme(4, 32), target=CT, size=140_000, method="rtn")
    schemes = {layer.name.rpartition(".")[2]: layer.scheme for layer in plan.layers}
    assert schemes["gate_up_proj"] == schemes["down_proj"] and len(set(schemes.values())) > 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "function",
    [lambda x: -x.float().exp(), lambda x: (1 + 3 * x.float()).T.repeat(2, 1), lambda x: x[None].sigmoid()],
)
def test_a_parameter_follows_from_a_monotonic_function_of_it(function, dtype):
    x = torch.randn(5, 7, generator=torch.Generator().manual_seed(0)).to(dtype)
    found = preimage(function, function(x), torch.empty_like(x))
    assert found.dtype == dtype and torch.equal(function(found), function(x))
    for lossy in (lambda y: y.sum(0), lambda y: y[1:], lambda y: y.softmax(-1)):
        found = preimage(lossy, lossy(x), x)
        assert found is None or torch.allclose(lossy(found).float(), lossy(x).float())
