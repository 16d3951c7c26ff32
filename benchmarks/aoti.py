"""An ahead-of-time package beside the same model in process.

    python benchmarks/aoti.py ARTIFACT PACKAGE [--rounds 9]

The package is exported from the artifact unless it is already there. The two take turns within each round, in an order
that alternates. Rates are medians over the rounds, and so is the ratio, which is taken within each round.
"""

import argparse
import statistics
import time
from functools import partial
from pathlib import Path

import torch
from cpu_models import WORK, generate_rate

import qcompile


def forward_rate(model: qcompile.CompiledModel, length: int) -> float:
    ids, start = torch.randint(100, 10000, (1, length)), time.perf_counter()
    model(ids)
    return length / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("artifact", type=Path)
    parser.add_argument("package", type=Path)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()

    own = qcompile.load(arguments.artifact)
    if not arguments.package.exists():
        start = time.perf_counter()
        own.export(arguments.package, format="aoti")
        print(f"export: {time.perf_counter() - start:.0f} s")
    start = time.perf_counter()
    packaged = qcompile.load(arguments.package, allow_native_code=True)
    size = (arguments.package / "model.pt2").stat().st_size
    print(f"load: {time.perf_counter() - start:.2f} s, {size / 1e6:.0f} MB, {torch.get_num_threads()} threads")

    prompt = torch.randint(100, 10000, (1, 16))
    tokens = [model.generate(prompt, max_new_tokens=64, do_sample=False) for model in (own, packaged)]
    print(f"the same tokens: {torch.equal(*tokens)}")
    measures = {name: partial(generate_rate, work=WORK[name]) for name in ("decode", "prefill")}
    for name, measure in (measures | {"forward": partial(forward_rate, length=256)}).items():
        rounds = []
        for index in range(1 + arguments.rounds):
            rates = {model: measure(model) for model in (own, packaged)[:: -1 if index % 2 else 1]}
            rounds.append((rates[own], rates[packaged], rates[packaged] / rates[own]))
        here, there, ratio = map(statistics.median, zip(*rounds[1:], strict=True))  # the first round warms up
        print(f"{name}: {here:.0f} tokens/s in process, {there:.0f} from the package, ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
