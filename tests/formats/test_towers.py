"""Vision-language models in other tools' formats."""

import pytest
import torch
import transformers
from checkpoints import as_gptq, gptq_tensors, in_transformers
from models import relative_error
from safetensors.torch import load_file
from vision import PICTURE, llava, llava_processor

import qcompile
from qcompile import QCompileError, QCompileWarning, Scheme
from qcompile.runtime.cpu import NativeSession

AUTO, CT = transformers.AutoModelForImageTextToText, "compressed-tensors"


def asked(processor):
    return processor(text="<image>what is it", images=PICTURE, return_tensors="pt")


def test_a_quantized_checkpoint_takes_pictures_and_goes_on_to_other_formats(tmp_path, monkeypatch):
    (source := llava(32).requires_grad_(False)).save_pretrained(folder := tmp_path / "in")
    llava_processor().save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for seed, key in enumerate([key for key in tensors if key.endswith(("proj.weight", "fc1.weight", "_2.weight"))]):
        shape, name = tensors.pop(key).shape, key.removesuffix(".weight")
        packed, weight = gptq_tensors(name, *shape, order_seed=seed if "down" in name or "fc1" in name else None)
        own = name.replace("language_model.model", "language_model").replace("vision_model.", "")
        source.model.get_submodule(own).weight.copy_(weight)
        tensors |= packed
    qcompile.load(as_gptq(folder, tensors), kernels="reference").save(tmp_path / "artifact")

    model, steps, run = qcompile.load(tmp_path / "artifact", exact_activations=True), [], NativeSession.run
    assert {"model.multi_modal_projector.linear_2", "model.language_model.layers.0.mlp.up_proj"} < {
        layer.name for layer in model.report.layers
    }
    inputs = asked(model.processor)
    assert relative_error(model(**inputs).logits, expected := source(**inputs).logits) < 1e-5
    monkeypatch.setattr(NativeSession, "run", lambda *args, **kwargs: steps.append(1) or run(*args, **kwargs))
    settings = {"min_new_tokens": 4, "max_new_tokens": 4}
    assert torch.equal(model.generate(**inputs, **settings), source.generate(**inputs, **settings)) and steps

    model.export(tmp_path / "dense", "dense")
    assert relative_error(in_transformers(tmp_path / "dense", AUTO)(**inputs).logits, expected) < 1e-5
    with pytest.warns(QCompileWarning, match="g_idx|groups of 16|written in float"):
        model.export(tmp_path / "gptq", "gptq", allow="g_idx")
    name, written = (
        "language_model.model.layers.0.mlp.down_proj.qweight",
        load_file(tmp_path / "gptq/model.safetensors"),
    )
    assert torch.equal(written[name], tensors[name]) and "multi_modal_projector.linear_2.weight" in written


def test_with_a_target_the_model_and_its_export_see_pictures_alike(tmp_path):
    peft, _ = pytest.importorskip("peft"), pytest.importorskip("compressed_tensors")
    source, inputs = llava(32), asked(llava_processor())
    settings = {"calibration": ["some words to fit on"] * 2, "method": "awq", "rotate": "R2", "kernels": "reference"}
    model = qcompile.compile(source, Scheme(8, 32), target=CT, tokenizer=llava_processor(), **settings)
    assert model.report.scaled_spaces and all("language_model" in layer.name for layer in model.report.layers)
    model.export(tmp_path / "out", CT)
    assert relative_error(in_transformers(tmp_path / "out", AUTO)(**inputs).logits, model(**inputs).logits) < 1e-4
    assert asked(transformers.AutoProcessor.from_pretrained(tmp_path / "out")).keys() == inputs.keys()

    # The model's own code sees the folded scales and rotation, so an adapter must follow them there too.
    lora = peft.LoraConfig(target_modules=r".*language_model.*(v|o|up|down)_proj", init_lora_weights=False)
    (tuned := peft.get_peft_model(source, lora)).save_pretrained(tmp_path / "lora")
    before, expected = model(**inputs).logits, tuned(**inputs).logits.detach()
    model.load_adapter(tmp_path / "lora")
    assert relative_error(model(**inputs).logits, expected) < 0.03 < 0.1 < relative_error(before, expected)


def test_scales_that_run_with_the_model_go_only_into_dense(tmp_path):
    source, inputs = llava(32), asked(llava_processor())
    settings = {"calibration": [inputs.input_ids[0, 5:]], "method": "awq", "rotate": (), "kernels": "reference"}
    model = qcompile.compile(source, Scheme(4, 32), **settings)
    with pytest.raises(QCompileError, match=r"scales its input as it runs.*target='awq'"):
        model.export(tmp_path, "awq")
    model.export(tmp_path, "dense")
    assert relative_error(in_transformers(tmp_path, AUTO)(**inputs).logits, model(**inputs).logits) < 1e-4
