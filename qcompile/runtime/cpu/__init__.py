"""The CPU back end: generated C++ kernels, and a session that runs a whole step in one native call."""

from qcompile.runtime.cpu.bandwidth import memory_bandwidth
from qcompile.runtime.cpu.session import NativeSession
from qcompile.runtime.cpu.target import CppTarget

__all__ = ["CppTarget", "NativeSession", "memory_bandwidth"]
