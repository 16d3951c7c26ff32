"""Small models of many families. Gains, biases and embedding means are random: the initial values hide most faults."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn

VOCABULARY = 101

_COMMON = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = _COMMON | {
    "hidden_size": 48,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
}
_GROUPED = _DECODER | {"num_key_value_heads": 2}
_ALTERNATING = {"head_dim": 16, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}

FAMILIES = {
    "llama": _GROUPED | {"head_dim": 16, "tie_word_embeddings": True},
    "mistral": _GROUPED | {"sliding_window": 5},
    "qwen2": _GROUPED,
    "qwen3": _GROUPED | {"head_dim": 16},
    "gemma2": _GROUPED | _ALTERNATING | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "gemma3_text": _GROUPED | _ALTERNATING | {"query_pre_attn_scalar": 16},
    "phi3": _GROUPED,
    "olmo2": _GROUPED,
    "opt": _DECODER | {"ffn_dim": 96, "word_embed_proj_dim": 48},
    "gpt_neox": _DECODER | {"hidden_size": 64},
    "gpt2": _COMMON | {"n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 128},
}
_STATE = {"chunk_size": 8}
_DELTA = (
    _GROUPED
    | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 12, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
)
OTHER_FAMILIES = {
    "mixtral": _GROUPED | {"num_local_experts": 4},
    "qwen3_moe": _GROUPED | {"head_dim": 16, "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40},
    "phimoe": _GROUPED | {"num_local_experts": 4},
    "deepseek_v3": _DECODER
    | {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
    | {"v_head_dim": 8, "first_k_dense_replace": 1, "moe_intermediate_size": 32, "n_routed_experts": 8}
    | {"n_group": 2, "topk_group": 1, "num_experts_per_tok": 2},
    "mamba2": _DECODER | _STATE | {"num_heads": 6, "head_dim": 16, "n_groups": 1, "state_size": 8},
    "mamba": _DECODER | {"state_size": 8},
    "lfm2": _GROUPED | {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": _DELTA,
    "qwen3_next": _DELTA
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    "granitemoehybrid": _GROUPED
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 32}
    | {"mamba_n_heads": 6, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 2, "mamba_chunk_size": 8},
    "recurrent_gemma": _GROUPED | {"lru_width": 48, "head_dim": 12, "block_types": ["recurrent", "attention"]},
    "zamba2": _DECODER
    | _STATE
    | {"num_hidden_layers": 3, "n_mamba_heads": 4, "mamba_d_state": 8, "adapter_rank": 8}
    | {"layers_block_type": ["mamba", "hybrid", "hybrid"]},
}


def randomize(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    with torch.no_grad():
        for parameter in model.parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim == 1:
                parameter += 0.2 * noise
            elif id(parameter) in tables:
                parameter.copy_(0.3 * noise + 0.1)
            else:
                parameter.copy_(noise * parameter.shape[-1] ** -0.5)
    return model.eval()


def language_model(family="llama", *, dtype=torch.float32, attention=None, **changes):
    config = transformers.AutoConfig.for_model(family, **(FAMILIES | OTHER_FAMILIES).get(family, _GROUPED) | changes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=dtype)
    return randomize(model)


def tokens(batch=2, length=11, seed=0):
    return torch.randint(3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(seed))


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


class Nameless(nn.Module):
    """A transformer with no config and meaningless names, in spellings that transformers does not use."""

    def __init__(self, width=48, heads=4, layers=2):
        super().__init__()
        self.n = heads
        self.a = nn.Embedding(VOCABULARY, width)
        self.b = nn.Parameter(torch.zeros(64, width))
        self.c = nn.ParameterList(torch.ones(width) for _ in range(2 * layers + 1))
        self.d = nn.ParameterList(torch.zeros(width, 3 * width) for _ in range(layers))
        self.e = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.f = nn.ModuleList(nn.Linear(width, 4 * width) for _ in range(layers))
        self.g = nn.ParameterList(torch.zeros(width, 2 * width) for _ in range(layers))
        self.register_buffer("h", torch.ones(64, 64).tril())

    @staticmethod
    def u(x, gain):
        return gain * x / torch.sqrt((x * x).sum(-1, keepdim=True) / x.shape[-1] + 1e-5)

    def forward(self, ids):
        batch, length = ids.shape
        x = self.a(ids) + self.b[:length]
        for i in range(len(self.d)):
            q, k, v = (self.u(x, self.c[2 * i]) @ self.d[i]).view(batch, length, 3, self.n, -1).permute(2, 0, 3, 1, 4)
            scores = (q @ k.transpose(-2, -1)) / q.shape[-1] ** 0.5
            scores = scores.masked_fill(self.h[:length, :length] == 0, float("-inf"))
            mixed = torch.einsum("bhqk,bhkd->bhqd", F.softmax(scores, dim=-1), v)
            x = x + self.e[i](mixed.transpose(1, 2).flatten(2))
            up, gate = self.f[i](self.u(x, self.c[2 * i + 1])).chunk(2, dim=-1)
            x += torch.einsum("bli,oi->blo", gate * torch.sigmoid(gate) * up, self.g[i])
        return self.u(x, self.c[-1]) @ self.a.weight.T
