"""One 4096 x 4096 linear on the CPU, beside ATen's int4 kernel and torch's `linear`; and attention alone.

    python benchmarks/cpu_kernels.py [--size 4096] [--rounds 9] [--only encodings attention]

Every contender cycles through more weights than the caches hold, and they take turns within each round. Each figure is
the median over the rounds, and includes the call from Python.
"""

import argparse
import ctypes
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

from qcompile.codegen.cpu.toolchain import Toolchain, chosen_isa, load_threaded
from qcompile.codegen.oracle import Operands
from qcompile.codegen.spec import AttentionSpec, LinearSpec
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
from qcompile.runtime.cpu.attention import KeyStore
from qcompile.runtime.cpu.instructions import Floats
from qcompile.runtime.cpu.library import attention_part, require_memory, shared_library
from qcompile.runtime.cpu.states import with_shorts
from qcompile.system.threads import thread_count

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


def float_linear(size: int, dtype: torch.dtype) -> Calls:
    weight = torch.randn(size, size).to(dtype)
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
    specs = {"4 bits": spec, "exact activations": replace(spec, exact_activations=True)}
    ours = generated(specs | {"8 bits": replace(spec, weight=IntEncoding(size, size, 8, size, Zero.IMPLIED))})
    narrow = {"ATen int4": aten_int4(size), "bf16 linear": float_linear(size, torch.bfloat16)}
    all_calls = ours | narrow | {"float32 linear": float_linear(size, torch.float32)}
    print(f"\nmicroseconds\n{'rows':>5}", *(f"{name:>18}" for name in all_calls))
    for rows in (1, 4, 16, 128, 512):
        x = torch.randn(rows, size)
        seconds = race(
            {name: (calls, x.bfloat16() if name in narrow else x) for name, calls in all_calls.items()}, rounds
        )
        print(f"{rows:>5}", *(f"{value * 1e6:>18,.0f}" for value in seconds.values()))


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


def float_peak() -> float:
    """Float32 products a second, by cpu_peak.cpp."""
    source = Path(__file__).with_name("cpu_peak.cpp").read_text(encoding="utf-8")
    multiply = load_threaded(Toolchain.find(chosen_isa()).build(source)).qc_multiply_floats
    multiply.restype, multiply.argtypes = ctypes.c_double, (ctypes.c_int64, ctypes.c_int)
    call = partial(multiply, 1_000_000, thread_count())
    return call() / race({"peak": ([lambda _: call()], torch.empty(0))}, 5)["peak"]


def attention_over(spec: AttentionSpec, k: torch.Tensor, v: torch.Tensor) -> Calls:
    """The step's attention kernel on a cache that holds `k` and `v`, in bfloat16 unless the spec has bits."""
    library, layers = shared_library(Toolchain.find(chosen_isa())), len(copies(2 * k.numel() * 2))
    store = KeyStore(library, [spec] * layers, torch.bfloat16, [(k, v)] * layers, torch.ones(len(k), k.shape[2]))
    attend = library[attention_part(spec.cache_bits, store.native.type, is_forward=True)].qc_attend

    def call(layer: int, q: torch.Tensor) -> torch.Tensor:
        out, places = torch.empty(len(q), q.shape[2], *q.shape[1::2]), (store.native, store.heads[layer])
        queries = Floats(q.data_ptr(), *q.stride()[:3]), q.shape[2]
        require_memory(attend(*map(ctypes.byref, places), *queries, out.data_ptr(), thread_count()))
        return out.transpose(1, 2)

    return [partial(call, layer) for layer in range(layers)]


def by_heads(size: int, rounds: int) -> None:
    """Each thread has a sequence of `size` keys, all of which its queries see. The error is against float64."""
    peak, counts = float_peak(), (1, 4, 8, 128)
    print(f"\nattention over {size} keys, in GB/s of cache; float32 peaks at {peak / 1e9:.0f} G products/s")
    print(f"{'heads, key heads, width':<36}", *(f"{n:>5} new " for n in counts[:-1]), " 128, of that peak   error")
    for heads, kv_heads, width in ((9, 3, 64), (32, 8, 64), (32, 8, 128), (16, 2, 128), (8, 8, 128)):
        k, v = torch.randn(2, thread_count(), kv_heads, size, width)
        queries = {n: 2 * torch.randn(thread_count(), heads, n, width) for n in counts}
        exact = F.scaled_dot_product_attention(queries[4].double(), k.double(), v.double(), enable_gqa=True)
        plain = AttentionSpec(heads, kv_heads, width, width, width**-0.5)
        for spec in dict.fromkeys([with_shorts(plain, chosen_isa()), plain]):
            calls, name = attention_over(spec, k, v), "16-bit integers" if spec.cache_bits else "bfloat16"
            *few, many = (race({name: (calls, q)}, rounds)[name] for q in queries.values())
            share, error = 2 * queries[128].numel() * size / many / peak, (calls[0](queries[4]) - exact).norm()
            rates = (f"{2 * k.numel() * 2 / seconds / 1e9:>10.1f}" for seconds in few)
            print(
                f"{heads:>2}, {kv_heads}, {width:<12}{name:<17}", *rates, f"{share:>18.0%}{error / exact.norm():>8.2%}"
            )


def main() -> None:
    tables = {"rows": by_rows, "formats": by_format, "encodings": by_encoding, "attention": by_heads}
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
