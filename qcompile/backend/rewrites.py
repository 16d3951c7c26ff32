"""What each weight became, kept so that every graph that uses the weight gets the same result without the work.

Under `Recipe.self_contained` a layer is `linear(round(hadamard(x * scales)[order]), weight)`, which stands for the
original at any `x`. Only R1 reaches further. It is applied to each graph first, and a rewrite is kept for the weight as
R1 left it.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.utils.weak import WeakIdKeyDictionary

from qcompile.backend.watch import values_of
from qcompile.ir.layers import rounded, unrounded
from qcompile.ir.nodes import (
    EMBEDDINGS,
    args_of,
    constant_of,
    insert,
    insert_constant,
    is_call,
    layer_name,
    layers_of,
    rewrite_packed,
    set_operand,
    type_of,
    weight_of,
)
from qcompile.ir.ops import aten, qc
from qcompile.ir.program import Constant, Program
from qcompile.ir.rounding import Rounding
from qcompile.passes.canonicalize import canonicalize
from qcompile.report import Layer, Report


@dataclass(frozen=True, eq=False)
class Rewrite:
    values: nn.Parameter  # as the watch gave them
    signature: Tensor  # of the float weight that this stands for
    weight: Constant | None  # None where the layer is as it was
    scales: Constant | None
    block: int
    rotation: str | None
    order: Constant | None
    rounding: Rounding | None
    entry: Layer | None
    origin: Report  # of the program that it was made in


def signature_of(layer: Node) -> Tensor:
    """Tells apart the weights that come from one parameter: its slices, and its rotated and unrotated forms."""
    weight = constant_of(weight_of(layer)).float().flatten(0, -2)
    return weight @ torch.randn(weight.shape[1], generator=torch.Generator().manual_seed(0))


class Rewrites:
    """By parameter, for as long as the parameter lives."""

    def __init__(self) -> None:
        self._known = WeakIdKeyDictionary()

    def find(self, parameter: nn.Parameter, layer: Node, signature: Tensor) -> Rewrite | None:
        values = values_of(parameter)
        current = self._known[parameter] = [x for x in self._known.get(parameter, ()) if x.values is values]
        for found in current:
            if layer.target in EMBEDDINGS and (found.scales or found.block or found.order):
                continue
            if found.signature.shape == signature.shape and found.signature.dist(signature) <= 1e-4 * signature.norm():
                return found
        return None

    def keep(self, before: Program, after: Program, parameters: Mapping[str, nn.Parameter]) -> None:
        """Record what the passes made of each layer. They neither add layers nor reorder them."""
        entries, held = {entry.name: entry for entry in after.report.layers}, dict[Constant, Constant]()
        for old, new in zip(layers_of(before), layers_of(after), strict=True):
            parameter, signature = parameters.get(weight_of(old).meta["name"]), signature_of(old)
            if parameter is None or self.find(parameter, old, signature):
                continue
            (x, rounding), scales, block, rotation = unrounded(args_of(new)[0]), None, 0, None
            order = args_of(new)[5] if new.target is qc.linear.default else None
            if is_call(x, qc.permute_channels.default):
                x, order = args_of(x)
            if is_call(x, qc.hadamard.default):
                (x, block), rotation = args_of(x), x.meta["rotation"]
            if x.meta.get("is_scaling"):
                scales = constant_of(args_of(x)[1])
            weight = constant_of(weight_of(new))
            if weight not in held and (weight.format or scales or block):
                held[weight] = Constant.of(weight.stored(), weight.type.dtype)
            prologue = scales, block, rotation, constant_of(order) if order else None, rounding
            made = Rewrite(
                values_of(parameter), signature, held.get(weight), *prologue, entries.get(layer_name(new)), after.report
            )
            self._known[parameter].append(made)


def install(program: Program, rewrites: Mapping[Node, Rewrite]) -> None:
    """Put the rewrites in their layers' places, and into the report."""
    report, counted = program.report, set[Hashable]()
    for layer, made in rewrites.items():
        x = args_of(layer)[0]
        if (x, made.scales, made.block, made.order) not in counted:
            counted.add((x, made.scales, made.block, made.order))
            report.scaled_spaces += made.scales is not None
            report.permutations["fused"] += made.order is not None
            if made.rotation:
                report.rotations[made.rotation] += 1
        if made.entry and layer_name(layer) not in (entry.name for entry in report.layers):
            report.layers.append(replace(made.entry, name=layer_name(layer)))
        if made.weight:
            _install(layer, made, made.weight)
    for origin in {id(made.origin): made.origin for made in rewrites.values()}.values():
        report.calibration_tokens = max(report.calibration_tokens, origin.calibration_tokens)
        report.choices += [choice for choice in origin.choices if choice not in report.choices]
        report.learned += [choice for choice in origin.learned if choice not in report.learned]
        for skip in origin.skipped:
            report.skip(skip.what, skip.why)
    canonicalize(program)  # siblings share their new ops, and a scale joins the norm before it


def _install(layer: Node, made: Rewrite, weight: Constant) -> None:
    x = args_of(layer)[0]
    if made.scales:
        x = insert(layer, aten.mul.Tensor, x, insert_constant(layer, "scales", made.scales), type=type_of(x))
    if made.block:
        x = insert(layer, qc.hadamard.default, x, made.block, type=type_of(x))
    if weight.format is None:
        layer.update_arg(0, x)
        set_operand(layer, 1, weight)
        return
    order = insert_constant(layer, "order", made.order) if made.order else None
    if order and made.rounding:
        x, order = insert(layer, qc.permute_channels.default, x, order, type=type_of(x)), None
    rewrite_packed(layer, x if layer.target in EMBEDDINGS else rounded(layer, x, made.rounding), weight, order)
