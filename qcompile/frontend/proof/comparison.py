"""Run a program and its model on the same weights, and compare their outputs."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn

from qcompile.calibration.distance import is_ordinary
from qcompile.frontend.calls import on_example
from qcompile.frontend.capture import CaptureError
from qcompile.frontend.proof.surrogates import surrogate_weights
from qcompile.frontend.state import attribute_tensors, device_of, evaluating, tensors_of
from qcompile.ir.interpreter import CPU, Placement, run, same_draws
from qcompile.ir.program import Constant, Program, constant_of, copy_graph, is_constant
from qcompile.passes.canonicalize import canonicalize
from qcompile.passes.order import tolerance_for
from qcompile.system.memory import reuse_heap
from qcompile.system.torch_private import without_dynamo

T = TypeVar("T")

_LEAST_TOLERANCE = 1e-4
_MARGIN = 10  # over the error on the example, which is rounding alone
_BLOCK = 1 << 18  # elements that are compared at a time, since a long text's logits are large


@dataclass(frozen=True, eq=False)
class Comparison:
    """A model and its program, ready to be run on the same inputs."""

    model: nn.Module
    original: Callable[..., list[Tensor]]  # calls the model on the program's flat inputs
    example: list[Tensor]
    program: Program  # canonical, on the weights that the model has for now
    device: torch.device  # the model's
    tolerance: float = 0.0
    refusals: list[str] = field(default_factory=list)  # the type of each error that `expect` has met

    def expect(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T | None:
        """The result of a call of the model, or `None` if it fails."""
        try:
            with same_draws():
                return function(*args, **kwargs)
        except Exception as error:  # noqa: BLE001  (a model may refuse a call with any error, and then has no answer)
            self.refusals.append(type(error).__name__)
            return None

    def run(self, inputs: Sequence[Tensor], variant: Callable[[fx.Graph], None] | None = None) -> list[Tensor] | None:
        """The outputs of the program, edited by `variant` if given, or `None` if it refuses or fails."""
        program, own = self.program, len(self.program.inputs)  # a variant may take more
        if variant:
            variant((program := replace(program, graph=copy_graph(program.graph))).graph)
        try:
            return run(program, inputs) if program.signature.accepts(inputs[:own]) else None
        except (RuntimeError, ValueError, IndexError, AssertionError):
            return None

    def agree(self, actual: Sequence[Tensor] | None, expected: Sequence[Tensor]) -> bool:
        is_noisy = self.tolerance > tolerance_for(torch.float32)
        return actual is not None and _distance(actual, expected, is_noisy) <= self.tolerance


@contextmanager
def comparing(
    model: nn.Module, program: Program, original: Callable[..., list[Tensor]], example: Sequence[Tensor]
) -> Iterator[Comparison]:
    """Check the example, and run the block on surrogate weights, or on the model's own if its code needs those."""
    reuse_heap()
    for weights in (surrogate_weights, nullcontext):
        with _quietly(), torch.inference_mode(False), torch.no_grad(), evaluating(model), weights(model):
            placement = Placement(CPU) if weights is surrogate_weights else Placement(device_of(model), ())
            inputs = list(map(placement, example))
            comparison = Comparison(model, original, inputs, _on_current_weights(program, model), placement.device)
            if weights is surrogate_weights:
                expected = comparison.expect(original, inputs)
                if expected is None or not all(y.isfinite().any() or not y.numel() for y in expected):
                    continue
            else:
                named = {spec.name: x for spec, x in zip(program.signature.inputs, inputs, strict=True)}
                with same_draws(), on_example(named):
                    expected = original(inputs)
            actual = comparison.run(inputs)
            allowed = max(map(tolerance_for, {program.dtype, *(y.dtype for y in expected)}))
            if (error := math.inf if actual is None else _distance(actual, expected, False)) <= allowed:
                noise = _distance(actual or (), expected, allowed > tolerance_for(torch.float32))
                yield replace(comparison, tolerance=min(allowed, max(_LEAST_TOLERANCE, _MARGIN * noise)))
                return
    raise disagreement(model, "on the example" + (f", by {error:.2g} of its size" if error < math.inf else ""))


def disagreement(model: nn.Module, where: str) -> CaptureError:
    return CaptureError(f"The result of its graph differs from the model's {where}.", [model])


def _on_current_weights(program: Program, model: nn.Module) -> Program:
    copy, tensors, made = program.copy(), tensors_of(model) | attribute_tensors(model), dict[Constant, Constant]()
    for node in filter(is_constant, copy.graph.nodes):
        own, value = constant_of(node), tensors.get(node.meta["name"])
        if value is not None and value.shape == own.type.shape:
            node.meta["constant"] = made.setdefault(own, Constant(own.type, value.detach().cpu))
    canonicalize(copy)
    return copy


def _distance(actual: Sequence[Tensor], expected: Sequence[Tensor], is_noisy: bool) -> float:
    """The largest relative error of an output, where the expected one `is_ordinary`.

    Where rounding is coarse enough to send a token to another expert, the worst quarter of the rows is left out.
    """
    if [x.shape for x in actual] != [y.shape for y in expected]:
        return math.inf
    errors = [0.0]
    for difference, size in (_row_norms(x, y) for x, y in zip(actual, expected, strict=True) if y.numel()):
        if is_noisy:
            difference = difference.clamp(max=difference.kthvalue(math.ceil(0.75 * len(difference))).values)
        errors.append(float((difference.norm() / size.norm().clamp(min=1e-6)).nan_to_num(math.inf)))
    return max(errors)


def _row_norms(actual: Tensor, expected: Tensor) -> Tensor:
    """`[2, rows]`: the norm of each row of the error, and of `expected`."""
    actual, expected = (torch.atleast_2d(z.cpu()).flatten(0, -2) for z in (actual, expected))
    norms = torch.empty(2, len(expected), dtype=torch.float64, device=CPU)
    step = max(1, _BLOCK // expected.shape[1])
    for rows in (slice(start, start + step) for start in range(0, len(expected), step)):
        x, y = actual[rows] * 1.0, expected[rows] * 1.0
        counts = is_ordinary(y)
        norms[0, rows], norms[1, rows] = (z.where(counts, 0).norm(dim=-1) for z in (x - y, y))
    return norms


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the model's warnings and logs, since the trials are not the user's calls, and turn Dynamo off."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), without_dynamo():
            yield
    finally:
        logger.setLevel(level)
