"""Capture a model as a program, with `torch.export`."""

import inspect
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from qcompile.errors import QCompileError
from qcompile.ir.nodes import insert_constant, remove_dead
from qcompile.ir.ops import aten, qc
from qcompile.ir.program import Constant, Program, Size, TensorType
from qcompile.ir.signature import Axis, Input, Kind, LanguageModel, Signature, Structure, flatten
from qcompile.ir.unit_sizes import enlarged, refuse_special_ones

_TOKEN_INPUTS = ("input_ids", "attention_mask", "position_ids")
_OWN_OPS = {"transformers.grouped_mm_fallback.default": qc.grouped_mm.default}  # an artifact names no other library
_TRACING_CHECKS = (aten._assert_tensor_metadata.default, aten.sym_constrain_range_for_size.default)


class CaptureError(QCompileError):
    """The model runs, but is not one graph of ops that qcompile can hold."""


@dataclass(frozen=True)
class Captured:
    """A program, with an example and the original model's outputs on it."""

    program: Program
    inputs: list[Tensor]
    outputs: list[Tensor]


class _Flat(nn.Module):
    """The model as a function from tensors to tensors, so that export needs to know none of its containers."""

    def __init__(self, model: nn.Module, arguments: Structure, invoke: Callable[[dict[str, Any]], object]) -> None:
        super().__init__()
        self.model = model
        self.call = lambda tensors: flatten(invoke(arguments.fill(iter(tensors))))

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        return self.call(tensors)[1]


def is_language_model(model: nn.Module) -> bool:
    """Whether `model` has the calling convention of transformers' causal models."""
    config = getattr(model, "config", None)
    generates = hasattr(model, "can_generate") and model.can_generate()  # type: ignore[operator]
    return generates and model.main_input_name == "input_ids" and not getattr(config, "is_encoder_decoder", False)


def capture_language_model(model: Any) -> Captured:
    """Capture `(input_ids, attention_mask, position_ids) -> logits`, with no cache: the runtime derives its own."""
    return _capture_language_model(model, is_empty=False)


def capture_empty_language_model(model: Any) -> Program:
    """The same for a model whose parameters have shapes but no values. None of its matrices is multiplied."""
    return _capture_language_model(model, is_empty=True).program


def _capture_language_model(model: Any, is_empty: bool) -> Captured:
    vocabulary = model.get_input_embeddings().weight.shape[0]
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    accepted = inspect.signature(model.forward).parameters

    def invoke(tokens: dict[str, Any]) -> Tensor:
        for tensor in tokens.values():  # tells export that the three inputs share their sizes
            torch._check(tensor.shape[0] == tokens["input_ids"].shape[0])
            torch._check(tensor.shape[1] == tokens["input_ids"].shape[1])
        given = {name: tensor for name, tensor in tokens.items() if name in accepted}
        return model(**given, use_cache=False, return_dict=True).logits

    length = min(13, context or 13)
    ids = torch.randint(vocabulary, (2, length), generator=torch.Generator().manual_seed(0)).to(model.device)
    example = ids, torch.ones_like(ids), torch.arange(length, device=model.device).repeat(2, 1)
    named = dict(zip(_TOKEN_INPUTS, example, strict=True))
    captured = _capture(model, _TOKEN_INPUTS, named, invoke, None, Structure(Kind.TENSOR) if is_empty else None)
    program = captured.program
    limits = LanguageModel(vocabulary, context, "position_ids" in accepted and _positions_skip_padding(model, ids))
    program.signature = replace(program.signature, language_model=limits)
    if isinstance(program.signature.inputs[0].shape[1], int):
        raise QCompileError(
            "torch.export fixes this model's length at the example's, so it could not generate. To compile it for one "
            "length alone, pass example_inputs and dynamic_shapes."
        )
    return captured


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

    with _evaluating(model), ExitStack() as hooks, suppress(_Reached):
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(watch, with_kwargs=True))
        model(input_ids=ids[:1], attention_mask=mask, use_cache=False, return_dict=True)
    rows = [x[mask.bool()] for x in handed if isinstance(x, Tensor) and x.shape == mask.shape]
    return not mask.all() and any(bool((row.long().diff() == 1).all()) for row in rows)


def capture_module(
    model: nn.Module, args: Sequence[object], kwargs: Mapping[str, object], dynamic_shapes: Any = None
) -> Captured:
    """Capture `model(*args, **kwargs)`. Every size that the code does not fix stays dynamic, unless told otherwise."""
    parameters = inspect.signature(model.forward).parameters
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    positional = [name for name, parameter in parameters.items() if parameter.kind in kinds]
    positional += [f"args[{index}]" for index in range(len(args) - len(positional))]
    by_position = positional[: len(args)]
    settings = {"use_cache": False} if "use_cache" in parameters and hasattr(model, "config") else {}

    def invoke(named: dict[str, Any]) -> object:
        keywords = {name: value for name, value in named.items() if name not in by_position}
        return model(*(named[name] for name in by_position), **settings | keywords)

    named = dict(zip(by_position, args, strict=True)) | dict(kwargs)
    return _capture(model, positional, named, invoke, dynamic_shapes)


def _capture(
    model: nn.Module,
    positional: Sequence[str],
    named: dict[str, Any],
    invoke: Callable[[dict[str, Any]], object],
    dynamic_shapes: Any,
    result: Structure | None = None,
) -> Captured:
    """The model is run on the example first, unless its `result` is known."""
    arguments, example = flatten(named)
    names = [name for name, value in named.items() for _ in flatten(value)[1]]
    flat = _Flat(model, arguments, invoke)
    with torch.no_grad(), _evaluating(model):
        try:
            result, outputs = (result, []) if result else flat.call(_fresh(example))
        except QCompileError:
            raise
        except Exception as error:
            shapes = ", ".join(f"{name}: {list(x.shape)} {x.dtype}" for name, x in zip(names, example, strict=True))
            raise QCompileError(
                f"The model itself fails on the example ({shapes}): {error}. Pass inputs that it accepts."
            ) from error

        def program_of(exported: ExportedProgram) -> Program:
            graph = _import_graph(exported, model)
            types = [node.meta["type"] for node in graph.find_nodes(op="placeholder")]
            shapes = (tuple(_axis(size, exported) for size in found.shape) for found in types)
            inputs = tuple(map(Input, names, shapes, (found.dtype for found in types)))
            return Program(graph, Signature(tuple(positional), arguments, inputs, result), _float_type(model))

        def original(tensors: Sequence[Tensor]) -> list[Tensor]:
            return flat.call(_fresh(tensors))[1]

        if dynamic_shapes is not None:
            program = program_of(_export(flat, _fresh(example), _flat_dynamic_shapes(named, dynamic_shapes)))
        else:
            program = program_of(_export_freely(flat, enlarged(original, example)))
            if not program.signature.accepts(example):  # a size of 1 was there to be broadcast
                program = program_of(_export_freely(flat, example))
            if tuple(positional) != _TOKEN_INPUTS:
                refuse_special_ones(program, original, example)

    for spec in program.signature.inputs:
        if spec.shape and isinstance(spec.shape[0], int):
            program.report.skip(f"a dynamic batch for {spec.name}", f"its first axis is fixed at {spec.shape[0]}")
    return Captured(program, example, outputs)


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _fresh(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x.detach().clone(memory_format=torch.contiguous_format) for x in tensors]


def _export_freely(flat: _Flat, example: Sequence[Tensor]) -> ExportedProgram:
    exported = _export(flat, _fresh(example), [_dynamic(x.shape) for x in example])
    return _export(flat, _fresh(example), dims) if (dims := _free_axes(exported)) else exported


def _free_axes(exported: ExportedProgram) -> list[Any] | None:
    """If the graph only asserts that some sizes have one value, such as a layer's width, the axes that are left."""
    fixed = set()
    for node in exported.graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
        condition = _condition(node)
        if isinstance(condition, sympy.Equality) and any(side.is_Integer and side != 0 for side in condition.args):
            fixed |= condition.free_symbols
    names = exported.graph_signature.user_inputs
    shapes = [node.meta["val"].shape for node in exported.graph.find_nodes(op="placeholder") if node.name in names]
    return [_dynamic(shape, fixed) for shape in shapes] if fixed else None


def _dynamic(shape: torch.Size, fixed: Collection[Size] = ()) -> dict[int, Any]:
    return {axis: Dim.AUTO for axis, size in enumerate(shape) if _size(size) not in (0, 1, *fixed)}


def _condition(assertion: fx.Node) -> Any:
    return _size(assertion.args[0].meta["val"]) if isinstance(assertion.args[0], fx.Node) else True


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
        exported = torch.export.export(
            flat, (example,), dynamic_shapes=(dims,), strict=False, prefer_deferred_runtime_asserts_over_guards=True
        )
        if not all(map(_is_plain, exported.graph.nodes)):
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about torch's own code
                exported = exported.run_decompositions({})  # decomposes nothing; removes mutation and autocast regions
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise CaptureError(
            f"torch.export cannot capture this model: {type(error).__name__}: {cause}. Code that branches on a "
            "tensor's value is the usual cause; compile the submodules on either side of it."
        ) from error
    for node in exported.graph.nodes:
        if not _is_plain(node) or node.target is aten.as_strided.default:  # no pass keeps strides
            raise CaptureError(f"The model uses {node.target} ({_origin(node)}), which qcompile cannot compile.")
    for spec in exported.graph_signature.output_specs:
        if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION):
            raise QCompileError(f"The model writes to its own {spec.target} as it runs. Only stateless models compile.")
    return exported


def _is_plain(node: fx.Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        return not node.target._schema.is_mutable
    return not isinstance(node.target, torch._ops.HigherOrderOperator)


def _import_graph(exported: ExportedProgram, model: nn.Module) -> fx.Graph:
    """Copy the graph with qcompile's own metadata, and with a node for each use of a constant, just ahead of it."""
    aliases: dict[Hashable, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases[_memory(parameter)].append(name)
    stored = exported.state_dict | exported.constants
    shared: dict[Hashable, Constant] = {}
    constants: dict[str, tuple[Constant, list[str]]] = {}
    for spec in exported.graph_signature.input_specs:
        if spec.kind is not InputKind.USER_INPUT:
            tensor = stored[str(spec.target)]
            assert isinstance(tensor, Tensor)
            constant = shared.setdefault(_memory(tensor), Constant(Constant.of(tensor).type, tensor.detach().cpu))
            names = aliases.get(_memory(tensor)) or [str(spec.target).removeprefix("model.")]
            constants[spec.arg.name] = constant, names

    graph = fx.Graph()
    end = graph.output(())
    copies: dict[fx.Node, fx.Node] = {}

    def operand(source: fx.Node, user: fx.Node) -> fx.Node:
        if source.name not in constants:
            return copies[source]
        constant, names = constants[source.name]
        own = [name for name in names if name.rpartition(".")[0] == _module(user)]  # a tied weight has several
        return insert_constant(end, (own or names)[0], constant)

    for node in exported.graph.nodes:
        if node.name in constants or _is_tracing_check(node):
            continue
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: operand(source, node))  # noqa: B023
        if node.op == "output":
            specs = zip(exported.graph_signature.output_specs, args[0], strict=True)  # type: ignore[arg-type]
            end.args = (tuple(value for spec, value in specs if spec.kind is OutputKind.USER_OUTPUT),)
            continue
        with graph.inserting_before(end):
            is_input, target = node.op == "placeholder", _OWN_OPS.get(str(node.target), node.target)
            copy = graph.placeholder(f"x{len(copies)}") if is_input else graph.call_function(target, args, kwargs)
        copy.meta["origin"] = _origin(node)
        value = node.meta.get("val")
        if isinstance(value, Tensor):
            copy.meta["type"] = TensorType(tuple(map(_size, value.shape)), value.dtype)
        elif isinstance(value, torch.SymInt | torch.SymBool | int):
            copy.meta["size"] = _size(value)
        copies[node] = copy
    remove_dead(graph)
    return graph


def _memory(tensor: Tensor) -> Hashable:
    """What tied tensors share, even when they are distinct objects or have no data."""
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _is_tracing_check(node: fx.Node) -> bool:
    """Whether an assertion holds something that only tracing needed, or that the signature already checks."""
    if node.target is not aten._assert_scalar.default:
        return node.target in _TRACING_CHECKS
    condition = _condition(node)
    if isinstance(condition, sympy.Equality):
        return condition.lhs.is_Symbol and condition.rhs.is_Symbol
    # Export asks `size != n` to tell a view from a copy, which gives the same values either way. Whether a size is a
    # multiple of some number is the model's own question.
    if isinstance(condition, sympy.Unequality):
        return not any(type(part).__name__.endswith("Mod") and part.args[1].is_Integer for part in condition.args)
    return not isinstance(condition, sympy.core.relational.Relational)


def _size(size: Any) -> Size:
    expression = size if isinstance(size, int) else size.node.expr
    return int(expression) if getattr(expression, "is_Integer", False) else expression


def _axis(size: Size, exported: ExportedProgram) -> int | Axis:
    if isinstance(size, int):
        return size
    bounds = exported.range_constraints.get(size)
    if bounds is None:
        return Axis(str(size))
    # Export assumes that a dynamic size is at least 2, which is not a condition of the model's.
    low = int(bounds.lower) if bounds.lower > 2 else 0
    return Axis(str(size), low, int(bounds.upper) if bounds.upper.is_Integer else None)


def _module(node: fx.Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return paths[-1].partition(".")[2] if paths else ""


def _origin(node: fx.Node) -> str:
    frames = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
    library = str(Path(torch.__file__).parent)
    lines = [f"{Path(file).name}:{line}" for file, line in frames if not file.startswith((library, __file__))]
    return ", ".join(filter(None, [_module(node), *lines[-1:]]))


def _float_type(model: nn.Module) -> torch.dtype:
    """The dtype that most of the parameters have."""
    counts: Counter[torch.dtype] = Counter({torch.float32: 0})
    for parameter in model.parameters():
        if parameter.is_floating_point():
            counts[parameter.dtype] += parameter.numel()
    return counts.most_common(1)[0][0]
