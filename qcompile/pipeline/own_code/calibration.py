"""Quantize each unit when the model's own code gets to it, on the outputs of the quantized units before it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qcompile.calibration.batch import Batch
from qcompile.errors import QCompileError
from qcompile.frontend.calls import named_arguments, on_example
from qcompile.frontend.example import Call
from qcompile.frontend.own_code.copies import copy_with, eager_mode
from qcompile.frontend.own_code.proxy import WeightOps
from qcompile.frontend.own_code.units import Unit, WeightUses, weight_uses_of
from qcompile.frontend.own_code.usage import copied, copy_with_proxies
from qcompile.ir.interpreter import Placement, run
from qcompile.ir.nodes import weight_of
from qcompile.ir.patches import Patches
from qcompile.ir.program import Constant, Program, constant_of
from qcompile.ir.split_model import names_of
from qcompile.pipeline.own_code.lockstep import can_pause, in_lockstep, pause

_PATCHES = 1 << 22  # elements of a convolution's patches that a batch gives; more are sampled


class _Rows(NamedTuple):
    x: Tensor
    expert: int | None


def calibrate(
    template: nn.Module,
    constants: Mapping[str, Constant],
    units: Sequence[Unit],
    calls: Sequence[Call],
    placement: Placement,
    done: Mapping[Unit, Program],
    quantize: Callable[[Unit, list[Batch]], Program],
) -> None:
    """Run a copy of the model on `calls`, and `quantize` each unit that they run and that is not yet `done`."""
    units, tied = [unit for unit in units if unit not in done], names_of(constants)
    weight_uses = weight_uses_of(done, tied)
    place = {name: index for index, name in enumerate(constants)}
    names = {unit: _names(unit, constants) for unit in units}
    left = {unit: min(map(place.__getitem__, names[unit]), default=0) for unit in units if unit.is_calibrated}
    gathered: dict[Unit, list[Batch]] = {}  # inputs that wait for the next pause
    load = functools.lru_cache(2)(lambda constant: placement(constant.load()))
    by_weight = {unit.weight: unit for unit in left if unit.weight}

    def collect(unit: Unit, value: Any) -> None:
        """Pause at a unit's input, or keep the input for later: experts run in turn, and cannot wait for each other."""
        if can_pause() and not (isinstance(value, _Rows) and value.expert is not None):
            pause(unit, value)
        else:
            gathered.setdefault(unit, []).append(_batch(unit, value, None))

    def on_product(weight: Constant, is_transposed: bool, rows: _Rows) -> None:
        unit = by_weight.get(weight)
        if unit and unit in left and is_transposed == _is_transposed(unit) and rows.x.numel():
            collect(unit, rows)

    def on_part(unit: Unit, _: nn.Module, args: Any, kwargs: Any) -> None:
        inputs = None
        with suppress(QCompileError):  # a call that the part does not take
            inputs = unit.program.signature.bind(args, kwargs) if unit in left else None
        if inputs:
            collect(unit, inputs)

    owned = {constants[name] for unit in units for name in names[unit]}
    ops = {x: _Calibrating(x, load, on_product, weight_uses, placement) for x in owned if len(x.type.shape) >= 2}
    with eager_mode():
        model = copy_with_proxies(template, constants, ops, placement)

    def forward(own: nn.Module, call: Call) -> None:
        args, kwargs = [placement(x) for x in call.args], {name: placement(x) for name, x in call.kwargs.items()}
        args, kwargs = copied((args, kwargs))  # the code may write to them
        with on_example(named_arguments(own, args, kwargs)):
            own(*args, **kwargs)

    def run_batch(call: Call) -> None:
        """Run one batch on modules of its own, since code may keep a value on a module from one line to the next."""
        own = copy_with(model, lambda _, x: x)
        for unit in (unit for unit in left if unit.module):
            hook = functools.partial(on_part, unit)
            own.get_submodule(unit.module or "").register_forward_pre_hook(hook, with_kwargs=True)
        with eager_mode():  # which each thread sets for itself
            forward(own, call)

    def finish(unit: Unit, batches: list[Batch]) -> None:
        del left[unit]
        weight_uses.update(weight_uses_of({unit: quantize(unit, batches)}, tied) | weight_uses)

    def finish_gathered() -> None:
        for unit in list(gathered):
            finish(unit, gathered.pop(unit))

    masks = [_mask(call) for call in calls]
    runs = in_lockstep([functools.partial(run_batch, call) for call in calls], left.__getitem__)
    with eager_mode(), closing(runs) as pauses:  # type: ignore[type-var]
        forward(model, calls[0])  # so that what the code does only once, as to its weights, is not done for each batch
        gathered.clear()
        for unit, values in pauses:
            batches = gathered.pop(unit, []) + [_batch(unit, value, masks[index]) for index, value in values.items()]
            finish_gathered()
            finish(unit, batches)
            del batches
            if not left:
                break
    finish_gathered()


def _names(unit: Unit, constants: Mapping[str, Constant]) -> list[str]:
    return [name for name, x in constants.items() if x is unit.weight or name.startswith(f"{unit.module}.")]


def _is_transposed(unit: Unit) -> bool:
    return not unit.is_convolution and constant_of(weight_of(unit.program.outputs[0])) is not unit.weight


def _mask(call: Call) -> Tensor | None:
    mask = call.kwargs.get("attention_mask")
    return mask != 0 if isinstance(mask, Tensor) and mask.ndim == 2 and not mask.all() else None


def _batch(unit: Unit, value: Any, mask: Tensor | None) -> Batch:
    first = value.x if isinstance(value, _Rows) else value[0]
    mask = mask if mask is not None and first.ndim > 2 and first.shape[:2] == mask.shape else None
    if not isinstance(value, _Rows):
        return Batch(value, mask)
    rows = (first if mask is None else first[mask]).reshape(-1, first.shape[-1])
    # The second input is the experts' numbers, or the ids of a table that is tied to this linear.
    indices = torch.full((len(rows),), value.expert or 0)
    return Batch([rows, indices][: len(unit.program.inputs)])


@dataclass(eq=False)
class _Calibrating(WeightOps):
    """Reports a weight's inputs during calibration, and multiplies in float until the weight has been quantized."""

    weight: Constant
    load: Callable[[Constant], Tensor]
    on_product: Callable[[Constant, bool, _Rows], None]
    quantized: WeightUses  # which grows as calibration goes on
    placement: Placement

    def dense(self, op: object = None) -> Tensor:
        return self.load(self.weight)

    def product(self, x: Tensor, is_transposed: bool, expert: int | None) -> Tensor:
        self.on_product(self.weight, is_transposed, _Rows(x, expert))
        if (
            (use := self.quantized.get((self.weight, False))) is None
            or use.kernel
            or use.is_transposed != is_transposed
        ):
            return super().product(x, is_transposed, expert)
        rows = x.reshape(-1, x.shape[-1])
        chosen = [] if expert is None else [torch.full((len(rows),), expert)]
        (y,) = run(use.program, [rows, *chosen], self.placement.device)
        return y.view(*x.shape[:-1], y.shape[-1]).to(x.dtype)

    def convolve(self, x: Tensor, patches: Patches) -> Tensor | None:
        sample = patches.sample(x, max(1, _PATCHES // (patches.taps * x.shape[-1])))
        self.on_product(self.weight, False, _Rows(sample, None))
        if (use := self.quantized.get((self.weight, False))) is None or not use.kernel:
            return None
        return patches.in_slabs(x, lambda rows, _: run(use.program, [rows], self.placement.device)[0]).to(x.dtype)
