"""Decode speed of a Qwen3.5 hybrid, GPT-OSS, Gemma 4 and Mamba2 at 4 bits, as a share of the memory's bandwidth.

    python benchmarks/families.py [--work FOLDER] [--only gpt_oss,mamba2]

Each model has random weights and the widths of a real checkpoint, but few layers, and fewer experts and a smaller
vocabulary in proportion. A token still reads several times what the processor's caches hold. The weights are rounded to
nearest, with the rotations that "auto" starts from. FOLDER keeps the artifacts, which take most of the time to make.

The bytes of a token are those of the weights that it reads, as an artifact stores them: the chosen experts alone, and
one row of each table. The exit status is 1 if a model misses its bar.
"""

import argparse
import math
import statistics
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from cpu_models import Work, generate_rate

import qcompile
from qcompile.codegen.spec import EmbeddingSpec, FloatFormat, LinearSpec
from qcompile.runtime.cpu import memory_bandwidth
from qcompile.runtime.positionwise import token_shape
from qcompile.runtime.step import derive_step

SHARE, SPEED_UP = 0.65, 8  # the bars: of the bandwidth, and for Mamba2 over transformers
DECODE = Work(prompt=16, new=48)
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3_5_text": {  # Qwen3.5-4B
        **{"hidden_size": 2560, "intermediate_size": 9216, "num_hidden_layers": 4, "vocab_size": 32768},
        **{"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": True},
        **{"linear_num_key_heads": 16, "linear_num_value_heads": 32},
    },
    "gpt_oss": {"num_hidden_layers": 2, "num_local_experts": 8, "vocab_size": 16384},  # 4 experts for each token
    "gemma4_text": {  # with per-layer embeddings
        **{"num_hidden_layers": 4, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]},
        **{"vocab_size": 32768, "vocab_size_per_layer_input": 32768},
    },
    "mamba2": {  # Mamba2-1.3B
        **{"hidden_size": 2048, "num_heads": 64, "n_groups": 1, "num_hidden_layers": 12, "vocab_size": 12288},
        **{"tie_word_embeddings": True},
    },
}


def original(family: str, dtype: torch.dtype) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(dtype).eval()


def compiled(family: str, work: Path) -> qcompile.CompiledModel:
    if not (work / family).exists():
        model = original(family, torch.bfloat16)
        qcompile.compile(model, method="rtn", rotate=("online", "R2", "R4"), inplace=True).save(work / family)
    return qcompile.load(work / family)


def token_bytes(model: Any) -> int:
    total = 0
    for node in derive_step(model._engine.bound).module.graph.nodes:
        if isinstance(spec := node.meta.get("spec"), LinearSpec | EmbeddingSpec):
            weight, rows = spec.weight, math.prod(token_shape(node)[:-1])
            is_float = isinstance(weight, FloatFormat)
            size = weight.rows * weight.columns * weight.dtype.itemsize if is_float else weight.nbytes
            total += (
                rows * size // weight.rows if isinstance(spec, EmbeddingSpec) else size * (rows if spec.experts else 1)
            )
    return total


def measure(family: str, work: Path, rounds: int) -> bool:
    """Print the family's line, and tell whether it meets its bars. Each round also measures the bandwidth."""
    model = compiled(family, work)
    peer = original(family, torch.float32) if family == "mamba2" else None
    with warnings.catch_warnings(action="error", category=qcompile.QCompileWarning):  # a slow path warns
        generate_rate(model, Work(16, 4))
    results = [
        (generate_rate(model, DECODE), memory_bandwidth(), generate_rate(peer, Work(16, 8)) if peer else math.nan)
        for _ in range(rounds)
    ]
    rate, bandwidth, theirs = map(statistics.median, zip(*results, strict=True))
    size = token_bytes(model)
    share, speed_up = rate * size / bandwidth, f"{rate / theirs:.1f} x" if peer else ""
    print(
        f"| {family} | {size / 1e6:.0f} | {rate:.1f} | {bandwidth / 1e9:.1f} | {share:.0%} | {speed_up} |", flush=True
    )
    return share >= SHARE and not rate / theirs < SPEED_UP


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, help="a folder that keeps the artifacts")
    parser.add_argument("--only", type=lambda x: x.split(","), default=list(FAMILIES), help=f"of {','.join(FAMILIES)}")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.only) - set(FAMILIES):
        parser.error(f"no such family: {', '.join(sorted(unknown))}")
    print(f"{torch.get_num_threads()} threads\n")
    print("| family | MB a token | tokens/s | bandwidth, GB/s | share | speed-up over float32 transformers |")
    print("| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        results = [measure(family, options.work or Path(folder), options.rounds) for family in options.only]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
