"""Tensors that torch takes to be on a GPU, and whose memory is the host's."""

import ctypes
import functools
import subprocess
import threading
import weakref
from collections import deque
from pathlib import Path

import numpy as np
import torch

from qcompile.system.code_cache import cached_file

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
LOCK = threading.RLock()  # the device does one thing at a time
_LIVE = weakref.WeakValueDictionary()  # each `Block`, by its address
_FREED = deque(maxlen=1000)  # kept a while, so that a stale address is not soon another tensor's


class Fault(BaseException):
    """What a real GPU would get wrong in silence. It is no `Exception`, so that no fallback can hide it."""


@functools.cache
def native():
    source, root = Path(__file__).with_name("native.cpp"), Path(torch.__file__).parent
    command = ["c++", "-std=c++20", "-shared", "-fPIC", f"-I{root}/include", source, f"-L{root}/lib", "-ltorch_cpu"]

    def build(path):
        subprocess.run([*command, "-lc10", "-o", path], check=True)

    return ctypes.PyDLL(cached_file(source.read_text() + torch.__version__, ".so", build))


class Block:
    """One allocation. It lives as long as a tensor uses it, or a graph whose pool it is in."""

    allocated = peak = 0

    def __init__(self, memory):
        self.memory, self.start, self.size = memory, memory.data_ptr(), memory.nbytes()
        _LIVE[self.start] = self
        Block.allocated += self.size
        Block.peak = max(Block.peak, Block.allocated)

    def __del__(self, freed=_FREED):
        type(self).allocated -= self.size
        if self.size < 2**20:
            freed.append(self.memory)

    def spoil(self):
        """Fill the memory with NaN, or -1."""
        ctypes.memset(self.start, 0xFF, self.size)


def block_of(tensor):
    return tensor.untyped_storage().block


def is_pinned(tensor):
    """Whether it was made with `pin_memory`. `Tensor.is_pinned` does not know."""
    return bool(native().is_pinned(ctypes.c_void_p(tensor._cdata)))


def on_device(tensor):
    """Move a new CPU tensor to the GPU, in place."""
    block = Block(tensor.untyped_storage())
    storage = torch._C._construct_storage_from_data_pointer(block.start, GPU, block.size)
    storage.block = block
    native().move_tensor(ctypes.c_void_p(tensor._cdata), ctypes.c_void_p(storage._cdata))
    return tensor


def on_host(tensor):
    """A CPU tensor on the same memory, which it does not keep alive."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


class Transfer:
    """A copy in flight from the device to pinned memory."""

    def __init__(self, pinned, source):
        self.pinned, self.value = pinned, torch.empty_like(pinned).copy_(source)

    def spoil(self):
        """Until it lands, the host may see anything in the elements that it changes."""
        if (dtype := self.pinned.dtype) != torch.bool:
            junk = torch.nan if dtype.is_floating_point else torch.iinfo(dtype).max
            self.pinned.masked_fill_(self.pinned != self.value, junk)


class AddressMap:
    """The allocations that are alive now."""

    def __init__(self):
        self.blocks = sorted(_LIVE.values(), key=lambda block: block.start)
        self.starts = np.array([0] + [block.start for block in self.blocks], np.uint64)
        self.ends = np.array([0] + [block.start + block.size for block in self.blocks], np.uint64)

    def owners(self, addresses):
        """The start of each allocation that holds some of `addresses`, or None if one lies outside them all."""
        found = self.starts.searchsorted(addresses.min(keepdims=True), "right") - 1
        if addresses.max() >= self.ends[found]:
            found = self.starts.searchsorted(addresses, "right") - 1
        return set(self.starts[found].tolist()) if (addresses < self.ends[found]).all() else None
