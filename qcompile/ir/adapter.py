"""Adapters as data: what each one does to a model's linears, apart from any file or graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.report import some


@dataclass(frozen=True, eq=False)
class LowRank:
    """Adds `up (down x + offset)` to a linear's result. For a LoRA, `down` is `A` and `up` is `B` times its scaling."""

    down: Tensor  # float32 [rank, inputs]
    up: Tensor  # [outputs, rank]
    offset: Tensor  # [rank]

    @classmethod
    def of(cls, down: Tensor, up: Tensor, bias: Tensor | None = None) -> Self:
        """`up down x + bias`. A bias takes one more rank."""
        if bias is None or not bias.any():
            return cls(down, up, torch.zeros(len(down)))
        offset = F.pad(torch.ones(1), (len(down), 0))
        return cls(F.pad(down, (0, 0, 0, 1)), torch.cat([up, bias[:, None]], 1), offset)

    @classmethod
    def of_matrix(cls, weight: Tensor, bias: Tensor | None) -> Self:
        """`weight x + bias`, with the identity as the smaller factor."""
        rows, columns = weight.shape
        return cls.of(weight, torch.eye(rows), bias) if rows <= columns else cls.of(torch.eye(columns), weight, bias)

    @classmethod
    def sum(cls, parts: Sequence["LowRank"]) -> Self:
        downs, ups, offsets = zip(*((x.down, x.up, x.offset) for x in parts), strict=True)
        return cls(torch.cat(downs), torch.cat(ups, 1), torch.cat(offsets))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.up), self.down.shape[1]


@dataclass(frozen=True, eq=False)
class Replacement:
    """A linear's whole new weight and bias, as PEFT's `modules_to_save` holds a classifier's."""

    weight: Tensor  # float32, either way round, as the source's checkpoint has it
    bias: Tensor | None = None


Update = LowRank | Replacement
Updates = Mapping[str, Sequence[Update]]  # of several adapters


@dataclass(frozen=True, eq=False)
class Adapter:
    updates: Mapping[str, Update]  # by the linear's name in the source, and in the source's basis


@dataclass(frozen=True, eq=False)
class Adapters:
    """The adapters that a model has loaded, and which of them run."""

    loaded: Mapping[str, Adapter] = field(default_factory=dict)
    active: tuple[str, ...] = ()
    is_enabled: bool = True

    @property
    def running(self) -> tuple[Adapter, ...]:
        return tuple(self.loaded[name] for name in self.active) if self.is_enabled else ()

    def updates(self) -> Updates:
        """What the running adapters do, by linear."""
        found: dict[str, list[Update]] = {}
        for adapter in self.running:
            for layer, update in adapter.updates.items():
                found.setdefault(layer, []).append(update)
        return found

    def refuse_export(self, format: str) -> None:
        if self.loaded:
            raise QCompileError(
                f"The format {format!r} cannot hold {some('adapter', list(self.loaded))}. To export the base alone, "
                "call delete_adapter first. To export it merged, compile the adapter's folder. save keeps both."
            )

    def without(self, names: Sequence[str]) -> Self:
        """Drop some adapters. If no active one is left, the first that is loaded becomes active, as in PEFT."""
        if not (loaded := {name: x for name, x in self.loaded.items() if name not in names}):
            return type(self)()
        active = tuple(name for name in self.active if name in loaded)
        return replace(self, loaded=loaded, active=active or (next(iter(loaded)),) * bool(self.active))
