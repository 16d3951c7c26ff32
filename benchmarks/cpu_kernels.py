"""One 4096 x 4096 linear on the CPU, beside ATen's int4 kernel and bf16 `linear`.

    python benchmarks/cpu_kernels.py [--size 4096] [--rounds 9] [--only encodings]

Every contender cycles through more weights than the caches hold, and they take turns within each round. Each figure is
the median over the rounds, and includes the call from Python.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

from qcompile.codegen.oracle import Operands
from qcompile.codegen.spec import LinearSpec
from qcompile.ir.encodings import (
    BlockEncoding,
    Fp8Encoding,
    GroupedEncoding,
    IntEncoding,
    Iq4Encoding,
    KQuantEncoding,
    Mxfp4Encoding,
    Nvfp4Encoding,
    PackedWeight,
    TableEncoding,
    TrellisEncoding,
    Zero,
)
from qcompile.ir.encodings.levels import IQ4
from qcompile.runtime.cpu import CppTarget, memory_bandwidth

CYCLED_BYTES = 400e6
Calls = Sequence[Callable[[torch.Tensor], object]]  # one for each copy of the weight


def copies(nbytes: int, cycled: float = CYCLED_BYTES) -> range:
    return range(min(256, int(cycled // nbytes) + 1))


def generated(specs: dict[str, LinearSpec], cycled: float = CYCLED_BYTES) -> dict[str, Calls]:
    """The specs' copies lie shuffled among one another, since some stretches of memory are faster than others."""
    target = CppTarget()
    kernels = target.build(list(specs.values()))
    weights = {name: random_weight(spec.weight) for name, spec in specs.items()}
    names = [name for name, spec in specs.items() for _ in copies(spec.weight.nbytes, cycled)]
    calls: dict[str, list[Callable[[torch.Tensor], object]]] = {name: [] for name in specs}
    for name in (names[index] for index in torch.randperm(len(names))):
        calls[name].append(partial(kernels[specs[name]], operands=Operands(target.pack(weights[name]))))
    return calls


def random_weight(form: GroupedEncoding) -> PackedWeight:
    codes = torch.randint(2**form.bits, (form.rows, form.columns), dtype=torch.uint8)
    if isinstance(form, BlockEncoding):
        count, units = len(form.scale_levels), torch.rand(form.rows, form.columns // (form.block or 1))
        steps = torch.randint(count // 2 - 4, count // 2 - 1, (form.rows, form.groups))  # of like sizes
        fields = {"codes": codes, "scale_codes": steps, "units": units, "offset_codes": steps}
        return form.from_fields(fields | {"offset_units": units * (2**form.bits - 1) / 2})
    scales = torch.rand(form.rows, form.groups).to(form.scale_dtype)
    if form.zero is Zero.OFFSET:
        return form.pack(codes, scales, scales * (2**form.bits - 1) / 2)
    return form.pack(codes, scales, codes[:, : form.groups])


def aten_int4(size: int) -> Calls:
    codes = torch.ops.aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (size, size), dtype=torch.int32), 1)
    scales = torch.rand(size // 64, size, 2).bfloat16()

    def call(codes: torch.Tensor, scales: torch.Tensor, x: torch.Tensor) -> object:
        return torch.ops.aten._weight_int4pack_mm_for_cpu(x, codes, 64, scales)

    return [partial(call, codes.clone(), scales.clone()) for _ in copies(codes.nbytes + scales.nbytes)]


def bf16_linear(size: int) -> Calls:
    weight = torch.randn(size, size).bfloat16()
    return [partial(F.linear, weight=weight.clone()) for _ in copies(weight.nbytes)]


def race(contenders: dict[str, tuple[Calls, torch.Tensor]], rounds: int) -> dict[str, float]:
    """Median seconds a call. A turn lasts 30 ms or more, and goes on from the copy where the last one stopped."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    used = dict.fromkeys(contenders, 0)
    for _ in range(rounds + 1):
        for name, (calls, x) in contenders.items():
            first, start = used[name], time.perf_counter()
            while (elapsed := time.perf_counter() - start) < 0.03:
                calls[used[name] % len(calls)](x)
                used[name] += 1
            times[name].append(elapsed / (used[name] - first))
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def by_rows(size: int, rounds: int) -> None:
    spec = LinearSpec(IntEncoding(size, size, 4, 64), torch.float32)
    ours = generated({"qcompile": spec, "exact activations": replace(spec, exact_activations=True)})
    peers = {"ATen int4": aten_int4(size), "bf16 linear": bf16_linear(size)}
    print(
        f"\n4 bits, groups of 64, microseconds\n{'rows':>5}", *(f"{name:>18}" for name in ours | peers), "  speed-ups"
    )
    for rows in (1, 4, 16, 128, 512):
        x = torch.randn(rows, size)
        contenders = {name: (calls, x if name in ours else x.bfloat16()) for name, calls in (ours | peers).items()}
        seconds = race(contenders, rounds)
        ratios = ", ".join(f"{seconds[name] / seconds['qcompile']:.2f} x {name}" for name in peers)
        print(f"{rows:>5}", *(f"{value * 1e6:>18,.0f}" for value in seconds.values()), " ", ratios)


def by_format(size: int, rounds: int) -> None:
    pairs = [(4, 64), *((bits, 64) for bits in (1, 2, 3, 5, 6, 7, 8)), (4, 32), (4, 40), (4, 128), (4, size)]
    forms = {f"{bits} bits, groups of {group}": IntEncoding(size, size, bits, group) for bits, group in pairs}
    forms |= {f"{bits} bits, trellis": TrellisEncoding(size, size, bits, 64) for bits in TrellisEncoding.BITS}
    x = torch.randn(1, size)
    kernels = generated({name: LinearSpec(form, torch.float32) for name, form in forms.items()})
    seconds = race({name: (calls, x) for name, calls in kernels.items()}, rounds)
    rates = {name: form.nbytes / seconds[name] for name, form in forms.items()}
    print(f"\n{'one row':<24}{'microseconds':>14}{'stored GB/s':>14}{'of the first':>14}")
    for name, rate in rates.items():
        print(f"{name:<24}{seconds[name] * 1e6:>14,.0f}{rate / 1e9:>14.1f}{rate / next(iter(rates.values())):>14.2f}")


def by_encoding(size: int, rounds: int) -> None:
    shape = size, size
    quantiles = torch.special.ndtri(torch.cat([torch.linspace(0.032, 0.5, 8), torch.linspace(0.5, 0.968, 9)[1:]]))
    forms = {
        "4 bits, groups of 64": IntEncoding(*shape, 4, 64),
        "8 bits, whole rows": IntEncoding(*shape, 8, size, Zero.IMPLIED),
        "Q4_1": IntEncoding(*shape, 4, 32, Zero.OFFSET),
        **{f"Q{bits}_K": KQuantEncoding.of(*shape, bits) for bits in KQuantEncoding.group_sizes},
        "IQ4_XS": Iq4Encoding.of(*shape),
        "IQ4_NL": TableEncoding(*shape, 4, 32, Zero.IMPLIED, levels=IQ4),
        "NF4": TableEncoding(*shape, 4, 64, Zero.IMPLIED, levels=tuple((quantiles / quantiles[-1]).tolist())),
        "NVFP4": Nvfp4Encoding.of(*shape),
        "MXFP4": Mxfp4Encoding.of(*shape),
        "FP8": Fp8Encoding.of(*shape, None, 1, torch.float32),
    }
    kernels = generated({name: LinearSpec(form, torch.float32) for name, form in forms.items()}, CYCLED_BYTES / 2)
    one, many = (
        race({name: (calls, torch.randn(n, size)) for name, calls in kernels.items()}, rounds) for n in (1, 128)
    )
    first = next(iter(forms))
    print(f"\n{'speed, of the first':<24}{'1 row':>14}{'stored GB/s':>14}{'128 rows':>14}")
    for name, form in forms.items():
        rate = form.nbytes / one[name] / 1e9
        print(f"{name:<24}{one[first] / one[name]:>14.2f}{rate:>14.1f}{many[first] / many[name]:>14.2f}")


def main() -> None:
    tables = {"rows": by_rows, "formats": by_format, "encodings": by_encoding}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", nargs="+", choices=tables, default=list(tables))
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print(f"{torch.get_num_threads()} threads, which read memory at {memory_bandwidth() / 1e9:.1f} GB/s")
    for name in arguments.only:
        tables[name](arguments.size, arguments.rounds)


if __name__ == "__main__":
    main()
