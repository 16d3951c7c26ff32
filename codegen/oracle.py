"""The arithmetic that every kernel must match, in plain torch, and the tensors that a kernel is given."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.codegen.spec import EmbeddingSpec, KernelSpec, LinearSpec, Norm, RowSpec, RowTransform, Weight, on_rows
from qcompile.ir import ops


class Operands(NamedTuple):
    """A kernel's tensors other than its input. Each is present exactly when the spec asks for it."""

    weight: tuple[Tensor, ...] = ()  # in the layout of the generator that built the kernel
    bias: Tensor | None = None  # float32 [N]
    gain: Tensor | None = None  # float32 [K]
    shift: Tensor | None = None  # float32 [K]
    order: Tensor | None = None  # int32 [K]
    residual: Tensor | None = None  # shaped like the output
    chosen: Tensor | None = None  # int64: the expert for each row of the output

    def at(self, index: tuple[Any, ...]) -> "Operands":
        """The operands for the rows of the output that `index` selects."""
        return self if self.residual is None else self._replace(residual=self.residual[index])


def output_type(spec: KernelSpec, x: Tensor) -> tuple[tuple[int, ...], torch.dtype]:
    """The shape and dtype of a kernel's result. It is always contiguous."""
    if isinstance(spec, EmbeddingSpec):
        return (*x.shape, spec.weight.columns), spec.dtype
    if isinstance(spec, LinearSpec) and spec.patches:
        return (*spec.patches.positions(x.shape), spec.outputs), spec.dtype
    if isinstance(spec, LinearSpec) and spec.fan > 1:
        return (*x.shape[:-2], spec.fan, spec.outputs), spec.dtype
    return (*x.shape[:-1], spec.outputs if isinstance(spec, LinearSpec) else spec.width), spec.dtype


def oracle(spec: KernelSpec, x: Tensor, weight: Weight | None, operands: Operands) -> Tensor:
    """Compute what a kernel must, from the ops' plain-torch meaning. It reads `weight`, not `operands.weight`."""
    if isinstance(spec, RowSpec):
        return _transform(spec.transform, x, operands)
    assert weight is not None
    if isinstance(spec, EmbeddingSpec):
        if isinstance(weight, Tensor):
            return F.embedding(x, weight).to(spec.dtype)
        return ops.embedding(x, weight, spec.dtype)
    if spec.experts:
        return experts_oracle(spec, x, each_expert(weight, spec.experts).__getitem__, operands)
    if spec.patches:
        return spec.patches.in_slabs(x, lambda rows, index: oracle(on_rows(spec), rows, weight, operands.at(index)))

    x = _transform(spec.prologue, x, operands)
    y = F.linear(x, weight.to(x.dtype)).float() if isinstance(weight, Tensor) else ops.linear(x.float(), weight)
    if operands.bias is not None:
        y = y + operands.bias
    if operands.residual is not None and spec.residual_first:
        y = y + operands.residual
    if spec.activation:
        y = spec.activation(y[..., : spec.outputs]) * y[..., spec.outputs :] if spec.gated else spec.activation(y)
    if operands.residual is not None and not spec.residual_first:
        y = y + operands.residual
    return y.to(spec.dtype)


def each_expert(weight: Weight, count: int) -> Sequence[Weight]:
    return weight.unbind() if isinstance(weight, Tensor) else weight.chunks(count)


def experts_oracle(spec: LinearSpec, x: Tensor, weight: Callable[[int], Weight], operands: Operands) -> Tensor:
    assert operands.chosen is not None
    single = replace(spec, experts=0, fan=1)

    def expert(index: int, rows: Tensor) -> Tensor:
        return oracle(single, rows, weight(index), operands)

    return ops.routed(x.to(spec.dtype), operands.chosen, spec.experts, spec.outputs, expert)


def _transform(transform: RowTransform, x: Tensor, operands: Operands) -> Tensor:
    if transform == RowTransform():
        return x
    y = x.float()
    if transform.norm:
        y = ops.norm(y, operands.gain, operands.shift, transform.eps, transform.norm is Norm.LAYER)
    elif transform.gain and operands.gain is not None:
        y = y * operands.gain
    if transform.hadamard:
        y = ops.hadamard(y, transform.hadamard)
    if operands.order is not None:
        y = ops.permute_channels(y, operands.order)
    if transform.rounding:
        y = transform.rounding(y)
    return y.to(x.dtype)
