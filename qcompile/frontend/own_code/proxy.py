"""A tensor subclass that replaces a parameter in a model's own code, and sends its products to `WeightOps`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.ir.interpreter import product
from qcompile.ir.ops import aten
from qcompile.ir.patches import Patches
from qcompile.system.torch_private import (
    DisableTorchFunctionSubclass,
    TensorBase,
    make_wrapper_subclass,
    schema_of,
    tree_map_only,
)

_READ_DIRECTLY = (Tensor.numpy, Tensor.tolist, Tensor.__array__)  # by no op
_ASSIGN = vars(TensorBase)["data"].__set__


class WeightOps(ABC):
    """Computes with a parameter `P`: a matrix, a stack of them or a convolution's weight. The default is in float."""

    @abstractmethod
    def dense(self, op: object = None) -> Tensor:
        """Return `P` in float. `op` is the op that needs the values, unless that is a product or a lookup."""

    def product(self, x: Tensor, is_transposed: bool, expert: int | None) -> Tensor:
        """Return `x @ P.T`, or if the parameter `is_transposed`, `x @ P`."""
        matrix = self.dense() if expert is None else self.dense()[expert]
        return product(x, (matrix.T if is_transposed else matrix).to(x))

    def lookup(self, ids: Tensor) -> Tensor:
        return torch.embedding(self.dense(), ids)

    def convolve(self, x: Tensor, patches: Patches) -> Tensor | None:
        """Return the convolution of `x` with `P`, both with their channels last. `None` leaves it to torch."""
        return None

    def row(self, index: int) -> Tensor | None:
        """Return `P[index]`, if that takes less than all of `P` in float."""
        return None

    def written(self, op: object) -> Tensor:
        """Return the tensor that an in-place `op` is to write to."""
        raise RuntimeError(f"{op} writes to a weight, which it did not do on the example")


@dataclass(frozen=True)
class _Region:
    """What a proxy covers: `P[expert][rows]`, perhaps transposed, and perhaps repeated along new leading axes."""

    is_stack: bool  # of several matrices, until an expert is picked
    expert: int | None = None
    rows: tuple[int, int] | None = None
    is_flipped: bool = False
    chosen: Tensor | None = None  # of a stack `P[chosen]`, flattened
    is_kernel: bool = False  # a convolution's weight of four or five axes, which has no views

    @classmethod
    def whole(cls, rank: int) -> Self:
        return cls(rank == 3, is_kernel=rank > 3)


class ProxyWeight(Tensor):
    """A tensor with a parameter's shape and no memory. Views of it are proxies too, and other ops get it in float."""

    ops: WeightOps
    region: _Region

    def __new__(
        cls, ops: WeightOps, shape: Any, dtype: torch.dtype, device: torch.device, region: _Region | None = None
    ) -> Self:
        self: Any = make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self.ops, self.region, self._is_param = ops, region or _Region.whole(len(shape)), region is None
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"quantized weight {list(self.shape)}"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Handle `F.linear` and `einsum` before dispatch. Having this also turns off torch's fused transformer ops."""
        with DisableTorchFunctionSubclass():
            is_linear = func is F.linear and not kwargs and type(args[0]) is not cls and type(args[1]) is cls
            if is_linear and (y := args[1]._times(args[0], not args[1].region.is_flipped)) is not None:
                return y if len(args) < 3 or args[2] is None else y + args[2]
            if func is torch.einsum and (y := _einsum(*args)) is not None:
                return y
            if func == _ASSIGN and type(args[0]) is cls:
                if getattr(args[1], "ops", None) is not args[0].ops:  # as it is after a cast
                    args[0].copy_(args[1])
                return None
            if func in _READ_DIRECTLY:
                args = (args[0]._in_float(func.__name__), *args[1:])
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, op = kwargs or {}, func.overloadpacket
        if schema_of(func).is_mutable and isinstance(args[0], cls):
            if args[0].region.chosen is not None:
                raise RuntimeError(f"{func} writes to experts that were picked from a quantized stack")
            func(args[0]._cut(args[0].ops.written(func)), *args[1:], **kwargs)
            return args[0]
        result = args[0]._viewed(op, args[1:], kwargs) if isinstance(args[0], cls) else None
        if result is None and op in (aten.mm, aten.bmm, aten.addmm):
            result = _product(*args[-2:])
            if result is not None and op is aten.addmm:
                result = result * kwargs.get("alpha", 1) + args[0] * kwargs.get("beta", 1)
        if result is None and op is aten.embedding and args[0].region == _Region(False):
            result = args[0].ops.lookup(args[1]).to(args[0].dtype)
        if result is None and op is aten.convolution and type(args[0]) is not cls and type(args[1]) is cls:
            result = args[1]._convolved(args[0], *args[2:])
        if result is None:
            positional, named = tree_map_only(cls, lambda x: x._in_float(func), (args, kwargs))
            return func(*positional, **named)
        return result

    def _times(self, x: Tensor, is_flipped: bool) -> Tensor | None:
        """Return `x @ P[rows].T` if `is_flipped`, or else `x @ P`. For a stack, `x` has a matrix for each expert."""
        if (self.region.is_stack and x.shape[:-2] != self.shape[:-2]) or (self.region.rows and not is_flipped):
            return None
        if x.requires_grad and torch.is_grad_enabled():
            raise QCompileError(
                "A gradient is asked for through a quantized layer, whose kernels give none. Compile a submodule that "
                "the model's code does not differentiate, or if the call is yours, put it under torch.no_grad()."
            )
        if x.shape[-1:] != (width := self.shape[-1 if is_flipped != self.region.is_flipped else -2],):
            raise RuntimeError(f"a layer of {width} inputs cannot take a tensor of shape {list(x.shape)}")
        if self.region.is_stack:
            return self._each_times(x, is_flipped)
        y = self.ops.product(x, not is_flipped, self.region.expert)
        return y[..., slice(*self.region.rows)].contiguous() if self.region.rows else y

    def _convolved(self, x: Tensor, bias: Tensor | None, *settings: Any) -> Tensor | None:
        """Return `aten.convolution(x, self, bias, *settings)`, or `None` unless it is dense and has a kernel."""
        stride, padding, dilation, is_transposed, _, groups = settings
        is_whole = self.region.chosen is None and self.region == _Region.whole(self.ndim)
        if not is_whole or is_transposed or groups != 1 or x.ndim != self.ndim or x.shape[1] != self.shape[1]:
            return None
        y = self.ops.convolve(x.movedim(1, -1), Patches.of_convolution(self.shape[2:], stride, padding, dilation))
        return None if y is None else (y if bias is None else y + bias).movedim(-1, 1).contiguous()

    def _each_times(self, x: Tensor, is_flipped: bool) -> Tensor:
        width = self.shape[-2 if is_flipped != self.region.is_flipped else -1]
        chosen, y = self._chosen(), x.new_empty(*x.shape[:-1], width)
        for expert in chosen.unique().tolist():
            picked = (chosen == expert).view(x.shape[:-2])
            rows = x[picked]  # [picks, M, K]
            y[picked] = self.ops.product(rows.flatten(0, 1), not is_flipped, expert).view(*rows.shape[:2], width)
        return y

    def _chosen(self) -> Tensor:
        return torch.arange(self.shape[0], device=self.device) if self.region.chosen is None else self.region.chosen

    def _like(self, shape: Any, dtype: torch.dtype | None = None, **changes: Any) -> "ProxyWeight":
        return ProxyWeight(self.ops, shape, dtype or self.dtype, self.device, replace(self.region, **changes))

    def _viewed(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the proxy that a view op gives, or `None` if the op needs the values."""
        shape, region, rank = tuple(self.shape), self.region, self.ndim
        if op in (aten.detach, aten.alias):
            return self._like(shape)
        if op is aten._to_copy:
            dtype, device = kwargs.get("dtype") or self.dtype, kwargs.get("device") or self.device
            return self._like(shape, dtype) if dtype.is_floating_point and device == self.device else None
        if region.is_kernel:
            return None
        if _swaps_last_two(op, args, rank):
            return self._like((*shape[:-2], shape[-1], shape[-2]), is_flipped=not region.is_flipped)
        if region.is_stack:
            return self._picked(op, args)
        if op is aten.select and region == _Region(False) and rank == 2 and args[0] % 2 == 0:
            row = self.ops.row(range(shape[0])[args[1]])  # as where a model reads its padding token's embedding
            return None if row is None else row.to(self.dtype)
        if op in (aten.expand, aten.view, aten._unsafe_view):
            return self._like(args[0]) if tuple(args[0][-2:]) == shape[-2:] and min(args[0]) >= 0 else None
        return self._sliced(op, args) if rank == 2 and not region.is_flipped else None

    def _picked(self, op: Any, args: Any) -> Any:
        *count, rows, columns = self.shape
        if op in (aten.expand, aten.view, aten._unsafe_view):  # as `matmul` joins the leading axes
            leading, is_same = args[0][:-2], list(args[0][-2:]) == [rows, columns]
            if is_same and leading and min(leading) >= 0 and prod(leading) == prod(count):
                return self._like(args[0], chosen=self._chosen())
        if len(count) > 1:
            return None
        if op is aten.select and args[0] % 3 == 0 and -count[0] <= args[1] < count[0]:
            return self._expert(args[1] % count[0])
        if op is aten.unbind and (not args or args[0] % 3 == 0):
            return list(map(self._expert, range(count[0])))
        if (op is aten.index and len(args[0]) == 1) or (op is aten.index_select and args[0] % 3 == 0):
            chosen = op(self._chosen(), *args) if op is aten.index else self._chosen().index_select(0, args[1])
            return self._like((*chosen.shape, rows, columns), chosen=chosen.flatten()) if chosen.ndim else None
        return None

    def _expert(self, index: int) -> "ProxyWeight":
        expert = index if self.region.chosen is None else int(self.region.chosen[index])
        return self._like(self.shape[1:], is_stack=False, expert=expert, chosen=None)

    def _sliced(self, op: Any, args: Any) -> Any:
        count, first = self.shape[0], self.region.rows[0] if self.region.rows else 0

        def rows(start: int, stop: int) -> ProxyWeight:
            return self._like((stop - start, self.shape[1]), rows=(first + start, first + stop))

        if op is aten.slice and len(args) == 3 and args[0] == 0:
            start, stop, _ = slice(*args[1:]).indices(count)
            return rows(start, stop) if start < stop else None
        if op in (aten.split, aten.split_with_sizes) and args[1:] in ((), (0,)):
            return [rows(int(run[0]), int(run[-1]) + 1) for run in torch.arange(count).split(args[0])]
        return None

    def _in_float(self, op: object) -> Tensor:
        return self._cut(self.ops.dense(op)).to(self.device, self.dtype).expand(self.shape).contiguous()

    def _cut(self, value: Tensor) -> Tensor:
        value = value if self.region.expert is None else value[self.region.expert]
        if self.region.chosen is not None:
            value = value[self.region.chosen.to(value.device)].unflatten(0, self.shape[:-2])
        value = value[slice(*self.region.rows)] if self.region.rows else value
        return value.mT if self.region.is_flipped else value


def _swaps_last_two(op: Any, args: Any, rank: int) -> bool:
    if op is aten.transpose:
        return {axis % rank for axis in args} == {rank - 2, rank - 1}
    if op is aten.permute:
        return [axis % rank for axis in args[0]] == [*range(rank - 2), rank - 1, rank - 2]
    return op is aten.t


def _einsum(equation: Any, *operands: Any) -> Tensor | None:
    """Run an einsum that multiplies one tensor by a proxy and keeps the axes of its stack. Any other gives `None`."""
    operands = tuple(operands[0]) if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    if not isinstance(equation, str) or "->" not in equation or [type(x) for x in operands].count(ProxyWeight) != 1:
        return None
    given, result = equation.replace(" ", "").split("->")
    if len(operands) != 2 or given.count(",") != 1:
        return None
    (own, x), (axes, weight) = sorted(
        zip(given.split(","), operands, strict=True), key=lambda x: type(x[1]) is ProxyWeight
    )
    stack, summed = axes[:-2], [axis for axis in axes[-2:] if axis in own]
    if len(set(axes)) != weight.ndim or "." in axes or len(summed) != 1 or summed[0] in result:
        return None
    kept, rest = axes[-2:].replace(summed[0], ""), "".join(axis for axis in own if axis not in stack + summed[0])
    if not set(stack + kept) <= set(result) or len(set(letters := own.replace(".", ""))) != len(letters):
        return None
    x = torch.einsum(f"{own}->{''.join(axis for axis in stack if axis in own)}{rest}{summed[0]}", x)
    x = x[tuple(slice(None) if axis in own else None for axis in stack)]
    if any(size not in (1, count) for size, count in zip(x.shape, weight.shape[:-2], strict=False)):
        return None
    x = x.expand(*weight.shape[:-2], *x.shape[len(stack) :])
    rows = x.reshape(*weight.shape[:-2], prod(x.shape[len(stack) : -1]), x.shape[-1])
    y = weight._times(rows, (summed[0] == axes[-1]) != weight.region.is_flipped)
    return None if y is None else torch.einsum(f"{stack}{rest}{kept}->{result}", y.view(*x.shape[:-1], y.shape[-1]))


def _product(left: Tensor, right: Tensor) -> Tensor | None:
    if isinstance(right, ProxyWeight):
        return None if isinstance(left, ProxyWeight) else right._times(left, right.region.is_flipped)
    y = left._times(right.mT, not left.region.is_flipped) if isinstance(left, ProxyWeight) else None
    return None if y is None else y.mT.contiguous()
