"""A transformers model without its weights: the names and the graph that a checkpoint's tensors belong to."""

import copy
import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.fx import Node

from qcompile.errors import QCompileError
from qcompile.formats.external.checkpoint import Checkpoint, Site
from qcompile.formats.external.settings import UnsupportedError
from qcompile.formats.pretrained.carried import unread
from qcompile.frontend.capture import CaptureError, capture_empty_language_model
from qcompile.frontend.proof.language import prove_language_model
from qcompile.ir.layers import QuantizedLayer, install
from qcompile.ir.nodes import (
    EMBEDDINGS,
    args_of,
    constant_of,
    is_constant,
    is_layer,
    layer_name,
    layers_of,
    shape_of,
    tensor_inputs,
    type_of,
    weight_of,
)
from qcompile.ir.ops import aten, qc
from qcompile.ir.program import Constant, Program
from qcompile.passes.canonicalize import canonicalize
from qcompile.passes.layer_grids import tables_and_heads
from qcompile.system.transformers_private import renamings_of


class Skeleton:
    def __init__(self, config: Any, dtype: torch.dtype) -> None:
        import transformers

        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            cause = f"transformers has no causal language model of type {config.model_type!r:.60}"
            raise UnsupportedError(_only_text(config, cause))
        self.dtype, config = dtype, copy.deepcopy(config)
        vars(config).pop("quantization_config", None)
        try:
            with torch.device("meta"):
                self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
        except (ValueError, TypeError, KeyError, RuntimeError, ArithmeticError, AssertionError, ImportError) as error:
            raise QCompileError(f"its config describes no model that can be built ({error!s:.200})") from error
        if config.sub_configs and self.model.config.model_type != config.model_type:
            raise UnsupportedError(_only_text(config, f"{type(self.model).__name__} has only the text part"))
        self._hollow_out()
        self.state: dict[str, Tensor] = self.model.state_dict(keep_vars=True)
        aliases: dict[int, list[str]] = defaultdict(list)
        for name, tensor in self.state.items():
            aliases[id(tensor)].append(name)
        self.aliases = {name: names for names in aliases.values() for name in names}  # tied names, itself included

    def _hollow_out(self) -> None:
        """Compute the buffers, as `from_pretrained` does, and leave each parameter one element of memory."""
        for module in self.model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        with torch.random.fork_rng([]):
            self.model.initialize_weights()
        hollow = {
            x: nn.Parameter(torch.zeros((), dtype=x.dtype).expand(x.shape), False) for x in self.model.parameters()
        }
        for module in self.model.modules():
            for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                setattr(module, name, hollow[parameter])

    @functools.cached_property
    def _renamings(self) -> list[Any]:
        return renamings_of(self.model)

    def own_name(self, key: str) -> str:
        """What the class calls a checkpoint's tensor. A checkpoint of the bare body lacks the class's prefix."""
        for renaming in self._renamings:
            key = renaming.rename_source_key(key)[0]
        top = key.partition(".")[0]
        is_bare = not hasattr(self.model, top) and isinstance(getattr(self.model.base_model, top, None), nn.Module)
        return f"{self.model.base_model_prefix}.{key}" if is_bare else key

    def stored_name(self, name: str) -> str:
        """What checkpoints call a tensor of the class."""
        for renaming in reversed(self._renamings):
            name = renaming.reverse_transform().rename_source_key(name)[0]
        return name

    def names_of(self, layer: str) -> list[str]:
        """A config may speak of a layer as the class does, or as checkpoints do."""
        return list(dict.fromkeys([layer, self.stored_name(f"{layer}.weight").removesuffix(".weight")]))

    def float_linears(self, checkpoint: Checkpoint) -> list[str]:
        """The modules that a reader would take for quantized unless it is told otherwise."""
        linears = [name for name, module in self.model.named_modules() if isinstance(module, nn.Linear)]
        own = [known for name in linears if name not in checkpoint.layers for known in self.names_of(name)]
        return own + checkpoint.carried_linears()

    def copies(self, checkpoint: Checkpoint) -> set[str]:
        """The parameters that need not be stored, since the config's ties all still hold."""
        values = {
            name: checkpoint.floats.get(name) or checkpoint.layers[name.removesuffix(".weight")].weight
            for name in self.state
        }
        later = {name for name, names in self.aliases.items() if name != names[0]}
        return later if all(values[name] is values[self.aliases[name][0]] for name in later) else set()

    @functools.cached_property
    def _captured(self) -> Program:
        return capture_empty_language_model(self.model)

    def unused(self) -> list[str]:
        """The parameters that the graph does not read."""
        return list(unread(self.model, self._captured))

    def prove(self) -> None:
        """Find how the model is called, for a program that will be run."""
        try:
            gaps = prove_language_model(self.model, self._captured)
        except CaptureError as error:
            raise UnsupportedError(f"{type(self.model).__name__} is not one graph. {error}") from error
        for gap in gaps:
            self._captured.report.skip(gap, "the graph has no answer for it, and the model's own code is not kept")

    def program(self, values: Mapping[str, Constant]) -> tuple[Program, dict[str, Site]]:
        """The canonical program with these parameters, and its layers. `attach` must supply those that are left out."""
        program, given = self._captured.copy(), dict(values)
        for node in filter(is_constant, program.graph.nodes):
            if (name := node.meta["name"]) in self.state:
                absent = Constant(type_of(node), functools.partial(_not_a_layer, name))
                node.meta["constant"] = given.setdefault(name, absent)
        canonicalize(program)
        tables, sites = tables_and_heads(program), {}
        for node in layers_of(program):
            weight, is_lookup = weight_of(node), node.target in EMBEDDINGS
            parameter = given.get(weight.meta["name"])
            if parameter and weight.meta["name"].endswith(".weight"):
                if constant_of(weight) not in (parameter, parameter.transposed):
                    continue  # a function of the parameter, which codes cannot stand for
                x, (rows, columns) = args_of(node)[is_lookup], shape_of(weight)
                is_transposed, has_bias = constant_of(weight) is not parameter, not is_lookup and args_of(node)[2]
                site = Site(rows, columns, x.name, node in tables, is_transposed, _is_inner(x), bool(has_bias))
                sites[layer_name(node)] = site
        return program, sites


def _only_text(config: Any, cause: str) -> str:
    towers = [name for name in config.sub_configs if getattr(config, name, None) is not config.get_text_config()]
    return f"{cause}, so the tower that its {' and '.join(towers)} describes would be lost" if towers else cause


def _not_a_layer(name: str) -> NoReturn:
    raise UnsupportedError(f"{name} is quantized, but the model uses it other than as a linear's or a table's weight.")


def _is_inner(x: Node) -> bool:
    if x.target in (qc.attention.default, qc.activation.default, aten.relu.default):
        return True
    stops = is_layer(x) or x.target in (qc.norm.default, aten.add.Tensor)
    return not stops and any(map(_is_inner, tensor_inputs(x)))


def attach(program: Program, layers: Mapping[str, QuantizedLayer]) -> None:
    """Put a checkpoint's layers, by name, into a canonical program."""
    typed: dict[Constant, Constant] = {}
    found = {}
    for node in layers_of(program):
        if (layer := layers.get(layer_name(node))) is None:
            continue
        if node.target in EMBEDDINGS and (layer.transforms_input or layer.rounding):
            raise UnsupportedError(f"the table {layer_name(node)} has a g_idx, or a transform or rounding of its input")
        weight = typed.setdefault(layer.weight, replace(layer.weight, type=type_of(weight_of(node))))
        found[node] = replace(layer, weight=weight if weight.format else constant_of(weight_of(node)))
    install(program, found)
