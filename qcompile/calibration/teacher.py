"""How far a program's outputs are from the original's: KL divergence for a language model, or else squared error."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.fx import Node

from qcompile.calibration.batch import Batch
from qcompile.calibration.distance import bounded, mean_divergence, squares
from qcompile.calibration.walk import Walk
from qcompile.ir.interpreter import Placement, evaluate, run_with_gradients, same_draws
from qcompile.ir.nodes import is_pointwise
from qcompile.ir.ops import LINEARS
from qcompile.ir.program import Program, constant_of, is_constant

_HEAD_ROWS = 256  # positions that the head takes at a time


class Logits:
    """A program's logits for the real tokens of `batches`, in chunks. Only the head's inputs are small enough to keep.

    Args:
        output: which of the program's outputs they are.
    """

    def __init__(self, program: Program, batches: Sequence[Batch], device: torch.device, output: int = 0) -> None:
        self._placement, self._logits = Placement.in_float32(program, device), program.outputs[output]
        self._constants: list[Node] = []
        x = self._logits
        while x.target in LINEARS or is_pointwise(x):
            if len(sources := [source for source in x.all_input_nodes if not is_constant(source)]) != 1:
                break
            self._constants += filter(is_constant, x.all_input_nodes)
            is_head, x = x.target in LINEARS, sources[0]
            if is_head:
                break
        with same_draws():
            self._hidden, self._states = x, torch.cat(Walk(program, batches, [x], device).read(x))

    def __iter__(self) -> Iterator[Tensor]:
        known = {node: self._placement(constant_of(node).load()) for node in self._constants}
        for rows in self._states.split(_HEAD_ROWS):
            yield evaluate(self._logits, known | {self._hidden: rows}, self._placement)


def _outputs(program: Program, batch: Batch, device: torch.device) -> list[Tensor]:
    outputs = [y for y in run_with_gradients(program, batch.inputs, device) if y.is_floating_point()]
    if batch.mask is not None:
        outputs = [y[batch.mask] if y.shape[:2] == batch.mask.shape else y for y in outputs]
    return outputs


class Teacher:
    """Scores programs against the `original` program on fixed batches."""

    def __init__(self, original: Program, batches: Sequence[Batch], device: torch.device) -> None:
        self._original, self._batches, self._device = original, batches, device
        self._has_logits = bool(original.signature.language_model)

    @cached_property
    @torch.no_grad()
    def _expected(self) -> list[Tensor]:
        return self._all_outputs(self._original)

    @cached_property
    def _expected_logits(self) -> Logits:
        return Logits(self._original, self._batches, self._device)

    @torch.no_grad()
    def error(self, program: Program) -> float:
        """The mean KL divergence, or the relative squared error. NaN counts as the largest possible error."""
        if self._has_logits:
            return mean_divergence(
                zip(self._expected_logits, Logits(program, self._batches, self._device), strict=True)
            )
        pairs = zip(self._expected, self._all_outputs(program), strict=True)
        error, size = sum(itertools.starmap(squares, pairs), torch.zeros(2, dtype=torch.float64))
        return bounded(float(error / size))

    @torch.enable_grad()
    def gradients(self, program: Program, parameters: Sequence[Tensor]) -> list[Tensor]:
        """The gradients of `error`, up to a positive factor, for tensors that the program's constants derive from."""
        pairs = [
            (actual, self._output_gradient(actual.detach(), target))
            for target, actual in zip(self._expected, self._all_outputs(program), strict=True)
            if actual.requires_grad
        ]
        if not pairs:
            return [torch.zeros_like(parameter) for parameter in parameters]
        outputs, output_gradients = zip(*pairs, strict=True)
        return list(torch.autograd.grad(outputs, parameters, output_gradients, materialize_grads=True))

    def _all_outputs(self, program: Program) -> list[Tensor]:
        return [y for batch in self._batches for y in _outputs(program, batch, self._device)]

    def _output_gradient(self, actual: Tensor, target: Tensor) -> Tensor:
        if not self._has_logits:
            return (actual - target).where(target.isfinite(), 0.0)
        return actual.softmax(-1).sub_(target.softmax(-1))
