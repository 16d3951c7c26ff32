"""The quantized layers made so far, so that each weight is quantized once however many graphs use it.

Under `Recipe.self_contained` a `QuantizedLayer` can replace the original in any graph. Only R1 reaches further. It is
applied to each graph first, and a layer is cached for the weight as R1 left it.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.utils.weak import WeakIdKeyDictionary

from qcompile.backend.watch import values_of
from qcompile.ir.layers import QuantizedLayer, install
from qcompile.ir.nodes import layer_name, layers_of, weight_of
from qcompile.ir.ops import EMBEDDINGS
from qcompile.ir.program import Constant, Program, constant_of
from qcompile.passes.canonicalize import canonicalize
from qcompile.passes.recipe import Recipe
from qcompile.passes.reorder_channels import reorder_channels
from qcompile.report import Layer, Report


@dataclass(frozen=True, eq=False)
class Cached:
    """One layer as it was quantized, with what identifies the float weight that it came from."""

    values: nn.Parameter  # from `values_of`
    fingerprint: Tensor  # of the float weight
    layer: QuantizedLayer | None  # None where the passes left it as it was
    entry: Layer | None  # its line in the report
    origin: Report  # of the program that it was quantized in


def fingerprint(layer: Node) -> Tensor:
    """A random projection of the weight. It tells apart one parameter's slices, and its rotated and plain forms."""
    weight = constant_of(weight_of(layer)).float().flatten(0, -2)
    return weight @ torch.randn(weight.shape[1], generator=torch.Generator().manual_seed(0))


class LayerCache:
    """Holds each parameter's layers for as long as the parameter lives and keeps its values."""

    def __init__(self) -> None:
        self._known = WeakIdKeyDictionary()

    def find(self, parameter: nn.Parameter, node: Node, wanted: Tensor) -> Cached | None:
        values = values_of(parameter)
        current = self._known[parameter] = [x for x in self._known.get(parameter, ()) if x.values is values]
        for found in current:
            if node.target in EMBEDDINGS and found.layer and found.layer.transforms_input:
                continue
            if found.fingerprint.shape == wanted.shape and found.fingerprint.dist(wanted) <= 1e-4 * wanted.norm():
                return found
        return None

    def keep(self, before: Program, after: Program, parameters: Mapping[str, nn.Parameter]) -> None:
        """Cache each layer of `after`. The passes neither add layers nor reorder them, so they pair with `before`."""
        entries = {entry.name: entry for entry in after.report.layers}
        origin = replace(after.report, skipped=[x for x in after.report.skipped if x not in before.report.skipped])
        held = functools.cache(lambda weight: Constant.of(weight.stored(), weight.type.dtype))
        for old, new in zip(layers_of(before), layers_of(after), strict=True):
            parameter, wanted = parameters.get(weight_of(old).meta["name"]), fingerprint(old)
            if parameter is not None and not self.find(parameter, old, wanted):
                made = QuantizedLayer.of(new)
                layer = replace(made, weight=held(made.weight)) if made.weight.format or made.transforms_input else None
                entry = entries.get(layer_name(new))
                self._known[parameter].append(Cached(values_of(parameter), wanted, layer, entry, origin))


def install_cached(program: Program, cached: Mapping[Node, Cached]) -> None:
    """Put cached layers into a graph, and into its report."""
    report = program.report
    named: dict[str, Layer] = {}
    for node, entry in ((node, x.entry) for node, x in cached.items() if x.entry):
        named.setdefault(layer_name(node), replace(entry, name=layer_name(node)))  # a tied table comes before its head
    report.layers += named.values()
    for origin in {id(x.origin): x.origin for x in cached.values()}.values():
        notes = {"choices": origin.choices, "learned": origin.learned, "skipped": origin.skipped}
        tokens = {"calibration_tokens": origin.calibration_tokens, "made_up_tokens": origin.made_up_tokens}
        report.add(Report(origin.output_error, **tokens, **notes))  # type: ignore[arg-type]
    install(program, {node: x.layer for node, x in cached.items() if x.layer})
    canonicalize(program)  # so that a scale joins the norm before it
    reorder_channels(program, Recipe(self_contained=True))
