"""Load and launch generated source: the one place in this process where Triton is imported."""

import functools
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from qcompile.codegen.triton.platform import Platform
from qcompile.codegen.triton.source import Source
from qcompile.runtime.code_cache import cached_source
from qcompile.runtime.target import KernelBuildError


def is_interpreted() -> bool:
    try:
        import triton
    except ImportError as error:
        raise KernelBuildError("Triton is not installed; run `pip install triton`, which works on Linux") from error
    return bool(triton.knobs.runtime.interpret)


def platform_of(device: torch.device) -> Platform:
    """Identify the GPU, or raise `KernelBuildError` if Triton cannot run on `device`."""
    if is_interpreted():
        return Platform()
    if device.type != "cuda":
        raise KernelBuildError(
            f"Triton kernels need a GPU, and the device is {device}; pass device='cuda', or set TRITON_INTERPRET=1 "
            "before Python starts to run them, slowly, in Triton's interpreter"
        )
    import triton

    with building("Triton cannot start (it needs a C compiler and Python's headers)"), torch.cuda.device(device):
        target = triton.runtime.driver.active.get_current_target()
    return Platform(target.arch if target.backend == "cuda" else 0)


@contextmanager
def building(what: str) -> Iterator[None]:
    """Turn the many ways in which Triton fails to compile or load a kernel into `KernelBuildError`."""
    from triton.errors import TritonError

    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (TritonError, RuntimeError, AssertionError, OSError, subprocess.SubprocessError) as error:
        last_line = str(error).strip().rpartition("\n")[2]
        raise KernelBuildError(f"{what}: {type(error).__name__}: {last_line}") from error


@functools.cache
def load(source: Source) -> Any:
    """Load the `triton.jit` function, which compiles at its first launch. Triton needs its source in a real file."""
    path = cached_source(source.text, ".py")
    module = ModuleType(f"qcompile_kernel_{path.stem}")
    exec(compile(source.text, path, "exec"), vars(module))  # an import would cache bytecode that nothing checks
    return getattr(module, source.name)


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
