"""GGUF files, as the gguf package reads and dequantizes them."""

import gguf
import pytest
import torch
import transformers
from checkpoints import small_model
from models import language_model, relative_error, tokens
from tokenizers import Tokenizer, pre_tokenizers, trainers
from tokenizers.models import BPE

import qcompile
from qcompile import Scheme

IDS, EXACT = tokens(), {"kernels": "reference", "exact_activations": True}


def byte_tokenizer():
    core = Tokenizer(BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.train_from_iterator(
        ["the cat sat on the mat"], trainers.BpeTrainer(special_tokens=["<end>"], show_progress=False)
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", chat_template="{{ messages }}"
    )


def rebuilt(file, model, architecture):
    """`model` with the file's weights. llama.cpp's Llama turns neighbouring channels, and transformers' two halves."""
    stored = {x.name: torch.tensor(gguf.dequantize(x.data, x.tensor_type)) for x in file.tensors}
    names = gguf.get_tensor_name_map(architecture, 1)
    for name, parameter in model.requires_grad_(False).named_parameters():
        value = stored.pop(names.get_name(name, try_suffixes=(".weight", ".bias")))
        if architecture is gguf.MODEL_ARCH.LLAMA and ("q_proj" in name or "k_proj" in name):
            heads = value.unflatten(0, (-1, model.config.head_dim))
            value = torch.cat([heads[:, 0::2], heads[:, 1::2]], 1).flatten(0, 1)
        parameter.copy_(value.T if ".c_" in name and value.ndim == 2 else value)
    return model, stored


def test_symmetric_codes_go_into_blocks_exactly(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    source = small_model(rope_parameters=rope | {"original_max_position_embeddings": 32})
    settings = {"overrides": {"down_proj": Scheme(5, None, symmetric=True)}, "ignore": "o_proj", "kernels": "reference"}
    model = qcompile.compile(source, Scheme(symmetric=True), target="gguf", tokenizer=byte_tokenizer(), **settings)
    model.export(tmp_path / "tiny.gguf", "gguf")
    file = gguf.GGUFReader(tmp_path / "tiny.gguf")
    assert {tensor.tensor_type.name for tensor in file.tensors} == {"Q4_0", "Q5_0", "Q8_0", "F32"}
    theirs, left = rebuilt(file, source, gguf.MODEL_ARCH.LLAMA)
    assert relative_error(theirs(IDS).logits, model(IDS).logits) < 1e-5
    assert list(left) == ["rope_freqs.weight"]
    assert left["rope_freqs.weight"][[0, -1]].tolist() == pytest.approx([1, 8])

    field = {name: x.contents() for name, x in file.fields.items()}
    assert (field["llama.attention.head_count_kv"], field["llama.rope.freq_base"]) == (2, 100)
    assert (field["tokenizer.ggml.pre"], field["tokenizer.chat_template"]) == ("gpt-2", "{{ messages }}")
    assert len(field["tokenizer.ggml.tokens"]) == source.config.vocab_size and "a t" in field["tokenizer.ggml.merges"]
    assert field["tokenizer.ggml.tokens"][field["tokenizer.ggml.eos_token_id"]] == "<end>"


def test_zero_points_become_offsets(tmp_path):
    source = small_model("qwen2")
    with pytest.warns(qcompile.QCompileWarning, match="no tokenizer"):
        model = qcompile.compile(source, method="hqq", rotate=("R1", "R2"), target="gguf", kernels="reference")
    with pytest.raises(qcompile.QCompileError, match=r"could not chat.*no tokenizer"):
        model.export(tmp_path / "out", "gguf")
    model.export(tmp_path / "out", "gguf", allow="no_vocabulary")
    file = gguf.GGUFReader(tmp_path / "out" / "model.gguf")
    assert {tensor.tensor_type.name for tensor in file.tensors} == {"Q4_1", "Q8_0", "F32"}
    theirs, left = rebuilt(file, source, gguf.MODEL_ARCH.QWEN2)
    assert not left and relative_error(theirs(IDS).logits, model(IDS).logits) < 3e-3


def test_k_quants_and_iq4_of_transposed_layers(tmp_path):
    source = language_model("gpt2", n_embd=256, n_layer=1, n_inner=288)
    source.generation_config.update(do_sample=True, temperature=0.7, top_k=20)
    overrides = {"c_attn": "IQ4_XS", "c_fc": "Q6_K"}
    model = qcompile.compile(source, overrides=overrides, target="gguf", tokenizer=byte_tokenizer(), **EXACT)
    model.export(path := tmp_path / "tiny.gguf", "gguf")
    file = gguf.GGUFReader(path)
    kinds = {x.name.split(".")[-2]: x.tensor_type.name for x in file.tensors if len(x.shape) > 1}
    tables = {"token_embd": "Q6_K", "position_embd": "F32"}
    assert kinds == tables | {"attn_qkv": "IQ4_XS", "attn_output": "Q4_K", "ffn_up": "Q6_K", "ffn_down": "IQ4_NL"}
    theirs, left = rebuilt(file, source, gguf.MODEL_ARCH.GPT2)
    assert not left and relative_error(theirs(IDS).logits, model(IDS).logits) < 1e-5

    loaded = qcompile.load(path, **EXACT)
    assert relative_error(loaded(IDS).logits, theirs(IDS).logits) < 1e-5
    assert [x.shape for x in loaded.report.layers] == [x.shape for x in model.report.layers]
    settings = loaded.generation_config
    assert (settings.do_sample, settings.temperature, settings.top_k) == (True, 0.7, 20)


def test_columns_that_llama_cpp_reorders_keep_their_codes(tmp_path):
    """The file has the value heads in another order, which would cut through the blocks of a K-quant."""
    sizes = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "layer_types": ["linear_attention"]}
    (source := small_model("qwen3_5_text", **sizes)).generation_config.eos_token_id = 7
    with pytest.warns(qcompile.QCompileWarning, match="no tokenizer"):
        model = qcompile.compile(source, "Q6_K", target="gguf", **EXACT)
    model.export(first := tmp_path / "first.gguf", "gguf", allow="no_vocabulary")
    loaded = qcompile.load(first, **EXACT)
    assert relative_error(loaded(IDS).logits, model(IDS).logits) < 1e-5
    assert loaded.generation_config.eos_token_id == [7]
    loaded.export(second := tmp_path / "second.gguf", "gguf", allow="no_vocabulary")
    before, after = ({x.name: x for x in gguf.GGUFReader(path).tensors} for path in (first, second))
    assert before.keys() == after.keys() and before["blk.0.ssm_out.weight"].tensor_type.name == "Q8_0"
    assert all((x.data == after[name].data).all() for name, x in before.items() if x.tensor_type.name != "F32")


def test_what_llama_cpp_would_run_differently_is_refused():
    with pytest.raises(qcompile.QCompileError, match="sliding_window=5"):
        qcompile.compile(small_model("mistral"), target="gguf")
