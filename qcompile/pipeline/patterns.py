"""Match the patterns of `ignore` and `overrides` against the names of layers."""

import re
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase

from qcompile.errors import QCompileError, suggest
from qcompile.scheme import Scheme


def exceptions(
    layers: Sequence[str], ignore: Sequence[str], overrides: Mapping[str, Scheme | None]
) -> dict[str, Scheme | None]:
    """Give the scheme of each layer that a pattern matches. A later override wins, and `ignore` wins over all."""
    rules = [*(("overrides", *rule) for rule in overrides.items()), *(("ignore", pattern, None) for pattern in ignore)]
    found: dict[str, Scheme | None] = {}
    for argument, pattern, scheme in rules:
        if not (meant := select(pattern, layers)):
            depth = pattern.count(".") + 1
            names = {run for layer in layers for run in _runs(layer) if run == layer or run.count(".") + 1 == depth}
            raise QCompileError(f"{argument}: {pattern!r} matches no layer. {suggest(pattern, sorted(names))}")
        found |= dict.fromkeys(meant, scheme)
    return found


def select(pattern: str, layers: Sequence[str]) -> list[str]:
    """Select the layers whose names are or start with the pattern, or failing that, those whose names contain it.

    Names and globs match whole dotted parts, so `layers.1` is not `layers.11`, and `gate` is not `gate_proj`.
    """
    tests: list[Callable[[str], object]]
    if pattern.startswith("re:"):
        expression = regular_expression(pattern)
        tests = [expression.fullmatch, expression.search]
    else:

        def matches(run: str) -> bool:
            return run == pattern or fnmatchcase(run, pattern)

        tests = [
            lambda layer: any(matches(run) for run in _runs(layer) if f"{layer}.".startswith(f"{run}.")),
            lambda layer: any(map(matches, _runs(layer))),
        ]
    return next(filter(None, (list(filter(test, layers)) for test in tests)), [])


def regular_expression(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern.removeprefix("re:"))
    except re.error as error:
        raise QCompileError(f"{pattern!r} is not a valid regular expression: {error}.") from error


def _runs(name: str) -> list[str]:
    """Every run of consecutive dotted parts: "a", "a.b" and "b" for "a.b"."""
    parts = name.split(".")
    return [".".join(parts[start:stop]) for start in range(len(parts)) for stop in range(start + 1, len(parts) + 1)]
