"""A random layer as each contender of `gpu.py` takes it, and the way that one is checked and timed."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from gpu_run import Run, Sizes
from torch import Tensor

from qcompile import Scheme
from qcompile.codegen.oracle import Operands, oracle
from qcompile.codegen.spec import LinearSpec, Norm, RowTransform
from qcompile.codegen.triton.stage import Plan, sources_of
from qcompile.ir.encodings import (
    BlockEncoding,
    Fp8Encoding,
    IntEncoding,
    Iq4Encoding,
    KQuantEncoding,
    Mxfp4Encoding,
    Nvfp4Encoding,
    TableEncoding,
    TrellisEncoding,
    Zero,
)
from qcompile.ir.encodings.levels import IQ4
from qcompile.ir.ops import Activation
from qcompile.ir.rounding import Rounding
from qcompile.runtime.gpu import TritonTarget
from qcompile.runtime.gpu.check import require_agreement
from qcompile.runtime.gpu.counters import own_counters
from qcompile.runtime.gpu.launch import precompile

Calls = Sequence[Callable[[], Tensor]]  # one for each copy of the weight

PUBLISHED = {  # the bits of each encoding, and how to make it for some rows and columns
    "fp8": (8, partial(Fp8Encoding.of, group_size=None, group_rows=1, scale_dtype=torch.bfloat16)),
    "fp8 in blocks": (8, partial(Fp8Encoding.of, group_size=128, group_rows=128, scale_dtype=torch.bfloat16)),
    "nvfp4": (4, Nvfp4Encoding.of),
    "mxfp4": (4, Mxfp4Encoding.of),
    **{f"q{bits}_k": (bits, partial(KQuantEncoding.of, bits=bits)) for bits in range(2, 7)},
    "iq4_xs": (4, Iq4Encoding.of),
    "iq4_nl": (4, partial(TableEncoding, bits=4, group_size=32, zero=Zero.IMPLIED, levels=IQ4)),
    "q4_1": (4, partial(IntEncoding, bits=4, group_size=32, zero=Zero.OFFSET)),
}


@dataclass(frozen=True)
class Work:
    """The kind of a layer. The defaults are the default scheme's, with nothing fused."""

    outputs: int
    inputs: int
    bits: int = Scheme().bits
    group: int = Scheme().group_size
    zero: Zero = Zero.INTEGER
    encoding: str = "int"  # or "trellis", or one of `PUBLISHED`
    activation_bits: int = 0
    norm: bool = False  # an RMSNorm with a gain
    hadamard: int = 0
    gated: bool = False
    residual: bool = False

    def spec(self, dtype: torch.dtype) -> LinearSpec:
        rounding = Rounding.of(self.activation_bits, None, self.inputs) if self.activation_bits else None
        prologue = RowTransform(hadamard=self.hadamard, rounding=rounding)
        if self.norm:
            prologue = replace(prologue, norm=Norm.RMS, eps=1e-6, gain=True)
        sizes = self.outputs, self.inputs, self.bits, self.group
        if self.encoding in PUBLISHED:
            weight = PUBLISHED[self.encoding][1](self.outputs, self.inputs)
        else:
            weight = TrellisEncoding(*sizes) if self.encoding == "trellis" else IntEncoding(*sizes, self.zero)
        activation = Activation.SILU if self.gated else None
        return LinearSpec(weight, dtype, prologue, activation=activation, gated=self.gated, residual=self.residual)

    def bare(self) -> "Work":
        return replace(self, norm=False, hadamard=0, gated=False, residual=False)

    def name(self, rows: int) -> str:
        fused = [name for name in ("norm", "hadamard", "gated", "residual") if getattr(self, name)]
        scheme = (
            f"W{self.bits}A{self.activation_bits or 16} {f'g{self.group}' if self.encoding == 'int' else self.encoding}"
        )
        return ", ".join([f"{self.outputs} x {self.inputs}", scheme, *fused, f"{rows} row{'s' * (rows > 1)}"])


def llama_layers(sizes: Sizes) -> list[Work]:
    """A Llama's kernels under the calibrated default recipe, those that take the most time first."""
    hidden, wide = sizes.hidden, sizes.intermediate
    return [
        Work(2 * wide, hidden, norm=True, hadamard=64, gated=True),
        Work(3 * hidden, hidden, norm=True, hadamard=64),
        Work(hidden, wide, hadamard=64, residual=True),
        Work(hidden, hidden, residual=True),
        Work(sizes.vocabulary, hidden, bits=8, zero=Zero.IMPLIED, norm=True),
    ]


def build(run: Run, plans: Iterable[Plan]) -> None:
    """Compile the kernels of many plans at once. One that fails is reported when it is launched."""
    with run.attempt("building kernels", "qcompile"):
        precompile([source for stages in plans for source in sources_of(stages)], run.device)


class Layer:
    """One random weight and input. Each method that gives `Calls` is a contender. Peers take only a bare layer."""

    def __init__(self, run: Run, work: Work, rows: int) -> None:
        self.run, self.work, self.spec, self.name = run, work, work.spec(run.dtype), work.name(rows)
        self.target, top = TritonTarget(run.device), 2**work.bits
        # A generator of its own, since a capture that fails leaves torch's default one unusable.
        source = {"generator": torch.Generator(run.device).manual_seed(0), "device": run.device}
        integers, normal = partial(torch.randint, dtype=torch.uint8, **source), partial(torch.randn, **source)
        form = self.spec.weight
        grid = work.outputs, form.groups
        self.codes, self.zeros = integers(top, (work.outputs, work.inputs)), integers(top, grid)
        # Powers of two, so that no contender's way of storing scales and zeros rounds them.
        self.scales = (2.0 ** -(integers(3, grid).float() + work.bits + 3)).to(run.dtype)
        if isinstance(form, BlockEncoding):
            first = 118 if isinstance(form, Mxfp4Encoding) else 1  # its scales are powers of two, with no unit
            codes, units = integers(first, first + 8, grid), self.scales[:, : work.inputs // (form.block or 1)] / 16
            fields = {"scale_codes": codes, "offset_codes": codes, "units": units, "offset_units": units * top / 2}
            self.weight = form.from_fields({"codes": self.codes, **fields})
        else:
            zeros = self.zeros * self.scales if form.zero is Zero.OFFSET else self.zeros
            self.weight = form.pack(self.codes, self.scales, zeros)
        self.x = normal(rows, work.inputs, dtype=run.dtype)
        self._others = Operands(
            gain=1 + normal(work.inputs) / 4 if work.norm else None,
            residual=normal(rows, self.spec.outputs, dtype=run.dtype) if work.residual else None,
        )

    @cached_property
    def operands(self) -> list[Operands]:
        return [self._others._replace(weight=stored) for stored in self._copies(*self.target.pack(self.weight))]

    @cached_property
    def expected(self) -> Tensor:
        """The result from a matmul in float32."""
        return oracle(replace(self.spec, dtype=torch.float32), self.x.float(), self.weight.dequantize(), self._others)

    def qcompile(self) -> Calls:
        kernel = self.target.build([self.spec])[self.spec]
        return [partial(kernel, self.x, operands) for operands in self.operands]

    def cublas(self) -> Calls:
        return [partial(F.linear, self.x, w) for (w,) in self._copies(self.weight.dequantize().to(self.x.dtype))]

    def tinygemm(self) -> Calls:
        """It computes `(code - 8) * scale + offset`."""
        aten, offsets = torch.ops.aten, (8 - self.zeros.to(self.x.dtype)) * self.scales
        grid = torch.stack([self.scales, offsets], -1).transpose(0, 1).contiguous()
        if self.x.is_cuda:
            codes = aten._convert_weight_to_int4pack(self.codes[:, ::2] << 4 | self.codes[:, 1::2], 8)
            matmul = aten._weight_int4pack_mm
        else:
            codes = aten._convert_weight_to_int4pack_for_cpu(self.codes.int(), 1)
            matmul = aten._weight_int4pack_mm_for_cpu
        return [partial(matmul, self.x, w, self.work.group, grid) for w, grid in self._copies(codes, grid)]

    def gemlite(self) -> Calls:
        from gemlite import DType, GemLiteLinear

        work, layers = self.work, []
        for _ in self.operands:
            layers.append(GemLiteLinear(work.bits, work.group, work.inputs, work.outputs, DType.BF16, DType.BF16))
            layers[-1].pack(self.codes, self.scales.clone(), self.zeros.to(self.x.dtype), None)
        return [partial(layer, self.x) for layer in layers]

    def measure(self, calls: Calls, *, is_peer: bool = False) -> float:
        """The microseconds for one call. Raises if the result of the timed calls is wrong."""
        microseconds, actual = _replayed(calls, self.run.sizes) if self.x.is_cuda else _interpreted(calls[0])
        if not is_peer:
            require_agreement(self.name, actual, self.expected.to(actual.dtype))
            return microseconds
        # A peer need only show that it was given the same weight: some add in 16 bits.
        if not (error := (actual - self.expected).norm() / self.expected.norm()) < 0.05:
            raise ValueError(f"the result is off by {float(error):.2g} of its size")
        return microseconds

    def _copies(self, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
        count = int(self.run.sizes.cycled_bytes // sum(tensor.nbytes for tensor in tensors)) + 1
        return [tuple(tensor.clone() for tensor in tensors) for _ in range(count)]


def _replayed(calls: Calls, sizes: Sizes) -> tuple[float, Tensor]:
    """The median time for one call over the replays of a CUDA graph, and the last call's result."""
    device = calls[0]().device  # this call compiles and checks what the capture must not
    calls = [*calls] * -(-sizes.fewest_calls // len(calls))
    graph, times = torch.cuda.CUDAGraph(), []
    # The outer block restores the stream, which `torch.cuda.graph` does not after a capture that fails.
    with own_counters(device) as counters, torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
        for call in calls:
            result = call()
    for _ in range(sizes.repeats):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the GPU busy while the timed replay is being launched
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(calls))
    if counters.any():
        raise ValueError("a kernel did not leave its counters at zero")
    return statistics.median(times), result.clone()


def _interpreted(call: Callable[[], Tensor]) -> tuple[float, Tensor]:
    start = time.perf_counter()
    result = call()
    return (time.perf_counter() - start) * 1e6, result
