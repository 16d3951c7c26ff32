"""FP8 and FP4 checkpoints: llmcompressor and transformers write what qcompile reads, and read what it writes."""

import json
import types
import warnings

import pytest
import torch
import transformers
from checkpoints import (
    DOWN,
    QUERY,
    UP,
    assert_one_rounding,
    edited,
    in_transformers,
    read_weights,
    saved,
    small_model,
    with_weights,
)
from models import relative_error, tokens
from safetensors.torch import load_file
from tokenizer import tiny_tokenizer

import qcompile
from qcompile import QCompileError, QCompileWarning, Scheme, api
from qcompile.pipeline import job

CT, IDS = "compressed-tensors", tokens()
FP8 = {"type": "float", "num_bits": 8}
OUT = "model.layers.0.self_attn.o_proj"


def load(folder):
    return qcompile.load(folder, kernels="reference")


def compiled(model, scheme, **settings):
    return qcompile.compile(model, scheme, kernels="reference", method="rtn", rotate=(), **settings)


def compress(model, folder, groups, **settings):
    """llmcompressor's checkpoint. `groups` gives a preset's name or a scheme for each expression."""
    llmcompressor = pytest.importorskip("llmcompressor")
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor.modifiers.quantization import QuantizationModifier

    schemes = {
        key: preset_name_to_scheme(x, [f"re:.*{key}"]) if isinstance(x, str) else {"targets": [f"re:.*{key}"], **x}
        for key, x in groups.items()
    }
    model = transformers.AutoModelForCausalLM.from_pretrained(saved(model, folder / "float"))
    data = torch.utils.data.DataLoader([{"input_ids": row} for row in IDS])
    recipe = QuantizationModifier(config_groups=schemes, **settings)
    llmcompressor.oneshot(model=model, recipe=recipe, processor=tiny_tokenizer(), dataset=data, pipeline="basic")
    return saved(model, folder / "packed", save_compressed=True)


def library_weights(folder, names):
    """The weights that compressed-tensors reads. Those of FP4 are in bfloat16, whatever the model's type."""
    from compressed_tensors.compressors import decompress_module

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for name in names:
        decompress_module(model.get_submodule(name))
    return {name: model.get_submodule(name).weight.detach() for name in names}


def tensors_in(folder):
    """A checkpoint's tensors, with FP8 as bytes, which can be compared."""
    stored = load_file(folder / "model.safetensors")
    return {name: x.view(torch.uint8) if x.itemsize == 1 else x for name, x in stored.items()}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Each layout of scales, with blocks that do not tile, and each kind of input and cache that stays in float."""
    groups = {
        r"0.self_attn.[qkv]_proj": "FP8",  # one scale for each weight, and a static one for its input
        r"0.*o_proj": {"weights": FP8 | {"strategy": "block", "block_structure": [48, 24]}},
        r"0.*(gate|up)_proj": "NVFP4",
        r"0.*down_proj": "MXFP4A16",
        r"1.self_attn.[qkv]_proj": "NVFP4A16",
        r"1.*o_proj": "MXFP8",
        r"1.*(gate|up)_proj": {"weights": FP8 | {"strategy": "channel"}},
        r"1.*down_proj": {"weights": {"strategy": "tensor"}, "input_activations": {"symmetric": False}},
    }
    cache = {"num_bits": 8, "type": "int", "strategy": "tensor"}
    folder = tmp_path_factory.mktemp("mixed")
    return compress(small_model(num_hidden_layers=2), folder, groups, kv_cache_scheme=cache)


def test_llmcompressors_floats_are_read_and_written_again(mixed, tmp_path):
    weights, model = read_weights(mixed), load(mixed)
    assert len(weights) == 14
    for name, theirs in library_weights(mixed, weights).items():
        assert_one_rounding({name: weights[name]}, {name: theirs}, theirs.dtype)
    expected = with_weights(small_model(num_hidden_layers=2), weights)(IDS).logits
    assert relative_error(model(IDS).logits, expected) < 1e-5
    skipped = [f"{skip.what}: {skip.why}" for skip in model.report.skipped]
    assert any(line.startswith("rounding the KV cache: left in float") for line in skipped)
    assert sum(line.startswith("rounding the inputs") for line in skipped) == 4

    with pytest.warns(QCompileWarning, match="vLLM's FP8 kernels have a scale for each tensor, row or square block"):
        model.export(tmp_path, CT)
    ours, theirs = tensors_in(tmp_path), tensors_in(mixed)
    same = [name for name in ours if not name.startswith(("model.layers.1.mlp.down", "model.layers.1.self_attn.o"))]
    torch.testing.assert_close({x: ours[x] for x in same}, {x: theirs[x] for x in same}, rtol=2**-23, atol=0)
    torch.testing.assert_close(read_weights(tmp_path), weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("tensor", "value", "message"),
    [
        (f"{QUERY}.weight", 0xFF, f"{QUERY} has a code that is NaN"),
        (f"{UP}.weight_scale", 0x7F, f"{UP} has a scale that is NaN"),
        (f"{DOWN}.weight_scale", 0xFF, f"{DOWN} has a scale that is NaN"),
        (f"{UP}.weight_global_scale", 0, f"{UP} has a scale or zero point that is not finite"),
    ],
)
def test_a_nan_is_refused_by_name(tensor, value, message, mixed, tmp_path):
    def damage(tensors):
        (x if (x := tensors[tensor]).itemsize > 1 else x.view(torch.uint8)).view(-1)[-1] = value

    with pytest.raises(QCompileError, match=message):
        load(edited(mixed, tmp_path / "copy", damage))


def test_scales_that_vllm_would_merge_take_an_explicit_choice(mixed, tmp_path):
    model = load(edited(mixed, tmp_path / "copy", lambda tensors: tensors[f"{UP}.weight_global_scale"].mul_(2)))
    with pytest.raises(QCompileError, match=r"one global scale.*allow='global_scales'"):
        model.export(tmp_path / "out", CT)


def test_modelopts_names_for_the_same_weights(mixed, tmp_path):
    """compressed-tensors' converter from ModelOpt must give back the tensors that these were made from."""
    from compressed_tensors.entrypoints.convert import ModelOptNvfp4Converter

    source, weights = load_file(mixed / "model.safetensors"), read_weights(mixed)

    def rename(tensors):
        for name in (OUT, DOWN, DOWN.replace("0", "1")):  # in layouts that ModelOpt does not write
            for key in [key for key in tensors if key.startswith(name)]:
                del tensors[key]
            tensors[f"{name}.weight"] = weights.pop(name)
        for name in [key.removesuffix(".weight_packed") for key in tensors if key.endswith("_packed")]:
            tensors[f"{name}.weight"] = tensors.pop(f"{name}.weight_packed")
            tensors[f"{name}.weight_scale_2"] = 1 / tensors.pop(f"{name}.weight_global_scale")[0]
        own = {key: x for key, x in tensors.items() if key.startswith(UP)}
        for key, x in ModelOptNvfp4Converter(targets=[UP]).process(own).items():
            torch.testing.assert_close(x.float().flatten(), source[key].float().flatten())

    folder = edited(mixed, tmp_path / "copy", rename, dict.clear)
    settings = {"quantization": {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    torch.testing.assert_close(read_weights(folder), weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "settings", "scale"),
    [
        ("mixtral", {"weight_block_size": (32, 16), "scale_fmt": "ue8m0"}, "weight_scale_inv"),
        ("llama", {"weight_block_size": None, "activation_scheme": "static"}, "qscale_weight"),
    ],
)
def test_transformers_fp8(family, settings, scale, tmp_path):
    """Its quantizer refuses to start without a GPU, so this calls the step of it that converts tensors."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = transformers.FineGrainedFP8Config(**settings, modules_to_not_convert=["lm_head"])
    quantizer = Fp8Quantize(types.SimpleNamespace(quantization_config=config))

    def quantize(tensors):
        tensors |= quantizer.convert(
            {key: x for key, x in tensors.items() if key.endswith("_proj.weight") or ".experts." in key}
        )
        tensors |= {f"{UP}.activation_scale": torch.tensor(0.5)} if config.activation_scheme == "static" else {}

    def rename(tensors):
        tensors[f"{OUT}.{scale}"] = tensors.pop(f"{OUT}.weight_scale_inv")

    source = saved(small_model(family), tmp_path / "float")
    folder = edited(source, tmp_path / "fp8", quantize, lambda stored: stored.update(config.to_dict()))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    model = load(edited(folder, tmp_path / "renamed", rename))
    assert len(model.report.layers) == (7 if family == "llama" else 6)
    assert relative_error(model(IDS).logits, theirs(IDS).logits) < 1e-5


def test_gpt_oss_in_mxfp4(tmp_path):
    """transformers quantizes only on a GPU, so the codes are random. It reads them on a CPU."""

    def pack(tensors):
        generator = torch.Generator().manual_seed(0)
        for name in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
            experts, columns, rows = tensors.pop(name).shape
            shape = experts, rows, columns // 32
            tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
            tensors[f"{name}_scales"] = torch.randint(120, 124, shape, dtype=torch.uint8, generator=generator)

    source = saved(small_model("gpt_oss", intermediate_size=96, num_local_experts=4), tmp_path / "float")
    folder = edited(source, tmp_path / "packed", pack, lambda config: config.update(quant_method="mxfp4"))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder).float().requires_grad_(False)
    model = load(folder)
    assert [layer.scheme for layer in model.report.layers] == ["MXFP4"] * 2
    assert relative_error(model(IDS).logits, theirs(IDS).logits) < 1e-5
    model.export(tmp_path / "ours", "mxfp4")
    torch.testing.assert_close(tensors_in(tmp_path / "ours"), tensors_in(folder), rtol=0, atol=0)


def test_fp8_inputs_are_rounded_as_the_library_rounds_them(tmp_path):
    """FP8 steps are 6% and more, so other arithmetic would be off by percents."""
    pytest.importorskip("compressed_tensors")
    source, overrides = (
        small_model(intermediate_size=256),
        {DOWN: "FP8_BLOCK", OUT: Scheme(8, None, group_rows=None, encoding="fp8")},
    )
    with pytest.raises(QCompileError, match="the format holds only 'int'"):
        compiled(source, Scheme(encoding="fp8", head_bits=16)).export(tmp_path, "gptq")
    (model := compiled(source, "FP8_DYNAMIC", target=CT, overrides=overrides)).export(tmp_path, CT)
    assert relative_error(in_transformers(tmp_path)(IDS).logits, expected := model(IDS).logits) < 1e-4
    assert relative_error(load(tmp_path)(IDS).logits, expected) < 1e-6


def test_fp4_is_written_for_its_library(tmp_path):
    pytest.importorskip("compressed_tensors")
    settings = {"overrides": {DOWN: "MXFP4A16"}, "calibration": tokens(4, 16), "method": "gptq", "rotate": ()}
    model = qcompile.compile(small_model(dtype=torch.bfloat16), "NVFP4A16", target=CT, kernels="reference", **settings)
    model.export(tmp_path, CT)
    assert relative_error(in_transformers(tmp_path)(IDS).logits, model(IDS).logits) < 0.02
    tensors = tensors_in(tmp_path)
    assert (
        len(
            {
                float(x)
                for name, x in tensors.items()
                if name.endswith(("q_proj.weight_global_scale", "v_proj.weight_global_scale"))
            }
        )
        == 1
    )
    assert tensors[f"{UP}.weight_scale"].max() < 128  # vLLM's kernels drop a scale's sign


def mixture():
    """Blocks of 128 tile its layers."""
    return small_model("mixtral", hidden_size=128, num_key_value_heads=4, head_dim=32)


def warnings_of(model, scheme, target):
    with warnings.catch_warnings(record=True, action="always", category=QCompileWarning) as caught:
        api.plan(model, scheme, target=target, method="rtn", rotate=())
    return " ".join(str(x.message) for x in caught if x.category is QCompileWarning)


def test_vllm_needs_a_config_that_gives_fp8_experts_fp8_inputs():
    source, scheme = mixture(), Scheme(8, 128, group_rows=128, encoding="fp8")
    assert "is for transformers. vLLM runs FP8 experts only with FP8 inputs" in warnings_of(source, scheme, CT)
    assert not warnings_of(source, scheme, "fp8")


def test_a_warning_recommends_no_reader_that_another_rules_out():
    said = warnings_of(small_model("gpt_oss", num_local_experts=4), "MXFP4A16", CT)
    assert "is for llm-compressor. vLLM skips" in said and "architecture. Use llm-compressor." in said


@pytest.mark.filterwarnings("ignore:(transformers cannot load|The model has no tokenizer)")
@pytest.mark.parametrize(("target", "wide"), [("gguf", set()), (CT, {"q_proj", "k_proj", "v_proj", "o_proj"})])
def test_a_size_widens_fp4_only_where_the_target_runs_fp8(target, wide):
    plan = api.plan(mixture(), "MXFP4A16", target=target, size="1GB", method="rtn", rotate=())
    assert {layer.name.rpartition(".")[2] for layer in plan.layers if "FP8" in layer.scheme} == wide


def test_transformers_fp8_is_written(tmp_path):
    source = small_model(hidden_size=128, intermediate_size=256, num_key_value_heads=4, head_dim=32)
    (model := compiled(source, Scheme(8, 128, group_rows=128, encoding="fp8"), target="fp8")).export(tmp_path, "fp8")
    assert relative_error(in_transformers(tmp_path)(IDS).logits, model(IDS).logits) < 1e-5


@pytest.mark.parametrize(
    ("target", "sizes", "settings", "message"),
    [
        (CT, {"intermediate_size": 192}, {"scheme": "FP8_BLOCK"}, "192 inputs, which its readers cannot round in"),
        (CT, {"intermediate_size": 96}, {"scheme": "MXFP4A16", "tensor_parallel": 2}, "48 inputs on each of 2 GPUs"),
        (CT, {}, {"scheme": Scheme(encoding="nvfp4", activation_bits=8)}, "activation_bits=16"),
        (CT, {}, {"scheme": "NVFP4A16", "overrides": {UP: "MXFP4A16"}}, "do not share a scheme"),
        (CT, {}, {"scheme": "Q4_K"}, "cannot hold encoding='k'"),
        ("fp8", {}, {}, "which blocks do not tile"),
    ],
)
def test_what_cannot_be_written_is_refused_before_calibration(target, sizes, settings, message, monkeypatch):
    monkeypatch.delattr(job, "make_batches")
    with pytest.raises(QCompileError, match=message):
        qcompile.compile(small_model(**sizes), target=target, calibration=IDS, **settings)
