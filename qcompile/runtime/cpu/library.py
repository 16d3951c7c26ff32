"""The native library that all kernels share: its structures, its entry points and its threads."""

import ctypes
from ctypes import POINTER, c_bool, c_int, c_int64, c_void_p
from dataclasses import astuple
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from qcompile.codegen.cpu.layout import FLOAT_TYPES, Layout
from qcompile.codegen.cpu.source import NATIVE
from qcompile.ir.encodings import Zero
from qcompile.runtime import openmp
from qcompile.runtime.cpu.toolchain import Toolchain
from qcompile.runtime.target import KernelBuildError

_MOST_THREADS = 256  # MOST_THREADS in native/team.h


class Layer(ctypes.Structure):
    """`Layer` in native/linear.h."""

    _fields_ = (
        *((name, c_void_p) for name in ("kernel", "weight", "bias", "gain", "shift", "order")),
        *((name, c_int) for name in ("direct_rows", "block_rows", "chunk_spans", "experts")),
    )


class Integers(ctypes.Structure):
    """`Integers` in native/step.h: a view of an int64 matrix."""

    _fields_ = (("data", c_void_p), ("sequence_stride", c_int64), ("position_stride", c_int64))


_ENTRY_POINTS = {
    "qc_use_openmp": (c_bool, c_void_p),
    "qc_repack": (c_bool, c_void_p, c_void_p, c_void_p, c_bool, c_int),
    "qc_linear": (c_bool, POINTER(Layer), c_void_p, c_void_p, c_void_p, c_int64, c_int),
    "qc_experts": (c_bool, POINTER(Layer), c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_int),
    "qc_transform": (c_bool, POINTER(Layer), c_void_p, c_void_p, c_int64, c_int),
    "qc_embed": (c_bool, POINTER(Layer), c_void_p, c_void_p, c_int64, c_int),
    "qc_open": (c_int64, c_void_p, c_int, c_int, c_int, c_void_p),
    "qc_advance": (c_bool, c_void_p, c_void_p, c_int, c_int, c_int, Integers, Integers, Integers, c_void_p),
    "qc_read": (None, c_void_p, c_int64, c_int, c_int),
}


def library_source() -> str:
    return (NATIVE / "library.cpp").read_text(encoding="utf-8")


def shared_library(toolchain: Toolchain) -> ctypes.CDLL:
    return _declared(toolchain.build(library_source()))


@cache
def load(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise KernelBuildError(
            f"a built kernel cannot be loaded ({error}); set QCOMPILE_CACHE to a folder that programs may run from"
        ) from error


@cache
def _declared(path: Path) -> ctypes.CDLL:
    library = load(path)
    for name, (result, *arguments) in _ENTRY_POINTS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    if not library.qc_use_openmp(openmp.TORCH._handle):
        raise KernelBuildError("this torch has no OpenMP threads to run kernels on; install one from PyPI")
    return library


def thread_count() -> int:
    return min(torch.get_num_threads(), _MOST_THREADS)


def require_memory(done: bool) -> None:
    """Raise `MemoryError` if an entry point reports that it could not allocate its workspace."""
    if not done:
        raise MemoryError("a CPU kernel could not allocate its workspace")


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def native_layout(layout: Layout) -> "ctypes.Array[c_int]":
    *numbers, dtype, zero = astuple(layout)
    fields = [*numbers, list(FLOAT_TYPES).index(dtype), list(Zero).index(zero)]
    return (c_int * len(fields))(*fields)
