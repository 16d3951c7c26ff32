"""Checkpoints that are damaged, of an unknown variant, or not what they were given as."""

import json

import pytest
import torch
from checkpoints import DOWN, QUERY, edited, saved, small_model
from models import tokens
from safetensors.torch import load_file
from tokenizer import tiny_tokenizer

import qcompile
from qcompile import QCompileError
from qcompile.cli import main


@pytest.fixture(scope="module")
def model():
    scheme = qcompile.Scheme(4, 32, symmetric=True, head_bits=16)
    return qcompile.compile(small_model(), scheme, tokenizer=tiny_tokenizer(), kernels="reference")


@pytest.fixture(scope="module")
def gptq(model, tmp_path_factory):
    model.export(folder := tmp_path_factory.mktemp("gptq"), "gptq")
    return folder


def load(folder):
    return qcompile.load(folder, kernels="reference")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{DOWN}.scales"), f"lacks the tensor {DOWN}.scales"),
        (lambda t: t.pop("model.norm.weight"), "lacks the tensor model.norm.weight"),
        (lambda t: t.update({"model.layers.1.up.qweight": torch.ones(2)}), "holds the tensor model.layers.1.up"),
        (lambda t: t.update({f"{DOWN}.bias": torch.ones(64)}), f"holds the tensor {DOWN}.bias"),
        (lambda t: t[f"{DOWN}.g_idx"][5:6].fill_(4), f"{DOWN}.g_idx runs from 0 to 4"),
        (lambda t: t[f"{DOWN}.g_idx"][5:6].fill_(2), "does not give each group 32 columns"),
        (lambda t: t.update({f"{QUERY}.qweight": t[f"{QUERY}.qweight"].long()}), "qweight is torch.int64"),
        (lambda t: t[f"{DOWN}.scales"][:1].fill_(torch.nan), f"{DOWN} has a scale or zero point that is not finite"),
        (lambda t: t["model.norm.weight"][3:4].fill_(torch.nan), "model.norm.weight holds a NaN"),
    ],
)
def test_damaged_tensors(change, message, gptq, tmp_path):
    with pytest.raises(QCompileError, match=message):
        load(edited(gptq, tmp_path / "copy", tensors=change))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bits": 8}, r"qweight has shape \[8, 64\], but its config implies \[16, 64\]"),
        ({"group_size": "32"}, "group_size must be of type int"),
        ({"checkpoint_format": "gptq_p"}, "not supported.*'gptq_p'"),
        ({"checkpoint_format": "marlin"}, "not supported.*'marlin'"),
        ({"quant_method": "awq", "version": "gemv"}, "not supported.*'gemv'"),
        ({"quant_method": "aqlm"}, "not supported.*'aqlm'"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "LLM.int8"),
        ({"quant_method": "compressed-tensors", "format": "mxfp6-pack-quantized"}, "not supported.*mxfp6"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "not supported.*'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "weight_block_size must be two positive sizes"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "not supported.*'w4a8_awq'"),
        ({"quant_method": "auto-round", "data_type": "mx_fp"}, "not supported.*'mx_fp'"),
        ({"quant_method": "auto-round", "act_bits": 8}, "not supported.*act_bits is 8"),
        ({"quant_method": "auto-round", "rotation_config": {"block_size": 32}}, "not supported.*rotation_config"),
    ],
)
def test_wrong_or_unknown_settings(settings, message, gptq, tmp_path):
    with pytest.raises(QCompileError, match=message):
        load(edited(gptq, tmp_path / "copy", config=lambda config: config.update(settings)))


def test_damaged_files(gptq, tmp_path):
    weights = (folder := edited(gptq, tmp_path / "copy")) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(QCompileError, match=r"model\.safetensors cannot be read"):
        load(folder)
    weights.unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"x": "../model.safetensors"}}))
    with pytest.raises(QCompileError, match="not a file in the folder"):
        load(folder)


def test_an_old_checkpoint_and_its_pickle(model, gptq, tmp_path):
    """AutoGPTQ's: the settings in a file of their own, biases of zeros, and a buffer that is now computed."""
    folder, tensors = edited(gptq, tmp_path / "copy"), load_file(gptq / "model.safetensors")
    tensors |= {f"{DOWN}.bias": torch.zeros(64), "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    (folder / "model.safetensors").unlink()
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": None}))
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    torch.save(tensors, folder / "pytorch_model.bin")
    loaded = load(folder)
    torch.testing.assert_close(loaded(tokens()).logits, model(tokens()).logits)
    assert any("inv_freq" in skip.what for skip in loaded.report.skipped)

    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save(tensors | {"extra": Payload()}, folder / "pytorch_model.bin")
    with pytest.raises(QCompileError, match="holds more than tensors"):
        load(folder)
    assert not (tmp_path / "ran").exists()


def test_quantized_input_is_recognised(gptq, capsys):
    with pytest.raises(QCompileError, match=r"already quantized\. Run it with qcompile\.load"):
        qcompile.compile(gptq)
    with pytest.raises(SystemExit, match="0"):
        main(["inspect", str(gptq), "--json"])
    assert {layer["method"] for layer in json.loads(capsys.readouterr().out)["layers"]} == {"from gptq"}
    with pytest.raises(SystemExit, match="0"):
        main(["generate", str(gptq), "hello", "--max-new-tokens", "3", "--kernels", "reference"])
    assert capsys.readouterr().out.strip()


def test_a_checkpoint_without_a_tokenizer_takes_one(gptq, tmp_path, capsys):
    for file in edited(gptq, tmp_path / "bare").glob("tokenizer*"):
        file.unlink()
    with pytest.raises(SystemExit, match="0"):
        main(["generate", str(tmp_path / "bare"), "hello", "-n", "3", "--kernels=reference", "--tokenizer", str(gptq)])
    assert capsys.readouterr().out.strip()


def test_what_no_export_holds_is_named(model, tmp_path):
    with pytest.raises(QCompileError, match="names a GGUF file"):
        model.export(tmp_path / "model.gguf", "gptq")


def test_an_extra_tensor_in_a_float_checkpoint_is_reported(tmp_path):
    source = saved(small_model(), tmp_path / "float")
    with pytest.raises(QCompileError, match=r"no quantization_config.*qcompile\.compile"):
        load(source)
    extra = edited(source, tmp_path / "extra", tensors=lambda tensors: tensors.update({"mtp.head": torch.ones(2)}))
    with pytest.warns(qcompile.QCompileWarning, match=r"does not use, such as mtp\.head"):
        qcompile.compile(extra, method="rtn", kernels="reference")
