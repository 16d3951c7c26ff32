"""GGUF files, as the gguf package reads and dequantizes them."""

import gguf
import pytest
import torch
import transformers
from checkpoints import small_model
from models import relative_error, tokens
from tokenizers import Tokenizer, pre_tokenizers, trainers
from tokenizers.models import BPE

import qcompile
from qcompile import Scheme

IDS = tokens()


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
        parameter.copy_(value)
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


@pytest.mark.parametrize(("family", "cause"), [("mistral", "sliding_window=5"), ("opt", "of type 'opt'")])
def test_what_llama_cpp_would_run_differently_is_refused(family, cause):
    with pytest.raises(qcompile.QCompileError, match=cause):
        qcompile.compile(small_model(family), target="gguf")
