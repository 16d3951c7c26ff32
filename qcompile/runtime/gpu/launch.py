"""Load and launch generated source: the one place in this process where Triton is imported."""

import functools
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from qcompile.codegen.triton.platform import INTERPRETER, Platform
from qcompile.codegen.triton.source import Source
from qcompile.errors import KernelBuildError
from qcompile.system.code_cache import cached_source, can_write, writable_folder
from qcompile.system.progress import progress
from qcompile.system.threads import core_count

WORKERS = min(16, core_count())
"""How many kernels are compiled at a time. Triton's passes and the assembler run outside Python's lock."""

_MOST_ERROR_CHARACTERS = 2000


def is_interpreted() -> bool:
    try:
        import triton
    except ImportError as error:
        raise KernelBuildError("Triton is not installed; run `pip install triton`, which works on Linux") from error
    return bool(triton.knobs.runtime.interpret)


def platform_of(device: torch.device) -> Platform:
    """Identify the GPU, or raise `KernelBuildError` if Triton cannot run on `device`."""
    if is_interpreted():
        return INTERPRETER
    if device.type != "cuda":
        raise KernelBuildError(
            f"Triton kernels need a GPU, and the device is {device}; pass device='cuda', or set TRITON_INTERPRET=1 "
            "before Python starts to run them, slowly, in Triton's interpreter"
        )
    import triton

    if not can_write(Path(triton.knobs.cache.dir)):  # Triton keeps what it has compiled in a cache of its own
        triton.knobs.cache.dir = str(writable_folder() / "triton")
    with building("Triton cannot start (it needs a C compiler and Python's headers)"), torch.cuda.device(device):
        driver = triton.runtime.driver.active
        target, limits = driver.get_current_target(), driver.utils.get_device_properties(torch.cuda.current_device())
    name = f"sm_{target.arch}" if target.backend == "cuda" else target.arch
    return Platform(name, limits["max_shared_mem"], limits["multiprocessor_count"])


@contextmanager
def building(what: str) -> Iterator[None]:
    """Turn the many ways in which Triton fails to compile or load a kernel into `KernelBuildError`."""
    from triton.errors import TritonError

    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (TritonError, RuntimeError, AssertionError, IndexError, OSError, subprocess.SubprocessError) as error:
        raise KernelBuildError(f"{what}: {_causes(error)}") from error


def _causes(error: BaseException) -> str:
    """Describe an error and those that led to it, the first cause first. Triton wraps it once for each call."""
    text = f"{type(error).__name__}: {str(error).strip()[:_MOST_ERROR_CHARACTERS]}"
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return f"{_causes(cause)}\nwhich led to {text}" if cause else text


@functools.cache
def load(source: Source) -> Any:
    """Load the `triton.jit` function, which compiles at its first launch. Triton needs its source in a real file."""
    path = cached_source(source.text, ".py")
    module = ModuleType(f"qcompile_kernel_{path.stem}")
    exec(compile(source.text, path, "exec"), vars(module))  # an import would cache bytecode that nothing checks
    return getattr(module, source.name)


def precompile(sources: Iterable[Source], device: torch.device) -> None:
    """Compile kernels on all cores, so that their launches need not.

    A kernel that is not compiled here, for whatever reason, is compiled at its launch, which raises any error.
    """

    def build(source: Source) -> None:
        arguments = [dtype for _, dtype in source.pointers] + [1] * len(source.integers)
        with torch.cuda.device(index):
            load(source).warmup(*arguments, grid=(1,), **dict(source.options))

    if is_interpreted() or not (wanted := set(sources)):
        return
    index = torch.cuda.current_device() if device.index is None else device.index  # a new thread starts on GPU 0
    pool = ThreadPoolExecutor(WORKERS)
    try:  # a pool refuses work once the main thread has ended, though a server's threads may live on
        with progress("Building GPU kernels", len(wanted)) as advance, suppress(RuntimeError):
            for _ in as_completed([pool.submit(build, source) for source in wanted]):
                advance()
    finally:
        pool.shutdown(cancel_futures=True)


def launch(source: Source, grid: tuple[int, ...], arguments: Mapping[str, Any]) -> None:
    """Run on the current stream of the tensors' device. `arguments` may hold more than the kernel takes."""
    tensors = [arguments[name] for name, _ in source.pointers]
    with torch.cuda.device_of(tensors[0]):
        load(source)[grid](*tensors, *(arguments[name] for name in source.integers), **dict(source.options))


def aligned(x: Tensor) -> Tensor:
    """Make `x` contiguous and 16-byte aligned. For anything else Triton would compile another, unchecked kernel."""
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


def is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()
