"""`Names`: what a checkpoint calls a model's tensors, and the pieces into which it cuts a stack of experts.

The rules come from transformers' conversion mapping. Where that has none for a stack, the other tools all store each
expert's matrices as linears that are named after the parameter.
"""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from qcompile.system.transformers_private import Conversions

_FUSED = {"gate_up_proj": ("gate_proj", "up_proj")}


@dataclass(frozen=True)
class Piece:
    """One expert's matrix, or the gate or the up of it, which a checkpoint stores as a linear."""

    name: str
    stack: str  # the layer that it is part of
    expert: int
    role: int  # 0 for gate and 1 for up
    roles: int  # the pieces in each expert's matrix
    is_interleaved: bool

    def rows(self, height: int) -> slice:
        """Its rows among those of the stack, in which each expert has `height`."""
        start, count = self.expert * height, height // self.roles
        if self.is_interleaved:
            return slice(start + self.role, start + height, self.roles)
        return slice(start + self.role * count, start + (self.role + 1) * count)


def experts_pattern(module: str) -> str:
    """A regular expression for a module of experts, by its block's number and its last name, which readers keep."""
    *path, last = module.split(".")
    numbers = [part for part in path if part.isdigit()]
    return "".join(rf".*\.{number}" for number in numbers[-1:]) + rf"(\..*)?\.{re.escape(last)}"


class Names:
    """The names of a transformers `model`, whose parameters and stored buffers are `state`."""

    def __init__(self, model: Any, state: Mapping[str, Tensor]) -> None:
        self.model, self.state = model, state
        self.conversions = Conversions(model)

    def own_name(self, key: str) -> str:
        """Map a checkpoint's key to the model's name for it."""
        key = key.replace(".weight.weight_", ".weight_")  # as llm-compressor leaves a stack that transformers has cut
        if (name := self._renamed(key)) in self.state:
            return name
        layer, _, part = key.rpartition(".")  # a rule may name a layer's `weight`, and then holds for its other tensors
        weight = self._renamed(f"{layer}.weight")
        return f"{weight.removesuffix('.weight')}.{part}" if weight in self.state else name

    def _renamed(self, key: str) -> str:
        """Apply transformers' renamings. A base model's checkpoint also needs the prefix."""
        model, top = self.model, (key := self.conversions.renamed(key)).partition(".")[0]
        is_bare = not hasattr(model, top) and isinstance(getattr(model.base_model, top, None), nn.Module)
        return f"{model.base_model_prefix}.{key}" if is_bare else key

    def stored_name(self, name: str) -> str:
        """Map the model's name for a tensor to its key in a checkpoint."""
        return self.conversions.renamed(name, reverse=True)

    def stored_layer(self, layer: str) -> str:
        return self.stored_name(f"{layer}.weight").removesuffix(".weight")

    def names_of(self, layer: str) -> list[str]:
        """The names that a config may use for a layer or a piece: the model's own, and the checkpoint's."""
        own = [layer]
        if piece := self.piece(layer):
            alike = (roles for roles in self._spellings[piece.stack] if len(roles) == piece.roles)
            own += [*(roles[piece.role].format(piece.expert) for roles in alike), piece.stack]
        return list(dict.fromkeys([*own, *map(self.stored_layer, own)]))

    def parameter_of(self, layer: str) -> str:
        """The name of a layer's weight. A stack of experts is usually a parameter of the layer's own name."""
        return layer if layer in self.state else f"{layer}.weight"

    def class_of(self, layer: str) -> type:
        """The class of a layer's module. Other tools make a linear of each piece."""
        return nn.Linear if self.piece(layer) else type(self.model.get_submodule(layer))

    def is_interleaved(self, stack: str) -> bool:
        """Whether an expert's gate and up alternate in the rows of its matrix. Otherwise gate is the first half."""
        return not getattr(self.model.get_submodule(stack.rpartition(".")[0]), "is_concatenated", True)

    def is_mapped(self, stack: str) -> bool:
        """Whether transformers itself joins a stack from its pieces."""
        return bool(self.conversions.pieces_of(stack))

    def cuts(self, stack: str, *, in_halves: bool = False) -> list[list[Piece]]:
        """Each way in which checkpoints cut a stack into pieces, in the order of its experts. Exports use the first.

        `in_halves` is for the tools that call a matrix's first half its gate, even if gate and up alternate.
        """
        cuts = self._cuts.get(stack, [])
        if in_halves and cuts and self.is_interleaved(stack):
            return [[replace(piece, is_interleaved=False) for piece in cut] for cut in cuts]
        return cuts

    def piece(self, name: str) -> Piece | None:
        return self._pieces.get(name)

    @functools.cached_property
    def _spellings(self) -> dict[str, list[tuple[str, ...]]]:
        """For each stack, the names that an expert's pieces may have, with `{}` for its number."""
        found = {}
        for name, x in self.state.items():
            module, _, last = (stack := name.removesuffix(".weight")).rpartition(".")
            if x.ndim == 3 and x.is_floating_point() and min(x.shape[1:]) > 1:
                mapped = tuple(
                    key.replace("*", "{}").removesuffix(".weight") for key in self.conversions.pieces_of(name)
                )
                usual = (tuple(f"{module}.{{}}.{role}" for role in roles) for roles in (_FUSED.get(last, ()), (last,)))
                found[stack] = list(dict.fromkeys(filter(None, (mapped, *usual, (f"{stack}s.{{}}",)))))
        return found

    @functools.cached_property
    def _cuts(self) -> dict[str, list[list[Piece]]]:
        def cut(stack: str, roles: tuple[str, ...]) -> list[Piece]:
            count, is_interleaved = len(self.state[self.parameter_of(stack)]), self.is_interleaved(stack)
            return [
                Piece(name.format(expert), stack, expert, role, len(roles), is_interleaved)
                for expert in range(count)
                for role, name in enumerate(roles)
            ]

        return {stack: [cut(stack, roles) for roles in spellings] for stack, spellings in self._spellings.items()}

    @functools.cached_property
    def _pieces(self) -> dict[str, Piece]:
        return {piece.name: piece for cuts in self._cuts.values() for cut in cuts for piece in cut}
