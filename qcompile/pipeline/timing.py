"""Estimate a run's time, for a dry run: count each phase's work, and time a little of each kind on this machine.

The counts leave out much, so the result is right only within a factor of about two.
"""

import functools
import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import sympy
import torch
from torch.fx import Node

from qcompile.algorithms.feedback import factor
from qcompile.calibration.data import BATCH_TOKENS, HELD_TOKENS, ROW_LENGTH, TEXT_ROWS
from qcompile.calibration.samples import Sample
from qcompile.calibration.split import FITTED_TOKENS, SCORED_TOKENS
from qcompile.frontend.own_code.units import Unit
from qcompile.ir.encodings.blocks import SUPER_BLOCK
from qcompile.ir.interpreter import CPU, product
from qcompile.ir.nodes import args_of, packet_of, weight_of
from qcompile.ir.ops import FLOAT_PRODUCTS, aten, qc
from qcompile.ir.program import Constant, is_constant, is_tensor, shape_of
from qcompile.ir.split_model import ROOT
from qcompile.passes.layer_grids import WeightPlan, plan_weights
from qcompile.passes.recipe import Context, Learn, Method, Recipe
from qcompile.passes.solve import Moments, solve
from qcompile.pipeline import auto
from qcompile.pipeline.job import Job
from qcompile.pipeline.sensitivity import PASSES, tokens_and_bytes

_LEARNING_PASSES = {Learn.SCALES: 56 * 3, Learn.ROTATIONS: 160 * 2}  # over one minibatch, forward or backward
_SWEEPS = 6  # over a weight's memory, to read it or to apply one change of basis
_SAMPLE = 1024, 128  # the largest weight that a solver is timed on
_CONVOLUTIONS = (aten.convolution, aten.conv1d, aten.conv2d, aten.conv3d)
_PROOF_RUNS = 100  # the proof's work, in runs of the graph on the example, without their products
_CHECKED_TOKENS = 26  # in a language model's example


def estimate_seconds(job: Job, capturing: float, planning: float) -> dict[str, float]:
    """The seconds of each phase. The dry run has just taken `capturing` to capture, and `planning` for its passes."""
    request, recipe, device = job.request, job.start, job.request.machine.device
    plans = [plan for program in job.programs for plan in plan_weights(program.copy(), recipe)]
    speed, data, example = (
        _Speed.on(device),
        _Work.of_data(job),
        _Work.of(job.units, 0 if request.call else _CHECKED_TOKENS, 1),
    )
    weights = sum(plan.weight.numel for plan in plans)
    inputs = {args_of(x.linears[0])[0]: x.format.columns for x in plans if x.linears}  # siblings share one
    ranks, is_calibrated = int(os.environ.get("WORLD_SIZE", 1)), data.tokens > 0

    reading = weights * _SWEEPS * speed.element
    deriving = reading * (1 + recipe.scale + 2 * bool(recipe.rotations))
    factoring = sum(width**3 for width in inputs.values()) * speed.factor
    factoring += sum(plan.weight.numel * plan.format.columns for plan in plans if plan.linears) * speed.flop
    solving = _rounding(plans, recipe, is_calibrated) + factoring * (is_calibrated and recipe.method is Method.GPTQ)

    def walk(tokens: float, loading: float = deriving) -> float:
        """Run the graph on `tokens` of the data, or on all that there is."""
        return loading + data.seconds(speed) * min(1, tokens / max(1, data.tokens))

    def hessians(tokens: float) -> float:
        return data.hessians * speed.flop * min(1, tokens / max(1, data.tokens))

    trial = planning + walk(FITTED_TOKENS) + hessians(FITTED_TOKENS) + solving + walk(SCORED_TOKENS)
    trials = sum(auto.trials(unit.program, job.options, recipe) for unit in job.units if unit.module == ROOT)
    probed = walk(tokens_and_bytes(job.programs)[0], 2 * reading) + example.seconds(speed) * (not is_calibrated)
    phases = {
        "capture": capturing + job.unproved * _PROOF_RUNS * replace(example, flops=0).seconds(speed),
        "checks": 2 * planning + 2 * reading + deriving + 2 * example.seconds(speed),
        "sampling": bool(request.writes_text or (job.made_up and job.made_up.writes)) * walk(math.inf, 2 * reading),
        "choosing the bits": bool(job.options.size) * (2 * planning + PASSES * 3 * probed),  # backward counts as two
        "statistics": is_calibrated * (recipe.scale or bool(recipe.rotations)) * walk(FITTED_TOKENS, reading) / ranks,
        "auto": request.is_calibrated * trials * trial,
        "calibration": is_calibrated * (walk(math.inf, reading) + hessians(math.inf)) / ranks,
        "drift": recipe.corrects_drift * 2 * walk(math.inf, reading) / ranks,
        "solving": deriving + solving,
        "learning": sum(_LEARNING_PASSES[kind] for kind in recipe.learn) * walk(ROW_LENGTH, reading),
        "output error": 2 * (walk(HELD_TOKENS, reading) if is_calibrated else reading + example.seconds(speed)),
        "saving or binding": planning + reading,
    }
    return {name: seconds for name, seconds in phases.items() if seconds}


@dataclass(frozen=True)
class _Speed:
    """The seconds that a device takes for one of each."""

    flop: float
    element: float  # of a pointwise op's result
    call: float  # of an op on a small tensor, with the interpreter's own work
    factor: float  # a cube of a Hessian's width

    @classmethod
    def on(cls, device: torch.device) -> Self:
        size = 512 if device.type == "cpu" else 2048
        square, wide, small = (_noise(shape, device) for shape in ((size, size), (8 * size, size), (8, 8)))
        hessian = square @ square.T
        return cls(
            _timed(lambda: product(wide[: 2 * size], square), device) / (4 * size**3),
            _timed(lambda: wide * wide, device) / wide.numel(),
            _timed(lambda: [qc.norm.default(small, None, None, 1.0, True) for _ in range(20)], device) / 20,
            _timed(lambda: factor(hessian), device) / size**3,
        )


def _noise(shape: tuple[int, int], device: torch.device) -> torch.Tensor:
    """Drawn on the CPU, so that a GPU's random state stays as the caller left it."""
    return torch.randn(shape, dtype=torch.float32, device=CPU).to(device)


def _timed(work: Callable[[], object], device: torch.device) -> float:
    """The shortest of a few runs, of which the first also warms up."""
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def _rounding(plans: Sequence[WeightPlan], recipe: Recipe, is_calibrated: bool) -> float:
    """The seconds for all weights, from running the real solver on a small random one for each grid."""
    alike: dict[object, list[WeightPlan]] = defaultdict(list)
    for plan in plans:
        alike[plan.grid, bool(plan.linears)].append(plan)
    recipe = replace(recipe, context=Context(device=(device := recipe.context.device)))
    seconds = 0.0
    for own in alike.values():
        total, typical = sum(plan.weight.numel for plan in own), own[len(own) // 2]
        rows, columns = map(min, (typical.format.rows, typical.format.columns), _SAMPLE)
        columns = max(columns, SUPER_BLOCK) if typical.scheme.is_gguf else columns
        sample = replace(typical, weight=Constant.of(_noise((rows, columns), CPU)), tiers=None)
        inputs = [_noise((4 * columns, columns), device)]
        moments = partial(Moments.of, inputs, recipe) if is_calibrated and typical.linears else Moments
        seconds += _timed(partial(solve, [sample], functools.cache(moments), recipe), device) * total / (rows * columns)
    return seconds


@dataclass(frozen=True)
class _Work:
    """What it takes to run the model on some data."""

    tokens: int = 0
    flops: float = 0
    elements: float = 0
    calls: float = 0
    hessians: float = 0  # the flops for those of all its linears' inputs

    @classmethod
    def of_data(cls, job: Job) -> Self:
        request, samples = job.request, job.request.samples
        if made_up := job.made_up:
            work = cls.of(job.units, made_up.tokens * made_up.is_language, 2)
            weights = sum(x.numel() for x in request.model.parameters())
            times = 1 if made_up.is_language else 2 * weights * made_up.tokens / max(1, work.flops)
            hessians = work.hessians * times * made_up.solves
            return cls(made_up.tokens, work.flops * times, work.elements * times, work.calls, hessians)
        if not (example := request.call and Sample("", tuple(request.call.args), request.call.kwargs).tensors()):
            tokens = TEXT_ROWS * ROW_LENGTH if request.writes_text else sum(sample.count() for sample in samples)
            batches = max(-(-tokens // BATCH_TOKENS), len({sample.count() for sample in samples}))
            return cls.of(job.units, tokens, batches) if tokens else cls()
        times = sum(sample.tensors()[0].numel() for sample in samples) / max(1, example[0].numel())
        work, tokens = cls.of(job.units, 0, len(samples)), sum(sample.count() for sample in samples)
        return cls(tokens, work.flops * times, work.elements * times, work.calls, work.hessians * times)

    @classmethod
    def of(cls, units: Sequence[Unit], tokens: int, batches: int) -> Self:
        """The work for so many tokens of text, or with none for the example."""
        flops = elements = calls = hessians = 0.0
        for unit in (unit for unit in units if not (unit.is_fallback or unit.is_unreached)):
            size, nodes = (
                _sizes(unit, tokens),
                [x for x in unit.program.graph.nodes if is_tensor(x) and not is_constant(x)],
            )
            products = [node for node in nodes if node.target in FLOAT_PRODUCTS]
            flops += sum(2 * size(x) * size(weight_of(x), -1) for x in products)
            flops += sum(4 * size(x) * size(args_of(x)[1], -2) for x in nodes if x.target is qc.attention.default)
            convolutions = (x for x in nodes if packet_of(x) in _CONVOLUTIONS)
            flops += sum(2 * size(x) * size(args_of(x)[1]) / size(args_of(x)[1], 0) for x in convolutions)
            hessians += sum(1.3 * size(x) * size(x, -1) for x in {args_of(node)[0] for node in products})
            elements, calls = elements + sum(map(size, nodes)), calls + len(nodes) * batches
        return cls(tokens, flops, elements, calls, hessians)

    def seconds(self, speed: _Speed) -> float:
        return self.flops * speed.flop + self.elements * speed.element + self.calls * speed.call


def _sizes(unit: Unit, tokens: int) -> Callable[..., float]:
    """A function that gives a node's count of elements, or its size along one axis."""
    length = min(tokens, ROW_LENGTH)
    known: dict[object, float] = {}
    for index, node in enumerate(unit.program.inputs):
        free = [size for size in shape_of(node) if not isinstance(size, int)]
        if tokens:
            known |= dict(zip(free, (tokens / length, length) if len(free) > 1 else (tokens,), strict=False))
        elif unit.example:
            known |= dict(zip(shape_of(node), unit.example.inputs[index].shape, strict=False))
    symbols = {x: sympy.Integer(math.ceil(n)) for x, n in known.items() if isinstance(x, sympy.Symbol)}

    @functools.cache
    def value(size: Any) -> float:
        """A size that depends on the data counts as 1."""
        return size if isinstance(size, int) else float(size.subs(dict.fromkeys(size.free_symbols, 1) | symbols))

    def size_of(node: Node, axis: int | None = None) -> float:
        return math.prod(map(value, shape_of(node))) if axis is None else value(shape_of(node)[axis])

    return size_of
