"""Triton on the simulated device: a launch runs in the interpreter, which is taught bf16, TF32 and inline PTX."""

import functools
import importlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import triton
import triton.language as tl
from gpu.simulated import ptx
from gpu.simulated.cuda import current
from gpu.simulated.memory import AddressMap, Fault, on_host
from gpu.simulated.ops import unseen
from triton.backends.compiler import GPUTarget
from triton.errors import TritonError
from triton.runtime import interpreter
from triton.runtime.errors import OutOfResources
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from qcompile.codegen.triton.source import Source
from qcompile.errors import QCompileError
from qcompile.runtime.gpu.resources import measure

_interpret = InterpretedFunction.run
_launch = SimpleNamespace()  # the one that is running


def _run(kernel, *args, grid, warmup, **options):
    gpu, name = current(), kernel.fn.__name__
    if not gpu.platform.capability and (unknown := {"launch_pdl", "maxnreg"} & set(options)):
        raise KeyError(f"Keyword argument {unknown.pop()} was specified but unrecognised")
    if warmup:
        return
    if gpu.compiles:
        _require_room(gpu, _source(kernel, args, options))
    tensors = [x for x in args if isinstance(x, torch.Tensor)]
    if any(not x.is_cuda and x.numel() for x in tensors):
        raise ValueError(f"Pointer argument of {name} cannot be accessed from Triton (cpu tensor?)")
    if max(grid[1:], default=0) > 65535:
        raise RuntimeError("Triton Error [CUDA]: invalid argument")

    def run():
        vars(_launch).update(name=name, memory=AddressMap(), written=set(), signals_early=False)
        _launch.is_early = options.get("launch_pdl", False)
        _launch.is_reversed = len(gpu.launches) % 2  # a GPU runs programs in any order
        try:
            with np.errstate(all="ignore"):
                _interpret(kernel, *args, grid=grid, warmup=False, **options)
            overlaps_next = _launch.signals_early or (_launch.is_early and not _launch.has_waited)
            return _launch.written | (gpu.being_written if overlaps_next else set())
        finally:
            vars(_launch).clear()

    with unseen():
        args = [on_host(x) if isinstance(x, torch.Tensor) else x for x in args]
        if 0 not in grid:
            gpu.launch(name, run, tensors)


def _source(kernel, args, options):
    named = list(zip(kernel.arg_names, args, strict=True))
    pointers = tuple((name, x.dtype) for name, x in named if isinstance(x, torch.Tensor))
    integers = tuple(name for name, x in named if isinstance(x, int))
    text = Path(kernel.fn.__code__.co_filename).read_text()
    return Source(kernel.fn.__name__, text, pointers, integers, tuple(options.items()))


@functools.cache
def _build(source, platform):
    try:
        return measure([source], platform)[0]
    except QCompileError as error:
        raise TritonError(str(error)) from None


def _require_room(gpu, source):
    """Build the kernel, and refuse it as Triton does when it loads one."""
    built, platform = _build(source, gpu.platform), gpu.platform
    if built.shared_bytes > platform.shared_bytes:
        raise OutOfResources(built.shared_bytes, platform.shared_bytes, "shared memory")
    if built.tensor_memory > 512:
        raise OutOfResources(built.tensor_memory, 512, "tensor memory")
    threads = dict(source.options).get("num_warps", 4) * platform.warp_size
    registers = -(-built.registers // 8) * 8  # which are given out in eights
    if threads > (most := min(1024, (2**16 if platform.capability else 2**17) // registers)):
        raise OutOfResources(threads, most, "threads")
    if built.spill_bytes:
        gpu.spills[source.name] = built.spill_bytes


def _touch(pointers, mask, writes):
    if not (addresses := pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]).size:
        return
    if (owners := _launch.memory.owners(addresses)) is None:
        raise Fault(f"{_launch.name} touches memory outside every live tensor")
    if _launch.is_early and not _launch.has_waited and (writes or owners & current().being_written):
        what = "writes" if writes else "reads what an earlier launch may still be writing"
        raise Fault(f"{_launch.name} {what}, before gdc_wait")
    _launch.written |= owners if writes else set()


def _gdc(waits):
    if current().platform.capability < 90:
        raise RuntimeError(f"griddepcontrol needs sm_90, and this is {current().platform.name}")
    _launch.has_waited |= waits
    _launch.signals_early |= _launch.is_early and not _launch.has_waited  # then the next may overlap the one before


def _inline_asm(asm, constraints, args, dtype, is_pure, pack):
    if current().platform.capability < (80 if "bf16" in asm else 1):
        raise RuntimeError(f"{current().platform.name} cannot assemble {asm}")
    operands = np.broadcast_arrays(*(x.handle.data for x in args))
    kind, shape = interpreter._get_np_dtype(dtype), operands[0].shape
    if "prefetch.global" in asm:
        data = np.zeros(shape, kind)
    else:
        lines = [line.strip() for line in asm.strip("{} \n").splitlines()]
        data = ptx.execute(lines, constraints, *operands, pack=pack).view(kind).reshape(shape)
    is_block = any(x.type.is_block() for x in args)
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(shape)) if is_block else dtype)


def _widened(x):
    """The interpreter holds a bf16 as its bits, and would do arithmetic on those."""
    if not isinstance(x, TensorHandle) or x.dtype.scalar != tl.bfloat16:
        return x
    return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrowed(x):
    rounded = torch.from_numpy(np.array(x.data, np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _in_float32(method):
    def widening(self, *args):
        result = method(self, *map(_widened, args))
        is_bfloat16 = any(isinstance(x, TensorHandle) and x.dtype.scalar == tl.bfloat16 for x in args)
        return _narrowed(result) if is_bfloat16 and result.data.dtype == np.float32 else result

    return widening


class _Builder(InterpreterBuilder):
    binary_op, unary_op = _in_float32(InterpreterBuilder.binary_op), _in_float32(InterpreterBuilder.unary_op)

    def get_bf16(self, value):
        return _narrowed(self.get_fp32(value))

    def cast_impl(self, x, dtype):
        return _narrowed(_widened(x)) if dtype.scalar == tl.bfloat16 else super().cast_impl(_widened(x), dtype)

    def create_dot(self, a, b, total, precision, *rest):
        if a.dtype.scalar == tl.float32 and precision.name == "TF32":
            a, b = (TensorHandle((x.data.view(np.int32) & -(2**13)).view(np.float32), x.dtype) for x in (a, b))
        return super().create_dot(_widened(a), _widened(b), total, precision, *rest)

    def set_grid_idx(self, *index):
        _launch.has_waited = False
        backwards = [size - 1 - at for size, at in zip(self.grid_dim, index, strict=True)]
        super().set_grid_idx(*(backwards if _launch.is_reversed else index))

    def create_masked_load(self, pointers, mask, *rest, **named):
        _touch(pointers, mask, False)
        return super().create_masked_load(pointers, mask, *rest, **named)

    def create_masked_store(self, pointers, value, mask, *rest):
        _touch(pointers, mask, True)
        return super().create_masked_store(pointers, value, mask, *rest)

    def create_atomic_rmw(self, op, pointers, value, mask, *rest):
        _touch(pointers, mask, True)
        return super().create_atomic_rmw(op, pointers, value, mask, *rest)


def stand_in(patch, gpu, is_called_by):
    platform = gpu.platform
    target = GPUTarget("cuda", platform.capability, 32) if platform.capability else GPUTarget("hip", platform.name, 64)
    limits = {"max_shared_mem": platform.shared_bytes, "multiprocessor_count": platform.processors}
    utils = SimpleNamespace(get_device_properties=lambda index: limits)
    driver = SimpleNamespace(get_current_target=lambda: target, utils=utils)
    patch.setattr(triton.runtime.driver, "_active", driver)
    knobs, interpret = triton.knobs.runtime, property(lambda _: is_called_by("triton"))
    patch.setattr(knobs, "__class__", type("Knobs", (type(knobs),), {"interpret": interpret}))
    patch.setattr(InterpretedFunction, "run", _run)
    patch.setattr(interpreter.interpreter_builder, "__class__", _Builder)
    patch.setattr(tl, "inline_asm_elementwise", _inline_asm)
    for module in (tl.extra.cuda, importlib.import_module("triton.language.extra.cuda")):  # Triton loads it twice
        patch.setattr(module, "gdc_wait", lambda: _gdc(True))
        patch.setattr(module, "gdc_launch_dependents", lambda: _gdc(False))
