"""Check and time the GPU path: its kernels beside cuBLAS, ATen's tinygemm and GemLite, and a whole model's decode.

    python benchmarks/gpu.py [--only quick|model|kernels|hybrid] [--tune] [--output FILE]
    TRITON_INTERPRET=1 python benchmarks/gpu.py --smoke

The parts run in this order:

    quick    the headline ratios, meant to take three minutes: one row by an 8192 x 8192 weight at 4, 3 and 2 bits, and
             a token of a Llama-2-7B shape beside bf16 under torch.compile
    model    that model when it samples, at a batch of 8, and on a long prompt
    kernels  the model's layers with their prologues, other groups and widths, trellis codes, FP8, FP4, GGUF's types,
             batches, prefill and integer activations
    hybrid   a token and a long prompt of a Qwen3.5 shape, in which three layers of four are gated delta rules

Weights are random, so no network is needed. Each result is printed, and appended to a file of JSON lines, as it comes.
A failure or a wrong result is recorded too, and the rest go on: the exit status is then 1. A missed bar is no failure.
`--tune` first tries other tiles, and writes each winner as it is found. `--smoke` runs the same code at tiny sizes,
with or without a GPU: its times mean nothing.
"""

import argparse
import shutil
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
import triton
from gpu_kernels import time_headline_kernels, time_kernels
from gpu_model import time_hybrid, time_model
from gpu_run import FULL, SMOKE, Run
from gpu_tuning import tune

from qcompile.codegen.triton import configs
from qcompile.errors import QCompileWarning

OUTPUT = Path(__file__).parents[1] / "build" / "gpu.jsonl"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=("quick", "model", "kernels", "hybrid"))
    parser.add_argument("--output", type=Path, default=OUTPUT, help="the file that results are appended to")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--tune-seconds", type=float, default=300, help="after which --tune starts nothing more")
    parser.add_argument(
        "--configs", type=Path, help="tiles to use and tune in place of the shipped ones, which a new file starts from"
    )
    parser.add_argument("--smoke", action="store_true")
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available() and not options.smoke:
        parser.error("there is no CUDA device; use --smoke with TRITON_INTERPRET=1")
    if options.smoke and options.tune and (options.configs or configs.SHIPPED).resolve() == configs.SHIPPED.resolve():
        parser.error("a smoke run must not tune the shipped configs; give --configs another file")
    if options.configs:
        if not options.configs.exists():
            options.configs.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(configs.SHIPPED, options.configs)
        configs.SHIPPED = options.configs

    torch.manual_seed(0)
    run = Run(SMOKE if options.smoke else FULL, options.output)
    name = torch.cuda.get_device_name() if run.device.type == "cuda" else "Triton's interpreter"
    versions = {"torch": torch.__version__, "triton": triton.__version__}
    run.record("start", f"{name}, {versions}", device=name, smoke=options.smoke, **versions)
    with warnings.catch_warnings(action="error", category=QCompileWarning):  # a fallback must not be timed
        if options.tune:
            tune(run, options.tune_seconds)
        if options.only in (None, "quick", "kernels"):
            time_headline_kernels(run)
        if options.only in (None, "quick", "model"):
            time_model(run, is_quick=options.only == "quick")
        if options.only in (None, "kernels"):
            time_kernels(run)
        if options.only in (None, "hybrid"):
            time_hybrid(run)
    run.record("end", f"{run.failures} failed. The results are in {options.output}", failures=run.failures)
    return int(run.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
