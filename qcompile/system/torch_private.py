"""Every private name of torch that qcompile uses, since any release may move one.

`tests/test_private_names.py` checks that each still exists, and that no other module uses one. What runs on every call
of a model is torch's own object or an `attrgetter`, so it adds no Python frame. Dynamo and Inductor are slow to import,
so they load only when a function here needs them.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only, tree_structure

__all__ = ["HigherOrderOperator", "OpOverload", "tree_leaves", "tree_map_only", "tree_structure"]

schema_of: Callable[[Any], torch.FunctionSchema] = attrgetter("_schema")  # an op's arguments and results
version_of: Callable[[Tensor], int] = attrgetter("_version")  # counts the writes to a tensor
storage_id: Callable[[UntypedStorage], int] = attrgetter("_cdata")  # unlike `data_ptr`, distinct for empty storages

assume: Callable[[Any], None] = torch._check  # an assertion on sizes, which export then takes as known
make_wrapper_subclass: Callable[..., Any] = Tensor._make_wrapper_subclass  # a tensor with a shape and no memory
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl  # leaves a subclass's ops to `__torch_dispatch__`


class OpInterceptor(TorchDispatchMode):
    """A context whose `__torch_dispatch__` sees every op, and which lets `torch.cond` and `torch.compile` run."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def registries_of(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """The dicts in which a module keeps its own parameters, buffers and submodules, those set to `None` included."""
    return module._parameters, module._buffers, module._modules


def is_export_usage_error(error: Exception) -> bool:
    """Whether `torch.export` blames its caller, as it does for invalid `dynamic_shapes`."""
    from torch._dynamo.exc import UserError

    return isinstance(error, UserError)
