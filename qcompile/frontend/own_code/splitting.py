"""Choose the submodules and weights that become units, in a model that keeps its own code."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from qcompile.calibration.samples import Sample
from qcompile.errors import QCompileError
from qcompile.frontend.attributes import Attributes
from qcompile.frontend.calls import example_tokens, on_example
from qcompile.frontend.capture import CaptureError
from qcompile.frontend.example import Call
from qcompile.frontend.media import takes_media
from qcompile.frontend.own_code.copies import copy_with, eager_mode
from qcompile.frontend.own_code.outside_values import outside_value
from qcompile.frontend.own_code.units import Unit, convolution_unit, weight_unit
from qcompile.frontend.own_code.usage import FirstUse, Usage, is_matrix, is_weight, products_alone, record_usage
from qcompile.frontend.proof.modules import proved_module
from qcompile.frontend.state import evaluating, float_type, use_constants
from qcompile.ir.language import TOKEN_INPUTS
from qcompile.ir.nodes import layers_of, weight_of
from qcompile.ir.ops import EMBEDDINGS
from qcompile.ir.program import Constant, constant_of, shape_of
from qcompile.ir.signature import flatten
from qcompile.ir.split_model import names_of
from qcompile.ir.weights import matrices_of
from qcompile.passes.order import Example, run_canonicalize
from qcompile.passes.totals import NOTABLE
from qcompile.report import Report
from qcompile.system.torch_private import forward_hooks


def split_into_units(
    model: nn.Module,
    example: Call | None,
    samples: Sequence[Sample],
    constants: Mapping[str, Constant],
    failed: Sequence[nn.Module],
    report: Report,
) -> list[Unit]:
    """Capture the parts, and make a unit of each other weight that is multiplied or looked up.

    Args:
        example: the call to run, or `None` for a language model.
        samples: more calls, which may use other weights. For a language model, those with pictures or sound.
        failed: the modules that capture has already failed on.
    """
    names, parameters, dtype = names_of(constants), _parameters(model, constants), float_type(model)
    others = (Call(*sample.call_of(model)) for sample in samples)
    if (call := example or next(others, None)) is None:
        call = Call((), dict(zip(TOKEN_INPUTS[:2], example_tokens(model), strict=False), use_cache=True))
    try:
        usage = record_usage(model, constants, parameters, call, others)
    except QCompileError as error:
        if example or not error.__cause__ or samples:
            raise
        raise QCompileError(
            f"The model fails on text alone: {error.__cause__!s:.200}. Pass example_kwargs that it accepts."
        ) from error
    unchanged = parameters - usage.written.keys()
    with eager_mode():
        plain = copy_with(model, lambda name, x: x if constants[name] in unchanged else x.detach().clone())
    units = list(_parts(plain, usage, constants, failed, report))
    inside = tuple(f"{unit.module}." for unit in units)
    for weight, (name, *_) in names.items():
        if name.startswith(inside) or weight not in parameters or not is_weight(weight):
            continue
        product, lookup, op = usage.products.get(weight), usage.lookups.get(weight), usage.others.get(weight)
        if weight in usage.written:
            report.skip(name, f"it stays in float, since {usage.written[weight]} writes to it")
        elif product or lookup:
            unit = weight_unit(weight, names[weight], dtype, product, lookup)
            units.append(
                replace(unit, is_unreached=example is None and takes_media(model) and weight in usage.unreached)
            )
            units[-1].program.inputs[0].meta["feeds_router"] = weight in usage.routers
        elif weight in usage.convolutions:
            units.append(convolution_unit(weight, names[weight], dtype, usage.convolutions[weight]))
        elif weight.numel >= NOTABLE:
            why = f"{op} is no linear, lookup or dense convolution" if op else "the example does not use it"
            report.skip(name, f"it stays in float, since {why}")
    _mark_head(units, usage)
    return units


def units_outside_graph(
    model: nn.Module,
    samples: Sequence[Sample],
    constants: Mapping[str, Constant],
    used: set[Constant],
    report: Report,
) -> list[Unit]:
    """Make a unit of each weight that the whole graph does not use and a layer multiplies by, as a tower's do."""
    names, others = names_of(constants), _parameters(model, constants) - used
    kinds = {frozenset(sample.kwargs): sample for sample in reversed(samples)}  # pictures and sound run other weights
    if calls := [Call(*sample.call_of(model)) for sample in reversed(kinds.values())]:
        usage = record_usage(model, constants, others, calls[0], calls[1:])
        report.skip("the pictures and sound, in calibrating the language model", "its graph takes only their words")
    else:
        usage = products_alone(model, constants, others)
    multiplied = [x for x in usage.products if x not in usage.others and x not in usage.written]
    convolved = [x for x in usage.convolutions if x not in usage.products and x not in usage.written]
    if left := [names[x][0] for x in names if x in others and x not in multiplied + convolved and x.numel >= NOTABLE]:
        what = f"{left[0]} and {len(left) - 1} more" if left[1:] else left[0]
        report.skip(what, "they stay in float, since neither the graph nor a linear layer multiplies by them")
    dtype = float_type(model)
    units = [weight_unit(x, names[x], dtype, usage.products[x]) for x in multiplied]
    units += [convolution_unit(x, names[x], dtype, usage.convolutions[x]) for x in convolved]
    return [replace(unit, is_unreached=unit.weight in usage.unreached) for unit in units]


def fallback_units(units: Sequence[Unit], constants: Mapping[str, Constant], dtype: torch.dtype) -> list[Unit]:
    """Make a unit of each parameter that a part quantizes only in slices, since the own code needs the whole of it."""
    names, weights = names_of(constants), [weight_of(node) for unit in units for node in layers_of(unit.program)]
    whole = {x for node in weights for x in (constant_of(node), constant_of(node).transposed)}
    sources = dict.fromkeys(constants.get(node.meta["name"]) for node in weights)
    return [
        replace(weight_unit(x, names[x], dtype, FirstUse(torch.ones(2, x.type.shape[1]))), is_fallback=True)
        for x in sources
        if x and x not in whole and len(x.type.shape) == 2
    ]


def _parameters(model: nn.Module, constants: Mapping[str, Constant]) -> set[Constant]:
    return {constants[name] for name, _ in model.named_parameters() if name in constants}


def _parts(
    model: nn.Module, usage: Usage, constants: Mapping[str, Constant], failed: Sequence[nn.Module], report: Report
) -> Iterator[Unit]:
    """Yield the outermost submodules that have several matrices, are pure functions, and can be captured."""
    untraceable = set(map(_classes_in, failed))  # each try takes seconds, and a model repeats its blocks

    def visit(name: str, module: nn.Module) -> Iterator[Unit]:
        own = {x for key, x in constants.items() if key.startswith(f"{name}.")}
        if len(matrices := set(filter(is_matrix, own))) < 2:
            return
        is_shared = any(x in matrices and not key.startswith(f"{name}.") for key, x in constants.items())
        is_candidate = not is_shared and own.isdisjoint(usage.changed) and _classes_in(module) not in untraceable
        if is_candidate and (outside := outside_value(module)):
            report.skip(f"one graph for {name}", f"its code can read {outside}, which may change between calls")
        elif is_candidate and name in usage.calls and _is_pure(module, usage.calls[name]):
            try:
                yield _capture_part(name, module, usage.calls[name], constants)
                return
            except QCompileError as error:
                running = error.modules if isinstance(error, CaptureError) else ()
                untraceable.update(map(_classes_in, [module, *running]))
                report.skip(f"one graph for {name} and the modules like it", str(error).rstrip("."))
        for child, inner in module.named_children():
            yield from visit(f"{name}.{child}", inner)

    for name, module in model.named_children():
        yield from visit(name, module)


def _capture_part(name: str, module: nn.Module, call: Call, constants: Mapping[str, Constant]) -> Unit:
    captured = proved_module(module, call.args, call.kwargs, finds_gaps=False)
    use_constants(program := captured.program, constants, f"{name}.")
    program.report.skipped.clear()  # a call of other sizes goes to the module's own code
    return Unit(program, run_canonicalize(program, Example(captured.inputs, captured.outputs)), name)


def _classes_in(module: nn.Module) -> Hashable:
    return tuple(map(type, module.modules()))


@torch.no_grad()
def _is_pure(module: nn.Module, call: Call) -> bool:
    """Whether the module only returns a result, as a graph does, and changes neither its arguments nor itself."""
    if any(map(forward_hooks, module.modules())):
        return False
    try:
        structure, tensors = flatten((call.args, call.kwargs))
        if not tensors or any(type(x) is not Tensor for x in tensors):
            return False
        given = structure.fill(x.clone() for x in tensors)
        with evaluating(module), on_example({}):
            before = Attributes(module, given)
            flatten(module(*given[0], **given[1]))
            return before.unchanged()
    except QCompileError:  # it takes or gives an object, such as a cache, or needs an attribute that its parent sets
        return False


def _mark_head(units: Sequence[Unit], usage: Usage) -> None:
    """Tell the unit of the last product how long the tables are, so that it can be recognized as the output head."""
    lengths = {shape_of(weight_of(node))[0] for unit in units for node in unit.program.find(*EMBEDDINGS)}
    for unit in units:
        if usage.last and {usage.last, usage.last.transposed} & matrices_of(unit.program):
            unit.program.inputs[0].meta["table_lengths"] = lengths
