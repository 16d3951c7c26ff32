"""Generate, build and load the native searches of `algorithms.search`."""

import ctypes
from ctypes import POINTER, Structure, c_float, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path

import jinja2

from qcompile.codegen.cpu.toolchain import Toolchain, load_threaded
from qcompile.errors import KernelBuildError
from qcompile.ir.encodings import TrellisEncoding

MOST_COLUMNS = 128
STATES = 2 ** (max(TrellisEncoding.TAPS).bit_length() - 1)


class Block(Structure):
    """This and `Grids` mirror those of native/search.h."""

    _fields_ = (
        *((name, c_void_p) for name in ("target", "feedback", "costs")),
        *((name, c_int64) for name in ("columns", "rows")),
    )


class Grids(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("scales", "zeros")),
        *((name, c_int64) for name in ("variants", "length")),
        ("table", c_void_p),
        ("entries", c_int64),
        ("top", c_float),
    )


def search_library() -> ctypes.CDLL | str:
    """The library, or the reason why it cannot be built."""
    try:
        return _built(Toolchain.best())
    except KernelBuildError as error:
        return str(error)


@cache
def _built(toolchain: Toolchain) -> ctypes.CDLL | str:
    template = jinja2.Template(Path(__file__).with_name("search.cpp.jinja").read_text(encoding="utf-8"))
    try:
        library = load_threaded(toolchain.build(template.render(states=STATES, taps=TrellisEncoding.TAPS)))
    except KernelBuildError as error:  # which is cached too, so that each layer does not try again
        return str(error)
    library.qc_nearest_levels.argtypes = POINTER(Block), POINTER(Grids), c_void_p, c_void_p, c_int
    library.qc_best_path.argtypes = POINTER(Block), c_void_p, c_void_p, c_int, c_float, *[c_void_p] * 3, c_int
    return library
