"""The training loop for learned rotations and scales. It ends on the state that did best on held-out data."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from qcompile.calibration.batch import Batch
from qcompile.calibration.journal import Journal, Result
from qcompile.calibration.split import training_split
from qcompile.calibration.teacher import Teacher
from qcompile.calibration.walk import float_linears
from qcompile.errors import QCompileError, warn
from qcompile.ir.interpreter import run_with_gradients
from qcompile.ir.nodes import map_operand
from qcompile.ir.program import Constant, Program
from qcompile.system.progress import track

_CHECKS = 4  # of the held-out error, over one descent
_WARM_UP = 4  # steps

Update = Callable[[list[Tensor], float], None]
"""Moves the parameters, given their gradients and the size of the step."""


@dataclass(frozen=True, eq=False)
class Distillation:
    """The minibatches to train on, and the teacher that scores a student on the held-out ones."""

    original: Program
    minibatches: list[list[Batch]]
    teacher: Teacher
    device: torch.device
    seed: int
    journal: Journal

    @classmethod
    def of(
        cls,
        original: Program,
        example: Sequence[Tensor],
        batches: Sequence[Batch],
        device: torch.device,
        seed: int,
        journal: Journal,
    ) -> Self:
        minibatches, held_out = training_split(batches, original.signature)
        _check_gradients(original.copy(), example, device)
        return cls(original, minibatches, Teacher(original, held_out, device), device, seed, journal)

    def gradients(self, student: Program, parameters: list[Tensor]) -> Iterator[list[Tensor]]:
        """Yield the gradients of the error on one minibatch after another, shuffled for each epoch."""
        generator = torch.Generator().manual_seed(self.seed)
        while True:
            for index in torch.randperm(len(self.minibatches), generator=generator).tolist():
                yield Teacher(self.original, self.minibatches[index], self.device).gradients(student, parameters)

    def descend(
        self,
        what: str,
        student: Program,
        parameters: list[Tensor],
        gradient_stream: Iterator[list[Tensor]],
        update: Update,
        steps: int,
        rate: float,
    ) -> tuple[float, float]:
        """Train `parameters`, from which `student` derives constants. Return the first and the best held-out error."""

        def descent() -> Result:
            for parameter in parameters:
                parameter.requires_grad_()
            precompute(student)
            first = least = self.teacher.error(student)
            best, why = [x.detach().clone() for x in parameters], None
            for step in track(range(steps), f"Learning the {what}"):
                gradients = next(gradient_stream)
                if not all(gradient.isfinite().all() for gradient in gradients):
                    why = f"the loss was not finite at step {step + 1} of {steps}, so the best state until then is kept"
                    break
                update(gradients, rate * min((step + 1) / _WARM_UP, (1 + math.cos(math.pi * step / steps)) / 2))
                if (steps - step - 1) % -(-steps // _CHECKS) == 0 and (error := self.teacher.error(student)) < least:
                    least, best = error, [x.detach().clone() for x in parameters]
            return (first, least, why), [{"value": x} for x in best]

        kept = self.journal.keep(descent)
        first, least, why = kept.data
        if why:
            student.report.skip(f"the rest of learning the {what}", why)
            warn(f"Learning the {what} ended early: {why}.")
        for index, parameter in enumerate(parameters):
            parameter.requires_grad_(False).copy_(kept.tensors(index)["value"])
        return first, least


@torch.enable_grad()
def _check_gradients(trial: Program, example: Sequence[Tensor], device: torch.device) -> None:
    """Refuse, before any long work, a model whose linears no gradient can reach."""
    offset = torch.zeros((), requires_grad=True)
    for linear in float_linears(trial):
        map_operand(linear, 1, offset.add)
    precompute(trial)
    outputs = [y.sum() for y in run_with_gradients(trial, [x.clone() for x in example], device) if y.requires_grad]
    if not outputs:
        raise QCompileError("learn needs a float output that depends on a linear, and this model has none.")
    try:
        torch.autograd.grad(outputs, offset)
    except RuntimeError as error:
        raise QCompileError(f"learn needs gradients, and this model has none: {error}. Leave learn out.") from error


@torch.enable_grad()
def precompute(student: Program) -> None:
    """Compute once each constant that does not depend on a trained parameter."""
    computed = {}
    for constant in student.constants():
        if not constant.format and not (value := constant.load()).requires_grad:
            dtype = torch.float32 if value.is_floating_point() else value.dtype
            computed[constant] = Constant.of(value.to(dtype, copy=value.is_inference()), constant.type.dtype)
    student.replace_constants(computed)
