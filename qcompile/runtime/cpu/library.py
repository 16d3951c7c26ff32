"""The native library that all kernels share. Each of its parts is built and loaded when it is first needed."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ctypes import POINTER, c_bool, c_int, c_int64, c_void_p
from functools import cache
from typing import Any

from qcompile.codegen.cpu.part import CORE, REPACK, Part
from qcompile.codegen.cpu.toolchain import Toolchain, load, load_threaded
from qcompile.codegen.spec import KernelSpec
from qcompile.errors import KernelBuildError
from qcompile.runtime.cpu.instructions import Floats, Layer
from qcompile.system.threads import core_count

ADAPTER, INDEXER, PIXELS, SAMPLER, SCAN = (
    Part(f"parts/{name}.cpp") for name in ("adapter", "indexer", "pixels", "sampler", "scan")
)

_ENTRY_POINTS: dict[str, dict[str, tuple[Any, ...]]] = {  # by file: the result of each, and its arguments
    CORE.file: {
        "qc_parts": (c_void_p,),
        "qc_run": (c_bool, POINTER(Layer), c_void_p, c_void_p, c_void_p, c_int64, c_int),
        "qc_convolve": (c_bool, POINTER(Layer), c_void_p, c_void_p, c_void_p, c_int64, c_void_p, c_int),
        "qc_scan": (None, *[c_void_p] * 8, c_int, c_int, c_int),
        "qc_open": (c_int64, c_void_p, c_int, c_int, c_int, c_int, c_void_p),
        "qc_advance": (c_bool, c_void_p, c_void_p, c_int, *[c_void_p] * 4),
        "qc_choose_best": (None, c_void_p, c_void_p),
        "qc_restore": (None, c_int, c_void_p, c_void_p, c_int, c_void_p, c_void_p, c_int, c_void_p, c_void_p),
    },
    REPACK.file: {"qc_repack": (c_bool, c_void_p, c_void_p, c_void_p, c_bool, c_int)},
    "parts/forward_attention.cpp": {
        "qc_store_keys": (None, c_void_p, c_void_p, c_void_p, Floats, Floats, c_int),
        "qc_attend": (c_bool, c_void_p, c_void_p, Floats, c_int, c_void_p, c_int),
        "qc_attend_rounded": (
            *(c_bool, c_void_p, c_int, Floats, c_int),
            *(Floats, Floats, c_int, c_void_p, c_void_p, c_void_p, c_int),
        ),
    },
    SAMPLER.file: {
        "qc_edit": (None, *[c_void_p] * 4, c_int64, c_int64),
        "qc_choose": (None, *[c_void_p] * 3),
        "qc_choose_each": (None, c_void_p, c_int, c_int),
    },
    "parts/bandwidth.cpp": {"qc_read": (None, c_void_p, c_int64, c_int, c_int, c_int)},
}


def product_part(number: int) -> Part:
    """The product for kernels whose `qc_product` is `number`."""
    return Part("parts/product.cpp", f"QC_PRODUCT {number}")


def attention_part(bits: int, cache_type: int = 0, *, is_forward: bool = False) -> Part:
    """Attention over codes of `bits`, or with 0 over floats, as `Cache::storage` in native/cache.h numbers them."""
    storage = 3 + (8, 4, 16).index(bits) if bits else cache_type
    return Part(f"parts/{'forward_' * is_forward}attention.cpp", f"QC_STORAGE {storage}" * bool(storage))


class Library:
    """Has each entry point as an attribute. Before one of the core runs, `need` the parts that it will call."""

    def __init__(self, toolchain: Toolchain) -> None:
        self._toolchain, self._loaded = toolchain, dict[Part, ctypes.CDLL]()
        self.isa = toolchain.isa
        self.groups: dict[KernelSpec, list[KernelSpec]] = {}  # in which a kernel was built, so it need not be alone

    def need(self, *parts: Part) -> None:
        """Build and load parts, side by side. Raises `KernelBuildError`."""
        if missing := [part for part in dict.fromkeys(parts) if part not in self._loaded]:
            with ThreadPoolExecutor(core_count()) as pool:
                list(pool.map(self._toolchain.build, (part.source for part in missing)))
            for part in missing:
                self[part]

    def start(self, *parts: Part) -> None:
        """Begin to build parts in the background. `need` waits for them, and raises any error."""

        def build(part: Part) -> None:
            with suppress(KernelBuildError):
                self._toolchain.build(part.source)

        for part in (part for part in parts if part not in self._loaded):
            threading.Thread(target=build, args=[part]).start()

    def __getitem__(self, part: Part) -> ctypes.CDLL:
        if part not in self._loaded:
            path, entry_points = self._toolchain.build(part.source), _ENTRY_POINTS.get(part.file, {})
            loaded = load_threaded(path) if entry_points else load(path)
            for name, (result, *arguments) in entry_points.items():
                function = getattr(loaded, name)
                function.restype, function.argtypes = result, arguments
            if not entry_points:
                loaded.qc_link(c_void_p(self.qc_parts()))
            self._loaded[part] = loaded
        return self._loaded[part]

    def __getattr__(self, name: str) -> Any:
        for file, entry_points in _ENTRY_POINTS.items():
            if name in entry_points:
                return vars(self).setdefault(name, getattr(self[Part(file)], name))
        raise AttributeError(name)


@cache
def shared_library(toolchain: Toolchain) -> Library:
    return Library(toolchain)


def require_memory(done: bool) -> None:
    """Raise `MemoryError` if an entry point reports that it could not allocate its workspace."""
    if not done:
        raise MemoryError("a CPU kernel could not allocate its workspace")
