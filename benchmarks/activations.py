"""Integer activations and the packed KV cache on a CPU. `accuracy.py` has the errors of the activations' schemes.

python benchmarks/activations.py prefill ARTIFACT   (from `accuracy.py --activation-bits 8 --save`)
python benchmarks/activations.py guard wikitext2-test.txt
python benchmarks/activations.py cache-speed
python benchmarks/activations.py cache-accuracy wikitext2-test.txt
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from cpu_models import SMALL, Work, generate_rate, race

import qcompile
from qcompile import Scheme
from qcompile.calibration.data import text_rows
from qcompile.metrics import accuracy


def beside(title, models, work, rounds):
    for model in models.values():
        generate_rate(model, Work(16, 4))
    race(title, {name: partial(generate_rate, model, work) for name, model in models.items()}, rounds)


def prefill(args):
    models = {
        "qcompile W4A8": qcompile.load(args.path),
        "transformers bf16": transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16),
    }
    beside("prefill of 512 tokens", models, Work(512, 0), args.rounds)


def guard(args):
    """What the kernels' own rounding to int8 adds to the error of 8-bit weights."""
    original = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    rows = text_rows(args.path, transformers.AutoTokenizer.from_pretrained(args.model), 16)[0]
    with tempfile.TemporaryDirectory() as folder:
        qcompile.compile(args.model, "W8A16").save(folder)
        rounded, exact = (
            accuracy(original, qcompile.load(folder, exact_activations=x), rows).kl for x in (False, True)
        )
    print(f"KL at W8A16: {rounded:.4f}, and {exact:.4f} with exact_activations: {rounded / exact:.2f} x")


def cache_speed(args):
    models = {
        "4-bit cache, with R3": qcompile.compile(args.model, Scheme(kv_bits=4), method="rtn"),
        "bf16 cache": qcompile.compile(args.model, Scheme(), method="rtn"),
    }
    packed, plain = (model._engine.decoder.session(1).bytes_for(4096) for model in models.values())
    print(f"cache of 4,096 tokens: {packed / 1e6:.1f} MB over {plain / 1e6:.1f}: {packed / plain:.3f} x")
    beside("decode after 4,096 tokens", models, Work(4096, 128), args.rounds)


def decoded(model, rows):
    """The logits `[rows, length, vocabulary]`, a token at a time through the cache."""
    session, positions = model._engine.decoder.open(*rows.shape), torch.arange(rows.shape[1]).expand_as(rows)
    steps = zip(rows.split(1, 1), positions.split(1, 1), strict=True)
    return torch.stack([session.advance(*step).clone() for step in steps], 1)


def cache_accuracy(args):
    """Weights have 8 bits and activations stay in float, so that nearly all of the error is the cache's."""
    original = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    rows = text_rows(args.path, transformers.AutoTokenizer.from_pretrained(args.model), 16)[0]
    with torch.no_grad():
        expected = [original(row[None]).logits for row in rows]
    print("| cache bits | R3 | KL | perplexity |\n| --- | --- | --- | --- |")
    for bits, r3 in ((16, False), (8, False), (8, True), (4, False), (4, True)):
        settings = {"method": "rtn", "rotate": ("R2", "R3") if r3 else ("R2",), "exact_activations": True}
        model = qcompile.compile(args.model, Scheme(8, kv_bits=bits), **settings)
        theirs, ours = iter(expected), iter(decoded(model, torch.stack(rows)).split(1))
        score = accuracy(partial(_next, theirs), partial(_next, ours), rows)
        print(f"| {bits} | {'yes' if r3 else 'no'} | {score.kl:.4f} | {score.perplexity:.2f} |", flush=True)


def _next(logits, row):
    return next(logits)


def main():
    tasks = {task.__name__.replace("_", "-"): task for task in (prefill, guard, cache_speed, cache_accuracy)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("path", type=Path, nargs="?")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.task != "cache-speed" and not args.path:
        parser.error(f"{args.task} needs a path")
    tasks[args.task](args)


if __name__ == "__main__":
    main()
