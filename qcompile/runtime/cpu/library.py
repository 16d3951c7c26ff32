"""Build and load the native library that all kernels share, and declare its entry points."""

import ctypes
from ctypes import POINTER, c_bool, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path

from qcompile.codegen.cpu.source import NATIVE
from qcompile.codegen.cpu.toolchain import Toolchain, load_threaded
from qcompile.runtime.cpu.instructions import Floats, Layer

_ENTRY_POINTS = {
    "qc_repack": (c_bool, c_void_p, c_void_p, c_void_p, c_bool, c_int),
    "qc_run": (c_bool, POINTER(Layer), c_void_p, c_void_p, c_void_p, c_int64, c_int),
    "qc_convolve": (c_bool, POINTER(Layer), c_void_p, c_void_p, c_void_p, c_int64, c_void_p, c_int),
    "qc_scan": (None, *[c_void_p] * 8, c_int, c_int, c_int),
    "qc_open": (c_int64, c_void_p, c_int, c_int, c_int, c_int, c_void_p),
    "qc_advance": (c_bool, c_void_p, c_void_p, c_int, *[c_void_p] * 4),
    "qc_restore": (None, c_int, c_void_p, c_void_p, c_int, c_void_p, c_void_p, c_int, c_void_p, c_void_p),
    "qc_store_keys": (None, c_void_p, c_void_p, c_void_p, Floats, Floats, c_int),
    "qc_attend": (c_bool, c_void_p, c_void_p, Floats, c_int, c_void_p, c_int),
    "qc_attend_rounded": (
        *(c_bool, c_void_p, c_int, Floats, c_int),
        *(Floats, Floats, c_int, c_void_p, c_void_p, c_void_p, c_int),
    ),
    "qc_read": (None, c_void_p, c_int64, c_int, c_int),
}


def library_source() -> str:
    return (NATIVE / "library.cpp").read_text(encoding="utf-8")


def shared_library(toolchain: Toolchain) -> ctypes.CDLL:
    return _declared(toolchain.build(library_source()))


@cache
def _declared(path: Path) -> ctypes.CDLL:
    library = load_threaded(path)
    for name, (result, *arguments) in _ENTRY_POINTS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def require_memory(done: bool) -> None:
    """Raise `MemoryError` if an entry point reports that it could not allocate its workspace."""
    if not done:
        raise MemoryError("a CPU kernel could not allocate its workspace")
