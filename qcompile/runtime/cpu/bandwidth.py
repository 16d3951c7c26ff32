"""The rate at which this machine reads memory, which bounds decoding."""

import time

from qcompile.codegen.cpu.toolchain import Toolchain
from qcompile.runtime.cpu.library import shared_library
from qcompile.runtime.cpu.memory import zeroed_pages
from qcompile.system.threads import thread_count

_BYTES = 1 << 30  # well past the largest caches


def memory_bandwidth() -> float:
    """Measure the bytes that torch's threads read in a second, at best. Raises `KernelBuildError` with no compiler."""
    library = shared_library(Toolchain.best())
    memory = zeroed_pages(_BYTES, huge=True).fill_(1)

    def seconds(streams: int, ahead: int) -> float:
        start = time.perf_counter()
        library.qc_read(memory.data_ptr(), _BYTES, streams, ahead, thread_count())
        return time.perf_counter() - start

    return _BYTES / min(seconds(streams, ahead) for streams in (1, 2, 4) * 2 for ahead in (1024, 4096))
