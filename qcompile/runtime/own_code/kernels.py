"""The kernels of the single weights that a model's own code uses, which share their memory with the graphs' kernels."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from qcompile.ir.nodes import insert, insert_constant, weight_of
from qcompile.ir.ops import qc
from qcompile.ir.program import Constant, Program, constant_of, type_of
from qcompile.ir.split_model import WeightUse
from qcompile.runtime.bind import Bound, Machine, Repacked, bind_all
from qcompile.runtime.lean import lean
from qcompile.system.torch_private import version_of

Runner = Callable[..., Tensor]


class WeightKernels:
    """Has the `bound` uses, and binds the others together when the first of them is needed.

    Where a graph has stacked siblings, they run as that same stack here, since apart each would need a second copy of
    its weight.
    """

    def __init__(
        self,
        uses: Sequence[WeightUse],
        bound: Mapping[WeightUse, Bound],
        stacks: Sequence[tuple[Constant, ...]],
        machine: Machine,
        repacked: Repacked,
    ) -> None:
        self.machine, self._repacked, self._binding = machine, repacked, threading.Lock()
        self._bound: dict[tuple[WeightUse, ...], Bound] = {(use,): x for use, x in bound.items()}
        self._siblings: dict[tuple[WeightUse, ...], _Siblings] = {}
        linears = (use for use in uses if use not in bound and use.program.outputs[0].target is qc.linear.default)
        by_weight = {constant_of(weight_of(use.program.outputs[0])): use for use in linears if not use.kernel}
        groups = (tuple(map(by_weight.__getitem__, stack)) for stack in stacks if by_weight.keys() >= set(stack))
        self._groups = {use: (use,) for use in uses} | {use: group for group in groups for use in group}

    @property
    def bound(self) -> list[Bound]:
        return list(self._bound.values())

    def runner(self, use: WeightUse) -> tuple[Runner, torch.dtype]:
        """The function that computes the use's result from its inputs, and the float type that it takes."""
        with self._binding:  # or two threads would each pack a copy of the weights
            if (group := self._groups[use]) not in self._bound:
                rest = [x for x in dict.fromkeys(self._groups.values()) if x not in self._bound]
                kernels = bind_all(list(map(_joined, rest)), self.machine, self._repacked)[0]
                self._bound |= zip(rest, kernels, strict=True)
        bound = self._bound[group]
        dtype = bound.placement.dtype(bound.program.dtype)
        if len(group) == 1:
            run = lean(bound.module)
            return lambda *inputs: run(*inputs)[0], dtype
        if group not in self._siblings:
            self._siblings[group] = _Siblings(lean(bound.module))
        return partial(self._siblings[group].result, group.index(use)), dtype


def _joined(group: Sequence[WeightUse]) -> Program:
    """One program with a result for each of the uses, whose inputs all take the first one's transforms."""
    program = group[0].program.copy()
    first, end = program.outputs[0], program.graph.output_node()
    results = [first]
    for layer in (use.program.outputs[0] for use in group[1:]):
        weight = insert_constant(end, weight_of(layer).meta["name"], constant_of(weight_of(layer)))
        result = type_of(first).with_width(type_of(layer).shape[-1])
        results.append(insert(end, first.target, first.args[0], weight, *first.args[2:], type=result))
    end.args = (tuple(results),)
    return program


class _Siblings:
    """Runs stacked linears when the code calls the first of them, and keeps the results of the others."""

    def __init__(self, run: Callable[[Tensor], Sequence[Tensor]]) -> None:
        self._run, self._own = run, threading.local()

    def result(self, index: int, x: Tensor) -> Tensor:
        seen, version, results = vars(self._own).pop("kept", (None, None, {}))
        now = None if x.is_inference() else version_of(x)
        if seen is not x or now is None or now != version or index not in results:
            results = dict(enumerate(self._run(x.reshape(-1, x.shape[-1]))))
        y = results.pop(index)
        if results:
            self._own.kept = x, now, results
        return y.contiguous().view(*x.shape[:-1], y.shape[-1])
