"""Sizes of 1. Export fixes any that its example has, and assumes that a dynamic size is at least 2."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qcompile.ir.interpreter import run
from qcompile.ir.program import Program
from qcompile.ir.signature import Axis, Input

Model = Callable[[Sequence[Tensor]], list[Tensor]]
_REFUSALS = (RuntimeError, ValueError, AssertionError, IndexError)
_ROUNDING = {torch.bfloat16: 0.2, torch.float16: 0.05}


def enlarged(model: Model, example: list[Tensor]) -> list[Tensor]:
    """Repeat a batch or a length of 1, where the model allows it."""
    for axis, copies in enumerate((2, 3)):
        larger = [torch.cat([x] * copies, axis) if x.ndim > axis and x.shape[axis] == 1 else x for x in example]
        if all(x is y for x, y in zip(example, larger, strict=True)):
            continue
        try:
            model(larger)
        except _REFUSALS:
            continue  # the size really is 1, as in an image with one channel; the signature will hold callers to it
        example = larger
    return example


def refuse_special_ones(program: Program, model: Model, example: Sequence[Tensor]) -> None:
    """Where the model takes another path at a size of 1, make the signature ask for 2 or more."""
    axes = (axis for spec in program.signature.inputs for axis in spec.shape if isinstance(axis, Axis) and not axis.low)
    for axis in dict.fromkeys(axes):
        specs = program.signature.inputs
        differs = _differs(program, model, _cut(example, specs, {axis}))
        if differs is None:  # the graph itself refuses to broadcast this size, but may take 1 if its partners are too
            differs = _differs(program, model, _cut(example, specs, _partners(axis, specs, example))) is not False
        if differs:
            shapes = [tuple(replace(axis, low=2) if size == axis else size for size in spec.shape) for spec in specs]
            inputs = tuple(replace(spec, shape=shape) for spec, shape in zip(specs, shapes, strict=True))
            program.signature = replace(program.signature, inputs=inputs)
            owner = next(spec for spec in specs if axis in spec.shape)
            what = f"a size of 1 on axis {owner.shape.index(axis)} of {owner.name}"
            program.report.skip(what, "the model's code takes another path there, which was not captured")


def _cut(example: Sequence[Tensor], specs: Sequence[Input], axes: Collection[int | Axis]) -> list[Tensor]:
    cuts = (tuple(slice(1 if size in axes else None) for size in spec.shape) for spec in specs)
    return [x[cut] for x, cut in zip(example, cuts, strict=True)]


def _partners(axis: Axis, specs: Sequence[Input], example: Sequence[Tensor]) -> set[int | Axis]:
    """The dynamic axes with the same place and size in the example, such as each input's batch."""
    pairs = zip(specs, example, strict=True)
    places = [(size, (index, x.shape[index])) for spec, x in pairs for index, size in enumerate(spec.shape)]
    own = {place for size, place in places if size == axis}
    return {size for size, place in places if place in own and isinstance(size, Axis)}


def _differs(program: Program, model: Model, inputs: list[Tensor]) -> bool | None:
    """`None` if the program fails where the model does not."""
    try:
        expected = model(inputs)
    except _REFUSALS:
        return False  # there is no right answer to keep
    try:
        pairs = [(x.double(), y.cpu().double()) for x, y in zip(run(program, inputs), expected, strict=True)]
    except _REFUSALS:
        return None
    limit = _ROUNDING.get(program.dtype, 2e-3)
    return any(x.shape != y.shape or (x - y).nan_to_num().norm() > limit * y.norm() + 1e-5 for x, y in pairs)
