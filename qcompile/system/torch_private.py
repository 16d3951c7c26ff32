"""Every private name of torch that qcompile uses, since any release may move one.

`tests/test_private_names.py` checks that each still exists, and that no other module uses one. What runs on every call
of a model is torch's own object or an `attrgetter`, so it adds no Python frame.
"""

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from operator import attrgetter
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage, fx, nn
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only, tree_structure

__all__ = ["HigherOrderOperator", "OpOverload", "tree_leaves", "tree_map_only", "tree_structure"]

schema_of: Callable[[Any], torch.FunctionSchema] = attrgetter("_schema")  # an op's arguments and results
version_of: Callable[[Tensor], int] = attrgetter("_version")  # counts the writes to a tensor
base_of: Callable[[Tensor], Any] = attrgetter("_base")  # the tensor that one is a view of, or `None`
storage_id: Callable[[UntypedStorage], int] = attrgetter("_cdata")  # unlike `data_ptr`, distinct for empty storages
unsaved_buffers: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")
# The dicts that hold a module's own parameters, buffers and submodules, those set to `None` included.
registries_of: Callable[[nn.Module], tuple[dict[str, Any], ...]] = attrgetter("_parameters", "_buffers", "_modules")
CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default  # what fused attention becomes
SUBMODULES = "_modules"
HIGHER_ORDER_PACKAGE = "torch._higher_order_ops"  # where `torch.cond` and its like are written
WRAPPED_MODULE = "_orig_mod"  # the attribute of an `OptimizedModule`
WRAPPED_FUNCTION = "_torchdynamo_orig_callable"  # the attribute of a compiled function

# These are imported when they are first asked for, since Dynamo and Inductor are slow to load.
NAMES = {
    "assume": "torch:_check",  # an assertion on sizes, which export then takes as known
    "has_dispatch_kernel": "torch._C:_dispatch_has_kernel",
    "storage_use_count": "torch._C:_storage_Use_Count",
    "set_grad_enabled": "torch._C:_set_grad_enabled",
    "fused_attention": "torch:_native_multi_head_attention",
    "fused_encoder_layer": "torch:_transformer_encoder_layer_fwd",
    "onednn_linear": "torch:ops.mkldnn._linear_pointwise",
    "make_wrapper_subclass": "torch:Tensor._make_wrapper_subclass",  # a tensor with a shape and no memory
    "NO_TORCH_FUNCTION": "torch._C:_disabled_torch_function_impl",  # leaves a subclass's ops to `__torch_dispatch__`
    "DisableTorchFunctionSubclass": "torch._C:DisableTorchFunctionSubclass",
    "TensorBase": "torch._C:TensorBase",
    "EXTENSION_FILE": "torch._C:__file__",
    "FakeTensorMode": "torch._subclasses:FakeTensorMode",
    "FakeTensor": "torch._subclasses:FakeTensor",
    "proxy_mode": "torch.fx.experimental.proxy_tensor:get_proxy_mode",  # of the export that this thread runs, if any
    "traced_value": "torch.fx.experimental.proxy_tensor:get_proxy_slot",  # a fake tensor's node and known value
    "traced_sizes": "torch.fx.experimental.proxy_tensor:fetch_sym_proxy",
    "track_tensor": "torch.fx.experimental.proxy_tensor:track_tensor",  # makes a node stand for a fake tensor
    "copy_fake": "torch.fx.experimental.proxy_tensor:snapshot_fake",
    "LAST_EXPORTED_NODES": "torch.fx.experimental.proxy_tensor:_FAKE_TENSOR_ID_TO_PROXY_MAP_FOR_EXPORT",
    "end_allocating_to_pool": "torch.cuda.memory:_cuda_endAllocateToPool",
    "release_pool": "torch.cuda.memory:_cuda_releasePool",
    "default_store": "torch.distributed.distributed_c10d:_get_default_store",
    "ExportUsageError": "torch._dynamo.exc:UserError",  # as for invalid `dynamic_shapes`
    "OptimizedModule": "torch._dynamo.eval_frame:OptimizedModule",
    "COMPILE_LOCK": "torch._dynamo.convert_frame:compile_lock",  # held while Dynamo traces
    "DYNAMO_SETTINGS": "torch._dynamo:config._config",
    "AOTIModelPackageLoader": "torch._C:_aoti.AOTIModelPackageLoader",
    "aot_compile": "torch._inductor:aot_compile",
    "package_aoti": "torch._inductor.package:package_aoti",
    "temporary_cache_dir": "torch._inductor.runtime.cache_dir_utils:temporary_cache_dir",
    "forget_vector_isas": "torch._inductor.cpu_vec_isa:valid_vec_isa_list.cache_clear",
}


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    return globals().setdefault(name, pkgutil.resolve_name(NAMES[name]))


_LAZY_MODULES = WeakSet[_LazyGraphModule]()


def lazy_graph_module(root: nn.Module, graph: fx.Graph) -> fx.GraphModule:
    """A module that generates its code when it is first called. Call `generate_lazy_code` before tracing it."""
    _LAZY_MODULES.add(module := _LazyGraphModule(root, graph))
    return module


def is_lazy(module: fx.GraphModule) -> bool:
    return module in _LAZY_MODULES


def generate_lazy_code() -> None:
    """Dynamo cannot trace the generation of code. It runs this function as it is, while it traces the caller."""
    for module in list(_LAZY_MODULES):
        module.real_recompile()
        _LAZY_MODULES.discard(module)


# What `torch.compiler.assume_constant_result` does, which would import Dynamo.
vars(generate_lazy_code)["_dynamo_marked_constant"] = True


class QuickGraph(fx.Graph):
    """A graph that does not search each new node's arguments for raw `SymInt`s, which takes most of the time."""

    def create_node(self, op: str, target: Any, args: Any = None, kwargs: Any = None, *more: Any, **named: Any) -> Any:
        node = super().create_node(op, target, None, None, *more, **named)
        if args or kwargs:
            node._update_args_kwargs(args or (), kwargs or {})
        return node


class OpInterceptor(TorchDispatchMode):
    """A context whose `__torch_dispatch__` sees every op, and which lets `torch.cond` and `torch.compile` run."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers  # not an `attrgetter`, which Dynamo cannot trace


def forward_hooks(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


@contextmanager
def exporting() -> Iterator[None]:
    """Let other threads call compiled functions, which otherwise raise while export runs FX's tracer."""
    old, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = old


_IS_EAGER = ContextVar("is_eager", default=False)


class _Stance:
    """Replaces Dynamo's one stance for the whole process. It is "force_eager" only in the threads that ask for it."""

    def __init__(self, usual: Any) -> None:
        self._usual = usual

    def __getattr__(self, name: str) -> Any:
        return "force_eager" if name == "stance" and _IS_EAGER.get() else getattr(self._usual, name)


@contextmanager
def without_dynamo() -> Iterator[None]:
    """Switch `torch.compile` off in this thread. `set_stance` would make other threads' models run in float."""
    dynamo = pkgutil.resolve_name("torch._dynamo.eval_frame")
    if not isinstance(dynamo._stance, _Stance):
        dynamo._stance = _Stance(dynamo._stance)
    token = _IS_EAGER.set(True)
    try:
        yield
    finally:
        _IS_EAGER.reset(token)
