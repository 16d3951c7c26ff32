"""What the user asked for: the arguments of `compile` and `load`, checked before any work."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import Enum
from typing import Any, Self, TypeVar

from qcompile.algorithms.gptq import ActOrder
from qcompile.errors import QCompileError, choice
from qcompile.formats.external.writing import Writer, writer_for
from qcompile.passes.order import Pass
from qcompile.passes.recipe import FUSED_ROTATIONS, Context, Learn, Method, Recipe, Requirements, Rotation
from qcompile.pipeline.patterns import exceptions, regular_expression
from qcompile.scheme import FIXED_GROUPS, FLOAT_BITS, PRESETS, Scheme, resolve_scheme
from qcompile.system.sizes import byte_count

_Choice = TypeVar("_Choice", bound=Enum)

TRELLIS, GROUP_ORDER = "trellis", "group act-order"  # the other steps of "auto" are named after their change of basis

DEFAULT_SCHEME = Scheme()
"""The default of `compile`. It is compared by identity, to tell that the caller chose no scheme."""


def default_scheme(target: object, bits: int | None = None) -> Scheme:
    """The scheme to use if none was chosen. It is symmetric where vLLM takes no zero points in the target format."""
    scheme = DEFAULT_SCHEME if bits is None else Scheme(bits)
    limits = None if target is None or target == "aoti" else writer_for(target).limits
    if limits and (preset := PRESETS.get(limits.preset or "")):
        return preset
    return replace(scheme, symmetric=bool(limits and limits.wants_symmetric(scheme.bits)))


def strings(argument: str, value: object) -> tuple[str, ...]:
    """Read a list of strings. One string stands for a list of one."""
    items = (value,) if isinstance(value, str) else tuple(value) if isinstance(value, Iterable) else (value,)
    if value is not None and not all(isinstance(item, str) for item in items):
        raise QCompileError(f"{argument} takes a string or a list of strings, not {value!r}.")
    return () if value is None else items  # type: ignore[return-value]


def checked_passes(value: object) -> tuple[Pass, ...]:
    items = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(map(callable, items)):
        raise QCompileError(f"extra_passes takes functions of (program, recipe), not {value!r}.")
    return items


@dataclass(frozen=True)
class Options(Requirements):
    """The user's choices, in which `None` is "auto". `pipeline.auto` turns them into a `Recipe`."""

    method: Method | None = None
    rotations: frozenset[Rotation] | None = None
    act_order: ActOrder | None = None
    ignore: tuple[str, ...] = ()
    overrides: Mapping[str, Scheme | None] = field(default_factory=dict)
    size: int | None = None  # in bytes
    barred: frozenset[str] = frozenset()  # the steps that "auto" may not take, by their names in the report

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Check the arguments of `compile` that say how to quantize."""
        if type(seed := given["seed"]) is not int or not 0 <= seed < 2**63:
            raise QCompileError(f"seed={seed!r} is not possible: give a whole number from 0 up.")
        method, rotate, order = (given[name] for name in ("method", "rotate", "act_order"))
        options = cls(
            resolve_scheme(given["scheme"]),
            seed=seed,
            method=None if _is_auto(method) else choice("method", Method, method),
            rotations=None if _is_auto(rotate) else _choices("rotate", Rotation, rotate),
            act_order=None if _is_auto(order) else choice("act_order", ActOrder, order),
            learn=_choices("learn", Learn, given["learn"]),
            ignore=strings("ignore", given["ignore"]),
            overrides=_overrides(given["overrides"]),
            barred=frozenset(() if given["target"] is None else {TRELLIS}),
        )
        if given["target"] == "gguf" and options.method is not Method.HQQ:
            options = options._in_k_quants(is_sized=given["size"] is not None)
        if given["size"] is not None:
            options = options.sized(byte_count("size", given["size"]))
        options._check_methods(given["calibration"] is not None)
        options._check_layer_rules()
        return options

    def _in_k_quants(self, *, is_sized: bool) -> Self:
        """For GGUF, a scheme that says no more than its bits means K-quants or Q8_0. K-quants' tables get Q6_K."""

        def chosen(scheme: Scheme | None, is_sized: bool = False) -> Scheme | None:
            if scheme and scheme.encoding == "auto":
                is_open = (scheme.group_size, scheme.symmetric) == (DEFAULT_SCHEME.group_size, False)
                if is_sized or (is_open and scheme.bits in (*FIXED_GROUPS["k"], 8)):
                    q4_k = replace(scheme, bits=4, group_size=32, encoding="k")
                    scheme = q4_k if is_sized else q4_k.with_bits(scheme.bits)
            return replace(scheme, head_bits=6) if scheme and scheme.is_gguf and scheme.head_bits == "auto" else scheme

        overrides = {pattern: chosen(scheme) for pattern, scheme in self.overrides.items()}
        return replace(self, scheme=chosen(self.scheme, is_sized), overrides=overrides)

    def sized(self, size: int, *, keeps_head: bool = False) -> Self:
        """Let a size take the place of the scheme's bits. `keeps_head` is for a `head_bits` that a target has set."""
        if self.scheme is None:
            raise QCompileError("The preset 'float' quantizes nothing, so it cannot meet a size. Leave either out.")
        head_bits = self.scheme.head_bits if keeps_head else "auto"
        scheme = self.scheme if self.scheme.encoding == "fp8" else self.scheme.with_bits(DEFAULT_SCHEME.bits)
        scheme = replace(scheme, head_bits=head_bits)
        return replace(self, scheme=scheme, size=size, barred=self.barred | {GROUP_ORDER})  # whose orders take bytes

    def _check_methods(self, calibrated: bool) -> None:
        if self.method in (Method.GPTQ, Method.AWQ) and not calibrated:
            raise QCompileError(
                f"method={self.method.value!r} needs calibration data. Pass calibration='self' or some samples, or "
                "use 'hqq'."
            )
        for scheme in filter(None, (self.scheme, *self.overrides.values())) if self.method is Method.HQQ else ():
            if scheme.encoding not in ("auto", "int"):
                raise QCompileError(
                    f"method='hqq' fits free zero points, and encoding={scheme.encoding!r} has none. Use another "
                    "method, or encoding='int'."
                )
        solves = self.method is Method.GPTQ or (self.method is None and calibrated)
        if self.act_order and self.act_order is not ActOrder.NONE and not solves:
            raise QCompileError(
                f"act_order={self.act_order.value!r} orders GPTQ, so it needs calibration data and method='gptq' or "
                "'auto'."
            )
        if self.learn and not calibrated:
            raise QCompileError(
                "learn needs calibration data. Pass calibration='self' or some samples, or leave it out."
            )
        if Learn.ROTATIONS in self.learn and self.rotations is not None and self.rotations.isdisjoint(FUSED_ROTATIONS):
            raise QCompileError(
                "learn='rotations' learns R1 and R2, and rotate has neither. Add one, or leave it 'auto'."
            )

    def _check_layer_rules(self) -> None:
        for pattern in (pattern for pattern in (*self.ignore, *self.overrides) if pattern.startswith("re:")):
            regular_expression(pattern)
        for pattern, scheme in self.overrides.items():
            if scheme and scheme.kv_bits not in (FLOAT_BITS, self.kv_bits):
                raise QCompileError(
                    f"The override {pattern!r} sets kv_bits, which is the whole model's. Set it in scheme."
                )
        if self.learn and not (self.scheme or any(self.overrides.values())):
            raise QCompileError("The preset 'float' quantizes nothing, so there is nothing to learn. Leave learn out.")

    def for_layers(self, layers: Iterable[str]) -> Self:
        """Match `ignore` and `overrides` against a model's layers, which gives `exceptions`."""
        return replace(self, exceptions=exceptions(list(dict.fromkeys(layers)), self.ignore, self.overrides))

    def without(self, rotation: Rotation) -> Self:
        """Leave out a rotation, if it was asked for."""
        return replace(self, rotations=self.rotations and self.rotations - {rotation})

    def recipe(self, context: Context) -> Recipe:
        """The recipe that has what was asked for, and none of the steps that are left to "auto"."""
        is_open = self.method is None and self.rotations is None and self.activation_bits == FLOAT_BITS
        return Recipe(
            **{x.name: getattr(self, x.name) for x in fields(Requirements)},
            method=self.method or Method.RTN,
            scale=self.method is Method.AWQ,
            trellis=is_open and TRELLIS not in self.barred and context.device.type == "cpu",
            rotations=self.rotations or frozenset(),
            act_order=self.act_order or ActOrder.NONE,
            context=context,
        )


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value == "auto"


def _choices(argument: str, kind: type[_Choice], names: object) -> frozenset[_Choice]:
    return frozenset(choice(argument, kind, name) for name in strings(argument, names))


def _overrides(given: Any) -> dict[str, Scheme | None]:
    if not isinstance(given, Mapping | None):
        raise QCompileError(f"overrides maps patterns to schemes, as in {{'*.down_proj': 'W8A16'}}, not {given!r}.")
    given = given or {}
    return {pattern: resolve_scheme(given[pattern]) for pattern in strings("overrides", list(given))}


def target_for(target: Any, tensor_parallel: Any, options: Options) -> Writer | None:
    """The format that constrains the recipe, if any. An AOTInductor package holds whatever qcompile can make."""
    if target is None or target == "aoti":
        if tensor_parallel != 1:
            raise QCompileError("tensor_parallel is for a server's format. Pass target='compressed-tensors' with it.")
        return None
    writer = writer_for(target, tensor_parallel)
    for scheme in filter(None, (options.scheme, *options.overrides.values())):
        if writer.limits and scheme.encoding != "auto" and not writer.limits.holds(scheme.encoding):
            remedy = f"Use the scheme {preset!r}" if (preset := writer.limits.preset) else "Leave encoding at 'auto'"
            raise QCompileError(
                f"The format {writer.name!r} cannot hold encoding={scheme.encoding!r}. {remedy}, or use target='aoti' "
                "or 'dense'."
            )
    return writer
