"""Check and time the GPU kernels beside cuBLAS, ATen's tinygemm and GemLite, then a whole model's decode.

    python benchmarks/gpu.py [--only kernels|model] [--tune]
    TRITON_INTERPRET=1 python benchmarks/gpu.py --smoke

Weights are random, in bf16 with groups of 128. Each contender is first compared with a float32 matmul. It is then
replayed in a CUDA graph, over more copies of its weight than L2 holds, and its figure is the median of the replays.
`--tune` first tries other tiles, and writes the winners to the shipped configs. `--smoke` runs the same code at tiny
sizes, with or without a GPU: its times mean nothing.
"""

import argparse
import importlib.util
import itertools
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import qcompile
from qcompile.codegen.oracle import Operands
from qcompile.codegen.spec import LinearSpec, RowTransform
from qcompile.codegen.triton import configs
from qcompile.codegen.triton.configs import Config, Regime
from qcompile.codegen.triton.plan import plan
from qcompile.codegen.triton.stage import Plan, Stage
from qcompile.errors import QCompileWarning
from qcompile.ir.encodings import IntEncoding
from qcompile.ir.rounding import Rounding
from qcompile.runtime.gpu import TritonTarget
from qcompile.runtime.gpu.check import require_agreement
from qcompile.runtime.gpu.launch import building, load
from qcompile.runtime.gpu.stages import run
from qcompile.runtime.target import KernelBuildError

GROUP = 128
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
Calls = Sequence[Callable[[Tensor], Tensor]]  # one for each copy of the weight


@dataclass(frozen=True)
class Sizes:
    square: int
    hidden: int
    intermediate: int
    layers: int
    vocabulary: int
    new_tokens: int
    many_rows: tuple[int, ...]
    tuned_rows: tuple[int, ...]  # one for each regime
    most_candidates: int
    cycled_bytes: float
    replays: int

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """A Llama's `(N, K)`, alone and with their siblings merged."""
        hidden, wide = self.hidden, self.intermediate
        shapes = [(hidden, hidden), (wide, hidden), (hidden, wide), (3 * hidden, hidden), (2 * wide, hidden)]
        return shapes if self.replays > 1 else shapes[:1]


FULL = Sizes(8192, 4096, 11008, 32, 32000, 128, (256, 1024, 4096), (1, 4, 16, 64, 256, 2048), 16, 300e6, 15)
SMOKE = Sizes(128, 128, 128, 1, 64, 2, (70,), (1,), 2, 0, 1)


def microseconds(calls: Calls, x: Tensor, replays: int) -> float:
    """For one call. The first of `calls` must have run before, so that nothing compiles during the capture."""
    if DEVICE.type != "cuda":
        start = time.perf_counter()
        calls[0](x)
        return (time.perf_counter() - start) * 1e6
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for call in calls:
            call(x)
    for _ in range(replays + 1):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the GPU busy while the timed replay is being launched
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(calls))
    return statistics.median(times[1:])


class Layer:
    """One random weight, as each contender takes it."""

    def __init__(self, shape: tuple[int, int], bits: int, sizes: Sizes, activation_bits: int = 0) -> None:
        rows, columns = shape
        self.sizes, self.target = sizes, TritonTarget(DEVICE)
        self.codes = torch.randint(2**bits, shape, dtype=torch.uint8, device=DEVICE)
        self.zeros = torch.randint(2**bits, (rows, columns // GROUP), dtype=torch.uint8, device=DEVICE)
        # Powers of two, so that no contender's way of storing scales and zeros rounds them.
        self.scales = (2.0 ** -(torch.randint_like(self.zeros, 3).float() + bits + 3)).to(DTYPE)
        self.weight = IntEncoding(rows, columns, bits, GROUP, scale_dtype=DTYPE).pack(
            self.codes, self.scales, self.zeros
        )
        self.rounding = Rounding.of(activation_bits, None, columns) if activation_bits else None
        self.spec = LinearSpec(self.weight.encoding, DTYPE, RowTransform(rounding=self.rounding))
        self.name = f"{rows} x {columns}, {bits} bits" + f" by A{activation_bits}" * bool(activation_bits)

    @cached_property
    def dense(self) -> Tensor:
        return self.weight.dequantize()

    @cached_property
    def operands(self) -> list[Operands]:
        return [Operands(stored) for stored in self._copies(*self.target.pack(self.weight))]

    def generated(self) -> Calls:
        kernel = self.target.build([self.spec])[self.spec]
        return [partial(kernel, operands=operands) for operands in self.operands]

    def cublas(self) -> Calls:
        return [partial(F.linear, weight=weight) for (weight,) in self._copies(self.dense.to(DTYPE))]

    def tinygemm(self) -> Calls:
        """It computes `(code - 8) * scale + offset`."""
        aten = torch.ops.aten
        grid = torch.stack([self.scales, (8 - self.zeros.to(DTYPE)) * self.scales], -1).transpose(0, 1).contiguous()
        if DEVICE.type == "cuda":
            codes = aten._convert_weight_to_int4pack(self.codes[:, ::2] << 4 | self.codes[:, 1::2], 8)
            matmul = aten._weight_int4pack_mm
        else:
            codes, matmul = (
                aten._convert_weight_to_int4pack_for_cpu(self.codes.int(), 1),
                aten._weight_int4pack_mm_for_cpu,
            )
        return [lambda x, w=w, grid=grid: matmul(x, w, GROUP, grid) for w, grid in self._copies(codes, grid)]

    def gemlite(self) -> Calls:
        from gemlite import DType, GemLiteLinear

        (rows, columns), layers = self.codes.shape, []
        for _ in self.operands:
            layers.append(GemLiteLinear(self.weight.encoding.bits, GROUP, columns, rows, DType.BF16, DType.BF16))
            layers[-1].pack(self.codes, self.scales.clone(), self.zeros.to(DTYPE), None)
        return layers

    def time(self, name: str, calls: Calls, rows: int) -> float:
        """Microseconds. A peer's errors need only show that it was given the same weight: some add in 16 bits."""
        x = torch.randn(rows, self.spec.weight.columns, dtype=DTYPE, device=DEVICE)
        inputs = self.rounding(x.float()) if self.rounding and name == "qcompile" else x.float()
        actual, expected = calls[0](x), inputs @ self.dense.T
        if name == "qcompile":
            require_agreement(f"{self.name} at {rows} rows", actual, expected.to(DTYPE))
        elif not (actual - expected).norm() < 0.05 * expected.norm():
            raise SystemExit(f"{name} gives a wrong result for {self.name} at {rows} rows")
        return microseconds(calls, x, self.sizes.replays)

    def _copies(self, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
        count = int(self.sizes.cycled_bytes // sum(tensor.nbytes for tensor in tensors)) + 1
        return [tuple(tensor.clone() for tensor in tensors) for _ in range(count)]


def report(work: str, ours: float, peer: str, theirs: float, bar: float) -> None:
    ratio = theirs / ours
    verdict = "met" if ratio >= bar else "MISSED"
    print(f"| {work} | {ours:.1f} | {peer} | {theirs:.1f} | {ratio:.2f} | {bar:g} | {verdict} |", flush=True)


def time_kernels(sizes: Sizes) -> None:
    def race(layer: Layer, rows: int, peers: Sequence[str], bar: float) -> float:
        ours = layer.time("qcompile", layer.generated(), rows)
        for peer in peers:
            report(f"{layer.name}, {rows} rows", ours, peer, layer.time(peer, getattr(layer, peer)(), rows), bar)
        return ours

    square = (sizes.square, sizes.square)
    at_four = race(Layer(square, 4, sizes), 1, ["cublas"], 2.2)
    for bits in (2, 3):
        layer = Layer(square, bits, sizes)
        report(f"{layer.name}, 1 rows", race(layer, 1, [], 1), "4 bits", at_four, 1)
    has_gemlite = DEVICE.type == "cuda" and importlib.util.find_spec("gemlite") is not None
    for shape in sizes.shapes:
        layer = Layer(shape, 4, sizes)
        for rows in (1, 16):
            race(layer, rows, ["tinygemm", "gemlite"] if has_gemlite else ["tinygemm"], 1)
        for rows in sizes.many_rows:
            race(layer, rows, ["cublas"], 0.85)
    for bits, activation_bits in ((8, 8), (4, 8), (4, 4)):  # the kernel that rounds the rows is timed too
        layer = Layer((sizes.hidden, sizes.hidden), bits, sizes, activation_bits)
        for rows in (1, *sizes.many_rows):
            race(layer, rows, ["cublas"], 1)
    if not has_gemlite:
        print("| GemLite was not run: it needs a GPU and `pip install gemlite` | | | | | | |")


def candidates(shipped: Config, regime: Regime) -> Iterator[Config]:
    """The shipped config first. Four warps or more select Hopper's `wgmma`, and fewer select `mma`."""
    yield shipped
    if regime.value <= 4:
        tiles = itertools.product((8, 4, 2), ((32, 2), (64, 2), (128, 4)))
        yield replace(shipped, stages=3)
        yield replace(shipped, stages=6)
        yield from (Config(shipped.rows, height // lanes, warps, 4, lanes) for lanes, (height, warps) in tiles)
    elif regime.value <= 64:
        tiles = itertools.product((0, 2, 4), ((32, 2), (64, 2), (64, 4), (128, 4), (128, 8)))
        yield from (Config(shipped.rows, outputs, warps, 4, 1, programs) for programs, (outputs, warps) in tiles)
    else:
        shapes = ((128, 64, 4), (64, 128, 4), (128, 128, 4), (128, 128, 8), (128, 256, 8), (256, 128, 8))
        splitting = itertools.product((0, 1) if regime is Regime.GEMM512 else (0,), shapes)
        yield from (Config(*tile, 3, 1, programs) for programs, tile in splitting)


def precompile(stages: Plan) -> None:
    for source in (stage.source for stage in stages if isinstance(stage, Stage)):
        arguments = [dtype for _, dtype in source.pointers] + [1] * len(source.integers)
        with building(source.name):
            load(source).warmup(*arguments, grid=(1,), **dict(source.options))


def tune(layer: Layer, rows: int, path: Path) -> None:
    spec, platform, regime = layer.spec, layer.target.platform, Regime.of(rows)
    shipped = configs.choose(spec, regime, platform)
    fitting = [config for config in candidates(shipped, regime) if configs.fits(spec, config, platform)]
    plans = {config: plan(spec, regime, platform, config) for config in fitting[: layer.sizes.most_candidates]}
    with ThreadPoolExecutor() as pool:
        builds = {config: pool.submit(precompile, stages) for config, stages in plans.items()}
    times = {}
    for config, stages in plans.items():
        try:
            builds[config].result()
            with building("the launch failed"):
                calls = [partial(run, spec, stages, operands=operands) for operands in layer.operands]
                times[config] = layer.time("qcompile", calls, rows)
        except KernelBuildError as error:
            print(f"Passed over {config}: {error}")
    best = min(times, key=times.__getitem__)
    configs.record(spec, regime, platform, best, path)
    print(f"{layer.name}, {regime.label}: {times[best]:.1f} us with {best}, the best of {len(times)}", flush=True)


class Clock:
    """A streamer that notes when each token arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[0]  # the prompt's


def token_microseconds(generate: Callable[..., object], prompt: Tensor, sizes: Sizes) -> float:
    """From the first new token to the last, in the best run: the early ones compile and capture."""
    clocks = [Clock() for _ in range(min(4, sizes.replays))]
    for clock in clocks:
        generate(prompt, max_new_tokens=sizes.new_tokens, do_sample=False, streamer=clock)
    return min((clock.times[-1] - clock.times[0]) / (len(clock.times) - 1) for clock in clocks) * 1e6


def time_model(sizes: Sizes) -> None:
    config = transformers.LlamaConfig(
        vocab_size=sizes.vocabulary,
        hidden_size=sizes.hidden,
        intermediate_size=sizes.intermediate,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.hidden // 128,
        eos_token_id=None,
    )
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval()
    scheme, rotations = qcompile.Scheme(4, GROUP), ("R1", "R2", "R4")
    compiled = qcompile.compile(model, scheme, method="rtn", rotate=rotations, kernels="triton", device=DEVICE)
    prompt = torch.randint(sizes.vocabulary, (1, 8), device=DEVICE)

    # The graph of GEMVs and decode attention must agree with the forward pass, which shares neither.
    result = compiled.generate(prompt, max_new_tokens=3, return_dict_in_generate=True, output_logits=True)
    decoded, forward = result.logits[-1], compiled(result.sequences[:, :-1]).logits[:, -1]
    if not (error := (decoded - forward).norm() / decoded.norm()) < 0.2:
        raise SystemExit(f"The decode step's logits differ from the forward pass's by {error:.2g} of their size")

    ours = token_microseconds(compiled.generate, prompt, sizes)
    # With a static cache on a GPU, transformers compiles the step with mode="reduce-overhead", which is CUDA graphs.
    theirs = token_microseconds(partial(model.generate, cache_implementation="static"), prompt, sizes)
    report(f"a token of a {sizes.layers}-layer Llama with R1, R2, R4", ours, "torch.compile", theirs, 2)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=("kernels", "model"))
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--configs", type=Path, default=configs.SHIPPED, help="the file that --tune updates")
    parser.add_argument("--smoke", action="store_true")
    options = parser.parse_args(arguments)
    if DEVICE.type != "cuda" and not options.smoke:
        parser.error("there is no CUDA device; use --smoke with TRITON_INTERPRET=1")
    if options.smoke and options.tune and options.configs == configs.SHIPPED:
        parser.error("a smoke run must not tune the shipped configs; give --configs a copy")
    sizes = SMOKE if options.smoke else FULL
    torch.manual_seed(0)
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "Triton's interpreter"
    print(f"{name}, torch {torch.__version__}{', smoke run' * options.smoke}")

    with warnings.catch_warnings(action="error", category=QCompileWarning):  # a fallback must not be timed
        if options.tune:
            for shape in dict.fromkeys([(sizes.square, sizes.square), *sizes.shapes]):
                layer = Layer(shape, 4, sizes)
                for rows in sizes.tuned_rows:
                    tune(layer, rows, options.configs)
            for bits in (2, 3):
                tune(Layer((sizes.square, sizes.square), bits, sizes), 1, options.configs)
        print("| work | qcompile, us | peer | peer, us | speed-up | bar | |\n" + "| --- " * 7 + "|")
        if options.only != "model":
            time_kernels(sizes)
        if options.only != "kernels":
            time_model(sizes)


if __name__ == "__main__":
    main()
