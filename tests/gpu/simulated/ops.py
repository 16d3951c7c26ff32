"""ATen's CUDA kernels: each runs the CPU's kernel on the same memory, and refuses what CUDA's would.

They are registered with the dispatcher, so they serve every thread, and ops that torch composes of others reach them
as they would reach a GPU's.
"""

import functools
from contextlib import contextmanager

import torch
from gpu.simulated.cuda import current, random_state
from gpu.simulated.memory import CPU, LOCK, Transfer, block_of, is_pinned, on_device, on_host
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

aten = torch.ops.aten

_METADATA = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "is_set_to"}
_COMPOSED = ["aten::copy_", "aten::convolution", "aten::convolution_backward"]  # of parts that only CUDA builds have
_ALLOCATIONS = {"empty", "empty_strided"}
_INDEXING = {"index", "_index_put_impl_"}
_CUBLAS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot"}
_HOST_READS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave"}
_HOST_READS |= {"_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive", "_linalg_eigh"}


@contextmanager
def unseen():
    """Do the device's own work, out of sight of the caller's modes, autocast and autograd."""
    with LOCK, torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():  # noqa: SIM117
        with torch._C._AutoDispatchBelowADInplaceOrView():
            yield


def _map(function, value):
    if isinstance(value, list | tuple):
        return type(value)([_map(function, x) for x in value])
    return function(value) if isinstance(value, Tensor) else value


def _tensors(*values):
    found = []
    _map(found.append, values)
    return found


def _reads_from_host(name, named):
    """Whether CUDA's kernel for this call waits for the device."""
    if name in _INDEXING:
        is_mask = any(x.dtype in (torch.bool, torch.uint8) for x in _tensors(named["indices"]))
        return is_mask or any(x.is_cpu for x in _tensors(named["indices"], named.get("values")))
    if name in ("masked_fill_", "index_fill_"):
        return isinstance(named["value"], Tensor) and named["value"].is_cuda
    return name in _HOST_READS and named.get("output_size") is None


def _arguments(op, name, args, kwargs):
    """Name the arguments. A tensor that C++ made of a number arrives as that number, which few ops take back."""
    named = dict(zip((x.name for x in op._schema.arguments), args, strict=False)) | kwargs
    for x in () if torch._C._should_allow_numbers_as_tensors(name) else op._schema.arguments:
        if isinstance(x.type, torch.TensorType) and isinstance(number := named.get(x.name), int | float):
            named[x.name] = torch.tensor(number, dtype=torch.result_type(_tensors(args)[0], number), device=CPU)
    return named


def _admit(op, name, named, written):
    """Do what CUDA's kernel does before it launches: check devices and types, and wait if it must."""
    for key, value in named.items():
        for x in _tensors(value):
            may_be_cpu = (not x.dim() and not any(x is y for y in written)) or (name in _INDEXING and key == "indices")
            if not x.is_cuda and not may_be_cpu:
                raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {key} on {x.device}")
    if name in _CUBLAS:
        if not (named["self"].is_floating_point() or named["self"].is_complex()):
            raise NotImplementedError(f'"{name}_cuda" not implemented for {named["self"].dtype}')
        current().use_cublas()
    if _reads_from_host(name, named):
        current().wait(op._schema.name, current().stream)


def _run(op, *args, **kwargs):
    gpu, schema, name = current(), op._schema, op._schema.name.removeprefix("aten::")
    named = _arguments(op, name, args, kwargs)
    given, written = _tensors(*named.values()), _tensors(*(named.get(x.name) for x in schema.arguments if x.is_write))
    _admit(op, name, named, written)
    if torch.Tag.nondeterministic_seeded in op.tags and any(x.name == "generator" for x in schema.arguments):
        named["generator"] = random_state(named.get("generator"))

    def call_on(device, twins):
        """The same call on another device, with each tensor's twin there."""
        values = {key: device if key == "device" else _map(lambda x: twins[id(x)], x) for key, x in named.items()}
        positional = [values.pop(x.name) for x in schema.arguments[: len(args)]]
        return functools.partial(_call, op, *positional, **values)

    def host_twins():
        return {id(x): on_host(x) if x.is_cuda else x.clone() for x in given}

    def allocate(x):
        result = on_device(_like(x, CPU) if x.is_meta else x)
        if gpu.is_capturing() or name in _ALLOCATIONS:
            block_of(result).spoil()
        if gpu.is_capturing():
            gpu.stream.graph.blocks.append(block_of(result))
        return result

    if gpu.is_capturing():  # nothing runs, so only the results' shapes are known
        twins = {id(x): _like(x, "meta") if x.is_cuda else x for x in given}
        result = call_on("meta", twins)() if schema.returns else None
    else:
        result = call_on(CPU, twins := host_twins())()
    for x in written:
        if x.shape != twins[id(x)].shape:  # an `out` that the op has resized
            _natively(aten.set_.source_Tensor, x, allocate(twins[id(x)].clone()))
    originals = {id(twins[id(x)]): x for x in written}
    result = _map(lambda x: originals[id(x)] if id(x) in originals else allocate(x), result)

    used = [x for x in given if x.is_cuda]
    if name not in (*_ALLOCATIONS, "_local_scalar_dense") and any(x.numel() for x in used + _tensors(result)):
        run = _addresses(written, result).copy  # outside a capture it has run already
        if gpu.is_capturing():
            outputs = [] if written else [on_host(x) for x in _tensors(result)]
            run = functools.partial(_replay, call_on(CPU, host_twins()), outputs, run())
        gpu.launch(schema.name, run, used)
    return result


def _call(op, *args, **kwargs):
    """Call an op off the GPU. Only CUDA's softmax takes float16 and gives float32, so here that is two steps."""
    if op in (aten._softmax.default, aten._log_softmax.default) and args[2]:
        return op(args[0].float(), args[1], False)
    if op in (aten._softmax_backward_data.default, aten._log_softmax_backward_data.default):
        return op(*args[:3], args[0].dtype).to(args[3])
    return op(*args, **kwargs)


def _replay(call, outputs, addresses):
    for output, value in zip(outputs, _tensors(call()), strict=False):
        output.copy_(value)
    return addresses


def _addresses(*values):
    return {x.untyped_storage().data_ptr() for x in _tensors(*values)}


def _like(x, device):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)


def _natively(op, *args, **kwargs):
    """Run a kernel that reads no element, and so is the same on every device."""
    return op.redispatch(DispatchKeySet(DispatchKey.CPU), *args, **kwargs)


def _copy(op, target, source, non_blocking=False):
    if target.is_meta or not target.numel():
        return target
    gpu, host = current(), [x for x in (target, source) if x.is_cpu]
    name = "copy to host" if target.is_cpu else "copy to device" if host else "aten::copy_"
    is_queued = bool(host) and non_blocking and is_pinned(host[0])
    if target.is_cpu and (target.dtype, target.shape) != (source.dtype, source.shape):
        gpu.launch("aten::copy_", set, [])  # CUDA converts first
    # Without pinned memory a copy to the device is staged, which the host need not wait for, but no graph can hold.
    if host and not is_queued and (not non_blocking or target.is_cpu or gpu.is_capturing()):
        gpu.wait(name, gpu.stream)
    to, of = (on_host(x) if x.is_cuda else x for x in (target, source))

    def copy():
        if is_queued and name == "copy to host":
            gpu.start(Transfer(to, of))
        else:
            to.copy_(of)
        return _addresses(to)

    gpu.launch(name, copy, [x for x in (target, source) if x.is_cuda])
    return target


def _attention(*args, **kwargs):
    """One launch, as with a GPU's fused kernels. For a gradient, it is the ops of its formula."""
    op = aten.scaled_dot_product_attention.default
    is_traced = any(type(x) not in (Tensor, torch.nn.Parameter) for x in _tensors(args))
    if is_traced or (torch.is_grad_enabled() and any(x.requires_grad for x in _tensors(args))):
        return op.decompose(*args, **kwargs)
    return _kernel(_run, op, *args, **kwargs)


def _kernel(function, op, /, *args, **kwargs):
    with unseen():
        return function(op, *args, **kwargs)


@functools.cache
def register():
    """Give CUDA a kernel for every op that has one for the CPU. They raise unless a device is simulated."""
    library = torch.library.Library("aten", "IMPL")
    for full_name in [*torch._C._dispatch_get_registrations_for_dispatch_key("CPU"), *_COMPOSED]:
        space, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        if space == "aten" and not torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA"):
            op = getattr(getattr(aten, name), overload or "default")
            function = _natively if name in _METADATA else _copy if name == "copy_" else _run
            library.impl(op, functools.partial(_kernel, function, op), "CUDA")
    for key in ("CUDA", "AutogradCUDA"):
        library.impl("scaled_dot_product_attention", _attention, key)
    return library
