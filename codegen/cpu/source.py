"""The C++ source of a spec's kernel."""

import textwrap
from dataclasses import asdict
from functools import cache
from pathlib import Path

import jinja2
import torch

from qcompile.codegen.cpu.layout import FLOAT_TYPES, Coding, Scaling, layout_of
from qcompile.codegen.spec import (
    GATE_ALIGNMENT,
    EmbeddingSpec,
    FloatFormat,
    KernelSpec,
    LinearSpec,
    RowSpec,
    RowTransform,
)
from qcompile.ir.encodings import Zero
from qcompile.ir.ops import Activation

NATIVE = Path(__file__).with_name("native")
"""The include path of every source."""


def rounds_activations(spec: KernelSpec) -> bool:
    """Whether the kernel multiplies in int8. Floats, FP8 and tables of over 16 levels have no integer form."""
    if not isinstance(spec, LinearSpec) or not (layout := layout_of(spec.weight)).level_bits:
        return False
    if (rounding := spec.prologue.rounding) is None:
        return not spec.exact_activations
    if rounding.is_fp8 or layout.rounds_levels:  # what a scheme has rounded is multiplied exactly
        return False
    # A span has one step, so each of the activations' groups must begin where a span does.
    starts = range(rounding.group_size, layout.columns, rounding.group_size)
    return all(start % layout.group_size % (4 * layout.quads) == 0 for start in starts)


def kernel_source(spec: KernelSpec) -> str:
    """Generate a C++ file that exports `qc_kernel`, the `Kernel` of native/kernel.h."""
    epilogue: dict[str, object] = {"bias": False, "activation": "Activation::NONE", "gated": False, "residual": False}
    epilogue["residual_first"] = False
    if isinstance(spec, LinearSpec):
        assert not spec.gated or (spec.activation and spec.outputs % GATE_ALIGNMENT == 0)
        weight, transform = spec.weight, spec.prologue
        epilogue = {name: getattr(spec, name) or absent for name, absent in epilogue.items()}
    elif isinstance(spec, EmbeddingSpec):
        weight, transform = spec.weight, RowTransform()
    else:
        weight, transform = FloatFormat(0, spec.width, torch.float32), spec.transform
    prologue = asdict(transform) | {"norm": f"Norm::{transform.norm.name if transform.norm else 'NONE'}"}
    prologue["eps"], rounding = float(transform.eps), transform.rounding
    prologue["rounding"] = (
        f"{{{rounding.top}, {rounding.group_size}, {float(rounding.reach)!r}f}}" if rounding else "{}"
    )
    return _template().render(
        description=textwrap.wrap(repr(spec), 115),
        layout=asdict(layout_of(weight)),
        prologue=prologue,
        rounds=rounds_activations(spec),
        epilogue=epilogue,
        patches=_patches(spec),
        product=_product(spec),
        loops=_loops(spec),
    )


def _patches(spec: KernelSpec) -> dict[str, object]:
    """The fields of `Patches` in native/kernel.h, or none for a kernel that is no convolution."""
    if not (isinstance(spec, LinearSpec) and (patches := spec.patches)):
        return {}
    fields: dict[str, object] = {"channels": spec.weight.columns // patches.taps, "axes": len(patches.kernel)}
    for name, sizes in asdict(patches).items():
        missing = [0 if name in ("before", "after") else 1] * (3 - len(sizes))
        fields[name] = "{{{}, {}, {}}}".format(*missing, *sizes)
    return fields


def _is_guarded(spec: KernelSpec) -> bool:
    """Whether the kernel rounds its inputs although the scheme did not ask for it."""
    return isinstance(spec, LinearSpec) and rounds_activations(spec) and not spec.prologue.rounding


def _product(spec: KernelSpec) -> str:
    is_guarded = _literal(_is_guarded(spec))
    return f"ProductKind::of_codes(LAYOUT, {is_guarded})" if rounds_activations(spec) else "ProductKind{}"


def _loops(spec: KernelSpec) -> dict[str, str | bool]:
    """The function for each pointer of `Kernel`, in order, or False where the kernel has no use for one."""
    is_linear, rounds, is_guarded = isinstance(spec, LinearSpec), rounds_activations(spec), _is_guarded(spec)
    expand = f"expand_codes<{_literal(is_guarded)}>" if rounds else "expand_floats"
    return {
        "multiply_rounded": rounds and f"Weight<LAYOUT>::multiply_rounded<{_literal(is_guarded)}>",
        "multiply_floats": is_linear and (is_guarded or not rounds) and "Weight<LAYOUT>::multiply_floats",
        "expand": not isinstance(spec, RowSpec) and f"Weight<LAYOUT>::{expand}",
        "add_outliers": is_guarded and "Weight<LAYOUT>::add_outliers",
        "check": is_guarded and "Check<LAYOUT, EPILOGUE.bias>::failures",
        "finish": is_linear and "Outputs<LAYOUT, EPILOGUE>::finish",
    }


def _literal(value: object) -> str:
    """Spell a value in C++. The template prints every value through this."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value!r}f"
    if isinstance(value, torch.dtype):
        return f"Type::{FLOAT_TYPES[value]}"
    if isinstance(value, Zero | Coding | Scaling | Activation):
        return f"{type(value).__name__}::{value.name}"
    return str(value)


@cache
def _template() -> jinja2.Template:
    text = Path(__file__).with_name("kernel.cpp.jinja").read_text(encoding="utf-8")
    return jinja2.Template(
        text, trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined, finalize=_literal
    )
