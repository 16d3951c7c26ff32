"""Tune each group's scale and each norm's gain by distillation from the original model, with the codes fixed.

A solver minimises one layer's error, but these are trained on the whole model's, so they make up for other layers too.
Only the values of constants change, and the new ones are kept only if they lower the error on held-out data.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from qcompile.ir.encodings import BlockEncoding, Encoding, Fp8Encoding, GroupedEncoding, PackedWeight
from qcompile.ir.nodes import args_of, insert, insert_constant, rewrite, weight_of
from qcompile.ir.ops import aten, qc
from qcompile.ir.program import Constant, Program, constant_of, is_constant, type_of
from qcompile.ir.rounding import straight_through
from qcompile.passes.layer_grids import tables_and_heads
from qcompile.passes.recipe import Learn, Recipe
from qcompile.report import Choice

_STEPS = 56
_RATE = 3e-4  # of the factors' logarithms. A million of them move together, and at 2e-3 they overshoot


def learn_scales(program: Program, recipe: Recipe) -> None:
    if Learn.SCALES not in recipe.learn or (distillation := recipe.context.distillation) is None:
        return
    tables = {constant_of(weight_of(layer)) for layer in tables_and_heads(program)}  # most of their rows see no data
    weights = [constant_of(weight_of(linear)) for linear in program.find(qc.linear.default, qc.experts.default)]
    gains = [constant_of(gain) for norm in program.find(qc.norm.default) if is_constant(gain := args_of(norm)[1])]
    weights = [weight for weight in weights if isinstance(weight.format, GroupedEncoding) and weight not in tables]
    if fixed := [weight for weight in weights if not _has_free_scales(weight.format)]:
        why = "their scales are codes, or are shared by several rows"
        program.report.skip(f"learning the scales of {len(fixed)} weights", why)
    weights = [weight for weight in weights if _has_free_scales(weight.format)]
    values = {weight: weight.load().tensors["scales"] for weight in weights}
    values |= {gain: gain.stored() for gain in (() if recipe.self_contained else gains)}
    if not values:
        return program.report.skip("learning the scales", "no linear but the head is quantized")
    device = recipe.context.device
    logarithms = {constant: torch.zeros(value.shape, device=device) for constant, value in values.items()}

    def moved(constant: Constant) -> Tensor:
        """The tuned scales or gain, rounded to the type that they will be stored in."""
        exact = values[constant].to(device, torch.float32) * logarithms[constant].exp()
        return straight_through(exact, exact.detach().to(values[constant].dtype).float())

    student = _in_float(program, {constant: partial(moved, constant) for constant in values}, device)
    parameters = list(logarithms.values())
    slopes = distillation.gradients(student, parameters)
    first, least = distillation.descend("scales", student, parameters, slopes, _Adam(parameters), _STEPS, _RATE)
    verb = "lower" if least < first else "do not lower"
    program.report.learned.append(Choice("scales", least < first, f"they {verb} the held-out error", first, least))

    learned = {}
    for constant, value in values.items():
        new = moved(constant).to("cpu", value.dtype)
        stored = constant.load().with_tensors(scales=new) if constant.format else new
        learned[constant] = replace(Constant.of(stored, constant.type.dtype), basis=constant.basis)
    program.replace_constants(learned)


def _has_free_scales(stored: Encoding | None) -> bool:
    return not isinstance(stored, BlockEncoding) and not (isinstance(stored, Fp8Encoding) and stored.group_rows != 1)


def _in_float(program: Program, moving: dict[Constant, Callable[[], Tensor]], device: torch.device) -> Program:
    """A differentiable copy with float linears, whose scales and gains come from `moving`. It shares the report."""
    student, floats = replace(program.copy(), report=program.report), dict[Constant, Constant]()
    for layer in student.find(qc.linear.default, qc.experts.default):
        x, node, *rest = args_of(layer)
        if (weight := constant_of(node)) not in floats:
            load = _scaled(weight.load().to(device), moving[weight]) if weight in moving else weight.float
            floats[weight] = Constant(weight.type, load)
        if layer.target is qc.experts.default:
            chosen, count = rest
            stack = insert_constant(layer, node.meta["name"], _stacked(floats[weight], count))
            rewrite(layer, qc.float_experts.default, x, stack, chosen)
        else:
            bias, order = rest
            x = insert(layer, qc.permute_channels.default, x, order, type=type_of(x)) if order else x
            rewrite(layer, aten.linear.default, x, insert_constant(layer, node.meta["name"], floats[weight]), bias)
    student.replace_constants({gain: Constant(gain.type, load) for gain, load in moving.items() if not gain.format})
    return student


def _stacked(weight: Constant, count: int) -> Constant:
    rows, columns = weight.type.shape
    shape = count, rows // count, columns
    return Constant(replace(weight.type, shape=shape), lambda: weight.load().reshape(shape))


def _scaled(weight: PackedWeight, scales: Callable[[], Tensor]) -> Callable[[], Tensor]:
    encoding = weight.encoding
    assert isinstance(encoding, GroupedEncoding)
    levels = weight.with_tensors(scales=torch.ones_like(weight.tensors["scales"])).dequantize()
    return lambda: encoding.scaled(levels, scales())


class _Adam:
    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters, self._optimizer = parameters, torch.optim.Adam(parameters, betas=(0.9, 0.99), eps=1e-15)

    def __call__(self, gradients: list[Tensor], rate: float) -> None:
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.step()
