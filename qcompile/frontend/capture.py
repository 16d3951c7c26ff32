"""Capture a model as a program, with `torch.export`."""

import io
import linecache
import os
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import OutputKind

from qcompile.errors import QCompileError, first_line
from qcompile.frontend.attributes import LIBRARIES, package_of, public_names
from qcompile.frontend.calls import (
    call_by_name,
    call_on_tokens,
    example_tokens,
    forward_parameters,
    is_language_model,
    limits_of,
    named_arguments,
    on_example,
    positional_names,
    without_cache,
)
from qcompile.frontend.effects import effect_of
from qcompile.frontend.exported import axis_of, condition_of, import_graph, is_models_own, origin_of, size_of
from qcompile.frontend.loops import EveryExpert, stopped_at_a_loop
from qcompile.frontend.masks import drop_uniform_masks
from qcompile.frontend.nested import clear_padding
from qcompile.frontend.repeats import copying_repeats
from qcompile.frontend.scans import swapping_scans
from qcompile.frontend.size_budget import FixedLengthError, SizeBudgetError, dynamic_length, size_budget
from qcompile.frontend.state import (
    constants_of,
    evaluating,
    float_type,
    is_sparse,
    is_streamed,
    traceable,
    use_constants,
)
from qcompile.ir.language import TOKEN_INPUTS
from qcompile.ir.ops import aten
from qcompile.ir.program import Program, Size
from qcompile.ir.signature import Input, Kind, Signature, Structure, flatten
from qcompile.system import torch_private
from qcompile.system.libraries import output_name
from qcompile.system.torch_private import HigherOrderOperator, OpOverload, assume, schema_of

_SPARSE = "The model uses a sparse tensor, which a graph cannot hold."


class CaptureError(QCompileError):
    """The model runs, but is not one graph of ops that qcompile can hold."""

    def __init__(self, cause: str, modules: Sequence[nn.Module] = ()) -> None:
        super().__init__(cause)
        self.modules = modules  # those that were running at the line that stopped the trace


@dataclass(frozen=True)
class Captured:
    """A program, with an example and the original model's outputs on it."""

    program: Program
    inputs: list[Tensor]
    outputs: list[Tensor]
    gaps: tuple[str, ...] = ()  # the calls that the model takes and its program refuses, as the proof found them
    unproved: float = 0.0  # the share of the graph that a dry run left out of the proof


def _flattened(value: object) -> tuple[Structure, list[Tensor]]:
    try:
        return flatten(value)
    except QCompileError as error:
        raise CaptureError(str(error)) from None


class _Flat(nn.Module):
    """The model as a function from a list of tensors to another, so that export sees none of its containers."""

    def __init__(self, model: nn.Module, arguments: Structure, invoke: Callable[[dict[str, Any]], object]) -> None:
        super().__init__()
        self.model = model
        self.call = lambda tensors: _flattened(invoke(arguments.fill(iter(tensors))))
        self.runs_every_expert = False

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        _generate_no_code()
        with copying_repeats(), EveryExpert() if self.runs_every_expert else nullcontext():
            return self.call(tensors)[1]


def _generate_no_code() -> None:
    """Export would write and compile the graph's Python after each of its passes, and never run it."""
    if mode := torch_private.proxy_mode():
        (empty := fx.Graph()).output(None)
        vars(mode.tracer.graph)["python_code"] = empty.python_code


def capture_empty_language_model(model: Any) -> Program:
    """Capture `(input_ids, attention_mask, position_ids) -> logits`, with no cache: the runtime derives its own.

    The model is not run, so a transformers model needs no real weights.
    """
    named = dict(zip(TOKEN_INPUTS, example_tokens(model), strict=True))
    classes: list[type] = []
    invoke = partial(_logits, model, classes=classes)
    program = _capture(model, TOKEN_INPUTS, named, invoke, None, Structure(Kind.TENSOR)).program
    if isinstance(program.signature.inputs[0].shape[1], int):
        raise CaptureError("torch.export fixes this model's length at the example's.", [model])
    own = positional_names(model, 0)
    positional = tuple(own) if len(own) > 1 and own[0] == TOKEN_INPUTS[0] else TOKEN_INPUTS
    result = Structure(Kind.TENSOR, class_name=output_name(classes[-1], or_base=False))
    program.signature = replace(
        program.signature, positional=positional, language_model=limits_of(model), result=result
    )
    return program


def language_example(model: Any) -> tuple[list[Tensor], list[Tensor]]:
    """Example inputs for a language model's program, and the model's logits on them."""
    inputs = example_tokens(model)
    named = dict(zip(TOKEN_INPUTS, _copies(inputs), strict=True))
    with torch.no_grad(), evaluating(model), on_example(named):
        return inputs, [_logits(model, named)]


def _defaulted(model: nn.Module) -> tuple[str, ...]:
    """The parameters whose default is not `None`. transformers' models have none: there `None` means the default."""
    parameters = () if is_transformers(model) else forward_parameters(model).values()
    return tuple(x.name for x in parameters if x.default is not None and x.default is not x.empty)


def _logits(model: nn.Module, tokens: dict[str, Any], classes: list[type] | None = None) -> Tensor:
    """Call a language model, and add the class of its output to `classes`."""
    for tensor in tokens.values():  # tells export that the three inputs share their sizes
        assume(tensor.shape[0] == tokens["input_ids"].shape[0])
        assume(tensor.shape[1] == tokens["input_ids"].shape[1])
    if type(ids := tokens["input_ids"]) is not Tensor and isinstance(ids.shape[1], int):  # in a second export
        raise FixedLengthError("its forward pass")
    output = _at_any_length(model, partial(call_on_tokens, model, use_cache=False), tokens)
    if classes is not None:
        classes.append(type(output))
    return output.logits


def _at_any_length(model: nn.Module, invoke: Callable[[dict[str, Any]], Any], tokens: dict[str, Any]) -> Any:
    """Call a language model on text, for which a graph of one length would be of no use."""
    with dynamic_length(model, tokens["input_ids"].shape[-1]):
        return invoke(tokens)


def capture_module(
    model: nn.Module,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    dynamic_shapes: Any = None,
    *,
    enlarge: bool = True,
) -> Captured:
    """Capture `model(*args, **kwargs)`. Every size that the code does not fix stays dynamic, unless told otherwise.

    Export fixes each size of 1. So `enlarge` repeats an example's batch or length of 1, where the model allows.
    """
    invoke = partial(call_by_name, model, len(args), **without_cache(model))
    named = named_arguments(model, args, kwargs)
    tensors = {name for name, value in named.items() if isinstance(value, Tensor)}
    if is_language_model(model) and "input_ids" in tensors and tensors <= set(TOKEN_INPUTS):
        invoke = partial(_at_any_length, model, invoke)
    return _capture(model, positional_names(model, len(args)), named, invoke, dynamic_shapes, enlarge=enlarge)


def _capture(
    model: nn.Module,
    positional: Sequence[str],
    named: dict[str, Any],
    invoke: Callable[[dict[str, Any]], object],
    dynamic_shapes: Any,
    result: Structure | None = None,
    enlarge: bool = False,
) -> Captured:
    """Export `invoke(named)`. The model first runs on the example, unless the structure of its `result` is given."""
    arguments, example = _flattened(named)
    names = [name for name, value in named.items() for _ in flatten(value)[1]]
    flat = _Flat(model, arguments, invoke)
    if any(map(is_sparse, example)):
        raise CaptureError(_SPARSE)
    with torch.no_grad(), evaluating(model):
        outputs: list[Tensor] = []
        if not is_transformers(model) and not (result and is_streamed(model)):
            result, outputs = _run_without_effects(model, lambda: arguments.fill(iter(_copies(example))), invoke)
        elif result is None:
            with on_example(named):
                result, outputs = flat.call(_copies(example))

        def program_of(export: Callable[..., ExportedProgram], *given: Any) -> Program:
            with traceable(model), clear_padding(model), swapping_scans(model) as swaps:
                graph = import_graph(exported := export(flat, *given), model)
            for swap in (swap for swap in swaps if not swap.holds()):
                raise CaptureError(f"The model's {swap.name} gives other values than qcompile's scan.", [model])
            types = [node.meta["type"] for node in graph.find_nodes(op="placeholder")]
            shapes = (tuple(axis_of(size, exported) for size in found.shape) for found in types)
            inputs = tuple(map(Input, names, shapes, (found.dtype for found in types)))
            signature = Signature(tuple(positional), arguments, inputs, result, attributes=public_names(model))
            program = Program(graph, replace(signature, defaulted=_defaulted(model)), float_type(model))
            drop_uniform_masks(program)
            use_constants(program, constants_of(model))
            if exported.graph_signature.user_inputs_to_mutate:
                program.report.skip("writing to the first argument", "the result is the same, and the argument is kept")
            return program

        if dynamic_shapes is not None:
            program = program_of(_export, _copies(example), _flat_dynamic_shapes(named, dynamic_shapes))
        else:
            program = program_of(_export_dynamic, _enlarged(flat, example) if enlarge else example)
            if not program.signature.accepts(example):  # a size of 1 was there to be broadcast
                program = program_of(_export_dynamic, example)

    for spec in program.signature.inputs:
        if spec.shape and isinstance(spec.shape[0], int):
            program.report.skip(f"a dynamic batch for {spec.name}", f"its first axis is fixed at {spec.shape[0]}")
    return Captured(program, example, outputs)


def _enlarged(flat: _Flat, example: list[Tensor]) -> list[Tensor]:
    for axis, copies in enumerate((2, 3)):
        larger = [torch.cat([x] * copies, axis) if x.ndim > axis and x.shape[axis] == 1 else x for x in example]
        if any(x is not y for x, y in zip(example, larger, strict=True)):
            with suppress(RuntimeError, ValueError, AssertionError, IndexError):  # as for an image with one channel
                flat.call(_copies(larger))
                example = larger
    return example


def is_transformers(model: nn.Module) -> bool:
    """Whether all of the model's code is transformers' or torch's, which is trusted to keep no state between calls."""
    return package_of(type(model)) == "transformers" and all(package_of(type(x)) in LIBRARIES for x in model.modules())


def _run_without_effects(
    model: nn.Module, arguments: Callable[[], dict[str, Any]], invoke: Callable[[dict[str, Any]], object]
) -> tuple[Structure, list[Tensor]]:
    """Run the model, and refuse any side effect except a write to its first argument, as by `ReLU(inplace=True)`."""
    results: list[Structure] = []

    def call(named: dict[str, Any]) -> list[Tensor]:
        named = named | {name: x.clone() for name, x in list(named.items())[:1] if isinstance(x, Tensor)}
        with on_example(named):
            result, outputs = _flattened(invoke(named))
        results.append(result)
        return outputs

    effect, outputs = effect_of(model, arguments, call)
    if effect:
        raise CaptureError(effect)
    return results[0], outputs


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x.detach().clone(memory_format=torch.contiguous_format) for x in tensors]


def _export_dynamic(flat: _Flat, example: Sequence[Tensor]) -> ExportedProgram:
    """Export with every size dynamic, except a picture's height and width if tracing those would take too long."""
    try:
        with size_budget(flat) if any(x.ndim > 3 for x in example) else nullcontext():
            exported = _export(flat, _copies(example), [_dynamic(x.shape) for x in example])
    except CaptureError as error:
        if not isinstance(error.__cause__, SizeBudgetError):
            raise
        return _export(flat, _copies(example), [_dynamic(x.shape[:1] if x.ndim > 3 else x.shape) for x in example])
    return _export(flat, _copies(example), dims) if (dims := _free_axes(exported)) else exported


def _free_axes(exported: ExportedProgram) -> list[Any] | None:
    """The axes to keep dynamic in a second export, if the graph asserts that some size has one value, or `None`."""
    fixed = set()
    for node in exported.graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
        condition = condition_of(node)
        if not isinstance(condition, sympy.Equality) or 0 in condition.args:
            continue
        clamps = (part for part in sympy.preorder_traversal(condition) if type(part).__name__ in ("Max", "Min"))
        if any(x.is_Add for clamp in clamps for x in clamp.args):
            continue  # a bound such as `length + max(0, 512 - length) == 512`, where a table is cut to the length
        if any(side.is_Integer for side in condition.args):
            fixed |= condition.free_symbols
        for ratio in (condition.lhs / condition.rhs, condition.rhs / condition.lhs):  # other sizes may cancel
            fixed |= {size} if (size := ratio.as_coeff_Mul()[1]).is_Symbol else set()
    names = exported.graph_signature.user_inputs
    shapes = [node.meta["val"].shape for node in exported.graph.find_nodes(op="placeholder") if node.name in names]
    return [_dynamic(shape, fixed) for shape in shapes] if fixed else None


def _dynamic(shape: torch.Size, fixed: Collection[Size] = ()) -> dict[int, Any]:
    return {axis: Dim.AUTO for axis, size in enumerate(shape) if size_of(size) not in (0, 1, *fixed)}


def _flat_dynamic_shapes(named: dict[str, Any], dynamic_shapes: Any) -> list[Any]:
    """Flatten `torch.export`'s `dynamic_shapes`, which is nested like the arguments, to one entry for each tensor."""

    def entries(value: Any, shapes: Any) -> list[Any]:
        if isinstance(value, Tensor):
            return [shapes]
        if shapes is None or not isinstance(value, Mapping | tuple | list):
            return [None] * len(flatten(value)[1])
        items = value if isinstance(value, Mapping) else dict(enumerate(value))
        if not isinstance(shapes, Mapping):
            shapes = dict(zip(items, shapes, strict=False))
        if unknown := shapes.keys() - items.keys():
            raise QCompileError(f"dynamic_shapes names {sorted(unknown)}, but the arguments are {list(items)}.")
        return [entry for key, item in items.items() for entry in entries(item, shapes.get(key))]

    return entries(named, dynamic_shapes)


def _export(flat: _Flat, example: list[Tensor], dims: list[Any]) -> ExportedProgram:
    """Export, and if a loop over a tensor stops that, try it as a loop over the chosen experts."""
    try:
        return _export_once(flat, example, dims)
    except CaptureError as error:
        if not flat.runs_every_expert and stopped_at_a_loop(error.__cause__):
            flat.runs_every_expert = True
            with suppress(CaptureError):  # the first error says more
                return _export_once(flat, example, dims)
        raise


def _export_once(flat: _Flat, example: list[Tensor], dims: list[Any]) -> ExportedProgram:
    try:
        # Where export fails, it prints the graph so far.
        with redirect_stderr(io.StringIO()), warnings.catch_warnings(), _leaving_nothing():
            warnings.filterwarnings("ignore", "The tensor attributes? ")  # `traceable` restores them
            exported = torch.export.export(
                flat, (example,), dynamic_shapes=(dims,), strict=False, prefer_deferred_runtime_asserts_over_guards=True
            )
        vars(exported.graph).pop("python_code", None)  # see `_generate_no_code`
        if not all(map(_is_pure, exported.graph.nodes)):
            exported.graph_module.recompile()
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about torch's own code
                exported = exported.run_decompositions({})  # decomposes nothing; removes mutation and autocast regions
    except Exception as error:
        raise _untraceable(error) from error
    for node in exported.graph.nodes:
        if node.users and isinstance(value := node.meta.get("val"), Tensor) and is_sparse(value):
            raise CaptureError(_SPARSE)
        if not _is_pure(node) or node.target is aten.as_strided.default:  # no pass keeps strides
            raise CaptureError(f"The model uses {node.target} ({origin_of(node)}), which qcompile cannot compile.")
    for spec in exported.graph_signature.output_specs:
        if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION):
            raise CaptureError(f"The model writes to its own {spec.target} as it runs, which a graph cannot do.")
    return exported


@contextmanager
def _leaving_nothing() -> Iterator[None]:
    """Free what export would keep for good: its whole graph, and the text of each source file on the stack."""
    known = set(linecache.cache)
    try:
        yield
    finally:
        torch_private.LAST_EXPORTED_NODES.clear()
        for file in [file for file in list(linecache.cache) if file not in known and os.path.isfile(file)]:
            linecache.cache.pop(file, None)


def _untraceable(error: Exception) -> QCompileError:
    frames = list(traceback.walk_tb(error.__traceback__))
    cause = f"{type(error).__name__}: {first_line(error):.160}".rstrip(".")
    if isinstance(error, torch_private.ExportUsageError) and not any(f.f_code.co_name == "forward" for f, _ in frames):
        return QCompileError(f"torch.export refuses dynamic_shapes ({cause}). Correct it, or leave it out.")
    own = [(frame.f_code.co_filename, line) for frame, line in frames if is_models_own(frame.f_code.co_filename)]
    places = [f" at {Path(file).name}:{line}, `{linecache.getline(file, line).strip()}`" for file, line in own[-1:]]
    modules = [module for frame, _ in frames if isinstance(module := frame.f_locals.get("self"), nn.Module)]
    if isinstance(error, FixedLengthError):
        return CaptureError(f"torch.export fixes this model's length at the example's, in {error}.", modules)
    return CaptureError(f"torch.export cannot capture the code{''.join(places)} ({cause}).", modules)


def _is_pure(node: fx.Node) -> bool:
    if isinstance(node.target, OpOverload):
        return not schema_of(node.target).is_mutable
    return not isinstance(node.target, HigherOrderOperator)
