"""Check each row of the table of GGUF's architectures against llama.cpp, on tiny random models.

    python benchmarks/gguf_families.py WORK --llama-cpp FOLDER [--cases NAME...] [--checks NAME...]

FOLDER is a checkout of llama.cpp, built in `build`. Each figure is the largest relative error of the logits at any of
40 positions, which is five windows.

| check | compares |
| --- | --- |
| export | a model compiled with `target="gguf"`, and its export in llama.cpp |
| converted | the converter's float32 file in qcompile, and the model in transformers |
| quantized | `llama-quantize`'s Q4_K_M of that file in qcompile and in llama.cpp |

llama.cpp rounds the inputs of quantized layers to 8 bits, which would hide a small fault. So it runs a float32 copy
that `llama-quantize` has dequantized. The column "as is" gives the median error of the export itself.
"""

import argparse
import copy
import dataclasses
import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy
import tiny_models
import torch
import transformers

import qcompile
from qcompile.formats.external.gguf.configs import describe, recognize
from qcompile.formats.external.gguf.families import FAMILIES
from qcompile.formats.external.gguf.file import open_gguf
from qcompile.formats.external.gguf.reader import metadata_of

WIDTH, HEADS, WINDOW, CONTEXT, VOCABULARY = 256, 4, 8, 512, 128
HEAD = WIDTH // HEADS
IDS = torch.randint(VOCABULARY, (1, 5 * WINDOW), generator=torch.Generator().manual_seed(0))
LIMITS = {"export": 5e-3, "as is": 0.1, "converted": 1e-4, "quantized": 5e-3}  # llama.cpp's GELU is in float16
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
NOT_DEQUANTIZED = "per_layer_model_projection"  # `llama-quantize` copies this layer as it is, so it stays in float
OURS = ("converter", "within", "unfit", "turned")  # the keys of a case that are no fields of its config

SIZES = {  # each class gets those that it has
    **dict.fromkeys(("hidden_size", "n_embd", "moe_intermediate_size", "shared_expert_intermediate_size"), WIDTH),
    **dict.fromkeys(("intermediate_size", "shared_intermediate_size"), WIDTH),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "num_key_value_heads", "num_experts_per_tok"), 2),
    **dict.fromkeys(("num_attention_heads", "n_head", "num_experts", "num_local_experts", "n_routed_experts"), HEADS),
    **dict.fromkeys(("max_position_embeddings", "n_positions"), CONTEXT),
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), VOCABULARY),
    **dict.fromkeys(("head_dim", "query_pre_attn_scalar", "linear_key_head_dim", "linear_value_head_dim"), HEAD),
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "first_k_dense_replace": 1, "num_dense_layers": 1},
    **{"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.6, "attention_multiplier": 0.1},
    **{"mamba_n_heads": 8, "mamba_d_head": HEAD, "mamba_d_state": 16, "mamba_chunk_size": 16, "state_size": 16},
    **{"kv_lora_rank": WIDTH, "q_lora_rank": WIDTH, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": HEAD},
}


def rope(kind="default", theta=500.0, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **settings}}


def by_kind(full, theta):
    return {"rope_parameters": {FULL: full["rope_parameters"], SLIDING: rope(theta=theta)["rope_parameters"]}}


def layers(*kinds):
    return {"layer_types": list(kinds), "num_hidden_layers": len(kinds)}


def yarn(**settings):
    return rope("yarn", factor=CONTEXT / 32, original_max_position_embeddings=32, **settings)


def long_rope(pairs, **settings):
    """llama.cpp chooses the factors by the room for the text, so the prompt is longer than the original length."""
    factors = {"short_factor": [1.0] * pairs, "long_factor": [1 + pair / 4 for pair in range(pairs)]}
    return rope("longrope", original_max_position_embeddings=16, **factors, **settings)


LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)
WINDOWS, HYBRID = {"sliding_window": WINDOW} | layers(SLIDING, FULL), layers(LINEAR, FULL)
MAMBA, TIED = {"layer_types": ["mamba", "attention"]}, {"tie_word_embeddings": True}
DEEPSEEK = {"num_key_value_heads": HEADS, "routed_scaling_factor": 1.5}
GROUPS = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 1.5}
GEMMA4 = {"sliding_window": WINDOW, "global_head_dim": 2 * HEAD, "final_logit_softcapping": 5.0}
SECTIONS = rope(mrope_section=[11, 11, 10])

# By model type, with a word after it for a variant. The settings in `converter` are those that only the converter
# reads, as transformers 4 wrote them. `within` is the type of a vision-language model that holds this one. `unfit`
# says why llama.cpp does not run the converter's file as the model, which leaves out the check "quantized".
# `turned` marks the parameters that the converter expects transposed, as published checkpoints have them.
CASES = {
    "llama": LLAMA3 | TIED,
    "llama linear": rope("linear", factor=3.0) | {"attention_bias": True, "mlp_bias": True, "head_dim": 2 * HEAD},
    "llama yarn": yarn(attention_factor=1.5) | {"unfit": "it ignores the converter's key for this factor"},
    "mistral": {"sliding_window": None},
    "mistral tower": {"sliding_window": None, "within": "mistral3"},
    "mixtral": {},
    "ministral3": yarn(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3),
    "smollm3": {"num_hidden_layers": 4},
    "arcee": yarn(),
    "ernie4_5": {},
    "seed_oss": {},
    "qwen2": yarn(),
    "qwen2_vl_text": SECTIONS | {"within": "qwen2_vl"},
    "qwen2_5_vl_text": SECTIONS | {"within": "qwen2_5_vl"},
    "qwen3_vl_text": SECTIONS | {"within": "qwen3_vl"},
    "qwen3_vl_moe_text": SECTIONS | {"within": "qwen3_vl_moe", "turned": ".experts."},
    "qwen3": {"head_dim": 2 * HEAD} | TIED,
    "qwen2_moe": TIED | {"unfit": "it needs a copy of the tied head"},
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen3_next": HYBRID,
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": layers(FULL, LINEAR),
    "gemma": {},
    "gemma2": WINDOWS | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "gemma3_text": WINDOWS | layers(*[SLIDING] * 5, FULL) | by_kind(rope("linear", factor=4.0), 100.0),
    "gemma3_text tower": WINDOWS | layers(SLIDING, SLIDING) | {"within": "gemma3"},
    "gemma4_text": GEMMA4
    | layers(SLIDING, FULL, SLIDING, FULL)
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 32, "num_experts": None},
    "gemma4_text mixture": GEMMA4
    | WINDOWS
    | {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "phi": {"num_key_value_heads": HEADS, "intermediate_size": 4 * WIDTH},
    "phi3": long_rope(24, partial_rotary_factor=0.75) | {"original_max_position_embeddings": 16},
    "gpt2": {"converter": {"n_ctx": CONTEXT}},
    "gpt_neox": {"converter": {"rotary_pct": 0.25}},
    "gpt_neox serial": {"use_parallel_residual": False, "converter": {"rotary_pct": 0.25}},
    "bloom": {},
    "falcon": {"num_kv_heads": 1},
    "falcon groups": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "starcoder2": {},
    "stablelm": {"use_qkv_bias": True},
    "stablelm parallel": {"use_parallel_residual": True},
    "nemotron": {},
    "olmo": {"clip_qkv": 1.0},
    "olmo2": {},
    "olmo3": WINDOWS | by_kind(yarn(), 500.0),
    "olmoe": {"num_key_value_heads": HEADS},
    "granite": {"attention_bias": True, "mlp_bias": True},
    "granitemoe": {},
    "granitemoeshared": {},
    "granitemoehybrid": HYBRID | {"position_embedding_type": "nope", "converter": MAMBA},
    "granitemoehybrid dense": HYBRID | {"num_local_experts": 0, "num_experts_per_tok": 0, "converter": MAMBA},
    "cohere": {},
    "cohere2": WINDOWS | layers(*[SLIDING] * 3, FULL) | {"converter": {"rotary_pct": 1.0}},
    "glm4": {},
    "glm4_moe": GROUPS | {"use_qk_norm": True, "attention_bias": True},
    "minimax_m2": {"rotary_dim": HEAD // 2, "converter": {"scoring_func": "sigmoid"}},
    "deepseek_v2": DEEPSEEK
    | yarn(mscale=0.7, mscale_all_dim=0.7)
    | {"q_lora_rank": None, "converter": {"q_lora_rank": 0}},
    "deepseek_v3": DEEPSEEK | GROUPS | {"converter": {"scoring_func": "sigmoid"}},
    "gpt_oss": WINDOWS | yarn(),
    "lfm2": layers("conv", FULL) | {"intermediate_size": 3 * WIDTH // 2},
    "lfm2_moe": layers("conv", FULL),
    "mamba": {},
    "falcon_mamba": {},
    "mamba2": {"num_heads": 8, "n_groups": 1, "chunk_size": 16, "intermediate_size": 2 * WIDTH},
}


def tiny_model(case):
    config_class = transformers.CONFIG_MAPPING[case.split()[0]]
    fields = {field.name for field in dataclasses.fields(config_class)}
    settings = {name: x for name, x in SIZES.items() if name in fields} | CASES[case]
    config = config_class(**{name: copy.deepcopy(x) for name, x in settings.items() if name not in OURS})
    auto_class = transformers.AutoModelForCausalLM
    if within := settings.get("within"):
        whole = tiny_models.tiny_model("image-text", within).config
        whole.text_config, config.vocab_size = config, tiny_models.VOCABULARY  # with room for the pictures' tokens
        config, auto_class = whole, transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    model = tiny_models.randomized(auto_class.from_config(config, attn_implementation="eager"))
    for name in sorted(model.state_dict().keys() & dict(model.named_buffers())):  # such as a router's bias
        model.get_buffer(name).add_(0.1 * torch.randn(model.get_buffer(name).shape))
    return model.requires_grad_(False)


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr[-1500:]}")


@dataclasses.dataclass(frozen=True)
class LlamaCpp:
    checkout: Path
    work: Path

    def build(self):
        libraries, source = self.checkout / "build/bin", Path(__file__).with_name("llama_logits.cpp")
        headers = (f"-I{self.checkout / folder}" for folder in ("include", "ggml/include"))
        links = f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama"
        run("c++", source, *headers, *links, "-o", self.work / "llama_logits")

    def convert(self, cases):
        for case in cases:
            model, turned = tiny_model(case), CASES[case].get("turned")
            for parameter in (x for name, x in model.named_parameters() if turned and turned in name):
                parameter.data = parameter.mT.contiguous()
            model.save_pretrained(self.work / case)
            config = json.loads((path := self.work / case / "config.json").read_text())
            path.write_text(json.dumps(config | CASES[case].get("converter", {})))
        run(sys.executable, Path(__file__).with_name("gguf_convert.py"), self.checkout, *(self.work / x for x in cases))

    def quantize(self, file, kind):
        result = file.with_suffix(f".{kind}.gguf")
        run(self.checkout / "build/bin/llama-quantize", "--allow-requantize", file, result, kind, 1)
        return result

    def logits(self, file):
        run(self.work / "llama_logits", file, output := file.with_suffix(".logits"), *IDS[0].tolist())
        return torch.from_numpy(numpy.fromfile(output, numpy.float32)).view(IDS.shape[1], -1)


def errors(actual, expected):
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1)


def check(case, checks, llama):
    model, folder, exact = tiny_model(case), llama.work / case, {"kernels": "reference", "exact_activations": True}
    if "export" in checks:
        (file := folder / "export.gguf").unlink(missing_ok=True)
        ignore = [name for name, _ in model.named_modules() if name.endswith(NOT_DEQUANTIZED)]
        compiled = qcompile.compile(model, method="rtn", target="gguf", ignore=ignore, **exact)
        compiled.export(file, "gguf", allow="no_vocabulary")
        ours = compiled(IDS).logits[0]
        yield "export", errors(llama.logits(llama.quantize(file, "F32")), ours).max()
        yield "as is", errors(llama.logits(file), ours).median()
    if "converted" in checks:
        ours = qcompile.load(folder / "converted.gguf", **exact)(IDS).logits[0]
        yield "converted", errors(ours, model(IDS, use_cache=False).logits[0]).max()
    if "quantized" in checks and "unfit" not in CASES[case]:
        file = llama.quantize(folder / "converted.gguf", "Q4_K_M")
        ours = qcompile.load(file, **exact)(IDS).logits[0]
        yield "quantized", errors(ours, llama.logits(llama.quantize(file, "F32"))).max()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--llama-cpp", type=Path, required=True)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="NAME")
    parser.add_argument("--checks", nargs="+", default=["export", "converted", "quantized"], choices=LIMITS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", qcompile.QCompileWarning)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    arguments.work.mkdir(parents=True, exist_ok=True)
    (llama := LlamaCpp(arguments.llama_cpp.resolve(), arguments.work.resolve())).build()
    llama.convert([case for case in arguments.cases if not (arguments.work / case / "converted.gguf").exists()])

    failed = []
    for case in arguments.cases:
        try:
            found = dict(check(case, arguments.checks, llama))
        except (qcompile.QCompileError, RuntimeError) as error:
            print(f"{case:24} {error}", flush=True)
            failed.append(case)
            continue
        print(f"{case:24}", *(f"{name} {error:.1e}  " for name, error in found.items()), flush=True)
        failed += [case] * any(not error <= LIMITS[name] for name, error in found.items())
    if arguments.cases == list(CASES):
        covered = [describe(tiny_model(case))[0] for case in CASES]
        covered += [recognize(metadata_of(open_gguf(arguments.work / x / "converted.gguf")))[0] for x in CASES]
        failed += [f"{x.arch} as {x.model_type} has no case" for x in FAMILIES if x not in covered]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else None)


if __name__ == "__main__":
    main()
