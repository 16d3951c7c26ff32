"""Move between a checkpoint of a model that takes pictures or sound, and the `SplitModel` that runs it.

The graph holds only the language model. The model's own code runs the towers, and a prompt with pictures, so it needs
every parameter under its own name. It shares the packed weights with the graph.
"""

import copy
from collections.abc import Callable, Mapping

import torch

from qcompile.formats.external.checkpoint import Checkpoint
from qcompile.formats.external.settings import UnsupportedError
from qcompile.formats.external.skeleton import Skeleton, attach
from qcompile.frontend.calls import limits_of
from qcompile.frontend.own_code.units import weight_unit
from qcompile.frontend.own_code.usage import FirstUse
from qcompile.frontend.state import constants_of
from qcompile.ir.layers import QuantizedLayer
from qcompile.ir.nodes import layer_name, layers_of, weight_of
from qcompile.ir.ops import EMBEDDINGS
from qcompile.ir.patches import as_kernel
from qcompile.ir.program import Constant, Program, TensorType, constant_of
from qcompile.ir.split_model import ATTENTIONS, ROOT, Origin, SplitModel, WeightUse
from qcompile.system.transformers_private import attention_of


def with_own_code(program: Program, checkpoint: Checkpoint, skeleton: Skeleton) -> SplitModel:
    """Put the model's own code beside a graph that has the checkpoint's layers. No permutation may have been folded."""
    refuse_output_transforms(checkpoint.layers)
    checkpoint = checkpoint.unpacked(
        [name for name, x in checkpoint.layers.items() if not x.weight.format], program.dtype
    )
    nodes, uses = {layer_name(node): node for node in layers_of(program)}, list[WeightUse]()
    for name, layer in checkpoint.layers.items():
        site, node = checkpoint.sites[name], nodes.get(name)
        use, is_lookup = FirstUse(torch.empty(0), is_transposed=site.is_transposed), node and node.target in EMBEDDINGS
        product, lookup = (None, use) if is_lookup else (use, None)
        one = weight_unit(
            Constant.of(skeleton.state[site.parameter]), [site.parameter], program.dtype, product, lookup
        ).program
        attach(one, {name: layer})
        if node:  # so that the weight is held and saved once
            one.replace_constants({constant_of(weight_of(one.outputs[0])): constant_of(weight_of(node))})
        names = tuple(x for x in skeleton.aliases[site.parameter] if x not in checkpoint.floats)
        names = tuple(x for x in names if checkpoint.layers[x.removesuffix(".weight")].weight is layer.weight)
        uses.append(WeightUse(names, one, site.is_transposed, is_fallback=bool(node)))
    model = skeleton.model
    buffers = {name: x for name, x in constants_of(model).items() if name not in skeleton.state}
    origin = Origin(type(model).__name__, attention if (attention := attention_of(model)) in ATTENTIONS else "eager")
    floats, report = {**buffers, **checkpoint.floats}, copy.deepcopy(program.report)
    return SplitModel(origin, {ROOT: program}, uses, floats, program.dtype, limits_of(model), report)


def refuse_output_transforms(layers: Mapping[str, QuantizedLayer]) -> None:
    """The own code's program for a weight must end with its product."""
    for name in (name for name, layer in layers.items() if layer.after):
        raise UnsupportedError(f"it transforms the output of {name}, and takes pictures or sound")


def tower_weights(model: SplitModel, skeleton: Skeleton) -> Mapping[str, Constant]:
    """The parameters that the graph does not read. A linear's stays packed, unless its input is transformed."""
    found = dict(model.floats)
    for use in model.weight_uses:
        layer, like = QuantizedLayer.of(use.program.outputs[0]), skeleton.state.get(use.names[0])
        if like is not None:
            is_plain = like.ndim == 2 and not (use.is_transposed or layer.transforms_input or layer.rounding)
            dense = Constant(TensorType(tuple(like.shape), like.dtype), _dense(use, layer, like.shape))
            found |= dict.fromkeys(use.names, layer.weight if is_plain else dense)
    return {name: found[name] for name in skeleton.unused() if name in found}


def _dense(use: WeightUse, layer: QuantizedLayer, shape: torch.Size) -> Callable[[], torch.Tensor]:
    def load() -> torch.Tensor:
        if use.kernel:
            return as_kernel(layer.folded(), use.kernel)
        matrices = layer.folded().view(*shape[:-2], -1, layer.weight.type.shape[-1])
        return matrices.mT if use.is_transposed else matrices

    return load
