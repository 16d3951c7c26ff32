"""Check the arguments of `compile` and `load`, before any work, and turn them into a recipe and a machine."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from enum import Enum
from typing import Any, TypeVar

import torch

from qcompile.algorithms.gptq import ActOrder
from qcompile.errors import QCompileError, first_line, suggest
from qcompile.formats.external.writing import Format
from qcompile.passes.order import Pass
from qcompile.passes.recipe import Decision, Learn, Method, Recipe, Rotation
from qcompile.pipeline.patterns import regular_expression
from qcompile.runtime.bind import Kernels, Machine
from qcompile.scheme import FLOAT_BITS, Scheme, resolve_scheme

_Choice = TypeVar("_Choice", bound=Enum)

DEFAULT_SCHEME = Scheme()
"""This very object stands for "no scheme was chosen"."""


def default_scheme(target: object, bits: int | None = None) -> Scheme:
    """With no zero points where vLLM takes none in the target's format."""
    scheme = DEFAULT_SCHEME if bits is None else Scheme(bits)
    lacks_zeros = target == "gptq" or (target == "compressed-tensors" and scheme.bits not in (4, 8))
    return replace(scheme, symmetric=lacks_zeros or (target == "gguf" and scheme.bits == 8))


def choice(argument: str, kind: type[_Choice], value: object) -> _Choice:
    names = [member.value for member in kind]
    if not isinstance(value, str) or value not in names:
        listed = ", ".join(map(repr, names))
        raise QCompileError(f"{argument}={value!r} is not known: the choices are {listed}.")
    return kind(value)


def strings(argument: str, value: object) -> tuple[str, ...]:
    """One string stands for a list of one."""
    items = (value,) if isinstance(value, str) else tuple(value) if isinstance(value, Iterable) else (value,)
    if value is not None and not all(isinstance(item, str) for item in items):
        raise QCompileError(f"{argument} takes a string or a list of strings, not {value!r}.")
    return () if value is None else items  # type: ignore[return-value]


def passes(value: object) -> tuple[Pass, ...]:
    items = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(map(callable, items)):
        raise QCompileError(f"extra_passes takes functions of (program, recipe), not {value!r}.")
    return items


def machine_for(device: Any, kernels: str, exact_activations: bool) -> Machine:
    try:
        place = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = first_line(error)
        raise QCompileError(f"device={device!r} cannot be used ({cause}). Pick one that this machine has.") from error
    if place.type == "meta":
        raise QCompileError("A model on the meta device has no weights. Load them, and name a real device.")
    machine = Machine(place, choice("kernels", Kernels, kernels), bool(exact_activations))
    machine.check()
    return machine


def recipe_for(
    scheme: Scheme | str, method: str, rotate: Any, act_order: str, learn: Any, seed: int, calibrated: bool
) -> Recipe:
    """What the caller fixed. `passes.auto` settles the decisions that are left."""
    if type(seed) is not int or not 0 <= seed < 2**63:
        raise QCompileError(f"seed={seed!r} is not possible: give a whole number from 0 up.")
    given = {Decision.METHOD: method, Decision.ROTATE: rotate, Decision.ACT_ORDER: act_order}
    undecided = frozenset(decision for decision, value in given.items() if isinstance(value, str) and value == "auto")
    recipe = Recipe(resolve_scheme(scheme), undecided=undecided, seed=seed)
    if Decision.METHOD not in undecided:
        chosen = choice("method", Method, method)
        recipe = replace(recipe, method=chosen, scale=chosen is Method.AWQ)
        if chosen in (Method.GPTQ, Method.AWQ) and not calibrated:
            raise QCompileError(
                f"method={method!r} needs calibration data. Pass calibration='self' or some samples, or use 'hqq'."
            )
    if Decision.ROTATE not in undecided:
        recipe = replace(recipe, rotations=frozenset(choice("rotate", Rotation, x) for x in strings("rotate", rotate)))
    if Decision.ACT_ORDER not in undecided:
        recipe = replace(recipe, act_order=choice("act_order", ActOrder, act_order))
        solves = recipe.method is Method.GPTQ or (Decision.METHOD in undecided and calibrated)
        if recipe.act_order is not ActOrder.NONE and not solves:
            raise QCompileError(
                f"act_order={act_order!r} orders GPTQ, so it needs calibration data and method='gptq' or 'auto'."
            )
    return replace(recipe, learn=_learned(learn, recipe, calibrated))


def _learned(learn: Any, recipe: Recipe, calibrated: bool) -> frozenset[Learn]:
    learned = frozenset(choice("learn", Learn, name) for name in strings("learn", learn))
    if learned and not calibrated:
        raise QCompileError("learn needs calibration data. Pass calibration='self' or some samples, or leave it out.")
    has_none = Decision.ROTATE not in recipe.undecided and recipe.rotations.isdisjoint({Rotation.R1, Rotation.R2})
    if Learn.ROTATIONS in learned and has_none:
        raise QCompileError("learn='rotations' learns R1 and R2, and rotate has neither. Add one, or leave it 'auto'.")
    return learned


def layer_rules(ignore: Any, overrides: Any, recipe: Recipe) -> tuple[tuple[str, ...], dict[str, Scheme | None]]:
    if not isinstance(overrides, Mapping | None):
        raise QCompileError(f"overrides maps patterns to schemes, as in {{'*.down_proj': 'W8A16'}}, not {overrides!r}.")
    ignored, overridden = strings("ignore", ignore), strings("overrides", list(overrides or ()))
    for pattern in ignored + overridden:
        if pattern.startswith("re:"):
            regular_expression(pattern)
    schemes = {pattern: resolve_scheme(scheme) for pattern, scheme in (overrides or {}).items()}
    for pattern, scheme in schemes.items():
        if scheme and scheme.kv_bits not in (FLOAT_BITS, recipe.kv_bits):
            raise QCompileError(f"The override {pattern!r} sets kv_bits, which is the whole model's. Set it in scheme.")
    if recipe.learn and not (recipe.scheme or any(schemes.values())):
        raise QCompileError("The preset 'float' quantizes nothing, so there is nothing to learn. Leave learn out.")
    return ignored, schemes


def target_for(target: Any, tensor_parallel: Any) -> Format | None:
    """A package for AOTInductor holds whatever qcompile can make, so it is no constraint."""
    if target is None or target == "aoti":
        if tensor_parallel != 1:
            raise QCompileError("tensor_parallel is for a server's format. Pass target='compressed-tensors' with it.")
        return None

    return Format(target, tensor_parallel)


def refuse_unknown(function: str, unknown: Mapping[str, object], known: Iterable[str]) -> None:
    for name in unknown:
        raise QCompileError(f"{function} has no argument {name!r}. {suggest(name, known)}")
