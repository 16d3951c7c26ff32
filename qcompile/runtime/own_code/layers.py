"""Run quantized weights and parts for a copy of the model's own code."""

import copy
import functools
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qcompile.errors import QCompileError
from qcompile.frontend.attributes import Attributes
from qcompile.frontend.own_code.proxy import WeightOps
from qcompile.ir.interpreter import Placement, run
from qcompile.ir.nodes import args_of, expert_count, replace_node, weight_of
from qcompile.ir.ops import EMBEDDINGS, EXPERTS, qc
from qcompile.ir.patches import Patches, as_kernel
from qcompile.ir.program import constant_of, shape_of, type_of
from qcompile.ir.split_model import WeightUse
from qcompile.runtime.bind import Bound
from qcompile.runtime.lean import lean
from qcompile.runtime.own_code.kernels import WeightKernels
from qcompile.runtime.slowdowns import Slowdowns


class PackedOps(WeightOps):
    """Computes with a quantized parameter: on a kernel for each of its `uses`, and in float for anything else."""

    def __init__(self, uses: Sequence[WeightUse], kernels: WeightKernels, slowed: Slowdowns) -> None:
        self._kernels, self._slowed, self._runner = kernels, slowed, functools.cache(kernels.runner)
        self._convolution = next((use for use in uses if use.kernel), None)
        products = (use for use in uses if use.program.outputs[0].target not in EMBEDDINGS and not use.kernel)
        self._products = {use.is_transposed: use for use in products}
        self._lookup = next((use for use in uses if use.program.outputs[0].target in EMBEDDINGS), None)
        self._values: Tensor | None = None
        layer = uses[-1].program.outputs[0]
        rows, columns = shape_of(weight_of(layer))
        stack = (expert_count(layer),) if layer.target in EXPERTS else ()
        matrix = rows // max(stack, default=1), columns // math.prod(uses[-1].kernel)
        self.shape = (*stack, *matrix[:: -1 if uses[-1].is_transposed else 1], *uses[-1].kernel)
        self.dtype = type_of(weight_of(layer)).dtype

    def product(self, x: Tensor, is_transposed: bool, expert: int | None) -> Tensor:
        if is_transposed not in self._products:
            return super().product(x, is_transposed, expert)
        layer, dtype = self._runner(self._products[is_transposed])
        if expert is None:
            return layer(x) if x.dtype == dtype else layer(x.to(dtype)).to(x.dtype)
        rows = x.reshape(-1, x.shape[-1]).to(dtype)
        y = layer(rows, torch.full((len(rows),), expert, device=x.device))
        return y.view(*x.shape[:-1], y.shape[-1]).to(x.dtype)

    def convolve(self, x: Tensor, patches: Patches) -> Tensor | None:
        if not self._convolution:
            return None
        layer, dtype = self._runner(self._convolution)
        return patches.in_slabs(x.to(dtype), lambda rows, _: layer(rows)).to(x.dtype)

    def lookup(self, ids: Tensor) -> Tensor:
        return self._runner(self._lookup)[0](ids.long()) if self._lookup else self.dense("a lookup")[ids]

    def row(self, index: int) -> Tensor | None:
        return self.lookup(torch.full((1,), index, device=self._kernels.machine.device))[0] if self._lookup else None

    def dense(self, op: object = None) -> Tensor:
        if self._values is None:
            use = self._lookup or self._convolution or next(iter(self._products.values()))
            why = f"{op or 'a product of another kind'} needs its values, which are now held in float too"
            self._slowed.warn(f"a kernel for {use.names[0]}", why)
            self._values = _effective(use, self.shape).to(self._kernels.machine.device)
        return self._values


def _effective(use: WeightUse, shape: tuple[int, ...]) -> Tensor:
    """Compute the float parameter that gives the layer's results, with its rotation and scales folded in."""
    program = use.program.copy()
    if (layer := program.outputs[0]).target in EMBEDDINGS:
        return constant_of(weight_of(layer)).float()
    for node in program.find(qc.round_activations.default):
        replace_node(node, args_of(node)[0])
    identity = torch.eye(shape_of(program.inputs[0])[-1])
    if use.kernel:
        return as_kernel(run(program, [identity])[0].T, use.kernel)
    choices = [[torch.full((len(identity),), index)] for index in range(shape[0])] if len(shape) == 3 else [[]]
    matrices = torch.stack([run(program, [identity, *chosen])[0] for chosen in choices])
    return (matrices if use.is_transposed else matrices.mT).reshape(shape)


class PartForward:
    """Replaces a part's `forward`. It runs the graph for a call like the captured one, and otherwise the own code."""

    def __init__(self, name: str, bound: Bound, placement: Placement, slowed: Slowdowns) -> None:
        self._name, self._bound, self._placement, self._slowed = name, bound, placement, slowed
        self._graph = lean(bound.forward)
        self._dtypes = [placement.dtype(type_of(node).dtype) for node in bound.program.outputs]

    def install(self, module: nn.Module) -> None:
        self.own, self.__signature__ = module.forward, inspect.signature(module.forward)
        module.forward = self
        self._attributes = Attributes(module)

    def __deepcopy__(self, memo: dict[int, object]) -> Any:
        return copy.deepcopy(self.own, memo)  # a copy of the module gets its own `forward` back

    def is_current(self) -> bool:
        """Whether the module is still as its graph has it."""
        return self._attributes.unchanged()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._run(args, kwargs)
        except QCompileError as error:
            self._slowed.setdefault(f"the graph of {self._name}, for some calls", str(error).partition(". ")[0])
        return self.own(*args, **kwargs)

    def _run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        signature = self._bound.program.signature
        if not self.is_current():
            raise QCompileError("One of its attributes has changed.")
        inputs = signature.tensors(args, kwargs)
        if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
            raise QCompileError("Its inputs need gradients.")
        dtypes = [self._placement.dtype(spec.dtype) for spec in signature.inputs]
        if [x.dtype for x in inputs] != dtypes or not signature.accepts(inputs):
            raise QCompileError("Its inputs have other types or sizes than the example's.")
        outputs = self._graph(*map(self._bound.placement, inputs))
        # A graph drops copies, but the code around it may write to what it gets.
        fresh = (
            y.to(dtype, copy=True, memory_format=torch.contiguous_format)
            for y, dtype in zip(outputs, self._dtypes, strict=True)
        )
        return signature.result.fill(fresh)
