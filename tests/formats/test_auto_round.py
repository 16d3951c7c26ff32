"""AutoRound writes its own format in each of its packings, and qcompile reads it."""

import json

import pytest
import torch
import transformers
from checkpoints import DOWN, QUERY, UP, read_weights, saved, small_model
from tokenizer import tiny_tokenizer


@pytest.mark.parametrize(
    ("settings", "packing"),
    [
        ({"layer_config": {DOWN: {"bits": 5, "group_size": 64}, ".*[qk]_proj": {"bits": 2}}}, "auto_round:auto_gptq"),
        ({"sym": False, "layer_config": {UP: {"bits": 16}}}, "auto_round:auto_awq"),
        ({"sym": False, "bits": 3, "layer_config": {QUERY: {"bits": 8}}}, "auto_round"),
    ],
)
def test_each_packing_gives_the_librarys_weights(settings, packing, tmp_path, monkeypatch):
    auto_round = pytest.importorskip("auto_round")
    monkeypatch.chdir(tmp_path)
    source = saved(small_model(), tmp_path / "float")
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    options = {"iters": 0, "disable_opt_rtn": True, "group_size": 32, "device_map": "cpu", "amp": False, **settings}
    auto_round.AutoRound(model, tiny_tokenizer(), **options).quantize_and_save(str(tmp_path / "packed"))
    folder = next((tmp_path / "packed").rglob("config.json")).parent
    assert json.loads((folder / "config.json").read_text())["quantization_config"]["packing_format"] == packing

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu").requires_grad_(False)
    ours, packed = read_weights(folder), {name: x for name, x in model.named_modules() if hasattr(x, "qweight")}
    assert ours.keys() == packed.keys() and QUERY in ours
    for name, weight in ours.items():  # the library's layer, on the identity, gives its weight
        theirs = packed[name](torch.eye(weight.shape[1], dtype=torch.float16)[None])[0].T.float()
        torch.testing.assert_close(weight, theirs, rtol=2**-10, atol=1e-6)
