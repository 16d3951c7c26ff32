"""llama.cpp's own GGUF files, run on the CPU by qcompile and by llama.cpp.

    python benchmarks/gguf_speed.py WORK --llama-cpp FOLDER [--types Q4_K_M IQ4_XS] [--only decode] [--rounds 3]

The files are made with llama-quantize in the folder WORK, unless they are there already. FOLDER is a checkout of
llama.cpp, built natively in `build`; its converter needs the sentencepiece package. The two take turns within each
round, on the same file and the same number of threads, and each figure is the median over the rounds.
"""

import argparse
import time
from pathlib import Path

import torch
from cpu_models import WORK, beside_llama, gguf_files

import qcompile


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--llama-cpp", type=Path, required=True)
    parser.add_argument("--model", default="1b", help="a hub id, or 1b for a random Llama of Llama-3.2-1B's shape")
    parser.add_argument("--types", nargs="+", default=["Q4_K_M", "IQ4_XS"], help="as llama-quantize names them")
    parser.add_argument("--only", nargs="+", choices=WORK, default=["decode", "prefill"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print(f"{torch.get_num_threads()} threads")
    for file in gguf_files(arguments.work, arguments.llama_cpp, arguments.model, arguments.types).values():
        start = time.perf_counter()
        model = qcompile.load(file)
        print(f"\n{file.name}: {file.stat().st_size / 1e6:,.0f} MB, loaded in {time.perf_counter() - start:.1f} s")
        beside_llama(model, arguments.llama_cpp, file, arguments.only, arguments.rounds)


if __name__ == "__main__":
    main()
