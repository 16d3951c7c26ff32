"""One 2048 x 2048 linear, built by two compilers: the time to build it, and its speed on one thread.

    python benchmarks/cpu_compilers.py [--compilers g++ ziglang]

All times are the processor's, and each speed is from the best of 15 alternating rounds. The cache starts empty, so the
first row's builds include the shared library.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable

import torch
from cpu_kernels import random_weight

from qcompile.codegen.oracle import Operands
from qcompile.codegen.spec import LinearSpec
from qcompile.ir.encodings import Fp8Encoding, IntEncoding, Iq4Encoding, KQuantEncoding, TrellisEncoding
from qcompile.runtime.cpu import CppTarget

SIZE = 2048
FORMS = {
    "4 bits": IntEncoding(SIZE, SIZE, 4, 64),
    "8 bits": IntEncoding(SIZE, SIZE, 8, 64),
    "trellis, 4 bits": TrellisEncoding(SIZE, SIZE, 4, 64),
    "Q4_K": KQuantEncoding.of(SIZE, SIZE, 4),
    "IQ4_XS": Iq4Encoding.of(SIZE, SIZE),
    "FP8": Fp8Encoding.of(SIZE, SIZE, None, 1, torch.float32),
}


def built(compiler: str, spec: LinearSpec) -> tuple[Callable[..., torch.Tensor], float]:
    os.environ["CXX"], start, target = compiler, os.times(), CppTarget()
    call = target.build([spec])[spec].linear(Operands(target.pack(random_weight(spec.weight))))
    return call, sum(os.times()[2:4]) - sum(start[2:4])


def seconds(call: Callable[..., torch.Tensor], rows: int) -> float:
    x, start = torch.randn(rows, SIZE), time.thread_time()
    for _ in range(20 if rows == 1 else 1):
        call(x)
    return time.thread_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compilers", nargs=2, default=["g++", "ziglang"], help="two values of $CXX")
    first, second = compilers = parser.parse_args().compilers
    torch.set_num_threads(1)
    print(f"| | seconds to build with {first} | {second} | speed of {second} over {first}, 1 row | 128 rows |")
    for name, form in FORMS.items():
        calls, figures = map(list, zip(*(built(x, LinearSpec(form, torch.float32)) for x in compilers), strict=True))
        for rows in (1, 128):
            best = torch.tensor([[seconds(call, rows) for call in calls] for _ in range(15)]).amin(0)
            figures.append(float(best[0] / best[1]))
        print(f"| {name} | {' | '.join(f'{x:.2f}' for x in figures)} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["QCOMPILE_CACHE"]:
        main()
