"""`SplitModel`: the quantized form of a model that keeps its own code, as programs for its submodules and weights.

Each quantized layer rotates, scales and permutes its own input, so it is right wherever that code calls it.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Self

import torch

from qcompile.errors import QCompileError, warn
from qcompile.ir.language import LanguageModel
from qcompile.ir.program import Constant, Program, constant_of, is_constant
from qcompile.report import Report, some

ROOT = ""  # the name of the part that is the whole model
ATTENTIONS = ("eager", "sdpa")  # any other name may stand for code on a hub


@dataclass(frozen=True, eq=False)
class WeightUse:
    """A program for one way in which the own code uses a quantized parameter: as a linear, as experts or as a table."""

    names: tuple[str, ...]  # the parameter's
    program: Program
    is_transposed: bool = False  # its matrices are `[inputs, outputs]`
    is_fallback: bool = False  # it is inside a part, so it is needed only for a call that the part's graph refuses
    kernel: tuple[int, ...] = ()  # of a convolution's weight, whose linear takes patches


@dataclass(frozen=True)
class Origin:
    """The original model's class. Only one of transformers or diffusers can be built again, from its config."""

    name: str
    attention: str | None = None  # "eager" or "sdpa" if it can be built again, and otherwise `None`


@dataclass(frozen=True, eq=False)
class SplitModel:
    """All that replaces the original's weights. A *part* is a submodule that was captured as a graph."""

    origin: Origin
    parts: Mapping[str, Program]  # by module. With `ROOT` among them, the whole forward pass is one graph
    weight_uses: Sequence[WeightUse]
    floats: Mapping[str, Constant]  # every other parameter and buffer
    dtype: torch.dtype
    language_model: LanguageModel | None = None
    report: Report = field(default_factory=Report)
    settings: Mapping[str, str] = field(default_factory=dict)  # by part, a hash of its module's settings at capture

    @property
    def programs(self) -> list[Program]:
        return [*self.parts.values(), *(use.program for use in self.weight_uses)]

    def constants(self) -> dict[Constant, str]:
        """Each constant once, with the name of its first use."""
        found: dict[Constant, str] = {}
        for named in (*(x.constants() for x in self.programs), {x: name for name, x in self.floats.items()}):
            for constant, name in named.items():
                found.setdefault(constant, name)
        return found

    def matrices_outside_graph(self) -> list[str]:
        """Name the matrices that the whole graph does not read, such as a vision tower's. Tied ones are named once."""
        floats = {name: x for name, x in self.floats.items() if len(x.type.shape) > 1 and name.endswith("weight")}
        matrices = [*names_of(floats).values(), *(use.names for use in self.weight_uses)]
        read = {node.meta["name"] for node in self.parts[ROOT].graph.nodes if is_constant(node)}
        return sorted({names[0] for names in matrices if read.isdisjoint(names)})

    def with_constants(self, new: Callable[[Constant], Constant]) -> Self:
        return replace(
            self,
            parts={name: with_constants(program, new) for name, program in self.parts.items()},
            weight_uses=[replace(use, program=with_constants(use.program, new)) for use in self.weight_uses],
            floats={name: new(constant) for name, constant in self.floats.items()},
        )


def names_of(constants: Mapping[str, Constant]) -> dict[Constant, tuple[str, ...]]:
    """Each constant's names. Tied parameters have several."""
    found: dict[Constant, tuple[str, ...]] = {}
    for name, constant in constants.items():
        found[constant] = (*found.get(constant, ()), name)
    return found


def with_constants(program: Program, new: Callable[[Constant], Constant]) -> Program:
    result = program.copy()
    for node in filter(is_constant, result.graph.nodes):
        node.meta["constant"] = new(constant_of(node))
    return result


def programs_of(model: Program | SplitModel) -> list[Program]:
    return model.programs if isinstance(model, SplitModel) else [model]


def language_model_of(model: Program | SplitModel) -> LanguageModel | None:
    return model.language_model if isinstance(model, SplitModel) else model.signature.language_model


def graph_of(stored: Program | SplitModel, format: str) -> Program:
    """The graph of the whole model, with the whole model's report. `format` is the one that needs it."""
    if isinstance(stored, Program):
        return stored
    if ROOT not in stored.parts:
        raise QCompileError(f"The format {format!r} needs one graph, and this model runs its own code. Use save.")
    return replace(stored.parts[ROOT], report=copy.deepcopy(stored.report))


@contextmanager
def one_graph(stored: Program | SplitModel, format: str) -> Iterator[Program]:
    """Give the program to export. Its report, and a warning after the block, name the weights that it lacks."""
    program, why = graph_of(stored, format), "only the model's own code runs them, and an export holds its graph"
    if lost := [] if isinstance(stored, Program) else stored.matrices_outside_graph():
        program.report.skip(some("tensor", lost), f"left out: {why}")
    yield program
    if lost:
        warn(f"An export to {format!r} leaves out {some('tensor', lost)}: {why}.")
