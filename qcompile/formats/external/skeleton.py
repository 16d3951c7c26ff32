"""Build a transformers model without its weights, for the names and the graph that a checkpoint's tensors go into."""

import copy
import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from qcompile.errors import QCompileError
from qcompile.formats.external.checkpoint import Checkpoint
from qcompile.formats.external.settings import UnsupportedError
from qcompile.formats.external.sites import Site, sites_of
from qcompile.formats.pretrained.carried import unread
from qcompile.frontend.capture import CaptureError, capture_empty_language_model
from qcompile.frontend.proof.language import prove_language_model
from qcompile.frontend.state import set_tensor
from qcompile.ir.basis import Basis
from qcompile.ir.layers import QuantizedLayer, install
from qcompile.ir.nodes import layer_name, layers_of, weight_of
from qcompile.ir.ops import EMBEDDINGS
from qcompile.ir.program import Constant, Program, constant_of, is_constant, type_of
from qcompile.passes.canonicalize import canonicalize
from qcompile.system.transformers_private import renamings_of


class Skeleton:
    """A causal language model built from its config, with parameters that take no memory."""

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
        self._leave_meta_device()
        self.state: dict[str, Tensor] = self.model.state_dict(keep_vars=True)
        aliases: dict[int, list[str]] = defaultdict(list)
        for name, tensor in self.state.items():
            aliases[id(tensor)].append(name)
        self.aliases = {name: names for names in aliases.values() for name in names}  # tied names, itself included

    def _leave_meta_device(self) -> None:
        """Compute the buffers, as `from_pretrained` does, and make each parameter a view of a single zero."""
        for name, buffer in list(self.model.named_buffers(remove_duplicate=False)):
            set_tensor(self.model, name, torch.zeros_like(buffer, device="cpu"))
        with torch.random.fork_rng([]):
            self.model.initialize_weights()
        zeros = {x: torch.zeros((), dtype=x.dtype).expand(x.shape) for x in self.model.parameters()}
        empty = {x: nn.Parameter(zero, False) for x, zero in zeros.items()}  # one each, so that ties are kept
        for name, parameter in list(self.model.named_parameters(remove_duplicate=False)):
            set_tensor(self.model, name, empty[parameter])

    @functools.cached_property
    def _renamings(self) -> list[Any]:
        return renamings_of(self.model)

    def own_name(self, key: str) -> str:
        """Map a checkpoint's key to the model's name for it. A base model's checkpoint also needs the prefix."""
        for renaming in self._renamings:
            key = renaming.rename_source_key(key)[0]
        top = key.partition(".")[0]
        is_bare = not hasattr(self.model, top) and isinstance(getattr(self.model.base_model, top, None), nn.Module)
        return f"{self.model.base_model_prefix}.{key}" if is_bare else key

    def stored_name(self, name: str) -> str:
        """Map the model's name for a tensor to its key in a checkpoint."""
        for renaming in reversed(self._renamings):
            name = renaming.reverse_transform().rename_source_key(name)[0]
        return name

    def names_of(self, layer: str) -> list[str]:
        """The names that a config may use for a layer: the model's own, and the checkpoint's."""
        return list(dict.fromkeys([layer, self.stored_name(f"{layer}.weight").removesuffix(".weight")]))

    def parameter_of(self, layer: str) -> str:
        """The name of a layer's weight. A stack of experts is usually a parameter of the layer's own name."""
        return layer if layer in self.state else f"{layer}.weight"

    def is_interleaved(self, stack: str) -> bool:
        """Whether an expert's gate and up alternate in the rows of its matrix. Otherwise gate is the first half."""
        return not getattr(self.model.get_submodule(stack.rpartition(".")[0]), "is_concatenated", True)

    def float_linears(self, checkpoint: Checkpoint) -> list[str]:
        """The linears that stay in float. A reader assumes that they are quantized unless the config lists them."""
        linears = [name for name, module in self.model.named_modules() if isinstance(module, nn.Linear)]
        own = [known for name in linears if name not in checkpoint.layers for known in self.names_of(name)]
        return own + checkpoint.carried_linears()

    def copies(self, checkpoint: Checkpoint) -> set[str]:
        """The tied parameters that need not be stored. There are none if any tie of the config no longer holds."""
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
        """Check the graph against the model, and note the calls that it does not serve. Do so before running it."""
        try:
            gaps = prove_language_model(self.model, self._captured)
        except CaptureError as error:
            raise UnsupportedError(f"{type(self.model).__name__} is not one graph. {error}") from error
        for gap in gaps:
            self._captured.report.skip(gap, "the graph has no answer for it, and the model's own code is not kept")

    def program(self, values: Mapping[str, Constant]) -> tuple[Program, dict[str, Site]]:
        """Return the canonical program with these parameters, and its layers. `attach` must supply the others."""
        program, given = self._captured.copy(), dict(values)
        for node in filter(is_constant, program.graph.nodes):
            if (name := node.meta["name"]) in self.state:
                absent = Constant(type_of(node), functools.partial(_not_a_layer, name), basis=Basis())
                node.meta["constant"] = given.setdefault(name, absent)
        canonicalize(program)
        return program, sites_of(program, given)


def _only_text(config: Any, cause: str) -> str:
    towers = [name for name in config.sub_configs if getattr(config, name, None) is not config.get_text_config()]
    return f"{cause}, so the tower that its {' and '.join(towers)} describes would be lost" if towers else cause


def _not_a_layer(name: str) -> NoReturn:
    raise UnsupportedError(f"{name} is quantized, but the model uses it other than as a linear's or a table's weight.")


def attach(program: Program, layers: Mapping[str, QuantizedLayer]) -> None:
    """Put a checkpoint's layers, by name, into a canonical program."""
    typed: dict[object, Constant] = {}
    found = {}
    for node in layers_of(program):
        if (layer := layers.get(layer_name(node))) is None:
            continue
        if node.target in EMBEDDINGS and (layer.transforms_input or layer.rounding):
            raise UnsupportedError(f"the table {layer_name(node)} has a g_idx, or a transform or rounding of its input")
        source, is_moved = constant_of(weight_of(node)), layer.order or layer.before or layer.after
        basis = layer.basis_after(source.basis) if source.basis and is_moved else source.basis
        if layer.weight.format:
            matrix = replace(layer.weight.type, dtype=source.type.dtype)
            weight = typed.setdefault(
                layer if is_moved else layer.weight, replace(layer.weight, type=matrix, basis=basis)
            )
        else:
            weight = typed.setdefault(layer, replace(source, basis=basis)) if is_moved else source
        found[node] = replace(layer, weight=weight)
    install(program, found)
