"""The table of what GGUF's architectures are in transformers. Both the reader and the writer follow it.

A row describes llama.cpp's graph: with its rules read, and the config class's defaults for the rest, the class computes
what llama.cpp does. `benchmarks/gguf_families.py` checks that for each row. A model or a file takes the first row that
fits it. The names of keys and tensors come from the `gguf` package.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from gguf import ExpertGatingFuncType, Keys

from qcompile.formats.external.gguf import transforms as t
from qcompile.formats.external.gguf.rope import Rope
from qcompile.formats.external.gguf.rules import (
    LINEAR,
    Always,
    Depth,
    Equal,
    Fixed,
    Has,
    HeadsByKind,
    HeadSize,
    Inputs,
    KeyHeads,
    Latents,
    Noted,
    OrZero,
    Pattern,
    Product,
    QueryScale,
    Repeats,
    Rule,
    Same,
    SharedKeys,
    Switch,
    Unused,
)


@dataclass(frozen=True)
class Family:
    arch: str  # llama.cpp's name
    types: str  # transformers' model types. A file is read as the first
    rules: tuple[Rule, ...]
    transforms: Mapping[str, t.Transform] = field(default_factory=dict)  # by a pattern for the start of a role
    head: Literal["tied", "own", "either"] = "either"  # whether llama.cpp takes the embedding table for it
    unchecked: str = ""  # the fields that have no effect, or none but on shapes that the rules state

    @property
    def model_type(self) -> str:
        return self.types.split()[0]


NAMES = {  # by the end of a parameter's name, for those that the package lacks or gives no suffix
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "shared_mlp.input_linear.weight": "ffn_gate_up_shexp.weight",
    "router.weight": "ffn_gate_inp.weight",
    "e_score_correction_bias": "exp_probs_b.bias",
    "expert_bias": "exp_probs_b.bias",
    "dt_bias": "ssm_dt.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "sinks": "attn_sinks.weight",
}
TRANSFORMS = {  # of every family
    "ssm_a$": t.MINUS_EXP,
    r"(ssm_conv1d|shortconv\.conv|ffn_gate_inp_shexp)\.weight": t.SQUEEZED,
    "ffn_gate_up_exps": t.halves("ffn_gate_exps", "ffn_up_exps"),
    "ffn_gate_up_shexp": t.halves("ffn_gate_shexp", "ffn_up_shexp"),
}
STACKS = {  # llama.cpp's converter may store these parts as one tensor
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}

_LLM, _ATTENTION, _SSM = Keys.LLM, Keys.Attention, Keys.SSM
_ANY = (Depth(), Same(_LLM.EMBEDDING_LENGTH, "hidden_size"), Always(_ATTENTION.CAUSAL, True, True))
_CONTEXT, _HEADS = (
    Same(_LLM.CONTEXT_LENGTH, "max_position_embeddings"),
    Same(_ATTENTION.HEAD_COUNT, "num_attention_heads"),
)
_ENDLESS = Unused(_LLM.CONTEXT_LENGTH, 2**20)
_HEAD_SIZES = (Repeats(_ATTENTION.KEY_LENGTH, "head_dim"), Repeats(_ATTENTION.VALUE_LENGTH, "head_dim"))
_ATTENDS = (*_ANY, _CONTEXT, _HEADS, *_HEAD_SIZES)
_MLP, _RMS = (
    Same(_LLM.FEED_FORWARD_LENGTH, "intermediate_size"),
    Same(_ATTENTION.LAYERNORM_RMS_EPS, "rms_norm_eps", float),
)
_DECODER = (*_ATTENDS, KeyHeads(), _MLP)
_LLAMA = (*_DECODER, _RMS, HeadSize())
_ANY_ROPE, _QKV_BIAS = Rope(factors=True, long_rope=True), Has("attention_bias", "attn_q.bias")
_BIASES = (_QKV_BIAS, Has("mlp_bias", "ffn_up.bias"))
_WINDOW, _NO_WINDOW = Same(_ATTENTION.SLIDING_WINDOW, "sliding_window"), Fixed({"sliding_window": None})
_FINAL_CAP = Same(_LLM.FINAL_LOGIT_SOFTCAPPING, "final_logit_softcapping", float, None)

_EXPERTS = (Same(_LLM.EXPERT_COUNT, "num_local_experts"), Same(_LLM.EXPERT_USED_COUNT, "num_experts_per_tok"))
_SMALL_EXPERTS = (
    *(Same(_LLM.EXPERT_COUNT, "num_experts"), _EXPERTS[1]),
    Inputs(_LLM.EXPERT_FEED_FORWARD_LENGTH, "moe_intermediate_size", tensor="ffn_down_exps.weight"),
)
_SHARED = Same(_LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH, "shared_expert_intermediate_size")
_QWEN3_MIXTURE = (*_LLAMA, Rope(), *_SMALL_EXPERTS, Fixed({"norm_topk_prob": True}))
_SIGMOID, _SOFTMAX = int(ExpertGatingFuncType.SIGMOID), int(ExpertGatingFuncType.SOFTMAX)
_ROUTED = (
    *(Same(_LLM.EXPERT_COUNT, "n_routed_experts"), *_SMALL_EXPERTS[1:]),
    Same(_LLM.EXPERT_SHARED_COUNT, "n_shared_experts", int, 0),
    Same(_LLM.LEADING_DENSE_BLOCK_COUNT, "first_k_dense_replace", int, 0),
    Same(_LLM.EXPERT_WEIGHTS_SCALE, "routed_scaling_factor", float, 1.0),
)
_IN_GROUPS = (
    Same(_LLM.EXPERT_WEIGHTS_NORM, "norm_topk_prob", bool, False),
    Same(_LLM.EXPERT_GROUP_COUNT, "n_group", int, 1),
    Same(_LLM.EXPERT_GROUP_USED_COUNT, "topk_group", int, 1),
)
_DEEPSEEK = (
    *(*_ANY, _CONTEXT, _HEADS, _MLP, _RMS, Latents(), Rope(scales_scores=True), *_ROUTED),
    OrZero(_ATTENTION.Q_LORA_RANK, "q_lora_rank", int, None),
    Same(_ATTENTION.KV_LORA_RANK, "kv_lora_rank"),
)
_DELTA_RULE = (
    *(*_ATTENDS, KeyHeads(), _RMS, HeadSize()),
    Pattern(4, LINEAR, "{arch}.attention.recurrent_layers", _LLM.FULL_ATTENTION_INTERVAL),
    Same(_SSM.CONV_KERNEL, "linear_conv_kernel_dim"),
    Same(_SSM.STATE_SIZE, "linear_key_head_dim"),
    Same(_SSM.GROUP_COUNT, "linear_num_key_heads"),
    Same(_SSM.TIME_STEP_RANK, "linear_num_value_heads"),
    Product(_SSM.INNER_SIZE, "linear_value_head_dim", "linear_num_value_heads"),
    Equal("linear_value_head_dim", "linear_key_head_dim"),
)
_GRANITE = (
    *(_RMS, _QKV_BIAS),
    Same(_LLM.LOGIT_SCALE, "logits_scaling", float, 1.0),
    Same(_LLM.RESIDUAL_SCALE, "residual_multiplier", float, 1.0),
    Same(_LLM.EMBEDDING_SCALE, "embedding_multiplier", float, 1.0),
    Same(_ATTENTION.SCALE, "attention_multiplier", float),
)
_GRANITE_SHARED = Same(_LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH, "shared_intermediate_size")
_GRANITE_HYBRID = (
    *(*_ATTENDS, KeyHeads(other=LINEAR), *_GRANITE, Rope(factors=True)),
    Switch(Keys.Rope.SCALING_FINETUNED, "position_embedding_type", ("nope", "rope")),
    Same(_SSM.CONV_KERNEL, "mamba_d_conv"),
    Same(_SSM.STATE_SIZE, "mamba_d_state"),
    Same(_SSM.TIME_STEP_RANK, "mamba_n_heads"),
    Product(_SSM.INNER_SIZE, "mamba_d_head", "mamba_n_heads"),
    Always(_SSM.GROUP_COUNT, 1),  # with more, llama.cpp's norm is by group, and transformers' is not
    Has("mamba_conv_bias", "ssm_conv1d.bias"),
)
# The converter gives these to a hybrid's class that has attention in every layer.
_NO_SCAN = tuple(
    map(Unused, (_SSM.CONV_KERNEL, _SSM.STATE_SIZE, _SSM.TIME_STEP_RANK, _SSM.INNER_SIZE, _SSM.GROUP_COUNT))
)
_SCANS = (
    *(*_ANY, _ENDLESS, Same(_SSM.CONV_KERNEL, "conv_kernel"), Same(_SSM.STATE_SIZE, "state_size")),
    Same(_ATTENTION.LAYERNORM_RMS_EPS, "layer_norm_epsilon", float),
)
_MAMBA = (*_SCANS, Repeats(_SSM.INNER_SIZE, "intermediate_size"), Same(_SSM.TIME_STEP_RANK, "time_step_rank"))
_LFM2 = (
    *(*_ATTENDS, KeyHeads(other="conv"), Rope(), Same(Keys.ShortConv.L_CACHE, "conv_L_cache")),
    Same(_ATTENTION.LAYERNORM_RMS_EPS, "norm_eps", float),
)
_FALCON = (
    *(*_ATTENDS, Rope(), Same(_LLM.FEED_FORWARD_LENGTH, "ffn_hidden_size")),
    Same(_ATTENTION.LAYERNORM_EPS, "layer_norm_epsilon", float),
)
_EPS = Same(_ATTENTION.LAYERNORM_EPS, "layer_norm_eps", float)

_PICTURES = (Unused(Keys.Rope.DIMENSION_SECTIONS), Unused(_LLM.NUM_DEEPSTACK_LAYERS))

_PAIRED = {r"attn_[qk]\.": t.PAIRS_TOGETHER}
_PLUS_ONE = {r"(?!ssm_).*norm\.weight": t.PLUS_ONE}
_FUSED = {"attn_qkv": t.QUERIES_FIRST}
_BY_HEAD = {"ssm_[ad]$": t.AS_COLUMN}
_IN_TURNS = _PLUS_ONE | {
    "attn_qkv|attn_gate|ssm_(a|beta|dt|conv1d)": t.VALUES_IN_TURNS,
    "ssm_out": t.READS_VALUES_IN_TURNS,
}

FAMILIES = (
    Family("llama", "llama mistral", (*_LLAMA, _ANY_ROPE, *_BIASES), _PAIRED),
    Family("llama", "mixtral", (*_LLAMA, _ANY_ROPE, *_EXPERTS), _PAIRED),
    Family("mistral3", "mistral", (*_LLAMA, _ANY_ROPE, _NO_WINDOW), _PAIRED),
    Family(
        "mistral3",
        "ministral3",
        (*_LLAMA, Rope(more={"llama_4_scaling_beta": _ATTENTION.TEMPERATURE_SCALE})),
        _PAIRED,
    ),
    Family("smollm3", "smollm3", (*_LLAMA, Rope(), Unused("{arch}.attention.rope_pattern")), _PAIRED),
    Family("arcee", "arcee", (*_LLAMA, Rope(factors=True)), _PAIRED),
    Family("ernie4_5", "ernie4_5", (*_LLAMA, Rope())),
    Family("seed_oss", "seed_oss", (*_LLAMA, Rope(), _QKV_BIAS)),
    Family("qwen2", "qwen2 qwen2_vl_text qwen2_5_vl_text", (*_DECODER, _RMS, Rope())),
    Family("qwen2vl", "qwen2", (*_DECODER, _RMS, Rope(), *_PICTURES)),
    Family("qwen3", "qwen3 qwen3_vl_text", (*_LLAMA, Rope())),
    Family("qwen3vl", "qwen3", (*_LLAMA, Rope(), *_PICTURES)),
    Family(
        "qwen2moe",
        "qwen2_moe",
        (*_DECODER, _RMS, Rope(), *_SMALL_EXPERTS, _SHARED, Has("qkv_bias", "attn_q.bias")),
        head="own",
    ),
    Family("qwen3moe", "qwen3_moe qwen3_vl_moe_text", _QWEN3_MIXTURE),
    Family("qwen3vlmoe", "qwen3_moe", (*_QWEN3_MIXTURE, *_PICTURES)),
    Family(
        "qwen3next",
        "qwen3_next",
        (*_DELTA_RULE, _MLP, Rope(partial=True), *_SMALL_EXPERTS, _SHARED),
        _PLUS_ONE | {r"ssm_in\.": t.WITHOUT_GATES},
    ),
    Family("qwen35", "qwen3_5_text", (*_DELTA_RULE, _MLP, Rope(partial=True, sections=True)), _IN_TURNS),
    Family(
        "qwen35moe",
        "qwen3_5_moe_text",
        (*_DELTA_RULE, Unused(_LLM.FEED_FORWARD_LENGTH), Rope(partial=True, sections=True), *_SMALL_EXPERTS, _SHARED),
        _IN_TURNS,
        unchecked="intermediate_size",
    ),
    Family("gemma", "gemma", (*_LLAMA, Rope()), _PLUS_ONE, "tied"),
    Family(
        "gemma2",
        "gemma2",
        (
            *(*_LLAMA, Rope(), Pattern(2), QueryScale("query_pre_attn_scalar", 46)),
            Same(_ATTENTION.SLIDING_WINDOW, "sliding_window", int, 4096),
            Same(_LLM.ATTN_LOGIT_SOFTCAPPING, "attn_logit_softcapping", float, 50.0),
            Same(_LLM.FINAL_LOGIT_SOFTCAPPING, "final_logit_softcapping", float, 30.0),
        ),
        _PLUS_ONE,
        "tied",
    ),
    Family(
        "gemma3",
        "gemma3_text",
        (*_LLAMA, Rope(sliding="own"), _WINDOW, Pattern(6), QueryScale("query_pre_attn_scalar", 62), _FINAL_CAP),
        _PLUS_ONE,
    ),
    Family(
        "gemma4",
        "gemma4_text",
        (
            *(*_ATTENDS, _RMS, _WINDOW, Pattern(0), HeadsByKind(), SharedKeys()),
            Rope(factors=True, needs_factors=True, sliding="own"),
            *(_FINAL_CAP, Equal("vocab_size_per_layer_input", "vocab_size")),
            Same(_LLM.EMBD_LENGTH_PER_LAYER_INP, "hidden_size_per_layer_input", int, 0),
            Has("enable_moe_block", "ffn_gate_inp.weight"),
            Same(_LLM.EXPERT_COUNT, "num_experts", int, None),
            Same(_LLM.EXPERT_USED_COUNT, "top_k_experts", int, None),
            Same(_LLM.EXPERT_FEED_FORWARD_LENGTH, "moe_intermediate_size", int, None),
        ),
        unchecked="attention_k_eq_v use_double_wide_mlp",
    ),
    Family("phi2", "phi", (*_DECODER, _EPS, Rope(partial=True)), head="own"),
    Family(
        "phi3",
        "phi3",
        (
            *(*_DECODER, _RMS, Rope(long_rope=True, partial=True)),
            Same(Keys.Rope.SCALING_ORIG_CTX_LEN, "original_max_position_embeddings", int, 4096),
            Noted(_ATTENTION.SLIDING_WINDOW, "sliding_window", int, None),
        ),
    ),
    Family(
        "gpt2",
        "gpt2",
        (
            *(*_ATTENDS, Repeats(_ATTENTION.HEAD_COUNT_KV, "num_attention_heads")),
            Inputs(_LLM.FEED_FORWARD_LENGTH, "n_inner"),
            Same(_ATTENTION.LAYERNORM_EPS, "layer_norm_epsilon", float),
        ),
        {r"(attn_qkv|attn_output|ffn_up|ffn_down)\.weight": t.TRANSPOSED},
        unchecked="n_inner",
    ),
    Family(
        "gptneox",
        "gpt_neox",
        (*_ATTENDS, _MLP, _EPS, Rope(partial=True), Same(_LLM.USE_PARALLEL_RESIDUAL, "use_parallel_residual", bool)),
        _FUSED,
        "own",
    ),
    Family(
        "bloom",
        "bloom",
        (
            *(*_ANY, _ENDLESS, _HEADS, Repeats(_ATTENTION.HEAD_COUNT_KV, "num_attention_heads")),
            Inputs(_LLM.FEED_FORWARD_LENGTH, "n_inner"),
            Same(_ATTENTION.LAYERNORM_EPS, "layer_norm_epsilon", float),
        ),
        _FUSED,
    ),
    Family("falcon", "falcon", (*_FALCON, Always(_ATTENTION.HEAD_COUNT_KV, 1)), unchecked="num_kv_heads"),
    Family(
        "falcon",
        "falcon",
        (
            *(*_FALCON, KeyHeads("num_kv_heads"), Fixed({"new_decoder_architecture": True})),
            Has("num_ln_in_parallel_attn", "attn_norm_2.weight", (1, 2)),
        ),
        _FUSED,
        unchecked="multi_query",
    ),
    Family("starcoder2", "starcoder2", (*_DECODER, Rope(), Same(_ATTENTION.LAYERNORM_EPS, "norm_epsilon", float))),
    Family(
        "stablelm",
        "stablelm",
        (
            *(*_DECODER, _EPS, Rope(partial=True), Has("use_qkv_bias", "attn_q.bias")),
            Has("use_parallel_residual", "ffn_norm.weight", (True, False)),
        ),
        head="own",
    ),
    Family(
        "nemotron",
        "nemotron",
        (*_DECODER, HeadSize(), Rope(partial=True), *_BIASES, Same(_ATTENTION.LAYERNORM_EPS, "norm_eps", float)),
        _PLUS_ONE,
        "own",
    ),
    Family(
        "olmo",
        "olmo",
        (
            *_DECODER,
            Rope(),
            Always(_ATTENTION.LAYERNORM_EPS, 1e-5),
            Same(_ATTENTION.CLAMP_KQV, "clip_qkv", float, None),
        ),
        _PAIRED,
    ),
    Family("olmo2", "olmo2", (*_DECODER, _RMS, Rope()), head="own"),
    Family("olmo2", "olmo3", (*_DECODER, _RMS, Rope(sliding="same"), _WINDOW, Pattern(4)), head="own"),
    Family("olmoe", "olmoe", (*_DECODER, _RMS, Rope(), *_SMALL_EXPERTS[:2]), head="own"),
    Family(
        "granite",
        "granite",
        (
            *(*_DECODER, *_GRANITE, _ANY_ROPE, _BIASES[1], Always(Keys.Rope.SCALING_FINETUNED, True, True)),
            *(*_NO_SCAN, Unused(_LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH)),
        ),
        _PAIRED,
    ),
    Family("granitemoe", "granitemoe granitemoeshared", (*_DECODER, *_GRANITE, _ANY_ROPE, *_EXPERTS), _PAIRED),
    Family("granitemoe", "granitemoeshared", (*_DECODER, *_GRANITE, _ANY_ROPE, *_EXPERTS, _GRANITE_SHARED), _PAIRED),
    Family(
        "granitehybrid",
        "granitemoehybrid",
        (
            *(*_GRANITE_HYBRID, Always(_LLM.EXPERT_COUNT, 0, 0), Fixed({"num_local_experts": 0})),
            *(Same(_LLM.FEED_FORWARD_LENGTH, "shared_intermediate_size"), Unused(_GRANITE_SHARED.key)),
        ),
        _PAIRED
        | _BY_HEAD
        | {"ffn_gate_up_shexp": t.halves("ffn_gate", "ffn_up"), "ffn_down_shexp": t.named("ffn_down")},
        unchecked="intermediate_size num_experts_per_tok",
    ),
    Family(
        "granitehybrid", "granitemoehybrid", (*_GRANITE_HYBRID, _MLP, *_EXPERTS, _GRANITE_SHARED), _PAIRED | _BY_HEAD
    ),
    Family(
        "command-r", "cohere", (*_DECODER, _EPS, Rope(), Same(_LLM.LOGIT_SCALE, "logit_scale", float, 1.0)), head="tied"
    ),
    Family(
        "cohere2",
        "cohere2",
        (*_DECODER, _EPS, Rope(), _WINDOW, Pattern(4), Same(_LLM.LOGIT_SCALE, "logit_scale", float)),
        head="tied",
    ),
    Family("glm4", "glm4", (*_LLAMA, Rope(partial=True), _QKV_BIAS)),
    Family(
        "glm4moe",
        "glm4_moe",
        (
            *(*_LLAMA, Rope(partial=True), _QKV_BIAS, Has("use_qk_norm", "attn_q_norm.weight")),
            *(*_ROUTED, *_IN_GROUPS, Always(_LLM.EXPERT_GATING_FUNC, _SIGMOID, _SIGMOID)),
        ),
    ),
    Family(
        "minimax-m2",
        "minimax_m2",
        (
            *(*_LLAMA, Rope(partial=True), *_EXPERTS, Always(_LLM.EXPERT_GATING_FUNC, _SIGMOID)),
            Repeats(_LLM.EXPERT_FEED_FORWARD_LENGTH, "intermediate_size"),
        ),
        head="own",
    ),
    Family(
        "deepseek2",
        "deepseek_v2",
        (*_DEEPSEEK, Always(_LLM.EXPERT_GATING_FUNC, _SOFTMAX, _SOFTMAX)),
        {"attn_kv_b": t.KEYS_AND_VALUES},
        unchecked="n_group topk_group",
    ),
    Family(
        "deepseek2",
        "deepseek_v3",
        (*_DEEPSEEK, *_IN_GROUPS, Always(_LLM.EXPERT_GATING_FUNC, _SIGMOID, _SOFTMAX)),
        {"attn_kv_b": t.KEYS_AND_VALUES},
    ),
    Family(
        "gpt-oss",
        "gpt_oss",
        (
            *_LLAMA,
            Rope(),
            _WINDOW,
            Pattern(2),
            *_EXPERTS,
            Repeats(_LLM.EXPERT_FEED_FORWARD_LENGTH, "intermediate_size"),
        ),
        {r"ffn_(gate_up|down)_exps\.weight": t.TRANSPOSED, "ffn_gate_up": t.EVEN_ROWS_FIRST},
        "own",
    ),
    Family(
        "lfm2",
        "lfm2",
        (*_LFM2, Inputs(_LLM.FEED_FORWARD_LENGTH, "intermediate_size"), Fixed({"block_auto_adjust_ff_dim": False})),
        unchecked="intermediate_size block_auto_adjust_ff_dim block_ffn_dim_multiplier block_multiple_of",
    ),
    Family(
        "lfm2moe",
        "lfm2_moe",
        (
            *(*_LFM2, _MLP, *_SMALL_EXPERTS, Always(_LLM.EXPERT_GATING_FUNC, _SIGMOID)),
            Same(_LLM.LEADING_DENSE_BLOCK_COUNT, "num_dense_layers", int, 0),
        ),
    ),
    Family("mamba", "mamba", (*_MAMBA, Always(_SSM.DT_B_C_RMS, False, False))),
    Family("mamba", "falcon_mamba", (*_MAMBA, Always(_SSM.DT_B_C_RMS, True, False))),
    Family(
        "mamba2",
        "mamba2",
        (
            *(*_SCANS, Same(_SSM.TIME_STEP_RANK, "num_heads"), Product(_SSM.INNER_SIZE, "head_dim", "num_heads")),
            *(Always(_SSM.GROUP_COUNT, 1), Fixed({"n_groups": 1})),
        ),
        _BY_HEAD,
        unchecked="time_step_rank",
    ),
)
