"""A program: an FX graph of ATen and `qcompile::` ops, with typed nodes and constants that are computed on demand.

What a node carries in `meta`, which `type_of`, `shape_of` and `constant_of` read:

| key | on | value |
| --- | --- | --- |
| `type` | every tensor | a `TensorType` |
| `constant`, `name` | `get_attr` | the `Constant`, and what the source checkpoint calls it |
| `size` | arithmetic on sizes, until it is saved | its sympy expression |
| `origin` | captured ops, until they are saved | the module and source line that it came from |
| `condition`, `is_assumed` | an assertion, until it is saved | its expression, and whether canonicalize drops it |
| `is_scaling`, `rotation` | a run-time scaling, or a Hadamard | that a pass inserted it, and as which rotation |
| `feeds_router` | the input of a one-layer program | whether the model's own code chooses experts by its result |
| `table_lengths` | an input of the last part of a model | the row counts of the embedding tables in the other parts |
"""

import copy
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeGuard

import torch
from torch import Tensor, fx
from torch.fx import Node

from qcompile.ir.basis import Basis
from qcompile.ir.encodings import Encoding, PackedWeight
from qcompile.ir.patches import as_matrix
from qcompile.ir.signature import Signature
from qcompile.report import Report
from qcompile.system.torch_private import OpOverload, QuickGraph

SCALING = "scaling"  # the key of channel scaling in `Program.basis_changes`

Size = Any  # an int, or a sympy expression of the inputs' dynamic sizes, or after loading a `NamedSize`


@dataclass(frozen=True)
class TensorType:
    shape: tuple[Size, ...]
    dtype: torch.dtype

    def with_width(self, width: int) -> Self:
        """Return this type with another size for its last axis."""
        return replace(self, shape=(*self.shape[:-1], width))

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True, eq=False)
class Constant:
    """A weight whose value is computed on demand.

    A pass derives new constants and never writes to one. So the caller's model is untouched, a copy of a program costs
    no memory, and only the weight in use is held in float32. Nodes that hold the same object are tied weights.
    """

    type: TensorType  # what the graph sees; a derived value stays in float32 until it is stored
    load: Callable[[], Any]  # a Tensor, or a PackedWeight where there is a `format`
    format: Encoding | None = None
    basis: Basis | None = None  # how a matrix follows from the checkpoint's, if that is known

    @classmethod
    def of(cls, value: Tensor | PackedWeight, dtype: torch.dtype | None = None) -> Self:
        """Wrap a value that is in memory. `dtype` is the graph's float type, which a packed weight does not know."""
        if isinstance(value, Tensor):
            return cls(TensorType(tuple(value.shape), dtype or value.dtype), lambda: value)
        shape = (value.encoding.rows, value.encoding.columns)
        return cls(TensorType(shape, dtype or torch.float32), lambda: value, value.encoding)

    def float(self) -> Tensor:
        """The value in float32. It may be the source's own memory, so do not write to it."""
        return self.load().dequantize() if self.format else self.load().float()

    def stored(self) -> Any:
        """The value to store: rounded to its dtype, and copied so that it shares no memory with the source model."""
        if self.format:
            return self.load()
        return self.load().to(self.type.dtype, copy=True, memory_format=torch.contiguous_format)

    def map(self, function: Callable[[Tensor], Tensor], basis: Basis | None = None) -> "Constant":
        """A float constant of the same shape, derived from this one. It takes adapters only if given its `basis`."""
        return Constant(self.type, lambda: function(self.float()), basis=basis)

    @cached_property
    def transposed(self) -> "Constant":
        """This constant with its last two axes swapped. Twice gives this object, so `x @ table.T` stays tied."""
        *stack, rows, columns = self.type.shape
        swapped, basis = replace(self.type, shape=(*stack, columns, rows)), self.basis and self.basis.transposed()
        result = Constant(swapped, lambda: self.load().mT, basis=basis)
        result.__dict__["transposed"] = self
        return result

    @cached_property
    def as_matrix(self) -> "Constant":
        """This convolution's weight as the matrix that multiplies its patches."""
        shape = self.type.shape[0], math.prod(self.type.shape[1:])
        return Constant(replace(self.type, shape=shape), lambda: as_matrix(self.load()))

    @property
    def numel(self) -> int:
        return math.prod(self.type.shape)

    @property
    def nbytes(self) -> int:
        return self.format.nbytes if self.format else self.numel * self.type.dtype.itemsize


@dataclass(eq=False)
class Program:
    graph: fx.Graph
    signature: Signature
    dtype: torch.dtype  # the model's float type
    report: Report = field(default_factory=Report)  # an output: nothing reads it to decide anything
    basis_changes: Counter[str] = field(default_factory=Counter)  # how many of each rotation, and of "scaling"

    def copy(self) -> Self:
        """Return a copy that passes can change without changing this program. Constants are shared."""
        graph, report = copy_graph(self.graph), copy.deepcopy(self.report)
        return replace(self, graph=graph, report=report, basis_changes=self.basis_changes.copy())

    def record(self, change: str) -> None:
        """Count one rotation or scaling, since the graph does not show one that is folded into the weights."""
        self.basis_changes[change] += 1
        if change == SCALING:
            self.report.scaled_spaces += 1
        else:
            self.report.rotations[change] += 1

    def find(self, *targets: object) -> list[fx.Node]:
        """The calls of any of `targets`, in order."""
        return [node for node in self.graph.nodes if node.target in targets]

    def constants(self) -> dict[Constant, str]:
        """Map each distinct constant to the name of its first use."""
        found: dict[Constant, str] = {}
        for node in self.graph.find_nodes(op="get_attr"):
            found.setdefault(node.meta["constant"], node.meta["name"])
        return found

    def replace_constants(self, new: Mapping[Constant, Constant]) -> None:
        """Replace every use of each key of `new` by its value, which has the same type."""
        for node in self.graph.find_nodes(op="get_attr"):
            node.meta["constant"] = new.get(node.meta["constant"], node.meta["constant"])

    @property
    def inputs(self) -> list[fx.Node]:
        return list(self.graph.find_nodes(op="placeholder"))

    @property
    def outputs(self) -> list[fx.Node]:
        return list(self.graph.output_node().args[0])  # type: ignore[arg-type]

    def __str__(self) -> str:
        return "\n".join(map(_line, self.graph.nodes)) + "\n"


def is_tensor(value: object) -> TypeGuard[Node]:
    return isinstance(value, Node) and "type" in value.meta


def is_constant(value: object) -> TypeGuard[Node]:
    return isinstance(value, Node) and value.op == "get_attr"


def type_of(node: Node) -> TensorType:
    return node.meta["type"]


def shape_of(node: Node) -> tuple[Size, ...]:
    return node.meta["type"].shape


def constant_of(node: Node) -> Constant:
    return node.meta["constant"]


def copy_graph(graph: fx.Graph) -> fx.Graph:
    result = QuickGraph()
    result.output(result.graph_copy(graph, {}))
    return result


def _line(node: fx.Node) -> str:
    if node.op == "output":
        return f"return {node.args[0]}"
    head = f"{node.name}: {node.meta['type']}" if "type" in node.meta else node.name
    if node.op == "placeholder":
        return f"{head} = input"
    if node.op == "get_attr":
        return f"{head} = constant {node.meta['name']!r} {node.meta['constant'].format or ''}".rstrip()
    arguments = [*map(str, node.args), *(f"{key}={value}" for key, value in node.kwargs.items())]
    target = node.target if isinstance(node.target, OpOverload) else getattr(node.target, "__name__", "")
    return f"{head} = {target}({', '.join(arguments)})"
