"""An export's config and tokenizer, as readers see them that know only transformers 4's names."""

import copy
import json

import pytest
import torch
import transformers
from checkpoints import small_model
from models import relative_error, tokens
from tokenizer import tiny_tokenizer

import qcompile
from qcompile.formats.assets import Assets
from qcompile.formats.external import config

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 16}
LONG = {"rope_type": "longrope", "short_factor": [1.5] * 4, "long_factor": [3.0] * 4, "partial_rotary_factor": 0.5}
BY_LAYER = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 300.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
}
ROPES = {
    "llama": {"rope_parameters": LLAMA3 | {"rope_theta": 500_000.0}},
    "qwen2": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 50.0}},
    "phi": {"rope_parameters": {"rope_theta": 50.0, "partial_rotary_factor": 0.25}},
    "phi3": {"rope_parameters": LONG | {"rope_theta": 50.0}, "original_max_position_embeddings": 32},
    "gpt_neox": {"rope_parameters": {"rope_theta": 50.0, "partial_rotary_factor": 0.5}},
    "gemma3_text": {"rope_parameters": BY_LAYER, "num_hidden_layers": 2},
}


def older(settings):
    """Version 5 reads the older names when the newer are absent."""
    settings = {key: x for key, x in copy.deepcopy(settings).items() if key not in ("rope_parameters", "dtype")}
    return transformers.AutoConfig.for_model(**settings)


@pytest.mark.parametrize("family", ROPES)
def test_the_older_names_alone_give_the_same_logits(family):
    model = small_model(family, **ROPES[family]).requires_grad_(False)
    written = config.portable(Assets.of(model).json("config.json"))
    twin = transformers.AutoModelForCausalLM.from_config(older(written)).eval().requires_grad_(False)
    twin.load_state_dict(model.state_dict())
    assert torch.equal(twin(tokens()).logits, model(tokens()).logits)
    assert family != "phi3" or written["rope_scaling"].keys() == {"type", "short_factor", "long_factor"}


def test_inner_configs_have_them_too_and_what_they_cannot_say_is_warned_of():
    nested = transformers.Gemma3Config(text_config={"rope_parameters": BY_LAYER})
    text = config.portable(json.loads(nested.to_json_string()))["text_config"]
    assert (text["rope_theta"], text["rope_local_base_freq"], text["rope_scaling"]["factor"]) == (300, 20, 8)
    nested.text_config.rope_parameters["sliding_attention"] = BY_LAYER["full_attention"]
    with pytest.warns(qcompile.QCompileWarning, match="Only transformers 5"):
        config.portable(json.loads(nested.to_json_string()))


def test_an_export_has_them(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["~"]})
    model = qcompile.compile(small_model(**ROPES["llama"]), "float", tokenizer=tokenizer, kernels="reference")
    model.export(tmp_path, "dense")
    written = json.loads((tmp_path / "config.json").read_text())
    assert (written["rope_theta"], written["torch_dtype"], written["tie_word_embeddings"]) == (500_000, "float32", True)
    for settings in (older(written), None):
        theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, config=settings).requires_grad_(False)
        assert relative_error(theirs(tokens()).logits, model(tokens()).logits) < 1e-5

    written = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert written["tokenizer_class"] == "PreTrainedTokenizerFast" and "extra_special_tokens" not in written
    assert written["add_bos_token"] and written["chat_template"] == tokenizer.chat_template
    loaded = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert loaded("a~b") == tokenizer("a~b") and loaded.all_special_tokens == tokenizer.all_special_tokens
