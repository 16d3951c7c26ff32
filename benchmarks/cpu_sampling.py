"""Decode speed with each kind of sampling, as a share of greedy decoding's.

    python benchmarks/cpu_sampling.py [--artifact FOLDER]... [--vocabularies 49152 262144] [--prompts 16 4096]

A vocabulary stands for a Llama of SmolLM2-135M's shape with that many tokens and random 4-bit weights, whose
distributions are flat. A trained artifact's are peaked. With no artifact and no vocabulary, both vocabularies run.

In each round, every setting decodes a few tokens between two turns of greedy decoding. A share is the median over the
rounds. The exit status is 1 if one is below 95%.
"""

import argparse
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from cpu_trellis import weightless, with_random_codes

import qcompile
from qcompile.cli.timing import Stopwatch
from qcompile.ir.encodings import IntEncoding
from qcompile.runtime.bind import machine_for

OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": None, "repetition_penalty": 1.0}
SETTINGS: dict[str, dict[str, Any]] = {
    "top-k, top-p, penalty": {"top_k": 40, "top_p": 0.9, "repetition_penalty": 1.1},
    "top-k": {"top_k": 40},
    "top-p": {"top_p": 0.9},
    "penalty": {"repetition_penalty": 1.1},
    "min-p": {"min_p": 0.05},
    "temperature": {"temperature": 0.7},
}
BAR = 0.95


def models(options: argparse.Namespace) -> Iterator[tuple[str, Any]]:
    for folder in options.artifact:
        yield folder.name, qcompile.load(folder, device="cpu")
    for vocabulary in options.vocabularies or ([] if options.artifact else [49152, 262144]):
        shape = weightless("135m", vocab_size=vocabulary, max_position_embeddings=max(options.prompts) + options.tokens)
        source = with_random_codes(shape, IntEncoding, 4, 64)
        yield f"random, {vocabulary:,}", qcompile.CompiledModel(*source, machine_for("cpu", "cpp", False))


def compare(title: str, model: Any, prompt: int, options: argparse.Namespace) -> bool:
    """Print a line for one model and prompt, and tell whether every share meets the bar."""
    ids = torch.randint(100, 10000, (options.batch, prompt))
    common = {"attention_mask": torch.ones_like(ids), "eos_token_id": None, "prompt_lookup_num_tokens": 0, **OFF}
    if prompt > options.tokens:  # a long prompt is run only once
        first = model.generate(ids, **common, max_new_tokens=1, return_dict_in_generate=True)
        common["past_key_values"] = first.past_key_values

    def seconds(**settings: Any) -> float:
        clock = Stopwatch()
        model.generate(
            ids, **common | settings, do_sample=bool(settings), max_new_tokens=options.tokens, streamer=clock
        )
        return (clock.times[-1] - clock.times[2]) / (options.tokens - 2)

    seconds(**next(iter(SETTINGS.values())))
    greedy, shares = [seconds()], {name: list[float]() for name in SETTINGS}
    for _ in range(options.rounds):
        for name, settings in SETTINGS.items():
            sampled = seconds(**settings)
            greedy.append(seconds())
            shares[name].append(statistics.mean(greedy[-2:]) / sampled)
    medians = [statistics.median(x) for x in shares.values()]
    cells = title, f"{prompt:,}", f"{options.batch / statistics.median(greedy):,.1f}", *(f"{x:.1%}" for x in medians)
    print("|", " | ".join(cells), "|", flush=True)
    return min(medians) >= BAR


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--artifact", type=Path, action="append", default=[], metavar="FOLDER")
    parser.add_argument("--vocabularies", type=int, nargs="+")
    parser.add_argument("--prompts", type=int, nargs="+", default=[16, 4096], help="their lengths in tokens")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=24, help="to decode in a turn; at least 3")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    torch.manual_seed(0)
    print("| model | prompt | greedy, tokens/s |", " | ".join(SETTINGS), "|")
    print("| --- " * (3 + len(SETTINGS)) + "|")
    passes = [compare(*named, prompt, options) for named in models(options) for prompt in options.prompts]
    return int(not all(passes))


if __name__ == "__main__":
    sys.exit(main())
