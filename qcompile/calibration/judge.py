"""How far a program's outputs are from the original's: KL divergence for a language model, or else squared error."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qcompile.calibration.batch import Batch
from qcompile.ir.interpreter import run_with_gradients
from qcompile.ir.program import Program

_POSITIONS = 8  # of logits at a time, so that they stay in the cache


class Judge:
    """Holds what `original` gives on some batches."""

    @torch.no_grad()
    def __init__(self, original: Program, batches: Sequence[Batch], device: torch.device) -> None:
        self._batches, self._device, self._has_logits = batches, device, bool(original.signature.language_model)
        self._expected = [self._outputs(original, batch) for batch in batches]

    @torch.no_grad()
    def error(self, program: Program) -> float:
        """The mean divergence, or the squared error over the outputs' own size. NaN counts as the worst there is."""
        sums = torch.zeros(2, dtype=torch.float64)
        for batch, expected in zip(self._batches, self._expected, strict=True):
            for actual, target in zip(self._outputs(program, batch), expected, strict=True):
                sums += self._distance(actual, target).cpu()
        return float((sums[0] / sums[1]).nan_to_num(torch.finfo(torch.float32).max))

    @torch.enable_grad()
    def gradients(self, program: Program, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Of `error`, up to a positive factor, for tensors that the program's constants are derived from."""
        pairs = [
            (actual, self._slope(actual.detach(), target))
            for batch, expected in zip(self._batches, self._expected, strict=True)
            for actual, target in zip(self._outputs(program, batch), expected, strict=True)
            if actual.requires_grad
        ]
        if not pairs:
            return [torch.zeros_like(parameter) for parameter in parameters]
        outputs, slopes = zip(*pairs, strict=True)
        return list(torch.autograd.grad(outputs, parameters, slopes, materialize_grads=True))

    def _outputs(self, program: Program, batch: Batch) -> list[Tensor]:
        outputs = [y for y in run_with_gradients(program, batch.inputs, self._device) if y.is_floating_point()]
        if batch.mask is not None:
            outputs = [y[batch.mask] if y.shape[:2] == batch.mask.shape else y for y in outputs]
        return outputs

    def _distance(self, actual: Tensor, target: Tensor) -> Tensor:
        """A sum, and what to divide it by."""
        if not self._has_logits:
            finite = target.isfinite()
            return torch.stack([(target - actual)[finite].square().sum(), target[finite].square().sum()])
        total = 0.0
        for p, q in zip(*(logits.flatten(0, -2).split(_POSITIONS) for logits in (target, actual)), strict=True):
            p, q = p.log_softmax(-1), q.log_softmax(-1)
            total += float(q.sub_(p).masked_fill_(p.isneginf(), 0.0).mul_(p.exp_()).sum())
        return torch.tensor([-total, target.shape[:-1].numel()])

    def _slope(self, actual: Tensor, target: Tensor) -> Tensor:
        if not self._has_logits:
            return (actual - target).where(target.isfinite(), 0.0)
        return actual.softmax(-1).sub_(target.softmax(-1))
