"""An ARM processor for this process: its native libraries are cross-compiled, and their functions run under QEMU."""

import atexit
import contextlib
import ctypes
import functools
import os
import shutil
import struct
import subprocess
import threading
from pathlib import Path

import pytest
import torch

from qcompile.codegen.cpu.isa import Isa
from qcompile.system.code_cache import cache_folder, cached_file

COMPILER, QEMU, ROOT = "aarch64-linux-gnu-g++", "qemu-aarch64", "/usr/aarch64-linux-gnu"
IS_INSTALLED = bool(shutil.which(COMPILER) and shutil.which(QEMU))
MODELS = {Isa.NEON: "cortex-a72", Isa.NEON_DOTPROD: "neoverse-n1", Isa.NEON_I8MM: "max,sve=off,pauth=off"}
"""The first two lack the later sets' instructions, so a stray one traps."""


class Processor:
    """emulated.cpp, running on one of `MODELS`."""

    def __init__(self, model):
        source = Path(__file__).with_suffix(".cpp")
        build = [COMPILER, "-std=c++17", "-O1", "-w", "-rdynamic", source, "-o"]
        server = cached_file(source.read_text(), ".server", lambda path: subprocess.run([*build, path], check=True))
        memory = os.open("/proc/self/mem", os.O_RDWR)
        # With no limit on its stack, QEMU's own mappings lie far below ours, which must be free in its address space.
        command = ["prlimit", "--stack=unlimited", "--core=0", QEMU, "-cpu", model, "-L", ROOT, server, str(memory)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0, "pass_fds": [memory]}
        self._process, self._lock = subprocess.Popen(command, **pipes), threading.Lock()
        os.close(memory)
        atexit.register(self._process.communicate)  # it ends with its input
        self.dlopen, self.dlsym = (Function(self, self._word(), ctypes.c_void_p) for _ in range(2))

    def call(self, function, words, floats):
        request = struct.pack("17Q", function, *words, *[0] * (16 - len(words))) + b"".join(floats).ljust(64, b"\0")
        with self._lock:
            self._process.stdin.write(request)
            return self._word()

    def _word(self):
        if not (reply := self._process.stdout.read(8)):
            raise ChildProcessError(f"the emulated processor stopped, with status {self._process.wait()}")
        return int.from_bytes(reply, "little")


class Function:
    """Stands for a function of a `ctypes.CDLL`."""

    def __init__(self, processor, address, restype=ctypes.c_int):
        self._processor, self._as_parameter_ = processor, ctypes.c_void_p(address)
        self.restype, self.argtypes = restype, None

    def __call__(self, *arguments):
        words, floats = [], []
        for kind, value in zip(self.argtypes or [None] * len(arguments), arguments, strict=True):
            if kind in (ctypes.c_float, ctypes.c_double):
                floats.append(bytes(kind(value)).ljust(8, b"\0"))
            elif isinstance(value, ctypes.Structure):  # ARM passes one of over 16 bytes by its address too
                words.append(ctypes.addressof(value))
            else:
                words.append(ctypes.cast(value, ctypes.c_void_p).value or 0)
        result = self._processor.call(self._as_parameter_.value, words, floats)
        return self.restype and self.restype.from_buffer_copy(result.to_bytes(8, "little")).value


class Library:
    """Stands for a `ctypes.CDLL`."""

    def __init__(self, processor, path):
        self._processor, self._handle = processor, processor.dlopen(os.fsencode(path), os.RTLD_NOW)
        assert self._handle, f"{path} cannot be loaded"

    def __getattr__(self, name):
        if not (address := self._processor.dlsym(self._handle, name.encode())):
            raise AttributeError(name)
        function = Function(self._processor, address)
        if name == "qc_use_openmp":  # torch's own is for x86
            openmp, use = Library(self._processor, "libgomp.so.1")._handle, function
            use.restype, function = ctypes.c_bool, lambda _: use(openmp)
        return vars(self).setdefault(name, function)


_processor = functools.cache(Processor)  # qcompile keeps the libraries that it has loaded


@contextlib.contextmanager
def emulated(isa):
    """Make the processor one whose best instruction set is `isa`."""
    caches = {name: value for name, value in torch.cpu.get_capabilities().items() if not isinstance(value, bool)}

    class Loader(ctypes.CDLL):
        def __new__(cls, path, *_, **__):
            is_built = Path(str(path)).is_relative_to(cache_folder())
            return Library(_processor(MODELS[isa]), path) if is_built else super().__new__(cls)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", os.environ.get("QCOMPILE_EMULATE_CXX", COMPILER))
        patch.setenv("QCOMPILE_CPU_ISA", isa.label)
        patch.setattr(torch.cpu, "get_capabilities", lambda: caches | dict.fromkeys(isa.features, True))
        patch.setattr(ctypes, "CDLL", Loader)
        yield
