"""Build a transformers model without its weights, for the names and the graph that a checkpoint's tensors go into."""

import copy
import functools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import nn

from qcompile.errors import QCompileError
from qcompile.formats.external.checkpoint import Checkpoint
from qcompile.formats.external.names import Names
from qcompile.formats.external.settings import UnsupportedError
from qcompile.formats.external.sites import Site, sites_of
from qcompile.formats.pretrained.carried import unread
from qcompile.frontend.blocks import repeated_blocks, skipping
from qcompile.frontend.capture import CaptureError, capture_empty_language_model
from qcompile.frontend.media import takes_media
from qcompile.frontend.proof.language import prove_language_model
from qcompile.frontend.state import set_tensor
from qcompile.ir.basis import Basis
from qcompile.ir.layers import QuantizedLayer, install
from qcompile.ir.nodes import layer_name, layers_of, weight_of
from qcompile.ir.ops import EMBEDDINGS
from qcompile.ir.program import Constant, Program, constant_of, is_constant, type_of
from qcompile.passes.canonicalize import canonicalize
from qcompile.system.transformers_private import classes_opened_by

_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForMultimodalLM")


class Skeleton(Names):
    """A causal language model, with any towers, built from its config. Its parameters take no memory.

    Args:
        traits: makes it short: its graph and `state` then lack the blocks that `repeated_blocks` finds with these.
        captured: its graph, if the caller has captured an instance of the same class.
    """

    def __init__(
        self,
        config: Any,
        dtype: torch.dtype,
        traits: Mapping[str, Hashable] | None = None,
        captured: Program | None = None,
    ) -> None:
        self.dtype, self._graph, config = dtype, captured, copy.deepcopy(config)
        vars(config).pop("quantization_config", None)
        auto_class = _auto_class(config)
        try:
            with torch.device("meta"):
                self.model = auto_class.from_config(config, dtype=dtype, trust_remote_code=False)
        except (ValueError, TypeError, KeyError, RuntimeError, ArithmeticError, AssertionError, ImportError) as error:
            raise QCompileError(f"its config describes no model that can be built ({error!s:.200})") from error
        self._leave_meta_device()
        self.skipped = {} if traits is None else repeated_blocks(self.model, traits)
        self._prefixes = tuple(f"{block}." for block in self.skipped)
        state = {name: x for name, x in self.model.state_dict(keep_vars=True).items() if not self.skips(name)}
        super().__init__(self.model, state)
        aliases: dict[int, list[str]] = defaultdict(list)
        for name, tensor in self.state.items():
            aliases[id(tensor)].append(name)
        self.aliases = {name: names for names in aliases.values() for name in names}  # tied names, itself included

    def skips(self, name: str) -> bool:
        """Whether a layer or a tensor is in a block that a short skeleton lacks."""
        return name.startswith(self._prefixes)

    def with_repeats(self, name: str) -> list[str]:
        """A layer's name, and those of the layers in skipped blocks that it stands for."""
        repeats = (block + name[len(first) :] for block, first in self.skipped.items() if name.startswith(f"{first}."))
        return [name, *repeats]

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

    def float_linears(self, checkpoint: Checkpoint) -> list[str]:
        """The linears that stay in float. A reader assumes that they are quantized unless the config lists them.

        To vLLM, routers and the matrices of experts are linears too.
        """
        linears = [name for name, module in self.model.named_modules() if isinstance(module, nn.Linear)]
        for name, site in checkpoint.sites.items():
            if site.experts:
                linears += [name.rpartition(".")[0], *(piece.name for piece in self.cuts(name)[0])]
            elif not site.is_table:
                linears.append(name)
        holders = {site.stack.rpartition(".")[0] for site in checkpoint.sites.values() if site.stack}
        floats = (name for name in linears if name not in checkpoint.layers and name not in holders)
        return [
            *dict.fromkeys(known for name in floats for known in self.names_of(name)),
            *checkpoint.carried_linears(),
        ]

    def float_towers(self, checkpoint: Checkpoint) -> list[str]:
        """A regular expression for each tower that is all in float. It holds under any prefix and any names within."""
        kept = [f"{name}." for name, site in checkpoint.sites.items() if name in checkpoint.layers or not site.is_tower]
        inner = {name[: end + 1] for name in kept for end, letter in enumerate(name) if letter == "."}
        towers = (name.split(".") for name, site in checkpoint.sites.items() if site.is_tower)
        roots = (next((x[i] for i in range(len(x)) if ".".join(x[: i + 1]) + "." not in inner), "") for x in towers)
        parts = {part for name in kept for part in name.split(".")}
        return [rf"(.*\.)?{re.escape(root)}(\..*)?$" for root in dict.fromkeys(roots) if root not in parts]

    def is_linear(self, layer: str) -> bool:
        """Whether a layer is a module that other tools can replace by a quantized one."""
        from transformers.pytorch_utils import Conv1D

        return f"{layer}.weight" in self.state and issubclass(self.class_of(layer), nn.Linear | Conv1D)

    def loads_packed(self, layers: Iterable[str]) -> bool:
        """Whether `from_pretrained` can do without these layers' float weights, which some classes initialize."""
        with torch.device("meta"):
            model = _auto_class(self.model.config).from_config(copy.deepcopy(self.model.config))
        for layer in filter(self.is_linear, layers):
            del model.get_submodule(layer).weight
        try:
            model.initialize_weights()
        except AttributeError:
            return False
        return True

    def copies(self, checkpoint: Checkpoint) -> set[str]:
        """The tied parameters that need not be stored. There are none if any tie of the config no longer holds."""
        values = {
            name: checkpoint.floats.get(name) or checkpoint.layers[name.removesuffix(".weight")].weight
            for name in self.state
        }
        later = {name for name, names in self.aliases.items() if name != names[0]}
        return later if all(values[name] is values[self.aliases[name][0]] for name in later) else set()

    @property
    def _captured(self) -> Program:
        if self._graph is None:
            with skipping(self.model, self.skipped):
                self._graph = capture_empty_language_model(self.model)
        return self._graph

    def unused(self) -> list[str]:
        """The parameters that the graph does not read."""
        return list(self._unused)

    @functools.cached_property
    def _unused(self) -> list[str]:
        return [name for name in unread(self.model, self._captured) if not self.skips(name)]

    @property
    def has_towers(self) -> bool:
        """Whether it takes pictures or sound, for which its own code must be kept beside the graph."""
        return takes_media(self.model)

    def prove(self) -> None:
        """Check the graph against the model, and note the calls that it does not serve. Do so before running it."""
        try:
            gaps = prove_language_model(self.model, self._captured)
        except CaptureError as error:
            raise UnsupportedError(f"{type(self.model).__name__} is not one graph. {error}") from error
        for gap in gaps:
            if self.has_towers:
                self._captured.report.skip(f"the graph, for {gap}", "the model's own code serves that")
            else:
                self._captured.report.skip(gap, "the graph has no answer for it, and the model's own code is not kept")

    def program(self, values: Mapping[str, Constant]) -> tuple[Program, dict[str, Site]]:
        """Return the canonical program with these parameters, and its layers. `attach` must supply the others."""
        program, given = self._captured.copy(), dict(values)
        for node in filter(is_constant, program.graph.nodes):
            if (name := node.meta["name"]) in self.state:
                absent = Constant(type_of(node), functools.partial(_not_a_layer, name), basis=Basis())
                node.meta["constant"] = given.setdefault(name, absent)
        canonicalize(program)
        return program, sites_of(program, given) | self._tower_sites()

    def _tower_sites(self) -> dict[str, Site]:
        sites = {}
        for name in self.unused() if self.has_towers else ():
            if self.is_linear(layer := name.removesuffix(".weight")) and issubclass(self.class_of(layer), nn.Linear):
                rows, columns = self.state[name].shape
                sites[layer] = Site(name, rows, columns, layer, has_bias=f"{layer}.bias" in self.state, is_tower=True)
        return sites


def _auto_class(config: Any) -> Any:
    """The auto class that builds all of a model. For some types, the causal one builds only the text part."""
    import transformers

    for name in _AUTO_CLASSES:
        for cls in classes_opened_by(auto_class := getattr(transformers, name), config):
            is_whole = getattr(cls, "config_class", cls) is not config.sub_configs.get("text_config")
            if is_whole and (name == _AUTO_CLASSES[0] or not config.is_encoder_decoder):
                return auto_class
    raise UnsupportedError(f"transformers has no causal language model of type {config.model_type!r:.60}")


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
