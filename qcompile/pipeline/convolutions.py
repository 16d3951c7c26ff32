"""Choose the convolutions to quantize, and their schemes. They become linears before any recipe is chosen."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from qcompile.frontend.own_code.units import Unit
from qcompile.ir.nodes import layer_name, layers_of
from qcompile.ir.program import Constant, Program, constant_of, is_constant
from qcompile.ir.verify import verify
from qcompile.passes.unfold_convolutions import convolutions_of, safe_scheme, unfold_convolutions, why_float
from qcompile.pipeline.options import Options
from qcompile.report import Report


def names_in(programs: Iterable[Program]) -> list[str]:
    """The names that `ignore` and `overrides` can match: those of layers and of convolutions."""
    names = ([*map(layer_name, layers_of(x)), *(found.name for found in convolutions_of(x))] for x in programs)
    return [name for each in names for name in each]


def unfold_graph(
    program: Program, options: Options, obstacle: Callable[[Constant], str | None] = lambda weight: None
) -> Options:
    """Turn a graph's chosen convolutions into linears, and report the others. Return the options with their schemes.

    `obstacle` may give the caller's own reason for a weight to stay in float.
    """
    if not options.schemes:
        return options
    found = convolutions_of(program)
    reasons: dict[Constant, str] = {}  # convolutions that share a weight share its fate
    dense = {x.node for x in found if x.patches}
    for x in found:
        weight = constant_of(x.weight)
        if why := x.obstacle or obstacle(weight) or why_float(x.name, weight, options):
            reasons.setdefault(weight, why)
    for node in filter(is_constant, program.graph.nodes):
        if not dense.issuperset(node.users):
            reasons.setdefault(constant_of(node), "its weight has another use")
    for x in found:
        if why := reasons.get(constant_of(x.weight)):
            _skip(program.report, x.name, why, options)
    chosen = [x for x in found if constant_of(x.weight) not in reasons]
    # The model's own code runs its batch norms itself, on the same quantized weights.
    unfold_convolutions(program, chosen, folds=not options.self_contained)
    verify(program, unfold_convolutions.__name__)
    return _with_schemes(options, [x.name for x in chosen], program.report)


def unfold_units(
    units: Sequence[Unit],
    options: Options,
    report: Report,
    constants: Mapping[str, Constant] | None,
    target: str | None,
) -> tuple[list[Unit], Options]:
    """`unfold_graph` for a job's units. The unit of a lone convolution that stays in float is dropped.

    `constants` are the model's, if it keeps its own code. `target` is the format that it is compiled for.
    """
    own = set((constants or {}).values())

    def obstacle(weight: Constant) -> str | None:
        if target:
            return f"the format {target!r} holds no quantized convolution"
        return "the model's own code computes its weight" if constants is not None and weight not in own else None

    kept = []
    for unit in units:
        if not (unit.weight and unit.is_convolution):
            options = unfold_graph(unit.program, options, obstacle)
        elif why := why_float(name := layer_name(unit.program.outputs[0]), unit.weight, options):
            _skip(report, name, why, options)
            continue
        else:
            options = _with_schemes(options, [name], report)
        kept.append(unit)
    return kept, options


def _skip(report: Report, name: str, why: str, options: Options) -> None:
    if options.scheme or name in options.exceptions:
        report.skip(name, f"it stays in float, since {why}")


def _with_schemes(options: Options, names: Sequence[str], report: Report) -> Options:
    """Give the safe scheme to each convolution that no override matches."""
    if not options.scheme or not (names := [name for name in names if name not in options.exceptions]):
        return options
    if (safe := safe_scheme(options.scheme)) != options.scheme:
        why = f"they get {safe}, since fewer bits can ruin a convolutional network. An entry in overrides sets theirs"
        report.skip(f"{options.scheme} for convolutions", why)
    exceptions = {**options.exceptions, **dict.fromkeys(names, safe)}
    return replace(options, exceptions=exceptions, safe_convolutions=options.safe_convolutions | set(names))
