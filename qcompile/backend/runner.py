"""`Runner`, which Dynamo calls in a graph's place. It finds or compiles the program for each call's weights."""

import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn

from qcompile.backend.assign import quantize_graph
from qcompile.backend.calibrate import owner_of
from qcompile.backend.graph import DynamoGraph, Results
from qcompile.backend.reports import CompiledGraph, remember
from qcompile.backend.settings import Settings
from qcompile.backend.watch import Watch
from qcompile.errors import QCompileError, warn
from qcompile.frontend.capture import CaptureError
from qcompile.ir.weights import check_weights
from qcompile.passes.order import Example, run_canonicalize
from qcompile.report import Report
from qcompile.runtime.bind import Bound, bind
from qcompile.runtime.lean import lean
from qcompile.system.threads import within_cpu_limits
from qcompile.system.torch_private import COMPILE_LOCK


@dataclass(frozen=True, eq=False)
class _Variant:
    """A compiled program, for one set of weights and constants and a range of sizes."""

    constants: tuple[Any, ...]
    bound: Bound
    run: Callable[..., Sequence[Tensor]]
    results: Results

    def fits(self, constants: tuple[Any, ...], inputs: list[Tensor]) -> bool:
        """Whether it can run a call. Export may have fixed a size that Dynamo left dynamic."""
        return constants == self.constants and self.bound.program.signature.accepts(inputs)


@dataclass(eq=False)
class _Instance:
    """One instance of the module, known by its weights, with the programs compiled for it."""

    watches: list[Watch]
    values: list[nn.Parameter]
    variants: list[_Variant] = field(default_factory=list)
    is_eager: bool = False

    def holds(self, weights: list[nn.Parameter]) -> bool:
        return all(map(operator.is_, map(Watch.values, self.watches, weights), self.values))

    def variant_for(self, constants: tuple[Any, ...], inputs: list[Tensor]) -> _Variant | None:
        return next((variant for variant in self.variants if variant.fits(constants, inputs)), None)


class _NoGradients(torch.autograd.Function):
    """Lets a forward pass run with gradients on, as most do, and refuses the backward pass."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, source: Tensor) -> Tensor:
        return y.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise QCompileError("A quantized model has no gradients. Train the float model, and compile it afterwards.")


class Runner:
    def __init__(self, graph: fx.GraphModule, example: Sequence[object], options: Mapping[str, Any] | None, mode: Any):
        self._graph = DynamoGraph(graph, example)
        self._options, self._mode = options, mode
        self._settings: Settings | None = None
        self._instances: dict[tuple[int, ...], _Instance] = {}

    @within_cpu_limits
    def run(self, *args: Any) -> Sequence[Any]:
        graph = self._graph
        weights, inputs, constants = [args[i] for i in graph.weights], graph.inputs(args), graph.constants(args)
        instance = self._instance(weights)
        variant = instance.variant_for(constants, inputs)
        if variant is None and not instance.is_eager:
            plain = torch.autocast(weights[0].device.type, enabled=False)
            # Export must not run while Dynamo traces in another thread.
            with COMPILE_LOCK, plain, torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]):
                variant = instance.variant_for(constants, inputs) or self._compile(args, instance)
        if variant is None:
            return graph.original(*args)

        with torch.no_grad(), torch.autocast(weights[0].device.type, enabled=False):
            outputs = variant.run(*map(variant.bound.placement, inputs))
            results = variant.results.of(outputs, args, inputs)
        if (
            torch.is_grad_enabled()
            and (source := next((x for x in weights + inputs if x.requires_grad), None)) is not None
        ):
            results = [_NoGradients.apply(y, source) if _is_float(y) else y for y in results]
        if graph.grad_mode is not None:
            torch.set_grad_enabled(graph.grad_mode)
        return results

    def _instance(self, weights: list[nn.Parameter]) -> _Instance:
        key = tuple(map(id, weights))
        if (found := self._instances.get(key)) and (found.is_eager or found.holds(weights)):
            return found
        with COMPILE_LOCK:
            if (found := self._instances.get(key)) is None:
                for weight in weights:  # an id means nothing once its tensor has gone
                    weakref.finalize(weight, _forget, weakref.ref(self), key)
            if found is None or not found.holds(weights):
                watches = list(map(Watch.of, weights))
                found = self._instances[key] = _Instance(watches, list(map(Watch.values, watches, weights)))
            return found

    def _compile(self, args: Sequence[Any], instance: _Instance) -> _Variant | None:
        if self._mode not in (None, "default"):
            raise QCompileError(f"mode={self._mode!r} is one of Inductor's. Give this backend options={{...}} instead.")
        settings = self._settings = self._settings or Settings.of(self._options)
        graph, weights = self._graph, [args[i] for i in self._graph.weights]
        owner = owner_of(weights)
        owned = {id(weight): name for name, weight in owner.named_parameters()} if owner else {}
        names = {i: owned.get(id(args[i]), graph.names[i]) for i in graph.weights}
        try:
            captured, results = graph.capture(args)
        except CaptureError as error:
            instance.is_eager, report = True, Report()
            report.skip(f"the graph that holds {names[graph.weights[0]]}", f"it runs in float: {error}")
            warn(f"One graph runs in float, as it came: {error}")
            remember(weights, CompiledGraph(report, None, {}, {}))
            return None
        graph.rename(captured, names)
        check_weights(program := captured.program)
        example = run_canonicalize(program, Example(captured.inputs, captured.outputs))
        quantize_graph(program, example, {names[i]: args[i] for i in graph.weights}, owner, settings)

        machine = settings.machine(weights[0].device)
        bound = bind(program, machine, settings.repacked[machine.device])
        if results.has_views and bound.placement.dtype(program.dtype) != program.dtype:
            why = "they are converted from float32 one by one, so a later write to one is not seen in the other"
            program.report.skip("the memory that two values share across a graph break", why)
        if bound.fallback:
            program.report.skip("generated kernels", bound.fallback)
        remember(weights, CompiledGraph(program.report, program, bound.calls, bound.slowed))
        instance.variants.append(variant := _Variant(graph.constants(args), bound, lean(bound.forward), results))
        return variant


def _forget(runner: weakref.ref[Runner], key: tuple[int, ...]) -> None:
    if found := runner():
        found._instances.pop(key, None)


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
