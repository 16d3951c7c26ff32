"""The comparison with the portable kernel that a kernel must pass on first use, unless its instruction set is proven.

It runs in a forked child, so an instruction that the processor refuses ends only that child. The verdict is cached.
"""

import faulthandler
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from qcompile.codegen.cpu.tiling import modelled_tiling
from qcompile.codegen.oracle import Operands, output_type
from qcompile.codegen.spec import EmbeddingSpec, FloatFormat, Format, KernelSpec, LinearSpec, RowSpec, Weight
from qcompile.errors import KernelBuildError
from qcompile.ir.encodings import BlockEncoding, Fp8Encoding, PackedWeight, TableEncoding
from qcompile.runtime.cpu.kernel import CppKernel
from qcompile.system.code_cache import cached_file, cached_path

Built = tuple[CppKernel, tuple[Path, ...]]  # with the binaries that it runs
Pack = Callable[[Weight], tuple[Tensor, ...]]

_PERIOD = 48  # outputs. The weight repeats after so many, and the portable kernel, which is slow, computes only those
_ROWS = (1, 2, 4, 19)  # each loop on packed codes, and then whole strips and half of one
_TOLERANCE = 0.08  # of a typical output. Two sets round activations differently, by up to 0.03 after a gate
_HUGE = 1e25  # a row of this size fails the guard, and is multiplied in float
_SECONDS = 300
_FAULTS = ("SIGILL", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGTRAP", "SIGABRT")


def require_agreement(
    kernels: Sequence[Built],
    pack: Pack,
    build_portable: Callable[[Sequence[KernelSpec]], Sequence[Built]],
    pack_portable: Pack,
) -> None:
    """Raise `KernelBuildError` unless all `kernels` pass."""
    processor = torch.cpu.get_capabilities().get("cpu_name")  # several may share a cache
    keys = [repr(([path.name for path in binaries], kernel.spec, processor)) for kernel, binaries in kernels]
    new = [kernel for (kernel, _), key in zip(kernels, keys, strict=True) if not cached_path(key, ".verdict").exists()]
    twins = {x.spec: x for x, _ in build_portable([_one_period(kernel.spec) for kernel in new])} if new else {}

    def judge(kernel: CppKernel, path: Path) -> None:
        portable = twins.get(small := _one_period(kernel.spec)) or build_portable([small])[0][0]
        path.write_text(_isolated(partial(_disagreement, kernel, pack, portable, pack_portable)), encoding="utf-8")

    for (kernel, _), key in zip(kernels, keys, strict=True):
        if fault := cached_file(key, ".verdict", partial(judge, kernel)).read_text(encoding="utf-8"):
            raise KernelBuildError(f"on its first use, {_described(kernel.spec)} {fault}")


def _described(spec: KernelSpec) -> str:
    if isinstance(spec, RowSpec):
        return f"the kernel for rows of {spec.width}"
    return f"the kernel for a {spec.weight.rows}x{spec.weight.columns} {spec.weight.name} weight"


def _one_period(spec: KernelSpec) -> KernelSpec:
    if isinstance(spec, RowSpec):
        return spec
    if isinstance(spec, EmbeddingSpec):
        return replace(spec, weight=replace(spec.weight, rows=min(spec.weight.rows, _PERIOD)))
    rows = min(spec.outputs, _PERIOD) * (1 + spec.gated)
    return replace(spec, weight=replace(spec.weight, rows=rows), experts=0, fan=1)


def _disagreement(kernel: CppKernel, pack: Pack, portable: CppKernel, pack_portable: Pack) -> str:
    """Run both kernels on seeded inputs. Says what is wrong, or nothing."""
    generator, spec, short = torch.Generator().manual_seed(0), kernel.spec, portable.spec
    normal = partial(torch.randn, generator=generator, dtype=torch.float32)
    if isinstance(spec, EmbeddingSpec):
        assert isinstance(short, EmbeddingSpec)
        weight, ids = _random_weight(short.weight, generator), torch.linspace(0, spec.weight.rows - 1, 64).long()
        stored = pack(weight[torch.arange(spec.weight.rows) % _PERIOD])
        pairs = [(kernel(ids, Operands(stored)), portable(ids % _PERIOD, Operands(pack_portable(weight))))]
        return _judged(pairs, _TOLERANCE, by_column=False)

    width, transform = (
        (spec.width, spec.transform) if isinstance(spec, RowSpec) else (spec.weight.columns, spec.prologue)
    )
    order = torch.randperm(width, generator=generator).int()
    operands = Operands(gain=1 + normal(width) / 4, shift=normal(width) / 4, order=order)
    inputs, tolerance = [normal(rows, width) for rows in _ROWS], _TOLERANCE * (2 if transform.rounding else 1)
    inputs[-1][0, width // 2] = inputs[-2][0, -1] = 15  # outliers
    if isinstance(spec, RowSpec):  # where a scheme rounds, a value midway between two codes may go to either
        return _judged([(kernel(x, operands), portable(x, operands)) for x in inputs], tolerance, by_column=False)

    assert isinstance(short, LinearSpec)
    outputs = torch.arange(spec.outputs) % _PERIOD
    rows = torch.cat([outputs, outputs + short.outputs]) if spec.gated else outputs
    weight, bias = _random_weight(short.weight, generator), normal(short.weight.rows)
    own = operands._replace(weight=pack(weight[rows]), bias=bias[rows])
    other = operands._replace(weight=pack_portable(weight), bias=bias)

    def both(x: Tensor) -> tuple[Tensor, Tensor]:
        """An expert's kernel, or a convolution's on rows, is an ordinary linear's."""
        changes = {"experts": 0, "fan": 1} | ({"patches": None} if x.dim() == 2 else {})
        first, second = (
            replace(k, spec=replace(linear, **changes), tiling=modelled_tiling(linear, 0, 0))  # type: ignore[arg-type]
            for k, linear in ((kernel, spec), (portable, short))
        )
        residual = normal(output_type(second.spec, x)[0])
        actual = first(x, own._replace(residual=residual[..., outputs]))
        return actual, second(x, other._replace(residual=residual))[..., outputs]

    if patches := spec.patches:
        sizes = [(size - 1) * apart + 3 for size, apart in zip(patches.kernel, patches.dilation, strict=True)]
        inputs.append(normal(2, *sizes, width // patches.taps))
    pairs = list(map(both, inputs))
    if not spec.gated:  # whose product would overflow
        actual, expected = both(_HUGE * inputs[1])
        pairs.append((actual / _HUGE, expected / _HUGE))
    return _judged(pairs, tolerance, by_column=True)


def _random_weight(form: Format, generator: torch.Generator) -> Weight:
    """A weight of random codes whose outputs are about as large as its inputs."""
    if isinstance(form, FloatFormat):
        return (torch.randn(form.rows, form.columns, generator=generator) * form.columns**-0.5).to(form.dtype)
    tensors = {
        name: torch.randint(256, shape, generator=generator, dtype=dtype)
        if dtype == torch.uint8
        else (0.5 + torch.rand(shape, generator=generator)).to(dtype)
        for name, (shape, dtype) in form.tensor_types().items()
    }
    if isinstance(form, TableEncoding):
        tensors["table"] = torch.tensor(form.levels, dtype=torch.float32)
    if isinstance(form, Fp8Encoding):
        tensors["codes"] &= 0xBF  # which leaves no NaN
    if isinstance(form, BlockEncoding) and form.scale_bits == 8:
        tensors["scale_codes"] = tensors["scale_codes"] & 3 | 0x78  # finite and alike, as a float of any kind
    size = form.dequantize(tensors).square().sum(1).mean().sqrt()
    factors = {"scales", "offsets", "units", "offset_units"} & tensors.keys()
    return PackedWeight(form, tensors | {name: tensors[name] / max(float(size), 1.0) for name in factors})


def _judged(pairs: Sequence[tuple[Tensor, Tensor]], tolerance: float, *, by_column: bool) -> str:
    """Judge the root mean square of the differences in each pair of results, and in each column over all of them."""
    squares = [(actual - expected).square().flatten(0, -2) for actual, expected in pairs]
    typical = torch.cat([expected.flatten() for _, expected in pairs]).square().mean().clamp(min=1e-12)
    means = [x.mean() for x in squares] + [torch.cat(squares).mean(0).max()] * by_column
    error = float((torch.stack(means).max() / typical).sqrt())
    return "" if error <= tolerance else f"differed from the portable kernel by {error:.0%} of a typical output"


def _isolated(compare: Callable[[], str]) -> str:
    """Call `compare` on one thread, and where a fault of the processor cannot end this process."""

    def on_one_thread() -> str:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with torch.device("cpu"):
                return compare()
        finally:
            torch.set_num_threads(threads)

    if sys.platform == "win32":  # where ctypes turns a fault on the calling thread into an exception
        try:
            return on_one_thread()
        except OSError as error:
            return f"crashed ({error})"

    import resource

    reading, writing = os.pipe()
    with open(reading, "rb") as answer:
        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of forks among threads
                child = os.fork()
            if not child:
                try:
                    faulthandler.disable()
                    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                    for name in (*_FAULTS, "SIGALRM"):
                        signal.signal(signal.Signals[name], signal.SIG_DFL)
                    signal.alarm(_SECONDS)
                    os.write(writing, f"+{on_one_thread()}".encode())
                except Exception as error:  # noqa: BLE001, as the parent raises it
                    os.write(writing, f"-{error!r}".encode())
                finally:
                    os._exit(0)
        except OSError as error:
            raise KernelBuildError(f"no process could be started to check a kernel ({error})") from error
        finally:
            os.close(writing)
        status, said = _exit_code(child), answer.read1().decode(errors="replace")
    if said.startswith("+"):
        return said[1:]
    if status < 0 and (name := signal.Signals(-status).name) in _FAULTS:
        return f"crashed with {name}"
    raise KernelBuildError(f"the check of a kernel did not finish ({said[1:] or f'status {status}'})")  # so is not kept


def _exit_code(child: int) -> int:
    try:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    except ChildProcessError:  # the program ignores SIGCHLD, so the child has ended and left no status
        return 0
