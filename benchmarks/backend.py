"""The `torch.compile` backend: decode speed under transformers' `generate`, and accuracy beside `qcompile.compile`.

python benchmarks/backend.py speed
python benchmarks/backend.py accuracy wikitext2-valid.txt wikitext2-test.txt
"""

import argparse
import statistics
import time
from pathlib import Path

import torch
import transformers

import qcompile
from qcompile.calibration.data import text_rows
from qcompile.metrics import accuracy

OPTIONS = {"method": "gptq", "rotate": ("online", "R2", "R4")}


def load(name, dtype=torch.bfloat16):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def speed(args):
    """The runs are interleaved, and the time to the first token is taken off."""
    models = {"torch.compile, bf16": load(args.model), "qcompile backend": load(args.model)}
    default, ours = models.values()
    default.forward = torch.compile(default.forward)
    ours.forward = torch.compile(ours.forward, backend="qcompile", options={"rotate": OPTIONS["rotate"]})
    ids = torch.arange(100, 116)[None]

    def seconds(model, tokens):
        start = time.perf_counter()
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, min_new_tokens=tokens)
        return time.perf_counter() - start

    for name, model in models.items():
        print(f"{name}: compiled in {seconds(model, 8):.0f} s", flush=True)
    rates = {name: [] for name in models}
    for _ in range(args.repeats):
        for name, model in models.items():
            rates[name].append(127 / (seconds(model, 128) - seconds(model, 1)))
    for name, found in rates.items():
        print(f"{name}: {statistics.median(found):.1f} tokens/s")
    print(f"ratio: {statistics.median(b / a for a, b in zip(*rates.values(), strict=True)):.2f}")


def scores(args):
    tokenizer, original = transformers.AutoTokenizer.from_pretrained(args.model), load(args.model, torch.float32)
    options = OPTIONS | {"calibration": torch.stack(text_rows(args.calibration, tokenizer, 32)[0])}
    rows = text_rows(args.scoring, tokenizer, 16)[0]
    through_dynamo = torch.compile(load(args.model), backend="qcompile", options=options)
    print(f"backend: KL {accuracy(original, through_dynamo, rows).kl:.4f}", flush=True)
    print(f"compile: KL {accuracy(original, qcompile.compile(args.model, **options), rows).kl:.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    commands = parser.add_subparsers(required=True)
    timing, scoring = commands.add_parser("speed"), commands.add_parser("accuracy")
    timing.add_argument("--repeats", type=int, default=5)
    timing.set_defaults(run=speed)
    scoring.add_argument("calibration", type=Path)
    scoring.add_argument("scoring", type=Path)
    scoring.set_defaults(run=scores)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
