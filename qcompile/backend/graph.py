"""Capture one of Dynamo's graphs as a program, which takes and returns only tensors."""

import re
from collections import Counter
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim

from qcompile.backend.fused import decompose_fused
from qcompile.backend.watch import values_of
from qcompile.frontend.attributes import Attributes
from qcompile.frontend.capture import Captured, CaptureError, capture_module
from qcompile.frontend.effects import watching
from qcompile.ir.program import copy_graph, is_constant
from qcompile.system.torch_private import exporting, set_grad_enabled


def _symbol(size: object) -> Any:
    is_dynamic = isinstance(size, torch.SymInt) and not size.node.expr.is_number
    return size.node.expr if is_dynamic else None  # type: ignore[attr-defined]


class DynamoGraph:
    """Sorts the graph's arguments into weights, tensors, sizes of those tensors, and other numbers."""

    def __init__(self, module: fx.GraphModule, example: Sequence[object]) -> None:
        inputs = module.graph.find_nodes(op="placeholder")
        fakes = [node.meta.get("example_value") for node in inputs]
        self.original = module
        self.weights = [i for i, x in enumerate(example) if isinstance(x, nn.Parameter) and x.is_floating_point()]
        # A float that Dynamo made dynamic arrives as a tensor that is only ever unwrapped.
        self._floats = [i for i, x in enumerate(inputs) if x.users and all(user.target == "item" for user in x.users)]
        taken = {*self.weights, *self._floats}
        self.tensors = [i for i, fake in enumerate(fakes) if isinstance(fake, Tensor) and i not in taken]
        self._axes = [[axis for axis, size in enumerate(fakes[i].shape) if _symbol(size)] for i in self.tensors]
        owners = {
            _symbol(fakes[i].shape[axis]): (place, axis)
            for place, i in enumerate(self.tensors)
            for axis in self._axes[place]
        }
        self._sizes = {i: owners[_symbol(fake)] for i, fake in enumerate(fakes) if _symbol(fake) in owners}
        numbers = [i for i in range(len(inputs)) if i not in {*taken, *self.tensors, *self._sizes}]
        self._counts = [i for i in numbers if _symbol(fakes[i])]  # such as the length of a cache so far
        returned = (getattr(x, "meta", {}).get("example_value") for x in module.graph.output_node().args[0])  # type: ignore[union-attr]
        self._dtypes = [getattr(fake, "dtype", None) for fake in returned]  # autocast's, if it is on
        self.names = {i: _path(inputs[i]) for i in self.weights}

        graph = copy_graph(module.graph)
        switches = graph.find_nodes(op="call_function", target=set_grad_enabled)
        self.grad_mode = switches[-1].args[0] if switches else None  # what the graph leaves it as
        for node in switches:
            graph.erase_node(node)
        decompose_fused(graph, dict(zip(graph.find_nodes(op="placeholder"), example, strict=True)))
        self._module = fx.GraphModule(module, graph)

    def constants(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """The numbers in a call that a program treats as constants. Other values need another program."""
        return *(args[i].item() for i in self._floats), *(min(args[i], 0) for i in self._counts)

    def inputs(self, args: Sequence[Any]) -> list[Tensor]:
        """The program's inputs for a call."""
        return [*(args[i] for i in self.tensors), *(_carrier(max(args[i], 0)) for i in self._counts)]

    def capture(self, args: Sequence[Any]) -> tuple[Captured, "Results"]:
        """Capture the graph. The program returns the graph's outputs, then the new value of each input written to."""
        args = [values_of(x) if i in self.weights else x for i, x in enumerate(args)]
        scratch = [x.clone() if i in self.tensors else x for i, x in enumerate(args)]
        with watching(Attributes([args[i] for i in self.weights])) as seen:
            results = self._module(*scratch)
        for i in (i for i in self.weights if args[i].untyped_storage() in seen.saved):
            raise CaptureError(f"It writes to the parameter {self.names[i]}.")
        # Batch norm does not declare that it writes to its statistics.
        changed = [i for i in self.tensors if not torch.allclose(scratch[i], args[i], 0, 0, equal_nan=True)]
        written = [i for i in self.tensors if i in changed or scratch[i].untyped_storage() in seen.written]
        memory = Counter(args[i].untyped_storage().data_ptr() for i in self.tensors)
        if any(memory[args[i].untyped_storage().data_ptr()] > 1 for i in written):
            raise CaptureError("It writes to an input that shares its memory with another.")

        def call(weights: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
            full = list(args)
            for i, x in zip(self.weights + self.tensors, [*weights, *inputs], strict=False):
                full[i] = x.clone() if i in written else x
            for i in self._floats:
                full[i] = SimpleNamespace(item=lambda value=values[i]: value)
            for i, (place, axis) in self._sizes.items():
                full[i] = inputs[place].shape[axis]
            for i, carrier in zip(self._counts, inputs[len(self.tensors) :], strict=True):
                full[i] = carrier.shape[0] - 2 if args[i] >= 0 else args[i]
            outputs = [y for y in self._module(*full) if y is not None]
            return [*(y if isinstance(y, Tensor) else _carrier(y) for y in outputs), *(full[i] for i in written)]

        values = {i: args[i].item() for i in self._floats}
        dims = [dict.fromkeys(axes, Dim.AUTO) for axes in [*self._axes, *[[0]] * len(self._counts)]]
        holder = _Holder([args[i] for i in self.weights], call)
        with exporting():
            captured = capture_module(holder, (self.inputs(args),), {}, (dims,))
        return captured, Results(results, self._dtypes, written, [scratch[i] for i in self.tensors])

    def rename(self, captured: Captured, names: dict[int, str]) -> None:
        by_place = {f"weights.{place}": names[i] for place, i in enumerate(self.weights)}
        for node in filter(is_constant, captured.program.graph.nodes):
            node.meta["name"] = by_place.get(node.meta["name"], node.meta["name"])
        captured.program.report.skipped.clear()  # which sizes are fixed is Dynamo's business


class Results:
    """Turns a program's outputs back into the graph's."""

    def __init__(
        self, example: Sequence[object], dtypes: Sequence[Any], written: list[int], inputs: list[Tensor]
    ) -> None:
        tensors = [y for y in (*example, *inputs) if isinstance(y, Tensor) and y.numel()]
        uses = Counter(y.untyped_storage().data_ptr() for y in tensors)
        self._views = [isinstance(y, Tensor) and uses[y.untyped_storage().data_ptr()] > 1 for y in example]
        self.has_views = any(self._views)
        self._layouts = [
            (dtype or y.dtype, y.is_contiguous()) if isinstance(y, Tensor) else y is not None
            for y, dtype in zip(example, dtypes, strict=True)
        ]
        self._written = written

    def of(self, outputs: Sequence[Tensor], args: Sequence[Any], inputs: Sequence[Tensor]) -> list[Any]:
        remaining, results = iter(outputs), list[Any]()
        used = {x.untyped_storage().data_ptr() for x in inputs}  # canonicalize drops copies, but callers may write
        for layout, is_view in zip(self._layouts, self._views, strict=True):
            if not isinstance(layout, tuple):
                results.append(next(remaining).shape[0] - 2 if layout else None)
                continue
            y = next(remaining).to(layout[0])
            y = y.contiguous() if layout[1] else y
            results.append(y.clone() if (memory := y.untyped_storage().data_ptr()) in used and not is_view else y)
            used.add(memory)
        for i, value in zip(self._written, remaining, strict=True):
            args[i].detach().copy_(value)
        return results


class _Holder(nn.Module):
    def __init__(self, weights: list[nn.Parameter], call: Any) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)
        self.call = call

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        return self.call(list(self.weights), inputs)


def _carrier(count: Any) -> Tensor:
    """An empty tensor that passes an integer as its size. That is 2 higher, since export fixes the sizes 0 and 1."""
    return torch.empty(count + 2, 0)


def _path(node: fx.Node) -> str:
    """A parameter's dotted name, from the expression by which Dynamo reaches it."""
    source = getattr(node.meta.get("grapharg"), "source", None)
    return ".".join(re.findall(r"(?:_modules|_parameters)\['([^']*)'\]", getattr(source, "name", ""))) or node.name
