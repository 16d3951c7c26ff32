"""The table of GGUF's architectures, on float weights. Nothing is captured, so many cases take little time.

`benchmarks/gguf_families.py` compares every row with llama.cpp.
"""

import gguf
import numpy as np
import pytest
import torch
import transformers
from checkpoints import small_model
from gguf import GGMLQuantizationType as Type
from models import randomize, relative_error, tokens

import qcompile
from qcompile import QCompileError
from qcompile.formats.assets import Assets
from qcompile.formats.external.checkpoint import Checkpoint
from qcompile.formats.external.gguf.configs import describe
from qcompile.formats.external.gguf.file import open_gguf
from qcompile.formats.external.gguf.reader import parameters_of
from qcompile.formats.external.gguf.sampling import generation_settings
from qcompile.formats.external.skeleton import Skeleton
from qcompile.formats.external.writing import writer_for
from qcompile.ir.program import Constant

IDS, TWO = tokens(length=20), {"num_hidden_layers": 2}
DELTA = TWO | {"linear_key_head_dim": 16, "linear_value_head_dim": 16}


def rope(kind, **settings):
    scaled = {"factor": 8.0, "original_max_position_embeddings": 16} if kind != "linear" else {}
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0} | scaled | settings}


def written(model, path):
    constants = {x: Constant.of(x.detach()) for x in model.state_dict(keep_vars=True).values()}
    floats = {name: constants[x] for name, x in model.state_dict(keep_vars=True).items()}
    writer_for("gguf").write(Checkpoint({}, floats), Skeleton(model.config, model.dtype), Assets(), None, path)
    return path


def read_back(path):
    skeleton, parameters, _ = parameters_of(open_gguf(path))
    model = transformers.AutoModelForCausalLM.from_config(skeleton.model.config).eval()
    model.load_state_dict({name: x.floats(torch.float32).load() for name, x in parameters.items()}, strict=False)
    return model


def edited(path, keys=(), tensors=(), types=()):
    """A copy with other metadata and tensors, where `None` removes one. `types` says which to quantize."""
    file, copy = open_gguf(path), path.with_name("edited.gguf")
    metadata = {**file.metadata, **dict(keys)}
    writer = gguf.GGUFWriter(copy, metadata.pop("general.architecture"))
    for key, value in ((key, x) for key, x in metadata.items() if x is not None):
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, x in ({name: x.floats() for name, x in file.tensors.items()} | dict(tensors)).items():
        if x is not None:
            kind = dict(types).get(name, Type.F32)
            writer.add_tensor(name, gguf.quantize(np.asarray(x), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return copy


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return written(small_model(), tmp_path_factory.mktemp("gguf") / "llama.gguf")


@torch.no_grad()
def assert_same_logits(model, source):
    assert relative_error(model(IDS, use_cache=False).logits, source(IDS, use_cache=False).logits) < 1e-5


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("gemma2", TWO | {"attn_logit_softcapping": 50.0, "query_pre_attn_scalar": 256, "head_dim": 256}),
        ("bloom", {}),
        ("mamba", {}),
        ("lfm2", TWO),
        ("qwen3_5_text", DELTA | {"num_hidden_layers": 4, "layer_types": None, "head_dim": 32}),
    ],
)
def test_transformers_reads_what_is_written(family, settings, tmp_path):
    written(source := small_model(family, **settings), tmp_path / "model.gguf")
    vocabulary = {"tokenizer.ggml.tokens": ["a"] * source.config.vocab_size}
    file = edited(tmp_path / "model.gguf", vocabulary)
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name), source)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", rope("llama3", low_freq_factor=0.5, high_freq_factor=4.0)),
        ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=1.01)),  # which the factors do not determine
        ("llama", rope("linear", factor=3.0) | {"attention_bias": True, "mlp_bias": True}),
        ("llama", rope("longrope", short_factor=[1.5] * 8, long_factor=[4.0] * 8)),
        ("mistral", {"sliding_window": 128}),  # as long as the context
        ("qwen2", rope("yarn", attention_factor=1.5)),
        ("gemma3_text", TWO | {"layer_types": ["full_attention", "sliding_attention"], "final_logit_softcapping": 2.0}),
        ("gpt2", {"n_inner": 80}),
        ("gpt_neox", {"use_parallel_residual": False}),
        ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
        ("qwen3_next", DELTA),
        ("granitemoehybrid", TWO | {"mamba_n_heads": 8, "mamba_n_groups": 1, "logits_scaling": 3}),
        ("deepseek_v3", TWO | rope("yarn", mscale=0.7, mscale_all_dim=0.7)),
        ("gpt_oss", TWO | rope("yarn") | {"num_local_experts": 4, "head_dim": 16, "sliding_window": 5}),
    ],
)
def test_a_model_survives_the_round_trip(family, settings, tmp_path):
    source = small_model(family, **settings)
    assert_same_logits(read_back(written(source, tmp_path / "model.gguf")), source)


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("llama", {"hidden_act": "relu"}, "hidden_act='relu', and llama.cpp would apply 'silu'"),
        ("llama", {"is_causal": False}, "is_causal=False"),
        ("llama", rope("dynamic"), "'rope_type': 'dynamic'"),
        ("qwen2", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0), "'rope_type': 'llama3'"),
        ("qwen2", rope("yarn", truncate=False), "{'truncate': False}, and llama.cpp would apply {'truncate': True}"),
        ("qwen2", {"head_dim": 32}, "head_dim=32"),
        ("qwen3", {"attention_bias": True}, "attention_bias=True"),
        ("qwen3_moe", {}, "norm_topk_prob=False"),
        ("phi3", {"sliding_window": 5}, "sliding_window=5"),
        ("gemma2", TWO | {"query_pre_attn_scalar": 20}, "query_pre_attn_scalar=20, and llama.cpp would apply 16"),
        ("gemma2", TWO | {"final_logit_softcapping": None}, "final_logit_softcapping=None"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx=True"),
        ("smollm3", {"no_rope_layer_interval": 1}, r"no_rope_layers=\[0\]"),
        ("mamba2", {"num_heads": 8, "n_groups": 2}, "n_groups=2"),
        ("opt", {}, "of type 'opt'"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_refused(family, settings, cause):
    with pytest.raises(QCompileError, match=cause):
        describe(small_model(family, **settings))


def test_the_language_model_of_a_vision_language_model(tmp_path):
    def llava(family):
        tower = transformers.CLIPVisionConfig(hidden_size=24, intermediate_size=8, num_hidden_layers=1)
        config = transformers.LlavaConfig(text_config=small_model(family).config, vision_config=tower)
        return randomize(transformers.LlavaForConditionalGeneration(config))

    source = llava("llama")
    assert_same_logits(read_back(written(source, tmp_path / "model.gguf")), source)
    with pytest.raises(QCompileError, match=r"logit_scale=0\.0625, which LlavaForConditionalGeneration does not"):
        describe(llava("cohere"))


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"general.architecture": "rwkv9"}, {}, "its architecture is 'rwkv9'"),
        ({"llama.attention.max_alibi_bias": 8.0}, {}, "max_alibi_bias = 8.0, which qcompile would not apply"),
        ({"llama.attention.causal": False}, {}, "llama.attention.causal is False"),
        ({"llama.rope.dimension_count": 8}, {}, "dimension_count = 8, where the rest implies 16"),
        ({"llama.rope.scaling.type": "novel"}, {}, "'novel'"),
        ({"llama.rope.freq_base": float("nan")}, {}, "freq_base is nan"),
        ({"llama.block_count": 4000}, {}, "gives 4000 layers, and it has 1"),
        ({"llama.embedding_length": 2**30}, {}, "embedding_length is 1073741824"),
        ({"llama.feed_forward_length": 2**20}, {}, r"ffn_gate.weight has shape \[128, 64\]"),
        ({"llama.attention.head_count": None}, {}, "lacks llama.attention.head_count"),
        ({"llama.attention.head_count_kv": 3}, {}, "does not divide"),
        ({}, {"blk.0.attn_k.weight": None}, "lacks .*blk.0.attn_k.weight"),
        ({}, {"blk.0.attn_q_norm.weight": torch.ones(16)}, "attn_q_norm.weight, which qcompile has no place for"),
        ({}, {"rope_freqs.weight": torch.zeros(8)}, "8 positive factors"),
    ],
)
def test_a_file_that_says_more_or_less_is_refused_by_name(llama, keys, tensors, cause):
    with pytest.raises(QCompileError, match=cause):
        qcompile.load(edited(llama, keys, tensors))


def test_stacked_tensors_and_drafting_layers(llama):
    parts = {f"blk.0.attn_{x}.weight": None for x in "qkv"}
    stack = torch.cat([open_gguf(llama).tensors[name].floats() for name in parts])
    tensors = parts | {"blk.0.attn_qkv.weight": stack, "blk.1.nextn.enorm.weight": torch.ones(64)}
    file = edited(llama, {"llama.block_count": 2, "llama.nextn_predict_layers": 1}, tensors)
    assert_same_logits(read_back(file), small_model())
    assert parameters_of(open_gguf(file))[2] == ["blk.1.nextn.enorm.weight"]


def test_halves_beside_quantized_tensors_are_reported(llama):
    file = edited(llama, types={"token_embd.weight": Type.F16, "blk.0.ffn_up.weight": Type.Q8_0})
    skipped = qcompile.load(file, kernels="reference").report.skipped
    assert any("16 bits" in skip.what and "token_embd.weight" in skip.what for skip in skipped)


@pytest.mark.parametrize("types", [(Type.Q4_0, Type.Q4_0), (Type.Q4_0, Type.Q5_1), (Type.MXFP4, Type.Q8_0)])
def test_the_gates_and_ups_of_experts_join_exactly(types, tmp_path):
    names = "blk.0.ffn_gate_exps.weight", "blk.0.ffn_up_exps.weight"
    path = edited(written(small_model("mixtral"), tmp_path / "model.gguf"), types=dict(zip(names, types, strict=True)))
    theirs = {x.name: torch.tensor(gguf.dequantize(x.data, x.tensor_type)) for x in gguf.GGUFReader(path).tensors}
    parameter = parameters_of(open_gguf(path))[1]["model.layers.0.mlp.experts.gate_up_proj"]
    weight = parameter.layer.weight
    assert weight.load().encoding == weight.format and bool(parameter.problem(True)) == (types[0] != types[1])
    torch.testing.assert_close(weight.float(), torch.cat([theirs[name] for name in names], 1).flatten(0, 1))


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({"temp": 0.6000000238, "top_k": -1}, {"do_sample": True, "temperature": 0.6, "top_k": 0}),
        ({"temp": 0.0, "top_p": 0.9, "penalty_repeat": 1.25}, {"repetition_penalty": 1.25}),
        ({"top_p": 1.5}, {"do_sample": True, "top_p": 1.0}),
        ({}, {}),
    ],
)
def test_sampling_settings(stated, expected):
    assert generation_settings({f"general.sampling.{key}": x for key, x in stated.items()}) == expected
