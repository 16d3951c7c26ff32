"""Capture a model as a program, with `torch.export`."""

import inspect
import io
import linecache
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.utils._pytree import tree_leaves

from qcompile.errors import QCompileError, first_line
from qcompile.ir.attributes import LIBRARIES, package_of
from qcompile.ir.effects import effect_of
from qcompile.ir.exported import axis_of, condition_of, import_graph, is_models_own, origin_of, size_of
from qcompile.ir.ops import aten
from qcompile.ir.program import Program, Size
from qcompile.ir.signature import Input, Kind, LanguageModel, Signature, Structure, flatten
from qcompile.ir.state import constants_of, evaluating, float_type, is_sparse, is_streamed, traceable, use_constants
from qcompile.ir.unit_sizes import enlarged, refuse_special_ones

TOKEN_INPUTS = ("input_ids", "attention_mask", "position_ids")
_SPARSE = "The model uses a sparse tensor, which a graph cannot hold."


class CaptureError(QCompileError):
    """The model runs, but is not one graph of ops that qcompile can hold."""

    def __init__(self, cause: str, modules: Sequence[nn.Module] = ()) -> None:
        super().__init__(cause)
        self.modules = modules  # those that were running at the line in the way


@dataclass(frozen=True)
class Captured:
    """A program, with an example and the original model's outputs on it."""

    program: Program
    inputs: list[Tensor]
    outputs: list[Tensor]


def _flattened(value: object) -> tuple[Structure, list[Tensor]]:
    try:
        return flatten(value)
    except QCompileError as error:
        raise CaptureError(str(error)) from None


class _Flat(nn.Module):
    """The model as a function from tensors to tensors, so that export needs to know none of its containers."""

    def __init__(self, model: nn.Module, arguments: Structure, invoke: Callable[[dict[str, Any]], object]) -> None:
        super().__init__()
        self.model = model
        self.call = lambda tensors: _flattened(invoke(arguments.fill(iter(tensors))))

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        return self.call(tensors)[1]


def is_language_model(model: nn.Module) -> bool:
    """Whether `model` has the calling convention of transformers' causal models."""
    config = getattr(model, "config", None)
    generates = hasattr(model, "can_generate") and model.can_generate()  # type: ignore[operator]
    return generates and model.main_input_name == "input_ids" and not getattr(config, "is_encoder_decoder", False)


def capture_language_model(model: Any) -> Captured:
    """Capture `(input_ids, attention_mask, position_ids) -> logits`, with no cache: the runtime derives its own."""
    return Captured(capture_empty_language_model(model), *language_example(model))


def capture_empty_language_model(model: Any) -> Program:
    """The same with no example. If all of its code is transformers', no matrix is multiplied or needs its values."""
    named = dict(zip(TOKEN_INPUTS, example_tokens(model), strict=True))
    program = _capture(model, TOKEN_INPUTS, named, partial(_logits, model), None, Structure(Kind.TENSOR)).program
    if isinstance(program.signature.inputs[0].shape[1], int):
        raise CaptureError("torch.export fixes this model's length at the example's.", [model])
    skips = "position_ids" in _accepted(model) and _positions_skip_padding(model, named["input_ids"])
    limits = replace(limits_of(model), positions_skip_padding=skips)
    program.signature = replace(program.signature, language_model=limits)
    return program


def limits_of(model: Any) -> LanguageModel:
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return LanguageModel(model.get_input_embeddings().weight.shape[0], context)


def example_tokens(model: Any) -> list[Tensor]:
    limits = limits_of(model)
    length = min(13, limits.context or 13)
    ids = torch.randint(limits.vocabulary, (2, length), generator=torch.Generator().manual_seed(0)).to(model.device)
    return [ids, torch.ones_like(ids), torch.arange(length, device=model.device).repeat(2, 1)]


def language_example(model: Any) -> tuple[list[Tensor], list[Tensor]]:
    """Inputs for a language model's program, and what the model gives on them."""
    inputs = example_tokens(model)
    named = dict(zip(TOKEN_INPUTS, _fresh(inputs), strict=True))
    with torch.no_grad(), evaluating(model), on_example(named):
        return inputs, [_logits(model, named)]


def _accepted(model: nn.Module) -> Collection[str]:
    return inspect.signature(model.forward).parameters


def _logits(model: nn.Module, tokens: dict[str, Any]) -> Tensor:
    for tensor in tokens.values():  # tells export that the three inputs share their sizes
        torch._check(tensor.shape[0] == tokens["input_ids"].shape[0])
        torch._check(tensor.shape[1] == tokens["input_ids"].shape[1])
    given = {name: tensor for name, tensor in tokens.items() if name in _accepted(model)}
    return model(**given, use_cache=False, return_dict=True).logits


@contextmanager
def on_example(named: Mapping[str, object]) -> Iterator[None]:
    """Blames the arguments for an error of the model's own."""
    try:
        yield
    except QCompileError:
        raise
    except Exception as error:
        tensors = ((name, x) for name, value in named.items() for x in tree_leaves(value) if isinstance(x, Tensor))
        shapes = ", ".join(f"{name}: {list(x.shape)} {x.dtype}" for name, x in tensors)
        raise QCompileError(
            f"The model itself fails on the example ({shapes}): {error}. Pass inputs that it accepts."
        ) from error


class _Reached(Exception):
    """Ends a run that has shown what it was for."""


@torch.no_grad()
def _positions_skip_padding(model: Any, ids: Tensor) -> bool:
    """Which positions the model assumes when it is given none. A gap in the mask tells the two conventions apart.

    The run ends at the first linear. By then, the positions have been handed to some submodule.
    """
    mask = torch.ones_like(ids[:1])
    mask[:, 1:-1:2] = 0
    handed: list[Any] = []

    def watch(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        handed.extend((*args, *kwargs.values()))
        if not isinstance(module, nn.Embedding) and any(x.ndim > 1 for x in module.parameters(recurse=False)):
            raise _Reached

    with evaluating(model), ExitStack() as hooks, suppress(_Reached):
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(watch, with_kwargs=True))
        model(input_ids=ids[:1], attention_mask=mask, use_cache=False, return_dict=True)
    rows = [x[mask.bool()] for x in handed if isinstance(x, Tensor) and x.shape == mask.shape]
    return not mask.all() and any(bool((row.long().diff() == 1).all()) for row in rows)


def named_arguments(model: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
    return dict(zip(_positional(model, len(args)), args, strict=False)) | dict(kwargs)


def _positional(model: nn.Module, count: int) -> list[str]:
    """The names that at least `count` positional arguments take."""
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    names = [name for name, parameter in inspect.signature(model.forward).parameters.items() if parameter.kind in kinds]
    return names + [f"args[{index}]" for index in range(count - len(names))]


def capture_module(
    model: nn.Module, args: Sequence[object], kwargs: Mapping[str, object], dynamic_shapes: Any = None
) -> Captured:
    """Capture `model(*args, **kwargs)`. Every size that the code does not fix stays dynamic, unless told otherwise."""
    positional = _positional(model, len(args))
    by_position = positional[: len(args)]
    settings = {"use_cache": False} if "use_cache" in _accepted(model) and hasattr(model, "config") else {}

    def invoke(named: dict[str, Any]) -> object:
        keywords = {name: value for name, value in named.items() if name not in by_position}
        return model(*(named[name] for name in by_position), **settings | keywords)

    return _capture(model, positional, named_arguments(model, args, kwargs), invoke, dynamic_shapes)


def _capture(
    model: nn.Module,
    positional: Sequence[str],
    named: dict[str, Any],
    invoke: Callable[[dict[str, Any]], object],
    dynamic_shapes: Any,
    result: Structure | None = None,
) -> Captured:
    """The model is run on the example first, unless its `result` is known."""
    arguments, example = _flattened(named)
    names = [name for name, value in named.items() for _ in flatten(value)[1]]
    flat = _Flat(model, arguments, invoke)
    if any(map(is_sparse, example)):
        raise CaptureError(_SPARSE)
    with torch.no_grad(), evaluating(model):
        outputs: list[Tensor] = []
        if not _is_transformers(model) and not (result and is_streamed(model)):
            result, outputs = _run_without_effects(model, lambda: arguments.fill(iter(_fresh(example))), invoke)
        elif result is None:
            with on_example(named):
                result, outputs = flat.call(_fresh(example))

        def program_of(export: Callable[..., ExportedProgram], *given: Any) -> Program:
            with traceable(model):
                graph = import_graph(exported := export(flat, *given), model)
            types = [node.meta["type"] for node in graph.find_nodes(op="placeholder")]
            shapes = (tuple(axis_of(size, exported) for size in found.shape) for found in types)
            inputs = tuple(map(Input, names, shapes, (found.dtype for found in types)))
            program = Program(graph, Signature(tuple(positional), arguments, inputs, result), float_type(model))
            use_constants(program, constants_of(model))
            if exported.graph_signature.user_inputs_to_mutate:
                program.report.skip("writing to the first argument", "the result is the same, and the argument is kept")
            return program

        def original(tensors: Sequence[Tensor]) -> list[Tensor]:
            return flat.call(_fresh(tensors))[1]

        if dynamic_shapes is not None:
            program = program_of(_export, _fresh(example), _flat_dynamic_shapes(named, dynamic_shapes))
        else:
            program = program_of(_export_freely, enlarged(original, example))
            if not program.signature.accepts(example):  # a size of 1 was there to be broadcast
                program = program_of(_export_freely, example)
            if tuple(positional) != TOKEN_INPUTS:
                refuse_special_ones(program, original, example)

    for spec in program.signature.inputs:
        if spec.shape and isinstance(spec.shape[0], int):
            program.report.skip(f"a dynamic batch for {spec.name}", f"its first axis is fixed at {spec.shape[0]}")
    return Captured(program, example, outputs)


def _is_transformers(model: nn.Module) -> bool:
    """What such a model assigns as it runs, such as RoPE's frequencies, is no state."""
    return package_of(type(model)) == "transformers" and all(package_of(type(x)) in LIBRARIES for x in model.modules())


def _run_without_effects(
    model: nn.Module, arguments: Callable[[], dict[str, Any]], invoke: Callable[[dict[str, Any]], object]
) -> tuple[Structure, list[Tensor]]:
    """A first argument that is overwritten, as by `ReLU(inplace=True)`, is scratch space and no state."""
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


def _fresh(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x.detach().clone(memory_format=torch.contiguous_format) for x in tensors]


def _export_freely(flat: _Flat, example: Sequence[Tensor]) -> ExportedProgram:
    exported = _export(flat, _fresh(example), [_dynamic(x.shape) for x in example])
    return _export(flat, _fresh(example), dims) if (dims := _free_axes(exported)) else exported


def _free_axes(exported: ExportedProgram) -> list[Any] | None:
    """If the graph only asserts that some sizes have one value, such as a layer's width, the axes that are left."""
    fixed = set()
    for node in exported.graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
        condition = condition_of(node)
        if not isinstance(condition, sympy.Equality) or 0 in condition.args:
            continue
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
    """`torch.export`'s `dynamic_shapes`, which is nested like the arguments, as one entry for each tensor."""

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
    try:
        with redirect_stderr(io.StringIO()):  # where it fails, it prints the whole graph so far
            exported = torch.export.export(
                flat, (example,), dynamic_shapes=(dims,), strict=False, prefer_deferred_runtime_asserts_over_guards=True
            )
        if not all(map(_is_plain, exported.graph.nodes)):
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about torch's own code
                exported = exported.run_decompositions({})  # decomposes nothing; removes mutation and autocast regions
    except Exception as error:
        raise _untraceable(error) from error
    for node in exported.graph.nodes:
        if node.users and isinstance(value := node.meta.get("val"), Tensor) and is_sparse(value):
            raise CaptureError(_SPARSE)
        if not _is_plain(node) or node.target is aten.as_strided.default:  # no pass keeps strides
            raise CaptureError(f"The model uses {node.target} ({origin_of(node)}), which qcompile cannot compile.")
    for spec in exported.graph_signature.output_specs:
        if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION):
            raise CaptureError(f"The model writes to its own {spec.target} as it runs, which a graph cannot do.")
    return exported


def _untraceable(error: Exception) -> QCompileError:
    frames = list(traceback.walk_tb(error.__traceback__))
    cause = f"{type(error).__name__}: {first_line(error):.160}".rstrip(".")
    if isinstance(error, torch._dynamo.exc.UserError) and not any(f.f_code.co_name == "forward" for f, _ in frames):
        return QCompileError(f"torch.export refuses dynamic_shapes ({cause}). Correct it, or leave it out.")
    own = [(frame.f_code.co_filename, line) for frame, line in frames if is_models_own(frame.f_code.co_filename)]
    places = [f" at {Path(file).name}:{line}, `{linecache.getline(file, line).strip()}`" for file, line in own[-1:]]
    modules = [module for frame, _ in frames if isinstance(module := frame.f_locals.get("self"), nn.Module)]
    return CaptureError(f"torch.export cannot capture the code{''.join(places)} ({cause}).", modules)


def _is_plain(node: fx.Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        return not node.target._schema.is_mutable
    return not isinstance(node.target, torch._ops.HigherOrderOperator)
