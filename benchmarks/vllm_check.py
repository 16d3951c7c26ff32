"""Export small random models in every scheme, and have vLLM's own code load each export.

    python benchmarks/vllm_check.py WORK --python ENV/bin/python [--only REGEX]

ENV is a virtual environment with vLLM, which pins its own torch. `vllm_load.py` runs there, and needs no GPU. The
exports are kept in the folder WORK. Unless `export` warned of it, the check fails if vLLM loads other weights than
qcompile's, or refuses an export on one GPU.
"""

import argparse
import json
import re
import shutil
import subprocess
import warnings
from dataclasses import replace
from pathlib import Path

import torch
import transformers

import qcompile
from qcompile import Scheme
from qcompile.scheme import resolve_scheme

CT = "compressed-tensors"
TEXT = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "head_dim": 128}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128, "pad_token_id": 0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
DELTA = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
TOWER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"image_size": 32, "patch_size": 8}
QWEN_TOWER = {"hidden_size": 64, "intermediate_size": 128, "depth": 1, "num_heads": 2, "out_hidden_size": 256}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 128, "q_lora_rank": 128, "qk_rope_head_dim": 64, "head_dim": 64}
LATENT |= {"first_k_dense_replace": 0, "n_routed_experts": 8, "n_group": 2, "topk_group": 1, "topk_method": "noaux_tc"}
MAMBA = {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"], "shared_intermediate_size": 256, "head_dim": 64}
MAMBA |= {"mamba_n_heads": 16, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_n_groups": 2, "num_local_experts": 4}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}, "head_dim": 64}
MODELS = {  # a model type and its settings
    "llama": ("llama", TEXT | {"tie_word_embeddings": True}),
    "llama-576": (
        "llama",
        TEXT | {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64},
    ),
    "qwen2": ("qwen2", TEXT),
    "phi3": ("phi3", TEXT | {"head_dim": 64}),
    "mixtral": ("mixtral", TEXT | {"num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", TEXT | EXPERTS),
    "gpt_oss": ("gpt_oss", TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 64}),
    "qwen3_next": ("qwen3_next", TEXT | DELTA | EXPERTS | {"shared_expert_intermediate_size": 256}),
    "gemma3": ("gemma3", {"text_config": TEXT, "vision_config": TOWER, "mm_tokens_per_image": 4}),
    "deepseek_v3": ("deepseek_v3", TEXT | LATENT | {"num_experts_per_tok": 2, "moe_intermediate_size": 256}),
    "granite": ("granitemoehybrid", TEXT | MAMBA),
    "mistral3": ("mistral3", {"text_config": TEXT | {"model_type": "mistral"}, "vision_config": TOWER}),
    "qwen2_5_vl": ("qwen2_5_vl", {"text_config": TEXT | ROPE, "vision_config": QWEN_TOWER}),
    "qwen3_5": ("qwen3_5", {"text_config": TEXT | DELTA, "vision_config": QWEN_TOWER}),
}
FP8_TENSOR = Scheme(encoding="fp8", group_rows=None)
FP8_BLOCK_A16 = Scheme(8, 128, encoding="fp8", group_rows=128)
MAIN = {  # a format, a scheme and other arguments of `compile`
    "W4A16": (CT, "W4A16", {}),
    "W8A8": (CT, "W8A8", {}),
    **{name: (CT, name, {}) for name in ("FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16", "MXFP4A16")},
    "fp8": ("fp8", "FP8_BLOCK", {}),
    "gptq": ("gptq", Scheme(4, 64, symmetric=True), {}),
    "awq": ("awq", Scheme(4, 64), {}),
}
MIXED = {"overrides": {"*.down_proj": "FP8_DYNAMIC", "re:.*(gate|up)_proj": "NVFP4A16"}, "ignore": "o_proj"}
SCHEMES = {
    **MAIN,
    **{f"W{bits}A16": (CT, f"W{bits}A16", {}) for bits in (2, 3, 5, 6, 7, 8)},
    **{f"W{bits}-asym": (CT, Scheme(bits, 64), {}) for bits in (2, 3, 4, 6, 8)},
    "W4-g16": (CT, Scheme(4, 16), {}),
    "W4-row": (CT, Scheme(4, None, symmetric=True), {}),
    "W4A8": (CT, "W4A8", {}),
    "mixed": (CT, "W4A16", MIXED),
    "FP8-row-A16": (CT, Scheme(encoding="fp8"), {}),
    "FP8-tensor-A16": (CT, FP8_TENSOR, {}),
    "FP8-tensor": (CT, replace(FP8_TENSOR, activation_bits=8), {}),
    "FP8-block-A16": (CT, FP8_BLOCK_A16, {}),
    "FP8-64x64": (CT, Scheme(8, 64, encoding="fp8", group_rows=64, activation_bits=8, activation_group_size=64), {}),
    "FP8-g64": (CT, Scheme(8, 64, encoding="fp8"), {}),
    "mxfp4": ("mxfp4", "MXFP4A16", {}),
    "gptq-8": ("gptq", Scheme(8, None, symmetric=True), {"ignore": "o_proj"}),
    "gptq-3": ("gptq", Scheme(3, 64, symmetric=True), {}),
    "gptq-asym": ("gptq", Scheme(4, 64), {}),
    "gptq-g16": ("gptq", Scheme(4, 16, symmetric=True), {}),
    "awq-row": ("awq", Scheme(4, None), {"ignore": "o_proj"}),
    "awq-g16": ("awq", Scheme(4, 16), {}),
}
CASES = {
    "llama": [name for name in SCHEMES if name != "mxfp4"],
    "llama-576": ["FP8_DYNAMIC", "FP8-block-A16", "NVFP4A16", "MXFP4A16", "gptq", "awq"],
    "qwen2": ["W4A16", "FP8_DYNAMIC"],
    "phi3": ["FP8_BLOCK", "NVFP4A16", "gptq"],
    "qwen3_moe": [*MAIN, "W4-asym", "W8A16", "W3A16", "W4-row", "W4A8", "FP8-row-A16", "FP8-tensor", "FP8-block-A16"],
    "mixtral": ["W4A16", "FP8_DYNAMIC", "fp8", "gptq", "awq"],
    "gpt_oss": ["mxfp4", "W4A16"],
    "qwen3_next": ["W4A16", "FP8_BLOCK", "NVFP4A16", "gptq", "awq"],
    "gemma3": ["W4A16", "FP8_DYNAMIC", "fp8", "gptq", "awq"],
    **{name: ["W4A16", "FP8_DYNAMIC", "gptq", "awq"] for name in ("deepseek_v3", "granite", "mistral3", "qwen2_5_vl")},
    "qwen3_5": ["W4A16", "FP8_BLOCK", "NVFP4A16", "gptq", "awq"],
}


def random_model(name):
    """Each matrix has its own size of values, so that scales in the wrong place show."""
    model_type, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **settings)
    auto = (
        transformers.AutoModelForImageTextToText if "vision_config" in settings else transformers.AutoModelForCausalLM
    )
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
    for x in model.parameters():
        noise = torch.randn(x.shape) * (0.5 + torch.rand(*x.shape[:-2], 1, 1)).squeeze((-1, -2) if x.ndim < 3 else ())
        x.copy_(x + 0.2 * noise if x.ndim == 1 else noise * x.shape[-1] ** -0.5)
    return model


def export(model, scheme_name, folder):
    """Write the export, and the same weights in float as `dense`. Return what qcompile warned of."""
    target, scheme, settings = SCHEMES[scheme_name]
    settings = {"target": target, "method": "rtn", "rotate": (), "kernels": "reference", **settings}

    def unrounded(scheme):  # which has the same codes, and can be exported as `dense`
        return replace(resolve_scheme(scheme), activation_bits=16, activation_group_size=None)

    with warnings.catch_warnings(record=True, action="always", category=qcompile.QCompileWarning) as caught:
        compiled = qcompile.compile(model, scheme, **settings)
        compiled.export(folder / "export", target, allow="interleaved")
    if any(", A" in layer.scheme for layer in compiled.report.layers):
        settings["overrides"] = {key: unrounded(x) for key, x in settings.get("overrides", {}).items()}
        with warnings.catch_warnings(action="ignore"):
            compiled = qcompile.compile(model, unrounded(scheme), **settings)
    compiled.export(folder / "dense", "dense")
    return sorted({str(x.message) for x in caught if str(x.message).startswith("This model in")})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--python", help="the interpreter that has vLLM. Without it, the exports are only written")
    parser.add_argument("--only", default="", help="an expression to find in MODEL.SCHEME")
    args, folders = parser.parse_args(), []
    for name, schemes in CASES.items():
        for scheme in (x for x in schemes if re.search(args.only, f"{name}.{x}")):
            folder = args.work / f"{name}.{scheme}"
            if not (folder / "warnings.json").exists():
                shutil.rmtree(folder, ignore_errors=True)
                try:
                    (folder / "warnings.json").write_text(json.dumps(export(random_model(name), scheme, folder)))
                except qcompile.QCompileError as error:
                    print(f"{folder.name}: qcompile refuses it. {error}", flush=True)
                    continue
            folders.append(folder)
    if args.python:
        raise SystemExit(subprocess.run([args.python, Path(__file__).with_name("vllm_load.py"), *folders]).returncode)


if __name__ == "__main__":
    main()
