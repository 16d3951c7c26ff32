"""What a copy of the model's code calls: the kernels behind a quantized weight, and the graph behind a part."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qcompile.errors import QCompileError
from qcompile.frontend.attributes import Attributes
from qcompile.frontend.own_code.parts import settings_digest
from qcompile.frontend.own_code.survey import unwritable
from qcompile.ir.interpreter import Placement, run
from qcompile.ir.nodes import (
    EMBEDDINGS,
    EXPERTS,
    args_of,
    constant_of,
    expert_count,
    replace_node,
    shape_of,
    type_of,
    weight_of,
)
from qcompile.ir.ops import qc
from qcompile.ir.split_model import WeightUse
from qcompile.runtime.bind import Bound
from qcompile.runtime.lean import lean


class PackedOps:
    """The uses of a quantized parameter."""

    def __init__(self, slow: Callable[[str, str], None]) -> None:
        self._slow, self._weight_uses = slow, dict[bool | None, tuple[WeightUse, Callable[[], Bound]]]()
        self._runner = functools.cache(self._prepare)
        self._values: Tensor | None = None

    def add(self, use: WeightUse, bound: Callable[[], Bound]) -> None:
        layer = use.program.outputs[0]
        rows, columns = shape_of(weight_of(layer))
        stack = (expert_count(layer),) if layer.target in EXPERTS else ()
        matrix = rows // max(stack, default=1), columns
        self.shape, self.dtype = (*stack, *matrix[:: -1 if use.is_transposed else 1]), type_of(weight_of(layer)).dtype
        self._weight_uses[None if layer.target in EMBEDDINGS else use.is_transposed] = use, bound

    def _prepare(self, kind: bool | None) -> tuple[Callable[..., Sequence[Tensor]], torch.dtype]:
        bound = self._weight_uses[kind][1]()
        return lean(bound.module), bound.placement.dtype(bound.program.dtype)

    def product(self, x: Tensor, is_transposed: bool, expert: int | None) -> Tensor:
        if is_transposed not in self._weight_uses:
            matrix = self.dense("a product of another kind") if expert is None else self.dense("a product")[expert]
            return x @ (matrix if is_transposed else matrix.T).to(x)
        layer, dtype = self._runner(is_transposed)
        if expert is None:
            return layer(x)[0] if x.dtype == dtype else layer(x.to(dtype))[0].to(x.dtype)
        rows = x.reshape(-1, x.shape[-1]).to(dtype)
        (y,) = layer(rows, torch.full((len(rows),), expert, device=x.device))
        return y.view(*x.shape[:-1], y.shape[-1]).to(x.dtype)

    def lookup(self, ids: Tensor) -> Tensor:
        return self._runner(None)[0](ids.long())[0] if None in self._weight_uses else self.dense("a lookup")[ids]

    def written(self, op: object) -> Tensor:
        raise unwritable(op)

    def dense(self, op: object) -> Tensor:
        if self._values is None:
            use, bound = self._weight_uses.get(None) or next(iter(self._weight_uses.values()))
            self._slow(f"a kernel for {use.names[0]}", f"{op} needs its values, which are now held in float too")
            self._values = _effective(use, self.shape).to(bound().machine.device)
        return self._values


def _effective(use: WeightUse, shape: tuple[int, ...]) -> Tensor:
    """The float parameter that acts as the layer does, with its rotation and scales undone."""
    program = use.program.copy()
    if (layer := program.outputs[0]).target in EMBEDDINGS:
        return constant_of(weight_of(layer)).float()
    for node in program.find(qc.round_activations.default):
        replace_node(node, args_of(node)[0])
    unit = torch.eye(shape_of(program.inputs[0])[-1])
    choices = [[torch.full((len(unit),), index)] for index in range(shape[0])] if len(shape) == 3 else [[]]
    matrices = torch.stack([run(program, [unit, *chosen])[0] for chosen in choices])
    return (matrices if use.is_transposed else matrices.mT).reshape(shape)


class Part:
    """A module's `forward`: its graph, for a call like the one that was captured, and otherwise its own code."""

    def __init__(self, name: str, bound: Bound, placement: Placement, slowed: dict[str, str]) -> None:
        self._name, self._bound, self._placement, self._slowed = name, bound, placement, slowed
        self._graph = lean(bound.module)
        self._dtypes = [placement.dtype(type_of(node).dtype) for node in bound.program.outputs]

    def install(self, module: nn.Module, settings: str | None) -> None:
        if settings not in (None, settings_digest(module)):
            self._slowed[f"the graph of {self._name}"] = (
                "this instance has other settings than the one that was compiled"
            )
            return
        self._own, self.__signature__ = module.forward, inspect.signature(module.forward)
        module.forward = self
        self._attributes = Attributes(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._run(args, kwargs)
        except QCompileError as error:
            self._slowed.setdefault(f"the graph of {self._name}, for some calls", str(error).partition(". ")[0])
        return self._own(*args, **kwargs)

    def _run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        signature = self._bound.program.signature
        if not self._attributes.hold():
            raise QCompileError("One of its attributes has changed.")
        inputs = signature.tensors(args, kwargs)
        if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
            raise QCompileError("Its inputs need gradients.")
        kinds = [(self._placement.dtype(spec.dtype), len(spec.shape)) for spec in signature.inputs]
        if [(x.dtype, x.ndim) for x in inputs] != kinds or not signature.accepts(inputs):
            raise QCompileError("Its inputs have other types or sizes than the example's.")
        outputs = self._graph(*map(self._bound.placement, inputs))
        # A graph drops copies, but the code around it may write to what it gets.
        fresh = (
            y.to(dtype, copy=True, memory_format=torch.contiguous_format)
            for y, dtype in zip(outputs, self._dtypes, strict=True)
        )
        return signature.result.fill(fresh)
