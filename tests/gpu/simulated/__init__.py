"""A simulated CUDA device, on which qcompile's GPU runtime runs unchanged with the CPU build of torch.

    with simulated("sm_90") as gpu:
        qcompile.compile(model, device="cuda").generate(ids.cuda())
    gpu.launches, gpu.syncs, gpu.polls  # lists of names; `Device` in cuda.py has the rest

What CUDA, torch or Triton would refuse raises their error. What a GPU would get wrong in silence raises `Fault`, or
gives junk: new memory holds NaN, and so does pinned memory until the host has waited for the copy to it.
It knows nothing of time, of races between streams, or of what the compiled code computes.
"""

import sys
from contextlib import contextmanager

import pytest
import torch
import torch._dynamo  # which would keep the stand-ins for good, if it were first imported among them
from gpu.simulated import cuda, ops
from gpu.simulated.memory import Block, Fault, native

from qcompile.codegen.triton.platform import Platform

__all__ = ["TARGETS", "Fault", "simulated"]

TARGETS = {  # the KB of shared memory that a block may have, and the multiprocessors of one such GPU
    "sm_75": (64, 40),
    "sm_80": (163, 108),
    "sm_86": (99, 82),
    "sm_89": (99, 128),
    "sm_90": (227, 132),
    "sm_100": (227, 148),
    "sm_120": (99, 170),
    "gfx942": (64, 304),
}
_MEMORY = 16 * 2**30


@contextmanager
def simulated(arch="sm_90", *, compiles=False):
    """Make `device="cuda"` work in the block. With `compiles`, each kernel is also built, and must fit the GPU."""
    if torch.version.cuda or torch.version.hip:
        pytest.skip("a device is simulated only on the CPU build of torch")
    from gpu.simulated import kernels

    kilobytes, processors = TARGETS[arch]
    outer, gpu = cuda.Device.active, cuda.Device(Platform(arch, 1024 * kilobytes, processors), compiles)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda.Device, "active", gpu)
        for name, value in _torch_cuda(gpu).items():
            patch.setattr(torch.cuda, name, value)
        for name in ("_cuda_endAllocateToPool", "_cuda_releasePool", "_host_emptyCache"):
            patch.setattr(torch._C, name, lambda *_: None, raising=False)
        patch.setattr(torch._utils, "_get_current_device_index", lambda: 0)
        patch.setattr(torch.cuda.graph, "default_capture_stream", None)
        patch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
        patch.setattr(torch, "Generator", cuda.Generator)
        patch.setattr(torch.UntypedStorage, "clone", _clone_storage)
        patch.setattr(torch.autograd, "_engine_run_backward", _backward)
        kernels.stand_in(patch, gpu, _is_called_by)
        ops.register()
        _forget_devices()
        native().plug(True)
        try:
            yield gpu
        finally:
            native().plug(outer is not None)
            _forget_devices()


def _torch_cuda(gpu):
    return {
        # Libraries would remember a GPU after it has gone, and look for its real driver.
        "is_available": lambda: not _is_called_by("torch", "torchao", "transformers", "triton"),
        "_lazy_init": lambda: None,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "_exchange_device": lambda index: 0,
        "_maybe_exchange_device": lambda index: 0,
        "is_bf16_supported": lambda: True,
        "get_device_name": lambda device=None: f"simulated {gpu.platform.name}",
        "mem_get_info": lambda device=None: (_MEMORY - Block.allocated, _MEMORY),
        "memory_allocated": lambda device=None: Block.allocated,
        "memory_reserved": lambda device=None: Block.allocated,
        "max_memory_allocated": lambda device=None: Block.peak,
        "default_generators": (gpu.generator,),
        "manual_seed_all": gpu.generator.manual_seed,
        "get_rng_state": lambda device=None: gpu.generator.state.get_state(),
        "set_rng_state": lambda state, device=None: gpu.generator.state.set_state(state),
        "synchronize": gpu.synchronize,
        "current_stream": lambda device=None: gpu.stream,
        "set_stream": lambda stream: setattr(gpu.thread, "stream", stream),
        "is_current_stream_capturing": gpu.is_capturing,
        "current_blas_handle": gpu.use_cublas,
        "graph_pool_handle": list,
    } | {name: getattr(cuda, name) for name in ("Stream", "Event", "CUDAGraph")}


def _is_called_by(*packages):
    return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] in packages


def _backward(*args, **kwargs):
    """Autograd has threads only for the devices that there were at the first backward pass, so use the caller's."""
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.graph._engine_run_backward(*args, **kwargs)


def _clone_storage(storage):
    """Serves `copy.deepcopy`. The CPU build cannot make a CUDA storage by itself."""
    return torch.empty(storage.nbytes(), dtype=torch.uint8, device=storage.device).untyped_storage().copy_(storage)


def _forget_devices():
    """Empty the GPU runtime's caches, which are right to assume that a process keeps its GPU."""
    for name, module in list(sys.modules.items()):
        if name.startswith("qcompile.runtime.gpu."):
            for value in list(vars(module).values()):
                if getattr(value, "__module__", None) == name and hasattr(value, "cache_clear"):
                    value.cache_clear()
