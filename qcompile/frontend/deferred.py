"""Tensors that stay in their files. A model made of them takes no memory, and reads each weight when an op needs it."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from qcompile.ir.interpreter import CPU
from qcompile.ir.ops import aten
from qcompile.system.torch_private import (
    NO_TORCH_FUNCTION,
    make_wrapper_subclass,
    schema_of,
    tree_leaves,
    tree_map_only,
)

# What a loader does to a checkpoint's tensors: cast them, and join, split or transpose them into parameters.
_REARRANGEMENTS = (
    *(aten._to_copy, aten.clone, aten.cat, aten.stack, aten.split, aten.split_with_sizes, aten.unbind, aten.select),
    *(aten.slice, aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten.t, aten.transpose, aten.permute),
)


class Deferred(Tensor):
    """A tensor that `load` reads on demand. Casts and reshapes stay lazy until it `is_final`; other ops read it."""

    load: Callable[[], Tensor]
    is_final = False

    def __new__(cls, like: Tensor, load: Callable[[], Tensor]) -> Self:
        self: Any = make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=CPU)
        self.load = load
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Deferred({list(self.shape)}, {self.dtype})"

    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def call(substitute: Callable[[Deferred], Tensor], **changes: Any) -> Any:
            positional, named = tree_map_only(cls, substitute, (args, kwargs or {}))
            return func(*positional, **named | changes)

        def compute() -> Any:
            return call(lambda x: x.load())

        if func.overloadpacket in (aten.detach, aten.alias):
            alias = cls(args[0], args[0].load)
            alias.is_final = args[0].is_final
            return alias
        if schema_of(func).is_mutable and isinstance(args[0], cls):
            raise RuntimeError(f"{func} writes to a weight that stays in its file")
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if func.overloadpacket not in _REARRANGEMENTS or any(not isinstance(x, cls) or x.is_final for x in tensors):
            return compute()
        place = {"device": "meta"} if "device" in (kwargs or {}) else {}
        shapes = call(lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"), **place)
        if isinstance(shapes, Tensor):
            return cls(shapes, compute)
        return [cls(like, lambda index=index: compute()[index]) for index, like in enumerate(shapes)]  # type: ignore[misc]
