"""llmcompressor, hqq, bitsandbytes and autoawq write, and qcompile reads."""

import copy
import json

import pytest
import torch
import transformers
from checkpoints import DOWN, QUERY, assert_one_rounding, edited, read_weights, saved, small_model, with_weights
from models import language_model, randomize, relative_error, tokens
from safetensors.torch import load_file, save_file
from tokenizer import tiny_tokenizer

import qcompile

IDS = tokens()


def linears(model):
    return {name: x for name, x in model.named_modules() if isinstance(x, torch.nn.Linear) and name != "lm_head"}


def assert_logits(folder, expected, kernels=("cpp",), tolerance=1e-4):
    for name in kernels:
        model = qcompile.load(folder, kernels=name, exact_activations=True)
        assert relative_error(model(IDS).logits, expected.detach()) < tolerance
        assert all(layer.kernel.startswith(name) for layer in model.report.layers)
    return model


def compress(model, folder, *before, ignore=(), targets=("Linear",), shard="1GB", **weights):
    """llmcompressor's checkpoint, with its logits and weights by the model that it holds in memory."""
    llmcompressor = pytest.importorskip("llmcompressor")
    from llmcompressor.modifiers.quantization import QuantizationModifier

    groups = {"all": {"targets": list(targets), "weights": {"strategy": "group", "group_size": 32} | weights}}
    recipe = [*before, QuantizationModifier(config_groups=groups, ignore=["lm_head", *ignore])]
    model = transformers.AutoModelForCausalLM.from_pretrained(saved(model, folder / "float"))
    llmcompressor.oneshot(model=model, recipe=recipe, processor=tiny_tokenizer(), pipeline="datafree")
    with torch.no_grad():
        logits = model(IDS).logits
        saved(model, folder / "packed", save_compressed=True, max_shard_size=shard)
        model(IDS)  # which unpacks what saving packed
    weights = {name: x.weight.detach() for name, x in model.named_modules() if hasattr(x, "weight_scale")}
    return folder / "packed", logits, weights


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"num_bits": 4, "symmetric": False, "ignore": [DOWN], "shard": "20KB"}),
        ("gpt_neox", {"num_bits": 8, "strategy": "channel", "group_size": None}),
        ("qwen2", {"num_bits": 3, "symmetric": False, "targets": ["Linear", "Embedding"]}),
    ],
)
def test_compressed_tensors(family, settings, tmp_path):
    folder, logits, weights = compress(small_model(family), tmp_path, **settings)
    assert (len(list(folder.glob("*.safetensors"))) > 1) == ("shard" in settings)
    assert_one_rounding(read_weights(folder), weights, torch.float32)
    model = assert_logits(folder, logits)
    assert model.tokenizer.chat_template == tiny_tokenizer().chat_template
    assert (DOWN in [skip.what for skip in model.report.skipped]) == (family == "llama")


@pytest.mark.parametrize("kind", ["spinquant", "quip"])
def test_compressed_tensors_with_online_transforms(kind, tmp_path):
    transform = pytest.importorskip("llmcompressor.modifiers.transform")
    if kind == "spinquant":
        rotation = transform.SpinQuantModifier(rotations=["R1", "R2", "R3", "R4"], transform_block_size=16)
    else:
        rotation = transform.QuIPModifier(
            rotations=["v", "u"], transform_block_size=32, transform_type="random-hadamard"
        )
    folder, logits, _ = compress(small_model(tie_word_embeddings=False), tmp_path, rotation, num_bits=4)
    model = assert_logits(folder, logits)
    assert model.report.rotations["online"] == (1 if kind == "spinquant" else 14)
    assert model.generate(IDS, max_new_tokens=1)[:, -1].tolist() == logits[:, -1].argmax(-1).tolist()
    model.save(tmp_path / "artifact")
    if kind == "quip":
        with pytest.raises(qcompile.QCompileError, match="more than its class"):
            model.export(tmp_path / "dense", "dense")
        return
    model.export(tmp_path / "dense", "dense")
    dense = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense").requires_grad_(False)
    assert relative_error(dense(IDS).logits, logits) < 1e-4


def test_older_compressed_tensors_with_g_idx_and_ten_codes_to_a_word(tmp_path):
    """The library has dropped both, so its own codes are laid out here as its earlier versions did."""
    folder, _, weights = compress(small_model(), tmp_path, num_bits=3)
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    generator = torch.Generator()

    def shuffle(tensors):
        for name, weight in weights.items():
            order = torch.randperm(weight.shape[1], generator=generator.manual_seed(name.endswith("o_proj") + 1))
            codes = unpack_from_int32(tensors[f"{name}.weight_packed"], 3, weight.shape)[:, order].int() + 4
            tens = torch.nn.functional.pad(codes, (0, -len(order) % 10)).unflatten(1, (-1, 10))
            tensors[f"{name}.weight_packed"] = (tens << 3 * torch.arange(10)).sum(-1).int()
            tensors[f"{name}.weight_g_idx"], weights[name] = (order // 32).int(), weight[:, order]

    def declare(config):
        next(iter(config["config_groups"].values()))["weights"]["actorder"] = "group"

    older = edited(folder, tmp_path / "older", shuffle, declare)
    assert_one_rounding(read_weights(older), weights, torch.float32)
    model = assert_logits(older, with_weights(small_model(), weights)(IDS).logits, ("triton", "cpp"))
    assert model.report.permutations == {"folded": 1, "fused": 3, "standalone": 0}


def hqq_model(schemes):
    quantize = pytest.importorskip("hqq.core.quantize")
    model, weights = small_model(), {}
    for (name, linear), (bits, group_size, axis) in zip(linears(model).items(), schemes, strict=False):
        config = quantize.BaseQuantizeConfig(nbits=bits, group_size=group_size, axis=axis, view_as_float=bits == 2)
        layer = quantize.HQQLinear(copy.deepcopy(linear), config, compute_dtype=torch.float32, device="cpu")
        model.set_submodule(name, layer)
        weights[name] = layer.dequantize()
    return model, weights


def save_hqq(model, folder):
    model.config.quantization_config = {"quant_method": "hqq"}
    model.config.save_pretrained(folder)
    save_file({name: x.detach().clone() for name, x in model.state_dict().items()}, folder / "model.safetensors")
    return folder


def test_hqq_at_every_width_with_groups_across_rows(tmp_path):
    schemes = [(4, 64, 1), (3, 32, 1), (2, 16, 1), (1, 32, 1), (8, 128, 1), (5, None, 1), (1.58, 64, 1)]
    model, weights = hqq_model(schemes)
    assert_one_rounding(read_weights(save_hqq(model, tmp_path)), weights, torch.float32)


def test_hqq_in_its_own_file_on_both_generators(tmp_path):
    model, _ = hqq_model([(4, 32, 1)] * 6)
    base = pytest.importorskip("hqq.models.hf.base")
    base.AutoHQQHFModel.setup_model(model)
    base.AutoHQQHFModel.save_quantized(model, str(tmp_path))
    loaded = assert_logits(tmp_path, model(IDS).logits, ("triton", "cpp"))
    with pytest.raises(qcompile.QCompileError, match=r"fractional zero points.*'dense'"):
        loaded.export(tmp_path / "out", "gptq")


def test_hqq_groups_down_the_columns_are_refused(tmp_path):
    with pytest.raises(qcompile.QCompileError, match=rf"{QUERY}\.axis is 0"):
        qcompile.load(save_hqq(hqq_model([(4, 32, 0)])[0], tmp_path))


@pytest.mark.parametrize(("family", "nested", "kind"), [("llama", True, "nf4"), ("gpt2", False, "fp4")])
def test_bitsandbytes(family, nested, kind, tmp_path):
    """Rows of 48 leave its blocks of 64 across rows, and it stores GPT-2's layers transposed."""
    bnb = pytest.importorskip("bitsandbytes")
    settings = {"bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": nested}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        saved(original := language_model(family, num_hidden_layers=1), tmp_path / "float"),
        quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True, **settings),
        device_map="cpu",
    )
    packed = {name: x.weight for name, x in model.named_modules() if isinstance(x, bnb.nn.Linear4bit)}
    weights = {}
    for name, weight in packed.items():  # as one row: its CPU kernel takes no block that runs across rows
        (flat := copy.deepcopy(weight.quant_state)).shape = torch.Size([1, weight.quant_state.shape.numel()])
        weights[name] = bnb.functional.dequantize_4bit(weight.data, flat).view(weight.quant_state.shape)
    assert_one_rounding(read_weights(folder := saved(model, tmp_path / "packed")), weights, torch.float32)
    oriented = {name: weight.T if family == "gpt2" else weight for name, weight in weights.items()}
    kernels = ("triton", "cpp") if kind == "nf4" else ("reference",)
    loaded = assert_logits(folder, with_weights(original, oriented)(IDS).logits, kernels)
    with pytest.raises(qcompile.QCompileError, match="has the encoding 'table', and the format holds only 'int'"):
        loaded.export(tmp_path / "out", "gptq")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_autoawq_writes_what_is_read_and_reads_what_is_written(tmp_path):
    gemm = pytest.importorskip("awq.modules.linear.gemm")
    from awq.utils.packing_utils import dequantize_gemm

    model, weights, reference = small_model(dtype=torch.float16), {}, small_model(dtype=torch.float16)
    for name, linear in linears(model).items():
        rows, columns = linear.weight.shape
        scales, zeros = (torch.rand(columns // 32, rows) / 40 + 0.01).half(), torch.randint(16, (columns // 32, rows))
        levels = (torch.randint(16, (rows, columns)) - zeros.T.repeat_interleave(32, 1)).half()
        linear.weight.data = levels * scales.T.repeat_interleave(32, 1)
        model.set_submodule(name, layer := gemm.WQLinear_GEMM.from_linear(linear, 4, 32, False, scales, zeros))
        weights[name] = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, 32).T
    saved(model, folder := tmp_path / "theirs")
    (folder / "quant_config.json").write_text(json.dumps({"w_bit": 4, "q_group_size": 32, "version": "GEMM"}))
    assert_one_rounding(read_weights(folder), weights, torch.float16)
    loaded = assert_logits(folder, with_weights(reference, weights).float()(IDS).logits, tolerance=2e-3)

    loaded.export(tmp_path / "ours", "awq")
    ours, theirs = (load_file(path / "model.safetensors") for path in (tmp_path / "ours", folder))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*vLLM has dropped the act.scales")
@pytest.mark.parametrize(("family", "activation"), [("gpt_neox", "act"), ("falcon", "act"), ("bloom", "gelu_impl")])
def test_autoawqs_scaled_activations_both_ways(family, activation, tmp_path):
    gemm = pytest.importorskip("awq.modules.linear.gemm")
    from awq.modules.act import ScaledActivation

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 128}
    config = transformers.AutoConfig.for_model(family, vocab_size=101, **sizes)
    model = randomize(transformers.AutoModelForCausalLM.from_config(config)).requires_grad_(False)
    mlp = next(x for name, x in model.named_modules() if name.endswith(".mlp"))
    setattr(mlp, activation, ScaledActivation(getattr(mlp, activation), torch.rand(128) * 3 + 0.3))
    layers = {}
    for name, linear in linears(model.base_model).items():
        rows, columns = linear.weight.shape
        scales, zeros = torch.full((columns // 32, rows), 2**-5).half(), torch.randint(16, (columns // 32, rows))
        linear.weight.data = (torch.randint(16, (rows, columns)) - zeros.T.repeat_interleave(32, 1)) * 2**-5
        if linear.bias is not None:
            linear.bias.data = linear.bias.half().float()
        layers[name] = gemm.WQLinear_GEMM.from_linear(linear, 4, 32, False, scales, zeros)
    expected = model(IDS).logits
    for name, layer in layers.items():
        model.base_model.set_submodule(name, layer)
    saved(model, folder := tmp_path / "theirs")
    (folder / "quant_config.json").write_text(json.dumps({"w_bit": 4, "q_group_size": 32, "version": "GEMM"}))
    assert_logits(folder, expected, ("reference",)).save(tmp_path / "artifact")

    loaded = assert_logits(tmp_path / "artifact", expected)
    loaded.export(tmp_path / "ours", "awq")
    ours, theirs = (load_file(path / "model.safetensors") for path in (tmp_path / "ours", folder))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_dtype=False)
    if family == "gpt_neox":
        loaded.export(tmp_path / "dense", "dense")
        dense = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense").requires_grad_(False)
        assert relative_error(dense(IDS).logits, expected) < 1e-4
        with pytest.raises(qcompile.QCompileError, match=r"act\.scales"):
            loaded.export(tmp_path / "gptq", "gptq")
